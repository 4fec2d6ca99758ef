import io
import math
import re
import socket
import subprocess
import sys
import time
import tracemalloc
from base64 import b64decode
from html import unescape
from types import SimpleNamespace

import ipywidgets
import numpy as np
import pytest
from PIL import Image, ImageColor

from dtrain_nb.metrics.store import Store
from dtrain_nb.notebook import chart
from dtrain_nb.notebook.dashboard import Dashboard
from dtrain_nb.notebook.panel import View
from dtrain_nb.pool.named.remote import Link
from tests.kernel import eventually

WIDGET = "application/vnd.jupyter.widget-view+json"
BLUE, ORANGE, RED = "#2f86d4", "#f08a24", "#e0393e"


class Watched(Dashboard):
    """A dashboard that keeps its outputs, as a notebook does."""

    def __init__(self, background=False, request=lambda name: True, store=None):
        self.outputs, self.store = {}, store or Store()
        super().__init__(request, background, self.keep, self.store)

    def keep(self, key, data, metadata):
        self.outputs[key] = data

    def log(self, step, rank=0, run=None, **numbers):
        self.add(rank, {"step": step, "numbers": numbers, "run": run})

    def ended(self, error=None):
        self.finish(error)
        return next(iter(self.outputs.values()))


def image(colour):
    data = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(data, "PNG")
    return data.getvalue()


def has_colour(bundle, colour):
    pixels = np.asarray(Image.open(io.BytesIO(b64decode(bundle["image/png"]))))
    return (pixels[..., :3] == ImageColor.getrgb(colour)).all(-1).any()


def test_the_widget_comes_with_a_static_form_which_alone_remains():
    dashboard = Watched(background=True)
    dashboard.add(0, {"step": 5, "total_steps": 10, "numbers": {"loss": 1.0, "step_time": 2.0}})
    dashboard.tick()
    still, live = dashboard.outputs.values()
    assert WIDGET in live and "image/png" in still
    assert "00:10 left" in dashboard._widget.parts["headline"].value
    assert "due to end at" in still["text/html"] and "dtrain-bar" in still["text/html"]
    still = dashboard.ended()
    assert all(WIDGET not in data for data in dashboard.outputs.values())
    assert "stopped after" in still["text/plain"] and "dtrain-bar" not in still["text/html"]
    assert has_colour(still, BLUE)


def test_widgets_of_ended_cells_do_not_pile_up():
    counts = []
    for _ in range(8):
        dashboard = Watched(background=True)
        dashboard.show_again()
        dashboard.finish(None)
        counts.append(len(ipywidgets.Widget.get_manager_state()["state"]))
    assert len(set(counts[4:])) == 1


def test_a_cell_that_logs_nothing_shows_nothing():
    dashboard = Watched(background=True)
    dashboard.tick()
    dashboard.finish(None)
    assert not dashboard.outputs and not dashboard.is_shown


def test_a_resumed_run_with_nothing_left_to_do_shows_its_step_and_curve():
    dashboard = Watched()
    dashboard.add(0, {"start": 3})
    curves = {"loss": {"step": [1, 2, 3], "value": [3.0, 2.0, 1.0]}}
    dashboard.add(0, {"restore": {"curves": curves}})
    still = dashboard.ended()
    assert still["text/plain"].startswith("Step 3 · done") and has_colour(still, BLUE)


def test_an_interrupt_is_no_failure():
    dashboard = Watched()
    dashboard.log(1, loss=1.0)
    assert "stopped after" in dashboard.ended(KeyboardInterrupt())["text/plain"]


@pytest.mark.parametrize("ending", ["detached", "failed"])
def test_leaving_a_named_pool_is_no_failure_unlike_losing_it(ending):
    dashboard = Watched()
    dashboard.log(1, loss=1.0)
    ours, keepers = socket.socketpair()
    with keepers:
        link = Link(ours, "night")
        link._unfinished.add(dashboard)
        if ending == "detached":
            link.detach()
    (still,) = eventually(lambda: list(dashboard.outputs.values()))
    assert f"{ending} after" in still["text/plain"]


def test_marks_of_two_runs_at_one_step_share_a_label():
    plot, steps = chart.Plot(), np.arange(3)
    lines = [chart.Line(steps, steps, c, marks=[(1, n)]) for c, n in [(BLUE, "1"), (ORANGE, "2")]]
    plot.draw(lines, View())
    assert [text.get_text() for text in plot._axes.texts] == ["1,2"]


