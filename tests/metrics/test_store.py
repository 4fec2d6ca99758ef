import math
import pickle
import random

import pytest

from dtrain_nb import ConfigError
from dtrain_nb.metrics.store import Store


def add(store, rank, step, numbers, run=None):
    store.add(rank, {"step": step, "numbers": numbers, "run": run})


def run(store, ranks, steps, **curves):
    for rank in ranks:
        for step in steps:
            add(store, rank, step, {name: f(step, rank) for name, f in curves.items()})
    store.settle()


def values(store, name):
    return dict(zip(*store.as_dict()[name].values(), strict=True))


def test_any_order_of_arrival_gives_the_mean_of_those_that_report():
    chance = random.Random(0)
    for _ in range(20):
        queues = {r: sorted(chance.sample(range(30), 15)) for r in range(4)}
        logged = {(r, step): chance.random() for r in queues for step in queues[r]}
        store = Store()
        while any(queues.values()):
            rank = chance.choice([r for r in queues if queues[r]])
            step = queues[rank].pop(0)
            add(store, rank, step, {"loss": logged[rank, step]})
        means = values(store, "loss")
        assert list(means) == sorted({step for _, step in logged})
        for step, mean in means.items():
            reported = [value for (_, s), value in logged.items() if s == step]
            assert math.isclose(mean, sum(reported) / len(reported))


def test_ranks_that_agree_give_their_very_number_and_one_nan_shows():
    store = Store()
    run(store, [0, 1, 2], [1], loss=lambda s, r: 0.1, norm=lambda s, r: math.nan if r == 1 else 1)
    assert values(store, "loss") == {1: 0.1} and math.isnan(values(store, "norm")[1])


def test_a_later_cell_continues_the_curves():
    store = Store()
    run(store, [0, 1], [1, 2], loss=lambda s, r: s + r)
    run(store, [0], [3], loss=lambda s, r: 9)
    assert values(store, "loss") == {1: 1.5, 2: 2.5, 3: 9}


def test_a_resume_on_fewer_ranks_leaves_nothing_of_the_lost_steps():
    store = Store()
    run(store, range(4), range(1, 6), loss=lambda s, r: 100, fid=lambda s, r: 100)
    run(store, range(2), [3, 4], loss=lambda s, r: r)
    assert values(store, "loss") == {1: 100, 2: 100, 3: 0.5, 4: 0.5}
    assert values(store, "fid") == {1: 100, 2: 100}


def test_two_runs_in_one_cell_keep_the_second():
    store = Store()
    for rank in (0, 1):
        for step, loss in [(1, 5), (2, 5), (3, 5), (1, rank), (2, rank)]:
            add(store, rank, step, {"lr": loss})
            add(store, rank, step, {"loss": loss})
    assert values(store, "loss") == values(store, "lr") == {1: 0.5, 2: 0.5}


def test_evaluating_old_steps_keeps_the_training_curve():
    store = Store()
    run(store, [0], [1, 2, 3], loss=lambda s, r: s, fid=lambda s, r: 50)
    run(store, [0], [1, 2], fid=lambda s, r: 40)
    assert values(store, "loss") == {1: 1, 2: 2, 3: 3} and values(store, "fid") == {1: 40, 2: 40}


def test_restored_history_comes_before_the_new_steps():
    store = Store()
    run(store, [0], range(1, 9), loss=lambda s, r: 100)
    store.add(0, {"restore": {"curves": {"loss": {"step": [1, 2], "value": [3.0, 2.0]}}}})
    run(store, [0], [3], loss=lambda s, r: 1)
    assert values(store, "loss") == {1: 3, 2: 2, 3: 1}
    store.clear()
    assert store.as_dict() == {}


def test_named_runs_stay_apart_and_an_unknown_name_lists_them():
    store = Store()
    for name, loss in [("lr=0.1", 1.0), (None, 2.0), ("small", 3.0)]:
        store.add(0, {"run": name, "start": 0})
        add(store, 0, 1, {"loss": loss}, name)
    losses = {name: curves["loss"]["value"] for name, curves in store.runs_as_dict().items()}
    assert losses == {"lr=0.1": [1.0], None: [2.0], "small": [3.0]}
    assert values(store, "loss") == {1: 3.0} and store.as_dict("lr=0.1")["loss"]["value"] == [1.0]
    with pytest.raises(ConfigError, match=r"'lr=0\.1', 'small'"):
        store.as_dict("large")


def test_a_rewind_gives_the_same_curve_however_far_the_ranks_are_apart():
    chance = random.Random(0)

    def events(rank):
        for start, last, loss in [(0, 6, 100.0), (3, 5, 1.0), (4, 7, 10.0)]:
            yield {"start": start}
            for step in range(start + 1, last + 1):
                yield {"step": step, "numbers": {"loss": loss + rank}}

    for _ in range(200):
        store, queues = Store(), [list(events(rank)) for rank in range(3)]
        while waiting := [rank for rank, queue in enumerate(queues) if queue]:
            rank = chance.choice(waiting)
            store.add(rank, queues[rank].pop(0))
        assert list(values(store, "loss").values()) == pytest.approx([101] * 3 + [2] + [11] * 3)
        assert [step for step, _ in store.runs[None].marks] == [3, 4]


