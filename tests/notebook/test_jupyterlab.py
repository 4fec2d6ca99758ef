"""The dashboard and the magics as a user meets them: in JupyterLab, in a browser.

The tests share one page and one pool, since each takes seconds to start.
"""

import json
import os
import re
import shutil
from contextlib import contextmanager

import ipykernel
import numpy as np
import pytest
from playwright.sync_api import expect

from dtrain_nb.notebook.chart import SCALE, WIDTH
from tests.kernel import eventually
from tests.notebook.lab import CHROMIUM, PANEL, open_lab, write_empty_notebook

pytestmark = pytest.mark.skipif(
    not CHROMIUM and os.environ.get("CI") != "true", reason="needs chromium on the PATH"
)

SETUP = """%%distributed
import os, time
from dtrain_nb import FSDPConfig, Trainer, fsdp_wrapper, log, make_loader

def loss_fn(model, batch):
    time.sleep(0.1)
    return (model(batch["x"]) - 1).square().mean()

def make_trainer(**options):
    torch.manual_seed(0)
    model = fsdp_wrapper(torch.nn.Linear(8, 1), FSDPConfig(mixed_precision_dtype=None))
    rows = [{"x": x} for x in torch.linspace(-9, 9, 512).sin().view(64, 8)]
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    return Trainer(model, optimizer, loss_fn, make_loader(rows, 8), **options)

print("ready")"""
ANSWERS_WHILE_BUSY = ipykernel.version_info >= (7,)  # older ones only during our magics
TALK = "callbacks=[lambda trainer: trainer.step % 5 or print('passed', trainer.step)]"


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.run("%load_ext dtrain_nb\n%dist_init -n 2 --device cpu")
        expect(lab.run(SETUP)).to_contain_text("ready")
        yield lab


@pytest.fixture
def lab(shared_lab, request):
    """An empty notebook, with idle ranks that have run `SETUP`."""
    shared_lab.clear()
    yield shared_lab
    shared_lab.screenshot(request.node.name)
    (shared_lab.folder / "go_on").touch()
    reset = "%dist_interrupt\n%dist_metrics --clear\nimport os\nos.remove('go_on')\nprint('clean')"
    expect(shared_lab.run(reset)).to_contain_text("clean")


def train(lab, options=""):
    """Start a long run in the background, and return its output area once it draws."""
    code = f"trainer = make_trainer({options})\nhistory = trainer.fit(5000)"
    output = lab.run(f"%%distributed --background\n{code}")
    expect(live(output).locator("img[alt='Curves of loss']")).to_be_visible()
    return output


def live(output):
    return output.locator(".dtrain-live")


def button(output, name):
    return output.get_by_role("button", name=name)


def expect_to_grow(part, word):
    """The last number after `word` in the text of `part` grows."""

    def latest():
        return max(map(int, re.findall(rf"{word} (\d+)", part.inner_text())), default=0)

    first = eventually(latest)
    eventually(lambda: latest() > first)


def expect_one_plot(output):
    plot = output.locator("img[alt='Curves of loss']:visible")
    expect(plot).to_have_count(1)
    expect(plot).to_have_js_property("naturalWidth", round(WIDTH * SCALE))
    return plot


def saved_still(lab, index):
    """The plain form of a cell's dashboard, as the notebook's file has it."""
    outputs = [output.get("data", {}) for output in lab.save()["cells"][index]["outputs"]]
    (still,) = [data for data in outputs if "image/png" in data]
    return {kind: "".join(lines) for kind, lines in still.items()}


def pointed_at(lab, output, share):
    """The text that shows when the pointer is at that `share` of the loss plot's width."""
    box = eventually(output.locator(".dtrain-values:visible").first.bounding_box)
    lab.page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2)
    text = """() => {
        const column = document.querySelector('.dtrain-values i:hover')
        return column ? getComputedStyle(column, '::after').content : ''}"""
    return lab.page.evaluate(text)


def menu(output, name):
    return live(output).locator(".widget-dropdown", has_text=name).locator("select")


def zoom(output, text):
    readout = live(output).locator(".dtrain-zoom .widget-readout")
    readout.fill(text)
    readout.press("Enter")


