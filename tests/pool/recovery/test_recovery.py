"""A mistake costs one cell: groups, models and gradients are right afterwards."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import Pool, RankError
from dtrain_nb.pool.recovery import hang_detector
from dtrain_nb.runtime.internals import c10d_state
from tests.kernel import eventually

SETUP = """
import copy, os, time, psutil
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

class Trap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index):
        ctx.index = index
        assert trap != ("forward", index), "trapped"
        return x.clone()
    @staticmethod
    def backward(ctx, grad):
        assert trap != ("backward", ctx.index), "trapped"
        return grad, None

class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.a, self.b = index, nn.Linear(6, 6), nn.Linear(6, 6)
    def forward(self, x):
        return self.b(Trap.apply(self.a(x).tanh(), self.index))

trap = None
torch.manual_seed(0)
plain = nn.Sequential(Block(0), Block(1), Block(2), nn.Linear(6, 1)).double().to(device)
data = torch.randn(world_size, 3, 6, dtype=torch.float64).to(device)
model = copy.deepcopy(plain)
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
else:
    shape = (2, 2) if world_size == 4 else (world_size,)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("copy", "shard")[-len(shape):])
    for module in *model[:3], model:
        fully_shard(module, mesh=mesh)
optimizers = [torch.optim.AdamW(m.parameters(), lr=0.01) for m in (model, plain)]

def attempt(where, culprits, accumulate=False):
    global trap
    if accumulate:
        model.set_requires_gradient_sync(False)
        model(data[rank]).sum().backward()
        model.set_requires_gradient_sync(True)
    trap = where if rank in culprits else None
    assert trap != "before", "trapped"
    loss = model(data[rank]).square().mean()
    assert trap != "between", "trapped"
    loss.backward()
    dist.barrier()

def check_step():
    global trap
    trap = None
    model(data[rank]).square().mean().backward()
    plain(data).square().mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        grad = ours.grad.full_tensor() if kind == "fsdp" else ours.grad
        torch.testing.assert_close(grad, theirs.grad, rtol=1e-9, atol=1e-12)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
"""
PLACES = ["before", ("forward", 0), ("forward", 2), "between"] + [("backward", i) for i in range(3)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def fail(pool, code, **options):
    with pytest.raises(RankError) as caught:
        pool.run(code, **options)
    return caught.value


def set_up(pool, kind):
    pool.run(f"kind = {kind!r}\n{SETUP}\ncheck_step()")


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("dtrain_nb.pool.job.GRACE_SECONDS", 0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_gradients_are_exact_after_a_failure_anywhere(pools, quick, kind, device):
    pool = pools(2, device)
    if device == "cuda":  # a group with two backends, as cpu_offload makes
        pool.run("import torch.distributed as dist; dist.new_group(backend='cpu:gloo,cuda:nccl');")
    set_up(pool, kind)
    for place in PLACES:
        for culprits in [1], [0, 1]:
            error = fail(pool, f"attempt({place!r}, {culprits})")
            assert error.rank in culprits and "trapped" in error.message
            assert "Connection" not in str(error)
            pool.run("check_step()")
    pool.run("del model, optimizers; import gc; gc.collect();")


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real="NCCL"))]
)
def test_fifty_failures_on_a_hybrid_mesh_leak_nothing(pools, quick, device):
    pool, counts = pools(4, device), []
    set_up(pool, "fsdp")
    for i in range(50):
        error = fail(pool, f"attempt({PLACES[i % 7]!r}, [{i % 4}], accumulate={i % 5 == 4})")
        assert error.rank == i % 4
        pool.run("check_step(); used = psutil.Process().num_fds(), psutil.Process().num_threads()")
        counts.append(pool.pull("used", rank=None))
    for rank in range(4):
        for resource in 0, 1:
            series = [count[rank][resource] for count in counts]
            assert max(series[25:]) <= max(series[:25]), series


@pytest.mark.parametrize(
    "code",
    [
        "attempt(('forward', 1), [0, 1], accumulate=True)",
        "attempt('before', [0, 1], accumulate=True)",
        "attempt(None, []); assert rank == 0; model.zero_grad()",
    ],
)
def test_hidden_or_lopsided_gradients_are_cleared(pools, capsys, code):
    pool = pools(2)
    set_up(pool, "fsdp")
    fail(pool, code)
    assert "gradients were cleared" in capsys.readouterr().err
    pool.run("check_step()")


def test_gloos_threads_wait_their_turn_also_after_a_repair(pools):
    def policies():
        names = {int(t.name): (t / "comm").read_text() for t in Path("/proc/self/task").iterdir()}
        gloo = {os.sched_getscheduler(thread) for thread, name in names.items() if "gloo" in name}
        return gloo, os.sched_getscheduler(0)

    fail(pools(2), "assert rank; dist.barrier()")
    assert pools(2).call(policies) == [({os.SCHED_BATCH}, os.sched_getscheduler(0))] * 2


def test_a_scripts_last_line_leaves_the_ranks_usable(pools):
    pools(2).run("dist.destroy_process_group()")
    pools(2).run("dist.barrier()")


def test_whole_gradients_survive_an_unrelated_mistake(pools):
    pool = pools(2)
    set_up(pool, "fsdp")
    pool.run("attempt(None, [])")
    fail(pool, "optimiser.step()")
    pool.run("assert all(p.grad is not None for p in model.parameters())")


@pytest.mark.parametrize("device", DEVICES)
def test_subgroups_and_the_users_sockets_survive(pools, device):
    pool = pools(3, device)
    pool.run("""
