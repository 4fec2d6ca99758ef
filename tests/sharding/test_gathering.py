"""Frozen blocks that skip FSDP, adapters that travel together, and `gathered`."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import dtrain_nb as dt
from dtrain_nb.models.lora import speed_up_lora
from dtrain_nb.sharding import gathering, recompute
from tests import tiny
from tests.sharding.common import (
    BATCH,
    DEVICES,
    MODES,
    Calls,
    Homemade,
    assert_same_step,
    error,
    fp32,
    gradients,
    homemade_inputs,
    loss_of,
    share,
    step,
    with_lora,
    without_code_generation,
)
from tests.sharding.test_branches import against_plain, rows


@contextmanager
def collectives():
    """Yields the counts of all-gathers and reduce-scatters, which are there once the block ends."""
    counts = Counter()
    with Calls() as calls:
        yield counts
    for kind in "allgather_base", "reduce_scatter":
        counts[kind] = sum(name.startswith("c10d") and kind in name for name, _ in calls.seen)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [1, 2])
def test_training_follows_the_plain_model_while_blocks_are_carried(pools, ranks, device):
    def check():
        for name, mode in zip(tiny.NAMES, ("none", *MODES), strict=False):
            model = dt.fsdp_wrapper(with_lora(name), fp32("NO_SHARD", recompute=mode))
            plain = with_lora(name)
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain)]
            for _ in range(3):
                assert_same_step(model, plain, tiny.inputs(name, BATCH))
                [optimizer.step() for optimizer in optimizers]
            assert len(model._boundary.gatherer.carried) == 2
            assert all(isinstance(parameter, DTensor) for parameter in model.parameters())

    pools(ranks, device).call(check)


def test_a_carried_block_may_be_unfrozen_frozen_again_and_replaced(pools):
    def check():
        model = dt.fsdp_wrapper(with_lora("llama"), fp32("NO_SHARD", recompute="full"))
        plain, batch = with_lora("llama"), tiny.inputs("llama", BATCH)
        for trains, carried in (False, 2), (True, 1), (False, 1), (False, 2):
            for each in model, plain:
                each.model.layers[1].mlp.up_proj.requires_grad_(trains)
            assert_same_step(model, plain, batch)
            assert len(model._boundary.gatherer.carried) == carried
        for each in model, plain:
            each.load_state_dict({k: 0.9 * v for k, v in each.state_dict().items()}, assign=True)
        for _ in range(2):
            assert_same_step(model, plain, batch)

    pools(2).call(check)


def from_the_first_block_alone(model, rank):
    kept = []
    with model.model.layers[0].register_forward_hook(lambda _, args, out: kept.append(out)):
        model(**rows(rank))
    kept[0].square().mean().backward()


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD"])
@pytest.mark.parametrize("mode", ["none", "full"])
def test_a_loss_on_a_blocks_output_reaches_its_adapter(pools, strategy, mode):
    job = against_plain, lambda: with_lora("llama"), from_the_first_block_alone
    assert max(pools(2).call(*job, sharding_strategy=strategy, recompute=mode)) < 1e-5


def test_adapters_take_one_gather_and_one_reduction_unless_they_are_large(pools):
    def counts(limit):
        with patch.object(gathering, "SMALL_ADAPTERS", limit):
            model = dt.fsdp_wrapper(with_lora("llama", num_hidden_layers=3), fp32())
        batch = tiny.inputs("llama", BATCH)
        assert_same_step(model, with_lora("llama", num_hidden_layers=3), batch)
        with collectives() as found:
            loss_of(model, share(batch)).backward()
        return found

    assert pools(2).call(counts, 10**6)[0] == {"allgather_base": 1 + 2 * 3, "reduce_scatter": 1}
    assert pools(2).call(counts, 10)[0] == {"allgather_base": 2 + 2 * 3, "reduce_scatter": 3}


def test_an_unchanged_block_is_copied_once_and_a_compiled_one_never(pools):
    def copies(**options):
        with without_code_generation([]):
            model = dt.fsdp_wrapper(Homemade(), fp32(recompute="full", **options))
        with patch.object(recompute, "_BlockState", wraps=recompute._BlockState) as state:
            for _ in range(3):
                step(model, homemade_inputs())
        return state.call_count

    assert pools(1).call(lambda: (copies(), copies(compile=True)))[0] == (2, 0)


def test_a_list_that_was_emptied_before_backward_stays_empty(pools):
    class Noting(nn.Linear):
        def forward(self, x):
            self.notes.append(1)
            return super().forward(x).tanh()

    def check():
        model = nn.Sequential(Noting(2, 2), Noting(2, 2))
        model[0].notes = model[1].notes = []
        dt.fsdp_wrapper(model, fp32(recompute="full"))
        for _ in range(2):
            loss = model(torch.ones(2)).sum()
            model[0].notes.clear()
            loss.backward()
        return model[0].notes

    assert pools(1).call(check) == [[]]


@pytest.mark.parametrize(
    "options", [{}, {"lora_dropout": 0.5}, {"use_dora": True}, {"lora_bias": True}], ids=str
)
def test_the_fast_lora_layer_computes_what_pefts_does(options):
    def results(fast):
        torch.manual_seed(0)
        config = LoraConfig(
            r=2, lora_alpha=6, target_modules=["0"], init_lora_weights=False, **options
        )
        model = inject_adapter_in_model(config, nn.Sequential(nn.Linear(8, 4)))
        if fast:
            speed_up_lora(model.modules())
        x = torch.randn(3, 2, 8).transpose(0, 1)
        found = [step(model, {"input": x})[1], model(x[0, 0])]
        with torch.autocast("cpu", torch.bfloat16):
            assert model(x).dtype == torch.bfloat16 or options.get("use_dora")
        with model[0].lora_B.default.register_forward_hook(lambda _, args, out: 2 * out):
            found.append(model(x))
        model[0].enable_adapters(False)
        return [*found, model(x)]

    torch.testing.assert_close(results(fast=True), results(fast=False))


@pytest.mark.parametrize("device", DEVICES)
def test_gathered_calls_give_the_same_bits_with_no_collective(pools, device):
    def check():
        lean = {"cpu_offload": "frozen", "quantize": "int8"}
        for options in {}, lean, {"cpu_offload": True}, {"sharding_strategy": "SHARD_GRAD_OP"}:
            model = dt.fsdp_wrapper(with_lora("flux"), dt.FSDPConfig(**options))
            batch = share(tiny.inputs("flux", 4))
            with dt.gathered(model) as is_whole, collectives() as found:
                outputs = [model(**batch).sample for _ in range(1 + dist.get_rank())]
                assert is_whole and model.dtype == torch.float32
            assert not any(found.values())
            assert not any(group.is_unsharded for group in model._boundary.groups)
            assert torch.equal(outputs[-1], model(**batch).sample)
            step(model, batch)

    pools(2, device).call(check)


def test_gathered_follows_changes_and_survives_errors(pools):
    def check():
        model, plain, batch = dt.fsdp_wrapper(Homemade(), fp32()), Homemade(), homemade_inputs()
        ema, before = dt.EMA(model), plain(**batch)
        with pytest.raises(dt.ConfigError, match="without gradients"), dt.gathered(model):
            for each in model, plain:
                each.blocks[0].out.weight.mul_(2)
            torch.testing.assert_close(model(**batch), plain(**batch))
            with ema.applied():
                torch.testing.assert_close(model(**batch), before)
            with dt.gathered(model):
                torch.testing.assert_close(model(**batch), plain(**batch))
            with torch.enable_grad():
                model(**batch)
        failing = model.blocks[1].register_forward_hook(lambda *_: 1 / 0)
        with failing, pytest.raises(ZeroDivisionError), dt.gathered(model):
            model(**batch)
        assert_same_step(model, plain, batch)
        model.zero_grad()
        loss = loss_of(model, batch)
        with dt.gathered(model):
            model(**batch)
        loss.backward()
        return error({"w": model.embed.weight.grad.full_tensor()}, {"w": plain.embed.weight.grad})

    assert max(pools(2).call(check)) < 1e-5


def test_generate_between_a_checkpointed_forward_and_its_backward(pools):
    def check():
        model, plain = dt.fsdp_wrapper(tiny.build("llama"), fp32()), tiny.build("llama")
        batch = tiny.inputs("llama")
        loss = checkpoint(partial(loss_of, model, batch), use_reentrant=False)
        model.generate(batch["input_ids"], max_new_tokens=2, pad_token_id=0)
        loss.backward()
        return error(gradients(model), step(plain, batch)[1])

    assert max(pools(2).call(check)) < 1e-5


def test_generate_after_an_error_on_one_rank_and_after_edits_that_it_cannot_follow(pools):
    def check():
        model, ids = dt.fsdp_wrapper(tiny.build("llama"), fp32()), torch.arange(3, 7)[None]
        generate = partial(model.generate, max_new_tokens=2, pad_token_id=0)
        expected = generate(ids)
        with pytest.raises(IndexError) if dist.get_rank() else nullcontext():
            generate(ids + tiny.VOCAB * dist.get_rank())
        assert generate(ids).equal(expected)
        with dt.gathered(model), pytest.raises(dt.ConfigError, match=r"through \.data"):
            model.lm_head.weight.data.mul_(2)
            model(ids)
        model.lm_head.weight = nn.Parameter(torch.zeros(model.lm_head.weight.shape))
        with pytest.raises(dt.ConfigError, match="was replaced"):
            generate(ids)

    pools(2).call(check)


def test_generate_gathers_once_unless_a_rank_has_no_room(pools):
    def gathers(free, **config):
        model, ids = dt.fsdp_wrapper(tiny.build("llama"), fp32(**config)), torch.arange(3, 7)[None]
        options = {"max_new_tokens": 3 + dist.get_rank(), "min_new_tokens": 3, "pad_token_id": 0}
        room = patch.object(gathering, "memory_free", lambda _: free[dist.get_rank()])
        with room, collectives() as found:
            text = model.generate(ids, **options)
        assert text.equal(tiny.build("llama").generate(ids, **options))
        return found["allgather_base"]

    assert pools(2).call(gathers, [2**30, 2**30]) == [3, 3]
    assert min(pools(2).call(gathers, [2**30, 2**10])) > 2 * 4
    assert min(pools(2).call(gathers, [2**30, 2**30], gather_for_sampling=False)) > 2 * 4
