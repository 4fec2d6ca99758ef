"""Runs notebooks, each in a process and an empty folder of its own. By default it runs them all.

With --store, their outputs are written back. Without, a cell that shows something must have an
output stored. Tutorials, guides and notebooks to be stored run in a real kernel. Source notebooks
would spend most of their time importing, so they run in IPython shells forked from this process.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import sys
import time
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import mkdtemp

import nbformat
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from nbdev.clean import clean_nb

from dtrain_nb.cli.main import execute

ROOT = Path(__file__).parents[1]
LIMIT_SECONDS = 900
# A library's warning may or may not bring this line, depending on when each rank gives it.
LATE_COPIES = re.compile(r".*that another rank showed above\)\n")
# Each stage's imports are made once, before its notebooks are forked. Ranks import what their
# kernel has, so the model libraries come last, and only for notebooks that mention them.
STAGES = {
    "kernel": (),
    "plain": ("torch", "fastcore.test"),
    "torch": ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
    "models": ("diffusers.models.modeling_utils", "transformers.modeling_utils", "peft"),
}


def code_of(path: Path) -> str:
    cells = nbformat.read(path, as_version=4).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "code")


def stage_of(path: Path) -> str:
    code = code_of(path)
    if path.parent.name in ("tutorials", "guide"):
        return "kernel"
    if any(library in code for library in ("diffusers", "transformers", "peft")):
        return "models"
    return "plain" if {"pool", "cli", "notebook"} & set(path.relative_to(ROOT).parts) else "torch"


def run_in_shell(notebook: nbformat.NotebookNode) -> list[bool]:
    """Whether each cell showed something. Warnings and progress bars don't count."""
    os.environ["MPLBACKEND"] = "agg"
    shell, shown = InteractiveShell.instance(colors="nocolor"), []
    for cell in notebook.cells:
        with capture_output() as captured:
            result = shell.run_cell(cell.source if cell.cell_type == "code" else "")
        if not result.success:
            sys.exit(f"{cell.source}\n{captured.stdout}{captured.stderr}")
        shown.append(bool(LATE_COPIES.sub("", captured.stdout) or captured.outputs))
    return shown


def run(path: Path, folder: Path, store: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    stored = [bool(cell.get("outputs")) for cell in notebook.cells]
    for module in path.parent.glob("*.py"):
        shutil.copy(module, folder)
    os.chdir(folder)
    if store or stage_of(path) == "kernel":
        execute(notebook, folder, record_timing=False)
        shown = [
            any(o.get("name") != "stderr" for o in c.get("outputs", ())) for c in notebook.cells
        ]
    else:
        shown = run_in_shell(notebook)
    if store:
        clean_nb(notebook)
        notebook.metadata.pop("widgets", None)
        text = nbformat.writes(notebook).replace(f"{folder}/", "")  # as if run where it lies
        path.write_text(text + "\n", encoding="utf-8")
    elif any(now and not before for now, before in zip(shown, stored, strict=True)):
        sys.exit("It lacks stored outputs: run tools/run_notebooks.py --store on it.")


def run_all(paths: list[Path], jobs: int, store: bool) -> list[Path]:
    """Run `jobs` at a time, and return those that failed."""
    todo, running, failed = list(paths), {}, []
    while todo or running:
        while todo and len(running) < jobs:
            path, folder = todo.pop(), Path(mkdtemp())
            arguments = path, folder, store
            process = multiprocessing.get_context("fork").Process(target=run, args=arguments)
            process.start()
            running[process] = path, folder, time.monotonic()
        wait([process.sentinel for process in running], timeout=0.1)
        for process, (path, folder, start) in list(running.items()):
            seconds = time.monotonic() - start
            if seconds > LIMIT_SECONDS:
                process.kill()
            if not process.is_alive():
                del running[process]
                shutil.rmtree(folder, ignore_errors=True)
                verdict = "FAILED" if process.exitcode else "ok"
                print(f"{verdict:6}{seconds:4.0f} s  {path.relative_to(ROOT)}", flush=True)
                failed += [path] * bool(process.exitcode)
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    everything = (p for p in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in p.parts)
    paths = [path.resolve() for path in options.paths or sorted(everything) if code_of(path)]
    startup = str(ROOT / "tools/startup")  # for the kernels, as under `make test`
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))
    failed = []
    for stage, modules in STAGES.items():
        for module in () if options.store else modules:
            import_module(module)
        chosen = [path for path in paths if stage_of(path) == stage]
        failed += run_all(chosen, options.jobs, options.store)
    print(f"notebooks: {len(paths) - len(failed)} passed, {len(failed)} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
