"""A named pool outlives its kernels, and each new one finds it as the last one left it."""

import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest

from dtrain_nb import DtrainError
from dtrain_nb.pool.launch.nodes import versions
from dtrain_nb.pool.named import registry
from dtrain_nb.pool.transport import wire
from tests.kernel import eventually
from tests.pool.launch.test_processes import gone
from tests.pool.night import DTRAIN, dtrain, kill, losses, saved_steps, value_of

STEER = """
from dtrain_nb import between_steps
def current():
    return weight
step = 0
while between_steps():
    step += 1
    seen = current()
"""


def test_a_run_goes_on_through_a_killed_kernel_and_a_restarted_one(night, undisturbed):
    first = night.kernel(night.line)
    assert "outlives this kernel" in first.started.text
    for step in 5, 15, 25:
        night.gate("run", step).touch()
    night.train(first, "run", options="")  # a cell that the kernel waits for
    night.reached("run", 5)
    kill(first)
    night.gate("run", 5).unlink()
    night.reached("run", 15)
    listed = dtrain("pools").stdout.partition(f"{night.name}: ")[2].splitlines()[:3]
    assert "2 ranks on cpu" in listed[0] and "running" in listed[1] and "no kernel" in listed[2]

    second = night.kernel()
    assert "unlike these options" in second.fail(night.line.replace("-n 2", "-n 3")).error
    second.started = second.run(night.line)
    assert "Attached" in second.started.text
    eventually(lambda: "Step 15 of 40" in str(second.started.displays))
    look = second.start("%%distributed\nprint('at', trainer.step)").until("finish its step")
    night.gate("run", 15).unlink()
    assert "at 1" in look.wait().text and not look.error
    assert "still running" in night.train(second, "run", options="").wait().error

    # Jupyter's restart begins with an interrupt, which is not the user's Stop.
    night.reached("run", 25)
    waiting = second.start("print('waiting')\n%dist_wait").until("waiting")
    assert not waiting.done
    second.restart()
    night.gate("run", 25).unlink()
    second.run(f"%load_ext dtrain_nb\n{night.line}\n%dist_wait")
    assert losses(second) == (undisturbed, undisturbed)

    second.run("%dist_shutdown")
    assert not registry.folder_of(night.name).exists()


def test_a_new_kernel_shares_variables_and_modules_as_the_old_one_did(night):
    (night.folder / "helper.py").write_text("SCALE = 1\n")
    setup = """
        import helper, torch
        class Note:
            text = "old"
        weight, note, model = 1, Note(), torch.nn.Linear(2, 2)
    """
    first = night.kernel(setup, night.line)
    first.ranks("model.weight.data.fill_(7); print(helper.SCALE, note.text)")
    first.ranks(STEER, "--background")
    pid = value_of(first, "__import__('os').fork() or __import__('time').sleep(600)")
    try:  # the kernel's forked child doesn't hold the pool
        visit = first.start("%%distributed\nprint('in'); __import__('time').sleep(1)")
        visit.until("in")
        kill(first)  # in the middle of a pause
        (night.folder / "helper.py").write_text("SCALE = 22\n")
        second = night.kernel(setup.replace("= 1,", "= 2,"), f"%dist_init --name {night.name}")
    finally:
        os.kill(pid, signal.SIGKILL)

    shown = second.ranks("print(helper.SCALE, model.weight.sum().item()); before = step").text
    assert "22 28.0" in shown and "`model` on the ranks is not the notebook's" in shown
    second.ranks("assert step > before and seen == 2")  # the loop's function reads `weight`
    second.run("%dist_pull note\nassert note.text == 'old'")
    assert "step" in second.tab("%%distributed\nste")
    second.run("%dist_interrupt")

    second.run("big = torch.arange(3_000_000)")
    second.ranks("big = big + rank")
    second.run("%dist_pull big --rank 1\nassert big[-1] == 3_000_000")
    assert "rank 1 raised ZeroDiv" in second.fail("%%distributed\nx = 5; 1 / (rank - 1)").error
    debugging = second.start("%dist_debug", keyboard=True)
    assert second.type("p x + rank", "quit")[0] == "ipdb [rank 1]> "
    assert "6" in debugging.wait().text
    sleeping = second.start("%%distributed\nprint('asleep'); __import__('time').sleep(600)")
    sleeping.until("asleep")
    second.stop()
    assert "KeyboardInterrupt" in sleeping.wait().error
    second.ranks("assert x == 5")

    # What happens with no kernel is kept in bounds, and a failure is raised in the next one.
    flood = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    second.ranks(flood + "for i in range(300_000): print(i, 'x' * 200)\n{}['late']", "--background")
    keeper = psutil.Process(night.status()["pid"])
    memory = keeper.memory_info().rss
    kill(second)
    (night.folder / "go").touch()
    eventually(lambda: "KeyError" in night.status()["doing"])
    assert keeper.memory_info().rss < memory + 40e6  # of 120 MB that were printed
    third = night.kernel(night.line)
    assert "299999" in third.started.until("KeyError: 'late'").text
    assert "The background cell failed" in third.fail("%%distributed\npass").error
    third.run("%dist_reset")
    assert "not defined" in third.fail("%%distributed\nx").error


