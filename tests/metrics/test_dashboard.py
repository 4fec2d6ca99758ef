import io
import math
import subprocess
import sys
import time
from base64 import b64decode

import ipywidgets
import numpy as np
import pytest
from PIL import Image

from dtrain_nb.notebook.curves import Store
from dtrain_nb.notebook.dashboard import Dashboard

WIDGET = "application/vnd.jupyter.widget-view+json"


def make(background=False, request=lambda name: True):
    shown = []
    return Dashboard(request, background, lambda data, _: shown.append(data), Store()), shown


def picture(colour):
    data = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(data, "PNG")
    return data.getvalue()


def has_colour(bundle, colour):
    pixels = np.asarray(Image.open(io.BytesIO(b64decode(bundle["image/png"]))))
    return (pixels == colour).all(-1).any()


def test_the_widget_comes_with_a_static_form_which_alone_remains():
    before = len(ipywidgets.widgets.widget._instances)
    dashboard, shown = make(background=True)
    dashboard.add(0, {"step": 5, "total_steps": 10, "numbers": {"loss": 1.0, "step_time": 2.0}})
    dashboard.tick()
    assert {WIDGET, "text/html", "image/png"} <= set(shown[0])
    assert "Step 5 of 10 · 00:10 left" in shown[0]["text/html"]
    dashboard.finish(None)
    assert WIDGET not in shown[-1] and "stopped after" in shown[-1]["text/plain"]
    assert has_colour(shown[-1], (0x1F, 0x6F, 0xB4))
    assert len(ipywidgets.widgets.widget._instances) == before


def test_a_resumed_run_with_nothing_left_to_do_shows_its_step_and_curve():
    dashboard, shown = make()
    dashboard.add(0, {"restore": "loss", "values": [3.0, 2.0, 1.0]})
    dashboard.finish(None)
    assert shown[-1]["text/plain"].startswith("Step 3 · done")
    assert has_colour(shown[-1], (0x1F, 0x6F, 0xB4))


def test_an_interrupt_is_no_failure():
    dashboard, shown = make()
    dashboard.add(0, {"step": 1, "numbers": {"loss": 1.0}})
    dashboard.finish(KeyboardInterrupt())
    assert "stopped after" in shown[-1]["text/plain"]


def test_buttons_send_requests_and_say_when_nothing_takes_them():
    sent = []
    dashboard, _ = make(True, lambda name: sent.append(name) or name == "stop")
    panel = dashboard._panel
    panel.buttons["save"].click()
    assert "checkpoint_dir" in panel.note.value
    panel.buttons["stop"].click()
    assert sent == ["save", "stop"] and panel.note.value == "Stopping."
    dashboard.finish(None)


def test_a_later_cell_draws_only_what_it_logs():
    store, shown = Store(), []
    for step, numbers in enumerate([{"loss": 1.0, "lr": 1.0}, {"loss": 0.5}]):
        dashboard = Dashboard(print, False, lambda data, _: shown.append(data), store)
        dashboard.add(0, {"step": step, "numbers": numbers})
        dashboard.finish(None)
    assert 'alt="Curves of loss"' in shown[-1]["text/html"]
    assert store.as_dict()["loss"]["value"] == [1.0, 0.5]


def test_names_stay_text():
    dashboard, shown = make()
    name = '"><script>$\\bad{$'
    numbers = {f"{name}{i}": 1.0 for i in range(13)} | {f"{name}_per_second": 1.0}
    device = {"name": name, "used": 1, "peak": 1, "total": 1}
    pictures = {name: [picture("red")]}
    dashboard.add(0, {"step": 1, "numbers": numbers, "pictures": pictures, "device": device})
    dashboard.finish(ValueError())
    html = shown[-1]["text/html"]
    assert "<script" not in html and "&lt;script&gt;$\\bad{$12 1" in html and "failed" in html


@pytest.mark.filterwarnings("error")
def test_numbers_that_are_not_finite_are_marked():
    dashboard, shown = make()
    for step, value in enumerate([0.0, math.nan, math.inf, -1.7e308]):
        numbers = {"loss": value, "norm": math.nan, "step_time": value, "x_per_second": value}
        dashboard.add(0, {"step": step, "total_steps": 9, "numbers": numbers})
    dashboard.finish(None)
    assert has_colour(shown[-1], (0xD6, 0x27, 0x28))


def test_the_latest_pictures_of_all_ranks_are_shown_once():
    dashboard, shown = make()
    for rank, step, colour in [(0, 1, "black"), (0, 2, "red"), (1, 2, "red"), (2, 2, "blue")]:
        dashboard.add(rank, {"step": step, "numbers": {}, "pictures": {"art": [picture(colour)]}})
    dashboard.finish(None)
    assert "art at step 2" in shown[-1]["text/html"] and shown[-1]["text/html"].count("<img") == 2


def test_100_000_steps_send_little_and_seldom(monkeypatch):
    dashboard, shown = make()
    draws, draw = [], dashboard._plot.draw
    monkeypatch.setattr(dashboard._plot, "draw", lambda curves: draws.append(1) or draw(curves))
    began = time.monotonic()
    for step in range(1, 100_001):
        dashboard.add(0, {"step": step, "numbers": {"loss": math.sin(step), "lr": 1e-3}})
        if step % 100 == 0:
            dashboard.tick()
    assert len(draws) <= 1 + time.monotonic() - began
    dashboard.finish(None)
    assert "Step 100,000" in shown[-1]["text/plain"] and len(shown[-1]["text/html"]) < 100_000


def test_the_kernel_side_needs_no_torch():
    code = """
import sys
from dtrain_nb.notebook.dashboard import Dashboard
assert not {"matplotlib", "ipywidgets", "numpy"} & set(sys.modules)
dashboard = Dashboard(print, True, lambda data, metadata: None)
dashboard.add(0, {"step": 1, "numbers": {"loss": 1.0}})
dashboard.finish(None)
assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
