"""Recompute, offload, fp32 attention and compile."""

import itertools
import sys
import weakref
from functools import partial
from unittest.mock import patch

import pytest
import torch

from dtrain_nb import ConfigError, FSDPConfig, fsdp_wrapper
from dtrain_nb.runtime import events
from dtrain_nb.sharding.offload import Parked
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
    homemade_inputs,
    loss_of,
    share,
    step,
    without_code_generation,
)


@pytest.mark.parametrize("device", DEVICES)
def test_all_modes_give_the_plain_gradients(pools, device):
    def check():
        for name in (*tiny.DIFFUSION, "llama"):
            plain, batch = tiny.build(name), tiny.inputs(name, BATCH)
            for mode in MODES:
                model = fsdp_wrapper(tiny.build(name), fp32(recompute=mode))
                assert list(model.state_dict()) == list(plain.state_dict())
                assert_same_step(model, plain, batch)
        assert model.config.use_cache
        with pytest.raises(ConfigError, match="use_cache=False"):
            model(**share(batch), use_cache=True)

    pools(2, device).call(check)


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_and_frozen_inputs(pools, device):
    def run(mode):
        model = Homemade(dropout=0.3)
        for frozen in (model.embed, model.time):
            frozen.requires_grad_(False)
        fsdp_wrapper(model, fp32(recompute=mode))
        torch.manual_seed(1)
        return step(model, share(homemade_inputs()))[1]

    errors = pools(2, device).call(lambda: [error(run(mode), run("none")) for mode in MODES])
    assert max(errors[0]) < 1e-6


def test_each_mode_repeats_what_it_does_not_keep(pools):
    def in_backward(mode):
        loss = loss_of(fsdp_wrapper(Homemade(), FSDPConfig(recompute=mode)), homemade_inputs())
        with Calls() as calls:
            loss.backward()
        names = [name for name, _ in calls.seen]
        return "aten::native_layer_norm" in names, "aten::addmm" in names, bool(calls.attention())

    assert pools(1).call(lambda: {mode: in_backward(mode) for mode in ("none", *MODES)})[0] == {
        "none": (False, False, False),
        "selective": (True, False, False),
        "attention": (True, True, False),
        "full": (True, True, True),
        "offload": (True, True, True),
    }


def inputs_kept_on_device(config):
    """Which blocks' inputs are still there after forward."""
    model, inputs = fsdp_wrapper(Homemade(depth=3), config), []
    for block in model.blocks:
        block.register_forward_pre_hook(
            lambda _, args, kwargs: inputs.append(weakref.ref(kwargs["h"].untyped_storage())),
            with_kwargs=True,
        )
    loss = loss_of(model, share(homemade_inputs()))
    kept = [storage() is not None for storage in inputs]
    loss.backward()
    return kept


@pytest.mark.parametrize("device", DEVICES)
def test_offload_frees_block_inputs_and_fetches_one_block_ahead(pools, device):
    def check():
        assert inputs_kept_on_device(fp32(recompute="full")) == [True] * 3
        ready, take = [], Parked.take

        def watched(parked, index):
            ready.append(index in parked.prefetched)
            return take(parked, index)

        with patch.object(Parked, "take", watched):
            assert inputs_kept_on_device(fp32(recompute="offload")) == [False] * 3
        return ready

    assert pools(1, device).call(check) == [[False, True, True]]


def test_offload_with_two_forwards_before_one_backward(pools):
    def run(mode):
        model = fsdp_wrapper(Homemade(), fp32(recompute=mode))
        loss_of(model, homemade_inputs(length=2))  # never gets a backward
        loss = loss_of(model, homemade_inputs(length=3)) + loss_of(model, homemade_inputs())
        loss.backward()
        return model.embed.weight.grad

    ours, plain = pools(1).call(lambda: (run("offload"), run("none")))[0]
    assert torch.equal(ours, plain)


