import os
import shutil

import pytest

from dtrain_nb import ConfigError
from dtrain_nb.compat import remove_excess_checkpoints


def make(folder, *names):
    for name in names:
        (folder / name).mkdir()
        (folder / name / "weights").write_text(name)


def test_keeps_the_newest_by_step_in_both_forms(tmp_path):
    make(tmp_path, "checkpoint-1000", "checkpoint-3-1100", "checkpoint-2-500", "checkpoint-900")
    removed = remove_excess_checkpoints(str(tmp_path), 2)
    assert [path.name for path in removed] == ["checkpoint-2-500", "checkpoint-900"]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1000", "checkpoint-3-1100"]


def test_files_links_and_other_names_are_neither_removed_nor_counted(tmp_path):
    others = ["checkpoint", "checkpoint-best", "checkpoint-1-ema", "checkpoint-1-2-3"]
    others += ["checkpoints-1", "my-checkpoint-1", "checkpoint-٣", "checkpoint-1\n", "elsewhere"]
    make(tmp_path, *others, "checkpoint-5", "checkpoint-6")
    (tmp_path / "checkpoint-5" / "data").symlink_to(tmp_path / "elsewhere")
    for step in (1, 100):
        (tmp_path / f"checkpoint-{step}").write_text("a file")
        (tmp_path / f"checkpoint-{step + 1}").symlink_to(tmp_path / "elsewhere")
    before = set(os.listdir(tmp_path))
    remove_excess_checkpoints(tmp_path, 1)
    assert set(os.listdir(tmp_path)) == before - {"checkpoint-5"}
    assert (tmp_path / "elsewhere" / "weights").exists()


def test_the_prefix_is_plain_text(tmp_path):
    make(tmp_path, "v1.5-1", "v1.5-2", "v1x5-0")
    remove_excess_checkpoints(tmp_path, 1, checkpoint_prefix="v1.5")
    assert sorted(os.listdir(tmp_path)) == ["v1.5-2", "v1x5-0"]


def test_when_nothing_is_removed(tmp_path):
    make(tmp_path, "checkpoint-1", "checkpoint-2")
    assert remove_excess_checkpoints(tmp_path) == remove_excess_checkpoints(tmp_path, 3) == []
    assert remove_excess_checkpoints(tmp_path, 1, is_main_process=False) == []
    assert remove_excess_checkpoints(tmp_path / "absent", 1) == []
    for limit in (0, -1, 1.5, "1", True):
        for is_main in (True, False):
            with pytest.raises(ConfigError, match="at least 1"):
                remove_excess_checkpoints(tmp_path, limit, is_main_process=is_main)
    assert len(os.listdir(tmp_path)) == 2


def test_an_interrupted_removal_leaves_no_half_checkpoint(tmp_path, monkeypatch):
    def interrupted(folder):
        (folder / "weights").unlink()
        raise KeyboardInterrupt

    make(tmp_path, "checkpoint-1", "checkpoint-2")
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(shutil, "rmtree", interrupted)
        remove_excess_checkpoints(tmp_path, 1)
    assert not (tmp_path / "checkpoint-1").exists()
    remove_excess_checkpoints(tmp_path, 1)
    assert os.listdir(tmp_path) == ["checkpoint-2"]
