"""Seeds and other process-wide settings are what they would be in one process."""

import pytest

from tests.kernel import Kernel
from tests.pool.namespace.plain import TwoKernels

FIRST_CELL = """
import logging, random, sys, warnings
import numpy as np, torch
from numpy.random import seed
torch.manual_seed(1); seed(2); random.seed(3)
torch.set_default_dtype(torch.float64)
def draws(): return torch.rand(1).item(), np.random.rand(), random.random()
"""
SEEDINGS = [
    "torch.manual_seed(0); np.random.seed(0); random.seed(0)",
    "torch.random.manual_seed(2**63); seed(5); random.seed('text'); _ = draws()",
    "import transformers; transformers.set_seed(0)",
    "torch.manual_seed(7); seed(7); random.seed(7)\nwith torch.random.fork_rng(): torch.seed()",
]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Kernels of their own, since the settings would spoil the shared one."""
    folder = tmp_path_factory.mktemp("settings")
    with Kernel(folder) as kernel, Kernel(folder) as plain:
        both = TwoKernels(kernel, plain)
        both.run(FIRST_CELL)
        kernel.run("%load_ext dtrain_nb")
        both.run("torch.set_float32_matmul_precision('high'); first = draws()")
        kernel.run("%dist_init -n 2 --device cpu")
        both.at_start = both.show(
            "draws(), torch.ones(1).dtype, torch.backends.cuda.matmul.allow_tf32"
        )
        both.run(
            "torch.set_default_dtype(torch.float32); torch.set_float32_matmul_precision('highest')"
        )
        yield both


def test_what_was_set_before_the_extension_and_the_pool(both):
    assert both.at_start.endswith("torch.float64, True)")


def test_fresh_ranks_get_the_settings_again(both):
    both.run(SEEDINGS[0], "torch.set_default_dtype(torch.bfloat16)")
    both.kernel.ranks("pass")
    both.kernel.run("%dist_reset")
    assert "bfloat16" in both.show("torch.rand(1).dtype, draws()")
    both.run("torch.set_default_dtype(torch.float32)")


def test_a_library_that_a_cell_imports_and_sets_up(both):
    both.run("D import huggingface_hub.utils.logging as theirs; theirs.set_verbosity_debug()")
    both.run("D import matplotlib as mpl; mpl.rcParams['font.size'] = 3")
    both.run("""
        import huggingface_hub.utils.logging, matplotlib.pyplot as plt, pandas as pd, transformers
        plt.style.use("dark_background"); transformers.logging.set_verbosity_error()
    """)
    both.run("D import transformers")
    shown = both.show(
        "theirs.get_verbosity(), transformers.logging.get_verbosity(), "
        "mpl.rcParams['font.size'], plt.rcParams['text.color']"
    )
    assert shown == "(10, 40, 3.0, 'white')"


@pytest.mark.parametrize("cell", SEEDINGS)
def test_the_same_seed_twice(both, cell):
    drawn = [both.run(cell) + both.show("draws()") for _ in range(2)]
    assert drawn[0] == drawn[1] != both.show("draws()")


def test_a_saved_state_counts_as_a_seed(both):
    both.run(SEEDINGS[0], "saved = torch.get_rng_state()")
    drawn = both.show("torch.rand(1)")
    both.run("torch.set_rng_state(saved)")
    assert both.show("torch.rand(1)") == drawn


OWN_SEEDS = "torch.manual_seed(rank); np.random.seed(rank); random.seed(rank)"


def test_only_seeding_touches_the_ranks_generators(both):
    kernel = both.kernel
    kernel.run(SEEDINGS[0])
    kernel.ranks(f"{OWN_SEEDS}; expected = draws(); {OWN_SEEDS}")
    kernel.run("""
        from dtrain_nb.runtime.rng import preserve_rng_state
        def unused(): torch.manual_seed(0)
        if False: torch.manual_seed(0)
        draws(), torch.Generator().manual_seed(0), random.Random(0), np.random.default_rng(0)
        with preserve_rng_state(): torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with torch._subclasses.FakeTensorMode(), torch.random.fork_rng(): pass
        draws()
    """)
    kernel.ranks("assert draws() == expected")


def test_a_seed_from_the_system_differs_between_the_ranks(both):
    both.kernel.run(SEEDINGS[0])
    both.kernel.ranks("pass")
    both.kernel.run("torch.seed(); np.random.seed(); random.seed(None)")
    both.kernel.ranks("""
        drawn = [0, 0]; dist.all_gather_object(drawn, draws())
        assert not set(drawn[0]) & set(drawn[1])
    """)


def test_a_seed_outlasts_a_background_cell_and_leaves_its_numbers_alone(both):
    kernel = both.kernel
    kernel.ranks(
        f"""
        import time; from dtrain_nb import between_steps
        {OWN_SEEDS}; expected, done = draws(), False; {OWN_SEEDS}
        while not done: between_steps(); time.sleep(0.01)
        assert draws() == expected
        """,
        "--background",
    )
    kernel.run(f"{SEEDINGS[0]}; seeded = draws(); {SEEDINGS[0]}")
    kernel.ranks("assert draws() == seeded; done = True")
    kernel.run("%dist_wait")
    kernel.ranks("assert draws() == seeded")


PRECISIONS = (
    "torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32, "
    "torch.backends.mkldnn.matmul.fp32_precision"
)
# A cell with a gap, a new value and the first one for that gap, and what shows the setting.
SETTINGS = {
    "dtype": ("torch.set_default_dtype(torch.{})", "double", "float", "torch.ones(1).dtype"),
    "device": ("torch.set_default_device({})", "'meta'", "None", "torch.ones(1).is_meta"),
    "deterministic": (
        "torch.use_deterministic_algorithms({})",
        *("True, warn_only=True", "False", "torch.get_deterministic_debug_mode()"),
    ),
    "grad": ("torch.set_grad_enabled({});", False, True, "torch.is_grad_enabled()"),
    "anomaly": (
        "torch.autograd.set_detect_anomaly({});",
        True,
        False,
        "torch.is_anomaly_enabled()",
    ),
    "precision": ("torch.set_float32_matmul_precision({!r})", "medium", "highest", PRECISIONS),
    "tf32": ("torch.backends.cuda.matmul.allow_tf32 = {}", True, False, PRECISIONS),
    "cudnn's tf32": (
        "torch.backends.cudnn.allow_tf32 = {}",
        *(False, True, "torch.backends.cudnn.allow_tf32"),
    ),
    "new tf32": (
        "torch.backends.cudnn.conv.fp32_precision = {!r}",
        *("ieee", "tf32", "torch.backends.cudnn.conv.fp32_precision"),
    ),
    "cudnn": ("torch.backends.cudnn.benchmark = {}", True, False, "torch.backends.cudnn.benchmark"),
    "sdpa": (
        "torch.backends.cuda.enable_flash_sdp({})",
        *(False, True, "torch.backends.cuda.flash_sdp_enabled()"),
    ),
    "torch prints": ("torch.set_printoptions(precision={})", 2, 4, "torch.ones(1) / 3"),
    "numpy prints": ("np.set_printoptions(precision={})", 2, 8, "np.ones(1) / 3"),
    "numpy errors": ("np.seterr(divide={!r});", "raise", "warn", "np.geterr()"),
    "pandas": ("pd.set_option('display.precision', {})", 2, 6, "pd.Series([1 / 3]).to_string()"),
    "level": ("logging.getLogger().setLevel({})", 40, 30, "logging.root.level"),
    "logger": ("logging.getLogger('a.b').setLevel({})", 10, 30, "logging.getLogger('a.b').level"),
    "disable": ("logging.disable({})", 40, 0, "logging.root.isEnabledFor(40)"),
    "verbosity": (
        "transformers.logging.set_verbosity_{}()",
        *("info", "warning", "transformers.logging.get_verbosity()"),
    ),
    "progress bars": (
        "transformers.logging.{}_progress_bar()",
        *("disable", "enable", "transformers.logging.is_progress_bar_enabled()"),
    ),
    "warnings": ("warnings.simplefilter({!r})", "ignore", "always", "warns(UserWarning)"),
    "a library's warnings": (
        "warnings.filterwarnings({!r}, category=np.exceptions.ComplexWarning)",
        *("ignore", "always", "warns(np.exceptions.ComplexWarning), warns(RuntimeWarning)"),
    ),
    "style": ("plt.style.use({!r})", "ggplot", "default", "plt.rcParams['axes.prop_cycle']"),
    "recursion": ("sys.setrecursionlimit({})", 5000, 3000, "sys.getrecursionlimit()"),
}
TOOLS = """
import matplotlib.pyplot as plt, pandas as pd, transformers
def warns(category):
    with warnings.catch_warnings(record=True) as seen:
        warnings.warn("careful", category)
    return bool(seen)
