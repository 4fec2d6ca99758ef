"""Calls that differ between ranks cost one cell, and calls that may differ still work."""

import itertools
import sys
from contextlib import suppress

import pytest

from dtrain_nb.pool.recovery.call_check import CallBoard
from dtrain_nb.runtime import events
from tests.pool.recovery.test_recovery import fail

SETUP = """
import threading, time
from torch.nn.parallel import DistributedDataParallel

pair = dist.new_group([0, 2])
odd = rank == 2
x = torch.ones(6 if odd else 3)
same = torch.ones(3)
cast = same.int() if odd else same.clone()
def copies(tensor, wanted=True):
    return [tensor.clone() for _ in range(3)] if wanted else None
"""
SIZES = ["float32 [3]", "float32 [6]"]
DTYPES = ["float32 [3]", "int32 [3]"]
MISTAKES = [
    ("dist.all_reduce(x)", SIZES),
    ("dist.all_reduce(cast)", DTYPES),
    ("dist.all_reduce(torch.ones((2, 3) if odd else (3, 2)))", ["[2, 3]", "[3, 2]"]),
    ("dist.all_reduce(same, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)", ["MAX", "SUM"]),
    ("work = dist.all_reduce(x, async_op=True)", SIZES),
    ("if rank != 1: dist.all_reduce(x, group=pair)", SIZES),
    ("dist.all_gather(copies(x), x)", SIZES),
    ("dist.all_gather(copies(cast), cast)", DTYPES),
    ("dist.all_gather_into_tensor(x.repeat(3), x)", SIZES),
    ("dist.reduce(x, 0)", SIZES),
    ("dist.broadcast(x, 2)", SIZES),
    ("dist.broadcast(same, 1 if odd else 0)", ["root 0", "root 1"]),
    ("dist.gather(x, copies(x, rank == 0), 0)", SIZES),
    ("dist.scatter(x, copies(x, odd), 2)", SIZES),
    ("dist.reduce_scatter(x, copies(x))", SIZES),
    ("dist.reduce_scatter_tensor(x, x.repeat(3))", ["[9]", "[18]"]),
    ("dist.all_to_all_single(x.clone(), x)", ["with 1 elements", "with 2 elements"]),
    ("dist.all_to_all_single(torch.ones(3), x, [1, 1, 1], [4 if odd else 1, 1, 1])", ["2 to 0"]),
    ("if rank != 1: dist.send(x, 0) if odd else dist.recv(x, 2)", SIZES),
    ("if rank != 1: dist.irecv(cast, 0).wait() if odd else dist.isend(cast, 2).wait()", DTYPES),
    ("dist.broadcast(same, 0) if odd else dist.all_reduce(same)", ["broadcast", "all_reduce"]),
    (
        "try: dist.all_reduce(x)\nfinally: dist.all_reduce(x.repeat(5))",
        ["calls don't match"],
    ),
    (
        "layer = torch.nn.Linear(2, 2); layer.register_buffer('cache', x)\n"
        "DistributedDataParallel(layer)",
        SIZES,
    ),
]


@pytest.fixture(scope="module")
def pool(pools):
    pools(3).run(SETUP)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dtrain_nb.pool.job.GRACE_SECONDS", 0.05)
        yield pools(3)
    pools(3).run("layer = optimizer = None")


@pytest.mark.parametrize(("code", "named"), MISTAKES, ids=[code[:60] for code, _ in MISTAKES])
def test_a_call_that_differs_is_named_and_costs_one_cell(pool, code, named):
    error = fail(pool, code)
    assert all(words in error.message for words in ["ConfigError", *named]), error
    assert "call_check" not in error.details
    pool.run("total = torch.ones_like(same); dist.all_reduce(total); assert total[0] == 3")


