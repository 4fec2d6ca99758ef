"""On a resume, what the user has changed wins, and what they haven't yields to the checkpoint."""

import json
import shutil

import pytest
import torch
from torch.optim import lr_scheduler
from transformers import get_cosine_schedule_with_warmup

from dtrain_nb import Checkpointer, ConfigError, Trainer, make_loader
from dtrain_nb.checkpoint.storage.manifest import write_manifest
from tests.released import jobs
from tests.released.test_stored import STORED
from tests.training import toy


def build(folder, lr=0.02, schedule=None, model=None, **options):
    model = toy.net() if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), lr, **options)
    return trainer_of(folder, model, optimizer, schedule and schedule(optimizer))


def trainer_of(folder, model, optimizer, scheduler=None):
    data = make_loader(toy.rows(), 2)
    return Trainer(model, optimizer, toy.denoise, data, scheduler=scheduler, checkpoint_dir=folder)


def group(trainer):
    return trainer.optimizer.param_groups[0]


def test_a_steered_rate_stays_until_the_code_changes(tmp_path, capsys):
    first = build(tmp_path)
    first.fit(1)
    group(first).update(lr=0.005, weight_decay=0.3)
    first.fit(2)
    for step, lr in enumerate([0.02, 0.02, 0.001, 0.001, 0.02], start=3):
        trainer = build(tmp_path, lr)
        rates = trainer.fit(step)["lr"]
    assert rates == [0.02, 0.005, 0.005, 0.005, 0.001, 0.001, 0.02]
    assert group(trainer)["weight_decay"] == 0.3
    assert capsys.readouterr().out.count("apply: optimizer lr 0.02 → 0.001.") == 1


def test_it_trains_as_a_run_that_was_changed_in_place(pools, tmp_path):
    changes = {"lr": 0.005, "weight_decay": 0.5, "betas": (0.5, 0.9), "eps": 1e-3}

    def run(steps, **options):
        trainer = build(tmp_path, model=toy.shard(toy.net()), **options)
        trainer.fit(steps)
        return toy.outcome(trainer)

    plain = build(None)
    plain.fit(2)
    group(plain).update(changes)
    plain.fit(4)
    pools(2).call(run, 2)
    toy.assert_same(pools(2).call(run, 4, **changes)[1], toy.outcome(plain))


class Homemade:
    def __init__(self, optimizer, length):
        self.optimizer, self.length, self.taken = optimizer, length, 0
        self.peak = optimizer.param_groups[0]["lr"]

    def step(self):
        self.taken += 1
        self.optimizer.param_groups[0]["lr"] = self.peak / (1 + self.taken / self.length)

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


def parts(optimizer, n):
    return [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 3 * n)]


def switch(old, new):
    return lambda optimizer, n: SCHEDULES[old if n == 3 else new](optimizer, n)


SCHEDULES = {
    "step": lambda o, n: lr_scheduler.StepLR(o, n, 0.5),
    "milestones": lambda o, n: lr_scheduler.MultiStepLR(o, [n, 6]),
    "cosine": lambda o, n: lr_scheduler.CosineAnnealingLR(o, 3 * n, eta_min=1e-3),
    "restarts": lambda o, n: lr_scheduler.CosineAnnealingWarmRestarts(o, n, 2),
    "one cycle": lambda o, n: lr_scheduler.OneCycleLR(o, o.defaults["lr"], total_steps=10 * n),
    "cyclic": lambda o, n: lr_scheduler.CyclicLR(o, o.defaults["lr"], 0.1, n),
    "sequence": lambda o, n: lr_scheduler.SequentialLR(o, parts(o, n), [2]),
    "chain": lambda o, n: lr_scheduler.ChainedScheduler(parts(o, n)),
    "list": parts,
    "transformers": lambda o, n: get_cosine_schedule_with_warmup(o, 2, 3 * n),
    "homemade": Homemade,
    "another class": switch("step", "cosine"),
    "to a function": switch("cosine", "transformers"),
    "to a chain": switch("cosine", "chain"),
    "from a cycle": switch("one cycle", "cosine"),
    "another part": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), SCHEDULES["cosine" if n == 3 else "step"](o, 3)], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_schedule_is_the_one_that_the_code_gives(tmp_path, capsys, name):
    def run(folder, lr, n, steps):
        trainer = build(folder, lr, lambda optimizer: SCHEDULES[name](optimizer, n))
        return trainer.fit(steps)["lr"], group(trainer)["betas"]

    run(tmp_path / "saved", 0.02, 3, 5)
    start = 6 if name == "homemade" else 5  # it sets a rate only as it steps
    for lr, n in (0.02, 3), (0.05, 3), (0.02, 4):
        folder = shutil.copytree(tmp_path / "saved", tmp_path / f"{lr} {n}")
        (rates, betas), (expected, expected_betas) = run(folder, lr, n, 8), run(None, lr, n, 8)
        assert (rates[start:], betas) == (expected[start:], expected_betas)
        said = capsys.readouterr().out
        assert "overrode" not in said or name == "homemade"  # which keeps no initial_lr
        assert "apply" not in said or (lr, n) != (0.02, 3)


