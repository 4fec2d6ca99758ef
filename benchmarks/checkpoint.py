"""Saving and resuming beside torch's distributed checkpoint (DCP) and a full gather.

    python -m benchmarks.checkpoint [--folder DIR]

The files go to a temporary folder in DIR, so that is the disk that gets measured.
"""

import argparse
import os
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from benchmarks.report import Row, report
from dtrain_nb import Checkpointer, FSDPConfig, Pool, fsdp_wrapper, init_distributed
from dtrain_nb.checkpoint.storage.upload import uploader_of
from dtrain_nb.runtime.collectives import from_first_rank
from dtrain_nb.runtime.devices import synchronize


class Block(nn.Sequential):
    """The twelve tensors of a transformer block."""

    def __init__(self, width):
        shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        super().__init__(*(nn.Linear(*s) for s in shapes), nn.LayerNorm(width), nn.LayerNorm(width))


def build(width, depth):
    model = nn.Sequential(*(Block(width) for _ in range(depth)))
    fsdp_wrapper(model, FSDPConfig(mixed_precision_dtype=None, block_types=[Block]))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():  # as after a step, which would take far longer
        moments = {name: parameter.detach().clone() for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer}


def for_dcp(state, **options):
    both = get_state_dict(*state.values(), options=StateDictOptions(**options))
    return dict(zip(state, both, strict=True))


class Clock:
    """Times calls on the slowest rank. The first round only warms up."""

    def __init__(self):
        self.times = defaultdict(list)

    def __call__(self, name, function, *args, **kwargs):
        synchronize(init_distributed().device)
        dist.barrier()
        start = time.perf_counter()
        result = function(*args, **kwargs)
        self.times[name].append(time.perf_counter() - start)
        dist.barrier()
        return result

    @staticmethod
    def medians(ranks):
        slowest = {n: list(map(max, zip(*(r[n] for r in ranks), strict=True))) for n in ranks[0]}
        return {name: statistics.median(times[1:]) for name, times in slowest.items()}


def set_cache(folder, warm):
    """Put the files in `folder` into the page cache, or drop them from it."""
    for path in folder.rglob("*") if dist.get_rank() == 0 else ():
        if path.is_file():
            with open(path, "rb") as file:
                while warm and file.read(1 << 20):
                    pass
                if not warm:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def gather_and_save(state, path):
    whole = for_dcp(state, full_state_dict=True, cpu_offload=True)
    if dist.get_rank() == 0:
        with open(path, "wb") as file:
            torch.save(whole, file)
            file.flush()
            os.fsync(file.fileno())


def save_and_wait(ckpt, step):
    ckpt.save(step)
    ckpt.wait()


def clear(*folders):
    dist.barrier()
    for folder in folders if dist.get_rank() == 0 else ():
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()
    dist.barrier()


def time_stalls(clock, ckpt, theirs, folder, group):
    clock("stall", ckpt.save, 3)
    ckpt.wait()
    clock("overlapped stall", ckpt.save, 3, overlap=True)
    ckpt.wait()
    clock("dcp stall", dcp.async_save, theirs, checkpoint_id=folder, process_group=group).result()


def time_everything(folder, width, depth, rounds):
    state, clock, group = build(width, depth), Clock(), dist.new_group(backend="gloo")
    ckpt, theirs, other = Checkpointer(folder / "ours", state), for_dcp(state), folder / "dcp"
    for _ in range(rounds + 1):
        clock("save", ckpt.save, 1, blocking=True)
        clock("dcp save", dcp.save, theirs, checkpoint_id=other / "save")
        for cache in ("warm", "cold"):
            set_cache(folder / "ours", cache == "warm")
            clock(f"load {cache}", ckpt.resume)
            set_cache(other, cache == "warm")
            clock(f"dcp load {cache}", dcp.load, theirs, checkpoint_id=other / "save")
        clear(ckpt.folder, other)
        clock("save and wait", save_and_wait, ckpt, 2)
        clock("gather", gather_and_save, state, other / "whole.pt")
        clear(ckpt.folder, other)
        time_stalls(clock, ckpt, theirs, other / "async", group)
        clear(ckpt.folder, other)
    return dict(clock.times)


def extra_memory(function, *args, **kwargs):
    """How far `function` raises this process's resident memory, in MB."""

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = status("VmRSS")
    function(*args, **kwargs)
    return (status("VmHWM") - before) / 1e6


