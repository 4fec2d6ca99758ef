"""Runs ruff on the notebooks, `%%distributed` cells included. With --fix, applies its changes.

ruff skips a cell that starts with a magic it doesn't know, so it gets copies in which that line is
a comment.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
MAGIC = re.compile(r"\A(?=%%(distributed|rank)\b)")
DISGUISE = "# cell magic: "
GIVEN = ["rank", "world_size", "device", "torch", "dist"]


def notebooks() -> list[Path]:
    return sorted(p for p in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in p.parts)


def copy(source: Path, target: Path, pattern: re.Pattern[str], replacement: str) -> bool:
    """Copy a notebook with its cells' first lines changed, and say whether any was."""
    notebook, changed = json.loads(source.read_text(encoding="utf-8")), 0
    for cell in notebook["cells"]:
        text, count = pattern.subn(replacement, "".join(cell["source"]))
        cell["source"], changed = text.splitlines(keepends=True), changed + count
    target.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False)
    target.write_text(text + "\n", encoding="utf-8")
    return bool(changed)


def main(fix: bool) -> int:
    with TemporaryDirectory() as folder:
        shutil.copy(ROOT / "pyproject.toml", folder)
        copies = {path: Path(folder, path.relative_to(ROOT)) for path in notebooks()}
        with_ranks = {p for path, p in copies.items() if copy(path, p, MAGIC, DISGUISE)}
        check = ["check", "--config", "lint.exclude=[]", *["--fix"] * fix]
        # A cell on the ranks imports again what only the kernel, or earlier ranks, imported.
        on_ranks = ["--config", f"builtins={GIVEN}", "--ignore", "F811"]
        commands = [
            *[["format", "nbs"]] * fix,  # first too, or long lines would count as errors
            [*check, *(set(copies.values()) - with_ranks)],
            [*check, *on_ranks, *with_ranks],
            ["format", *["--check"] * (not fix), "nbs"],
        ]
        ruff = [sys.executable, "-m", "ruff"]
        codes = [subprocess.run([*ruff, *command], cwd=folder).returncode for command in commands]
        for path, changed in copies.items() if fix else ():
            copy(changed, path, re.compile(rf"\A{DISGUISE}(?=%%)"), "")
    return max(codes)


if __name__ == "__main__":
    sys.exit(main(fix="--fix" in sys.argv))
