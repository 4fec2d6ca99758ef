"""`generate` on a sharded model, with another prompt on each rank, against one process."""

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from dtrain_nb import SequenceParallel, causal_lm_loss
from tests import language_models as made
from tests import tiny
from tests.attention.models import shard


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))


def prompt(**options):
    ids = torch.arange(3, 6 + 10 * dist.get_rank())[None]
    return {"input_ids": ids, "attention_mask": ids > 0, "pad_token_id": 0, **options}


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (made.gpt2, {}),  # it has just 16 positions
        (made.gpt2, {"num_beams": 2}),
        (made.t5, {}),
        (lambda: tiny.build("llama"), {"cache_implementation": "static"}),
        (lambda: with_lora(tiny.build("llama")), {"use_cache": False}),
    ],
)
def test_ranks_finish_at_different_times(pools, build, options):
    def run():
        inputs = prompt(max_length=16 - dist.get_rank(), **options)
        wanted = build().eval().generate(**inputs)
        models = (shard(build().eval(), strategy) for strategy in ("FULL_SHARD", "SHARD_GRAD_OP"))
        return all(model.generate(**inputs).equal(wanted) for model in models)

    assert all(pools(2).call(run))


def test_one_rank_has_an_image(pools):
    def run():
        batch = made.picture_batch("llava", image=dist.get_rank() == 0)
        inputs = {**batch, "max_length": 14, "pad_token_id": 0}
        return shard(made.llava()).generate(**inputs).equal(made.llava().generate(**inputs))

    assert all(pools(2).call(run))


@pytest.mark.parametrize("order", ["split first", "split last", "lora"])
def test_between_steps_of_a_split_model(pools, order):
    def run():
        sp, batch = SequenceParallel("zigzag_ring_attn"), tiny.inputs("llama")
        adapt = with_lora if order == "lora" else lambda model: model
        plain, model = adapt(tiny.build("llama")), adapt(tiny.build("llama"))
        model = shard(sp.apply(model)) if order == "split first" else sp.apply(shard(model))
        losses, inputs = [], prompt(max_length=16)
        for _ in range(2):
            assert model.generate(**inputs).equal(plain.generate(**inputs))
            losses.append(causal_lm_loss(model, batch)[0])
            losses[-1].backward()
        assert losses[0] == losses[1]
        return sp.remove(model).generate(**inputs).equal(plain.generate(**inputs))

    assert all(pools(2).call(run))
