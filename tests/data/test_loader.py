import os
import random
import signal
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from dtrain_nb import ConfigError, make_loader
from dtrain_nb.data.sampler import StepSampler


class Augmented(Dataset):
    """Draws from all three global generators, and notes what was read."""

    def __init__(self, size=10):
        self.size, self.read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        draws = [random.random(), np.random.rand(), torch.rand(()).item()]
        return {"index": index, "draws": draws, "pid": os.getpid()}


def column(step, key="index"):
    return [value for batch in step if batch.samples for value in batch[key].tolist()]


def test_any_division_gives_the_same_steps_and_weighs_each_sample_once():
    rng = random.Random(0)
    for _ in range(150):
        size, batch_size = rng.randint(1, 40), rng.randint(1, 12)
        ranks, accumulation, shuffle = rng.randint(1, 5), rng.randint(1, 4), rng.random() < 0.8
        shapes = [min(rng.randrange(rng.choice([1, 3, 9])), 4) for _ in range(size)]
        groups = np.unique(shapes, return_inverse=True)[1]
        alone = StepSampler(groups, batch_size, 3, shuffle)
        split = [
            StepSampler(groups, batch_size, 3, shuffle, accumulation, r, ranks)
            for r in range(ranks)
        ]
        seen, mixed = [], 0
        for position in range(len(alone), 2 * len(alone)):
            by_rank = [sampler.micro_batches(position) for sampler in split]
            batches = [batch for batches in by_rank for batch in batches]
            assert len({len(batches) for batches in by_rank}) == 1
            assert all(len(set(groups[batch.indices])) == 1 for batch in batches)
            assert max(len(s.indices) for s in batches) <= -(-batch_size // (ranks * accumulation))
            real = [
                pair for s in batches if s.weight for pair in zip(s.indices, s.seeds, strict=True)
            ]
            expected = [
                pair
                for s in alone.micro_batches(position)
                for pair in zip(s.indices, s.seeds, strict=True)
            ]
            assert sorted(real) == sorted(expected)
            assert len(real) == min(batch_size, size - len(seen))
            for batch in batches:
                assert batch.samples in (0, len(batch.indices))
                assert batch.weight / ranks == pytest.approx(batch.samples / len(real))
            seen += [index for index, _ in real]
            mixed += len({groups[index] for index, _ in real}) > 1
        assert sorted(seen) == list(range(size))
        assert mixed < len(set(shapes))


def test_the_order_is_pinned():
    """A checkpoint stores only a position, so a release that changed this would repeat samples."""
    (batch,) = make_loader([{"index": i} for i in range(6)], 6, seed=7).next_step()
    assert batch["index"].tolist() == [0, 2, 1, 5, 3, 4]
    assert batch["sample_seed"][0] == 1449508847088910997


def test_epochs_and_seeds_differ_and_no_shuffle_keeps_the_order():
    dataset = [{"index": i} for i in range(20)]
    data, other = make_loader(dataset, 20), make_loader(dataset, 20, seed=1)
    steps = [*data, *data, *other]
    assert len({tuple(column(step)) for step in steps}) == 3 and data.epoch == 2
    assert len({seed for step in steps for seed in column(step, "sample_seed")}) == 60
    in_order = make_loader(dataset, 6, shuffle=False, grad_accumulation=2)
    assert [index for step in in_order for index in column(step)] == list(range(20))


def test_resuming_reads_nothing_twice():
    data = make_loader(Augmented(100), 8, seed=2)
    before = [column(data.next_step()) for _ in range(5)]
    state, rest = data.state_dict(), [column(step) for step in data]

    dataset = Augmented(100)
    resumed = make_loader(dataset, 8, seed=2, grad_accumulation=3)
    dataset.read.clear()
    resumed.load_state_dict(state)
    assert [column(step) for step in resumed] == rest
    assert sorted(dataset.read + [i for step in before for i in step]) == list(range(100))


def test_resuming_with_other_options_or_data_says_what_it_does():
    data = make_loader(Augmented(), 4)
    data.next_step()
    state, expected = data.state_dict(), column(data.next_step())

    other = make_loader(Augmented(), 5, seed=1)
    with pytest.warns(UserWarning, match="global_batch_size=4 in place of 5, seed=0 in place of 1"):
        other.load_state_dict(state)
    assert column(other.next_step()) == expected

    grown = make_loader(Augmented(17), 4)
    with pytest.warns(UserWarning, match="17 samples.*10 samples.*fresh epoch"):
        grown.load_state_dict(state)
    assert grown.epoch == 1 and sorted(i for step in grown for i in column(step)) == list(range(17))


def test_random_augmentation_belongs_to_the_sample_with_or_without_workers():
    def draws(**options):
        data = make_loader(Augmented(), 4, **options)
        steps = [data.next_step() for _ in range(5)]
        data.position = 1
        steps.append(data.next_step())
        data.close()
        return [column(step, "draws") for step in steps], set(column(steps[0], "pid"))

    expected, _ = draws()
    found, pids = draws(num_workers=2, grad_accumulation=2)
    assert found == expected and found[-1] == found[1]
    assert len({value for step in found[:5] for row in step for value in row}) == 3 * 18
    assert os.getpid() not in pids and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("workers", [0, 1])
def test_reading_leaves_the_random_state_alone(workers):
    data = make_loader(Augmented(), 4, num_workers=workers)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    data.next_step()
    data.close()
    assert states[:2] == (random.getstate(), np.random.get_state()[1].tolist())
    assert states[2] == torch.get_rng_state().tolist()


def test_a_failed_read_loses_no_step(tmp_path):
    class Flaky(Augmented):
        def __getitem__(self, index):
            if index == 5 and (tmp_path / "broken").exists():
                raise OSError("unreadable")
            return {"index": index}

    for workers in 0, 1:
        data = make_loader(Flaky(), 4, shuffle=False, num_workers=workers)
        (tmp_path / "broken").touch()
        data.next_step()
        with pytest.raises(OSError, match="unreadable"):
            data.next_step()
        (tmp_path / "broken").unlink()
        assert column(data.next_step()) == [4, 5, 6, 7]
        data.close()


def test_workers_outlive_the_signals_that_a_whole_job_gets():
    data = make_loader(Augmented(40), 4, num_workers=1)
    (worker,) = set(column(data.next_step(), "pid"))
    if not (sender := os.fork()):
        os.kill(worker, signal.SIGTERM)
        os.kill(worker, signal.SIGINT)
        os._exit(0)
    os.waitpid(sender, 0)
    time.sleep(0.1)
    assert {pid for step in data for pid in column(step, "pid")} == {worker}
    data.close()


def test_hugging_face_rows_are_grouped_by_length_or_padded():
    datasets = pytest.importorskip("datasets")
    ids = [[n + 1] * (2 + n % 3) for n in range(90)]
    dataset = datasets.Dataset.from_dict({"input_ids": ids, "text": list(map(str, range(90)))})
    for formatted in dataset, dataset.with_format("torch"), dataset.with_format("numpy"):
        batches = [batch for step in make_loader(formatted, 8) for batch in step]
        assert sorted(row for batch in batches for row in batch["input_ids"].tolist()) == ids
        assert all(int(batch["text"][0]) + 1 == batch["input_ids"][0, 0] for batch in batches)

    def pad(samples):
        rows = [torch.tensor(sample["input_ids"]) for sample in samples]
        return {"input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)}

    assert {len(step) for step in make_loader(dataset, 8, collate_fn=pad)} == {1}
    with pytest.raises(ConfigError, match="one split"):
        make_loader(datasets.DatasetDict(train=dataset), 8)


def test_declared_shapes_and_collate_survive_subsets_and_cost_no_reading():
    class Declared(Augmented):
        sample_shapes = torch.arange(10) % 2

        def collate(self, samples):
            return {"parity": {sample["index"] % 2 for sample in samples}}

    dataset = Declared()
    data = make_loader(ConcatDataset([Subset(dataset, [0, 1, 3, 4, 9]), dataset]), 4)
    assert dataset.read == []
    assert all(len(batch["parity"]) == 1 for step in data for batch in step)


def test_a_rare_shape_is_an_error_that_names_the_option_that_works():
    class Rare(Augmented):
        def __getitem__(self, index):
            return {"x": np.zeros(3 if index == 101 else 2)[::-1]}

    with pytest.raises(ConfigError, match=r"'x' has the shapes \(2,\) and \(3,\).*shapes=lambda"):
        list(make_loader(Rare(200), 50))
    data = make_loader(Rare(200), 50, shapes=lambda sample: np.shape(sample["x"]))
    assert sum(batch.samples for step in data for batch in step) == 200


def test_a_batch_has_its_indices_and_the_dataset_names_them():
    class Named(Augmented):
        def describe(self, index):
            return f"{index}.png"

    data = make_loader(ConcatDataset([Augmented(2), Subset(Named(), [7, 4])]), 4)
    (batch,) = data.next_step()
    names = dict(zip(batch["index"].tolist(), map(data.describe, batch.indices), strict=True))
    assert names == {0: "sample 0", 1: "sample 1", 7: "7.png", 4: "4.png"}


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "empty"),
        (iter([]), {}, "stream is empty"),
        (iter([{"a": 1}]), {"shapes": [0]}, "must be a function"),
        (DataLoader([{"a": 1}]), {}, "batches, not samples"),
        ("data.jsonl", {}, "is a str"),
        (column, {}, "is a function"),
        (TensorDataset(torch.zeros(3)), {}, "StackDataset"),
        ([{"a": "x"}, {"b": "x"}], {"shapes": [0, 0]}, "same keys"),
        ([{"a": 1}], {"global_batch_size": 0}, "global_batch_size=0"),
        ([{"a": 1}], {"grad_accumulation": 1.5}, "grad_accumulation=1.5"),
        ([{"a": 1}], {"seed": None}, "seed=None"),
        ([{"a": 1}], {"shapes": [1, 2]}, "2 shapes for 1 samples"),
        ([{"a": 1}], {"collate_fn": list}, "must return a dict"),
    ],
)
def test_bad_input_is_named(dataset, options, message):
    with pytest.raises(ConfigError, match=message):
        make_loader(dataset, **{"global_batch_size": 2, **options}).next_step()


