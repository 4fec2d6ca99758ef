"""A small training job, and exact comparison of everything that it holds."""

import argparse
import contextlib
import functools
import inspect
import os
import sys
import threading
import warnings

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from dtrain_nb import FSDPConfig, fsdp_wrapper
from dtrain_nb.checkpoint import writer
from dtrain_nb.cli.checkpoint import add_parser


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.linear(x).tanh())


class Net(nn.Module):
    """Shapes that divide unevenly, a shard that is empty, and a parameter with no gradient."""

    def __init__(self, width=7):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, 1)
        self.unused = nn.Parameter(torch.randn(5, 2, 3))
        self.register_buffer("scale", torch.rand(width))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.scale).square().mean()


def shard(model, strategy="FULL_SHARD", **options):
    options = {"mixed_precision_dtype": None, "block_types": [Block], **options}
    return fsdp_wrapper(model, FSDPConfig(strategy, **options))


def job(seed=0, strategy=None, width=7, optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(seed)
    model = shard(Net(width), strategy, **options) if strategy else Net(width)
    optimizer = optimizer(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps=1):
    for _ in range(steps):
        state["model"](torch.randn(4, len(state["model"].scale))).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def contents(value):
    """A copy of all that `value` holds, with whole tensors."""
    if isinstance(value, torch.Tensor):
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        return whole.detach().cpu().clone()
    if hasattr(value, "state_dict"):
        return contents(dict(value.state_dict()))
    if type(value) is dict:
        return {key: contents(item) for key, item in value.items()}
    return [contents(item) for item in value] if type(value) is list else value


def assert_same(got, expected, path="state"):
    """Equal bit for bit, and of the same types."""
    assert type(got) is type(expected), f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(got, torch.Tensor):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), path
        assert repr(got.tolist()) == repr(expected.tolist()), path
    elif isinstance(got, np.ndarray):
        np.testing.assert_array_equal(got, expected, strict=True)
    elif isinstance(got, dict):
        assert got.keys() == expected.keys(), path
        for key in got:
            assert_same(got[key], expected[key], f"{path}.{key}")
    elif isinstance(got, list | tuple):
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}.{index}")
    else:
        assert got == expected or repr(got) == repr(expected), path


def on_one_rank(test):
    """Run `test` in a pool, so that the process of all tests never gets a process group."""

    @functools.wraps(test)
    def run(pools, **fixtures):
        pools(1).call(functools.partial(test, **fixtures))

    own = inspect.signature(test)
    pools = inspect.Parameter("pools", inspect.Parameter.KEYWORD_ONLY)
    run.__signature__ = own.replace(parameters=[*own.parameters.values(), pools])
    return run


def flip(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def names_in(folder):
    return sorted(os.listdir(folder))


def dtrain(*words):
    """Run `dtrain checkpoint …` in this process, and return its exit status."""
    parser = argparse.ArgumentParser()
    add_parser(parser.add_subparsers())
    args = parser.parse_args(["checkpoint", *map(str, words)])
    return args.run(args)


@contextlib.contextmanager
def notices():
    """The list of warnings that the block gives, once it has ended."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(w.message) for w in caught if w.filename == "dtrain_nb.checkpoint"]


@contextlib.contextmanager
def slow_disk():
    """Saves that start in the block write nothing until the event that it yields is set."""
    entered, release, write_file = threading.Event(), threading.Event(), writer.write_file

    def held(*args):
        entered.set()
        assert release.wait(60)
        return write_file(*args)

    writer.write_file = held
    try:
        yield release
        assert entered.wait(60)
    finally:
        writer.write_file = write_file


@contextlib.contextmanager
def stop_at(place):
    """Press Stop as this thread reaches `place`. Yields the places of our code that it passes."""
    passed = {}

    def trace(frame, event, arg):
        file = frame.f_code.co_filename
        if "dtrain_nb/checkpoint/" not in file:
            return None
        here = (os.path.basename(file), frame.f_lineno)
        if event == "line":
            passed[here] = None
            if here == place:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield passed
    finally:
        sys.settrace(before)
