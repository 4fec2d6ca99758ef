"""Saving on some ranks, and resuming on the same or on others."""

import contextlib
import json
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from dtrain_nb import EMA, Checkpointer, CheckpointError, ConfigError, FSDPConfig, fsdp_wrapper
from dtrain_nb.checkpoint import writer
from dtrain_nb.checkpoint.storage import folder
from dtrain_nb.checkpoint.storage.tensors import position_of
from dtrain_nb.runtime.tensors import local_part
from tests import tiny
from tests.checkpoint.helpers import (
    Net,
    assert_same,
    contents,
    flip,
    job,
    names_in,
    notices,
    shard,
    slow_disk,
    stop_at,
    train,
)

HYBRID = {"strategy": "HYBRID_SHARD", "num_replicate": 2, "num_shard": 2}
FULL = {"strategy": "FULL_SHARD"}


def seed_rank():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(100 + dist.get_rank())


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


def with_ema(seed, options):
    state = job(seed, **options)
    return state | {"ema": EMA(state["model"], 0.5)}


def train_and_save(folder, options):
    state = with_ema(0, options)
    seed_rank()
    train(state, 2)["ema"].update()
    Checkpointer(folder, state).save(2, blocking=True)
    return contents(state)


def resume(folder, options):
    state = with_ema(1, options)
    with notices() as said:
        assert Checkpointer(folder, state).resume() == 2
    found, drawn = contents(state), draw()
    train(state)  # the restored state is laid out so that it can step
    assert not said
    return found, drawn


@pytest.mark.parametrize(
    ("before", "saving_as", "after", "resuming_as"),
    [
        (2, FULL, 0, {}),
        (2, FULL, 1, FULL),
        (2, FULL, 3, FULL),
        (4, HYBRID, 2, FULL),
        (3, FULL, 4, HYBRID),
        (2, {"strategy": "NO_SHARD"}, 2, {"strategy": "SHARD_GRAD_OP", "recompute": "full"}),
        (2, FULL | {"cpu_offload": True}, 2, FULL | {"recompute": "selective"}),
    ],
)
def test_other_ranks_and_strategies_are_exact(
    pools, tmp_path, before, saving_as, after, resuming_as
):
    expected = pools(before).call(train_and_save, tmp_path, saving_as)[0]
    run = pools(after).call if after else lambda function, *args: [function(*args)]
    results = run(resume, tmp_path, resuming_as)
    for found, _ in results:
        assert_same(found, expected)
    drawn = [value for _, values in results for value in values]
    assert len(set(drawn)) == len(drawn)  # no new rank repeats an old one's random stream


def test_the_same_ranks_go_on_bit_for_bit_each_with_its_own_values(pools, tmp_path):
    def run():
        rank, old = dist.get_rank(), job(**FULL)
        own = {"rank": rank, "order": torch.tensor([rank, 1 - rank]), "same": torch.ones(2)}
        seed_rank()
        Checkpointer(tmp_path, train(old, 2) | {"data": own}).save(2)
        expected = contents(train(old, 3)), draw()
        new, data = job(seed=1, **FULL), {}
        Checkpointer(tmp_path, new | {"data": data}).resume()
        assert_same((contents(train(new, 3)), draw()), expected)
        assert_same(data, own)
        return expected[1]

    first, second = pools(2).call(run)
    assert not set(first) & set(second)
    data = {}
    with pytest.warns(UserWarning, match="'data' differed between the 2 ranks"):
        Checkpointer(tmp_path, {"data": data}).resume(only=["data"])
    assert data["rank"] == 0 and data["order"].tolist() == [0, 1]


def stored(folder):
    return [load_file(path) for path in sorted(folder.glob("step-*/*.safetensors"))]


