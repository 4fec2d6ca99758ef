"""The tutorials' own cells on simulated cards, cut short after a few steps of training."""

import os
import shutil
from pathlib import Path

import nbformat
import pytest

from tests.kernel import Kernel

FOLDER = Path(__file__).parents[2] / "nbs/tutorials"
# For each: a text in the last cell to run, and what to change so that it is soon over.
SHORTENED = {
    "quickstart": ("Checkpointer(", {"600, 96": "24, 8"}),
    "own_images": ("export_pretrained(", {"float32, 100": "float32, 4"}),
    "video": ("sampler.sample", {'240, 1e-2, "all': '20, 1e-2, "all', "steps=12": "steps=2"}),
    "reward": ("export_pretrained(", {"fit(40)": "fit(2)"}),
    "steering": ("trainer.fit(800)", {" --background": "", "fit(800)": "fit(50)"}),
    "ddpm": (
        "trainer.fit(1)",
        {"fit(30)": "fit(2)", "[30] < 0.8 *": "[2] < 2 *", "samples[:8], ": "samples[:2], "},
    ),
    "chat": ("export_pretrained(", {"fit(epochs=2)": "fit(1)"}),
    "dpo": ("eval_data=eval_data", {"fit(epochs=2)": "fit(1)"}),
    "long_context": ("assert_close(losses", {"else 2048": "else 32"}),
}
TRAINED = """
weights = [p for p in model.parameters() if p.requires_grad]
assert all(p.is_cuda and p.to_local().isfinite().all() for p in weights)
del model, weights
"""


def cells_of(name):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


@pytest.fixture(scope="module")
def kernel(simulated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorials")
    shutil.copy(FOLDER / "stand_in.py", folder)
    with Kernel(folder, env=os.environ | simulated) as kernel:
        yield kernel


def test_every_tutorial_that_trains_is_here():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == {
        *SHORTENED,
        "big_model",
        "plan_memory",
    }


def test_the_20b_tutorial_runs_whole_on_its_tuned_path(kernel):
    for cell in cells_of("big_model"):
        if cell == "%dist_shutdown":
            kernel.ranks("assert config.compile and config.cache_modulation and config.quantize")
            kernel.ranks(TRAINED)
        kernel.run(cell)


@pytest.fixture(scope="module")
def two_ranks(kernel):
    kernel.run("%load_ext dtrain_nb\n%dist_init -n 2")
    return kernel


@pytest.mark.parametrize("name", SHORTENED)
def test_the_training_path(two_ranks, name):
    last, changes = SHORTENED[name]
    code = "\0".join(cell for cell in cells_of(name) if "%dist_init" not in cell)
    code = code[: code.index("\0", code.index(last))]
    for old, new in changes.items():
        assert old in code
        code = code.replace(old, new)
    for cell in code.split("\0"):
        two_ranks.run(cell)
    two_ranks.ranks(TRAINED)
