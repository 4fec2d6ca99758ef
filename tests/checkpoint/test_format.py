"""Every release must read `format_1/`, which two ranks wrote with `write_fixture`.

Never write that folder again. A new format gets a new folder beside it.
"""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from safetensors import safe_open
from torch import nn

from dtrain_nb import Checkpointer
from tests.checkpoint.helpers import assert_same, dtrain, shard

FIXTURE = Path(__file__).parent / "format_1"
WEIGHT = torch.arange(15.0).view(5, 3)
VALUES = {
    "betas": (0.9, 0.999),
    30: float("inf"),
    "kinds": [Counter({2: 1}), {1, 2}, b"\xff", torch.bfloat16, np.float32(0.5), np.arange(3)],
    "history": [step / 8 for step in range(70)],
    "half": torch.arange(4).bfloat16(),
}


def build(sharded=False):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1, bias=False).requires_grad_(False))
    with torch.no_grad():
        model[1].weight.copy_(torch.arange(5.0) - 2)
    if sharded:
        shard(model, block_types=[nn.Linear])
    optimizer = torch.optim.SGD(model[0].parameters(), lr=1.0, momentum=0.5)
    return {"model": model, "optimizer": optimizer, "extra": {}}


def write_fixture(folder):
    from torch.distributed.tensor import distribute_tensor

    state = build(sharded=True) | {"extra": VALUES}
    weight = state["model"][0].weight
    weight.grad = distribute_tensor(-WEIGHT, weight.device_mesh, weight.placements)
    with torch.no_grad():
        weight.zero_(), state["model"][0].bias.fill_(3)
    state["optimizer"].step()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(dist.get_rank())
    Checkpointer(folder, state, trainable_only=True).save(200, metric=0.25, blocking=True)


def test_format_1_resumes(tmp_path):
    state = build()
    assert Checkpointer(shutil.copytree(FIXTURE, tmp_path / "run"), state).resume() == 200
    layer = state["model"][0]
    assert layer.weight.equal(WEIGHT) and (layer.bias == 3).all()
    assert_same(dict(state["optimizer"].state), {layer.weight: {"momentum_buffer": -WEIGHT}})
    assert_same(state["extra"], VALUES)
    assert random.random() == random.Random(0).random()
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(0)))
    assert dtrain("verify", FIXTURE) == 0


def test_this_release_writes_what_the_guide_describes(pools, tmp_path):
    pools(2).call(write_fixture, tmp_path)
    manifests = []
    for folder in (FIXTURE / "step-00000200", tmp_path / "step-00000200"):
        manifest = json.loads((folder / "manifest.json").read_text())
        checksum = manifest.pop("checksum")
        assert checksum == xxhash.xxh3_128_hexdigest(
            json.dumps(manifest, separators=(",", ":")).encode()
        )
        whole = torch.zeros(manifest["tensors"]["model.0.weight"]["shape"])
        for name, record in manifest["files"].items():
            assert record["xxh3_128"] == xxhash.xxh3_128_hexdigest((folder / name).read_bytes())
            with safe_open(folder / name, "pt") as file:
                places = json.loads(file.metadata()["DCP_SHARDING_INFO"])
                start, part = (
                    places["model.0.weight"]["saved_offsets"][0],
                    file.get_tensor("model.0.weight"),
                )
                whole[start : start + len(part)] = part
        assert whole.equal(WEIGHT)
        manifests.append(manifest)
    old, new = manifests
    assert new.keys() == {*old, "rolling", "branches"} and old["tensors"] == new["tensors"]
    assert new["entries"]["model"].pop("samples")  # an optional field that the fixture lacks
    assert all(old["entries"][name] == new["entries"][name] for name in ("model", "extra"))
