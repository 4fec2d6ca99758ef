"""nbdev processors that finish the site's pages. pyproject.toml names them."""

import re
from importlib import import_module
from typing import Any

from nbdev.process import Processor
from nbdev.showdoc import show_doc

MODULES = re.compile(r"\b(collections|typing|pathlib|torch|dtrain_nb)(\.[a-z_0-9]+)*\.(?=[A-Z])")
# The classes whose instances users hold, by their folder and module.
HELD_BY_USERS = {
    "Checkpointer": "checkpoint.checkpointer",
    "EMA": "training.ema",
    "Layout": "attention.layout",
    "Loader": "data.loader",
    "MemoryPlan": "sharding.planner.planner",
    "ParityReport": "training.parity",
    "Pool": "pool.pool",
    "SequenceParallel": "attention.parallel",
    "Trainer": "training.trainer",
}


def describe(member: Any) -> str:
    if isinstance(member, property):  # which nbdev would show as a call
        return f"---\n\n#### {member.fget.__qualname__}\n\nRead-only. {member.__doc__}"
    return show_doc(member, title_level=4)._repr_markdown_()


def add_methods(cell: Any) -> None:
    """nbdev shows a class without its methods."""
    found = re.search(r"(?m)^show_doc\((\w+)\)$", cell.source)
    if found and found[1] in HELD_BY_USERS:
        owner = getattr(import_module(f"dtrain_nb.{HELD_BY_USERS[found[1]]}"), found[1])
        members = [member for name, member in vars(owner).items() if not name.startswith("_")]
        data = cell.outputs[0]["data"]
        data["text/markdown"] = "\n\n".join(
            ["".join(data["text/markdown"]), *map(describe, members)]
        )


def tidy_signatures(cell: Any) -> None:
    """Drop the modules' names from types, and source links: the project has no public address."""
    for output in cell.get("outputs") or () if "show_doc(" in cell.source else ():
        data = output.get("data", {})
        if "text/markdown" in data:
            text = re.sub(r"\[source\]\(.*?\)(\{.*?\})?", "", "".join(data["text/markdown"]))
            text = re.sub(r"(?s)```python.*?```", lambda code: MODULES.sub("", code[0]), text)
            data["text/markdown"] = text.splitlines(keepends=True)


class DropWidgets(Processor):
    """No page shows a live widget, and a stored one would load scripts from the web."""

    def end(self) -> None:
        self.nb.metadata.pop("widgets", None)