def test_each_rank_writes_its_own_shards_and_replicas_once(pools, tmp_path):
    def run():
        state = job(width=200, **HYBRID)
        train(state)["model"].register_buffer("own", torch.full((3,), dist.get_rank()))
        gathers = (DTensor.full_tensor, DTensor.redistribute)
        DTensor.full_tensor = DTensor.redistribute = None
        try:
            Checkpointer(tmp_path, state).save(1, blocking=True)
        finally:
            DTensor.full_tensor, DTensor.redistribute = gathers
        weight = state["model"].blocks[0].linear.weight
        return local_part(weight), sum(p.numel() for p in state["model"].parameters())

    results, files = pools(4).call(run), stored(tmp_path)
    name = "model.blocks.0.linear.weight"
    assert [
        file[name].equal(part)
        for file, (part, _) in zip(files, results, strict=True)
        if name in file
    ] == [True] * 2
    weights = sum(
        t.numel() for file in files for key, t in file.items() if key.startswith("model.")
    )
    assert weights == results[0][1] + 200  # and the buffer `scale`
    assert [file[f"rank-{r:05d}/model.own"][0] for r, file in enumerate(files)] == [0, 1, 2, 3]
    sizes = [sum(tensor.nbytes for tensor in file.values()) for file in files]
    assert max(sizes) < 1.1 * min(sizes)


def test_ddp_keeps_plain_names_and_each_ranks_statistics(pools, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    def run():
        seed_rank()
        old, new = nn.parallel.DistributedDataParallel(build()), build()
        old(torch.randn(4, 3)).sum().backward()
        Checkpointer(tmp_path, {"model": old}).save(1)
        Checkpointer(tmp_path, {"model": new}).resume()
        assert_same(contents(new), contents(old.module))

    pools(2).call(run)
    assert sorted(key for key in stored(tmp_path)[1] if "model" in key) == [
        "rank-00001/model.1.running_mean",
        "rank-00001/model.1.running_var",
    ]


def several_models(seed, sharded):
    names = {"video": "wan", "video_2": "wan", "audio": "llama"}
    depth = {"wan": {"num_layers": 1}, "llama": {"num_hidden_layers": 1}}
    state = {
        e: tiny.build(name, seed + at, **depth[name]) for at, (e, name) in enumerate(names.items())
    }
    if sharded:
        for model in state.values():
            fsdp_wrapper(model, FSDPConfig(recompute="full"))
    torch.manual_seed(seed)
    state["bridge"] = shard(Net()) if sharded else Net()
    groups = [{"params": state[entry].parameters(), "lr": 0.1} for entry in ("video", "video_2")]
    return names, state | {
        "optimizer": torch.optim.AdamW([*groups, {"params": state["bridge"].parameters()}]),
        "audio_optimizer": torch.optim.SGD(state["audio"].parameters(), momentum=0.9),
    }


def test_several_stock_models_under_several_optimizers(pools, tmp_path):
    def run():
        names, state = several_models(0, sharded=True)
        state["bridge"](torch.ones(2, 7)).backward()
        for entry, name in names.items():
            tiny.output_of(state[entry](**tiny.inputs(name))).float().square().mean().backward()
        state["optimizer"].step(), state["audio_optimizer"].step()
        state["audio"].unshard()  # as a forward with no backward can leave it
        Checkpointer(tmp_path, state).save(1, blocking=True)
        return contents(state)

    expected, (_, state) = pools(2).call(run)[0], several_models(7, sharded=False)
    Checkpointer(tmp_path, state).resume()
    assert_same(contents(state), expected)


def test_a_resume_reaches_weights_that_were_gathered_and_compile_changes_no_name(pools, tmp_path):
    plain = Net().eval()
    Checkpointer(tmp_path, {"model": plain}).save(1, blocking=True)

    def run():
        compiled = shard(Net(), compile=True, recompute="full")
        Checkpointer(tmp_path, {"model": compiled}).resume()
        model = shard(Net(), "SHARD_GRAD_OP").eval()
        model.unshard(), model.blocks[0].unshard()
        Checkpointer(tmp_path, {"model": model}).resume()
        return contents(compiled), model(torch.ones(2, 7)).detach()

    for weights, loss in pools(2).call(run):
        assert_same(weights, contents(plain))
        assert loss == plain(torch.ones(2, 7))


def test_optimizer_state_of_another_shape_comes_back_on_the_mesh(pools, tmp_path):
    old = train(job(optimizer=torch.optim.Adafactor))
    Checkpointer(tmp_path, old).save(1, blocking=True)

    def run():
        new = job(seed=1, optimizer=torch.optim.Adafactor, **FULL)
        Checkpointer(tmp_path, new).resume()
        assert isinstance(new["optimizer"].state[new["model"].head.weight]["col_var"], DTensor)
        return contents(new)

    assert_same(pools(2).call(run)[1], contents(old))


def test_shards_along_any_dimension(pools, tmp_path):
    whole = torch.randn(5, 4, 7, generator=torch.Generator().manual_seed(0))

    def spread(tensor, dim):
        return distribute_tensor(
            tensor, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(dim)]
        )

    def save():
        state = {dim: spread(whole, dim) for dim in range(3)}
        for (
            tensor
        ) in state.values():  # pins what torch's `__create_chunk_list__` says, and `_local_tensor`
            assert local_part(tensor).data_ptr() == tensor.to_local().data_ptr()
            box = zip(position_of(tensor).offset, tensor.to_local().shape, strict=True)
            assert whole[tuple(slice(at, at + n) for at, n in box)].equal(tensor.to_local())
        Checkpointer(tmp_path, {"extra": state}).save(1, blocking=True)

    def load():
        for turn in range(3):
            state = {dim: spread(torch.zeros_like(whole), (dim + turn) % 3) for dim in range(3)}
            Checkpointer(tmp_path, {"extra": state}).resume()
            assert all(tensor.full_tensor().equal(whole) for tensor in state.values())

    pools(2).call(save)
    pools(3).call(load)