def test_only_the_group_that_changed_leaves_its_steered_rate(tmp_path):
    def start(lr):
        model = toy.net()
        rest = [*model.blocks.parameters(), *model.last.parameters()]
        groups = [{"params": model.first.parameters(), "lr": lr}, {"params": rest}]
        optimizer = torch.optim.SGD(groups, 0.01)
        return trainer_of(tmp_path, model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda _: 1))

    first = start(0.02)
    first.scheduler.base_lrs = [0.002, 0.001]
    first.fit(2)
    second = start(0.04)
    second.fit(3)
    assert second.scheduler.get_last_lr() == [0.04, 0.001]


def test_rewinding_takes_the_saved_rate_and_a_rebuild_takes_an_edit(tmp_path):
    trainer = build(tmp_path)
    trainer.fit(1)
    group(trainer)["lr"] = 0.005
    trainer.fit(2)
    trainer.rewind(1)
    assert group(trainer)["lr"] == 0.02
    assert group(trainer_of(tmp_path, trainer.model, trainer.optimizer))["lr"] == 0.005
    group(trainer)["lr"] = 0.001
    assert trainer_of(tmp_path, trainer.model, trainer.optimizer).fit(3)["lr"][2] == 0.001


def test_a_new_scheduler_on_the_old_optimizer_is_no_edit(tmp_path):
    trainer = build(tmp_path, schedule=lr_scheduler.LinearLR)
    trainer.fit(2)
    scheduler = lr_scheduler.LinearLR(trainer.optimizer)
    rates = trainer_of(tmp_path, trainer.model, trainer.optimizer, scheduler).fit(4)["lr"]
    assert rates == build(None, schedule=lr_scheduler.LinearLR).fit(4)["lr"]


def test_a_longer_schedule_on_the_old_optimizer_does_not_stay_at_zero(tmp_path):
    trainer = build(tmp_path, schedule=lambda o: lr_scheduler.CosineAnnealingLR(o, 2))
    trainer.fit(2)
    longer = lr_scheduler.CosineAnnealingLR(trainer.optimizer, 4)
    with pytest.raises(ConfigError, match="Build the optimizer again"):
        trainer_of(tmp_path, trainer.model, trainer.optimizer, longer)
    again = build(tmp_path, 0.02, lambda o: lr_scheduler.CosineAnnealingLR(o, 4), trainer.model)
    assert again.fit(3)["lr"][2] == pytest.approx(0.01)


def test_a_checkpointer_that_is_built_after_training_keeps_the_decayed_rate(tmp_path):
    def checkpointer(trainer):
        return Checkpointer(tmp_path, {"model": trainer.model, "optimizer": trainer.optimizer})

    trained = build(None)
    trained.fit(1)
    group(trained)["lr"] = 0.001
    checkpointer(trained).save(1, blocking=True)
    for given, expected in (0.02, 0.001), (0.05, 0.05):
        trainer = build(None, given)
        checkpointer(trainer).resume()
        assert group(trainer)["lr"] == expected


def test_a_checkpointer_by_hand(tmp_path):
    def resume(lr, patience=0):
        model = toy.net()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience)
        state = {"model": model, "opt": optimizer, "plateau": plateau}
        checkpointer = Checkpointer(tmp_path, state)
        if not checkpointer.resume():
            plateau.step(1.0)
            plateau.step(2.0)
            checkpointer.save(1, blocking=True)
        return optimizer.param_groups[0]["lr"], plateau.patience, plateau.best

    assert [resume(10), resume(10), resume(5)] == [(1, 0, 1), (1, 0, 1), (5, 0, 1)]
    assert resume(10, patience=3) == (1, 3, 1)


def test_a_released_checkpoint_takes_a_changed_rate(tmp_path):
    folder = shutil.copytree(STORED / "full", tmp_path / "full")
    trainer = toy.trainer(toy.net(), lr=0.5, ema_decay=0.8, checkpoint_dir=folder)
    assert trainer.fit(jobs.SAVED + 1)["lr"][-2:] == pytest.approx([0.018, 0.45])


def test_a_released_checkpoint_keeps_a_steered_rate(tmp_path):
    trainer = build(tmp_path)
    trainer.callbacks = lambda trainer: group(trainer).update(lr=0.005)
    trainer.fit(2)
    manifest = json.loads((tmp_path / "step-00000002/manifest.json").read_text())
    del manifest["checksum"], manifest["entries"]["optimizer"]["given"]
    write_manifest(tmp_path / "step-00000002", manifest)
    assert [group(build(tmp_path, lr))["lr"] for lr in (0.02, 0.03)] == [0.005, 0.03]
