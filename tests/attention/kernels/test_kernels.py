"""The block kernels, and the private torch operators under them."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from dtrain_nb import DtrainError
from dtrain_nb.attention.kernels import adapters, dispatch
from dtrain_nb.attention.kernels.adapters import CpuFlash, NpuFusion, Operands, Plain
from dtrain_nb.attention.kernels.dispatch import block_backward, block_forward, check_kernel, merge
from tests.attention import npu_model
from tests.attention.reference import SPLITTING, case_errors, failures, one_process


@contextmanager
def on_npu_model():
    """CPU tensors go through the NPU adapter, to the model of its operator."""
    with patch.dict(dispatch.KERNELS, cpu=lambda x: NpuFusion()):
        npu_model.install()
        try:
            yield
        finally:
            del sys.modules["torch_npu"]


def randn(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def run_block(x, grad):
    out, lse = block_forward(x)
    return [out, *block_backward(x, grad, out, lse)]


@pytest.mark.parametrize("adapter", [CpuFlash, Plain])
@pytest.mark.parametrize("kind", ["whole", "causal", "masked"])
def test_a_block_is_exact_whatever_its_strides(adapter, kind, monkeypatch):
    monkeypatch.setitem(dispatch.KERNELS, "cpu", lambda x: adapter())
    monkeypatch.setattr(Plain, "queries_at_once", 4)
    (q, grad), (k, v) = randn(2, 2, 4, 8, 11).mT, randn(2, 2, 2, 8, 11).mT
    assert q.stride(-1) != 1
    key_mask = (
        torch.tensor([[True, False] * 5 + [True], [False] * 11]) if kind == "masked" else None
    )
    visible = None if key_mask is None else key_mask[:, None, None]
    got = run_block(Operands(q, k, v, 0.3, kind == "causal", visible), grad)
    options = {"is_causal": kind == "causal", "key_mask": key_mask, "scale": 0.3}
    torch.testing.assert_close(got, one_process([q, k, v, grad], options), atol=1e-12, rtol=0)


def test_a_fully_masked_row_has_no_weight_in_a_merge():
    q, k, v = randn(3, 1, 2, 5, 8)
    out, lse = block_forward(Operands(q, k, v, 0.3))
    wanted = out.clone(), lse.clone()
    hidden = block_forward(
        Operands(q, k, v, 0.3, visible=torch.zeros(1, 1, 1, 5, dtype=torch.bool))
    )
    merge(out, lse, *hidden)
    torch.testing.assert_close((out, lse), wanted)
    merge(*hidden, *(t.clone() for t in hidden))
    assert not hidden[0].any() and hidden[1].isneginf().all()


@pytest.mark.parametrize(("queries", "keys", "heads"), [(0, 3, 2), (3, 0, 2), (3, 3, 0)])
def test_empty_blocks_leave_the_process_alive(queries, keys, heads):
    q, k = randn(1, heads, queries, 8), randn(1, heads, keys, 8)
    results = run_block(Operands(q, k, k, 1.0), q)
    assert [t.shape for t in results] == [q.shape, q.shape, k.shape, k.shape]
    assert not any(t.any() for t in results)


@pytest.mark.parametrize("adapter", [adapters.Cudnn, adapters.Flash, adapters.Efficient])
def test_cuda_adapters_fit_the_operators_shapes(adapter):
    q, k = (torch.empty(2, h, n, 64, dtype=torch.half, device="meta") for h, n in [(4, 41), (2, 9)])
    masked = adapter is adapters.Efficient
    visible = torch.empty(2, 1, 1, 9, dtype=torch.bool, device="meta") if masked else None
    x = Operands(q, k, k, 0.1, visible=visible)
    out, lse = adapter().forward(x)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)
    assert [t.shape for t in adapter().backward(x, out, out, lse)] == [q.shape, k.shape, k.shape]


def test_cuda_prefers_cudnn_until_shapes_keep_changing(monkeypatch):
    monkeypatch.setattr(adapters, "_planned", set())
    monkeypatch.setattr(adapters, "_torch_prefers_cudnn", lambda device: True)
    for name in ("cudnn", "flash", "efficient"):
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{name}_attention", lambda params: True)

    def picked(tokens, visible=None):
        q = torch.empty(1, 2, tokens, 64)
        return adapters.cuda_kernel(Operands(q, q, q, 1.0, visible=visible)).name

    with torch.inference_mode():
        names = [picked(200 + n) for n in range(adapters.CUDNN_SHAPES + 1)]
    assert set(names[:-1]) == {"cuDNN"} and names[-1] == "flash" and picked(200) == "cuDNN"
    assert picked(200, torch.ones(1, 1, 1, 200, dtype=torch.bool)) == "memory-efficient"


def test_every_algorithm_is_exact_on_the_model_of_the_npu_operator(pools):
    def run():
        with on_npu_model():
            assert "npu_fusion_attention" in check_kernel("cpu")
            return [case_errors(algo, range(10)) for algo in SPLITTING]

    for results in pools(4).call(run):
        assert not failures(results, 1e-10)


@pytest.mark.parametrize("fault", ["scale", "lse", "gradient", "nan"])
def test_the_self_check_finds_a_wrong_kernel(fault, monkeypatch):
    class Faulty(CpuFlash):
        def forward(self, x):
            out, lse = super().forward(x._replace(scale=1.0) if fault == "scale" else x)
            return out * (torch.nan if fault == "nan" else 1), lse * (1.44 if fault == "lse" else 1)

        def backward(self, x, grad, out, lse):
            own = super().forward(x) if fault == "gradient" else (out, lse)
            return super().backward(x, grad, *own)

    assert "\n" not in check_kernel("cpu")
    monkeypatch.setitem(dispatch.KERNELS, "cpu", lambda x: Faulty())
    with pytest.raises(DtrainError, match="is wrong in float32"):
        check_kernel("cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("off", [(), ("cudnn",), ("cudnn", "flash")])
def test_each_cuda_kernel_passes_the_self_check(pools, off):
    def run():
        refusals = {f"can_use_{name}_attention": lambda params: False for name in off}
        with patch.dict(vars(torch.backends.cuda), refusals):
            return check_kernel("cuda")

    assert "matches plain attention" in pools(1, "cuda").call(run)[0]
