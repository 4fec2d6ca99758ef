"""`remote=`, against a real S3 server. A fresh folder stands for a fresh machine."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import uuid

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import Checkpointer, CheckpointError, ConfigError, Pool, RankError
from dtrain_nb.checkpoint.storage import download, upload
from dtrain_nb.checkpoint.storage.catalog import RemoteCopy, read_catalog, remote_name
from dtrain_nb.checkpoint.storage.remote import Remote
from dtrain_nb.runtime import events
from dtrain_nb.runtime.world import World, current_world
from dtrain_nb.training import saving
from tests.checkpoint.s3 import Store
from tests.checkpoint.s3_client import connect
from tests.training import toy


@pytest.fixture(scope="module")
def server():
    server = Store()
    yield server
    server.close()


@pytest.fixture
def store(server):
    connect(server.port, "here")
    yield server
    server.reset()


@pytest.fixture(autouse=True)
def end_uploads(tmp_path):
    """An uploader keeps trying for as long as its folder is there."""
    yield
    shutil.rmtree(tmp_path, ignore_errors=True)
    upload._uploaders.clear()


@pytest.fixture
def url(store):
    return f"s3://runs/{uuid.uuid4().hex}"


@pytest.fixture
def drive(tmp_path):
    """A plain folder as the remote, for what doesn't depend on the kind of store."""
    return str(tmp_path / "drive")


class Job:
    """A machine whose state is one number, in a value and in a tensor."""

    def __init__(self, folder, remote, **options):
        self.extra = {}
        self.ckpt = Checkpointer(folder, {"extra": self.extra}, remote=remote, **options)

    def save(self, step, value=None, wait=True, **options):
        value = step if value is None else value
        self.extra.update(value=value, weights=torch.full((100,), value))
        self.ckpt.save(step, **options)
        self.ckpt.wait(remote=wait)

    def resume(self, step=None):
        step = self.ckpt.resume(step)
        if step:
            assert (self.extra["weights"] == self.extra["value"]).all()
        return step, self.extra.get("value")


def steps_in(url):
    """The live and the set-aside steps, where the remote must hold nothing else."""
    remote = Remote(url)
    catalog = read_catalog(remote)
    folders = [remote_name(entry) for entry in catalog.live + catalog.set_aside]
    assert remote.names() == sorted([catalog.name, *folders])
    return [entry.step for entry in catalog.live], [entry.step for entry in catalog.set_aside]


def refuse(client, method, path):
    return "refuse" if client == "here" else None


