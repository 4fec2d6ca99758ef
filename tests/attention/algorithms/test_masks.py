"""Masks become blocks, and the schedules share them out evenly."""

import random

import numpy as np
import pytest
import torch

from dtrain_nb.attention.algorithms import masks
from dtrain_nb.attention.algorithms.dist_flash import dist_flash_schedule
from dtrain_nb.attention.algorithms.partition import Partition
from dtrain_nb.attention.algorithms.passes import plan_for
from dtrain_nb.attention.layout import Layout, causal_work
from tests.attention.reference import dense_mask, random_options


def area(block):
    return (block.queries.stop - block.queries.start) * (block.keys.stop - block.keys.start)


def test_blocks_hold_each_visible_pair_once(monkeypatch):
    monkeypatch.setattr(masks, "MASK_SIDE", 5)
    for seed in range(80):
        rng = random.Random(seed)
        batch, length = rng.randint(1, 3), rng.randint(1, 50)
        options = random_options(rng, batch, length)
        wanted = dense_mask(length, **options)[:, 0].expand(batch, -1, -1)
        keep = options.get("key_mask", torch.ones(batch, length, dtype=torch.bool)).numpy()
        documents = options.get("documents", torch.zeros(batch, length)).numpy()
        mask = masks.range_mask(keep, documents, options["is_causal"], options.get("window"))
        covered = torch.zeros(wanted.shape, dtype=torch.int)
        for block in masks.cover(mask):
            region = covered[block.rows, block.queries, block.keys]
            assert wanted[block.rows, block.queries, block.keys].any(), "a hidden block"
            if block.mask is None:
                region += torch.ones_like(region).tril() if block.causal else 1
            else:
                assert area(block) <= 25
                region += block.mask.dense(torch.device("cpu"))[:, 0]
        assert torch.equal(covered, wanted.int()), seed


@pytest.mark.parametrize("kind", ["window", "documents", "padding"])
def test_long_masks_stay_small_and_hidden_work_is_skipped(kind):
    length, index = 2**17, torch.arange(2**17)[None]
    options = {
        "window": {"window": 4096},
        "documents": {"documents": index // 5003},
        "padding": {"key_mask": index >= 100_001},
    }[kind]
    plan = plan_for(Partition("zigzag_ring_attn", 4, 1, (length,)), 1, True, **options)
    found = [block for q in range(4) for k in range(4) for block in plan.blocks(q, k)]
    computed = sum(area(block) / (2 if block.causal else 1) for block in found)
    assert computed < 1.35 * plan.mask.counts().sum() < length**2 / 10
    assert all(area(block) <= masks.MASK_SIDE**2 for block in found if block.mask is not None)
    assert len(found) < 600


@pytest.mark.parametrize(
    ("algo", "ulysses_degree"),
    [("zigzag_ring_attn", 1), ("dist_flash_attn", 1), ("ulysses_attn", 6), ("hybrid", 2)],
)
def test_every_token_has_one_rank_and_every_rank_a_fair_share(algo, ulysses_degree):
    for length in range(1, 40):
        partition = Partition(algo, 6, ulysses_degree, (length,))
        shares = [Layout(partition, r).split(torch.arange(length), 0, fill=-1) for r in range(6)]
        held = torch.cat(shares)
        assert sorted(held[held >= 0].tolist()) == list(range(length))
        assert 1 <= min(map(len, shares)) >= max(map(len, shares)) - 1


def test_the_zigzag_gives_each_rank_two_mirrored_chunks_and_equal_work():
    partition = Partition("zigzag_ring_attn", 4, 1, (80,))
    assert partition.spans(1) == [[range(10, 20), range(60, 70)]]
    assert all(len(set(amounts)) == 1 for amounts in causal_work(partition)[1])


@pytest.mark.parametrize("ranks", range(1, 10))
def test_dist_flash_does_the_causal_work_in_half_the_steps(ranks):
    schedule = dist_flash_schedule(ranks)
    tasks = [(worker, task) for row in schedule for worker, task in enumerate(row) if task]
    assert len(schedule) == ranks // 2 + 1
    assert sorted(task for _, task in tasks) == sorted(zip(*np.tril_indices(ranks), strict=True))
    assert all(worker in task for worker, task in tasks)


def test_a_layout_draws_its_tokens_and_steps():
    html = Layout(Partition("dist_flash_attn", 4, 1, (400,)), 0)._repr_html_()
    assert "rank 3<br>300–399" in html and "queries 3, keys 0" in html and "idle" in html
