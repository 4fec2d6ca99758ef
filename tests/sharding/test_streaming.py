"""`cpu_offload="frozen"`, and frozen weights that one rank uses where they are."""

import weakref
from unittest.mock import patch

import pytest
import torch
from torch import nn

from dtrain_nb import ConfigError, FSDPConfig, fsdp_wrapper, init_distributed, load_sharded
from dtrain_nb.runtime import events
from dtrain_nb.runtime.tensors import local_part
from dtrain_nb.sharding import offload
from tests import tiny
from tests.sharding.common import (
    BATCH,
    DEVICES,
    allocated,
    assert_same_step,
    error,
    fp32,
    lora_for,
    loss_of,
    share,
    step,
    with_lora,
    without_code_generation,
)


def stack(width=8, depth=3):
    """Frozen blocks with a bias that trains."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    )
    for block in model:
        block[0].weight.requires_grad_(False)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [1, 3])
def test_gradients_are_the_plain_ones(pools, ranks, device):
    def check():
        for name, strategy, mode in (("flux", "FULL_SHARD", "full"), ("llama", "NO_SHARD", "none")):
            config = fp32(strategy, cpu_offload="frozen", recompute=mode)
            model = fsdp_wrapper(with_lora(name), config).to(init_distributed().device)
            for _ in range(2):
                assert_same_step(model, with_lora(name), tiny.inputs(name, BATCH))
        for path, p in model.named_parameters():
            streamed = "layers" in path and "lora" not in path
            assert p.device.type == ("cpu" if streamed else device)
            assert local_part(p).is_pinned() == (streamed and device == "cuda") or not p.numel()

    pools(ranks, device).call(check)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_next_block_is_copied_before_this_one_computes(pools, ranks):
    def check():
        model, log = fsdp_wrapper(stack(), fp32(cpu_offload="frozen")), []
        starts = [block.host.data_ptr() for block in model._boundary.streamer.blocks]

        class Logged(offload.Copy):
            def __init__(self, target, source, device):
                log.append(f"copy{starts.index(source.data_ptr())}")
                super().__init__(target, source, device)

        def watch(index, layer):
            def note(_, args, output):
                log.append(f"forward{index}")
                output.register_hook(lambda _: log.append(f"backward{index}"))

            layer.register_forward_hook(note)

        for index, block in enumerate(model):
            watch(index, block[0])
        with patch.object(offload, "Copy", Logged):
            model(torch.ones(8)).sum().backward()
        return " ".join(log)

    assert pools(ranks).call(check)[0] == (
        "copy0 copy1 forward0 copy2 forward1 forward2 "
        "copy2 copy1 backward2 copy0 backward1 backward0"
    )


def test_one_rank_holds_two_streamed_blocks_and_copies_no_resident_one(pools):
    def blocks_held(**options):
        model = fsdp_wrapper(stack(256, depth=6), fp32("NO_SHARD", **options))
        return allocated(lambda: model(torch.ones(256)).sum().backward()).max() / (4 * 256**2)

    streamed, resident = pools(1).call(lambda: (blocks_held(cpu_offload="frozen"), blocks_held()))[
        0
    ]
    assert 2 < streamed < 2.2 and resident < 0.2


def test_it_combines_with_loading_quantize_recompute_and_compile(pools, tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)

    def gradients(**options):
        torch.manual_seed(0)
        config = fp32(quantize="int8", **options)
        model = load_sharded(tiny.model_class("llama"), tmp_path, config, lora=lora_for("llama"))
        return step(model, share(tiny.inputs("llama", BATCH)))[1]

    def check():
        with without_code_generation([]):
            ours = gradients(cpu_offload="frozen", recompute="offload", compile=True)
        return error(ours, gradients())

    assert pools(2).call(check)[0] < 1e-5


@pytest.mark.parametrize("offload", [False, "frozen"])
def test_new_values_count_also_after_a_failed_pass(pools, offload):
    def check():
        model, plain = fsdp_wrapper(stack(), fp32(cpu_offload=offload)), stack()
        batch = {"input": torch.ones(2, 8)}
        with model[0][0].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            loss_of(model, batch)
        events.after_recovery.run()
        for each in (model, plain):
            each.load_state_dict({name: 2 * value for name, value in each.state_dict().items()})
        assert_same_step(model, plain, batch)

    pools(1).call(check)


def test_a_resident_weight_that_moves_frees_its_memory(pools):
    def check():
        model, batch = fsdp_wrapper(stack(), fp32()), {"input": torch.ones(2, 8)}
        step(model, batch)
        old = weakref.ref(local_part(model[1][0].weight).untyped_storage())
        model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
        assert old() is None
        assert_same_step(model, stack(), batch)

    pools(1).call(check)


def test_refusals(pools):
    def check():
        config = FSDPConfig(cpu_offload="frozen")
        with pytest.raises(ConfigError, match="no frozen weight"):
            fsdp_wrapper(stack().requires_grad_(), config)
        with pytest.raises(ConfigError, match="was unfrozen"):
            fsdp_wrapper(stack(), config).requires_grad_()(torch.ones(8))
        model = fsdp_wrapper(stack(), config)
        model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
        with pytest.raises(ConfigError, match="assign=True"):
            model(torch.ones(8))

    pools(1).call(check)


def test_only_the_blocks_that_are_streamed_count(pools):
    def check():
        config, models = FSDPConfig(cpu_offload="frozen"), [stack(64), stack(64)]
        for model in models:
            model.requires_grad_()[0].requires_grad_(False)
        with pytest.raises(ConfigError, match="no frozen weight"):
            fsdp_wrapper(models[0], config, [models[0][0]])
        (block,) = fsdp_wrapper(models[1], config)._boundary.streamer.blocks
        assert block.host.untyped_storage().nbytes() == block.size

    pools(1).call(check)
