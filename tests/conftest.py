import gc
import os
import re
from functools import cache

import diffusers.models.transformers  # noqa: F401  (pools then import it once for all their ranks)
import pytest
import torch

from dtrain_nb import Pool
from dtrain_nb.pool.launch import processes
from tests.kernel import Kernel
from tests.tiny import SIMULATED

# cuDNN would run fp32 convolutions in TF32, which rounds far above the tolerances of these tests.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

# These have the slowest files. They go first, so that no worker is left to finish one alone.
SLOW_FOLDERS = {"cli", "cuda", "npu", "pool"}


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="how many kills in a row a run must take")


@cache
def has_gpu_tests(path):
    return bool(re.search(r"mark\.gpu|\bDEVICES\b", path.read_text()))


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that it runs, so that it needs fewer libraries."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return not has_gpu_tests(collection_path) or None


def pytest_collection_modifyitems(items):
    gc.freeze()  # the libraries are imported by now, and needn't be searched for garbage
    items.sort(key=lambda item: SLOW_FOLDERS.isdisjoint(item.path.parts[-3:]))
    for item in items:
        if marker := item.get_closest_marker("gpu"):
            assert has_gpu_tests(item.path), f"-m gpu would miss {item.nodeid}"
            if not torch.cuda.device_count():
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
            elif SIMULATED and marker.kwargs:
                item.add_marker(pytest.mark.skip(reason=f"needs a real {marker.kwargs['real']}"))


@pytest.fixture
def no_preload(monkeypatch):
    """New pools leave out the model libraries that this process has, and start much sooner."""
    monkeypatch.setattr(processes, "_WORTH_PRELOADING", ())


@pytest.fixture(scope="session")
def pools():
    """`pools(n)` is a pool of n ranks that all tests share, since starting one takes seconds.

    `pools(n, "cuda")` runs on NCCL, with ranks sharing cards where there are too few.
    """
    started = {}

    def get(size, device="cpu"):
        if (size, device) not in started:
            started[size, device] = Pool(size, device, share_devices=device != "cpu")
        return started[size, device]

    yield get
    for pool in started.values():
        pool.close()


@pytest.fixture(scope="session")
def kernel(tmp_path_factory):
    """A kernel with two ranks, which it started after using autograd and threads."""
    with Kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run("""
            import threading, time, torch
            torch.set_num_threads(2)
            (torch.randn(300, 300, requires_grad=True) @ torch.randn(300, 300)).sum().backward()
            threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
            %load_ext dtrain_nb
            %dist_init -n 2 --device cpu
        """)
        yield kernel
