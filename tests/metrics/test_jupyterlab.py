"""The dashboard as a user meets it: in JupyterLab, in a browser.

Screenshots go to the folder in SCREENSHOTS, if that is set.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    not CHROMIUM and os.environ.get("CI") != "true", reason="needs chromium on the PATH"
)

TRAIN = """%%distributed --background
import time
from dtrain_nb import FSDPConfig, Trainer, fsdp_wrapper, log, make_loader

model = fsdp_wrapper(torch.nn.Linear(8, 1), FSDPConfig(mixed_precision_dtype=None))
rows = [{"x": x} for x in torch.linspace(-9, 9, 512).sin().view(64, 8)]
log(0, samples=torch.rand(2, 3, 8, 8))

def loss_fn(model, batch):
    time.sleep(0.1)
    return (model(batch["x"]) - 1).square().mean()

optimizer = torch.optim.AdamW(model.parameters(), 0.02)
trainer = Trainer(model, optimizer, loss_fn, make_loader(rows, 8), checkpoint_dir="saved")
history = trainer.fit(5000)"""
CHECK = """%dist_wait
%dist_pull history
metrics = %dist_metrics
print("same curve:", metrics["loss"]["value"] == history["loss"])"""
LOCAL = """from dtrain_nb import log
for step in range(1, 31):
    log(step, score=step**0.5, total_steps=30)"""
CELLS = ["%load_ext dtrain_nb\n%dist_init -n 2 --device cpu", TRAIN, CHECK, LOCAL]


def wait_for(find, page=None):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
        page.wait_for_timeout(100) if page else time.sleep(0.1)
    return found


def read_json(path):
    try:
        return json.loads(path.read_text())
    except ValueError:  # it is being written
        return None


@pytest.fixture
def address(tmp_path):
    """Of a notebook with `CELLS`, on a server of its own."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in CELLS])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "run.ipynb")
    home, token = tmp_path / ".jupyter", secrets.token_hex(16)
    env = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    # Nothing here may reach for the network.
    command += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LanguageServerManager.autodetect=False"]
    command += ["--ServerApp.tornado_settings={'page_config_data': {'buildAvailable': False}}"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | env) as server:
        try:
            record = wait_for(lambda: next(map(read_json, home.glob("jpserver-*.json")), None))
            yield f"http://127.0.0.1:{record['port']}/lab/tree/run.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def page():
    assert CHROMIUM, "CI needs chromium on the PATH"
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    quiet += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
        page = browser.new_page(viewport={"width": 1400, "height": 1500}, reduced_motion="reduce")
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield page
        browser.close()


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def run_cells(page, *indices):
    for index in indices:
        page.evaluate(f"window.jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
        command(page, "notebook:run-cell")


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def saved_panel(page, path):
    """The dashboard's output as the notebook's file has it, after a save."""
    before = path.stat().st_mtime_ns
    command(page, "docmanager:save")
    saved = wait_for(lambda: path.stat().st_mtime_ns != before and read_json(path), page)
    outputs = [output.get("data", {}) for output in saved["cells"][1]["outputs"]]
    (panel,) = [data for data in outputs if "image/png" in data]
    return panel


def test_a_background_run_is_watched_saved_and_stopped(address, page, tmp_path):
    page.goto(address)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
    )
    cells = page.locator(".jp-CodeCell .jp-Cell-outputArea")
    training, checking, local = (cells.nth(i) for i in (1, 2, 3))
    run_cells(page, 0, 1)

    expect(training).to_contain_text("of 5,000")
    expect(training).to_contain_text("left")
    expect(training.locator("tbody tr")).to_have_count(2)
    expect(training.locator("img[alt=samples]")).to_have_count(4)
    curves = training.locator("img[alt^='Curves of loss']")
    expect(curves).not_to_have_attribute("src", curves.get_attribute("src"))

    assert not list(tmp_path.glob("saved/step-*"))
    training.get_by_role("button", name="Save").click()
    expect(training).to_contain_text("Saving after this step")
    wait_for(lambda: list(tmp_path.glob("saved/step-*/manifest.json")), page)
    screenshot(page, "running")
    assert "text/html" in saved_panel(page, tmp_path / "run.ipynb")

    training.get_by_role("button", name="Stop").click()
    expect(training).to_contain_text("stopped after")
    expect(training.get_by_role("button", name="Stop")).to_have_count(0)
    run_cells(page, 2, 3)
    expect(checking).to_contain_text("same curve: True")
    expect(local).to_contain_text("Step 30 of 30 · done")
    assert curves.evaluate("image => image.naturalWidth") > 0
    screenshot(page, "finished")
    panel = saved_panel(page, tmp_path / "run.ipynb")
    assert set(panel) == {"text/plain", "text/html", "image/png"}
