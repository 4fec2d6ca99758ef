"""The demo replaces its own files, and no others."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell
from PIL import Image

from dtrain_nb.cli.main import main, quickstart_path


@pytest.mark.parametrize("name", ["samples.png", "quickstart.html"])
def test_a_file_of_the_users_is_not_replaced(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "not from an earlier demo" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_url_makes_no_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--out", "s3://bucket/demo"]) == 1
    assert "is a URL" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_an_earlier_demo_is_replaced(tmp_path, monkeypatch):
    notebook = nbformat.read(quickstart_path(), as_version=4)
    code = "import dtrain_nb, matplotlib.figure\nfigure = matplotlib.figure.Figure((1, 1))"
    notebook.cells[1:] = [new_code_cell(code)]
    nbformat.write(notebook, tmp_path / "short.ipynb")
    monkeypatch.setattr("dtrain_nb.cli.main.quickstart_path", lambda: tmp_path / "short.ipynb")
    for _ in range(2):
        assert main(["demo", "--out", str(tmp_path / "out")]) == 0
        assert Image.open(tmp_path / "out/samples.png").size == (120, 120)
        (tmp_path / "out/samples.png").write_text("stale")