def block_the_kernel(lab):
    """Run an ordinary cell that lasts until the test ends, or until it writes the file `go_on`."""
    wait = "while not os.path.exists('go_on'):\n    time.sleep(0.05)"
    output = lab.run(f"import os, time\nprint('waiting', flush=True)\n{wait}\nprint('over')")
    expect(output).to_contain_text("waiting")
    return output


def test_a_background_run_is_watched_and_stopped(lab):
    training = train(lab)
    expect(live(training)).to_contain_text(re.compile("of 5,000.*left"))
    expect(live(training).locator("tbody tr")).to_have_count(2)
    plot = expect_one_plot(training)
    expect(plot).not_to_have_attribute("src", plot.get_attribute("src"))

    button(training, "Stop").click()
    expect(training).to_contain_text("stopped after")
    expect(button(training, "Stop")).to_have_count(0)
    expect_one_plot(training)
    checking = lab.run("""
        %dist_wait
        %dist_pull history
        metrics = %dist_metrics
        print("same curve:", metrics["loss"]["value"] == history["loss"])""")
    expect(checking).to_contain_text("same curve: True")
    assert set(saved_still(lab, 0)) == {"text/plain", "text/html", "image/png"}


@pytest.mark.parametrize("other", ["dist_wait", "ordinary"])
def test_save_and_stop_act_while_another_cell_runs(lab, other):
    if other == "ordinary" and not ANSWERS_WHILE_BUSY:
        pytest.skip("this kernel reads no messages while an ordinary cell runs")
    training = train(lab, f"checkpoint_dir='{other}'")
    waiting = block_the_kernel(lab) if other == "ordinary" else lab.run("%dist_wait\nprint('over')")
    lab.page.wait_for_function(f"{PANEL}.sessionContext.kernelDisplayStatus == 'busy'")

    button(training, "Save").click()
    expect(live(training)).to_contain_text("Saved step")
    step = re.search(r"Saved step (\d+)", live(training).text_content())[1]
    assert list(lab.folder.glob(f"{other}/step-*{step}/manifest.json"))
    expect(waiting).not_to_contain_text("over")
    button(training, "Stop").click()
    expect(training).to_contain_text("stopped after")


def test_a_failed_save_is_shown_and_the_next_one_works(lab):
    training = train(lab, "checkpoint_dir='flaky'")
    limit = "import resource as r\nr.setrlimit(r.RLIMIT_FSIZE, ({}, -1))\nprint('set')"
    expect(lab.run(f"%%distributed\n{limit.format(4096)}")).to_contain_text("set")
    button(training, "Save").click()
    expect(live(training)).to_contain_text(re.compile(r"was NOT saved: .*File too large"))
    expect(lab.run(f"%%distributed\n{limit.format(-1)}")).to_contain_text("set")
    button(training, "Save").click()
    expect(live(training)).to_contain_text("Saved step")
    button(training, "Stop").click()
    expect(training).to_contain_text("stopped after")
    assert len(list(lab.folder.glob("flaky/step-*/manifest.json"))) in (1, 2)


def test_a_reloaded_page_comes_back_live(lab):
    training = train(lab, TALK)
    lab.save()
    lab.page.reload()
    expect_to_grow(live(training), "Step")
    expect_to_grow(live(training), "passed")
    expect_one_plot(training)

    status = lab.run("%dist_status")
    expect(status).to_contain_text(re.compile(r"busy<cell \d+>, line \d+: "))
    expect(status).not_to_contain_text("<dynamic-code>")
    expect_to_grow(live(status), "Step")
    expect_to_grow(status.locator("[data-mime-type$=stdout]").last, "passed")
    button(training, "Stop").click()
    for output in (training, status):
        expect(output).to_contain_text("stopped after", use_inner_text=True)
        expect_one_plot(output)


def test_a_saved_run_shows_its_plot_with_no_kernel_and_is_live_when_reopened(lab):
    output = train(lab)
    expect(output.locator("img[alt='Curves of loss']")).to_have_count(2)  # the still has it too
    saved = lab.save()
    for name in ("no_kernel", "new_kernel"):
        shutil.copy(lab.folder / "run.ipynb", lab.folder / f"{name}.ipynb")
    saved["metadata"]["title"] = "With other content, the signature doesn't match"
    (lab.folder / "untrusted.ipynb").write_text(json.dumps(saved))
    dead_widget = {"no_kernel": "Loading widget", "new_kernel": "model not found", "untrusted": ""}
    try:
        for name, hidden in dead_widget.items():
            start = dict.fromkeys(["shouldStart", "canStart"], name == "new_kernel")
            lab.reopen(f"{name}.ipynb", kernelPreference=start)
            expect(output).to_contain_text(hidden)
            expect_one_plot(output)
            lab.screenshot(name)
            assert not re.search("widget|display:none", output.inner_text())
    finally:
        lab.reopen("run.ipynb")
    expect_to_grow(live(output), "Step")
    expect_one_plot(output)


