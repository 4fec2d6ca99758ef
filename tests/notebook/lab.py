"""JupyterLab on a server of its own, driven in Chromium as a user drives it.

Screenshots go to the folder in SCREENSHOTS, if that is set.
"""

import io
import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import nbformat
import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.kernel import PATIENCE, eventually

ROOT = Path(__file__).parents[2]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PANEL = "window.jupyterapp.shell.currentWidget"
CONFIG = {  # Nothing here may reach for the network.
    "LabApp": {
        "open_browser": False,
        "expose_app_in_browser": True,
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    },
    "LanguageServerManager": {"autodetect": False},
    "ServerApp": {"tornado_settings": {"page_config_data": {"buildAvailable": False}}},
}
if not version("jupyterlab").startswith("3."):
    CONFIG["LabApp"]["extension_manager"] = "readonly"


def read_json(path):
    try:
        return json.loads(path.read_text())
    except ValueError:  # it is being written
        return None


class Lab:
    """One page with the notebook `run.ipynb`."""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    def command(self, name, **arguments):
        script = "([name, args]) => window.jupyterapp.commands.execute(name, args).then(() => {})"
        self.page.evaluate(script, [name, arguments])

    def wait_until_idle(self):
        status = "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus"
        self.page.wait_for_function(f"{status} == 'idle'", polling=100)

    def output(self, index):
        """The output area of a cell of the notebook in front."""
        notebook = self.page.locator(".jp-NotebookPanel:visible")
        return notebook.locator(".jp-CodeCell .jp-Cell-outputArea").nth(index)

    def clear(self):
        """Delete all cells, which leaves an empty one."""
        self.command("notebook:select-all")
        self.command("notebook:delete-cell")
        self.page.wait_for_function(f"{PANEL}.content.widgets.length == 1", polling=50)

    def run(self, code):
        """Start `code` in the last cell, add an empty one, and return the output area."""
        index = self.page.evaluate(f"{PANEL}.content.widgets.length") - 1
        self.page.evaluate(f"{PANEL}.content.activeCellIndex = {index}")
        write = f"code => {PANEL}.content.activeCell.model.sharedModel.setSource(code)"
        self.page.evaluate(write, textwrap.dedent(code).strip())
        self.command("notebook:insert-cell-below")
        self.run_again(index)
        return self.output(index)

    def run_again(self, index):
        self.page.evaluate(f"{PANEL}.content.activeCellIndex = {index}")
        self.page.evaluate("() => { window.jupyterapp.commands.execute('notebook:run-cell') }")

    def save(self):
        """Save the notebook, and return its file's content."""
        self.page.evaluate(f"{PANEL}.context.save()")
        return read_json(self.folder / "run.ipynb")

    def reopen(self, path, **options):
        """Close the notebook in front, which leaves its kernel running, and open `path`."""
        self.page.evaluate(f"{PANEL}.dispose()")
        self.command("docmanager:open", path=path, **options)
        self.page.wait_for_function(f"{PANEL}?.context.path == '{path}' && {PANEL}.isRevealed")

    def pixels(self, part):
        """`part` in grey, as it is on the screen. It may be replaced meanwhile."""
        shot = self.page.screenshot(clip=eventually(part.bounding_box))
        return np.asarray(Image.open(io.BytesIO(shot)).convert("L"))

    def screenshot(self, name, part=None):
        if folder := os.environ.get("SCREENSHOTS"):
            (part or self.page).screenshot(path=Path(folder, f"{name}.png"))


def write_empty_notebook(path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, path)


@contextmanager
def _server(folder):
    write_empty_notebook(folder / "run.ipynb")
    home, token = folder / ".jupyter", secrets.token_hex(16)
    settings = home / "lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    shutil.copytree(ROOT / "labextension", home / "labextensions/dtrain_nb")  # as pip installs it
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    env = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(ROOT)}
    (home / "jupyter_config.json").write_text(json.dumps(CONFIG))
    command = [sys.executable, "-m", "jupyterlab", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env) as server:
        try:
            record = eventually(lambda: next(map(read_json, home.glob("jpserver-*.json")), None))
            yield f"http://127.0.0.1:{record['port']}/lab/tree/run.ipynb?token={token}"
        finally:
            server.terminate()


@contextmanager
def open_lab(folder, **options):
    """A `Lab` whose kernel is ready. `options` are those of playwright's page."""
    assert CHROMIUM, "this needs chromium on the PATH"
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    quiet += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with _server(folder) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
        size = {"width": 1400, "height": 1800}
        page = browser.new_page(viewport=size, reduced_motion="reduce", **options)
        page.set_default_timeout(1000 * PATIENCE)
        expect.set_options(timeout=1000 * PATIENCE)
        page.on("dialog", lambda dialog: dialog.accept())  # a reload asks about unsaved changes
        page.goto(address)
        lab = Lab(page, folder)
        lab.wait_until_idle()
        yield lab
        browser.close()