def test_buttons_send_requests_and_say_when_nothing_takes_them():
    sent = []
    dashboard = Watched(True, lambda name: sent.append(name) or name == "stop")
    dashboard.show_again()
    notes = dashboard._widget.parts["notes"]
    presses = [("save", "checkpoint_dir"), ("stop", "Press Stop again"), ("stop", "Interrupting")]
    for count, (name, answer) in enumerate(presses, 1):
        dashboard._widget.buttons[name].click()
        eventually(lambda: len(sent) == count and answer in notes.value)  # noqa: B023
    assert sent == ["save", "stop", "stop"]
    assert "Interrupting" not in dashboard.ended()["text/html"]


def test_a_later_cell_draws_only_what_it_logs():
    store = Store()
    for step, numbers in enumerate([{"loss": 1.0, "lr": 1.0}, {"loss": 0.5}]):
        dashboard = Watched(store=store)
        dashboard.log(step, **numbers)
        html = dashboard.ended()["text/html"]
    assert "Curves of loss" in html and "Curves of lr" not in html
    assert store.as_dict()["loss"]["value"] == [1.0, 0.5]


def test_runs_share_a_chart_with_a_legend_and_their_marks():
    dashboard = Watched()
    for run, rate in [("slow", 0.9), ("fast", 0.5)]:
        dashboard.add(0, {"run": run, "start": 0})
        for step in range(1, 6):
            dashboard.log(step, run=run, loss=rate**step)
    dashboard.add(0, {"run": "fast", "mark": (3, "lr 0.1 → 0.01")})
    still = dashboard.ended()
    assert has_colour(still, BLUE) and has_colour(still, ORANGE)
    assert still["text/html"].count("Curves of") == 1
    for text in ("● slow", ">0.5905<", "● fast", ">0.03125<", "step 3: lr 0.1 → 0.01"):
        assert text in still["text/html"]


def test_tokens_and_mfu_go_into_the_headline():
    dashboard = Watched()
    dashboard.log(1, loss=1.0, tokens_per_second=1.0, mfu=0.0)  # its time is not known
    dashboard.log(2, loss=1.0, step_time=2.0, tokens_per_second=8192.0, mfu=0.415)
    still = dashboard.ended()
    assert still["text/plain"].endswith("2 s/step · 8,192 tokens/s · 41.5% MFU")
    assert still["text/html"].count("Curves of") == 1


def test_names_stay_text():
    dashboard = Watched()
    name = '"><script>$\\bad{$'
    numbers = {f"{name}{i}": 1.0 for i in range(13)} | {f"{name}_per_second": 1.0}
    device = {"name": name, "used": 1, "peak": 1, "total": 1}
    event = {"step": 1, "numbers": numbers, "pictures": {name: [image("red")]}, "device": device}
    event["samples"] = {name: {name: name, name * 2: image("red")}}
    dashboard.add(0, {"run": "other", "start": 0, "settings": {name: 0}})
    dashboard.log(1, run="other", **numbers)
    start = {"start": 0, "settings": {name: name}}
    news = [{"mark": (1, name)}, {"saved": (1, name)}, {"remote": (name, True)}, {"restart": name}]
    for more in (start, event, *news):
        dashboard.add(0, more | {"run": name})
    html = dashboard.ended(ValueError())["text/html"]
    assert "<script" not in html and "&lt;script&gt;$\\bad{$12 1" in html and "failed" in html


@pytest.mark.filterwarnings("error")
def test_numbers_that_are_not_finite_are_marked():
    dashboard = Watched()
    for step, value in enumerate([0.0, math.nan, math.inf, -1.7e308]):
        numbers = {"loss": value, "norm": math.nan, "step_time": value, "x_per_second": value}
        dashboard.add(0, {"step": step, "total_steps": 9, "numbers": numbers})
    assert has_colour(dashboard.ended(), RED)


def test_the_latest_images_of_all_ranks_are_shown_once():
    dashboard = Watched()
    for rank, step, colour in [(0, 1, "black"), (0, 2, "red"), (1, 2, "red"), (2, 2, "blue")]:
        dashboard.add(rank, {"step": step, "numbers": {}, "pictures": {"art": [image(colour)]}})
    html = dashboard.ended()["text/html"]
    assert "art at step 2" in html and html.count("<img") == 2


