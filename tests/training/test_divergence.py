"""A run that diverges keeps its last good checkpoint, and resumes from it."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import (
    Checkpointer,
    CheckpointError,
    DtrainError,
    Trainer,
    contain_invalid_grad,
    make_loader,
)
from tests.training import toy


def steep(model, batch):
    """Overflows while the weights are still far from huge."""
    return model(batch["x"]).square().exp().mean()


def build(folder, loss_fn=steep, model=None, **options):
    model = toy.net() if model is None else model
    optimizer, data = torch.optim.SGD(model.parameters(), 1e-4), make_loader(toy.rows(), 6)
    return Trainer(model, optimizer, loss_fn, data, checkpoint_dir=folder, **options)


def rate_from(step, rate):
    def raise_it(trainer):
        if trainer.step == step - 1:
            trainer.optimizer.param_groups[0]["lr"] = rate

    return raise_it


@pytest.mark.parametrize("rate", [100, 1e12, math.nan])
@pytest.mark.parametrize(
    ("save_every", "steps", "good"), [(1, 30, 5), (3, 30, 3), (4, 30, 4), (4, 7, 4)]
)
def test_the_checkpoint_that_is_left_is_the_last_good_one(tmp_path, rate, save_every, steps, good):
    trainer = build(tmp_path, save_every=save_every, keep=1, callbacks=rate_from(6, rate))
    with pytest.raises(CheckpointError, match="has diverged"):
        trainer.fit(steps)
    assert trainer.checkpointer.steps() == [good]
    again = build(tmp_path, model=trainer.model, keep=1)  # its live weights are worth nothing
    assert again.step == good and math.isfinite(again.evaluate(again.data))


@pytest.mark.parametrize("rate", [100, 1e12])
def test_on_two_ranks_and_after_a_rewind(pools, tmp_path, rate):
    def run():
        options = {"save_every": 2, "keep": 1, "callbacks": rate_from(6, rate)}
        trainer = build(tmp_path, model=toy.shard(toy.net()), **options)
        with pytest.raises(CheckpointError, match="has diverged"):
            trainer.fit(30)
        left, trainer.callbacks = trainer.checkpointer.steps(), []
        trainer.rewind(4)
        return left, trainer.fit(7)["skipped"], trainer.checkpointer.steps()

    assert pools(2).call(run) == [([4], [], [7])] * 2


def test_bad_data_is_not_taken_for_divergence(tmp_path):
    def loss_fn(model, batch):
        return toy.denoise(model, batch) * (math.nan if batch["index"].min() >= 6 else 1)

    model, data = toy.net(), make_loader(toy.rows(40, lengths=(2,)), 2, shuffle=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trainer = Trainer(model, optimizer, loss_fn, data, checkpoint_dir=tmp_path)
    assert trainer.fit(4)["skipped"] == [4]
    with pytest.raises(DtrainError, match="10 steps in a row") as caught:
        trainer.fit(20)
    assert "diverged" not in str(caught.value) and trainer.checkpointer.steps() == [4, 14]


def test_a_stream_that_runs_out_of_labels_has_not_diverged(tmp_path):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(toy.rows(20))

    def loss_fn(model, batch):
        return toy.denoise(model, batch), int(batch["index"] < 2)

    model = toy.net()
    optimizer, data = torch.optim.SGD(model.parameters()), make_loader(Rows(), 1)
    trainer = Trainer(model, optimizer, loss_fn, data, checkpoint_dir=tmp_path)
    with pytest.raises(DtrainError, match="counted nothing"):
        trainer.fit()
    assert trainer.checkpointer.steps() == [12]


def test_weights_that_no_batch_suits_are_set_aside_and_not_lost(tmp_path):
    def loss_fn(model, batch):
        return toy.denoise(model, batch) * (math.nan if trainer.step >= 3 else 1)

    trainer = build(tmp_path, loss_fn)
    with pytest.raises(CheckpointError, match=r"weights of step 3\. They are set aside in"):
        trainer.fit(20)
    kept = build(next((tmp_path / "set-aside").iterdir()))
    toy.assert_same(toy.weights(kept.model), toy.weights(trainer.model))


def test_a_healthy_run_holds_no_more_than_keep(tmp_path):
    def look(trainer):
        trainer.checkpointer.wait()
        seen.append(trainer.checkpointer.steps())

    seen = []
    build(tmp_path, save_every=2, keep=1, callbacks=look).fit(7)
    assert seen[2::2] == [[2], [4], [6]]


@pytest.mark.parametrize(("rate", "skips"), [(100, True), (100, False), (1e12, True)])
def test_a_loop_by_hand_keeps_its_last_good_checkpoint(tmp_path, rate, skips):
    model, (batch,) = toy.net(), make_loader(toy.rows(1), 1).next_step()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    checkpointer = Checkpointer(tmp_path, {"model": model}, keep=1)
    with contextlib.suppress(CheckpointError):
        for step in range(1, 13):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = rate if step >= 3 else 1e-4
            steep(model, batch).backward()
            if not (skips and contain_invalid_grad(optimizer)):
                optimizer.step()
            if step % 2 == 0:
                checkpointer.save(step, blocking=True)
    assert checkpointer.steps() == ([2, 12] if (rate, skips) == (100, True) else [2])


def test_one_ranks_nan_is_refused_on_all_and_an_intended_infinity_is_not(pools, tmp_path):
    def run():
        model = toy.net()
        torch.nn.init.constant_(model.first.bias, -math.inf)
        checkpointer = Checkpointer(tmp_path, {"model": toy.shard(model)}, keep=1)
        checkpointer.save(1)
        checkpointer.save(2, blocking=True)
        if dist.get_rank() == 1:
            model.last.weight.detach().to_local().fill_(math.nan)
        with pytest.raises(CheckpointError, match=r"model\.last\.weight holds nan"):
            checkpointer.save(3)
        return checkpointer.steps()

    assert pools(2).call(run) == [[2], [2]]


def test_a_constant_that_is_unfrozen_later_is_refused_only_as_a_nan(tmp_path):
    model = toy.net()
    model.mask = torch.nn.Parameter(torch.tensor([0, -1e9, -math.inf]), requires_grad=False)
    trainer = build(tmp_path, model=model)
    model.requires_grad_(True)
    trainer.fit(1)
    model.mask.detach().mul_(0)
    with pytest.raises(CheckpointError, match="mask holds nan"):
        trainer.save()
    assert trainer.checkpointer.steps() == [1]


def test_a_nan_that_no_loss_shows_is_refused_before_training(tmp_path):
    model = toy.net()
    model.unused = torch.nn.Parameter(torch.tensor([math.nan]))
    trainer = build(tmp_path, model=model)
    with pytest.raises(CheckpointError, match=r"NaN in model\.unused.*freeze"):
        trainer.fit(3)
    assert trainer.step == 0
    model.unused.requires_grad_(False)
    trainer.fit(3)
    assert trainer.checkpointer.steps() == [3]


def test_a_loss_that_is_not_finite_spares_the_last_good_checkpoint(tmp_path):
    checkpointer = Checkpointer(tmp_path, {"model": toy.net()}, keep=1)
    for step, loss in enumerate([2.0, 1.0, math.inf, math.nan]):
        checkpointer.save(step, metric=loss, blocking=True)
    assert checkpointer.steps() == [1, 3]
