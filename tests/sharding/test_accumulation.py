"""Gradients are reduced once a step where that is free, and stay those of one process."""

from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dtrain_nb import ConfigError, FSDPConfig, fsdp_wrapper, init_distributed
from dtrain_nb.sharding import gradients as module
from dtrain_nb.sharding.gradients import accumulation, defer_gradient_sync
from tests.sharding.common import error, fp32, gradients


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x, expert):
        return x + self.experts[expert](x).tanh()


class Net(nn.Module):
    """Its last block never runs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(4, 4), nn.ModuleList(Experts() for _ in range(3))

    def forward(self, x, expert):
        return self.blocks[1](self.blocks[0](self.first(x), expert), expert).square().mean()


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.update(kind for kind in ("reduce_scatter", "allreduce") if kind in func.name())
        return func(*args, **kwargs or {})


def micro_batch(rank, index):
    """Expert 0 serves only rank 0's first micro-batch, and expert 3 none."""
    return torch.arange(4.0) * (1 + rank) / (2 + index), min(rank + index, 2)


def accumulate(model, count=3, between=lambda index: None, last=True):
    with accumulation(model):
        for index in range(count):
            between(index)
            with nullcontext() if last and index == count - 1 else defer_gradient_sync(model):
                model(*micro_batch(init_distributed().rank, index)).backward()
    return model


def expected(between=lambda model, index: None):
    plain, ranks = Net(), init_distributed().size
    for index in range(3):
        between(plain, index)
        for rank in range(ranks):
            (plain(*micro_batch(rank, index)) / ranks).backward()
    return gradients(plain)


CASES = {  # the config, the limit for small gradients, and how often each collective runs
    "small": (fp32(), 2**28, {"reduce_scatter": 1, "allreduce": 1}),
    "bf16": (FSDPConfig(), 2**28, {"reduce_scatter": 1, "allreduce": 1}),
    "large": (fp32(), 0, {"reduce_scatter": 3, "allreduce": 3}),
    "replicas": (fp32("NO_SHARD"), 0, {"allreduce": 1}),
    "offloaded": (fp32("NO_SHARD", cpu_offload=True), 0, {"allreduce": 3}),
    "hybrid": (fp32("HYBRID_SHARD", num_shard=2), 0, {"reduce_scatter": 3, "allreduce": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_collectives_are_counted_and_gradients_are_exact(pools, case):
    def check():
        config, limit, times = CASES[case]
        with patch.object(module, "SMALL_GRADIENTS", limit):
            with Collectives() as once:
                accumulate(fsdp_wrapper(Net(), config), count=1)
            with Collectives() as thrice:
                model = accumulate(fsdp_wrapper(Net(), config))
            assert {kind: thrice.seen[kind] / n for kind, n in once.seen.items()} == times
            # The step's last micro-batch may go to another model.
            skipped = accumulate(fsdp_wrapper(Net(), config), last=False)
        for ours in (model, skipped):
            assert error(gradients(ours), expected()) < (0.02 if case == "bf16" else 1e-6)

    pools(4 if case == "hybrid" else 2).call(check)


def test_a_failed_step_leaves_nothing_held_back(pools):
    def check():
        model = fsdp_wrapper(Net(), fp32())
        with pytest.raises(ZeroDivisionError):
            accumulate(model, between=lambda index: 1 / (2 - index))
        assert error(gradients(accumulate(model)), expected()) < 1e-6

    pools(2).call(check)


def test_freezing_between_micro_batches(pools):
    def switch(model, index):
        model.blocks[0].experts[0].requires_grad_(index == 0)
        model.blocks[0].experts[2].requires_grad_(index > 0)

    def check():
        model = fsdp_wrapper(Net(), fp32())
        accumulate(model, between=lambda index: switch(model, index))
        assert error(gradients(model), expected(switch)) < 1e-6
        model = fsdp_wrapper(Net(), fp32("HYBRID_SHARD", num_shard=2))
        with patch.object(module, "SMALL_GRADIENTS", 0), pytest.raises(ConfigError, match="unfroz"):
            accumulate(model, between=lambda index: switch(model, index))

    pools(4).call(check)
