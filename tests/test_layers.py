"""The package's shape: imports go only downwards, and the kernel's side stays light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import dtrain_nb
from dtrain_nb import compat

ROWS = [
    {"runtime"},
    {"models"},
    {"pool", "sharding", "attention", "checkpoint"},
    {"training"},
    {"notebook"},
    {"cli", "compat"},
]
ROW_OF = {folder: number for number, row in enumerate(ROWS) for folder in row}
PACKAGE = Path(dtrain_nb.__file__).parent


def folders_imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name(
                "." * node.level + (node.module or ""), f"dtrain_nb.{path.parent.name}"
            )
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, part, *_ in (f"{name}.".split(".") for name in names):
            if top == "dtrain_nb":
                yield dtrain_nb._HOMES.get(part, part).partition(".")[0]


def test_imports_go_only_downwards():
    modules = list(PACKAGE.glob("*/*.py"))
    assert {path.parent.name for path in modules} == set(ROW_OF)
    wrong = {
        (str(path.relative_to(PACKAGE)), folder)
        for path in modules
        for folder in folders_imported(path)
        if folder != path.parent.name and ROW_OF.get(folder, -1) >= ROW_OF[path.parent.name]
    }
    assert not wrong


def test_every_public_name_loads_and_is_documented():
    assert sorted(dtrain_nb._HOMES) == sorted(dtrain_nb.__all__)
    for package in dtrain_nb, compat:
        assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []


def test_importing_and_the_commands_help_load_no_torch():
    code = (
        "import sys, dtrain_nb, dtrain_nb.cli.main; dtrain_nb.Pool; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