def test_running_the_background_cell_again_keeps_its_dashboard(lab):
    training = train(lab, TALK)
    lab.run_again(0)
    expect(training).to_contain_text("still running")
    expect_to_grow(live(training), "Step")
    expect_to_grow(training.locator("[data-mime-type$=stdout]").last, "passed")
    button(training, "Stop").click()
    expect(training).to_contain_text("stopped after")
    expect_one_plot(training)


def test_the_toolbars_stop_names_the_magic_which_says_so_and_frees_the_ranks(lab):
    training = train(lab)
    lab.page.locator(".jp-NotebookPanel:visible [title^='Interrupt the kernel']").first.click()
    expect(training).to_contain_text("doesn't reach a background cell. Run %dist_interrupt")
    expect_to_grow(live(training), "Step")
    again = "get_ipython().run_cell_magic('distributed', '--background', 'print(6 * 7)')"
    output = lab.run(f"%dist_interrupt\n%dist_wait\n{again}\n%dist_wait")
    expect(output).to_contain_text(re.compile(r"It has stopped.*\] 42", re.DOTALL))


def test_a_cell_between_steps_is_marked_on_the_running_curve(lab):
    training = train(lab)
    change = "trainer.optimizer.param_groups[0]['lr'] = 0.005\nprint('lowered')"
    visit = lab.run(f"%%distributed\n{change}")
    expect(visit).to_contain_text("lowered")
    expect(live(training)).to_contain_text("lr 0.02 → 0.005")
    expect(training).not_to_contain_text("lowered")
    expect(visit.locator("img")).to_have_count(0)


def test_del_frees_a_model_and_repeated_output_is_explained(lab):
    output = lab.run("""
        %%distributed
        import gc, weakref
        gc.disable()
        trainer = make_trainer()
        model = trainer.model
        trainer.fit(1)
        gone = weakref.ref(model)
        del trainer, model
        print("freed:", gone() is None)
        gc.enable()""")
    expect(output).to_contain_text("freed: True")
    output = lab.run("""
        %%distributed
        while rank == 1 and not os.path.exists("go_on"):  # too late for its line to be merged
            time.sleep(0.05)
        print("the same")""")
    expect(output).to_contain_text("the same")
    (lab.folder / "go_on").touch()
    expect(output).to_contain_text("that another rank showed above")


def test_an_error_leaves_no_progress_bar(lab):
    output = lab.run("""
        %%distributed
        for step in range(1, 9):
            log(step, loss=1 / step, total_steps=100)
        while not os.path.exists("go_on"):
            time.sleep(0.05)
        raise ValueError("out of luck")""")
    expect(live(output).locator(".dtrain-bar")).to_be_visible()
    (lab.folder / "go_on").touch()
    expect(output).to_contain_text(re.compile("failed after.*ValueError: out of luck", re.DOTALL))
    expect(output.locator(".dtrain-bar")).to_have_count(0)


def test_a_sweep_gives_one_chart_and_a_short_summary(lab):
    output = lab.run("""
        %%distributed
        make_trainer(name="first").fit(3)
        trainer = make_trainer(name="second")
        trainer.fit(2)
        trainer.optimizer.param_groups[0]["lr"] = 0.005
        trainer.fit(8)""")
    expect(output).to_contain_text("Step 8 of 8 · done")
    lab.wait_until_idle()
    expect_one_plot(output)
    for text in ("● first", "● second", "step 2: lr 0.02 → 0.005"):
        expect(output).to_contain_text(text)
    assert len(output.locator(".jp-RenderedText").last.inner_text()) < 300
    runs = lab.run(
        "runs = %dist_metrics --runs\n{k: len(v['loss']['step']) for k, v in runs.items()}"
    )
    expect(runs).to_contain_text("{'first': 3, 'second': 8}")