def test_cut_off_at_every_write_a_fresh_machine_resumes_the_old_save_or_the_new(
    store, url, tmp_path
):
    cuts, is_down, value = set(), False, None

    def gate(client, method, path):
        nonlocal is_down
        if client != "here" or is_down:
            return refuse(client, method, path)
        # Deleting is a POST. Each attempt at a catalog has a new name.
        write = value, method, re.sub(r"catalog.*", "catalog", path)
        if method == "POST":
            write += (sum(cut[:2] == write[:2] for cut in cuts) // 2 % 2,)
        verdicts = [v for v in ("refuse", "lose the reply") if (*write, v) not in cuts]
        if method in ("GET", "HEAD") or not verdicts:
            return None
        cuts.add((*write, verdicts[0]))
        is_down = True
        return verdicts[0]

    def on_fresh_machine():
        folder = tmp_path / uuid.uuid4().hex
        folder.mkdir()
        download.fetch(RemoteCopy(folder, reader), None, current_world())
        return Job(folder, None).resume()

    connect(store.port, "reader")
    reader = Remote(url)
    reader.names()
    connect(store.port, "here")
    job = Job(tmp_path / "job", url, keep=2)
    before = job.resume()
    store.gate = gate
    # The third saves a step again, the fourth prunes, and the fifth follows a rewind.
    for step, value in (1, 10), (2, 20), (2, 21), (4, 40), (3, 30):
        if step == 3:
            job.resume(2)
            with pytest.warns(UserWarning, match="new branch"):
                job.save(step, value, wait=False)
        else:
            job.save(step, value, wait=False)
        found = []
        while True:
            try:
                job.ckpt.wait(remote=True)
                break
            except CheckpointError:
                found.append(on_fresh_machine())
                is_down = False
        assert set(found) == {before, (step, value)} and found[-1] == (step, value)
        assert len(found) >= 6  # the file, the manifest and the catalog, each in both ways
        before = step, value
    assert steps_in(url) == ([2, 3], [4])


def test_ranks_upload_their_own_files_and_three_resume_what_two_saved(store, url, pools, tmp_path):
    def run(port, folder, steps):
        connect(port, f"rank-{dist.get_rank()}")
        trainer = toy.trainer(checkpoint_dir=folder, remote=url, save_every=2, keep=1)
        start = trainer.step
        trainer.fit(steps)
        trainer.checkpointer.wait(remote=True)
        return start, toy.outcome(trainer)

    def patiently(*args):
        before, upload.CLAIM_SECONDS = upload.CLAIM_SECONDS, 60
        linger, upload.Helper.LINGER_SECONDS = upload.Helper.LINGER_SECONDS, 5
        try:
            return run(*args)
        finally:
            upload.CLAIM_SECONDS, upload.Helper.LINGER_SECONDS = before, linger

    pools(2).call(patiently, store.port, tmp_path / "first", 3)
    last = [(client, path.split("/")[-1]) for client, path in store.writes if "0003-" in path]
    files = [(client, name) for client, name in last if not name.startswith("catalog")]
    assert sorted(files[:2]) == [(f"rank-{r}", f"rank-0000{r}.safetensors") for r in range(2)]
    assert files[2:] == [("rank-0", "manifest.json")]

    start, found = pools(3).call(run, store.port, tmp_path / "second", 5)[0]
    assert start == 3 and steps_in(url) == ([5], [])
    toy.assert_same(found, toy.plain_run(5))
    alone = toy.trainer(toy.net(), checkpoint_dir=tmp_path / "third", remote=url)
    alone.fit(7)
    toy.assert_same(toy.outcome(alone), toy.plain_run(7))


def test_a_stalled_store_stalls_no_step_and_piles_up_nothing(
    store, url, tmp_path, monkeypatch, capsys
):
    held, released, heard = threading.Event(), threading.Event(), []

    def gate(client, method, path):
        if method == "PUT" and path.endswith("safetensors"):
            held.set()
            released.wait(60)

    monkeypatch.setattr(saving, "UPLOAD_SECONDS", 0)
    monkeypatch.setattr(events, "_carrier", lambda topic, news: heard.append(news.get("remote")))
    store.gate = gate
    options = {"checkpoint_dir": tmp_path, "remote": url, "save_every": 1, "keep": 1}
    trainer = toy.trainer(toy.net(), **options)
    trainer.fit(1)
    assert held.wait(60)
    monkeypatch.setattr(upload, "SLOW_SECONDS", 0)
    trainer.fit(9)
    assert not released.is_set() and len(list(tmp_path.rglob("*.safetensors"))) == 2
    output = capsys.readouterr()
    assert f"Step 9 is not in {url} yet" in output.out and output.err.count("is slow") == 1

    released.set()
    trainer.checkpointer.wait(remote=True)
    assert steps_in(url) == ([9], []) and len(list(tmp_path.rglob("*.safetensors"))) == 1
    assert sum(path.endswith("safetensors") for _, path in store.writes) == 2
    states = [state for state in heard if state]
    assert (f"Copying step 1 to {url}", False) in states and any(bad for _, bad in states)
    assert states[-1] == (f"Step 9 is in {url}", False)


def test_an_unreachable_store_never_looks_empty(store, url, tmp_path, monkeypatch):
    first = Job(tmp_path / "first", url)
    first.save(1)
    store.gate = refuse
    fresh = Job(tmp_path / "fresh", url)
    with pytest.raises(CheckpointError, match="The run may be there"):
        fresh.resume()
    with pytest.warns(UserWarning, match="may have a later step"):
        assert first.resume() == (1, 1)

    released = threading.Event()
    store.gate = lambda *_: None if released.wait(60) else "refuse"
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="no answer"):
        patch.setattr(download, "ANSWER_SECONDS", 0.1)
        fresh.resume()
    released.set()

    with pytest.raises(CheckpointError, match="another job has put its checkpoints there"):
        fresh.save(1, 99)  # as if the error had been ignored
    assert Job(tmp_path / "third", url).resume() == (1, 1)
    with pytest.raises(CheckpointError, match="hold different runs"):
        fresh.resume()
    with pytest.raises(CheckpointError, match="bucket does not exist"):
        Job(tmp_path / "fourth", "s3://misspelt/run").resume()


