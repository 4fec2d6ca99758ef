"""Ranks with different datasets are refused, and ranks with one dataset never are."""

import os
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, random_split

from dtrain_nb import ConfigError, make_loader


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def shuffled(items, seed):
    return random.Random(seed).sample(list(items), len(items))


def numbers(order):
    return [{"x": x} for x in order]


class Made(Dataset):
    """Sample i is `make(items[i])`. `reads` counts them."""

    def __init__(self, items, make):
        self.items, self.make, self.reads = items, make, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads += 1
        return self.make(self.items[index])


@dataclass
class Pair:
    text: str
    label: int


def own_noise(seed):
    generator = np.random.default_rng(seed)
    return lambda _: {"image": generator.random(4)}


def hugging_face(seed):
    import datasets

    return datasets.Dataset.from_dict({"x": range(100)}).train_test_split(0.2, seed=seed)["train"]


def swapped(seed, size):
    order = list(range(size))
    order[101], order[101 + seed] = order[101 + seed], order[101]
    return order


# Each makes another dataset from each seed.
DIFFERENT = {
    "random_split": lambda seed: random_split(numbers(range(100)), [80, 20], seeded(seed))[0],
    "two indices of many": lambda seed: Subset(numbers(range(5000)), swapped(seed, 5000)),
    "two samples of a list": lambda seed: numbers(swapped(seed, 200)),
    "random data": lambda seed: StackDataset(x=torch.randn(500, 9, 9, generator=seeded(seed))),
    "Hugging Face": hugging_face,
    "a small part": lambda seed: ConcatDataset(
        [numbers(range(999)), numbers(range(seed, seed + 3)), numbers(range(999))]
    ),
    "images": lambda seed: Made(shuffled(range(50), seed), lambda x: Image.new("L", (2, 2), x)),
    "dataclasses": lambda seed: [Pair(str(x), 0) for x in shuffled(range(50), seed)],
    "a listing, all augmented": lambda seed: Made(
        shuffled([f"/data/{x}.png" for x in range(50)], seed), own_noise(dist.get_rank())
    ),
    "a wrapped split, all augmented": lambda seed: Made(
        random_split(range(100), [80, 20], seeded(seed))[0], own_noise(dist.get_rank())
    ),
    "labels beside augmentation": lambda seed: Made(
        shuffled(range(50), seed), lambda x: (os.urandom(8), x)
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_different_datasets_are_refused_until_they_have_one_seed(pools, name):
    def check():
        options = {"global_batch_size": 4, "collate_fn": lambda samples: {"samples": samples}}
        with pytest.raises(ConfigError, match=r"Ranks 0 and 1 .* sort file listings"):
            make_loader(DIFFERENT[name](dist.get_rank()), **options)
        return len(make_loader(DIFFERENT[name](1), **options).next_step())

    assert pools(2).call(check) == [1, 1]


def test_augmentation_rounding_and_local_folders_are_no_difference(pools):
    def check():
        rank, latents = dist.get_rank(), torch.randn(40, 4, 8, 8, generator=seeded(0))
        torch.manual_seed(rank), np.random.seed(rank), random.seed(rank)
        own = np.random.default_rng(rank)
        makers = [
            lambda x: {"x": x + torch.rand(()) + np.random.rand() + random.random()},
            lambda x: {"x": x, "crop": own.random(own.integers(1, 4)).tolist()},
            lambda x: {"x": latents[x].flip(-1) if own.random() < 0.5 else latents[x]},
            lambda x: {"caption": "" if own.random() < 0.05 else str(x)},
            lambda x: {"x": latents[x].bfloat16().float() if rank else latents[x]},
            lambda x: {"file": f"/scratch/{rank}/{x}.png", "reader": SimpleNamespace(rank=rank)},
            lambda x: {"x": torch.tensor([x, torch.nan]), "none": torch.zeros(0), "no": None},
            lambda x: {"x": torch.eye(3).to_sparse(), "words": np.array(["a", None])},
            lambda x: {"x": latents[x].to(torch.float8_e4m3fn)},
            lambda x: {"x": torch.nested.as_nested_tensor(latents[x], layout=torch.jagged)},
        ]
        for indices in np.arange(40)[::-1], list("abcd"):
            make_loader(Subset(dict.fromkeys(indices, 0), indices), 4, collate_fn=lambda _: {})
        for make in makers * 5:
            make_loader(Made(range(40), make), 4, collate_fn=lambda samples: {})

    pools(2).call(check)


def test_the_check_reads_little_draws_nothing_and_leaves_reading_to_workers(pools):
    def check():
        dataset, state = Made(range(10**6), lambda x: {"x": torch.rand(2)}), torch.get_rng_state()
        make_loader(dataset, 4, collate_fn=lambda samples: {}, num_workers=1)
        assert dataset.reads == 0
        make_loader(dataset, 4, collate_fn=lambda samples: {})
        assert dataset.reads == 16 and torch.equal(state, torch.get_rng_state())

    pools(2).call(check)
