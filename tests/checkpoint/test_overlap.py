"""A save whose copy overlaps the next step holds its own step, or fails."""

import contextlib
import threading
from unittest.mock import patch

import pytest
import torch

from dtrain_nb import Checkpointer, CheckpointError
from dtrain_nb.checkpoint.storage.files import Stager
from tests.checkpoint.helpers import assert_same, contents, job, train

WIDE = {"strategy": "FULL_SHARD", "width": 150}


@contextlib.contextmanager
def held_copy():
    """The late copy of a save in this block waits for the event that it yields."""
    release, fill_gaps = threading.Event(), Stager.fill_gaps

    def held(*args):
        assert release.wait(60)
        fill_gaps(*args)

    with patch.object(Stager, "fill_gaps", held):
        yield release


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_forward_and_a_backward_run_during_the_copy_and_the_step_waits(pools, tmp_path, device):
    def backward(model):
        model(torch.randn(4, 150, device=device)).backward()

    def run():
        state = job(**WIDE)
        model, optimizer, _ = state.values()
        backward(model)
        optimizer.step()
        ckpt, expected = Checkpointer(tmp_path, state), contents(state)
        with held_copy() as release:
            ckpt.save(1, overlap=True)
            backward(model)
            with torch.no_grad():  # buffers and small parameters are copied already
                model.scale.zero_()
                model.head.bias.zero_()
            threading.Timer(0.3, release.set).start()
            optimizer.step()
            assert release.is_set()
        assert ckpt.resume() == 1
        assert_same(contents(state), expected)

    pools(2, device).call(run)


def test_a_weight_that_changes_during_the_copy_fails_the_save(pools, tmp_path):
    def run():
        state = train(job(**WIDE))
        ckpt = Checkpointer(tmp_path, state)
        with held_copy() as release, torch.no_grad():
            ckpt.save(1, overlap=True)
            state["model"].blocks[1].linear.weight.mul_(2)
            release.set()
            with pytest.raises(CheckpointError, match=r"blocks.1.linear.weight changed during"):
                ckpt.wait()
        train(state)
        return ckpt.steps()

    assert pools(2).call(run) == [[], []]