@pytest.mark.filterwarnings("ignore:Step . starts a new branch")
def test_a_rewind_that_was_not_uploaded_beats_the_abandoned_branch(store, url, tmp_path):
    job = Job(tmp_path / "before", url)
    for step in 1, 3:
        job.save(step)
    store.gate = refuse
    job.resume(1)
    job.save(2, wait=False)
    with pytest.raises(CheckpointError, match="is behind"):
        job.ckpt.wait(remote=True)
    (tmp_path / "before").rename(tmp_path / "restarted")
    shutil.rmtree(tmp_path / "restarted/set-aside")
    store.reset()
    restarted = Job(tmp_path / "restarted", url)
    assert restarted.resume() == (2, 2)
    restarted.ckpt.wait(remote=True)
    assert steps_in(url) == ([1, 2], [3])


def test_a_rewind_on_a_fresh_machine_retires_steps_that_it_never_had(drive, tmp_path):
    first = Job(tmp_path / "first", drive)
    for step in 1, 2, 3:
        first.save(step)
    second = Job(tmp_path / "second", drive)
    assert second.resume(1) == (1, 1)
    second.ckpt.wait(remote=True)
    assert steps_in(drive) == ([1, 2, 3], [])
    with pytest.raises(CheckpointError, match="Their steps: 3, 2, 1"):
        second.resume(7)
    second.save(5)
    assert steps_in(drive) == ([1, 5], [2, 3])

    with pytest.raises(CheckpointError, match="another job"):
        first.save(9)
    with pytest.warns(UserWarning, match="step 2, 3, 9 is now in"):
        assert first.resume() == (5, 5)
    first.save(6)
    assert steps_in(drive) == ([1, 5, 6], [2, 3]) and second.resume() == (6, 6)


def test_an_explicit_step_never_retires_what_another_machine_has_added(drive, tmp_path):
    first = Job(tmp_path / "first", drive)
    first.save(1)
    second = Job(tmp_path / "second", drive)
    second.resume()
    second.save(5)
    first.resume(1)
    for call in lambda: first.ckpt.wait(remote=True), lambda: first.save(2):
        with pytest.raises(CheckpointError, match="another job"):
            call()
    assert steps_in(drive) == ([1, 5], [])


def test_an_exit_waits_neither_for_ever_nor_for_a_killed_leader(
    drive, tmp_path, monkeypatch, capsys
):
    released = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(Remote, "upload", lambda *_: released.wait(60) and 1 / 0)
        patch.setattr(upload, "EXIT_SECONDS", 0.1)
        job = Job(tmp_path / "job", drive)
        job.save(1, wait=False)
        upload.finish_uploads()
        assert "did NOT finish" in capsys.readouterr().err
        released.set()
        with pytest.raises(CheckpointError, match="division by zero"):
            job.ckpt.wait(remote=True)
    job.ckpt.wait(remote=True)

    copy = RemoteCopy(job.ckpt.folder, Remote(drive))
    (copy.workspace / "uploading").mkdir()
    (copy.workspace / "uploading/leading").touch()
    helper = upload.Helper(copy, World(1, 2, torch.device("cpu")))
    helper.start(None)
    assert helper.is_busy() and helper.may_leave()


def test_keep_best_holds_for_a_checkpoint_that_only_the_remote_has(drive, tmp_path):
    first = Job(tmp_path / "first", drive, keep=1, keep_best=1)
    for step, metric in (1, 0.5), (2, 0.1), (3, 0.4):
        first.save(step, metric=metric)
    second = Job(tmp_path / "second", drive, keep=1, keep_best=1)
    second.resume()
    second.save(4, metric=0.6)
    assert {2, 4} <= set(steps_in(drive)[0])
    second.save(5, metric=0.2)
    assert steps_in(drive) == ([2, 5], [])


def test_a_diverged_run_leaves_the_last_good_step_to_a_fresh_machine(drive, tmp_path):
    def spoil(trainer):
        trainer.checkpointer.wait(remote=True)
        if trainer.step == 4:
            trainer.model.last.bias.data[0] = 1e4

    def loss_fn(model, batch):
        return toy.denoise(model, batch) + model.last.bias.exp().sum()

    options = {"remote": drive, "save_every": 2, "keep": 1}
    trainer = toy.trainer(
        toy.net(), loss_fn, checkpoint_dir=tmp_path / "first", callbacks=[spoil], **options
    )
    with pytest.raises(CheckpointError, match="diverged"):
        trainer.fit(8)
    trainer.checkpointer.wait(remote=True)
    assert steps_in(drive)[0] == [2]
    assert toy.trainer(toy.net(), checkpoint_dir=tmp_path / "second", **options).step == 2
    with pytest.raises(ConfigError, match="Choose another remote"):
        toy.trainer(toy.net(), checkpoint_dir=tmp_path / "third", resume="never", **options)