def measure_memory(folder, width, depth):
    state = build(width, depth)
    Checkpointer(folder / "warm-up", {"extra": {}}).save(0, blocking=True)
    ckpt = Checkpointer(folder / "memory", state, keep=1)
    return {
        "shard": 3 * sum(p.to_local().nbytes for p in state["model"].parameters()) / 1e6,
        "blocking": extra_memory(ckpt.save, 1, blocking=True),
        "background": extra_memory(lambda: [save_and_wait(ckpt, step) for step in (2, 3)]),
    }


def time_many_tensors(folder, depth):
    clock, ckpt = Clock(), Checkpointer(folder / f"many-{depth}", build(16, depth), keep=1)
    for step in range(6):
        clock("save", ckpt.save, step, blocking=True)
        clock("load", ckpt.resume)
    return dict(clock.times)


def time_steps_beside_uploads(folder, width, rounds, port):
    from tests.checkpoint.s3_client import connect

    connect(port, "benchmark")
    url, clock = "s3://runs/benchmark", Clock()
    ckpt = Checkpointer(folder / "uploaded", build(width, 4), keep=1, remote=url)
    uploader = uploader_of(ckpt.folder, url, init_distributed())
    model = fsdp_wrapper(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(256, 256)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for number in range(rounds + 1):
        ckpt.save(number, blocking=True)
        while from_first_rank(uploader.is_busy() and not uploader.status.is_problem):
            clock("uploading", step)
        ckpt.wait(remote=True)
        for _ in range(20):
            clock("idle", step)
    return dict(clock.times)


def upload_row(pool, folder, width, rounds):
    from tests.checkpoint.s3 import Store  # here, since the GPU benchmarks import this module

    with closing(Store()) as store:
        ranks = pool.call(time_steps_beside_uploads, folder, width, rounds, store.port)
    uploading, idle = (1000 * Clock.medians(ranks)[name] for name in ("uploading", "idle"))
    return Row("A step during an upload to S3", uploading, idle, "with no upload", "ms")


def on_cpu(folder, width, rounds):
    with Pool(2, "cpu") as pool:
        memory = pool.call(measure_memory, folder, width, 12)
        times = Clock.medians(pool.call(time_everything, folder, width, 12, rounds))
        few, many = (Clock.medians(pool.call(time_many_tensors, folder, n)) for n in (10, 100))
        upload = upload_row(pool, folder, width, rounds)
    shard, blocking, background = (max(rank[key] for rank in memory) for key in memory[0])
    return [
        Row("Save, blocking", times["save"], times["dcp save"], "dcp.save", target=1.5),
        Row("Save, then wait", times["save and wait"], times["dcp save"], "dcp.save", target=1.5),
        Row("Save, blocking", times["save"], times["gather"], "full gather and torch.save"),
        Row(
            "Resume, files cached", times["load warm"], times["dcp load warm"], "dcp.load", target=5
        ),
        Row(
            "Resume, from the disk",
            times["load cold"],
            times["dcp load cold"],
            "dcp.load",
            target=3,
        ),
        Row("Stall of a save", times["stall"], times["dcp stall"], "dcp.async_save", target=4),
        Row(
            "Stall of a save, overlap=True",
            times["overlapped stall"],
            times["dcp stall"],
            "dcp.async_save",
            target=4,
        ),
        upload,
        Row("Extra memory of a save", background, shard, "the rank's shard", "MB", target=1),
        Row("Extra memory, blocking", blocking, shard, "the rank's shard", "MB"),
        *(
            Row(
                f"{what} of 4,800 tensors",
                many[key],
                10 * few[key],
                "ten times that of 480",
                target=1,
            )
            for key, what in [("save", "Save"), ("load", "Resume")]
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    parser.add_argument("--width", type=int, default=640)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    method = f"AdamW in fp32, fsync on, median of {args.rounds} rounds after one to warm up."
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        rows = on_cpu(Path(name), args.width, args.rounds)
    size = f"{144 * args.width**2 / 1e6:.0f}M parameters in 144 tensors"
    note = "Ours includes checksums; DCP is handed a ready state dict. Both load into live state."
    note += " The S3 server is moto on loopback, and shares the ranks' cores."
    report("checkpoint", rows, f"2 ranks, {size}, {method} {note}")


if __name__ == "__main__":
    main()
