"""What a notebook leaves on disk, what a resume brings back, and what `load_runs` reads.

The files in `first_release/` were written by the first release's `log`. Two ranks took six steps
and were killed in the middle of a line, and one rank then went on from step 3.
"""

import json
import math
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from dtrain_nb import ConfigError, load_runs, log, log_to, make_loader
from dtrain_nb.metrics import logger
from dtrain_nb.metrics.store import Store
from dtrain_nb.runtime import events
from dtrain_nb.training import run_state
from tests.training import toy

FIRST_RELEASE = Path(__file__).parent / "first_release"
pytestmark = pytest.mark.filterwarnings("ignore:Step", "error:.*(goes on|resumes) without")


def fresh_rank(store=None):
    """Forget what a process knows, and return the store of the kernel that now watches it."""
    store = store or Store()
    logger._logger.close()
    logger._logger = logger._Logger()
    run_state._followed.clear()
    events.set_carrier(lambda topic, event: store.add(0, event))
    return store


def sample(trainer):
    if trainer.step % 2 == 0:
        grey = torch.full((3, 4, 4), trainer.step / 255)
        log(trainer.step, art={"grey": grey}, answer=f"at {trainer.step}", fid=9 - trainer.step)


def make(folder="run", callbacks=(), **options):
    options |= {"eval_data": make_loader(toy.rows(), 6), "eval_every": 2, "save_every": 2}
    return toy.trainer(toy.net(), checkpoint_dir=folder, callbacks=[sample, *callbacks], **options)


def without_speeds(curves):
    return {name: curves[name] for name in ("loss", "lr", "grad_norm", "eval_loss", "fid")}


def sample_steps(run):
    return sorted(run.gallery.steps({"art"})), sorted(run.gallery.steps({"answer"}))


def test_a_notebook_writes_what_its_dashboard_shows_after_a_change_and_a_rewind():
    store = fresh_rank()
    trainer = make(name="tuned")
    trainer.fit(6)
    trainer.rewind(2)
    trainer.max_grad_norm = 0.5
    trainer.fit(5)
    shown, (saved,) = store.runs["tuned"], load_runs("run").values()
    assert saved.curves == shown.as_lists() and saved.curves["loss"]["step"] == [1, 2, 3, 4, 5]
    assert saved.marks == shown.marks and len(saved.marks) == 2
    assert saved.settings == shown.settings and saved.settings["max_grad_norm"] == 0.5
    images = [row for row in saved.samples if row["name"] == "art"]
    assert [(row["step"], Image.open(row["value"]).getpixel((0, 0))[0]) for row in images] == [
        (2, 2),
        (4, 4),
    ]
    assert not Path("dtrain_logs").exists()


@pytest.mark.parametrize("name", ["first", None])
def test_a_resume_brings_everything_back_under_its_own_name(name):
    before = fresh_rank()
    make(name="first", callbacks=[lambda t: t.step == 3 and logger.mark(3, "hello")]).fit(4)
    store = fresh_rank()
    make(name=name).fit(4)
    assert list(store.runs) == ["first"] and store.as_dict() == before.as_dict()
    run = store.runs["first"]
    assert run.marks == [(3, "hello")] and sample_steps(run) == ([2, 4], [2, 4])
    assert {"art", "eval_loss"} <= store.cells[None].names.keys()
    make(name=name).fit(5)
    assert list(load_runs("run")) == ["first"]
    assert '"restore"' not in Path("run/metrics.jsonl").read_text()  # the file had it all


def test_a_resume_under_another_name_branches_off():
    fresh_rank()
    make(name="first").fit(4)
    store = fresh_rank()
    make(name="second", resume=2).fit(3)
    assert sample_steps(store.runs["first"]) == ([2], [2])
    assert store.as_dict("second")["loss"]["step"] == [1, 2, 3]
    steps = {name: run.curves["loss"]["step"] for name, run in load_runs("run").items()}
    assert steps == {"first": [1, 2, 3, 4], "second": [1, 2, 3]}