def test_damage_in_the_remote_is_named_and_never_loaded(drive, tmp_path):
    job = Job(tmp_path / "job", drive)
    for step in 1, 2:
        job.save(step)
    older, newer = sorted((tmp_path / "drive").glob("step-*/*.safetensors"))
    newer.write_bytes(newer.read_bytes()[:-1] + b"?")
    (tmp_path / "drive/catalog-00000099-ab.json").write_text('{"format": 1, "li')
    with pytest.warns(UserWarning, match="Step 2 in .* fails its checksum"):
        assert Job(tmp_path / "second", drive).resume() == (1, 1)
    older.unlink()
    third = Job(tmp_path / "third", drive)
    with pytest.warns(UserWarning), pytest.raises(CheckpointError, match="Step 2, 1 in"):
        third.resume()
    assert not list((tmp_path / "third").glob(".saving-*"))


def test_a_folder_without_hard_links_is_uploaded_too(drive, tmp_path, monkeypatch):
    def link(*_):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    Job(tmp_path / "first", drive).save(1)
    assert Job(tmp_path / "second", drive).resume() == (1, 1)


def test_no_credentials_are_shown(store, tmp_path, capsys):
    password = "open" + "sesame"  # a traceback shows this line
    job = Job(tmp_path, f"s3://someone:{password}@runs/digits")
    texts = [repr(job.ckpt), job.ckpt.remote]
    for call in job.resume, lambda: job.save(1):
        with pytest.raises(CheckpointError, match="s3://runs/digits") as caught:
            call()
        texts += traceback.format_exception(caught.value)
    assert password not in "".join([*texts, *capsys.readouterr()])


def test_wrong_options_are_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="remote needs a checkpoint_dir"):
        toy.trainer(toy.net(), remote="s3://runs/digits")
    with pytest.raises(ConfigError, match="must be a URL"):
        Job(tmp_path, True)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(ConfigError, match="pip install s3fs"):
        Job(tmp_path, "s3://runs/digits")


def test_the_save_after_an_error_in_a_pool_goes_up(drive, pools, tmp_path):
    def run():
        def loss_fn(model, batch):
            if trainer.step == 2 and dist.get_rank() == 0:
                raise ValueError("a bug in the loss")
            return toy.denoise(model, batch)

        trainer = toy.trainer(loss_fn=loss_fn, checkpoint_dir=tmp_path / "job", remote=drive)
        trainer.fit(5)

    with pytest.raises(RankError, match="a bug in the loss"):
        pools(2).call(run)
    pools(2).call(upload.finish_uploads)
    assert steps_in(drive) == ([2], [])


def test_a_killed_jobs_upload_is_completed_and_a_closing_pool_waits(
    store, url, tmp_path, no_preload
):
    def run(port, steps):
        connect(port, f"{os.getpid()}")
        saving.UPLOAD_SECONDS = 0
        trainer = toy.trainer(checkpoint_dir=tmp_path / "job", remote=url)
        start = trainer.step
        trainer.fit(steps)
        if steps == 2:
            trainer.checkpointer.wait(remote=True)
        return start

    def kill(client, method, path):
        if method == "PUT" and path.endswith("manifest.json"):
            os.kill(int(client), signal.SIGKILL)
            return "refuse"

    store.gate = kill
    with Pool(2, "cpu") as pool, pytest.raises(RankError, match="SIGKILL"):
        pool.call(run, store.port, 2)
    store.reset()
    with Pool(1, "cpu") as pool:
        assert pool.call(run, store.port, 4) == [2]
    assert steps_in(url) == ([2, 4], []) and not list(tmp_path.rglob("uploading"))


@pytest.mark.parametrize("ending", ["exit", "error", "sigterm"])
def test_a_script_uploads_its_last_save_before_it_ends(store, url, tmp_path, ending):
    command = ["-m", "tests.checkpoint.remote_job", str(store.port), tmp_path / "job", url, ending]
    if ending != "exit":
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command = [*launcher, "--nproc-per-node", "2", *command]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert (done.returncode == 0) == (ending == "exit"), done.stderr
    assert steps_in(url) == ([3], []), done.stderr