def stopped_at(line, function):
    """Stop `function` at its n-th line in the code that enters contexts. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_name not in ("offloaded", "in_mode", "take", "leave"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_a_stop_at_any_line_leaves_nothing_behind(pools):
    def check():
        config = FSDPConfig(recompute="offload", fp32_attention=True)
        run = partial(step, fsdp_wrapper(Homemade(), config), homemade_inputs(2))
        expected, line = run()[1], 0
        while stopped_at(line, run):
            events.after_recovery.run()
            assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
            assert not torch.overrides._get_current_function_mode_stack()
            assert error(run()[1], expected) == 0
            line += 1
        return line

    assert pools(1).call(check)[0] > 30


def test_fp32_attention(pools):
    def check():
        for name in tiny.NAMES[:5]:
            for on, mode in ((False, "none"), (True, "full")):
                model = fsdp_wrapper(
                    tiny.build(name), FSDPConfig(fp32_attention=on, recompute=mode)
                )
                with Calls() as calls:
                    loss_of(model, tiny.inputs(name)).backward()
                assert set(calls.attention()) == {torch.float32 if on else torch.bfloat16}

        config = FSDPConfig(fp32_attention=True)
        with pytest.raises(ConfigError, match="sdpa"):
            fsdp_wrapper(tiny.build("llama", attn_implementation="eager"), config)
        with pytest.raises(ConfigError, match="sdpa"):
            fsdp_wrapper(torch.nn.Linear(2, 2), config)(torch.ones(2))

    pools(1).call(check)


def test_compile_works_with_every_mode_and_compiles_like_blocks_once(pools):
    def check():
        batch, graphs = homemade_inputs(), []
        with without_code_generation(graphs):
            for count, mode in enumerate(("none", *MODES), start=1):
                model = fsdp_wrapper(Homemade(depth=3), fp32(recompute=mode, compile=True))
                assert list(model.state_dict()) == list(Homemade(depth=3).state_dict())
                assert_same_step(model, Homemade(depth=3), batch)
                with torch.no_grad():
                    model(**share(batch))
                assert len(graphs) == count
            assert inputs_kept_on_device(fp32(recompute="offload", compile=True)) == [False] * 3

            # A hook that comes after compiling, as from sequence parallelism, isn't ignored.
            plain = Homemade(depth=3)
            for target in (model, plain):
                target.blocks[1].out.register_forward_hook(lambda _, args, out: out * 2)
            assert_same_step(model, plain, batch)

            config = FSDPConfig(recompute="attention", compile=True, fp32_attention=True)
            model, before = fsdp_wrapper(Homemade(), config), len(graphs)
            step(model, batch)
            assert len(graphs) == before + 1
            nodes = (node for part in graphs[-1].modules() for node in part.graph.nodes)
            (attention,) = (node for node in nodes if "dot_product" in str(node.target))
            assert attention.meta["example_value"].dtype == torch.float32

    pools(2).call(check)


def assert_same_compiled_step(model, name):
    """A compiled block gives zeros where a parameter doesn't reach the loss, not None."""
    batch = tiny.inputs(name, BATCH)
    ours, plain = step(model, share(batch))[1], step(tiny.build(name), batch)[1]
    assert not any(ours.pop(unused).any() for unused in set(ours) - set(plain))
    assert error(ours, plain) < 1e-5


def test_stock_blocks_compile_into_one_graph(pools):
    def check():
        configs = {
            "qwen_image": fp32(recompute="attention", compile=True),
            "llama": fp32(recompute="offload", compile=True),
        }
        for name, config in configs.items():
            with without_code_generation(graphs := []):
                model = fsdp_wrapper(tiny.build(name), config)
            assert_same_compiled_step(model, name)
            assert len(graphs) == 1
            assert "complex" not in graphs[0].print_readable(print_output=False)

    pools(1).call(check)


def test_compile_with_inductor(pools):
    def build():
        torch.manual_seed(0)
        blocks = (torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(2))
        return torch.nn.Sequential(torch.nn.Linear(4, 4), *blocks)

    def check():
        model = fsdp_wrapper(build(), fp32(recompute="offload", compile=True))
        assert_same_step(model, build(), {"input": torch.arange(16.0).view(4, 4) / 16})

    pools(1).call(check)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["none", *MODES])
def test_compiled_qwen_image_on_a_gpu(pools, mode):
    def check():
        model = fsdp_wrapper(tiny.build("qwen_image"), fp32(recompute=mode, compile=True))
        assert_same_compiled_step(model, "qwen_image")

    pools(2, "cuda").call(check)
