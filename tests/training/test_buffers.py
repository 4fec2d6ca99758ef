"""Buffers that forward passes update survive a look at the run, and a step with a NaN."""

import copy
import gc
import math
import pickle
import weakref
from contextlib import contextmanager, suppress

import pytest
import torch
from torch import nn

from dtrain_nb import Trainer, make_loader
from dtrain_nb.training import modules
from tests.training import toy


class Codebook(nn.Module):
    """Follows its inputs, through `.data` or by assignment, as published ones do."""

    def __init__(self, assigns=False):
        super().__init__()
        self.assigns = assigns
        self.register_buffer("code", torch.ones(6))

    def forward(self, x):
        new = self.code.lerp(x.detach().reshape(-1, 6).mean(0), 0.1)
        if self.assigns:
            self.code = new
        else:
            self.code.data.copy_(new)
        return x - new


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(6),
    "batch norm without weights": lambda: nn.BatchNorm1d(6, affine=False),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    "spectral norm as a hook": lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
    "codebook": Codebook,
    "codebook that assigns": lambda: Codebook(assigns=True),
}


def net(kind="batch norm"):
    return nn.Sequential(nn.Linear(6, 6), LAYERS[kind]())


def state(model):
    return {name: value.clone() for name, value in model.named_buffers()}


def assert_state(model, expected):
    torch.testing.assert_close(state(model), expected, rtol=0, atol=0)


@contextmanager
def look(model):
    updates = modules.ForwardUpdates(list(model.modules()))
    with suppress(KeyboardInterrupt), updates.watching():
        yield
    updates.undo()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_look_leaves_no_trace(kind, mode):
    before = state(model := net(kind))
    with look(model), mode():
        model(torch.randn(3, 6)), model[1](torch.full((3, 6), math.nan))
        assert any(not torch.equal(before[name], now) for name, now in state(model).items())
    assert_state(model, before)
    model(torch.randn(3, 6)).sum().backward()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_nor_does_a_call_that_is_cut_short(error):
    def fail(*_):
        raise error

    before = state(model := net().append(nn.Identity()))
    model[2].register_forward_hook(fail)
    with look(model), suppress(ValueError):
        model(torch.randn(3, 6))
    assert_state(model, before)


def calibrate(model):
    torch.optim.swa_utils.update_bn([torch.randn(3, 6)], model)


def load(model):
    model(torch.randn(3, 6))
    model.load_state_dict(net().state_dict() | {"1.running_var": torch.full((6,), 3.0)})


def train(model):
    model(torch.randn(3, 6)).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize(
    "change", [calibrate, load, train, lambda m: m[1].running_var.data.mul_(2)]
)
def test_what_a_cell_changes_on_purpose_stays(change):
    train(model := net())
    before = state(model)
    with look(model):
        change(model)
        wanted = state(model)
    assert (wanted["1.running_var"] != before["1.running_var"]).all()
    assert_state(model, wanted)


def test_training_a_probe_on_the_models_features_is_a_look():
    before, probe = state(model := net()), nn.Linear(6, 1)
    with look(model):
        probe(model(torch.randn(3, 6))).sum().backward()
        torch.optim.SGD(probe.parameters(), 0.1).step()
    assert_state(model, before)


def test_a_cell_may_copy_and_delete_the_model():
    kept = [net()]
    updates, reference = modules.ForwardUpdates(list(kept[0].modules())), weakref.ref(kept[0])
    with updates.watching():
        copies = copy.deepcopy(kept[0]), pickle.loads(pickle.dumps(kept.pop()))
        for model in copies:
            model(torch.randn(3, 6))
        gc.collect()
        assert reference() is None
    updates.undo()
    assert all(model[1].num_batches_tracked == 1 for model in copies)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_layer_takes_no_hook_and_is_put_back():
    before = state(model := nn.Sequential(torch.jit.script(nn.BatchNorm1d(6))))
    with look(model):
        model(torch.randn(3, 6))
    assert_state(model, before)


def test_the_largest_buffers_are_passed_over(monkeypatch):
    monkeypatch.setattr(modules, "MAX_BUFFER_BYTES", 100)
    large, small = nn.BatchNorm1d(100), nn.BatchNorm1d(2)
    assert modules.with_buffers([large, nn.Linear(1, 1), small]) == [small]


@pytest.mark.parametrize("options", [{"recompute": "full"}, {"compile": True}], ids=str)
def test_a_look_at_sharded_blocks_leaves_them_and_compiles_nothing(pools, options):
    def run():
        model = toy.net()
        for block in model.blocks:
            block.dropout = Codebook(assigns=True)
        model = toy.shard(model, **options)
        model(torch.randn(4, 3)).sum().backward()
        before = state(model)
        with look(model), torch.compiler.set_stance("fail_on_recompile"):
            model(torch.randn(4, 3)).sum().backward()
            moved = state(model)
        return before, moved, state(model)

    for before, moved, after in pools(2).call(run):
        assert all(not torch.equal(before[name], moved[name]) for name in before)
        torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["batch norm", "codebook", "codebook that assigns"])
def test_a_skipped_step_leaves_the_run_as_if_it_had_not_been(kind):
    def fit(rows):
        model = copy.deepcopy(start)
        data = make_loader([{"x": row} for row in rows], 3, shuffle=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = Trainer(model, optimizer, lambda m, batch: m(batch["x"]).exp().mean(), data)
        return trainer.fit(epochs=1)["skipped"], model.state_dict()

    start, rows = net(kind), torch.randn(9, 6)
    rows[4, 0] = math.nan
    (skipped, found), (_, expected) = fit(rows), fit(torch.cat([rows[:3], rows[6:]]))
    assert skipped == [2]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
