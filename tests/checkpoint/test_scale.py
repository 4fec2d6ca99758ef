"""A rank finds its rows among the files of many ranks, and opens few of them."""

import random

import pytest
import torch

from dtrain_nb.checkpoint import reader as readers
from dtrain_nb.checkpoint.storage.manifest import read_manifest
from dtrain_nb.checkpoint.storage.tensors import Position
from tests.checkpoint.simulated import chunk_rows, write_checkpoint

HEIGHTS = {f"model.{n}": rows for n, rows in enumerate([3072, 1024, 3420, 64, 1, 515, 513, 9999])}


def files_opened(folder, rank, size, monkeypatch):
    reader = readers.Reader(folder, read_manifest(folder), rank)
    for name, rows in HEIGHTS.items():
        own, whole = chunk_rows(rows, rank, size), torch.full((rows, 1), -1.0)
        monkeypatch.setattr(readers, "position_of", lambda _, at=own.start: Position((at, 0), 0, 1))
        monkeypatch.setattr(readers, "local_part", lambda t, own=own: t[own.start : own.stop])
        reader.fill(name, whole)
        assert whole[whole >= 0].tolist() == list(own)
    return len(reader._finder.headers)


@pytest.mark.parametrize(("shards", "replicas"), [(512, 1), (128, 4)])
def test_few_of_512_files_are_opened(tmp_path, monkeypatch, shards, replicas):
    write_checkpoint(tmp_path, HEIGHTS, shards, replicas)
    for size in (1024, 384, 128):
        for rank in (0, 63, size // 2, size - 1):
            assert files_opened(tmp_path, rank, size, monkeypatch) < 40


def test_shards_in_any_order_are_found(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, HEIGHTS, 24, 2, order=random.Random(0).sample(range(24), 24))
    for size in (1, 5, 48):
        for rank in range(size):
            files_opened(tmp_path, rank, size, monkeypatch)
