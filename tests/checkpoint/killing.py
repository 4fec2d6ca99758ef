"""Kills jobs in the midst of saving and pruning. Run by `test_killing`, in a process of its own.

Each job is a fork of this warm process. It sends itself SIGKILL at its nth operation on a file,
so the moments are the same on every run.
"""

import json
import os
import random
import signal
import sys
import threading
import traceback
import warnings
from pathlib import Path

import torch

from dtrain_nb import Checkpointer

SAVES = [(1, 10), (2, 20), (2, 21), (3, 30)]  # step and contents; step 2 is saved again
CALLS = {"open", "write", "fsync", "rename", "mkdir", "unlink", "rmdir"}


def work(folder, moment, tell):
    state = {"extra": {}}
    ckpt, calls = Checkpointer(folder, state, keep=1), []

    def count(frame, event, function):
        if event == "c_return" and function.__name__ in CALLS:
            calls.append(function.__name__)
            if len(calls) - 1 == moment:
                os.kill(os.getpid(), signal.SIGKILL)

    for step, value in SAVES:
        state["extra"].update(value=value, weights=torch.full((5000,), float(value)))
        ckpt.save(step, blocking=step == 3)
        ckpt.wait()
        tell(value)
        if step == 1:
            sys.setprofile(count)
            threading.setprofile(count)
    tell(len(calls))


def check(folder, tell):
    warnings.simplefilter("error")  # a skipped checkpoint would be one that isn't whole
    state = {"extra": {}}
    ckpt = Checkpointer(folder, state, keep=1)
    for step in ckpt.steps():
        ckpt.resume(step)
    step = ckpt.resume()
    assert (step, state["extra"]["value"]) in SAVES
    assert (state["extra"]["weights"] == state["extra"]["value"]).all()
    ckpt.save(9, blocking=True)
    tell([state["extra"]["value"], sorted(set(os.listdir(folder)) - {"set-aside"})])


def forked(function, *args):
    """What `function` told in a child, and how that ended."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            function(*args, lambda value: os.writev(writing, [json.dumps(value).encode(), b"\n"]))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        told = [json.loads(line) for line in pipe]
    return told, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    root = Path(sys.argv[1])
    (*_, operations), _ = forked(work, root / "whole", None)
    for moment in sorted(random.Random(0).sample(range(operations), 30)):
        told, status = forked(work, root / str(moment), moment)
        found, _ = forked(check, root / str(moment))
        print(json.dumps([status, told[-1], *found]), flush=True)
