"""Damage is caught by name, before anything is loaded."""

import json
import os
import random
import re
import shutil

import pytest

from dtrain_nb import Checkpointer, CheckpointError
from dtrain_nb.checkpoint.reader import Reader
from dtrain_nb.checkpoint.storage.manifest import read_manifest
from tests.checkpoint.helpers import assert_same, contents, dtrain, flip, job, train

SHARD, MANIFEST = "rank-00000.safetensors", "manifest.json"
OLD, NEW = "step-00000001", "step-00000002"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def half_overwrite(path, source):
    data = source.read_bytes()
    path.write_bytes(data[: len(data) // 2] + path.read_bytes()[len(data) // 2 :])


FAULTS = {
    "flipped byte": (SHARD, "fails its checksum", lambda path, old: flip(path)),
    "flipped header": (SHARD, "fails its checksum", lambda path, old: flip(path, 3)),
    "truncated": (SHARD, "has 100 bytes", lambda path, old: path.write_bytes(bytes(100))),
    "missing": (SHARD, "is missing", lambda path, old: path.unlink()),
    "from another step": (SHARD, "fails its checksum", lambda path, old: shutil.copy(old, path)),
    "half overwritten": (SHARD, "fails its checksum", half_overwrite),
    "no manifest": (MANIFEST, "is missing", lambda path, old: path.unlink()),
    "cut manifest": (MANIFEST, "can't be read", lambda path, old: path.write_text('{"format')),
    "huge manifest": (
        MANIFEST,
        "can't be read .it is larger",
        lambda p, old: os.truncate(p, 2**31),
    ),
    "foreign manifest": (MANIFEST, "is not a", lambda path, old: path.write_text("[]")),
    "changed number": (MANIFEST, "fails its checksum", lambda p, old: edit(p, "0.005", "0.006")),
    "another manifest": (MANIFEST, "belongs to step 1", lambda path, old: shutil.copy(old, path)),
}


@pytest.fixture
def first(tmp_path):
    """Saves steps 1 and 2, and gives the contents of step 1."""
    state = train(job())
    ckpt, saved = Checkpointer(tmp_path, state), contents(state)
    ckpt.save(1)
    train(state)
    ckpt.save(2, blocking=True)
    return saved


@pytest.mark.parametrize("fault", FAULTS)
def test_damage_is_named(tmp_path, first, fault, capsys):
    file, reason, damage = FAULTS[fault]
    damage(tmp_path / NEW / file, tmp_path / OLD / file)
    message = f"{NEW}/{file} {reason}"
    state = job(seed=1)
    ckpt, before = Checkpointer(tmp_path, state), contents(state)

    with pytest.raises(CheckpointError, match=f"Step 2 is damaged.*{message}"):
        ckpt.resume(step=2)
    assert_same(contents(state), before)

    with pytest.warns(UserWarning, match=message):
        assert ckpt.resume() == 1
    assert_same(contents(state), first)

    assert dtrain("verify", tmp_path) == 1 and dtrain("verify", tmp_path, "--step", 1) == 0
    assert re.search(message, capsys.readouterr().out)

    shutil.rmtree(tmp_path / OLD)
    with pytest.raises(CheckpointError, match=f"No checkpoint in .* is intact.*{message}"):
        ckpt.resume()


def test_no_flipped_bit_of_the_manifest_goes_unnoticed(tmp_path, first):
    path, generator = tmp_path / NEW / MANIFEST, random.Random(0)
    intact, manifest = path.read_bytes(), read_manifest(path.parent)
    for _ in range(300):
        data = bytearray(intact)
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        path.write_bytes(data)
        try:
            assert read_manifest(path.parent) == manifest  # such as 1e-08 becoming 1E-08
        except CheckpointError as error:
            assert MANIFEST in str(error)


def test_a_newer_format_is_an_error_and_not_skipped(tmp_path, first):
    edit(tmp_path / NEW / MANIFEST, '"format":1', '"format":2')
    with pytest.raises(CheckpointError, match=f"{NEW}/{MANIFEST} has format 2.*Upgrade"):
        Checkpointer(tmp_path, job()).resume()


def test_a_reformatted_manifest_is_still_intact(tmp_path, first):
    path = tmp_path / NEW / MANIFEST
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Checkpointer(tmp_path, job()).resume(step=2) == 2


def test_a_step_that_is_not_there(tmp_path, first):
    with pytest.raises(CheckpointError, match=r"has no step 7\. Its steps: 2, 1"):
        Checkpointer(tmp_path, job()).resume(step=7)


def test_a_checkpoint_that_is_replaced_during_a_read_is_not_mixed_in(tmp_path, first):
    readers = [Reader(tmp_path / NEW, read_manifest(tmp_path / NEW)) for _ in range(2)]
    readers[0].whole("model.scale")
    Checkpointer(tmp_path, train(job(seed=1))).save(2, blocking=True)
    for reader in readers:
        with pytest.raises(CheckpointError, match="changed while it was being read"):
            reader.whole("model.head.weight")


def test_a_wrong_folder_is_no_silent_fresh_start(tmp_path):
    state = job()
    Checkpointer(tmp_path / "ours", state).save(1, blocking=True)
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        Checkpointer(tmp_path / "ours" / OLD, state).resume()
    assert Checkpointer(tmp_path / "ours", state).resume() == 1

    (tmp_path / "theirs/checkpoint-500").mkdir(parents=True)
    with pytest.warns(UserWarning, match="holds checkpoint-500"):
        assert Checkpointer(tmp_path / "theirs", state).resume() == 0
