"""How long a save of 4.3 GB stalls training on one GPU, beside `dcp.async_save`."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.checkpoint import Clock, build, clear, for_dcp, time_stalls
from benchmarks.report import Row, report
from benchmarks.workloads import need_gpu
from dtrain_nb import Checkpointer, Pool
from dtrain_nb.checkpoint.writer import wait_for_copies

ROUNDS = 3


def step_after(ckpt, matrix, **options):
    """Products in the place of a forward and a backward, up to where the weights may change."""
    if ckpt:
        ckpt.save(4, **options)
    for _ in range(200):
        matrix @ matrix
    wait_for_copies()
    torch.cuda.synchronize()


def measure(folder):
    state, clock, group = build(1728, 10), Clock(), dist.new_group(backend="gloo")
    ckpt, theirs = Checkpointer(folder / "ours", state), for_dcp(state)
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    for _ in range(ROUNDS + 1):
        time_stalls(clock, ckpt, theirs, folder / "dcp", group)
        clock("step", step_after, None, matrix)
        for name, overlap in (("step after a save", False), ("overlapped step", True)):
            clock(name, step_after, ckpt, matrix, overlap=overlap)
            ckpt.wait()
        clear(ckpt.folder, folder / "dcp")
    return dict(clock.times)


if __name__ == "__main__":
    need_gpu()
    with tempfile.TemporaryDirectory() as name, Pool(1, "cuda") as pool:
        times = Clock.medians(pool.call(measure, Path(name)))
    stall, hidden, theirs = times["stall"], times["overlapped stall"], times["dcp stall"]
    rows = [
        Row("Stall of a save of 4.3 GB", stall, theirs, "dcp.async_save"),
        Row("Stall of a save of 4.3 GB", stall, 0.15, "the goal", target=1),
        Row("The same, overlap=True", hidden, theirs, "dcp.async_save", target=4),
        Row("A save and a step, overlap=True", times["overlapped step"], times["step"], "no save"),
        Row("A save and a step", times["step after a save"], times["step"], "no save"),
    ]
    method = f"One rank, AdamW in fp32, median of {ROUNDS} rounds after one to warm up."
    report("gpu_checkpoint", rows, method, "cuda")
