"""Sent values cost their size once, are hashed only when they may have changed, and are freed."""

import pytest

from dtrain_nb import RankError
from dtrain_nb.pool.transport import wire
from dtrain_nb.pool.worker import tasks

MIB = 2**20
TRACE = "import gc, tracemalloc; gc.disable(); tracemalloc.start()"
UNTRACE = "tracemalloc.stop(); gc.enable()"


@pytest.fixture
def traced(kernel):
    kernel.run("import numpy")
    kernel.ranks(f"numpy; {TRACE}"), kernel.run(TRACE)
    yield kernel
    kernel.ranks(UNTRACE), kernel.run(UNTRACE)


def held(limit, which=0):
    return f"assert (mib := tracemalloc.get_traced_memory()[{which}] / {MIB}) < {limit}, mib"


@pytest.mark.parametrize("edit", ["big[0] += 1", "big[0] = big[0] + 1", "big = [big[0] + 1]"])
def test_old_values_are_freed_without_a_collection(traced, edit):
    traced.run(f"big = [numpy.zeros({20 * MIB}, 'u1')]")
    for count in range(4):
        traced.ranks(f"assert big[0][-1] == {count}")
        traced.run(edit)
    traced.ranks(held(25)), traced.run(held(25))
    traced.run("del big")
    traced.ranks(held(5)), traced.run(held(5))


def test_a_value_that_refers_to_itself_is_freed(traced):
    traced.run(f"loop = {{'data': numpy.zeros({20 * MIB}, 'u1')}}; loop['self'] = [loop]")
    traced.ranks("len(loop)"), traced.run("del loop")
    traced.ranks(f"gc.collect(); {held(5)}"), traced.run(f"gc.collect(); {held(5)}")


def test_the_ranks_can_free_a_model_within_a_cell(kernel):
    kernel.run("freed = torch.nn.Sequential(torch.nn.Linear(2, 2))")
    kernel.ranks("""
        import weakref
        weight = weakref.ref(freed[0].weight)
        del freed
        assert weight() is None
    """)


def test_bytes_are_copied_once_on_each_side(traced):
    traced.run(f"blob = bytes({20 * MIB})\n%dist_push blob")
    traced.ranks(f"{held(45, which=1)}; del blob"), traced.run(f"{held(55, which=1)}; del blob")


def test_a_pushed_value_outlives_the_notebooks(kernel):
    kernel.run("handed = [1]\n%dist_push handed\ndel handed")
    assert kernel.ranks("assert handed == [1]").text == ""


def test_a_large_value_is_hashed_only_after_code_that_may_have_changed_it(kernel):
    kernel.run("""
        import builtins, numpy
        builtins.pickled = 0
        class Counted:
            def __reduce__(self):
                import builtins
                builtins.pickled = getattr(builtins, "pickled", 0) + 1
                return Counted, ()
        rows = [Counted(), numpy.zeros(10**6), {"n": 1}]
    """)
    kernel.ranks("tail = rows[-1:]")
    kernel.run("before = pickled")
    kernel.ranks("tail"), kernel.ranks("tail")
    kernel.run("assert pickled == before")
    kernel.ranks("len(rows)")
    kernel.run("before = pickled")
    for _ in range(3):
        kernel.ranks("len(rows)")
    kernel.run("assert pickled == before + 1; rows[-1]['n'] = 'edited'")
    kernel.ranks("assert tail[-1] == {'n': 'edited'}")


def failing_above(function, size_of):
    def limited(*args):
        if size_of(*args) > 5 * MIB:
            raise MemoryError
        return function(*args)

    return limited


def test_no_memory_to_send_or_receive_costs_one_cell(pools, monkeypatch):
    pool, large = pools(2), bytes(10 * MIB)
    pool.push(kept=large)
    with monkeypatch.context() as patch:
        sent = failing_above(wire.encode, lambda message: 10 * MIB * (message[1] is tasks.receive))
        patch.setattr(wire, "encode", sent)
        with pytest.raises(RankError, match="kernel has no memory to send"):
            pool.push(other=large)
        patch.setattr(wire, "read_exactly", failing_above(wire.read_exactly, lambda _, size: size))
        with pytest.raises(RankError, match="kernel has no memory to receive 10 MiB"):
            pool.pull("kept")
    pool.run("""
import psutil, resource
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**26, limits[1]))""")
    try:
        with pytest.raises(RankError, match="no memory to receive 200 MiB"):
            pool.push(other=bytes(200 * MIB))
    finally:
        pool.run("resource.setrlimit(resource.RLIMIT_AS, limits)")
    assert pool.pull("kept", 1) == large
    pool.run("del kept")