def test_video_plays_and_text_stays_text(lab):
    output = lab.run("""
        %%distributed
        clip = torch.linspace(0, 1, 8).view(1, 8, 1, 1, 1).expand(1, 8, 3, 16, 16)
        log(1, samples={"a fade": clip}, answer="<b>$1 or $2</b>")""")
    expect(output).to_contain_text("done after")
    expect(output).to_contain_text("<b>$1 or $2</b>")
    video = output.locator("img[alt='a fade']:visible")
    first = lab.pixels(video).mean()
    eventually(lambda: abs(lab.pixels(video).mean() - first) > 20)


def test_each_ranks_batch_of_images_is_shown(lab):
    images = "torch.rand(2, 3, 8, 8) / (1 + rank)"  # equal ones would be shown once
    training = train(lab, f"callbacks=[lambda t: t.step > 1 or log(1, art={images})]")
    expect(live(training).locator("img[alt=art]")).to_have_count(4)


def test_an_ordinary_cell_has_a_dashboard_too(lab):
    output = lab.run("""
        from dtrain_nb import log
        for step in range(1, 31):
            log(step, loss=step**-0.5, total_steps=30)""")
    expect(output).to_contain_text("Step 30 of 30 · done")
    expect_one_plot(output)


SWEEP = """%%distributed
rows = [{"x": x} for x in torch.linspace(-5, 5, 64).cos().view(8, 8)]

def draw(trainer):
    if trainer.step % 2 == 0:
        log(trainer.step, art={"a ramp": torch.full((3, 8, 8), trainer.step / 10)})

for name, lr in [("<b>slow</b>", 0.02), ("fast", 0.1)]:
    options = {"eval_data": make_loader(rows, 8), "eval_every": 4, "callbacks": [draw]}
    trainer = make_trainer(name=name, checkpoint_dir=f"FOLDER/{lr}", **options)
    trainer.optimizer.param_groups[0]["lr"] = lr
    trainer.fit(8)"""


def test_a_finished_chart_is_read_with_its_controls_and_saved_as_it_is_seen(lab):
    output = lab.run(SWEEP.replace("FOLDER", "read"))
    expect(output).to_contain_text("Step 8 of 8 · done")
    lab.wait_until_idle()
    expect(output.locator("img[alt*='eval_loss']")).to_have_count(0)  # it is in the plot of loss
    table = live(output).locator(".dtrain-runs")
    expect(table).to_contain_text(re.compile(r"Best eval_loss.*lr.*<b>slow</b>.* at step 8.*0\.02"))
    assert re.search(r"fast: loss \S+ at step 8.*fast: eval_loss", pointed_at(lab, output, 0.99))
    lab.screenshot("controls", output)

    box, row = live(output).get_by_role("checkbox").first, table.locator("tbody tr").first
    assert 0 <= box.bounding_box()["y"] - row.bounding_box()["y"] < row.bounding_box()["height"] / 2
    box.uncheck()
    eventually(lambda: re.match('"loss', pointed_at(lab, output, 0.99)))
    zoom(output, "3 - 6")
    eventually(lambda: "at step 6" in pointed_at(lab, output, 0.99))
    menu(output, "Scale").select_option("log")
    menu(output, "Smoothing").select_option("20%")
    zoom(output, "0 - 8")
    expect(live(output)).to_contain_text("smoothed, log scale")
    slider = live(output).locator(".widget-slider", has_text="Samples at step")
    for step in (8, 6, 4):
        slider.locator(".noUi-handle, .ui-slider-handle").press("ArrowLeft")
        expect(slider.locator(".widget-readout")).to_have_text(str(step))
    expect(live(output).locator("img[alt='a ramp'] + div")).to_have_text(["step 4"])
    assert lab.pixels(live(output).locator("img[alt='a ramp']")).mean() == pytest.approx(102, abs=5)
    eventually(lambda: saved_still(lab, 0)["text/html"].count('alt="a ramp"') == 1)


def test_controls_answer_again_and_again_while_a_foreground_cell_runs(lab):
    output = lab.run("%%distributed\nmake_trainer().fit(5000)")
    scale = menu(output, "Scale")
    for _ in range(2):
        scale.select_option("log")
        expect(live(output)).to_contain_text("log scale")
        scale.select_option("linear")
        expect(live(output)).not_to_contain_text("log scale")
    lab.page.wait_for_function(f"{PANEL}.sessionContext.kernelDisplayStatus == 'busy'")
    lab.command("notebook:interrupt-kernel")
    expect(output).to_contain_text("stopped after")


