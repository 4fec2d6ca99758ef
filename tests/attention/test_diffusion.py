"""Split diffusion transformers against stock ones in one process."""

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig

from dtrain_nb import SequenceParallel
from tests import tiny
from tests.attention.models import group_rows, refused, relative, shard, step_error
from tests.attention.reference import SPLITTING, failures

ODD = {"height": 3, "width": 5, "frames": 1}


def loss_of(model, inputs):
    return (model(**inputs).sample - 1).square().mean()


def dit_error(build, inputs, sp, **sharding):
    plain, model = build(), shard(sp.apply(build()), **sharding)
    return step_error(model, loss_of(model, group_rows(sp, inputs)), plain, loss_of(plain, inputs))


@pytest.mark.parametrize("name", tiny.DIFFUSION)
def test_each_family_on_two_data_by_two_sequence_ranks(pools, name):
    def run():
        inputs, errors = tiny.inputs(name, 4, **ODD), {}
        for algo, recompute in zip(SPLITTING, ("attention", "full", "none"), strict=False):
            sp = SequenceParallel(algo, degree=2)
            errors[algo] = dit_error(lambda: tiny.build(name), inputs, sp, recompute=recompute)
        return errors

    assert not failures(pools(4).call(run), 1e-5)


def test_sampling_with_fewer_text_tokens_than_ranks_and_remove(pools):
    @torch.no_grad()
    def run():
        errors = {}
        for name in tiny.DIFFUSION:
            model, inputs = tiny.build(name), tiny.inputs(name, text=2, **ODD)
            stock = model(**inputs).sample
            for algo in SPLITTING:
                sp = SequenceParallel(algo)
                errors[name, algo] = relative(
                    sp.apply(model)(**inputs, return_dict=False)[0], stock
                )
            sp.remove(model)
            assert not any(
                "forward" in vars(m) or m._forward_hooks or m._forward_pre_hooks
                for m in model.modules()
            )
            assert torch.equal(model(**inputs).sample, stock)
        return errors

    assert not failures(pools(4).call(run), 1e-5)


def test_inputs_with_an_entry_for_each_token(pools):
    def run():
        torch.manual_seed(0)
        residuals = {"controlnet_block_samples": [torch.randn(2, 15, 32)]}
        cases = {
            "wan": ({}, {"timestep": torch.rand(2, 15) * 1000}),
            "flux": (
                {},
                {**residuals, "controlnet_single_block_samples": [torch.randn(2, 15, 32)]},
            ),
            "qwen_image": (
                {"zero_cond_t": True},
                {**residuals, "img_shapes": [[(1, 3, 3), (1, 2, 3)]] * 2},
            ),
        }
        errors = {}
        for name, (config, extra) in cases.items():
            model, inputs = tiny.build(name, **config), {**tiny.inputs(name, **ODD), **extra}
            with torch.no_grad():
                stock = model(**inputs).sample
                SequenceParallel("zigzag_ring_attn").apply(model)
                errors[name] = relative(model(**inputs).sample, stock)
        return errors

    assert not failures(pools(2).call(run), 1e-5)


@pytest.mark.parametrize("recompute", ["full", "stock"])
def test_two_forwards_before_one_backward_keep_their_own_masks(pools, recompute):
    def run():
        first = tiny.inputs("qwen_image", **ODD)
        others = [tiny.inputs("qwen_image", padded=False, **ODD), tiny.inputs("qwen_image", text=6)]
        plain, model = tiny.build("qwen_image"), tiny.build("qwen_image")
        if recompute == "stock":
            model.enable_gradient_checkpointing()
        shard(model, recompute="none" if recompute == "stock" else recompute)
        SequenceParallel("zigzag_ring_attn").apply(model)
        ours, stock = (sum(loss_of(m, x) for x in (first, *others)) for m in (model, plain))
        return step_error(model, ours, plain, stock)

    assert all(error < 1e-5 for error in pools(2).call(run))


def test_lora_added_after_the_first_split_forward(pools):
    def with_lora(model):
        torch.manual_seed(0)
        targets = ["to_q", "to_v", "proj_out"]
        model.add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        return model

    def run():
        inputs = tiny.inputs("flux", **ODD)
        model = SequenceParallel("ulysses_attn").apply(tiny.build("flux"))
        with torch.no_grad():
            model(**inputs)
        plain, model = with_lora(tiny.build("flux")), shard(with_lora(model))
        return step_error(model, loss_of(model, inputs), plain, loss_of(plain, inputs))

    assert all(error < 1e-5 for error in pools(2).call(run))


def test_what_cannot_be_exact_is_refused_on_all_ranks(pools):
    def run():
        sp, inputs = SequenceParallel("ulysses_attn", degree=2), tiny.inputs("pixart")
        model = sp.apply(tiny.build("pixart"))
        with refused("NO_SHARD"):
            model(**inputs)
        shard(model)
        with refused("Ranks 2 and 3 .* hidden_states"):
            model(**tiny.inputs("pixart", seed=int(dist.get_rank() == 3)))
        model = sp.apply(tiny.build("pixart").requires_grad_(False))
        with refused("mask other than the text mask"):
            model(**inputs, attention_mask=torch.ones(2, 8))
        model.set_default_attn_processor()
        with refused("bypasses scaled_dot_product_attention"):
            model(**inputs)
        return True

    assert all(pools(4).call(run))
