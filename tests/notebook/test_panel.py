import math
import random

import pytest

from dtrain_nb import ConfigError
from dtrain_nb.notebook.panel import Store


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
