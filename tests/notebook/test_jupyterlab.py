"""The dashboard and the magics as a user meets them: in JupyterLab, in a browser.

The tests share one page and one pool, since each takes seconds to start.
"""

import json
import os
import re
import shutil

import ipykernel
import numpy as np
import pytest
from playwright.sync_api import expect

from dtrain_nb.notebook.chart import SCALE, WIDTH
from tests.kernel import eventually
from tests.notebook.lab import CHROMIUM, PANEL, open_lab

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
    outputs = [output.get("data", {}) for output in lab.save()["cells"][0]["outputs"]]
    assert {kind for data in outputs for kind in data} == {"text/plain", "text/html", "image/png"}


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
    for text in ("first · loss", "second · loss", "step 2: lr 0.02 → 0.005"):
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
    video = output.locator("img[alt='a fade']")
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