def test_who_may_attach_and_how_a_pool_ends(night):
    holder = night.kernel(night.line)
    other = night.kernel()
    assert f"held by the kernel (process {holder.pid})" in other.fail(night.line).error
    assert "can't name a pool" in holder.fail("%dist_init --name ../up").error
    assert "Already running" in holder.run(night.line).text

    folder = registry.folder_of(night.name)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with pytest.raises(DtrainError, match="refused"):
        wire.connect(str(folder / "socket"), b"guess")
    if os.getuid() == 0:
        code = f"import os, socket; os.setuid(65534); socket.socket(1).connect('{folder}/socket')"
        denied = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert "PermissionError" in denied.stderr
    sock, answer = registry.call(night.name, "attach", versions() | {"dtrain_nb": "9.9"}, "me")
    sock.close()
    assert answer[0] == "refused" and "(notebook: 9.9)" in answer[1]

    # `dtrain stop` saves the step that it finds, and the kernel is told.
    cell = night.train(holder, "run", save_every=1000, gate=7)
    night.reached("run", 7)
    stop = subprocess.Popen([*DTRAIN, "stop", night.name], stdout=subprocess.PIPE, text=True)
    eventually(lambda: len(list(night.scratch.glob("dtrain-*/finishing-*"))) == 2)
    night.gate("run", 7).unlink()
    said, _ = stop.communicate()
    assert "after step 7. Saved to" in said and "has ended" in said and stop.returncode == 0
    assert saved_steps(night.folder / "run") == [7]
    cell.until("the pool was closed")
    assert "has ended" in holder.fail("%%distributed\npass").error
    assert "You have no pool" in dtrain("stop", night.name).stderr

    # A killed keeper's trainer saves too, and its name is free at once.
    other.run(night.line)
    night.train(other, "run", save_every=1000, gate=12)
    night.reached("run", 12)
    family = [p for p in night.processes() if p.pid not in (holder.pid, other.pid)]
    os.kill(night.status()["pid"], signal.SIGKILL)
    eventually(lambda: not folder.exists())
    eventually(lambda: len(list(night.scratch.glob("dtrain-*/finishing-*"))) == 2)
    night.gate("run", 12).unlink()
    eventually(lambda: gone(family))
    assert saved_steps(night.folder / "run") == [7, 12]
    assert night.name not in dtrain("pools").stdout


def test_a_start_that_fails_leaves_no_pool(night):
    kernel = night.kernel()
    assert "from 1 to 256" in kernel.fail(f"%dist_init -n 0 --name {night.name}").error
    assert "no such device" in kernel.fail(f"%dist_init --device npu --name {night.name}").error
    assert not registry.folder_of(night.name).exists()


def test_a_folder_that_others_can_enter_is_not_trusted(night):
    folder = registry.folder_of(night.name)
    folder.mkdir()
    try:
        folder.chmod(0o777)
        with pytest.raises(DtrainError, match="isn't a private folder"):
            registry.call(night.name, "status")
        assert night.name not in registry.pool_names()
    finally:
        folder.rmdir()