import socket
pair = dist.new_group([0, 2])
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname(), timeout=60)
accepted, _ = server.accept()
x = torch.ones(1, device=device)
""")
    fail(pool, "assert rank != 2\nif rank == 0: dist.all_reduce(x.clone(), group=pair); x.item()")
    pool.run("""
if rank != 1: dist.all_reduce(x, group=pair); assert x == 2
client.send(b"!"); assert accepted.recv(1) == b"!"
for sock in client, accepted, server: sock.close()
""")


def test_a_failure_while_others_create_a_group(pools):
    pool = pools(3)
    pool.run("kept = torch.ones(1)")
    fail(pool, "dist.new_group([0, 1]); assert rank != 2; dist.new_group([0, 1, 2])")
    pool.run("dist.all_reduce(kept, group=dist.new_group([0, 1, 2])); assert kept == 3")


@pytest.mark.parametrize(
    "code",
    ["assert rank == 0; sgd.step(); dist.barrier()", "sgd.step(lambda: 1 / 0)"],
)
def test_a_half_applied_step_is_reported(pools, capsys, code):
    pool = pools(2)
    pool.run("sgd = torch.optim.SGD([torch.ones(1, requires_grad=True)])")
    fail(pool, "sgd.step(); dist.barrier(); 1 / 0")
    assert "half applied" not in capsys.readouterr().err
    fail(pool, code)
    assert "half applied" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_a_collective_on_one_rank_is_explained(pools, device):
    pool = pools(2, device)
    error = fail(pool, "x = torch.ones(1, device=device); dist.all_reduce(x); x.item()", ranks=[0])
    assert "runs on rank 0 only" in error.message and "%%distributed" in error.message
    pool.run("dist.barrier()")


@pytest.mark.parametrize(
    "code", ["dist.recv(torch.ones(1), 1)", "dist.send(torch.ones(1), 1)", "dist.new_group([0, 1])"]
)
def test_other_hopeless_waits_are_explained(pools, code):
    pools(2).run("for _ in range(3): (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)")
    assert "finished the cell without it" in fail(pools(2), f"if rank == 0: {code}").message
    pools(2).run("dist.barrier(dist.new_group([0, 1]))")


@pytest.mark.parametrize("device", DEVICES)
def test_unmatched_collectives_are_cancelled_with_a_warning(pools, capsys, device):
    pool = pools(2, device)
    pool.run("x = torch.ones(1, device=device); dist.all_reduce(x.clone())")
    pool.run("if rank == 0: work = dist.all_reduce(x * 100, async_op=True)")
    assert "unmatched" in capsys.readouterr().err
    pool.run("dist.all_reduce(x); assert x == 2")


def test_matched_sends_and_barriers_give_no_warning(pools, capsys):
    pools(3).run("""