def test_runs_from_disk_show_side_by_side_in_a_kernel_with_no_ranks(lab):
    expect(lab.run(SWEEP.replace("FOLDER", "disk"))).to_contain_text("fast · Step 8 of 8 · done")
    with another_kernel(lab, "yesterday.ipynb"):
        output = lab.run("from dtrain_nb import load_runs\nload_runs('disk')")
        expect(live(output)).to_contain_text(re.compile("2 runs.*<b>slow</b>.*0.02.*fast.*0.1"))
        expect(live(output).locator("img[alt='a ramp']")).to_have_count(8)
        lab.screenshot("load_runs", output)
        live(output).get_by_role("checkbox").last.uncheck()
        expect(live(output).locator("img[alt='a ramp']")).to_have_count(4)
        expect(lab.run("import sys\n'torch' in sys.modules")).to_contain_text("False")


def test_a_second_fit_and_a_sample_between_steps_show_the_whole_run(lab):
    first = lab.run("""
        %%distributed
        rows = [{"x": torch.ones(8)}] * 8
        trainer = make_trainer(eval_data=make_loader(rows, 8))
        trainer.fit(2)
        log(2, art={"a grey": torch.full((3, 8, 8), 0.5)})""")
    expect(first).to_contain_text("done after")
    training = lab.run("%%distributed --background\ntrainer.fit(5000)")
    expect(live(training)).to_contain_text("eval_loss (dashed)")
    expect(live(training).locator("img[alt='a grey']")).to_have_count(1)
    lab.run("%%distributed\nlog(trainer.step, answer='between two steps')")
    expect(live(training)).to_contain_text("between two steps")


def test_large_flat_and_long_named_curves_can_be_told_apart(lab):
    output = lab.run("""
        %%distributed
        prefix = "transformer_blocks.11.attention.to_out.weight/"
        for step in range(1, 41):
            values = {f"{prefix}mean": 3.825e7 * step, f"{prefix}max": -1e-12 * step}
            log(step, loss=2.302585 + 1e-7 * step, **values)""")
    expect(output).to_contain_text("done after")
    for title in ("weight/mean 1.53e+09", "weight/max -4e-11"):
        expect(output.get_by_text(title).locator("visible=true")).to_have_count(1)
    for plot in output.locator(".dtrain-plot:visible").all():
        pixels = lab.pixels(plot)
        assert np.ptp(pixels[:, 1:3]) < 10 < np.ptp(pixels[:, 3:30])  # no label reaches the edge


def test_after_a_reload_the_file_holds_what_the_screen_showed(lab):
    finish = "lambda t: os.path.exists('go_on') and t.stop()"
    code = f"make_trainer(callbacks=[{finish}]).fit(5000)\nprint('the last', 'words')"
    training = lab.run(f"%%distributed --background\n{code}")
    expect(training.locator("img[alt='Curves of loss']")).to_have_count(2)
    lab.save()
    lab.page.reload()
    expect_to_grow(live(training), "Step")
    (lab.folder / "go_on").touch()
    expect(live(training)).to_contain_text(re.compile("stopped after.*the last words", re.DOTALL))
    eventually(lambda: "stopped after" in saved_still(lab, 0)["text/plain"])
    still = saved_still(lab, 0)
    assert still["text/plain"].partition(" · ")[0] in live(training).inner_text()
    assert "the last words" in still["text/html"] and " left<" not in still["text/html"]


def test_status_shows_a_cell_that_was_waited_for(lab):
    lab.run("%%distributed --background\nmake_trainer().fit(3)")
    lab.run("%dist_wait")
    status = lab.run("%dist_status")
    expect(status).to_contain_text("idle")
    assert "Step 3 of 3 · done" in saved_still(lab, 2)["text/plain"]


def test_a_second_stop_interrupts_a_long_step(lab):
    stall = "lambda t: t.step < 3 or print('stalled', flush=True) or time.sleep(1000)"
    training = train(lab, f"callbacks=[{stall}]")
    expect(training).to_contain_text("stalled")
    button(training, "Stop").click()
    expect(live(training)).to_contain_text("Press Stop again")
    button(training, "Stop").click()
    expect(training).to_contain_text("stopped after")
    expect(lab.run("%%distributed\nprint(6 * 7)")).to_contain_text("42")


