"""Saving by the clock. The tests move the clock, by one minute in each step."""

import contextlib
import json
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import CheckpointError, ConfigError, make_loader
from dtrain_nb.checkpoint import writer
from dtrain_nb.checkpoint.storage import folder as folders
from dtrain_nb.checkpoint.storage.files import Stager
from dtrain_nb.runtime import events
from dtrain_nb.training import saving
from tests.training import toy


@contextlib.contextmanager
def timed_trainer(folder, model=None, loss_fn=toy.denoise, speed=1, **options):
    """A trainer whose steps take a minute, and whose saves end within the next step."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def slow_loss(model, batch):
        clock.now = trainer.step * 60 * speed + 60 * speed
        for save in writer.in_flight.values():
            save.wait_until()
        return loss_fn(model, batch)

    with mock.patch.object(saving, "time", clock):
        trainer = toy.trainer(model or toy.net(), slow_loss, checkpoint_dir=folder, **options)
        clock.now = trainer.step * 60 * speed
        yield trainer


def kinds(folder):
    """Whether each step in the folder is a rolling one."""
    paths = folders.find_steps(folder).items()
    return {step: json.loads((p / "manifest.json").read_text())["rolling"] for step, p in paths}


def watch(seen):
    def callback(trainer):
        trainer.checkpointer.wait()
        now = kinds(trainer.checkpointer.folder)
        if now not in seen:
            seen.append(now)

    return callback


def test_ranks_with_other_clocks_save_the_same_steps_with_no_further_collective(pools, tmp_path):
    def run(folder, save_every):
        options = {"speed": 1 + 9 * dist.get_rank(), "save_every": save_every}
        counting = mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)
        with (
            timed_trainer(folder, toy.shard(toy.net()), **options) as trainer,
            counting as all_reduce,
        ):
            trainer.fit(10)
        return trainer.checkpointer.steps(), all_reduce.call_count, toy.outcome(trainer)

    steps, count, found = pools(2).call(run, tmp_path / "clock", "3min")[0]
    assert steps[0] == 4 and len(steps) == 3 and not any(kinds(tmp_path / "clock").values())
    assert count == pools(2).call(run, tmp_path / "steps", 4)[0][1]
    toy.assert_same(found, toy.plain_run(10))


def test_one_rolling_checkpoint_is_kept_and_takes_none_of_the_users_places(tmp_path):
    def save_some(trainer):
        if trainer.step in (1, 2):
            trainer.save()

    seen = []
    with timed_trainer(tmp_path, speed=5, keep=2, callbacks=[save_some, watch(seen)]) as trainer:
        trainer.fit(16)
    rolling = [[step for step in now if now[step]] for now in seen[2:]]
    assert len(rolling) >= 3 and all(len(steps) == 1 for steps in rolling[:-1])
    assert all(now.keys() >= {1, 2} for now in seen[1:])
    assert kinds(tmp_path) == {2: False, 16: False}
    toy.assert_same(toy.outcome(trainer), toy.plain_run(16))


def test_a_restarted_job_deletes_the_rolling_checkpoint_and_no_other(tmp_path):
    def crash(trainer):
        if trainer.step == 8:
            raise ValueError

    with timed_trainer(tmp_path, speed=5, callbacks=[crash]) as trainer:
        trainer.fit(1)
        with pytest.raises(ValueError):
            trainer.fit(20)
    assert kinds(tmp_path) == {1: False, 5: True, 8: False}
    folders._lineages.clear()
    with timed_trainer(tmp_path) as trainer:
        trainer.fit(9)
    assert kinds(tmp_path) == {1: False, 8: False, 9: False}


@pytest.mark.parametrize("ask", ["save", "button", "stop", "best"])
def test_a_step_that_is_asked_for_is_not_rolling_though_the_clock_asks_too(tmp_path, ask):
    def callback(trainer):
        if trainer.step == 4 and ask != "best":
            asks = {"save": trainer.save, "stop": trainer.stop}
            asks.get(ask, lambda: events.request(events.SAVE))()

    options = {"speed": 5, "callbacks": [callback]}
    if ask == "best":
        options |= {"eval_data": make_loader(toy.rows(), 6), "eval_every": 4, "keep_best": 9}
    with timed_trainer(tmp_path, **options) as trainer:
        trainer.fit(10)
        trainer.fit(14)
    assert kinds(tmp_path)[4] is False


def test_the_last_good_rolling_checkpoint_outlives_a_divergence(tmp_path):
    def spoil(trainer):
        if trainer.step == 6:
            trainer.model.last.bias.data[0] = 1e4

    def loss_fn(model, batch):
        return toy.denoise(model, batch) + model.last.bias.exp().sum()

    with (
        timed_trainer(tmp_path, loss_fn=loss_fn, speed=15, callbacks=[spoil]) as trainer,
        pytest.raises(CheckpointError, match="diverged"),
    ):
        trainer.fit(12)
    ((step, rolling),) = kinds(tmp_path).items()
    assert rolling and 4 <= step < 6


def test_save_every_can_change_between_steps(tmp_path):
    def change(trainer):
        trainer.save_every = {2: timedelta(minutes=1), 3: 5, 6: "1h"}.get(
            trainer.step, trainer.save_every
        )

    with timed_trainer(tmp_path, callbacks=[change]) as trainer:
        trainer.fit(11)
    assert trainer.checkpointer.steps() == [3, 5, 11]


def test_the_clock_asks_for_no_save_while_one_is_being_written(tmp_path):
    with timed_trainer(tmp_path, save_every="1s") as trainer:
        saver = trainer._saver
        save = writer.Save(tmp_path / ".saving", 1, 0, 1)
        with mock.patch.dict(writer.in_flight, {trainer.checkpointer.folder: save}):
            saving.time.now = 100
            assert not saver.clock_is_due("1s")
            save.finished = True
            assert not saver.clock_is_due("1s")
            saving.time.now = 101
            assert saver.clock_is_due("1s")


def test_short_of_memory_and_of_disk_a_rolling_save_ends_no_run(tmp_path, monkeypatch):
    def write_file(*args, write=writer.write_file):
        if trainer.step < 6:
            raise OSError("No space left on device")
        return write(*args)

    monkeypatch.setattr(saving, "memory_free", lambda device: 0)
    monkeypatch.setattr(writer, "write_file", write_file)
    with (
        timed_trainer(tmp_path, speed=5) as trainer,
        pytest.warns(UserWarning, match="Step 4 was not saved"),
    ):
        trainer.fit(10)
    assert trainer.checkpointer.steps() == [10] and not trainer.checkpointer._stager.buffers


def test_a_forward_that_changes_weights_still_gets_rolling_checkpoints(pools, tmp_path):
    def run():
        def clip_and_denoise(model, batch):
            with torch.no_grad():
                for weight in model.parameters():
                    weight.clamp_(-5, 5)
            return toy.denoise(model, batch)

        def copy_slowly(*args, fill_gaps=Stager.fill_gaps):
            time.sleep(0.2)  # as for a large model
            fill_gaps(*args)

        def callback(trainer):
            for save in writer.in_flight.values():
                save.wait_until()
            seen.update(trainer.checkpointer.steps())

        seen = set()
        options = {"checkpoint_dir": tmp_path, "callbacks": [callback]}
        trainer = toy.trainer(toy.shard(toy.net()), clip_and_denoise, **options)
        with (
            mock.patch.object(saving, "ROLLING_SECONDS", 0),
            mock.patch.object(Stager, "fill_gaps", copy_slowly),
            mock.patch.object(writer, "SMALL_BYTES", 0),
        ):
            trainer.fit(6)
        return seen

    assert pools(2).call(run)[0]


@pytest.mark.parametrize("value", ["15", "15m", "0s", "-1h", timedelta(0), 1.5])
def test_a_wrong_duration_is_refused(tmp_path, value):
    with pytest.raises(ConfigError, match="save_every="):
        toy.trainer(toy.net(), checkpoint_dir=tmp_path, save_every=value)
