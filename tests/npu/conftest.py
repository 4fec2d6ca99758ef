import os
from pathlib import Path

import pytest

from dtrain_nb import Pool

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
    """A pool that has found two NPUs by itself. Other pools must not inherit its variables."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ascend.items():
            patch.setenv(name, value)
        pool = Pool()
    with pool:
        yield pool
