import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_sdist_is_complete(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "_docs", "_proc", "build", "*.egg-info")
    )
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        (entry_points,) = (wheel.read(name) for name in names if name.endswith("entry_points.txt"))
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "dtrain_nb").rglob("*.py")}
    shipped = {name for name in names if ".dist-info/" not in name}
    extension = {name for name in shipped if "/share/jupyter/labextensions/dtrain_nb/" in name}
    assert {Path(name).name for name in extension} == {"package.json", "remoteEntry.js"}
    assert shipped - extension == modules | {"dtrain_nb/py.typed", "dtrain_nb/quickstart.ipynb"}
    assert b"dtrain = dtrain_nb.cli.main:main" in entry_points