def test_ranks_share_the_scan_and_refuse_to_disagree(pools):
    def run():
        dataset = [{"index": i, "x": torch.zeros(1 + (i % 5 == 0))} for i in range(11)]
        with pytest.raises(ConfigError, match=r"differ in seed \(0 and 1\)"):
            make_loader(dataset, 4, seed=dist.get_rank())
        with pytest.raises(ConfigError, match=r"len\(dataset\) \(6 and 5\)"):
            make_loader(dataset[dist.get_rank() :: 2], 4)
        return [index for step in make_loader(dataset, 4, num_workers=1) for index in column(step)]

    first, second = pools(2).call(run)
    assert sorted(first + second) == list(range(11))


def test_a_batch_can_be_moved_as_fsdp_moves_inputs_on_an_accelerator():
    batch = make_loader([{"x": torch.ones(2)}], 1, device="cpu").next_step()[0]
    ((moved,),), _ = torch.distributed.utils._to_kwargs((batch,), {}, torch.device("cpu"), False)
    assert moved["x"] is batch["x"]
    assert moved is batch or not hasattr(moved, "weight")  # torch 2.14 copies only if it must


@pytest.mark.gpu
def test_workers_feed_a_card_through_pinned_memory(pools):
    def check():
        loader = make_loader([{"x": x} for x in torch.arange(16.0)], 4, num_workers=1)
        torch.cuda.set_sync_debug_mode("error")  # which a copy from pageable memory would trip
        try:
            values = torch.cat([batch["x"] for step in loader for batch in step])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return values.device.type, sorted(values.tolist())

    assert pools(1, "cuda").call(check) == [("cuda", list(range(16)))]
