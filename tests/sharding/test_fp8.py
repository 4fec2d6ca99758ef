"""`fp8_matmul`: which products run in FP8, how far off they are, and where it is refused."""

from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from dtrain_nb import ConfigError, FSDPConfig, RankError, fsdp_wrapper
from dtrain_nb.sharding import quantization
from tests import tiny
from tests.sharding.common import (
    BATCH,
    DEVICES,
    Calls,
    error,
    loss_of,
    saved_for_backward,
    share,
    step,
    with_lora,
    without_code_generation,
)


def products(model, name):
    with Calls() as calls:
        loss_of(model, tiny.inputs(name, seq=7)).backward()
    kinds = [dtype for operator, dtype in calls.seen if operator == "aten::_scaled_mm"]
    return kinds.count(quantization.E4M3), kinds.count(quantization.E5M2)


def test_products_are_counted(pools):
    def check():
        config = FSDPConfig(fp8_matmul=True)
        assert products(fsdp_wrapper(tiny.build("llama"), config), "llama") == (14, 28)
        # Frozen layers have no weight gradient, and the first q, k and v no input gradient.
        for quantize in (None, "int8"):
            model = fsdp_wrapper(with_lora("llama"), FSDPConfig(fp8_matmul=True, quantize=quantize))
            assert products(model, "llama") == (14, 11)
        # Each block has twelve layers for tokens, and two for the timestep.
        assert products(fsdp_wrapper(tiny.build("qwen_image"), config), "qwen_image")[0] == 24

    pools(1).call(check)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_near_the_exact_ones(pools, device):
    def check():
        batch, config = tiny.inputs("qwen_image", BATCH), FSDPConfig(fp8_matmul=True)
        ours = step(fsdp_wrapper(tiny.build("qwen_image"), config), share(batch))[1]
        ours = {name: gradient.cpu() for name, gradient in ours.items()}
        return error(ours, step(tiny.build("qwen_image"), batch)[1])

    assert pools(2, device).call(check)[0] < 0.05


def test_compiled_code_keeps_no_fp8_weight(pools):
    def check():
        def build(compile):
            model = tiny.build("llama", num_hidden_layers=1, intermediate_size=80)
            return fsdp_wrapper(model, FSDPConfig(fp8_matmul=True, compile=compile))

        with without_code_generation(graphs := []):
            model, batch = build(True), tiny.inputs("llama", seq=7)
        kept = saved_for_backward(lambda: loss_of(model, batch).backward())
        assert {t.dtype for t in kept if t.numel() == 80 * 32} == {torch.bfloat16}
        assert (
            len(graphs) == 1 and error(step(model, batch)[1], step(build(False), batch)[1]) < 0.05
        )

    pools(1).call(check)


def test_extreme_values():
    x, weight = torch.ones(16, 16), torch.eye(16)
    for size in (0, 1e-20, 448, 449, 1e30):
        assert torch.allclose(
            quantization._forward(size * x, weight, None), size * x, rtol=0.07, atol=0
        )
    assert (
        quantization._backward(torch.inf * x, weight).isnan().all()
    )  # so that the step is skipped


def test_operands_are_laid_out_as_cuda_demands():
    """torch checks strides and sizes on fake CUDA tensors as it does on real ones."""
    with FakeTensorMode():
        x, weight = (torch.empty(n, 32, dtype=torch.bfloat16, device="cuda") for n in (7, 48))
        output = quantization._forward(x, weight, None)
        shapes = [
            quantization._backward(output, weight.T).shape,
            quantization._weight_gradient(output, x).shape,
        ]
    assert shapes == [x.shape, weight.shape]


def test_refusals(pools):
    def card(name, capability):
        answers = {"get_device_name": name, "get_device_capability": capability}
        return patch.multiple(torch.cuda, **{k: lambda _, v=v: v for k, v in answers.items()})

    with card("RTX 4090", (8, 9)):
        quantization.require_fp8(torch.device("cuda"))
    with card("A100", (8, 0)), pytest.raises(ConfigError, match=r"8\.9 or more.*A100 has 8\.0"):
        quantization.require_fp8(torch.device("cuda"))
    with pytest.raises(RankError, match="multiples of 16"):
        pools(1).call(lambda: fsdp_wrapper(tiny.build("wan"), FSDPConfig(fp8_matmul=True)))
