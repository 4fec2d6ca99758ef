"""A training cell that a test can disturb at a chosen step, and the kernels that run it."""

import ast
import os
import shutil
import signal
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from dtrain_nb.pool.named import registry
from dtrain_nb.pool.transport.wire import private_folder
from tests.kernel import Kernel, eventually
from tests.pool.launch.test_nodes import DTRAIN
from tests.pool.launch.test_processes import gone

STEPS = 40

# It can't pass a step that has a gate file, so that a test is never too late.
TRAIN = f"""
import os, pathlib, time
from tests.training import toy

def report(trainer):
    pathlib.Path(f"{{run}}.{{rank}}.new").write_text(f"{{trainer.step}} {{os.getpid()}}")
    os.replace(f"{{run}}.{{rank}}.new", f"{{run}}.{{rank}}")
    while os.path.exists(f"{{run}}.gate{{trainer.step}}"):
        time.sleep(0.01)

trainer = toy.trainer(checkpoint_dir=run, callbacks=[report], save_every=save_every)
trainer.fit({STEPS});
"""


def dtrain(*words):
    return subprocess.run([*DTRAIN, *words], capture_output=True, text=True, timeout=120)


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*[0-9]"))


def value_of(kernel, expression):
    return ast.literal_eval(kernel.run(f"print(repr(({expression})))").text)


def losses(kernel):
    """Those that the dashboard has, and those that the trainer has."""
    kernel.run("shown = %dist_metrics")
    kernel.ranks("kept = list(trainer.history['loss'])")
    kernel.run("%dist_pull kept")
    return value_of(kernel, "shown['loss']['value'], kept")


class Night:
    """Kernels that follow one another in `folder`, and a pool's name."""

    def __init__(self, folder):
        self.folder, self._kernels = folder, []
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.scratch = Path(private_folder())  # the TMPDIR of all its processes
        path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
        self.env = os.environ | {"PYTHONPATH": path, "TMPDIR": str(self.scratch)}
        self.line = f"%dist_init -n 2 --device cpu --name {self.name}"

    def kernel(self, *cells):
        kernel = Kernel(self.folder, env=self.env)
        self._kernels.append(kernel)
        kernel.started = [kernel.run(cell) for cell in ("%load_ext dtrain_nb", *cells)][-1]
        return kernel

    def forget(self, *kernels):
        """End these kernels, or else all."""
        for kernel in list(kernels or self._kernels):
            self._kernels.remove(kernel)
            kernel.__exit__()

    def train(self, kernel, run, options="--background", save_every=3, gate=None):
        if gate is not None:
            self.gate(run, gate).touch()
        kernel.run(f"run, save_every = {run!r}, {save_every}")
        return kernel.start(f"%%distributed {options}\n{TRAIN}")

    def gate(self, run, step):
        return self.folder / f"{run}.gate{step}"

    def reached(self, run, step, rank=0):
        """Wait until the rank has taken `step`, and return its process."""
        report = self.folder / f"{run}.{rank}"
        eventually(lambda: report.exists() and int(report.read_text().split()[0]) >= step)
        return psutil.Process(int(report.read_text().split()[1]))

    def status(self):
        sock, status = registry.call(self.name, "status")
        sock.close()
        return status

    def processes(self):
        """All that were started for these kernels, wherever they have moved since."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.scratch):
                    found.append(process)
        return found

    def leftovers(self):
        return [path.name for path in self.scratch.glob("dtrain*")]


def kill(kernel):
    os.kill(kernel.pid, signal.SIGKILL)
    eventually(lambda: not kernel.manager.is_alive())


def night_in(folder):
    """Yields a `Night`, and then checks that its pool ends without a trace."""
    night = Night(folder)
    yield night
    for gate in folder.glob("*.gate*"):
        gate.unlink()
    night.forget()
    if registry.is_alive(night.name):
        assert dtrain("stop", night.name).returncode == 0
    eventually(lambda: gone(night.processes()))
    assert not night.leftovers() and not registry.folder_of(night.name).exists()
    shutil.rmtree(night.scratch)