if rank == 0: dist.send(torch.ones(1), 1)
if rank == 1: dist.recv(torch.ones(1))
dist.monitored_barrier()
import time
early = dist.irecv(torch.ones(1), (rank + 1) % 3); time.sleep(2.5)
dist.send(torch.ones(1), (rank - 1) % 3); early.wait()
""")
    assert capsys.readouterr().err == ""


def test_a_long_wait_shows_each_line_and_stops_nothing(pools, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(hang_detector, "LONG_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(hang_detector, "DEADLOCK_SECONDS", 0.5)
    pool, seen = pools(2), []
    pool.run(
        f"import os, time\nwhile rank and not os.path.exists('{tmp_path}/go'): time.sleep(0.01)\n"
        "dist.barrier()",
        background=True,
    )
    eventually(lambda: seen.append(capsys.readouterr().err) or "The ranks are" in "".join(seen))
    (tmp_path / "go").touch()
    pool.wait()
    notice = "".join(seen)
    assert (
        "rank 0 waits for rank 1" in notice
        and "line 3: dist.barrier()" in notice
        and "line 2" in notice
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dist.all_reduce(x, group=one)", "dist.all_reduce(x, group=other)"),
        ("dist.recv(x, 1)", "dist.recv(x, 0)"),
        ("dist.all_reduce(x, async_op=True).wait()", "dist.new_group([0, 1])"),
    ],
)
def test_a_cycle_of_waits_ends_the_cell(pools, monkeypatch, device, first, second):
    monkeypatch.setattr(hang_detector, "DEADLOCK_SECONDS", 0.5)
    pool = pools(2, device)
    pool.run("x, one, other = torch.ones(1, device=device), dist.new_group(), dist.new_group()")
    error = fail(pool, f"if rank == 0:\n    {first}; x.item()\nelse:\n    {second}; x.item()")
    assert "rank 0 waits for rank 1" in error.message and "rank 1 waits for rank 0" in error.message
    assert f"line 2: {first}" in error.message and f"line 4: {second}" in error.message
    pool.run("x.fill_(1); dist.all_reduce(x, group=one); assert x == 2")


def test_different_collectives_end_the_cell(pools, monkeypatch):
    monkeypatch.setattr(hang_detector, "DEADLOCK_SECONDS", 0.5)
    for _ in range(2):
        error = fail(pools(3), "x = torch.ones(4)\ndist.all_reduce(x) if rank else dist.barrier()")
        assert "ranks 1-2 wait for rank 0 in all_reduce of 4 elements" in error.message
        assert "rank 0 waits for ranks 1-2 in barrier" in error.message
    pools(3).run("x = torch.ones(4); dist.all_reduce(x); assert x[0] == 3")


def test_ranks_that_work_between_unordered_calls_are_in_no_deadlock(pools, monkeypatch):
    monkeypatch.setattr(hang_detector, "DEADLOCK_SECONDS", 0.5)
    pools(2).run("""
import time
groups = [dist.new_group(), dist.new_group()]
early = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True)
time.sleep(3.5)
dist.all_reduce(torch.ones(1), group=groups[1 - rank]); early.wait()
""")


def test_ddp_recovers_when_one_rank_had_rebuilt_its_buckets(pools):
    """On NCCL rank 0 can do that alone, since a small broadcast doesn't wait for its receivers."""
    pool = pools(2)
    set_up(pool, "ddp")
    error = fail(
        pool,
        """
alone = dist.new_group([0])
if rank == 0:
    model.reducer._update_process_group(alone)
    assert model.reducer._rebuild_buckets()
    model.reducer._update_process_group(dist.group.WORLD)
attempt("before", [1])
""",
    )
    assert "trapped" in error.message
    pool.run("for _ in range(3): check_step()")
    pool.run("del model, optimizers; import gc; gc.collect();")


