"""A skipped step's report names the rank, the samples and the first module at fault."""

import contextlib
import io
import math

import pytest
import torch
from torch import nn

from dtrain_nb import Trainer, make_loader
from tests.training import toy


class Photos(list):
    def describe(self, index):
        return f"photo_{index}.png"


def photos(special):
    rows = Photos({"x": torch.full((2, 3), 1.0 + index)} for index in range(8))
    rows[6]["x"][1, 2] = special
    return rows


def report(model, loss_fn, rows, steps=1, accumulation=2):
    data = make_loader(rows, len(rows), shuffle=False, grad_accumulation=accumulation)
    trainer = Trainer(model, torch.optim.SGD(model.parameters(), 1e-3), loss_fn, data)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        history = trainer.fit(steps)
    return said.getvalue(), history


def size(model, batch):
    return model(batch["x"]).square().mean()


def rank_with(pool, index):
    def run():
        batches = make_loader(photos(0), 8, shuffle=False, grad_accumulation=2).next_step()
        return any(index in batch.indices for batch in batches)

    return pool.call(run).index(True)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_bad_sample_is_named(pools, recompute):
    def run():
        return report(toy.shard(toy.net(), recompute=recompute), size, photos(math.nan))[0]

    lines = pools(2).call(run)[0].splitlines()
    assert lines[1:] == [
        f"  Rank {rank_with(pools(2), 6)}, photo_6.png: first in the output of model.first "
        "(Linear), and batch['x'] wasn't finite to begin with."
    ]


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


class Rooted(toy.Block):
    def __init__(self):
        super().__init__(0)
        self.scale, self.root = nn.Parameter(torch.ones(3)), Root()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(self.root(x * self.scale))


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_bad_gradient_is_traced_to_its_module(pools, recompute):
    def run():
        model = toy.shard(nn.Sequential(Rooted(), Rooted()), recompute=recompute)
        return report(model, size, photos(0))[0]

    said = pools(2).call(run)[0]
    assert "photo_6.png: first in the gradient in model.0.root (Root), at SqrtBackward0." in said
    assert len(said.splitlines()) == 2


def test_a_fault_in_the_loss_is_traced_to_its_sample():
    said, _ = report(toy.net(), lambda m, b: (m(b["x"]) / b["x"]).mean(), list(photos(0)))
    assert "Rank 0, sample 6: first in the loss that loss_fn made." in said


def test_the_replay_draws_the_same_dropout_and_leaves_no_trace():
    def unlucky(model, batch):
        return model(batch["x"]).mean() / (torch.rand(()) > 0.5)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(2))
    state = torch.get_rng_state()
    said, history = report(model, unlucky, photos(1), steps=8, accumulation=1)
    after = torch.rand(())
    torch.set_rng_state(state)
    *draws, expected = (torch.rand(()) for _ in range(9))

    assert history["skipped"] == [n + 1 for n, draw in enumerate(draws) if draw <= 0.5] != []
    assert said.count("first in the loss") == len(history["skipped"]) and after == expected
    assert model[1].num_batches_tracked == 8
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_healthy_step_runs_once_and_without_hooks():
    calls = []

    def loss_fn(model, batch):
        calls.append(len(model._forward_hooks))
        return size(model, batch)

    report(toy.net(), loss_fn, photos(1), steps=3, accumulation=1)
    assert calls == [0, 0, 0]