def sweep_events(rank):
    """Two runs of one cell, of which the second goes back."""
    device = {"name": "cpu", "used": rank, "peak": 2, "total": 4}
    for name, start, last in [("a", 0, 3), ("b", 0, 6), ("b", 3, 8)]:
        yield {"run": name, "start": start, "settings": {"lr": start}}
        for step in range(start + 1, last + 1):
            numbers = {"loss": 8.0 * step + start + rank, "step_time": 1.0 + rank}
            event = {"step": step, "numbers": numbers, "total_steps": 9, "device": device}
            yield event | {"run": name, "samples": {"answer": {f"q{rank}": f"{start} {step}"}}}
        if rank == 0:
            yield from [{"run": name, "mark": (2, "hello")}, {"saved": (last, "here")}]
            yield from [{"remote": ("slow", True)}, {"stopped": True}]


def state_of(store, cell):
    runs = {
        name: (run.as_lists(), run.marks, run.settings, sorted(run.gallery))
        for name, run in store.runs.items()
    }
    return runs, vars(store.cells[cell])


def test_a_replay_at_any_moment_and_the_events_after_it_give_the_same_state():
    chance = random.Random(0)
    for _ in range(100):
        keeper, kernel = Store(), Store()
        queues = [list(sweep_events(rank)) for rank in (0, 1)]
        attach_at = chance.sample(range(1, 40), 2)
        count = 0
        while waiting := [rank for rank, queue in enumerate(queues) if queue]:
            rank = chance.choice(waiting)
            event = queues[rank].pop(0)
            keeper.add(rank, event, "old")
            count += 1
            if count > min(attach_at):
                kernel.add(rank, event, "new")
            if count in attach_at:
                for rank, event in pickle.loads(pickle.dumps(keeper.replay())):
                    kernel.add(rank, event, "new")
        assert state_of(kernel, "new") == state_of(keeper, "old")


def test_a_replay_is_of_the_paused_cell_and_of_the_last_one_to_end():
    store = Store()
    assert store.replay() == []
    store.add(0, {"step": 5, "total_steps": 9, "numbers": {"loss": 1.0}}, "background")
    store.add(0, {"step": 5, "numbers": {"fid": 1.0}}, "visit")
    for cell in ("nothing logged", "visit", "background"):
        store.settle(cell)
        other = Store()
        other.add(*store.replay()[0])
        assert other.cells[None].total_steps == 9
        assert list(other.cells[None].names) == ["loss", "fid"]


def test_samples_take_bounded_memory_over_many_steps_and_runs():
    store = Store()
    for name in range(12):
        for step in range(40):
            event = {"step": step, "numbers": {}, "pictures": {"art": [bytes(2**20)]}}
            store.add(0, event | {"run": str(name)})
    counts = [len(run.gallery.steps({"art"})) for run in store.runs.values()]
    assert counts == [0] * 4 + [16] * 8


@pytest.mark.parametrize("loop", ["trainer", "loss", "reward"])
def test_after_any_restarts_the_curves_are_an_undisturbed_runs(loop):
    chance = random.Random(0)
    name = "reward" if loop == "reward" else "loss"

    def events(rank, restart, start, last):
        if restart:
            yield {"restart": "restart"}
        if loop == "trainer":
            yield {"start": start}
        for step in range(start + 1, last + 1):
            yield {"step": step, "numbers": {name: 4.0 * step + rank}}
            if step % 2 == 0:
                yield {"step": step, "numbers": {"fid": 1.0 + rank}}

    for _ in range(200):
        store, start, marks = Store(), 0, []
        for restart in range(4):
            lasts = [20, 20] if restart == 3 else [start + chance.randint(1, 5) for _ in (0, 1)]
            queues = [list(events(rank, restart, start, lasts[rank])) for rank in (0, 1)]
            while waiting := [rank for rank, queue in enumerate(queues) if queue]:
                rank = chance.choice(waiting)
                store.add(rank, queues[rank].pop(0))
            if restart:
                count = 1 + sum(step == start for step, _ in marks)
                marks.append((start, "restart" if count == 1 else f"restart ({count})"))
            start = chance.randint(0, min(lasts))
        assert values(store, name) == {step: 4 * step + 0.5 for step in range(1, 21)}
        assert values(store, "fid") == dict.fromkeys(range(2, 21, 2), 1.5)
        assert sorted(store.runs[None].marks) == sorted(marks)
        assert not store.runs[None].curves[name].abandoned


def test_a_stop_counts_until_a_later_run_finishes():
    store = Store()
    add(store, 0, 3, {"loss": 1.0})
    store.add(0, {"stopped": True})
    add(store, 0, 3, {"fid": 1.0})
    assert store.cells[None].ending(None) == "stopped"
    store.add(0, {"run": "next", "start": 0})
    assert store.cells[None].ending(None) == "done"
