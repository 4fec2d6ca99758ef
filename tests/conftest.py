import gc

import diffusers.models.transformers  # noqa: F401  (pools then import it once for all their ranks)
import pytest
import torch

from dtrain_nb import Pool
from dtrain_nb.pool import crew

# These have the slowest files. They go first, so that no worker is left to finish one alone.
SLOW_FOLDERS = ("cli", "npu", "pool")


def pytest_collection_modifyitems(items):
    gc.freeze()  # the libraries are imported by now, and needn't be searched for garbage
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)
    if not torch.cuda.device_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def no_preload(monkeypatch):
    """New pools leave out the model libraries that this process has, and start much sooner."""
    monkeypatch.setattr(crew, "_WORTH_PRELOADING", ())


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
