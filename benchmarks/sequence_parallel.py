"""Sequence-parallel attention on two CPU ranks, and DistFlashAttn's schedule in counts."""

import sys
import time
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.report import Row, report
from dtrain_nb import Pool, SequenceParallel
from dtrain_nb.attention.algorithms.partition import Partition
from dtrain_nb.attention.layout import Layout, causal_work

RANKS, HEADS, DIM, REPEATS = 2, 2, 64, 7


def plain_ring(ranks, tokens):
    """Contiguous shards that go round the ring: "data_parallel" adds no order or schedule."""
    return Partition("data_parallel", ranks, 1, (tokens,))


def diffusers_ulysses():
    config = ParallelConfig(ContextParallelConfig(ulysses_degree=RANKS))
    mesh = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("ring", "ulysses"))
    config.setup(dist.get_rank(), RANKS, torch.device("cpu"), mesh=mesh)

    def attend(*tensors):
        return dispatch_attention_fn(*(t.transpose(1, 2) for t in tensors), parallel_config=config)

    return attend


def seconds(attend, heads, tokens):
    """Forward and backward, until the slower rank is done."""
    # Tokens before heads in memory, as a model's projections leave them.
    q, k, v = (torch.randn(1, tokens, heads, DIM).transpose(1, 2).requires_grad_() for _ in "qkv")
    dist.barrier()
    start = time.perf_counter()
    out = attend(q, k, v)
    out.backward(out.detach())
    dist.barrier()
    return time.perf_counter() - start


def measure(tokens):
    torch.set_num_threads(1)
    share = HEADS, tokens // RANKS
    stock = partial(F.scaled_dot_product_attention, is_causal=True)
    layouts = {
        algo: SequenceParallel(algo).layout(tokens)
        for algo in ("zigzag_ring_attn", "ulysses_attn", "dist_flash_attn")
    }
    layouts["plain ring"] = Layout(plain_ring(RANKS, tokens))
    runs = {name: (partial(x.attention, is_causal=True), *share) for name, x in layouts.items()}
    runs["perfect"] = stock, HEADS // RANKS, tokens
    runs["alone"] = stock if dist.get_rank() == 0 else lambda q, k, v: q[:, :, :1], HEADS, tokens
    runs["not causal"] = layouts["ulysses_attn"].attention, *share
    runs["diffusers"] = diffusers_ulysses(), *share
    trials = [{name: seconds(*run) for name, run in runs.items()} for _ in range(REPEATS)]
    return {name: median(trial[name] for trial in trials) for name in runs}


def schedule_rows(ranks, tokens=40_960):
    """Rounds, and the share of all causal work that lies on the slowest path through them."""
    ours, ring = (
        causal_work(partition)[1]
        for partition in (
            Partition("dist_flash_attn", ranks, 1, (tokens,)),
            plain_ring(ranks, tokens),
        )
    )
    path, ring_path = (100 * sum(map(max, w)) / sum(map(sum, w)) for w in (ours, ring))
    what = f"DistFlashAttn on {ranks} ranks, counted"
    return [
        Row(f"{what}: rounds", len(ours), len(ring), "plain ring", "rounds"),
        Row(f"{what}: longest path", path, ring_path, "plain ring", "% of all work"),
        Row(f"{what}: balance", path, 100 / ranks, "perfect split", "% of all work"),
    ]


def main(tokens=8192):
    with Pool(RANKS, "cpu") as pool:
        took = pool.call(measure, tokens)[0]
    zigzag, ulysses = took["zigzag_ring_attn"], took["ulysses_attn"]
    rows = [
        Row("Zigzag ring, causal", zigzag, took["perfect"], "perfect split", target=0.9),
        Row("Ulysses, causal", ulysses, took["perfect"], "perfect split", target=0.9),
        Row("Zigzag ring, causal", zigzag, took["alone"], "one process"),
        Row("Zigzag ring, causal", zigzag, took["plain ring"], "plain ring"),
        Row("DistFlashAttn, causal", took["dist_flash_attn"], took["plain ring"], "plain ring"),
        Row("Ulysses, not causal", took["not causal"], took["diffusers"], "diffusers' Ulysses"),
        *(row for ranks in (4, 5, 8) for row in schedule_rows(ranks)),
    ]
    method = (
        f"Attention forward and backward at {tokens:,} tokens, {HEADS} heads of {DIM}, fp32, on "
        f"{RANKS} ranks of one thread each; median of {REPEATS}. The perfect split is stock "
        "attention on half the heads on each rank at once, with no transfer. The plain ring "
        "passes contiguous shards, with our kernel. Diffusers' Ulysses can't be causal, and on "
        "its default backend it repeats the forward in backward. On two ranks DistFlashAttn has "
        "no round to save; its schedule for more ranks is counted in query-key pairs, not timed."
    )
    report("sequence_parallel", rows, method)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
