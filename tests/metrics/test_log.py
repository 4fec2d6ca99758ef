import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dtrain_nb import ConfigError, log
from dtrain_nb.metrics import logger
from dtrain_nb.metrics.store import Store
from dtrain_nb.metrics.values import LoggedValues, as_images
from dtrain_nb.runtime import events
from dtrain_nb.runtime.environment import loopback_interface


@pytest.fixture
def watched():
    seen = []
    events.set_carrier(lambda topic, event: seen.append(event))
    return seen


def lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def test_every_kind_of_number(watched):
    weight = torch.tensor([[2.0]], dtype=torch.bfloat16, requires_grad=True)
    log(np.int64(3), a=1, b=np.float32(0.5), c=weight * 2, d=np.array([7]), e=True, f=None, g=[])
    assert watched[0]["step"] == 3 and "pictures" not in watched[0]
    assert watched[0]["numbers"] == {"a": 1, "b": 0.5, "c": 4, "d": 7, "e": 1}
    assert {type(number) for number in watched[0]["numbers"].values()} == {float}


@pytest.mark.parametrize(
    ("step", "values", "message"),
    [
        (1.5, {}, "whole number as step"),
        (-1, {}, "from 0"),
        (1, {"total_steps": "ten"}, "whole number as total_steps"),
        (1, {"loss": torch.ones(8)}, r"loss=.*shape \(8,\).*take the mean"),
        (1, {"loss": [0.1, 0.2]}, "loss=.*take the mean"),
        (1, {"note": object()}, "note=.*a object"),
        (1, {"note": "x" * 100_001}, "at most 100,000"),
        (1, {"scores": {"a": 1.0}}, r"log\(step, \*\*scores\)"),
        (1, {"samples": {"a cat": torch.ones(2, 3, 4, 4)}}, "2 items for one caption"),
        (1, {"latents": torch.ones(2, 16, 8, 8)}, "1, 3 or 4 channels"),
        (1, {"samples": torch.zeros(1, 1, 1, 1).expand(10**6, 3, 512, 512)}, "at most 256"),
    ],
)
def test_bad_input_is_named_and_costs_nothing(watched, step, values, message):
    with pytest.raises(ConfigError, match=message):
        log(step, **values)
    log(2, loss=1.0)
    assert [event["step"] for event in watched] == [2]


def test_image_layouts_and_ranges_agree():
    pixels = torch.arange(2 * 3 * 6 * 7, dtype=torch.uint8).view(2, 3, 6, 7)
    wanted = pixels.permute(0, 2, 3, 1).numpy()
    forms = [pixels, wanted, pixels / 255, pixels / 127.5 - 1, [Image.fromarray(w) for w in wanted]]
    for form in forms:
        assert np.array_equal(np.stack(as_images("x", form)), wanted)
    assert [p.size for p in as_images("x", torch.rand(5, 6, 7))] == [(7, 6)] * 5
    assert [p.size for p in as_images("x", torch.full((6, 7), torch.nan))] == [(7, 6)]


def test_step_time_is_for_one_step_and_skips_pauses(watched):
    log(10, loss=1.0)
    time.sleep(0.05)
    log(10, eval_loss=1.0)
    log(20, loss=1.0)
    logger.flush()
    log(21, loss=1.0)
    log(22, loss=1.0, step_time=3.0)
    times = [event["numbers"].get("step_time") for event in watched]
    assert times[:2] == [None, None] and times[2] >= 0.005 and times[3:] == [None, 3.0]
    assert 0 < watched[0]["device"]["used"] <= watched[0]["device"]["peak"]


def test_a_watched_log_leaves_no_file_and_no_bar(watched, capsys):
    log(1, loss=1.0)
    logger.flush()
    assert os.listdir() == [] and capsys.readouterr().err == ""


