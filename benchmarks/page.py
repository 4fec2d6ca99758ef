"""Draws the stored results, for nbs/guide/performance.ipynb."""

import ast
import json
from pathlib import Path

import matplotlib.pyplot as plt
from IPython.display import Markdown, display

from benchmarks.report import RESULTS, Row


def benchmarks() -> dict[str, str]:
    """Each benchmark's name, and the first line of its description."""
    sources = {path.stem: path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))}
    return {
        name: ast.get_docstring(ast.parse(source)).splitlines()[0]
        for name, source in sources.items()
        if "from benchmarks.report import" in source and " report(" in source and name != "page"
    }


def verdict(row: Row) -> str:
    if row.target is None:
        return ""
    return f"{row.target:.3g}, {'met' if row.ratio >= row.target else '**missed**'}"


def figure(value: float, unit: str) -> str:
    if unit == "s" and value < 0.1:
        return figure(1000 * value, "ms")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def table(rows: list[Row]) -> str:
    lines = ["| What | dtrain_nb | Peer | Its figure | Ratio | Target |", "|----|--|---|--|-|--|"]
    for row in rows:
        figures = f"{figure(row.ours, row.unit)} | {row.peer_name} | {figure(row.peer, row.unit)}"
        lines.append(f"| {row.what} | {figures} | {row.ratio:.3g} | {verdict(row)} |")
    return "\n".join(lines)


def plot(rows: list[Row]) -> None:
    rows = [row for row in reversed(rows) if row.ours and row.peer]
    _, axis = plt.subplots(figsize=(9, 0.7 + 0.28 * len(rows)), dpi=80, layout="constrained")
    places = range(len(rows))
    axis.barh(places, [row.ratio - 1 for row in rows], left=1, height=0.6)
    targets = [(row.target, place) for place, row in enumerate(rows) if row.target]
    if targets:
        axis.plot(*zip(*targets, strict=True), "k|", markersize=14)
    axis.axvline(1, color="grey", linewidth=0.8)
    axis.set_yticks(places, [f"{row.what}, vs {row.peer_name}" for row in rows], fontsize=8)
    axis.set_xlabel("ratio to the peer; a black mark is the target")
    if max(row.ratio for row in rows) > 10:
        axis.set_xscale("log")
    plt.show()


def show() -> None:
    missing = []
    for name, description in benchmarks().items():
        path = RESULTS / f"{name}.json"
        if not path.exists():
            missing.append(f"- `{name}`: {description}")
            continue
        record = json.loads(path.read_text())
        rows = [Row(**row) for row in record["rows"]]
        method = f"{record['method']} On {record['hardware']}, with torch {record['torch']}."
        display(Markdown(f"## `{name}`\n\n{description}\n\n{table(rows)}\n\n{method}"))
        plot(rows)
    if missing:
        display(
            Markdown(
                "## Not measured\n\nThese need a GPU, and have not been run on one.\n\n"
                + "\n".join(missing)
            )
        )