@pytest.mark.parametrize("left", ["nothing", "half", "another run", "garbage"])
def test_a_checkpoint_alone_gives_back_curves_and_marks_and_mends_the_file(left):
    fresh_rank()
    make("other", lr=0.5, name="a").fit(4)
    make(name="a", callbacks=[lambda t: t.step == 3 and logger.mark(3, "hello")]).fit(4)
    file = Path("run/metrics.jsonl")
    content = {"nothing": "", "half": file.read_text()[: file.stat().st_size // 2], "garbage": "?"}
    file.write_text(content.get(left, Path("other/metrics.jsonl").read_text()))
    store = fresh_rank()
    if left == "garbage":
        with pytest.warns(UserWarning, match="without its samples: Line 1"):
            history = make().fit(6)
        file.write_text(file.read_text().removeprefix("?"))
    else:
        history = make().fit(6)
    saved = load_runs("run")["a"]
    assert saved.curves == store.as_dict() and saved.curves["loss"]["value"] == history["loss"]
    assert saved.marks == store.runs["a"].marks == [(3, "hello")]
    if left == "another run":
        assert {row["step"] for row in saved.samples} == store.runs["a"].gallery.steps({"art"})
        assert sample_steps(store.runs["a"]) == ([6], [6])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("crashes", [[1, 1], [5, 3, 8], [8]])
def test_restarts_leave_an_undisturbed_runs_curves_here_and_on_disk(crashes):
    undisturbed = fresh_rank()
    make("undisturbed").fit(8)
    store, starts = fresh_rank(), []
    for crash in [*crashes, None]:

        def kill(trainer, crash=crash):
            if crash and trainer.step >= crash:
                trainer._saver.wait()
                shutil.copytree("run", "as_killed")  # a kill leaves no time to save
                raise Killed

        trainer = make(callbacks=[kill])
        starts.append(trainer.step)
        if crash is None:
            trainer.fit(8)
            break
        with pytest.raises(Killed):
            trainer.fit(8)
        fresh_rank(store)
        shutil.rmtree("run")
        shutil.move("as_killed", "run")
        logger.mark_restart("restarted")
    store.settle()
    saved = load_runs("run")["run"]
    for curves in (store.as_dict(), saved.curves):
        assert without_speeds(curves) == without_speeds(undisturbed.as_dict())
    assert saved.marks == store.runs[None].marks
    assert [step for step, _ in saved.marks] == sorted(starts[1:])
    assert sample_steps(store.runs[None]) == ([2, 4, 6, 8],) * 2 and len(saved.samples) == 8


def test_a_loop_with_no_trainer_has_its_restart_marked_on_disk():
    for first in (1, 3):
        fresh_rank()
        if first > 1:
            logger.mark_restart("restarted")
        log_to("run")
        for step in range(first, 5):
            log(step, loss=1 / step)
    saved = load_runs("run")["run"]
    assert saved.marks == [(2, "restarted")] and saved.curves["loss"]["step"] == [1, 2, 3, 4]


def test_a_later_loop_leaves_a_trainers_history_alone():
    fresh_rank()
    history = make().fit(3)
    log(1, loss=99.0)
    assert load_runs("run")["run"].curves["loss"]["value"] == history["loss"]


def test_trainers_that_were_built_together_each_write_to_their_own_folder():
    fresh_rank()
    first, second = make("sweep/first"), make("sweep/second")
    for trainer, steps in [(first, 2), (second, 1), (first, 3)]:
        trainer.fit(steps)
    steps = {name: run.curves["loss"]["step"] for name, run in load_runs("sweep").items()}
    assert steps == {"first": [1, 2, 3], "second": [1]}


def test_awkward_names_and_texts_come_back_as_they_were_logged():
    log_to("run")
    texts = {"mark": "a text", "run": "a name?", "answer": "nan", "é/../x": "two\nlines"}
    for name, text in texts.items():
        log(1, **{name: text})
    numbers = {"time": 2e9, "time_": 2.0, "_dtrain": 3.0, "low": -math.inf}
    log(1, **numbers)
    for shade in (1, 2):  # two calls for one name and step
        log(1, art={f"shade {shade}": torch.full((3, 2, 2), shade / 255)})
    saved = load_runs("run")["run"]
    *written, first, second = saved.samples
    assert {row["name"]: row["value"] for row in written} == texts and not saved.marks
    assert {name: curve["value"][0] for name, curve in saved.curves.items()} == numbers
    assert [Image.open(row["value"]).getpixel((0, 0))[0] for row in (first, second)] == [1, 2]


def test_the_first_releases_files_open_whole():
    saved = load_runs(FIRST_RELEASE)["first_release"]
    assert saved.curves["loss"] == {
        "step": [1, 2, 3, 4, 5],
        "value": [107.25, 106.25, 105.25, 4, 3],
    }
    assert saved.curves["eval_loss"] == {"step": [2, 4], "value": [102, 4]}
    assert saved.curves["time"] == {"step": [5], "value": [12.5]}
    assert math.isnan(saved.curves["grad_norm"]["value"][1])
    assert saved.marks == [(3, "went back from step 6")]
    shades = [(row["name"], Image.open(row["value"]).getpixel((0, 0))[0]) for row in saved.samples]
    assert shades == [("eval/art", 102)] * 2 + [("eval/art", 4)] * 2


def test_a_file_that_is_cut_at_any_byte_gives_its_whole_lines():
    fresh_rank()
    make(name="é").fit(4)
    data = Path("run/metrics.jsonl").read_bytes()
    for end in random.Random(0).sample(range(data.index(b"\n"), len(data)), 100):
        Path("run/metrics.jsonl").write_bytes(data[:end] + b"\0" * (end % 2))
        lines = map(json.loads, data[: data.rindex(b"\n", 0, end + 1)].splitlines())
        losses = [line["loss"] for line in lines if "loss" in line]
        assert load_runs("run")["é"].curves["loss"]["value"] == losses


@pytest.mark.parametrize("lead", [-2.5, 0, 2.5])
def test_ranks_that_go_back_at_different_times_are_averaged(lead):
    Path("run").mkdir()
    for rank, name in enumerate(["metrics.jsonl", "metrics.rank1.jsonl"]):
        lines = [
            json.dumps({"step": step, "time": 2e9 + i + rank * lead, "loss": 10.0 * i + rank})
            for i, step in enumerate([1, 2, 3, 4, 2, 3, 4, 5])
        ]
        Path("run", name).write_text("\n".join(lines))
    assert load_runs("run")["run"].curves["loss"]["value"] == [0.5, 40.5, 50.5, 60.5, 70.5]


def test_runs_of_one_name_are_told_apart_by_their_folders():
    for folder in ("monday/run", "tuesday/run"):
        log_to(folder)
        log(1, loss=1.0)
    runs = load_runs("monday", "tuesday/run", "monday/run")
    assert list(runs) == ["unnamed in monday/run", "unnamed in tuesday/run"]
    assert "unnamed in monday/run" in repr(runs)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ((), "needs a folder"),
        (["nowhere"], "Can't read .*nowhere: No such file"),
        (["."], r"no metrics\.jsonl in"),
        ([["a", "b"]], r"Unpack a list with \*"),
        (["s3://bucket/run"], "is a URL"),
        (["a/table/metrics.jsonl"], "Not a directory"),
        (["a/table"], r"Line 1 of .*table/metrics\.jsonl"),
        (["a/edited"], "Line 2 of"),
    ],
)
def test_bad_input_is_named(folders, message):
    texts = {"table": "step,loss\n1,0.5\n", "edited": '{"step": 1}\n{"step": 2, "loss": 0.5,}\n'}
    for name, text in texts.items():
        Path("a", name).mkdir(parents=True)
        Path("a", name, "metrics.jsonl").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_runs(*folders)


