"""A save in the background: its copy, its errors, interrupts and exits."""

import contextlib
import errno
import os
import pickle
import resource
import subprocess
import sys
import threading

import pytest
import torch

from dtrain_nb import Checkpointer, CheckpointError
from dtrain_nb.checkpoint import checkpointer
from dtrain_nb.checkpoint.storage import files
from dtrain_nb.runtime.events import after_recovery, before_exit
from tests.checkpoint.helpers import (
    assert_same,
    contents,
    job,
    names_in,
    notices,
    slow_disk,
    stop_at,
    train,
)


def resumed(folder, step=None):
    state = job(seed=9)
    Checkpointer(folder, state).resume(step)
    return contents(state)


def test_save_returns_before_the_disk_and_training_cannot_alter_it(tmp_path):
    state = train(job())
    ckpt, expected = Checkpointer(tmp_path, state), contents(state)
    with slow_disk() as release:
        ckpt.save(1)
        train(state, 2)
        assert ckpt.steps() == [] and "step 1 is being saved" in repr(ckpt)
        release.set()
    assert_same(resumed(tmp_path), expected)


def test_buffers_are_reused_and_a_blocking_save_needs_none(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BUFFER_BYTES", 4096)
    monkeypatch.setattr(files, "WINDOW_BYTES", 4096)
    state = train(job(width=50))
    ckpt = Checkpointer(tmp_path, state)
    ckpt.save(1, blocking=True)
    assert ckpt._stager.buffers == []
    ckpt.save(2)
    buffers = list(ckpt._stager.buffers)
    ckpt.save(3)
    assert all(a is b for a, b in zip(buffers, ckpt._stager.buffers, strict=True))
    ckpt.wait()
    assert sum(map(len, buffers)) <= next(tmp_path.glob("*3/*.safetensors")).stat().st_size
    for step in (1, 3):  # tensors straddle buffers and windows here
        new = job(seed=1, width=50)
        Checkpointer(tmp_path, new).resume(step)
        assert_same(contents(new), contents(state))


def test_a_save_under_inference_mode_leaves_the_buffers_usable(tmp_path):
    ckpt = Checkpointer(tmp_path, job())
    with torch.inference_mode():
        ckpt.save(1)
    ckpt.save(2)
    assert ckpt.resume() == 2


def test_no_pickle_is_written_or_read(tmp_path, monkeypatch):
    state, new = train(job()), job(seed=1)
    for owner, names in [(pickle, "load loads dump dumps Pickler Unpickler"), (torch, "save load")]:
        for name in names.split():
            monkeypatch.setattr(owner, name, None)
    Checkpointer(tmp_path, state).save(200)
    assert Checkpointer(tmp_path, new).resume() == 200
    assert names_in(tmp_path / "step-00000200") == ["manifest.json", "rank-00000.safetensors"]


def test_everything_is_synced_before_the_name_appears_and_pruning_comes_last(tmp_path, monkeypatch):
    ckpt, events = Checkpointer(tmp_path, job(), keep=1), []
    ckpt.save(1, blocking=True)
    fsync, rename = os.fsync, os.rename

    def short(path):
        name = os.path.basename(path)
        return name.partition("-")[0] if name.startswith(".") else name

    def noted_fsync(descriptor):
        events.append(f"sync {short(os.readlink(f'/proc/self/fd/{descriptor}'))}")
        fsync(descriptor)

    def noted_rename(source, target):
        rename(source, target)
        events.append(f"{short(source)} -> {short(target)}")

    monkeypatch.setattr(os, "fsync", noted_fsync)
    monkeypatch.setattr(type(tmp_path), "rename", noted_rename)
    ckpt.save(2, blocking=True)
    assert events == [
        "sync rank-00000.safetensors",
        "sync manifest.json",
        "sync .saving",
        ".saving -> step-00000002",
        f"sync {tmp_path.name}",
        "step-00000001 -> .removing",
    ]


def test_a_file_system_without_direct_writes(tmp_path, monkeypatch):
    def refuse(descriptor, direct):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(files, "_set_direct", refuse)
    state = train(job())
    Checkpointer(tmp_path, state).save(1)
    assert_same(resumed(tmp_path), contents(state))


@contextlib.contextmanager
def full_disk():
    """The kernel refuses to let a file of this process grow beyond a page."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("next_call", ["wait", "save", "resume", "rerun", "blocking"])
def test_a_full_disk_is_raised_at_the_next_call_and_costs_no_checkpoint(tmp_path, next_call):
    state = train(job())
    ckpt, expected = Checkpointer(tmp_path, state, keep=1), contents(state)
    ckpt.save(1, blocking=True)
    train(state)
    calls = {"wait": ckpt.wait, "save": lambda: ckpt.save(3), "resume": ckpt.resume}
    with pytest.raises(CheckpointError, match=r"Step 2 was not saved.*File too large"), full_disk():
        ckpt.save(2, blocking=next_call == "blocking")
        calls.get(next_call, lambda: Checkpointer(tmp_path, state))()
    assert names_in(tmp_path) == ["step-00000001"]
    assert_same(resumed(tmp_path), expected)
    ckpt.save(2, blocking=True)
    assert ckpt.steps() == [2]


def test_a_failure_at_the_commit_keeps_the_step_that_it_would_replace(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError(errno.EACCES, "Permission denied")

    state = train(job())
    ckpt, expected = Checkpointer(tmp_path, state), contents(state)
    ckpt.save(1, blocking=True)
    train(state)
    monkeypatch.setattr(checkpointer, "write_manifest", refuse)
    with pytest.raises(CheckpointError, match="Permission denied"):
        ckpt.save(1, blocking=True)
    assert_same(resumed(tmp_path), expected)


def test_a_folder_that_cannot_be_made_is_reported_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Can't write to"):
        Checkpointer(tmp_path / "file" / "run", job())


def test_rerunning_a_cell_waits_for_its_first_save_and_replaces_it(tmp_path):
    state = train(job())
    with slow_disk() as release, notices() as said:
        Checkpointer(tmp_path, state).save(1)
        threading.Timer(0.05, release.set).start()
        Checkpointer(tmp_path, train(state)).save(1, blocking=True)
    assert names_in(tmp_path) == ["step-00000001"] and not said
    assert_same(resumed(tmp_path), contents(state))


def test_recovery_spares_a_save_and_a_rank_that_ends_waits_for_it(tmp_path):
    ckpt = Checkpointer(tmp_path, job())
    with slow_disk() as release:
        ckpt.save(1)
        after_recovery.run()
        threading.Timer(0.05, release.set).start()
        before_exit.run()
    assert ckpt.steps() == [1]


EXITING = """
import sys, time, torch
from dtrain_nb import Checkpointer
from dtrain_nb.checkpoint import writer

def slow(path, *args, write=writer.write_file):
    time.sleep(0.3)
    return write(path / "nowhere" if "bad" in str(path) else path, *args)

writer.write_file = slow
for name in ("good", "bad"):
    Checkpointer(f"{sys.argv[1]}/{name}", {"extra": {"x": torch.ones(3)}}).save(1)
"""


def test_exit_waits_for_a_save_and_tells_of_one_that_failed(tmp_path):
    done = subprocess.run([sys.executable, "-c", EXITING, tmp_path], capture_output=True, text=True)
    assert Checkpointer(tmp_path / "good", {"extra": {}}).resume() == 1
    assert f"step 1 in {tmp_path / 'bad'} was NOT saved: FileNotFoundError" in done.stderr


def counting(value):
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    return set_count({"model": model, "extra": {}}, value)


def set_count(state, value):
    state["model"].weight.fill_(value), state["model"].bias.fill_(value)
    state["extra"]["count"] = value
    return state


def counts(state):
    return {state["model"].weight.item(), state["model"].bias.item(), state["extra"].get("count")}


@pytest.mark.parametrize("blocking", [False, True])
def test_stop_at_every_line_of_save_and_wait(tmp_path, blocking):
    state, check = counting(0), counting(0)
    ckpt = Checkpointer(tmp_path, state, keep=1)
    with stop_at(None) as places:
        ckpt.save(0, blocking=blocking)
        ckpt.wait()
    modules = {"checkpointer.py", "writer.py", "manifest.py", "files.py"}
    places = [place for place in places if place[0] in modules]
    assert len(places) > 80 and {place[0] for place in places} == modules
    last = 0
    for step, place in enumerate(places, start=1):
        set_count(state, step)
        with contextlib.suppress(KeyboardInterrupt), stop_at(place):
            ckpt.save(step, blocking=blocking)
            ckpt.wait()
        set_count(state, -1)
        with notices():
            found = Checkpointer(tmp_path, check).resume()
        assert found in (last, step) and counts(check) == {found}, place
        last = found
    ckpt.save(1000, blocking=True)
    assert names_in(tmp_path) == ["step-00001000"]


def test_stop_at_every_line_of_resume_never_lets_a_mixture_be_saved(tmp_path):
    Checkpointer(tmp_path / "from", counting(1)).save(1, blocking=True)
    with stop_at(None) as places:
        Checkpointer(tmp_path / "from", counting(0)).resume()
    mixtures = 0
    for place in places:
        state = counting(0)
        with contextlib.suppress(KeyboardInterrupt), stop_at(place):
            Checkpointer(tmp_path / "from", state).resume()
        if len(counts(state)) > 1:
            mixtures += 1
            with pytest.raises(CheckpointError, match="may mix two steps"):
                Checkpointer(tmp_path / "to", state).save(2)
            assert Checkpointer(tmp_path / "from", state).resume() == 1 and counts(state) == {1}
    assert mixtures


def test_long_operations_show_progress_and_short_ones_nothing(tmp_path, monkeypatch, capsys):
    ckpt = Checkpointer(tmp_path, job())
    ckpt.save(1, blocking=True)
    monkeypatch.setattr(files, "QUIET_SECONDS", 3600)
    capsys.readouterr()
    ckpt.resume()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(files, "QUIET_SECONDS", 0)
    ckpt.save(2, blocking=True)
    ckpt.resume()
    shown = capsys.readouterr().err
    assert all(f"{what} step 2" in shown for what in ("Saving", "Checking", "Loading"))


def test_a_checkpointer_shows_as_a_table_in_which_names_stay_text(tmp_path):
    ckpt = Checkpointer(tmp_path / "<i>", {"<script>": {}})
    assert "no checkpoints" in repr(ckpt)
    for step in (1, 2):
        ckpt.save(step, metric=0.25, blocking=True)
    next(tmp_path.glob("*/*2/*.safetensors")).unlink()
    table = ckpt._repr_html_()
    assert ">0.25</td>" in table and "&lt;script&gt;" in table and "unusable" in table
    assert "<script>" not in table and "<i>" not in table