def test_each_prompt_is_followed_over_the_steps_whichever_rank_has_it():
    dashboard = Watched()
    for step in range(0, 101, 10):
        for rank, prompt in enumerate(["a cat", "a dog"]):
            samples = {"samples": {prompt: image((step, rank, 0))}}
            dashboard.add(rank, {"step": step, "numbers": {}, "samples": samples})
    html = dashboard.ended()["text/html"]
    assert html.count('alt="a cat"') == html.count('alt="a dog"') == 6
    assert html.count(">step 0<") == html.count(">step 100<") == 2


def controlled(dashboard):
    """End the cell with a user there, and return a function that sets one of its controls."""
    dashboard.finish(None, attended=True)
    controls = dashboard._widget.controls

    def choose(name, value):
        control = (
            controls.checkboxes[name] if name in controls.checkboxes else getattr(controls, name)
        )
        control.value = value
        dashboard._redraw()  # as the control's thread does too
        return next(iter(dashboard.outputs.values()))["text/html"]

    return choose


def pointed_at(html):
    return [unescape(text) for text in re.findall('data-values="([^"]*)"', html)]


def test_the_pointer_shows_logged_values_and_the_zoom_reaches_each_of_a_million_steps():
    dashboard, steps = Watched(), np.arange(1, 1_000_001)
    loss = np.random.default_rng(0).normal(2.3, 0.1, len(steps))
    loss[777_776] = 9.0
    curve = {"step": steps.tolist(), "value": loss.tolist()}
    dashboard.add(0, {"restore": {"curves": {"loss": curve}}})
    choose = controlled(dashboard)
    whole = choose("smoothing", "5%")
    assert len(whole) < 100_000 and sum(" to 9)" in text for text in pointed_at(whole)) == 1
    zoomed = choose("zoom", (777_770, 777_790))
    seen = set()
    for text in pointed_at(whole) + pointed_at(zoomed):
        value, step = re.match(r"loss (\S+) at step ([\d,]+)", text).groups()
        seen.add(int(step.replace(",", "")))
        assert float(value) == pytest.approx(loss[int(step.replace(",", "")) - 1], rel=1e-6)
    assert seen >= set(range(777_770, 777_791))
    assert "Curves of" not in choose("zoom", (0, 0)) and "Curves of" in choose("zoom", (0, 5))


@pytest.mark.parametrize("scale", ["auto", "linear", "log"])
@pytest.mark.parametrize(
    "values",
    [(0, 1.53e9), (2.302581, 2.302587), (-1.5e-12, -1.4e-12), (1e-9, 1e30), (3, 70), (7, 7)],
)
def test_axis_labels_are_whole_true_and_distinct(values, scale):
    plot = chart.Plot()
    line = chart.Line(np.array([1_234_567, 1_234_577]), np.array(values, float), BLUE)
    drawing = plot.draw([line], View(scale=scale))
    for axis in (plot._axes.xaxis, plot._axes.yaxis):
        ticks, labels = axis.get_ticklocs(), axis.get_ticklabels()
        shown = [float(label.get_text().replace(",", "")) for label in labels]
        assert len(set(shown)) == len(ticks) >= 2
        assert shown == pytest.approx(ticks, rel=1e-12, abs=np.diff(ticks).min() / 50)
        for box in (label.get_window_extent() for label in labels):
            assert box.x0 >= 0 and box.x1 <= drawing.image.width


def test_a_run_is_hidden_and_only_differing_settings_are_listed():
    dashboard = Watched()
    for run, lr in [("slow", 0.10001), ("fast", 0.10002)]:
        dashboard.add(0, {"run": run, "start": 0, "settings": {"lr": lr, "seed": 0}})
        for step, value in enumerate([math.nan, 0.5, 0.7], 1):
            dashboard.log(step, run=run, loss=lr * step, eval_loss=value)
    html = controlled(dashboard)("slow", False)
    assert html.count("Curves of") == 1 and "slow" not in pointed_at(html)[0]
    assert ">0.10001<" in html and "seed" not in html and html.count(">0.5 at step 2<") == 2
    assert not has_colour(next(iter(dashboard.outputs.values())), BLUE)