@pytest.mark.parametrize("condition", ["between_steps()", "True"])
def test_a_stopped_loop_is_neither_done_nor_a_failure(lab, condition):
    training = lab.run(f"""
        %%distributed --background
        from dtrain_nb import between_steps
        step = 0
        while {condition}:
            step += 1
            log(step, loss=1 / step)
            time.sleep(0.05)""")
    expect_to_grow(live(training), "Step")
    button(training, "Stop").click()
    expect(training).to_contain_text(re.compile(r"(stopped|done|failed) after"))
    assert "stopped after" in training.inner_text()
    following = lab.run("%%distributed\nprint(6 * 7)")
    expect(following).to_contain_text(re.compile("42|failed"))
    assert "failed" not in following.inner_text()


def test_a_nan_in_evaluation_names_its_sample(lab):
    output = lab.run("""
        %%distributed
        rows = [{"x": torch.full((8,), torch.nan if i == 5 else 1.0)} for i in range(8)]
        make_trainer(eval_data=make_loader(rows, 8)).fit(1)""")
    expect(output).to_contain_text(re.compile(r"(done|failed) after"))
    lab.wait_until_idle()
    assert re.search(r"[Ss]amples? \[?5", output.inner_text())


@contextmanager
def another_kernel(lab, name):
    """An empty notebook in front, with a kernel of its own."""
    lab.save()
    write_empty_notebook(lab.folder / name)
    try:
        lab.reopen(name)
        lab.wait_until_idle()
        yield
    finally:
        lab.page.evaluate(f"{PANEL}.sessionContext.shutdown()")
        lab.reopen("run.ipynb")
        lab.wait_until_idle()


DRAW_A_PANEL = """
from dtrain_nb.notebook.screen import CellScreen
event = {"step": 15, "total_steps": 300, "numbers": {"loss": 1.0, "step_time": 0.3}}
CellScreen(background=True).tick([(0, "metrics", event)])
import os
os.getpid()"""


@pytest.mark.parametrize("how", ["restart", "kill", "shutdown"])
def test_a_panel_that_loses_its_kernel_drops_its_time_left_and_its_buttons(lab, how):
    with another_kernel(lab, f"{how}.ipynb"):
        output = lab.run(DRAW_A_PANEL)
        expect(button(output, "Stop")).to_be_visible()
        expect(output).to_contain_text(" left", use_inner_text=True)
        lab.wait_until_idle()
        if how == "restart":
            lab.page.evaluate(f"{PANEL}.sessionContext.restartKernel()")
        elif how == "shutdown":
            lab.page.evaluate(f"{PANEL}.sessionContext.shutdown()")
        else:
            os.kill(int(output.locator(".jp-OutputArea-executeResult pre").inner_text()), 9)
            lab.page.locator(".jp-Dialog").get_by_role("button").last.click()
        expect(output).to_contain_text("has lost its kernel", use_inner_text=True)
        lab.screenshot(f"lost_{how}", output)
        assert not re.search(" left|Stop|Save|Smoothing", output.inner_text())
        expect_one_plot(output)


def expect_dark_and_narrow(lab, output, name):
    pixels = lab.pixels(expect_one_plot(output))
    lab.screenshot(name)
    assert np.median(pixels) < 50 and pixels.max() > 110
    overflow = """area => [...area.querySelectorAll('.jp-OutputArea-output, .dtrain-live')]
        .map(part => part.scrollWidth - part.clientWidth)"""
    assert max(output.evaluate(overflow)) <= 1


def test_the_dashboard_suits_the_dark_theme_and_420_pixels(lab):
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    lab.command("application:toggle-left-area")
    wide = lab.page.viewport_size
    lab.page.set_viewport_size(wide | {"width": 420})
    try:
        samples = "{'a long prompt ' * 9: torch.rand(3, 200, 300)}"
        training = train(lab, f"callbacks=[lambda t: t.step > 3 or log(t.step, art={samples})]")
        expect(live(training)).to_contain_text("step 3")
        expect_dark_and_narrow(lab, training, "narrow_live")
        button(training, "Stop").click()
        expect(training).to_contain_text("stopped after")
        expect_dark_and_narrow(lab, training, "narrow_still")
    finally:
        lab.page.set_viewport_size(wide)
