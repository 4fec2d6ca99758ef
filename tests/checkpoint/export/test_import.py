"""Checkpoints that torch and accelerate wrote resume as ours, and can run no code."""

import os
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from dtrain_nb import Checkpointer, CheckpointError, ConfigError
from tests.checkpoint.helpers import assert_same, contents, dtrain, flip, job, names_in, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(**options):
    state = job(**options)
    state["model"].unused.grad = torch.ones_like(state["model"].unused)
    return train(state, 3)


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


def resumed(folder, step=3, **options):
    state = job(seed=1, **options)
    assert Checkpointer(folder, state).resume() == step
    return contents(state), draw()


def save_state(folder, layout):
    """The calls that `Accelerator.save_state` makes; its FSDP plugin doesn't shard on a CPU."""
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.checkpointing import save_accelerator_state
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    PartialState(cpu=True)
    state = trained(strategy="FULL_SHARD" if layout else None)
    model, optimizer, rank = state["model"], state["optimizer"], dist.get_rank()
    plain = [model.state_dict()], [optimizer]
    if layout:
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=layout)
        accelerator = SimpleNamespace(process_index=rank, num_processes=2, is_fsdp2=True)
        save_fsdp_model(plugin, accelerator, model, folder)
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
        plain = [], []
    torch.manual_seed(rank)
    save_accelerator_state(folder, *plain, [state["scheduler"]], [], rank, step=0)
    return contents(state), draw()


@pytest.mark.parametrize("layout", ["SHARDED_STATE_DICT", "FULL_STATE_DICT", None])
def test_accelerates_folders(pools, tmp_path, layout):
    (tmp_path / "source").mkdir()
    expected = pools(2).call(save_state, tmp_path / "source", layout)
    assert dtrain("import", tmp_path / "source", tmp_path / "run") == 0
    assert_same(resumed(tmp_path / "run"), expected[0])
    assert_same(pools(2).call(resumed, tmp_path / "run", strategy="FULL_SHARD"), expected)


def test_a_sharded_dcp_folder_as_torchs_tutorial_writes_it(pools, tmp_path):
    def run():
        state = trained(strategy="FULL_SHARD")
        model, optimizer = get_state_dict(state["model"], state["optimizer"])
        app = {"model": model, "optimizer": optimizer, "epoch": 4}
        dcp.save({"app": app, "scheduler": state["scheduler"]}, checkpoint_id=tmp_path / "dcp")
        return contents(state)

    expected = pools(2).call(run)[0]
    dtrain("import", tmp_path / "dcp", tmp_path / "run", "--step", 500)
    state = job(seed=1) | {"extra": {}}
    assert Checkpointer(tmp_path / "run", state).resume() == 500
    assert state.pop("extra") == {"epoch": 4} and state["scheduler"].milestones == {1: 1, 3: 1}
    for entry in ("model", "optimizer"):
        assert_same(contents(state[entry]), expected[entry])


def test_our_dcp_export_comes_back(tmp_path):
    state = train(job(), 3)
    Checkpointer(tmp_path / "run", state).save(3, blocking=True)
    dtrain("export", tmp_path / "run", tmp_path / "dcp", "--format", "dcp")
    dtrain("import", tmp_path / "dcp", tmp_path / "back")
    found = resumed(tmp_path / "back")[0]
    for entry in ("model", "optimizer"):
        assert_same(found[entry], contents(state[entry]))
    with pytest.raises(CheckpointError, match="has a step 3 already"):
        dtrain("import", tmp_path / "dcp", tmp_path / "back")


@pytest.fixture
def source(tmp_path):
    dcp.save({"weight": torch.ones(4000)}, checkpoint_id=tmp_path / "dcp")
    return tmp_path / "dcp"


def test_bare_weights_need_a_step(tmp_path, source):
    with pytest.raises(ConfigError, match="--step"):
        dtrain("import", source, tmp_path / "run")
    dtrain("import", source, tmp_path / "run", "--step", 0)
    state = {"model": {}}
    Checkpointer(tmp_path / "run", state).resume(step=0)
    assert state["model"]["weight"].sum() == 4000


@pytest.mark.parametrize(
    "damage", [lambda path: flip(path, 8000), os.unlink, lambda path: os.truncate(path, 100)]
)
def test_a_damaged_source_is_named_and_leaves_nothing(tmp_path, source, damage):
    damage(source / "__0_0.distcp")
    with pytest.raises(CheckpointError, match=r"__0_0\.distcp is"):
        dtrain("import", source, tmp_path / "run", "--step", 1)
    assert names_in(tmp_path / "run") == []


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


@pytest.mark.parametrize("place", [".metadata", "item", "optimizer.bin", "random_states_0.pkl"])
def test_a_pickle_cannot_run_code(tmp_path, source, place):
    code = MakesFolder(tmp_path / "ran")
    if place == ".metadata":
        (source / place).write_bytes(pickle.dumps(code))
    elif place == "item":
        source = tmp_path / "with code"
        dcp.save({"model": {"weight": torch.ones(1)}, "note": code}, checkpoint_id=source)
    else:
        source = tmp_path / "accelerate"
        source.mkdir()
        torch.save({"weight": torch.ones(1)}, source / "pytorch_model_fsdp.bin")
        torch.save(code, source / place)
    with pytest.raises(CheckpointError, match=r"os\.makedirs, which could run code"):
        dtrain("import", source, tmp_path / "run", "--step", 1)
    assert not (tmp_path / "ran").exists()


def test_a_folder_of_something_else_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="neither a distributed checkpoint"):
        dtrain("import", tmp_path, tmp_path / "run")


def test_numbered_optimizer_state_in_another_order_is_refused(tmp_path):
    old, new = trained(), job()
    torch.save(old["model"].state_dict(), tmp_path / "pytorch_model.bin")
    torch.save(old["optimizer"].state_dict(), tmp_path / "optimizer.bin")
    dtrain("import", tmp_path, tmp_path / "run")
    new["optimizer"].param_groups[0]["params"].reverse()
    with pytest.raises(CheckpointError, match=r"in the place of model\.head\.bias"):
        Checkpointer(tmp_path / "run", new).resume(only=["model", "optimizer"])