def test_a_look_from_another_machine_leaves_an_upload_alone(drive, tmp_path, monkeypatch):
    job = Job(tmp_path / "job", drive, keep=1)
    job.save(1)
    reached, released = threading.Event(), threading.Event()

    def upload_late(remote, source, name, upload=Remote.upload):
        if source.name == "manifest.json":
            reached.set()
            released.wait(60)
        upload(remote, source, name)

    monkeypatch.setattr(Remote, "upload", upload_late)
    job.save(2, wait=False)
    assert reached.wait(60)
    laptop = Job(tmp_path / "laptop", drive)
    laptop.resume()
    laptop.ckpt.wait(remote=True)
    files = list((tmp_path / "drive").glob("step-*/*.safetensors"))
    released.set()
    job.ckpt.wait(remote=True)
    assert Job(tmp_path / "fresh", drive).resume() == (2, 2) and len(files) == 2


def test_an_upload_that_lost_a_file_replaces_no_checkpoint(drive, tmp_path, monkeypatch):
    job = Job(tmp_path / "job", drive, keep=1)
    job.save(1)

    def upload_and_lose(remote, source, name, upload=Remote.upload):
        if source.name == "manifest.json":
            remote.remove(name.split("/")[0])
        upload(remote, source, name)

    with monkeypatch.context() as patch:
        patch.setattr(Remote, "upload", upload_and_lose)
        with pytest.raises(CheckpointError, match="vanished"):
            job.save(2)
        assert Job(tmp_path / "second", drive).resume() == (1, 1)
    job.ckpt.wait(remote=True)
    assert Job(tmp_path / "third", drive).resume() == (2, 2)


def test_a_failed_resume_gives_no_right_to_retire_another_machines_steps(drive, tmp_path):
    first = Job(tmp_path / "first", drive)
    first.save(1)
    second = Job(tmp_path / "second", drive)
    second.resume()
    second.save(9)
    with pytest.raises(CheckpointError, match="Their steps: 9, 1"):
        first.resume(7)
    with pytest.raises(CheckpointError, match="another job"):
        first.save(2)
    assert steps_in(drive) == ([1, 9], [])


@pytest.mark.parametrize("step", [None, 2])
def test_a_checkpoint_that_is_damaged_in_the_folder_is_downloaded_again(drive, tmp_path, step):
    job = Job(tmp_path / "job", drive, keep=2)
    for saved in 1, 2:
        job.save(saved)
    (file,) = (tmp_path / "job").glob("step-*2/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.warns(UserWarning, match="replaced by an intact copy"):
        assert job.resume(step) == (2, 2)
    for saved in 3, 4:
        job.save(saved)
    assert steps_in(drive) == ([3, 4], [])


def test_a_restart_before_the_first_save_goes_back_to_the_step_asked_for(
    drive, tmp_path, monkeypatch
):
    first = toy.trainer(toy.net(), checkpoint_dir=tmp_path / "first", remote=drive, save_every=2)
    first.fit(4)
    first.checkpointer.wait(remote=True)
    started = time.time()
    time.sleep(0.05)  # the times of files are coarse
    options = {"checkpoint_dir": tmp_path / "second", "remote": drive, "resume": 2}
    assert toy.trainer(toy.net(), **options).step == 2
    monkeypatch.setattr(events.current_scope(), "first_started", started)
    restarted = toy.trainer(toy.net(), **options)
    assert restarted.step == 2
    restarted.fit(3)
    assert toy.trainer(toy.net(), **options).step == 3


def test_the_remote_replaces_no_newer_weights_in_memory(drive, tmp_path):
    model, options = toy.net(), {"checkpoint_dir": tmp_path / "job", "remote": drive}
    trainer = toy.trainer(model, **options)
    trainer.fit(2)
    trainer.checkpointer.wait(remote=True)
    toy.trainer(model, checkpoint_dir=tmp_path / "job").fit(4)
    shutil.rmtree(tmp_path / "job")
    with pytest.raises(ConfigError, match=f"are at step 4.* step 2 in {drive}"):
        toy.trainer(model, **options)


def test_keep_applies_under_a_name_with_brackets(url, tmp_path):
    job = Job(tmp_path / "job", f"{url}/run[lr=0.1]", keep=1)
    for step in 1, 2:
        job.save(step)
    assert steps_in(f"{url}/run[lr=0.1]") == ([2], [])
    assert Job(tmp_path / "fresh", f"{url}/run[lr=0.1]").resume() == (2, 2)