def test_unwatched_log_gives_a_bar_and_a_file(capsys):
    for step, loss in enumerate([0.5, float("nan"), 0.25], 1):
        log(step, loss=loss, total_steps=3)
    log(3, **{"../eval/samples": torch.ones(2, 3, 4, 4)})
    logger.flush()
    written = lines("dtrain_logs/metrics.jsonl")
    assert [line.get("loss") for line in written] == [0.5, "nan", 0.25, None]
    images = [Path("dtrain_logs", name).resolve() for name in written[3]["../eval/samples"]]
    assert {image.parent for image in images} == {Path("dtrain_logs/pictures").resolve()}
    assert Image.open(images[1]).getpixel((0, 0)) == (255, 255, 255)
    screen = capsys.readouterr().err
    assert "3/3" in screen and "loss=0.25" in screen


def test_a_resumed_job_appends_after_a_torn_line():
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n{"step": 2, "lo')
    logger.default_folder("run")
    log(2, loss=0.5)
    first, _, last = Path("run/metrics.jsonl").read_text().splitlines()
    assert (json.loads(first)["loss"], json.loads(last)["loss"]) == (1.0, 0.5)


def test_the_users_choice_beats_the_default(watched):
    logger.log_to("mine")
    logger.default_folder("checkpoints")
    log(1, loss=1.0)
    assert os.listdir() == ["mine"] and len(lines("mine/metrics.jsonl")) == len(watched) == 1


def test_a_bad_choice_keeps_the_old_one():
    logger.log_to("good")
    Path("taken").write_text("")
    with pytest.raises(ConfigError, match="Can't log to"):
        logger.log_to("taken")
    with pytest.raises(ConfigError, match="is a URL"):
        logger.log_to("s3://bucket/logs")
    assert not Path("s3:").exists()
    with pytest.raises(ConfigError, match="Did you mean 'tensorboard'"):
        logger.log_to("other", trackers="tensorbord")
    with pytest.raises(ConfigError, match="needs a folder"):
        logger.log_to(None, trackers=["tensorboard"])
    log(1, loss=1.0)
    assert len(lines("good/metrics.jsonl")) == 1


def test_a_file_that_cannot_be_written_warns_once():
    Path("dtrain_logs").write_text("in the way")
    with pytest.warns(UserWarning, match="goes on without") as warned:
        log(1, loss=1.0)
        log(2, loss=1.0)
    assert len(warned) == 1


def test_a_running_tracker_is_fed_but_not_finished():
    from accelerate.tracking import GeneralTracker

    class Mine(GeneralTracker):
        name, requires_logging_directory, tracker = "mine", False, None

        def log(self, values, step=None):
            calls.append((step, values["loss"]))

        def finish(self):
            calls.append("finished")

    calls = []
    logger.log_to(None, trackers=[Mine()])
    log(1, loss=0.5)
    logger.log_to(None)
    assert calls == [(1, 0.5)]


def test_text_and_video_reach_the_dashboard_and_the_files(watched):
    logger.log_to("run")
    clips = torch.linspace(0, 1, 5).view(1, 5, 1, 1, 1).expand(2, 5, 3, 8, 8)
    log(1, answer="Paris\n", asked={"2 + 2?": "4"}, clips=clips, one={"a fade": clips[:1].numpy()})
    shown, (line,) = watched[0]["samples"], lines("run/metrics.jsonl")
    assert (shown["answer"], shown["asked"]) == ({"": "Paris\n"}, {"2 + 2?": "4"})
    assert (line["answer"], line["asked"]) == ("Paris\n", {"2 + 2?": "4"})
    assert len(shown["clips"]) == len(line["clips"]) == 2
    for file in (io.BytesIO(shown["one"]["a fade"]), Path("run", line["one"]["a fade"])):
        assert Image.open(file).n_frames == 5
    with pytest.raises(ConfigError, match="8 items for one caption"):
        log(2, one={"a batch": torch.rand(8, 3, 4, 4)})


def test_tensorboard_gets_each_run_with_its_settings_text_and_marks():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger.log_to("sweep", trackers=["tensorboard"])
    for name, lr in [("slow", 0.1), ("../fast", 0.5)]:
        logger.start_run(name, {"lr": lr, "betas": (0.9, 0.99)}, 0)
        log(1, loss=lr, answer="Paris")
        logger.mark(1, "lr lowered")
    logger.log_to(None)
    for folder, lr in [("run-slow", 0.1), ("run-..%2Ffast", 0.5)]:
        path = Path("sweep/tensorboard", folder)
        board = EventAccumulator(str(path)).Reload()
        assert [event.value for event in board.Scalars("loss")] == [pytest.approx(lr)]
        assert set(board.Tags()["tensors"]) == {"answer/text_summary", "mark/text_summary"}
        (settings,) = path.glob("*/hparams.yml")
        assert f"lr: {lr}" in settings.read_text() and "(0.9, 0.99)" in settings.read_text()


def test_every_curve_and_mark_comes_back_in_a_fresh_process(monkeypatch):
    logger.start_run("long", {}, 0)
    for step in (1, 2, 3):
        log(step, loss=1 / step, fid=10.0 if step == 2 else None, step_time=None)
    logger.mark(2, "lr lowered")
    state, store = logger.run_state(), Store()

    monkeypatch.setattr(logger, "_logger", logger._Logger())
    events.set_carrier(lambda topic, event: store.add(0, event))
    logger.start_run("long", {}, 3)
    logger.restore_run(state)
    log(4, loss=0.25, step_time=None)
    assert store.as_dict("long") == {
        "loss": {"step": [1, 2, 3, 4], "value": [1, 1 / 2, 1 / 3, 1 / 4]},
        "fid": {"step": [2], "value": [10.0]},
    }
    assert store.runs["long"].marks == logger.run_state()["marks"] == [(2, "lr lowered")]


SCRIPT = """
import os
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from dtrain_nb import ConfigError, init_distributed, log, log_to

store = f"file://{os.getcwd()}/store"
torch.distributed.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
world = init_distributed()
log_to("run", trackers=["tensorboard"])
mesh = init_device_mesh("cpu", (2,))
whole = distribute_tensor(torch.tensor([3.0]), mesh, [Replicate()])
try:
    log(1, part=distribute_tensor(torch.ones(1), mesh, [Shard(0)]))
except ConfigError as error:
    print(error)
for step in range(1, 4 + world.rank):  # an uneven number of calls would hang a collective
    log(step, loss=step + world.rank / 2, whole=whole, total_steps=3)
log(step, samples=torch.ones(1, 3, 4, 4))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_a_script_on_two_ranks_with_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    Path("job.py").write_text(SCRIPT)
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "WORLD_SIZE": "2"}
    env |= {"GLOO_SOCKET_IFNAME": loopback_interface(), "LOCAL_WORLD_SIZE": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "job.py"], env=env | {"RANK": str(rank)}, **pipes)
        for rank in (0, 1)
    ]
    try:
        screens = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], screens
    assert all("full_tensor" in screen for screen in screens)
    assert ["3/3" in screen for screen in screens] == [True, False]
    assert [line.get("whole") for line in lines("run/metrics.jsonl")] == [3, 3, 3, None]
    assert [line["loss"] for line in lines("run/metrics.rank1.jsonl")[:4]] == [1.5, 2.5, 3.5, 4.5]
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(e.step, e.value) for e in board.Scalars("loss")] == [(1, 1), (2, 2), (3, 3)]
    assert board.Images("samples/0")[0].width == 4


@pytest.mark.gpu
def test_numbers_leave_a_gpu_without_a_sync():
    LoggedValues({"warm": torch.ones((), device="cuda")}).numbers()
    loss = torch.full((), 2.0, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        logged = LoggedValues({"loss": loss, "double": loss * 2})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    loss.zero_()
    assert logged.numbers() == {"loss": 2.0, "double": 4.0}


def test_a_value_called_time_leaves_the_timestamp_alone():
    log(1, time=0.5, time_=2)
    (line,) = lines("dtrain_logs/metrics.jsonl")
    assert line["time"] > 1e9 and (line["time_"], line["time__"]) == (0.5, 2)


def test_a_mark_before_the_first_log_reaches_the_file():
    logger.mark(2, "lr 0.1 → 0.01")
    logger.flush()
    assert [line["step"] for line in lines("dtrain_logs/metrics.jsonl")] == [2]
