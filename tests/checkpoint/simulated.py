"""The checkpoint of more ranks than can be started, written by one process."""

import torch

from dtrain_nb.checkpoint.storage.files import write_file
from dtrain_nb.checkpoint.storage.manifest import save_fields, shard_name, write_manifest
from dtrain_nb.checkpoint.writer import WritePlan


def chunk_rows(rows, shard, shards):
    height = -(-rows // shards)
    return range(rows)[shard * height : (shard + 1) * height]


def write_checkpoint(folder, heights, shards, replicas=1, order=None):
    """Each tensor is one column that counts its rows. `order` says which shard each rank has."""
    files, order = {}, order or range(shards)
    for rank in range(shards * replicas):
        replica, shard = divmod(rank, shards)
        turn = list(heights.items())[replica::replicas]
        own = {
            name: part for name, rows in turn if (part := chunk_rows(rows, order[shard], shards))
        }
        specs = {name: {"dtype": "F32", "shape": [len(part), 1]} for name, part in own.items()}
        plan = WritePlan({}, specs, {name: (part.start, 0) for name, part in own.items()}, {})
        values = torch.tensor([row for part in own.values() for row in part], dtype=torch.float32)
        name = shard_name(rank)
        files[name] = write_file(folder / name, plan.header("id"), [values], lambda count: None)
    tensors = {name: {"dtype": "F32", "shape": [rows, 1]} for name, rows in heights.items()}
    contents = {"files": files, "entries": {}, "tensors": tensors}
    write_manifest(folder, save_fields(1, "id", "run") | contents)