def test_an_ended_panel_never_draws_a_later_cells_curves():
    first = Watched()
    first.log(1, loss=1.0)
    choose = controlled(first)
    Watched(store=first.store).log(1, loss=7.0)
    assert set(pointed_at(choose("scale", "log"))) == {"loss 1 at step 1"}
    assert all(WIDGET not in data for data in first.outputs.values())


def test_the_remote_stores_state_and_a_stop_stay_in_the_final_output():
    dashboard = Watched()
    dashboard.log(3, loss=1.0)
    for event in [
        {"remote": ("copying", False)},
        {"remote": ("no route", True)},
        {"stopped": True},
    ]:
        dashboard.add(0, event)
    html = dashboard.ended()["text/html"]
    assert f'{RED}">no route' in html and "copying" not in html and "stopped after" in html


def test_a_replay_gives_a_new_kernel_the_same_panel():
    old, new = Watched(), Watched()
    old.add(0, {"run": "a", "start": 0, "settings": {"lr": 1}})
    old.add(0, {"run": "a", "step": 1, "numbers": {"loss": 1}, "samples": {"text": {"": "hi"}}})
    old.add(0, {"saved": (1, "here")})
    html = old.ended()["text/html"]
    for _ in range(2):
        new.add(*old.store.replay()[0])
    assert new.ended()["text/html"].replace(new._id, old._id) == html


def test_100_000_steps_send_little_and_seldom(monkeypatch):
    dashboard = Watched()
    draws, draw = [], chart.Plot.draw
    monkeypatch.setattr(chart.Plot, "draw", lambda *args: draws.append(1) or draw(*args))
    began = time.monotonic()
    for step in range(1, 100_001):
        dashboard.log(step, loss=math.sin(step))
        if step % 100 == 0:
            dashboard.tick()
    assert len(draws) <= 1 + time.monotonic() - began
    still = dashboard.ended()
    assert "Step 100,000" in still["text/plain"] and len(still["text/html"]) < 100_000


def test_an_old_run_is_sent_once_a_minute(monkeypatch):
    now, stills = [0.0], []
    clock = SimpleNamespace(**vars(time) | {"monotonic": lambda: now[0]})
    monkeypatch.setattr("dtrain_nb.notebook.dashboard.time", clock)
    dashboard = Dashboard(print, True, lambda key, data, _: stills.append(now[0]), Store())
    for now[0] in [2, *range(3600, 3780)]:
        dashboard.add(0, {"step": now[0], "numbers": {}})
        dashboard.tick()
    assert [when for when in stills if when > 2] == [3600, 3660, 3720]
    dashboard.finish(None)


def test_a_step_of_512_ranks_is_kept_as_one_number_and_the_straggler_is_listed():
    dashboard = Watched()

    def train(steps):
        for step in steps:
            for rank in range(512):
                dashboard.log(step, rank, loss=rank / 511, step_time=1.0 + (rank == 300))
        # Only what this test's calls hold: the threads of shared pools allocate meanwhile.
        ours = [tracemalloc.Filter(True, __file__, all_frames=True)]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)

    tracemalloc.start(25)
    try:
        train([1])  # the first filtering allocates its pattern
        before, after = train([2]), train(range(3, 13))
    finally:
        tracemalloc.stop()
    assert after - before < 10 * 512  # not a byte for each rank and step
    assert dashboard.store.as_dict()["loss"]["value"] == pytest.approx([0.5] * 12)
    html = dashboard.ended()["text/html"]
    assert ">300</td>" in html and html.count("<tr>") < 10


def test_the_kernel_side_needs_no_torch_and_updates_without_widgets():
    code = """
import sys, time
from dtrain_nb.notebook.dashboard import Dashboard
assert not {"matplotlib", "ipywidgets", "numpy"} & set(sys.modules)
sys.modules["ipywidgets"], shown = None, []
dashboard = Dashboard(print, True, lambda key, data, metadata: shown.append(data["text/plain"]))
for step in (1, 2):
    dashboard.add(0, {"step": step, "numbers": {"loss": 1.0}})
    while f"Step {step}" not in shown:
        dashboard.tick()
        time.sleep(0.05)
dashboard.finish(None)
assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
