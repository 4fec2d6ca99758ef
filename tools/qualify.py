"""Qualify a card: the GPU tests in parallel, then the headline benchmarks beside their peers.

Each result is appended to a folder as it comes, and the next call goes on with the rest. Another
card, torch or source gets a folder of its own.
"""

import argparse
import hashlib
import json
import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import psutil
import pytest
import torch

ROOT = Path(__file__).parents[1]
DONE = "passed", "skipped", "imported"


class Journal:
    """Results by name, a line of JSON for each. The last line with a name holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def read(self) -> dict[str, dict[str, Any]]:
        *lines, _ = self.path.read_text().split("\n")  # the last may be on its way
        return {record["name"]: record for record in map(json.loads, lines)}

    def add(self, name: str, outcome: str, **details: Any) -> None:
        with self.path.open("ab", buffering=0) as file:  # one write, among several processes
            file.write(f"{json.dumps({'name': name, 'outcome': outcome, **details})}\n".encode())

    def remaining(self, names: list[str]) -> list[str]:
        """Those not done. What failed or never ended comes last, so that it holds up nothing."""
        known = self.read()
        for name in names:
            if name not in known:
                self.add(name, "waiting")
        outcomes = {name: record["outcome"] for name, record in self.read().items()}
        left = [name for name in names if outcomes[name] not in DONE]
        return sorted(left, key=lambda name: outcomes[name] != "waiting")


class Share:
    """A pytest plugin that runs every `count`th test, and records it."""

    def __init__(self, folder: Path, index: int, count: int) -> None:
        self.journal, self.mine = Journal(folder / "tests.jsonl"), slice(index, None, count)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.journal.add(report.nodeid, "failed", report=report.longreprtext)
        elif report.nodeid in self.journal.read():  # it failed to import in an earlier call
            self.journal.add(report.nodeid, "imported")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_name = {item.nodeid: item for item in items[self.mine]}
        items[:] = map(by_name.__getitem__, self.journal.remaining(list(by_name)))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.journal.add(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed or report.when == "call":
            details = {"seconds": round(report.duration, 1), "report": report.longreprtext}
            self.journal.add(report.nodeid, report.outcome, **details)


def run_share(folder: Path, index: int, count: int) -> int:
    plugin = Share(folder, index, count)
    options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main(["-m", "gpu", *options], [plugin])
    has_run = status in (0, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    return 0 if has_run else status


def run_benchmarks(folder: Path, toy: bool) -> int:
    from benchmarks import gpu_language, gpu_qwen_image
    from benchmarks.report import Row, report
    from benchmarks.workloads import alone

    journal, figures = Journal(folder / "benchmarks.jsonl"), Journal(folder / "figures.jsonl")

    def measure(function: Any, *args: Any, **options: Any) -> Any:
        words = [getattr(each, "__name__", each) for each in (function, *args)]
        name = f"{function.__module__} {words} {options}"
        if name not in figures.read():
            figures.add(name, "passed", value=alone(function, *args, **options))
        return figures.read()[name]["value"]

    modules = {"gpu_qwen_image": gpu_qwen_image, "gpu_language": gpu_language}
    lists = [
        [(f"{name} {index}", each) for index, each in enumerate(module.comparisons(measure, toy))]
        for name, module in modules.items()
    ]
    comparisons = dict(filter(None, chain(*zip_longest(*lists))))
    for name in journal.remaining(list(comparisons)):
        journal.add(name, "unfinished")
        try:
            rows = comparisons[name]()
        except Exception:
            journal.add(name, "failed", report=traceback.format_exc())
            continue
        journal.add(name, "passed", rows=list(map(asdict, rows)), report="\n".join(map(str, rows)))
        stem = name.split()[0]
        records = [record for key, record in journal.read().items() if key.startswith(stem)]
        if not toy:
            rows = [Row(**row) for record in records for row in record.get("rows", [])]
            report(stem, rows, modules[stem].method(), "cuda")
    return 0


def run_parts(parts: list[str], folder: Path, deadline: float) -> bool:
    """Run each part in a process, until `deadline`. Returns whether they all ended in time."""
    processes = []
    for part in parts:
        with (folder / f"{part.replace('/', '-of-')}.log").open("a") as log:
            command = [sys.executable, "-um", "tools.qualify", *sys.argv[1:], "--part", part]
            threads = {} if part == "benchmarks" else {"OMP_NUM_THREADS": "1"}
            options = {"env": os.environ | threads, "stdout": log, "stderr": log}
            processes.append(psutil.Popen([*command, "--folder", folder], **options))
    try:
        psutil.wait_procs(processes, timeout=max(deadline - time.monotonic(), 0))
    finally:
        late = [process for process in processes if process.is_running()]
        victims = [each for process in late for each in (process, *process.children(True))]
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        psutil.wait_procs(victims, timeout=5)  # until they have left the card
    journal = Journal(folder / "processes.jsonl")
    for part, process in zip(parts, processes, strict=True):
        if process not in late:
            outcome = "failed" if process.returncode else "passed"
            journal.add(part, outcome, report=f"exit code {process.returncode}: see its log")
    return not late


def folder_name() -> str:
    digest = hashlib.sha256()
    for name in "dtrain_nb", "tests", "benchmarks":
        for path in sorted((ROOT / name).rglob("*.py")):
            digest.update(path.read_bytes())
    card = torch.cuda.get_device_name().replace(" ", "-")
    return f"{card}-torch{version('torch')}-{digest.hexdigest()[:8]}"


def summarize(folder: Path) -> bool:
    """Print what has come of all calls. Returns whether everything is done, and has passed."""
    is_complete = True
    for kind in "processes", "tests", "benchmarks":
        records = Journal(folder / f"{kind}.jsonl").read().values()
        outcomes = [record["outcome"] for record in records]
        counts = [f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes)]
        print(f"\n{kind.title()}: {', '.join(counts) or 'not begun'}")
        for record in records:
            if record["outcome"] in ("failed", "unfinished"):
                last_line = record.get("report", "").strip().rpartition("\n")[2]
                print(f"{record['outcome'].upper()} {record['name']} {last_line}")
            elif "rows" in record:
                print(record["report"])
        is_complete &= "passed" in outcomes and set(outcomes) <= set(DONE)
    print(f"\nDetails are in {folder}.", "" if is_complete else "Run this again for the rest.")
    return is_complete


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="out/gpu")
    parser.add_argument("--seconds", type=float, default=520, help="when to stop")
    parser.add_argument("--toy", action="store_true", help="tiny models, for a simulated card")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part == "benchmarks":
        return run_benchmarks(args.folder, args.toy)
    if args.part:
        return run_share(args.folder, *map(int, args.part.removeprefix("tests-").split("/")))
    if not torch.cuda.device_count():
        sys.exit(f"{sys.executable} finds no CUDA device. Name another with make gpu PYTHON=...")

    folder, deadline = args.out.resolve() / folder_name(), started + args.seconds
    folder.mkdir(parents=True, exist_ok=True)
    # A share keeps up to ten ranks, each with a context on the card.
    gib = torch.cuda.get_device_properties(0).total_memory >> 30
    count = max(1, min(gib // 12, max(2, len(psutil.Process().cpu_affinity()) // 3)))
    shares = [f"tests-{index}/{count}" for index in range(count)]
    print(f"Running for at most {args.seconds:.0f} s, with results in {folder}", flush=True)
    tested = run_parts(shares, folder, started + args.seconds / 2)
    if run_parts(["benchmarks"], folder, deadline) and not tested:
        run_parts(shares, folder, deadline)
    return int(not summarize(folder))


if __name__ == "__main__":
    sys.exit(main())