def test_load_runs_needs_no_torch():
    code = f"import sys, dtrain_nb; print(dtrain_nb.load_runs({str(FIRST_RELEASE)!r}))"
    code += "; assert 'torch' not in sys.modules"
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=FIRST_RELEASE.parents[2])
    assert b"4 at step 4" in shown


@pytest.mark.parametrize("name", ["a", None])
@pytest.mark.parametrize("then", ["save", "fit", "other trainer"])
def test_another_loop_in_between_gets_into_neither_a_trainers_curves_nor_its_checkpoint(name, then):
    store = fresh_rank()
    trainer = make(name=name)
    trainer.fit(3)
    for step in (1, 2):
        log(step, loss=99.0)
    if then == "save":
        trainer.save()
    else:
        if then == "other trainer":
            make("other", name="b").fit(1)
        assert trainer.fit(4)["loss"] == store.runs[name].as_lists()["loss"]["value"]
    store = fresh_rank()
    losses = make().fit(5)["loss"]
    assert list(store.runs) == [name] and store.as_dict()["loss"]["value"] == losses
    assert load_runs("run")[name or "run"].curves["loss"]["value"] == losses


def test_a_new_trainer_replaces_step_0_of_a_loop_and_keeps_its_own_baseline():
    store = fresh_rank()
    for step in range(3):
        log(step, loss=99.0, lr=99.0)
    trainer = make()
    log(0, fid=9.0)
    trainer.fit(2)
    steps = {name: store.as_dict()[name]["step"] for name in ("loss", "lr", "fid")}
    assert steps == {"loss": [1, 2], "lr": [1, 2], "fid": [0, 2]}


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_fit_with_nothing_to_do_leaves_the_checkpoints_curves_to_the_next(name):
    fresh_rank()
    make(name="first").fit(4)
    Path("run/metrics.jsonl").unlink()  # as on a machine that resumes from `remote`
    fresh_rank()
    trainer = make(name=name)
    trainer.fit(4)
    make("other")
    losses = trainer.fit(6)["loss"]
    assert load_runs("run")[name].curves["loss"]["value"] == losses


