"""However an unnamed pool ends, a trainer with checkpoints saves the step that it is in."""

import psutil

from dtrain_nb import Pool
from dtrain_nb.pool.output import Screen
from tests.kernel import eventually
from tests.pool.launch.test_processes import gone
from tests.pool.night import kill, losses, saved_steps, value_of

INIT = "%dist_init -n 2 --device cpu"


def test_a_run_loses_no_step_with_its_kernel(night, undisturbed):
    first = night.kernel(INIT)
    night.train(first, "run", save_every=1000, gate=7)
    night.reached("run", 7)
    family = night.processes()
    worker = value_of(first, "__import__('os').fork() or __import__('time').sleep(600)")
    kill(first)

    # The next kernel is quicker than the old ranks, and must not resume before they have saved.
    second = night.kernel()
    starting = second.start(INIT).until("Waiting for the ranks of an ended pool")
    night.gate("run", 7).unlink()
    assert not starting.wait().error and gone(family)
    assert saved_steps(night.folder / "run") == [7]
    psutil.Process(worker).kill()  # it shared the kernel's sockets, and kept no rank waiting

    # This time it ends in a cell between two steps, and as Jupyter ends a kernel.
    night.train(second, "run", save_every=1000, gate=11).until("Resumed from step 7")
    night.reached("run", 11)
    visit = second.start("%%rank 1\nprint('in', trainer.step); time.sleep(600)")
    visit.until("finish its step")
    night.gate("run", 11).unlink()
    paused_at = int(visit.until("] in ").text.split()[-1])
    family = night.processes()
    kill(second)
    eventually(lambda: gone(family))
    assert saved_steps(night.folder / "run") == [7, paused_at]

    third = night.kernel(INIT)
    night.train(third, "run", save_every=1000, gate=20)
    night.reached("run", 20)
    third.restart()
    night.gate("run", 20).unlink()
    third.run(f"%load_ext dtrain_nb\n{INIT}")
    assert "Resumed from step 20" in night.train(third, "run", options="").wait().text
    assert losses(third) == (undisturbed, undisturbed)


def test_closing_a_pool_saves_a_loop_of_your_own(tmp_path, no_preload):
    with Pool(2, "cpu") as pool:
        pool.push(folder=tmp_path)
        pool.run("from dtrain_nb import Checkpointer, between_steps\nstate, step = {'n': 1}, 0")
        loop = "while between_steps(checkpointer, step): step += 1\n(folder / 'after').touch()"
        pool.run("checkpointer = Checkpointer(folder, {'values': state})")
        pool.run(loop, background=True)
        seen = pool.pull("step")
        pool._session.submit("__import__('time').sleep(600)", Screen())  # it ends in a pause
    (saved,) = saved_steps(tmp_path)
    assert saved >= seen and not (tmp_path / "after").exists()
