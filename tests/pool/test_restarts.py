"""`--restarts` runs a cell again after a crash, with the values that it was first sent."""

import random
import re
import time

import psutil
import pytest

from tests.kernel import eventually
from tests.pool.launch.test_nodes import joined
from tests.pool.night import STEPS, kill, losses

CRASH = """
import os, pathlib
runs = len(list(pathlib.Path().glob(f"ran-{rank}-*")))
pathlib.Path(f"ran-{rank}-{runs}").touch()
"""


def test_a_restart_has_the_values_as_sent_and_later_edits_still_arrive(night):
    (night.folder / "helper.py").write_text("SCALE = 1\n")
    kernel = night.kernel("%dist_init -n 2 --device cpu")
    kernel.run("""
        import os, sys; sys.path.insert(0, os.getcwd())
        import torch, helper, importlib
        os.environ["STAGE"] = "first"
        helper.EXTRA = 3
        torch.manual_seed(5)
        torch.set_default_dtype(torch.float64)
        class Settings:
            def rate(self): return config["lr"] * factor
        config, factor, data, settings = {"lr": 1}, 10, torch.ones(300_000), Settings()
    """)
    (night.folder / "late.py").write_text("LATE = 4\n")
    (night.folder / "inner").mkdir()
    kernel.ranks("""
        torch.manual_seed(rank), torch.rand(3), torch.set_float32_matmul_precision("medium")
        os.environ["THEIRS"] = "set"; os.chdir("inner")
    """)
    cell = f"""{CRASH}
import late
from dtrain_nb import between_steps
held = [config, data]
found = settings.rate(), data.sum().item(), helper.SCALE, helper.EXTRA, os.environ["STAGE"]
found += late.LATE, os.environ["THEIRS"], torch.get_float32_matmul_precision()
print("found", *found, torch.get_default_dtype(), torch.randint(10**9, ()).item())
while between_steps():
    if rank == 1 and os.path.exists(f"die-{{runs}}"):
        os._exit(3)
"""
    running = kernel.ranks(cell, "--background --restarts 2")
    eventually(lambda: running.text.count("found") == 2)
    first = set(re.findall(r".*found .*", running.text))
    assert all("found 10 300000.0 1 3 first 4 set medium torch.float64" in line for line in first)
    time.sleep(3)  # the pool asks once a second which files the cell has imported
    (night.folder / "late.py").write_text("LATE = 555\n")
    inner = night.folder / "inner"

    (night.folder / "helper.py").write_text("SCALE = 222\n")
    kernel.run("config['lr'] = 2; factor = 20; data.zero_(); os.environ['STAGE'] = 'second'")
    kernel.run("importlib.reload(helper);")
    edited = "assert held[0]['lr'] == 2 and not held[1].any() and settings.rate() == 40\n"
    edited += "assert helper.SCALE == 222 and os.environ['STAGE'] == 'second' and not data.any()"
    kernel.ranks(edited)

    (inner / "die-0").touch()
    running.until("Restart 1 of 2, because rank 1")
    assert "Already running" in kernel.run("%dist_init -n 2 --device cpu").text
    eventually(lambda: running.text.count("found 10") == 4)
    assert set(re.findall(r".*found 10.*", running.text)) == first and "is undone" in running.text
    kernel.ranks(edited + "; assert runs == 1")

    # A rank that dies in a cell between two steps takes the background cell with it.
    assert "exited with status 4" in kernel.fail("%%rank 0\nos._exit(4)").error
    running.until("Restart 2 of 2")
    kernel.ranks(edited + "; assert runs == 2")
    (inner / "die-2").touch()
    assert "exited with status 3" in kernel.fail("%dist_wait").error
    assert "The next cell starts fresh ranks" in running.text

    # Stop cancels a restart, and the next cell works.
    again = kernel.ranks("os._exit(1)", "--background --restarts 50")
    again.until("Restart 1 of 50")
    kernel.run("%dist_interrupt")
    kernel.ranks("assert settings.rate() == 40")


def test_what_is_refused_and_what_is_not_retried(kernel):
    options = "--background --restarts 2"
    kernel.run("import json, threading\nedited, plain, pushed = [], [], 1\nlock = threading.Lock()")
    kernel.run("def uses_made(): return made")
    kernel.run("%dist_push pushed\ndel pushed")
    kernel.ranks("import json\nmade = lock = again = 1; edited.append(1)")
    try:
        cell = "if not plain: again = 3\n"
        cell += "again, json, plain, uses_made(), edited, pushed, lock, device; started = True"
        error = kernel.fail(f"%%distributed {options}\n{cell}").error
        assert "needs `again`, `edited`, `lock`, `made`, `pushed`, which the" in error
        kernel.ranks("assert 'started' not in globals()")
        for wrong in "--restarts 1", "--background --restarts -1", f"{options} --ranks 0":
            assert "--restarts takes" in kernel.fail(f"%%distributed {wrong}\npass").error

        failing = kernel.ranks("def f(): return again\nagain = 2; json, plain; 1 / 0", options)
        assert "ZeroDivisionError" in kernel.fail("%dist_wait").error
        assert "Restart" not in failing.text
        kernel.ranks("assert made == 1")
    finally:
        kernel.run("del edited, plain, lock, uses_made")
        kernel.ranks("del made, again, f, pushed")


