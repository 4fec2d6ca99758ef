"""Every algorithm against one-process attention, on real ranks."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import ConfigError, SequenceParallel
from dtrain_nb.attention.algorithms import masks, p2p, passes
from dtrain_nb.runtime.internals.torch_tracing import FlopCounter
from tests.attention.reference import SPLITTING, case_error, case_errors, failures
from tests.tiny import SIMULATED


@pytest.mark.parametrize("algo", SPLITTING)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_output_and_gradients_match_one_process(pools, ranks, algo):
    def run():
        errors = case_errors(algo, range(100 * ranks, 100 * ranks + 24))
        with patch.object(masks, "MASK_SIDE", 4):  # as if the sequences were long
            return errors | case_errors(algo, range(8))

    assert not failures(pools(ranks).call(run), 1e-10)


def test_groups_work_side_by_side_and_data_parallel_splits_nothing(pools):
    def run():
        sp = SequenceParallel("dist_flash_attn", degree=2)
        errors = case_errors("dist_flash_attn", range(sp.data_rank, 9, 2), degree=2)
        alone = SequenceParallel("data_parallel")
        places = sp.data_rank, sp.data_size, alone.data_rank, alone.data_size
        return errors | case_errors("data_parallel", range(10, 14)), places

    errors, places = zip(*pools(4).call(run), strict=True)
    assert not failures(errors, 1e-10)
    assert places == ((0, 2, 0, 4), (0, 2, 1, 4), (1, 2, 2, 4), (1, 2, 3, 4))


def test_bf16_over_four_ranks_is_as_close_as_in_one_process(pools):
    def run():
        tensors = list(torch.randn(4, 1, 4, 256, 32, generator=torch.Generator().manual_seed(0)))
        return [
            case_error(SequenceParallel(algo), tensors, {"is_causal": True}, dtype=torch.bfloat16)
            for algo in ("data_parallel", *SPLITTING)
        ]

    alone, *split = pools(4).call(run)[0]
    assert max(split) < 2 * alone


def test_gather_gives_gradients_whose_mean_is_that_of_the_mean_loss(pools):
    def run():
        whole = torch.arange(7.0, requires_grad=True)
        layout = SequenceParallel("zigzag_ring_attn").layout(7)
        gathered = layout.gather(layout.split(whole, -1).square(), -1)
        (gathered.sum() * dist.get_rank()).backward()
        return gathered.detach(), whole.grad

    gathered, grads = zip(*pools(3).call(run), strict=True)
    assert all(torch.equal(g, torch.arange(7.0).square()) for g in gathered)
    assert torch.equal(sum(grads) / 3, 2 * torch.arange(7.0))


@pytest.mark.parametrize("algo", ["zigzag_ring_attn", "dist_flash_attn"])
def test_transfers_are_under_way_during_every_block(pools, algo):
    def run():
        moving, computed = set(), []
        start, wait, attend = p2p.Transfer.__init__, p2p.Transfer.wait, passes.Pass.attend

        def started(self, *args):
            start(self, *args)
            moving.update([self] if self._requests else [])

        def attended(self, pair, *args):
            computed.append((pair, bool(moving)))
            return attend(self, pair, *args)

        layout = SequenceParallel(algo).layout(16)
        q = torch.ones(1, 1, 4, 8)
        with (
            patch.object(p2p.Transfer, "__init__", started),
            patch.object(p2p.Transfer, "wait", lambda self: (moving.discard(self), wait(self))),
            patch.object(passes.Pass, "attend", attended),
        ):
            layout.attention(q, q, q, is_causal=True)
        return computed

    results = pools(4).call(run)
    steps = 4 if algo == "zigzag_ring_attn" else 3
    assert max(map(len, results)) == steps
    assert all(moving for computed in results for _, moving in computed[: steps - 1])
    if algo == "dist_flash_attn":
        assert [pair for pair, _ in results[0]] == [(0, 0), (3, 0)]


def test_the_ranks_flops_add_up_to_those_of_stock_attention(pools):
    def flops(attend, tokens):
        q = torch.ones(2, 4, tokens, 8, requires_grad=True)
        with FlopCounter() as counter:
            attend(q, q, q, is_causal=True).sum().backward()
        return counter.total

    def run():
        return [flops(SequenceParallel(algo).layout(16).attention, 8) for algo in SPLITTING]

    stock = flops(torch.nn.functional.scaled_dot_product_attention, 16)
    assert stock and torch.tensor(pools(2).call(run)).sum(0).tolist() == [stock] * len(SPLITTING)


def test_what_backward_keeps_is_linear_in_the_local_length(pools):
    def run():
        layout, sizes = SequenceParallel("zigzag_ring_attn").layout(512), []
        q = torch.ones(1, 2, 256, 8, requires_grad=True)
        masks = {
            "key_mask": torch.arange(512)[None] > 9,
            "documents": torch.arange(512)[None] // 99,
        }
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            layout.attention(q, q, q, True, window=50, **masks)
        return max(sizes)

    assert pools(2).call(run) == [2 * 256 * 8] * 2


def test_autocast_is_followed():
    layout = SequenceParallel("data_parallel").layout(4)
    q = torch.ones(1, 1, 4, 8)
    with torch.autocast("cpu"):
        assert layout.attention(q, q, q.bfloat16()).dtype == torch.bfloat16


def test_rerunning_a_cell_makes_no_new_groups(pools):
    def run():
        SequenceParallel(degree=2)
        before = dist.get_pg_count()
        SequenceParallel("hybrid", degree=2), SequenceParallel(degree=2)
        return dist.get_pg_count() - before

    assert pools(4).call(run) == [0] * 4


def test_auto_says_what_it_picked(capsys, pools):
    def run():
        picked = [SequenceParallel() for _ in range(4)]
        for sp, heads in zip(picked, (8, 2, 3, None), strict=True):
            sp.layout(8, heads=heads)
        return [(sp.algo, sp.ulysses_degree) for sp in picked]

    zigzag = ("zigzag_ring_attn", None)
    assert pools(4).call(run) == [[("ulysses_attn", None), ("hybrid", 2), zigzag, zigzag]] * 4
    capsys.readouterr()
    SequenceParallel().layout(4, heads=2)
    assert "Picked SequenceParallel('data_parallel', degree=1) for 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "zigzag"}, "Choose from: zigzag_ring_attn"),
        ({"degree": 2}, "degree=2 must divide the number of ranks, 1"),
        ({"degree": 0}, "degree=0"),
        ({"degree": True}, "degree=True"),
        ({"algo": "ulysses_attn", "ulysses_degree": 1}, "is for algo='hybrid'"),
        ({"algo": "hybrid", "ulysses_degree": 3}, "ulysses_degree=3 must divide"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        SequenceParallel(**options)


def test_bad_tensors_are_named():
    sp = SequenceParallel("data_parallel")
    layout, q = sp.layout(4), torch.ones(1, 2, 4, 8)
    for message, call in {
        "seq_len=0": lambda: sp.layout(0),
        "the whole sequence": lambda: layout.split(q, 1),
        "this rank's share": lambda: layout.gather(q, 3),
        r"\(batch, heads, 4, dim\)": lambda: layout.attention(*[q.transpose(1, 2)] * 3),
        "the same dtype": lambda: layout.attention(q, q, q.double()),
        "window=0": lambda: layout.attention(q, q, q, window=0),
        "booleans or integers": lambda: layout.attention(q, q, q, key_mask=torch.zeros(1, 4)),
    }.items():
        with pytest.raises(ConfigError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("algo", SPLITTING)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_algorithm_is_exact_on_nccl(pools, ranks, algo):
    seeds, longest = (range(2), 40) if SIMULATED else (range(16), 1200)  # across kernels' tiles
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 1e-4), (torch.half, 1e-2)):
        results = pools(ranks, "cuda").call(
            case_errors, algo, seeds, longest=longest, device="cuda", dtype=dtype
        )
        assert not failures(results, tolerance)
