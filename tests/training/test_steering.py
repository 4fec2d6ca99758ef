"""What cells between steps, and the Save button, do to a run."""

import contextlib
import subprocess
import sys
from unittest import mock

import pytest
import torch

from dtrain_nb import Checkpointer, between_steps, log
from dtrain_nb.checkpoint import writer
from dtrain_nb.checkpoint.storage import folder
from dtrain_nb.metrics import logger
from dtrain_nb.pool import pause
from dtrain_nb.runtime import events
from tests.kernel import eventually
from tests.training import toy


@pytest.fixture(autouse=True)
def own_scope():
    with events.new_scope():
        yield


def test_save_and_stop_at_one_boundary_confirm_the_save(tmp_path, capsys):
    checkpointer = Checkpointer(tmp_path, {"model": torch.nn.Linear(1, 1)})
    assert between_steps(checkpointer, 1) and events.request("save") and events.request("stop")
    assert not between_steps(checkpointer, 2)
    assert "Step 2 is on disk" in capsys.readouterr().out and checkpointer.steps() == [2]


@pytest.mark.parametrize("broken", ["write_file", "clear_leftovers"])  # in the thread, and before
def test_a_requested_save_that_fails_says_so_once(tmp_path, capsys, broken):
    checkpointer = Checkpointer(tmp_path, {"model": torch.nn.Linear(1, 1)})
    with failing(broken):
        assert between_steps(checkpointer, 1) and events.request("save")
        eventually(lambda: between_steps(checkpointer, 2) and "No space" in capsys.readouterr().out)
    assert events.request("save") and events.request("stop")
    assert not between_steps(checkpointer, 3)
    checkpointer.wait()
    assert checkpointer.steps() == [3]


def failing(function="write_file"):
    home = writer if function == "write_file" else folder
    return mock.patch.object(home, function, side_effect=OSError("No space left on device"))


@pytest.mark.parametrize("then", ["save", "stop"])
def test_a_run_outlives_a_failed_save_on_one_rank(pools, tmp_path, then):
    """Rank 1 can't even leave its note for rank 0, as on a disk that has gone away."""

    def run():
        news, disk = [], contextlib.ExitStack()
        events.set_carrier(lambda _, event: news.extend({"saved", "not_saved"} & event.keys()))

        def press(trainer):
            if trainer.step == 1:
                events.request("save")
                if torch.distributed.get_rank() == 1:
                    disk.enter_context(failing())
                    disk.enter_context(mock.patch.object(writer.Save, "_give_up"))
            elif trainer.step == 2:
                for save in writer.in_flight.values():
                    eventually(lambda save=save: save.reported or save.error)
            elif trainer.step == 3:
                assert news == ["not_saved"] or torch.distributed.get_rank() == 1
                disk.close()
                events.request(then)

        trainer = toy.trainer(checkpoint_dir=tmp_path, callbacks=press)
        trainer.fit(4)
        return news, trainer.checkpointer.steps()

    expected = {"save": (["not_saved", "saved"], [3, 4]), "stop": (["not_saved"], [3])}
    assert pools(2).call(run)[0] == expected[then]


def test_a_periodic_save_that_failed_does_not_block_the_next(tmp_path):
    def mend(trainer):
        if trainer.step == 5:
            eventually(lambda: writer.in_flight[tmp_path].finished)
            disk.close()
        elif trainer.step == 3:
            eventually(lambda: writer.in_flight[tmp_path].finished)
            disk.enter_context(failing())

    trainer = toy.trainer(toy.net(), checkpoint_dir=tmp_path, save_every=2, callbacks=mend)
    with contextlib.ExitStack() as disk, pytest.warns(UserWarning, match="Step 4 was not saved"):
        trainer.fit(7)
    assert trainer.checkpointer.steps() == [2, 6, 7]


def run_between_steps(cell):
    with mock.patch.object(pause, "serve_cells", lambda around_cell: cell()):
        assert between_steps() and events.request(events.PAUSE) and between_steps()


def test_an_own_loops_changed_rate_is_marked(tmp_path):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
    logger.default_folder(tmp_path)
    logger.start_run("own loop", {}, 0)
    log(7, loss=1.0)
    run_between_steps(lambda: optimizer.param_groups[0].update(lr=0.01))
    assert logger.run_state()["marks"] == [(7, "lr 0.1 → 0.01")]


def test_a_script_that_trains_imports_neither_ipython_nor_the_cluster():
    code = "import sys; from dtrain_nb import Trainer, between_steps; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "dtrain_nb.pool.pause" in loaded
    assert loaded.isdisjoint({"IPython", "dtrain_nb.pool.cluster", "dtrain_nb.pool.worker.rank"})
