"""How long a save of 4.3 GB stalls training on one GPU, beside `dcp.async_save`."""

import tempfile
from pathlib import Path

import torch.distributed as dist

from benchmarks.checkpoint import Clock, build, clear, for_dcp, time_stalls
from benchmarks.report import Row, report
from benchmarks.workloads import need_gpu
from dtrain_nb import Checkpointer, Pool

ROUNDS = 3


def measure(folder):
    state, clock, group = build(1728, 10), Clock(), dist.new_group(backend="gloo")
    ckpt, theirs = Checkpointer(folder / "ours", state), for_dcp(state)
    for _ in range(ROUNDS + 1):
        time_stalls(clock, ckpt, theirs, folder / "dcp", group)
        clear(ckpt.folder, folder / "dcp")
    return dict(clock.times)


if __name__ == "__main__":
    need_gpu()
    with tempfile.TemporaryDirectory() as name, Pool(1, "cuda") as pool:
        times = Clock.medians(pool.call(measure, Path(name)))
    rows = [
        Row("Stall of a save of 4.3 GB", times["stall"], times["dcp stall"], "dcp.async_save"),
        Row("Stall of a save of 4.3 GB", times["stall"], 0.15, "the goal", target=1),
    ]
    method = f"One rank, AdamW in fp32, median of {ROUNDS} rounds after one to warm up."
    report("gpu_checkpoint", rows, method, "cuda")
