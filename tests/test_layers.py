"""The package's shape: imports go only downwards, and the kernel's side stays light."""

import ast
import re
import subprocess
import sys
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import dtrain_nb
from dtrain_nb import compat

ROWS = [
    {"runtime"},
    {"models", "metrics"},
    {"data", "pool", "sharding", "attention", "checkpoint"},
    {"training"},
    {"notebook"},
    {"cli", "compat"},
]
ROW_OF = {folder: number for number, row in enumerate(ROWS) for folder in row}
PACKAGE = Path(dtrain_nb.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.glob("*/**/[!_]*.py")
}


def imported_by(module, for_types=True):
    """What `module` imports from the package, also inside functions."""
    tree = ast.parse(MODULES[module].read_text())
    if not for_types:
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = f"dtrain_nb.{module}".rpartition(".")[0]
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = [source, *(f"{source}.{alias.name}" for alias in node.names)]
        else:
            continue
        ours = (name.removeprefix("dtrain_nb.") for name in names if name.startswith("dtrain_nb."))
        yield from (dtrain_nb._HOMES.get(name, name) for name in ours)


def folder_of(module):
    return module.partition(".")[0]


def test_imports_go_only_downwards():
    assert set(map(folder_of, MODULES)) == set(ROW_OF)
    wrong = {
        (module, other)
        for module in MODULES
        for other in imported_by(module, for_types=False)
        if folder_of(other) != folder_of(module)
        and ROW_OF.get(folder_of(other), -1) >= ROW_OF[folder_of(module)]
    }
    assert not wrong


def test_no_modules_import_each_other():
    order = TopologicalSorter({module: MODULES.keys() & imported_by(module) for module in MODULES})
    assert len(list(order.static_order())) == len(MODULES)


def test_no_subfolders_import_each_other():
    """A folder's loose modules count as one more subfolder."""
    needs = defaultdict(set)
    for module in MODULES:
        folder = module.rpartition(".")[0]
        others = {other.rpartition(".")[0] for other in MODULES.keys() & imported_by(module)}
        needs[folder] |= others - {folder}
    assert set(TopologicalSorter(needs).static_order()) == set(needs)


def test_only_the_internals_reach_into_other_libraries():
    private = re.compile(
        r"[^\w\"]torch(\.\w+)*\._[a-zA-Z]|^ *(from|import) (?!dtrain_nb)\w[\w.]*\._", re.M
    )
    found = [name for name, path in MODULES.items() if private.search(path.read_text())]
    assert {name.rpartition(".")[0] for name in found} == {"runtime.internals"}


def test_no_folder_is_crowded():
    assert max(Counter(path.parent for path in MODULES.values()).values()) <= 12


def test_every_public_name_loads_and_is_documented():
    assert sorted(dtrain_nb._HOMES) == sorted(dtrain_nb.__all__)
    for package in dtrain_nb, compat:
        assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []


def test_importing_and_the_commands_help_load_no_torch():
    code = (
        "import sys, dtrain_nb, dtrain_nb.cli.main; dtrain_nb.Pool; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
