"""How long a rank takes to find its rows in the checkpoint of 512 ranks, on another layout.

The ranks are simulated in one process. The tensors have the rows of Llama 70B and one column, so
the time is that of headers, planning and system calls, and not of bytes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty

from benchmarks.report import Row, report
from dtrain_nb.checkpoint.reader import Reader
from dtrain_nb.checkpoint.storage.manifest import read_manifest
from tests.checkpoint.simulated import chunk_rows, write_checkpoint

SAVED_BY = 512
LAYER = [8192, 1024, 1024, 8192, 28672, 28672, 8192, 8192, 8192]


def dcp_metadata(heights):
    def stored(rows):
        parts = filter(None, (chunk_rows(rows, rank, SAVED_BY) for rank in range(SAVED_BY)))
        places = [(torch.Size([part.start, 0]), torch.Size([len(part), 1])) for part in parts]
        chunks = [dcp.ChunkStorageMetadata(*place) for place in places]
        return dcp.TensorStorageMetadata(dcp.TensorProperties(), torch.Size([rows, 1]), chunks)

    kinds = {rows: stored(rows) for rows in set(heights.values())}
    return dcp.Metadata({name: kinds[rows] for name, rows in heights.items()})


def time_last_rank(folder, heights, size):
    dist.init_process_group("fake", rank=size - 1, world_size=size, store=dist.HashStore())
    layout = {"device_mesh": init_device_mesh("cpu", (size,)), "placements": [Shard(0)]}
    state = {name: empty(rows, 1, **layout) for name, rows in heights.items()}
    start = time.perf_counter()
    reader = Reader(folder, read_manifest(folder), size - 1)
    for name, tensor in state.items():
        reader.fill(name, tensor)
    ours, metadata = time.perf_counter() - start, dcp_metadata(heights)
    start = time.perf_counter()
    create_default_local_load_plan(state, metadata)
    theirs = time.perf_counter() - start
    dist.destroy_process_group()
    return ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=80)
    every = 3 * [128256, *LAYER * parser.parse_args().layers, 8192, 128256]
    heights, rows = {f"model.layers.{n}.weight": count for n, count in enumerate(every)}, []
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(Path(name), heights, SAVED_BY)
        for size in (1024, 384, 64, 8):
            ours, theirs = time_last_rank(Path(name), heights, size)
            what = f"Reading as one of {size} ranks"
            rows.append(Row(what, ours, 5, "the goal", target=1))
            rows.append(Row(what, ours, theirs, "DCP's local plan alone"))
    method = (
        f"{len(heights):,} tensors of one column from {SAVED_BY} simulated ranks, files cached."
    )
    report("checkpoint_scale", rows, method)


if __name__ == "__main__":
    main()