CORRECT = {
    "a scalar beside a vector": """
y = torch.ones([1] * rank); dist.all_reduce(y); assert y == 3
""",
    "a flat buffer": """
y = torch.ones(2, 3) if odd else torch.zeros(6); dist.broadcast(y, 2); assert y.sum() == 6
""",
    "uneven shares": """
y = torch.zeros(6, 2)
dist.all_to_all_single(y, torch.ones(3 * rank + 3, 2), [1, 2, 3], [rank + 1] * 3)
assert y.sum() == 12
""",
    "objects": """
found = [None] * 3; dist.all_gather_object(found, "a" * 99 * rank); assert len(found[2]) == 198
""",
    "async on one rank": """
y = torch.ones(2); work = dist.all_reduce(y, async_op=odd)
assert (work is None or work.wait()) and y[0] == 3
""",
    "tags out of order": """
if rank == 0: [work.wait() for work in [dist.isend(torch.ones(n), 1, tag=n) for n in (1, 2)]]
if rank == 1: [dist.recv(torch.ones(n), 0, tag=n) for n in (2, 1)]
""",
    "a receive from any rank": """
if rank == 0: dist.send(torch.ones(1), 1, tag=7); dist.send(torch.ones(2), 1, tag=7)
if rank == 1: dist.recv(torch.ones(1), tag=7); dist.recv(torch.ones(2), 0, tag=7)
dist.monitored_barrier()
""",
    "a fallback": """
time.sleep(0.05 * rank)
try: dist.all_gather([same.clone()], same)
except RuntimeError: dist.all_reduce(y := torch.ones(1)); assert y == 3
else: assert False
""",
    "messages from a thread": """
def chat():
    for n in range(1, 60): (dist.send if odd else dist.recv)(torch.ones(n), 2 - rank, spare)
spare = dist.new_group()
thread = threading.Thread(target=chat if rank != 1 else int); thread.start()
for n in range(1, 60): dist.all_reduce(torch.ones(n), group=spare)
thread.join(); dist.barrier(); dist.destroy_process_group(spare)
""",
    "compiled code": """
layer = DistributedDataParallel(torch.nn.BatchNorm1d(2))
@torch.compile(backend="eager")
def work(y):
    dist.all_reduce(y, async_op=True).wait()
    if rank != 1: (dist.send if odd else dist.recv)(y, 2 - rank)
    return y
torch.compile(layer, backend="eager")(torch.randn(4, 2)).sum().backward()
assert work(torch.ones(1)) == 3
""",
    "uneven inputs to DDP": """
layer = DistributedDataParallel(torch.nn.BatchNorm1d(2))
with layer.join():
    for _ in range(1 + rank): layer(torch.randn(4, 2)).sum().backward()
""",
}


@pytest.mark.parametrize("case", CORRECT)
def test_calls_that_may_differ_are_taken(pool, case):
    pool.run(CORRECT[case])
    assert "don't match" in fail(pool, "dist.all_reduce(x)").message


def test_a_call_that_one_rank_got_wrong_leaves_no_trace(pool):
    assert "don't match" not in fail(pool, "dist.all_gather([same], same)", ranks=[0]).message
    pool.run("y = torch.ones(1); dist.all_reduce(y); assert y == 3")


def test_stop_on_any_line_leaves_the_board_unlocked():
    def stop_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            is_ours = frame.f_code.co_filename.endswith(("call_check.py", "synchronize.py"))
            if is_ours and next(lines) == line:
                events.interrupt()
            return trace

        return trace

    for line in range(20):
        board, tracer = CallBoard(), sys.gettrace()
        with suppress(KeyboardInterrupt):
            sys.settrace(stop_at(line))
            board.post("first", 0, "all_reduce")
        sys.settrace(tracer)
        assert board._lock.acquire(block=False), line


def test_the_librarys_own_calls_are_not_checked_and_no_call_is_added(pool):
    pool.run("""
from unittest import mock
from dtrain_nb import Trainer, fsdp_wrapper, make_loader
from dtrain_nb.pool.recovery.call_check import CallBoard
from dtrain_nb.runtime.internals.c10d_state import operations_started

with mock.patch.object(CallBoard, "post", return_value=None) as post:
    layer, data = fsdp_wrapper(torch.nn.Linear(2, 1)), make_loader([{"x": [1.0, 2.0]}] * 3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    Trainer(layer, optimizer, lambda model, batch: model(batch["x"]).mean(), data).fit(2)
    assert post.call_count == 0
    before = operations_started(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
    assert post.call_count == 1 and operations_started(dist.group.WORLD) == before + 1
""")