def test_a_fingerprint_holds_on_any_ranks(pools, tmp_path):
    def build(seed, **options):
        torch.manual_seed(seed)
        model = Net()
        model.blocks.bfloat16().requires_grad_(False), model.unused.requires_grad_(False)
        return {
            "model": shard(model, mixed_precision_dtype=torch.bfloat16, **options)
            if options
            else model
        }

    def load(**options):
        assert Checkpointer(tmp_path, build(0, **options)).resume() == 1
        with pytest.raises(CheckpointError, match="different base model"):
            Checkpointer(tmp_path, build(1, **options)).resume()

    pools(4).call(
        lambda: Checkpointer(tmp_path, build(0, **HYBRID), trainable_only=True).save(
            1, blocking=True
        )
    )
    pools(3).call(load, **FULL)
    load()


def test_torchs_own_reader_opens_our_files(pools, tmp_path):
    expected = pools(2).call(train_and_save, tmp_path, FULL)[0]["model"]
    state = {"model": Net().state_dict()}
    with notices():
        dcp.load(
            state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "step-00000002"))
        )
    assert_same(dict(state["model"]), expected)


def test_all_ranks_agree_on_damage_to_one_shard(pools, tmp_path):
    def load(folder):
        with pytest.raises(CheckpointError) as caught:
            Checkpointer(folder, with_ema(1, FULL)).resume()
        return str(caught.value)

    def swap(path):
        other = path.with_name("rank-00000.safetensors")
        data = other.read_bytes()
        other.write_bytes(path.read_bytes()), path.write_bytes(data)

    pools(2).call(train_and_save, tmp_path / "intact", FULL)
    for name, damage in [("flip", flip), ("swap", swap), ("missing", lambda path: path.unlink())]:
        folder = shutil.copytree(tmp_path / "intact", tmp_path / name)
        damage(folder / "step-00000002/rank-00001.safetensors")
        for size in (1, 3):
            assert all("rank-00001.safetensors" in text for text in pools(size).call(load, folder))


def test_ranks_that_disagree_all_raise(pools, tmp_path):
    def run():
        rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
        with pytest.raises(ConfigError, match=r"differ in step \(0 and 1\)"):
            Checkpointer(tmp_path, {"extra": {}}).save(rank)
        with pytest.raises(CheckpointError, match="differ in their entries"):
            Checkpointer(tmp_path, {f"extra{rank}": {}}).save(1)
        with pytest.raises(CheckpointError, match=r"extra\.x is a builtin"):
            Checkpointer(tmp_path, {"extra": {"x": print if rank else 0}}).save(1)
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
        with pytest.raises(CheckpointError, match=r"extra\.x is placed as"):
            Checkpointer(tmp_path, {"extra": {"x": partial}}).save(1)
        folder.VISIBILITY_SECONDS, usual = 0.1, folder.VISIBILITY_SECONDS
        try:
            with pytest.raises(CheckpointError, match=r"Rank 1 on .* shared file system"):
                Checkpointer(tmp_path / f"disk{rank}", {"extra": {}})
        finally:
            folder.VISIBILITY_SECONDS = usual

    pools(2).call(run)
    assert [path.name for path in tmp_path.rglob("*")] == ["disk0"]