def test_it_goes_on_without_a_machine_that_nothing_replaces(night, undisturbed):
    night.env["HOME"] = str(night.folder)
    kernel = night.kernel("from dtrain_nb.pool import job\njob.JOIN_SECONDS = 1")
    cell = kernel.start("%dist_init --nodes 2 -n 1 --device cpu --address 127.0.0.1")
    words = re.search(r"dtrain (join .*)", cell.until("ssh").text)[1].split()
    with joined(words, night.env) as machine:
        assert not cell.wait().error
        running = night.train(kernel, "run", "--background --restarts 1", gate=10, resume="never")
        rank = night.reached("run", 10, rank=1)
        machine.kill()
        rank.kill()
    night.gate("run", 10).unlink()
    kernel.run("%dist_wait")
    assert "dtrain join" in running.text and "Going on without 1 machine" in running.text
    assert "Resumed from step" in running.text
    kernel.ranks("assert world_size == 1")
    for curve in losses(kernel):
        assert curve == pytest.approx(undisturbed, rel=2e-5)


@pytest.mark.gpu(real="GPU")
def test_a_gpu_fault_is_a_crash(night):
    kernel = night.kernel("%dist_init -n 1 --device cuda")
    index = "torch.tensor([0 if runs else 9], device=device)"
    cell = kernel.ranks(
        f"{CRASH}\ntorch.ones(2, device=device)[{index}].item()", "--background --restarts 1"
    )
    kernel.run("%dist_wait")
    assert "Restart 1 of 1, because a GPU kernel failed" in cell.text


def test_a_simulated_gpu_fault_is_a_crash(night):
    kernel = night.kernel("%dist_init -n 2 --device cpu")
    fault = """
if rank == 1 and runs == 0:
    import dtrain_nb.pool.worker.rank as worker
    worker.lasting_fault = lambda device: "CUDA error: an illegal memory access was encountered"
    raise RuntimeError("CUDA error")
dist.barrier()
"""
    cell = kernel.ranks(CRASH + fault, "--background --restarts 1")
    kernel.run("%dist_wait")
    assert "Restart 1 of 1, because a GPU kernel failed on rank 1" in cell.text


def test_a_death_that_is_known_long_after_its_echo_is_a_crash(night):
    kernel = night.kernel("%dist_init -n 2 --device cpu")
    dying = """
import ctypes, psutil, socket
dist.barrier()
if rank == 1 and runs == 0:
    for connection in psutil.Process().net_connections():
        if connection.status == "ESTABLISHED":
            socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
    ctypes.PyDLL(None).sleep(5)  # as in a slow core dump
    os._exit(1)
dist.barrier()
"""
    cell = kernel.ranks(CRASH + dying, "--background --restarts 1")
    kernel.run("%dist_wait")
    assert "Restart 1 of 1, because rank 1" in cell.text


def wait_for_a_save(folder, last_step):
    report = folder.with_suffix(".0")
    while not (any(folder.glob(".saving-*")) or report.read_text().startswith(f"{last_step} ")):
        pass


@pytest.mark.timeout(0)
def test_kills_in_a_row_all_end_on_the_undisturbed_curve(night, undisturbed, request):
    """`pytest --kills 100` is the long form."""
    kernel = night.kernel(night.line)
    keeper = psutil.Process(night.status()["pid"])
    baseline = None
    for trial in range(request.config.getoption("--kills")):
        dice, run, last = random.Random(trial), f"run{trial}", STEPS - 2
        victims = ["rank", "kernel", "kernel, rank", "rank, kernel"][trial % 4]
        night.train(kernel, run, "--background --restarts 1", gate=last).wait()
        rank = night.reached(run, dice.randrange(1, last - 6), rank=dice.randrange(2))
        for victim in victims.split(", "):
            if trial % 3 == 0 and rank.is_running():
                wait_for_a_save(night.folder / run, last)
            else:
                time.sleep(dice.uniform(0, 0.05))
            if victim == "rank":
                rank.kill()
            else:
                kill(kernel)
        night.gate(run, last).unlink()
        if "kernel" in victims:
            night.forget(kernel)
            kernel = night.kernel(night.line)
        kernel.run("%dist_wait")
        assert losses(kernel) == (undisturbed, undisturbed), (trial, victims)
        written = (night.folder / run / "metrics.jsonl").read_text()
        assert ("restarted: rank" in written) == ("rank" in victims)

        assert not list((night.folder / run).glob(".*-*")) and len(night.leftovers()) == 1
        now = len(night.processes()), keeper.num_fds(), keeper.memory_info().rss
        baseline = baseline or now
        assert now[0] == baseline[0] and now[1] <= baseline[1] + 2 and now[2] < baseline[2] + 30e6
    print("processes, descriptors and bytes of the keeper:", baseline, now)