PRINTED = """
import sys
for thread in range(500 * rank):
    where = f"Indexing.cu:1500: select: block: [7,0,0], thread: [{thread},0,0]"
    print(where, "Assertion `srcIndex < size` failed.", file=sys.stderr)
"""
# A card that fails every call, and an error whose own text doesn't say so.
FAILED_CARD = """
from unittest import mock
from dtrain_nb.pool.worker import rank as worker
stream, ask = mock.Mock(), worker.lasting_fault
if rank == 1:
    stream.query.side_effect = torch.AcceleratorError("CUDA error: an illegal memory access\\nHint")
torch.cuda.default_stream = lambda device: stream
worker.lasting_fault = lambda _: ask(torch.device("cuda", rank))
raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
"""
OUT_OF_RANGE = """
ids = torch.tensor([9 * rank], device=device)
x = torch.nn.functional.embedding(ids, torch.ones(2, 2, device=device))
dist.all_reduce(x); x.sum().item()
"""


@pytest.mark.parametrize(
    ("device", "code"),
    [
        ("cpu", PRINTED + FAILED_CARD),
        pytest.param("cuda", OUT_OF_RANGE, marks=pytest.mark.gpu(real="card")),
    ],
)
def test_a_device_side_assert_is_named_once(capsys, no_preload, device, code):
    with Pool(2, device, share_devices=device != "cpu") as pool:
        error, printed = fail(pool, code), capsys.readouterr().err
        assert error.rank == 1 and "device-side assert" in error.message
        assert "index out of range" in error.details and "variables are lost" in printed
        assert printed.count("thread: [") == 1
        pool.run("dist.barrier()")
        if device == "cpu":
            assert (
                "rank 1 (CUDA error: an illegal memory access)" in fail(pool, FAILED_CARD).message
            )


@pytest.mark.parametrize(
    "code",
    [
        "1 / 0  # no device-side assert, illegal memory access or misaligned address",
        "raise RuntimeError('CUDA error: device-side assert triggered')",
        "raise RuntimeError('igloo.png is not in gloo_nccl/')",
        "raise RuntimeError('CUDA out of memory')",
        PRINTED + "1 / 0",
        "class Odd(Exception):\n    def __getattr__(self, name): raise KeyError\nraise Odd",
        "raise SyntaxError('in a parser', (1, 2, 3, 4))",
    ],
)
def test_what_an_error_says_decides_nothing(pools, code):
    pool = pools(2)
    set_up(pool, "fsdp")
    pool.run("attempt(None, [])")
    details = fail(pool, code).details
    assert 'File "<run' in details and "What holds" not in details
    pool.run("assert all(p.grad is not None for p in model.parameters())")


def test_an_error_that_names_gloo_is_not_left_out(pools):
    error = fail(pools(2), "raise [RuntimeError('no igloo.png'), KeyError('caption')][rank]")
    assert error.ranks == [0, 1] and "igloo.png" in error.message


def test_a_group_that_timed_out_is_reconnected(pools):
    pool = pools(2)
    pool.run("""
import datetime
hasty = dist.new_group(timeout=datetime.timedelta(minutes=1))
def wait_in_vain():
    work = dist.irecv(torch.ones(1), 1 - rank, hasty, tag=1)
    dist.isend(torch.ones(1), 1 - rank, hasty, tag=2)
    dist.barrier()
    work.wait(datetime.timedelta(seconds=0.05))
""")
    fail(pool, "try: wait_in_vain()\nexcept RuntimeError: dist.barrier(hasty)")
    pool.run("x = torch.ones(1); dist.all_reduce(x, group=hasty); assert x == 2")


