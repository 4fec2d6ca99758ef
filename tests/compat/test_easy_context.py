"""A script written for EasyContext gets one process's results."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from dtrain_nb import compat
from dtrain_nb.sharding import offload
from tests import tiny
from tests.attention.models import gradients, refused, relative, shard, step_error
from tests.attention.reference import SPLITTING, failures

TOKENS = tiny.inputs("llama", seq=25)["input_ids"]
IDS, TARGETS, POSITIONS = TOKENS[:, :-1], TOKENS[:, 1:], torch.arange(24).expand(2, -1)


def prepare(algo, ids=IDS, positions=POSITIONS, **options):
    place = dist.get_rank(), dist.get_world_size(), "cpu"
    local = compat.prepare_seq_parallel_inputs(algo, ids, positions, TARGETS, *place, **options)
    return [local[f"local_{name}_ids"] for name in ("input", "position", "target")]


def loss_of(model, ids, positions, targets):
    logits = model(ids, position_ids=positions, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize("name", tiny.LANGUAGE)
def test_the_patch_reaches_every_model_of_the_family_until_undone(pools, name):
    def run():
        errors = {}
        for algo, positions in zip((*SPLITTING, "data_parallel"), [POSITIONS, POSITIONS % 7] * 3):  # noqa: B905
            plain, model = tiny.build(name), shard(tiny.build(name), recompute="full")
            stock = loss_of(plain, IDS, positions, TARGETS)
            with compat.apply_seq_parallel_monkey_patch(algo, name) as patch:
                assert compat.apply_seq_parallel_monkey_patch(algo, name) is patch
                local = prepare(algo, positions=positions)
                errors[algo] = step_error(model, loss_of(model, *local), plain, stock)
            with torch.no_grad():
                errors[algo, "undone"] = relative(loss_of(model, IDS, positions, TARGETS), stock)
        return errors

    assert not failures(pools(2).call(run), 1e-5)


def test_usp_follows_the_ring_degree_of_its_inputs(pools):
    def run():
        errors, held = {}, {}
        for ring_degree in (1, 2, 4):
            plain, model = tiny.build("llama"), shard(tiny.build("llama"))
            stock = loss_of(plain, IDS, POSITIONS, TARGETS)
            with compat.apply_seq_parallel_monkey_patch("usp_attn", "llama"):
                local = prepare("usp_attn", ring_degree=ring_degree)
                errors[ring_degree] = step_error(model, loss_of(model, *local), plain, stock)
            held[ring_degree] = local[1][0].tolist()
        with refused("Choose from: 1, 2, 4"):
            prepare("usp_attn", ring_degree=3)
        return errors, held

    errors, held = zip(*pools(4).call(run), strict=True)
    assert not failures(errors, 1e-5)
    assert held[1] == {1: [*range(6, 12)], 2: [*range(18, 24)], 4: [3, 4, 5, 18, 19, 20]}


def test_the_calls_of_easy_contexts_training_script(pools, tmp_path):
    scaled = {"rope_type": "linear", "factor": 2.0}
    tiny.build("llama", rope_parameters={**scaled, "rope_theta": 1e4}).save_pretrained(tmp_path)

    def run():
        plain = tiny.build("llama", rope_parameters={**scaled, "rope_theta": 50.0})
        stock = loss_of(plain, IDS, POSITIONS, TARGETS)
        options = {"rope_theta": 50.0, "_attn_implementation": "flash_attention_2"}
        model = compat.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        with compat.apply_seq_parallel_monkey_patch("usp_attn", "llama"):
            tiny.enable_checkpointing(shard(model).train())
            ids, positions, targets = prepare("usp_attn")
            logits = model(ids, position_ids=positions).logits
            loss_func = compat.CrossEntropyLoss(inplace_backward=True)
            loss = loss_func(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))
            return step_error(model, loss, plain, stock)

    assert max(pools(2).call(run)) < 1e-5


def test_the_ring_qwen2_opens_a_stock_folder(pools, tmp_path):
    tiny.build("qwen2").save_pretrained(tmp_path)

    def run():
        plain = tiny.build("qwen2")
        model = shard(compat.Qwen2ForCausalLM_RingAttn.from_pretrained(tmp_path))
        loss = loss_of(model, *prepare("zigzag_ring_attn"))
        return step_error(model, loss, plain, loss_of(plain, IDS, POSITIONS, TARGETS))

    assert all(error < 1e-5 for error in pools(2).call(run))


def test_mistakes_that_easy_context_lets_pass_are_refused(pools):
    def run():
        model = tiny.build("llama")
        ids, positions, _ = prepare("zigzag_ring_attn")
        with compat.apply_seq_parallel_monkey_patch("zigzag_ring_attn", "llama"):
            for message, call in [
                ("unsplit batch", lambda: model(IDS)),
                ("unsplit batch", lambda: model(IDS, position_ids=POSITIONS)),
                ("can't shift labels", lambda: model(ids, position_ids=positions, labels=ids)),
                ("prepared for ulysses_attn", lambda: loss_of(model, *prepare("ulysses_attn"))),
                (
                    "differ in their whole rows",
                    lambda: loss_of(model, *prepare("zigzag_ring_attn", IDS.roll(dist.get_rank()))),
                ),
            ]:
                with refused(message):
                    call()
        return True

    assert all(pools(2).call(run))


def test_inputs_are_laid_out_as_easy_context_does():
    ids = torch.arange(8)[None]
    for algo, wanted in {
        "zigzag_ring_attn": [2, 3, 4, 5],
        "dist_flash_attn": [4, 5, 6, 7],
        "ulysses_attn": [4, 5, 6, 7],
        "data_parallel": list(range(8)),
    }.items():
        local = compat.prepare_seq_parallel_inputs(algo, ids, ids, None, 1, 2, "cpu")
        assert local.pop("local_target_ids") is None
        assert [value[0].tolist() for value in local.values()] == [wanted, wanted]


def test_only_data_parallel_shards_the_loader(pools):
    def run():
        from accelerate import Accelerator

        loader, accelerator = torch.utils.data.DataLoader(range(4)), Accelerator(cpu=True)
        return [
            [int(item) for item in compat.prepare_dataloader(algo, loader, accelerator)]
            for algo in ("data_parallel", "ulysses_attn")
        ]

    assert pools(2).call(run) == [[[0, 2], [0, 1, 2, 3]], [[1, 3], [0, 1, 2, 3]]]


def test_checkpointing_offloads_while_the_patch_is_in_force(monkeypatch):
    parked, park = [], offload.Parked
    monkeypatch.setattr(offload, "Parked", lambda *args: parked.append(1) or park(*args))
    plain, model = tiny.build("llama"), tiny.build("llama")
    with compat.apply_unsloth_offloaded_gradient_checkpoint_monkey_patch() as patch:
        assert compat.apply_unsloth_offloaded_gradient_checkpoint_monkey_patch() is patch
        tiny.enable_checkpointing(model)
    tiny.enable_checkpointing(plain)
    for each in (plain, model):
        loss_of(each, IDS, POSITIONS, TARGETS).backward()
    assert len(parked) == 2 and relative(gradients(model), gradients(plain)) < 1e-6


def test_unknown_names_list_the_choices():
    for choices, call in [
        ("llama, mistral, qwen2", lambda: compat.apply_seq_parallel_monkey_patch("hybrid", "gpt")),
        ("ulysses_attn", lambda: compat.apply_seq_parallel_monkey_patch("ring", "llama")),
        ("ulysses_attn", lambda: compat.prepare_dataloader("ring", [], None)),
        (
            "ulysses_attn",
            lambda: compat.prepare_seq_parallel_inputs("", IDS, IDS, IDS, 0, 1, "cpu"),
        ),
    ]:
        with pytest.raises(ValueError, match=choices):
            call()