def run_job(monkeypatch, ranks, steps, value, name):
    """Each rank logs `value` plus its number. The last one gets a step further than the first."""
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)  # other tests do that
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    for rank in reversed(range(ranks)):
        monkeypatch.setenv("RANK", str(rank))
        fresh_rank()
        log_to("run")
        for step in range(steps.start, steps.stop + rank):
            log(step, **{name: value + rank})
    time.sleep(0.002)  # the files' clock counts milliseconds


@pytest.mark.parametrize("name", ["loss", "reward"])
@pytest.mark.parametrize("first", [2, 4, 5])
def test_a_resume_on_fewer_ranks_averages_nothing_of_the_absent_ones(monkeypatch, name, first):
    run_job(monkeypatch, 2, range(1, 5), 10, name)
    run_job(monkeypatch, 1, range(first, 7), 20, name)
    run_job(monkeypatch, 1, range(1, 2), 0, "fid")  # an old step's evaluation cuts no other curve
    run_job(monkeypatch, 2, range(7, 8), 30, name)
    values = load_runs("run")["run"].curves[name]["value"]
    assert values == [10.5] * (first - 1) + [20] * (7 - first) + [30.5, 31]


def test_a_baseline_in_a_sweep_leaves_the_previous_run_alone():
    store = fresh_rank()
    for name in ("a", "b"):
        trainer = make(f"sweep/{name}", name=name)
        log(0, eval_loss=99.0)
        trainer.fit(4)
    assert store.as_dict("a")["eval_loss"]["step"] == [2, 4]
    runs = load_runs("sweep").values()
    assert [run.curves["eval_loss"]["step"] for run in runs] == [[0], [2, 4]] * 2
