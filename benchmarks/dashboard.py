"""What `log` costs a step, and what the dashboard costs on long runs and on many ranks."""

import io
import pickle
import statistics
import tempfile
import time
import tracemalloc
from array import array
from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from benchmarks.report import Row, report
from dtrain_nb import load_runs, log, log_to
from dtrain_nb.metrics.store import Store
from dtrain_nb.notebook.dashboard import Dashboard
from dtrain_nb.runtime import events

STEPS, RANKS, CALLS = 100_000, 8, 3000
MANY_RANKS, THEIR_STEPS = 512, 1000
NAMES = ("loss", "lr", "grad_norm")


def milliseconds(action, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def logging_row():
    def ours():
        for step in range(CALLS):
            log(step, loss=0.5, lr=1e-3, grad_norm=2.0)

    def peer():
        for step in range(CALLS):
            for name in NAMES:
                writer.add_scalar(name, 0.5, step)
        writer.flush()

    events.set_carrier(lambda topic, event: pickle.dumps(event))
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        log_to(folder)
        times = [milliseconds(action, 3) / CALLS for action in (ours, peer)]
        log_to(None)
    return Row("Log three numbers, with a file", *times, "TensorBoard's SummaryWriter", "ms")


def make_dashboard():
    return Dashboard(lambda name: True, False, lambda key, data, metadata: None, Store())


def drawing_row():
    values = np.random.default_rng(0).normal(1 / np.linspace(1, 9, STEPS), 0.02, (RANKS, STEPS))
    dashboard = make_dashboard()
    for rank, curve in enumerate(values.tolist()):
        for step, value in enumerate(curve):
            dashboard.add(rank, {"step": step, "numbers": dict.fromkeys(NAMES, value)})

    def peer():
        figure = Figure((13.2, 2.2), dpi=160)
        for axes in figure.subplots(1, len(NAMES)):
            axes.plot(values.mean(0))
        figure.savefig(io.BytesIO(), format="png")

    times = [milliseconds(action, 5) for action in (dashboard._content.draw, peer)]
    what = f"Redraw three curves of {STEPS:,} steps from {RANKS} ranks"
    return Row(what, *times, "a new matplotlib figure of every point", "ms")


def loading_row():
    with tempfile.TemporaryDirectory() as folder:
        log_to(folder)
        for step in range(STEPS):
            log(step, **dict.fromkeys(NAMES, 1 / (step + 1)))
        log_to(None)
        with SummaryWriter(folder) as writer:
            for step in range(STEPS):
                for name in NAMES:
                    writer.add_scalar(name, 1 / (step + 1), step)
        actions = (
            lambda: load_runs(folder),
            lambda: EventAccumulator(folder, {"scalars": 0}).Reload(),
        )
        times = [milliseconds(action, 1) / 1000 for action in actions]
    what = f"Load three curves of {STEPS:,} steps from one rank's file"
    return Row(what, *times, "TensorBoard's EventAccumulator", "s")


def megabytes_kept(add):
    """What stays allocated once `add(rank, event)` has had every step of every rank."""
    tracemalloc.start()
    for step in range(THEIR_STEPS):
        for rank in range(MANY_RANKS):
            add(rank, {"step": step, "numbers": dict.fromkeys(NAMES, rank / (step + 1))})
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return kept / 1e6


def memory_row():
    arrays = defaultdict(lambda: array("d"))

    def peer(rank, event):
        for name, number in event["numbers"].items():
            arrays[rank, name].append(number)

    sizes = [megabytes_kept(add) for add in (make_dashboard().add, peer)]
    what = f"Keep three curves of {THEIR_STEPS:,} steps from {MANY_RANKS} simulated ranks"
    return Row(what, *sizes, "each rank's values in packed arrays", "MB")


if __name__ == "__main__":
    method = (
        "Medians in one process, and one try for loading. log writes its JSON Lines file and "
        "pickles each event as for the kernel. Both redraws end in PNGs of about the same size; "
        "ours has averaged the ranks as their values came. Memory is what tracemalloc still "
        "counts after the last step."
    )
    report("dashboard", [logging_row(), drawing_row(), loading_row(), memory_row()], method)