"""


@pytest.mark.parametrize("case", SETTINGS)
def test_the_last_write_of_a_setting_wins(both, case):
    cell, new, old, expression = SETTINGS[case]
    new, old = cell.format(new), cell.format(old)
    both.run(TOOLS, f"def set_up(): {new}\nset_up()")
    changed = both.show(expression)
    both.run(f"D {old}", f"if False: {new}")
    restored = both.show(expression)
    both.run(f"if True: {new}")  # which changes nothing in the notebook
    assert both.show(expression) == changed != restored
    both.run(old)
    assert both.show(expression) == restored


def test_logging_set_up_in_the_notebook_shows_the_ranks_lines(both):
    both.run("logging.basicConfig(level=logging.INFO, format='said %(message)s', force=True)")
    assert both.run("D logging.getLogger('train').info('hello')") == "said hello"


def test_a_setting_that_cant_be_sent_is_named_once(both):
    both.kernel.run("""
        import functools, threading
        np.set_printoptions(formatter={"int": functools.partial(print, threading.Lock())})
    """)
    assert "can't follow NumPy's print options" in both.kernel.ranks("pass").text
    assert both.kernel.ranks("pass").text == ""
    both.kernel.run("np.set_printoptions(formatter=None)")


@pytest.mark.parametrize("line", ["same.py", "same.ipy", "-i same.py"])
def test_a_file_that_is_run_binds_its_names_and_no_others(both, line):
    kernel = both.kernel  # the last two put every name that the ranks have rebound in doubt
    (kernel.folder / line.split()[-1]).write_text("if True: in_file = 1")
    kernel.run(f"not_in_file = 1\n%run {line}")
    kernel.ranks("in_file = not_in_file = 2")
    kernel.run(f"%run {line}")
    said = kernel.ranks("print(in_file, not_in_file)").text
    if line.startswith("-i"):  # which leaves no trace
        assert "%dist_push in_file" in said
    else:
        assert "] 1 2\n" in said and "`in_file`" not in said
    assert ("`not_in_file`" in said) == (line != "same.py")
