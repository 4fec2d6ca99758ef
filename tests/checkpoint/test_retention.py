"""Pruning, going back, leftovers and other jobs."""

import os
import shutil
import subprocess
import sys

import pytest

from dtrain_nb import Checkpointer
from dtrain_nb.checkpoint.storage import folder as folders
from tests.checkpoint.helpers import dtrain, flip, names_in, notices


def new_job(folder, who="a", **options):
    """A Checkpointer that knows nothing of this process's others, like one in another job."""
    folders._lineages.clear()
    return Checkpointer(folder, {"extra": {"who": who}}, **options)


def save(ckpt, *steps):
    for step in steps:
        ckpt.save(step, blocking=True)
    return ckpt


def author(folder, step=None):
    state = {"extra": {}}
    folders._lineages.clear()
    return Checkpointer(folder, state).resume(step), state["extra"]["who"]


def test_keep_prunes_only_what_we_wrote(tmp_path):
    mine = ["checkpoint-5", "step-7", "step-00000003.bak", ".saving-notes"]
    for name in mine:
        (tmp_path / name).mkdir()
    ckpt = save(new_job(tmp_path, keep=2), 10)
    (tmp_path / "step-00000001").mkdir()
    shutil.copytree(tmp_path / "step-00000010", tmp_path / "best")
    with notices():
        save(ckpt, 20, 30, 40)
    kept = ["best", "step-00000001", "step-00000030", "step-00000040"]
    assert names_in(tmp_path) == sorted(mine + kept)


def test_a_resumed_run_prunes_its_past_and_a_fresh_one_does_not(tmp_path):
    save(new_job(tmp_path), 1, 2)
    assert save(new_job(tmp_path, "b", keep=1), 3, 4).steps() == [1, 2, 4]
    later = new_job(tmp_path, keep=1)
    assert later.resume() == 4
    assert save(later, 5).steps() == [1, 2, 5]


def test_a_linked_checkpoint_is_resumed_and_never_deleted(tmp_path):
    save(new_job(tmp_path / "first"), 1)
    ckpt = new_job(tmp_path / "second", keep=1)
    (tmp_path / "second/step-00000001").symlink_to(tmp_path / "first/step-00000001")
    assert ckpt.resume() == 1 and save(ckpt, 2).steps() == [1, 2]


@pytest.mark.parametrize(("higher", "kept"), [(False, [2, 7]), (True, [4, 7])])
def test_the_best_is_kept_as_well_also_across_a_restart(tmp_path, higher, kept):
    for part in ({1: 0.5, 2: 0.1, 3: float("nan"), 4: 0.9}, {5: None, 6: float("inf"), 7: 0.4}):
        ckpt = new_job(tmp_path, keep=1, keep_best=1, higher_is_better=higher)
        ckpt.resume()
        for step, metric in part.items():
            ckpt.save(step, metric=metric)
        ckpt.wait()
    assert ckpt.steps() == kept


@pytest.mark.parametrize("step", [15, 20, 25, 40])
def test_going_back_sets_the_later_steps_aside_and_resume_follows(tmp_path, step):
    save(new_job(tmp_path), 10, 20, 30)
    ckpt = new_job(tmp_path, keep=1)
    ckpt.resume(step=10)
    assert ckpt.steps() == [10, 20, 30]
    ckpt.state["extra"]["who"] = "b"
    with pytest.warns(UserWarning, match=r"step 20, 30 will be in .*set-aside"):
        save(ckpt, step)
    assert ckpt.steps() == [step]
    with notices() as said:
        save(ckpt, 50)
    (aside,) = (tmp_path / "set-aside").iterdir()
    assert not said and author(tmp_path) == (50, "b")
    assert [author(aside, old) for old in (20, 30)] == [(20, "a"), (30, "a")]


def test_saving_a_lower_step_never_prunes_that_step(tmp_path):
    ckpt = save(new_job(tmp_path, keep=1), 30)
    with pytest.warns(UserWarning, match="step 30 will be in"):
        assert save(ckpt, 10).steps() == [10]


def test_a_skipped_checkpoint_is_set_aside_and_not_counted(tmp_path):
    save(new_job(tmp_path), 1, 2)
    flip(tmp_path / "step-00000002/rank-00000.safetensors")
    ckpt = new_job(tmp_path, keep=2)
    with notices() as said:
        assert ckpt.resume() == 1 and save(ckpt, 3).steps() == [1, 3]
    assert len(said) == 2 and list(tmp_path.glob("set-aside/*/step-00000002"))


def test_two_jobs_in_one_folder_destroy_nothing_of_each_other(tmp_path):
    a, b = new_job(tmp_path, "a", keep=1), new_job(tmp_path, "b", keep=1)
    with notices() as said:
        for ckpt, step in [(a, 10), (b, 5), (a, 20), (b, 6), (b, 30), (a, 21)]:
            save(ckpt, step)
        assert [author(tmp_path, step) for step in a.steps()] == [(21, "a"), (30, "b")]
        save(a, 30)
    assert sum("Another job saves" in text for text in said) == 2
    (aside,) = (tmp_path / "set-aside").iterdir()
    assert (author(tmp_path), author(aside)) == ((30, "a"), (30, "b"))


def test_leftovers_go_once_their_process_has(tmp_path, monkeypatch):
    machine = folders.new_token().partition("-")[0]
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as other:
        live, remote = (f".saving-{m}-{other.pid}-{'0' * 12}" for m in (machine, "0" * 8))
        for name in (live, remote):
            (tmp_path / name).mkdir()
            (tmp_path / name / "rank-00000.safetensors").touch()
        ckpt = save(new_job(tmp_path, keep=1), 1)
        assert {live, remote} < set(os.listdir(tmp_path))
        other.communicate(b"\n")
    save(ckpt, 2)
    assert names_in(tmp_path) == [remote, "step-00000002"]
    monkeypatch.setattr(folders, "STALL_SECONDS", 0)
    save(ckpt, 3)
    assert names_in(tmp_path) == ["step-00000003"]


def test_a_kill_between_the_two_renames_of_a_replacement_loses_nothing(tmp_path):
    save(new_job(tmp_path), 1)
    (tmp_path / "step-00000001").rename(tmp_path / f".replaced-00000001-{folders.new_token()}")
    assert author(tmp_path) == (1, "a") and dtrain("verify", tmp_path) == 0
    save(new_job(tmp_path), 2)
    assert names_in(tmp_path) == ["step-00000001", "step-00000002"]


def test_saving_the_best_again_without_its_metric_keeps_it_the_best(tmp_path):
    ckpt = Checkpointer(tmp_path, {"extra": {}}, keep=1, keep_best=1)
    for step, metric in (1, 0.1), (1, None), (2, 0.5):
        ckpt.save(step, metric=metric, blocking=True)
    assert ckpt.steps() == [1, 2]
