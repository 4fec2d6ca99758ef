"""`compile=True` with changing shapes, and without gradients."""

import itertools
import warnings
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dtrain_nb import FSDPConfig, fsdp_wrapper
from dtrain_nb.sharding import compilation
from tests import tiny
from tests.sharding.common import (
    allocated,
    assert_same_step,
    error,
    fp32,
    loss_of,
    saved_for_backward,
    share,
    step,
    with_lora,
    without_code_generation,
)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.name = nn.Linear(16, 16), "a"

    def forward(self, x):
        return x + self.layer(x).tanh() * x.sigmoid() * (0.1 + len(self.name))


def stack(block=Gated, depth=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), *(block() for _ in range(depth)))


def test_buckets_and_captions_compile_a_few_times(pools):
    def check():
        with without_code_generation(graphs := []), warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*compiled")
            model = with_lora("qwen_image", num_layers=1)
            fsdp_wrapper(model, FSDPConfig(compile=True, recompute="full"))
            for height, width, text in itertools.product((3, 4, 6), (3, 5), (5, 7, 9, 10)):
                batch = tiny.inputs("qwen_image", height=height, width=width, text=text)
                loss_of(model, batch).backward()
        return len(graphs)

    assert pools(1).call(check)[0] <= 4  # for 24 shapes


def test_falling_back_is_said_once_and_stays_exact(pools):
    class Branching(Gated):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    def check():
        batch = {"input": torch.ones(2, 16)}
        with without_code_generation([]), pytest.warns(UserWarning) as caught:
            model = fsdp_wrapper(stack(Branching), fp32(compile=True, recompute="full"))
            for _ in range(2):
                assert_same_step(model, stack(Branching), batch)
            model, plain = fsdp_wrapper(stack(), fp32(compile=True)), stack()
            with patch.object(compilation, "VERSIONS", 2):
                for count in range(5):
                    model[1].name = plain[1].name = "a" * count  # a constant, to the compiler
                    assert_same_step(model, plain, batch)
        first, second = (str(w.message) for w in caught if "compiled" in str(w.message))
        assert "Branching can't be compiled as one graph" in first
        assert "Gated was compiled 2 times" in second

    pools(1).call(check)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real="Triton"))]
)
def test_without_gradients_inductor_gives_the_same_bits(pools, device):
    def check():
        model = fsdp_wrapper(stack(), FSDPConfig(compile=True, recompute="offload"))
        batch = share({"input": torch.randn(8, 16)})
        with torch.inference_mode():
            sampled = model(batch["input"].clone())
        trained = model(**batch)
        trained.sum().backward()
        assert torch.equal(sampled, trained) and not sampled.requires_grad
        assert not torch.equal(fsdp_wrapper(stack())(**batch), trained)  # eager code rounds more

    pools(1, device).call(check)


def test_a_shape_keeps_its_version_with_and_without_gradients(pools):
    def check():
        ran, numbers = [], itertools.count()

        def backend(graph, inputs):
            number = next(numbers)
            return lambda *args: ran.append(number) or graph(*args)

        def versions(seq, gradients, **options):
            ran.clear()
            with torch.set_grad_enabled(gradients):
                output = model(tiny.inputs("llama", seq=seq)["input_ids"], **options)
            return list(ran), output.past_key_values is not None

        with patch.object(
            torch, "compile", lambda f, stock=torch.compile: stock(f, backend=backend)
        ):
            model = fsdp_wrapper(with_lora("llama"), FSDPConfig(compile=True))
        assert versions(6, False, use_cache=False) == ([0, 1], False)
        assert versions(9, False, use_cache=False) == ([2, 3], False)
        assert versions(6, True) == ([0, 1], False)
        assert versions(6, False) == ([], True)  # decoding gets its cache

    pools(1).call(check)


def test_a_pass_without_gradients_keeps_no_activations(pools):
    def check():
        with without_code_generation([]):
            model, x = fsdp_wrapper(stack(depth=12), fp32(compile=True)), torch.ones(4096, 16)
        model(x)
        return [
            allocated(call).max() for call in (torch.no_grad()(lambda: model(x)), lambda: model(x))
        ]

    without, with_gradients = pools(1).call(check)[0]
    assert without < with_gradients / 3


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"fp8_matmul": True}], ids=str)
def test_rounded_layers_are_recomputed_like_plain_ones(pools, options):
    def kept_bytes(**options):
        config = FSDPConfig(compile=True, recompute="full", **options)
        with without_code_generation([]):
            model = fsdp_wrapper(stack().requires_grad_(False), config)
        x = torch.ones(1, 1024, 16, requires_grad=True)
        model(x)  # tracing saves tensors too
        kept = saved_for_backward(lambda: model(x))
        return sum(tensor.nbytes for tensor in kept if tensor.numel() >= x.numel())

    assert pools(1).call(kept_bytes, **options) == pools(1).call(kept_bytes)


def test_adapters_compute_in_bf16(pools):
    class Upcasts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten._to_copy.default and result.ndim > 2:
                self.count += (args[0].dtype, result.dtype) == (torch.bfloat16, torch.float32)
            return result

    def upcasts(model, name, **options):
        fsdp_wrapper(model, FSDPConfig(**options))
        with Upcasts() as mode:
            model(**tiny.inputs(name))
        return mode.count

    def check():
        for name in tiny.NAMES[:5]:
            base = upcasts(tiny.build(name), name)
            assert upcasts(with_lora(name), name) == base
            assert upcasts(with_lora(name), name, quantize="int8") == base

    pools(1).call(check)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"quantize": "int8", "cache_modulation": True}, 0.02),
        ({"quantize": "nf4", "cpu_offload": "frozen"}, 0.02),
        ({"quantize": "fp8", "fp8_matmul": True}, 0.1),
    ],
    ids=["int8", "nf4-streamed", "fp8"],
)
def test_on_a_card_it_combines_with_quantizing_streaming_and_fp8(pools, options, tolerance):
    def gradients(compile):
        config = FSDPConfig(recompute="full", compile=compile, **options)
        model = fsdp_wrapper(with_lora("qwen_image"), config)
        return [step(model, share(tiny.inputs("qwen_image")))[1] for _ in range(2)][-1]

    def check():
        ours, eager = gradients(True), gradients(False)
        return error({name: ours[name] for name in eager}, eager)

    assert pools(1, "cuda").call(check)[0] < tolerance