def test_a_background_error_on_one_rank_is_raised_on_all(pools, tmp_path):
    def refuse(*args):
        raise PermissionError(13, "Permission denied")

    def run():
        ckpt = Checkpointer(tmp_path, job(**FULL), keep=1)
        ckpt.save(1, blocking=True)
        for culprit in (0, 1):
            with pytest.MonkeyPatch.context() as patch:
                if dist.get_rank() == culprit:
                    patch.setattr(writer, "write_file", refuse)
                    patch.setattr(writer.Save, "_give_up", lambda self: None)  # nor can it tell
                ckpt.save(2)
                cause = f"Rank {culprit} failed with PermissionError"
                with pytest.raises(CheckpointError, match=cause):
                    ckpt.save(3)
            assert names_in(tmp_path) == ["step-00000001"]
        ckpt.save(2, blocking=True)
        return ckpt.steps()

    assert pools(2).call(run) == [[2], [2]]


def test_training_collectives_run_beside_a_save_which_uses_none(pools, tmp_path):
    def run():
        state = train(job(**FULL))
        ckpt, expected = Checkpointer(tmp_path, state), contents(state)
        with slow_disk() as release:
            ckpt.save(1)
            train(state, 2)
            count = dist.group.WORLD._get_sequence_number_for_group()
            release.set()
            writer.in_flight[ckpt.folder].wait_until(lambda: False)
        assert dist.group.WORLD._get_sequence_number_for_group() == count
        assert ckpt.resume() == 1
        assert_same(contents(state), expected)

    pools(2).call(run)


def test_repair_after_a_failed_cell_spares_a_save_in_flight(pools, tmp_path):
    def start():
        with slow_disk() as release:
            Checkpointer(tmp_path, job(**FULL)).save(1)
            writer.in_flight[tmp_path].release = release
        if dist.get_rank():
            raise ValueError("a typo")
        dist.barrier()

    def finish():
        assert not writer.in_flight[tmp_path].finished
        writer.in_flight[tmp_path].release.set()
        return Checkpointer(tmp_path, job(seed=1, **FULL)).resume()

    with pytest.raises(Exception, match="a typo"):
        pools(2).call(start)
    assert pools(2).call(finish) == [1, 1]


def test_stop_on_one_rank_inside_save_neither_hangs_nor_commits_a_part(pools, tmp_path):
    def counted(value):
        mesh = init_device_mesh("cpu", (2,))
        return {"extra": {"x": DTensor.from_local(torch.full((2,), value), mesh, [Shard(0)])}}

    def attempt(step, rank, place):
        ckpt = Checkpointer(tmp_path, counted(step), keep=1)
        with stop_at(place if dist.get_rank() == rank else None) as places:
            ckpt.save(step, blocking=step % 3 == 2)
            ckpt.wait()
        return [p for p in places if p[0] in ("checkpointer.py", "writer.py")]

    def check():
        state = counted(-1)
        with notices():
            step = Checkpointer(tmp_path, state).resume()
        assert state["extra"]["x"].full_tensor().tolist() == [step] * 4
        return step

    pool, last, outcomes = pools(2), 0, set()
    moments = [
        (rank, p) for rank, places in enumerate(pool.call(attempt, 0, 0, None)) for p in places
    ]
    for step, (rank, place) in enumerate(random.Random(0).sample(moments, 10), start=1):
        with contextlib.suppress(Exception, KeyboardInterrupt):
            pool.call(attempt, step, rank, place)
        found = pool.call(check)
        assert found in ([last] * 2, [step] * 2), (rank, place)
        outcomes.add(found[0] == step)
        last = found[0]
    assert outcomes == {True, False}
    pool.call(attempt, 99, 0, None)
    assert names_in(tmp_path) == ["step-00000099"]
    assert len(json.loads((tmp_path / "step-00000099/manifest.json").read_text())["files"]) == 2
