"""Packed documents and windows on the variable-length kernel."""

import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from dtrain_nb import SequenceParallel
from dtrain_nb.attention.algorithms import passes
from dtrain_nb.attention.algorithms.partition import Partition
from dtrain_nb.attention.kernels.adapters import Operands
from dtrain_nb.attention.kernels.dispatch import check_kernel
from dtrain_nb.attention.kernels.varlen import has_varlen
from tests.attention import flash_model
from tests.attention.reference import SPLITTING, case_error, failures, random_case


def ragged_case(seed, longest=45):
    tensors, options = random_case(seed, longest)
    if not {"window", "documents"} & options.keys():
        options["window"] = random.Random(seed).randint(1, tensors[0].shape[2])
    return tensors, options


def packed(batch, length, mean):
    generator = torch.Generator().manual_seed(0)
    return (torch.rand(batch, length, generator=generator) < 1 / mean).cumsum(1)


@pytest.mark.parametrize("release", flash_model.RELEASES)
def test_any_mask_is_exact_on_one_rank(release):
    sp = SequenceParallel("data_parallel")
    with flash_model.installed(release) as calls:
        errors = {seed: case_error(sp, *ragged_case(seed)) for seed in range(60)}
        assert "variable-length" in check_kernel("cpu")
    assert not failures([errors], 1e-10) and calls["forward"] == calls["backward"] >= 50


def test_every_algorithm_is_exact(pools):
    def run():
        with flash_model.installed() as calls:
            errors = {
                (algo, seed): case_error(SequenceParallel(algo), *ragged_case(seed))
                for at, algo in enumerate(SPLITTING)
                for seed in range(20 * at, 20 * at + 12)
            }
        assert calls["backward"]
        return errors

    assert not failures(pools(4).call(run), 1e-10)


@pytest.mark.parametrize(
    ("algo", "batch", "documents", "window"),
    [
        ("zigzag_ring_attn", 1, 400, None),
        ("zigzag_ring_attn", 4, 50_000, None),
        ("zigzag_ring_attn", 4, None, 4096),
        ("zigzag_ring_attn", 1, 3000, 4096),
        ("dist_flash_attn", 1, 3000, 4096),
        ("dist_flash_attn", 4, None, 50_000),
    ],
)
def test_a_million_tokens_take_one_call_for_each_block_of_the_ring(algo, batch, documents, window):
    grid = Partition(algo, 8, 1, (2**20 // batch,))
    documents = documents and packed(batch, 2**20 // batch, documents)
    plan = passes.plan_for(grid, batch, True, window, documents=documents)
    blocks = [plan.blocks(5, owner, varlen=True) for owner in range(8)]
    assert max(map(len, blocks)) == 1 and all(b.varlen for found in blocks for b in found)
    assert blocks[5][0].varlen.queries is blocks[5][0].varlen.keys is None, "own tokens are copied"


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 4])
def test_padding_at_position_zero_is_one_sequence(causal, window):
    """The kernel's backward takes megabytes for each sequence."""
    documents = torch.arange(60).repeat(3, 1)  # the last row is all padding
    documents[0, :9], documents[1, :14] = -1, -1
    grid = Partition("data_parallel", 1, 1, (60,))
    blocks = passes.plan_for(grid, 3, causal, window, None, documents).blocks(0, 0, varlen=True)
    assert sum(len(block.varlen.query_edges) - 1 for block in blocks) == 4
    torch.manual_seed(0)
    options = {"is_causal": causal, "window": window, "documents": documents}
    with flash_model.installed():
        sp = SequenceParallel("data_parallel")
        assert case_error(sp, torch.randn(4, 3, 2, 60, 8), options) < 1e-10


def test_the_cuda_branch_fits_the_installed_operators(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda params: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    key_mask = torch.arange(96) >= torch.tensor([[0], [7]])
    grid = Partition("data_parallel", 1, 1, (96,))
    plan = passes.plan_for(grid, 2, True, 16, key_mask, packed(2, 96, 20))
    with FakeTensorMode(allow_non_fake_inputs=True):
        q, k = (torch.empty(2, n, 96, 64, dtype=torch.bfloat16, device="cuda") for n in (4, 2))
        (block,), x = plan.blocks(0, 0, q.device, has_varlen(q)), Operands(q, k, k, 0.1)
        out, lse = block.varlen.forward(x)
        grads = block.varlen.backward(x, out, out, lse)
    assert block.varlen.key_edges.is_cuda and (lse.shape, lse.dtype) == (q.shape[:3], torch.float32)
    assert [t.shape for t in (out, *grads)] == [q.shape, q.shape, k.shape, k.shape]


@pytest.mark.gpu
@pytest.mark.parametrize("algo", SPLITTING)
def test_the_real_kernel_is_as_exact_as_half_precision(pools, algo):
    def run():
        assert has_varlen(torch.empty(1, 1, 1, 16, dtype=torch.half, device="cuda"))
        sp, where = SequenceParallel(algo), {"device": "cuda", "dtype": torch.half}
        return {seed: case_error(sp, *ragged_case(seed, 700), **where) for seed in range(24)}

    assert not failures(pools(2, "cuda").call(run), 5e-3)
