import os
from pathlib import Path

import pytest

from tests.kernel import pool_with

HERE = Path(__file__).parent


@pytest.fixture(scope="package")
def ascend():
    """Variables with which a new process finds the stand-in installed, with two devices."""
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "stand_in", HERE.parents[1]])),
        "ASCEND_RT_VISIBLE_DEVICES": "0,1",
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": "false",
    }


@pytest.fixture(scope="package")
def npus(ascend):
    """A pool that has found two NPUs by itself."""
    with pool_with(ascend) as pool:
        yield pool
