import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernel import pool_with

HERE = Path(__file__).parent


@pytest.fixture(scope="package")
def simulated():
    """Variables with which a new process finds two simulated H100s."""
    if torch.version.cuda or torch.version.hip:
        pytest.skip("the simulated cards need a CPU build of torch")
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "stand_in", HERE.parents[1]])),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "ACCELERATE_USE_CPU": "false",
    }
    # The first import compiles the cards, which a pool shouldn't have to wait for.
    subprocess.run([sys.executable, "-c", "import torch"], env=os.environ | variables, check=True)
    return variables


@pytest.fixture(scope="package")
def cards(simulated):
    """A pool with a rank on each card."""
    with pool_with(simulated) as pool:
        yield pool