@pytest.mark.parametrize(
    "code",
    [
        "DDP(nn.Linear(2, 2).requires_grad_(False))",
        "DDP(nn.Linear(2, 2 + rank))",
        "DDP(nn.LazyLinear(2) if rank else nn.Linear(2, 2))",
        "class Mine(DDP):\n    def __init__(self): 1 / 0\nMine()",
    ],
)
def test_an_error_in_ddps_constructor_costs_one_cell(pools, quick, code):
    pool = pools(2)
    set_up(pool, "ddp")
    assert "sharded" not in fail(pool, f"DDP = type(model)\n{code}").details
    pool.run("check_step(); del model, optimizers")


def test_a_save_stops_waiting_for_a_dead_rank(capsys, no_preload, tmp_path):
    with Pool(2, "cpu") as pool:
        fail(
            pool,
            f"""
import os, threading, time
from dtrain_nb import Checkpointer
from dtrain_nb.checkpoint import writer
if rank == 1:
    writer.Save.write = lambda *_: threading.Event().wait()
Checkpointer("{tmp_path}", {{"saved": {{"x": torch.ones(3)}}}}).save(1)
dist.barrier()
os._exit(1) if rank else dist.barrier()
""",
        )
        seen = []  # a rank that had to be killed at the end of its 30 s would say nothing
        eventually(lambda: seen.append(capsys.readouterr().err) or "NOT saved" in "".join(seen))
        pool.run("dist.barrier()")


def test_no_group_has_a_short_time_limit(pools):
    pools(2).run("""
for group in dist.group.WORLD, dist.new_group([0, 1]):
    assert group._get_backend(device).options._timeout.days > 20
""")


def test_repair_spares_a_save_on_a_side_thread(pools, tmp_path):
    pool = pools(2)
    pool.run(f"""
import os, threading, time
side, total = dist.new_group([0, 1]), torch.ones(1)
def save():
    dist.barrier(side)
    while rank and not os.path.exists("{tmp_path}/go"): time.sleep(0.01)
    dist.all_reduce(total, group=side)
saver = threading.Thread(target=save); saver.start(); time.sleep(0.2)
""")
    fail(pool, "assert rank == 0; dist.barrier()")
    (tmp_path / "go").touch()
    pool.run("saver.join(); assert total == 2")


def test_repair_spares_a_checkpoint_in_flight(pools, tmp_path):
    pool = pools(2)
    error = fail(
        pool,
        f"""
from dtrain_nb import Checkpointer
saved = {{"weights": torch.full((5_000_000,), float(rank))}}
ckpt = Checkpointer("{tmp_path}", {{"saved": saved}})
ckpt.save(1)
assert rank == 0; dist.barrier()
""",
    )
    assert "AssertionError" in error.message
    pool.run("""
ckpt.wait(); saved["weights"] += 5
assert ckpt.resume() == 1 and (saved["weights"] == rank).all()
""")


def test_backends_are_released_only_on_a_pinned_torch(pools):
    def released():
        group = dist.new_group([0])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "__version__", "2.99.0")
            assert not c10d_state._release_backends(group) and group._get_backend(
                torch.device("cpu")
            )
        dist.destroy_process_group(group)
        if not c10d_state._release_backends(group):
            return False
        with pytest.raises(RuntimeError):
            group._get_backend(torch.device("cpu"))
        return True

    pinned = torch.__version__.startswith(tuple(f"{v}." for v in c10d_state.PINNED_TORCH))
    assert pools(1).call(released) == [pinned]


def test_other_internals_mean_a_fallback_or_an_announced_restart(capsys, no_preload):
    with Pool(2, "cpu") as pool:
        set_up(pool, "fsdp")
        pool.run("from dtrain_nb.runtime.internals import c10d_state")
        pool.run("c10d_state._release_backends = lambda group: False")
        for _ in range(2):
            fail(pool, "attempt(('backward', 1), [1])")
            pool.run("check_step()")
        pool.run("del dist.ProcessGroup._register_backend")
        assert "trapped" in fail(pool, "attempt('before', [1])").message
        assert "could not be repaired" in capsys.readouterr().err
        pool.run("assert 'model' not in dir(); dist.barrier()")
        assert "All their variables were lost" in capsys.readouterr().err
