"""Stop, Save, SIGTERM and failures, and going on afterwards."""

import contextlib
import inspect
import io
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import dtrain_nb.training
from dtrain_nb import DtrainError, RankError, between_steps
from dtrain_nb.runtime import events
from tests.kernel import tidy_kernel  # noqa: F401
from tests.training import toy


@pytest.fixture
def watched():
    """Takes this process's metrics, which would otherwise go to a file."""
    events.set_carrier(lambda topic, payload: None)
    yield
    events.set_carrier(None)


def once_in_step(step, action, rank=None):
    """A loss_fn that calls `action` during that step, on one rank or all."""
    calls = []

    def loss_fn(model, batch):
        if loss_fn.trainer.step + 1 == step and not calls and rank in (None, own_rank()):
            calls.append(step)
            action()
        return toy.denoise(model, batch)

    return loss_fn


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def trainer_with(loss_fn, model=None, **options):
    loss_fn.trainer = toy.trainer(model, loss_fn, **options)
    return loss_fn.trainer


def test_requests_to_one_rank_are_followed_by_all(pools, tmp_path):
    def run(name):
        loss_fn = once_in_step(2, lambda: events.request(name), rank=1)
        trainer = trainer_with(loss_fn, checkpoint_dir=tmp_path / name)
        with contextlib.redirect_stdout(io.StringIO()) as out:
            trainer.fit(4)
        stopped_at = trainer.step
        trainer.fit(4)
        toy.assert_same(toy.outcome(trainer), expected)
        return stopped_at, trainer.checkpointer.steps(), out.getvalue()

    expected = toy.plain_run(4)
    (*first, said), (*second, _) = pools(2).call(run, "stop")
    assert first == second == [2, [2, 4]] and "Stopped after step 2. Saved to" in said
    assert pools(2).call(run, "save")[0] == (4, [2, 4], "Saving step 2.\nStep 2 is on disk.\n")


def test_a_callback_on_one_rank_stops_all_at_once(pools):
    def run():
        def enough(trainer):
            assert not events.request("save")  # the button learns that there is nowhere to save
            if trainer.step == 2:
                trainer.stop()

        return len(toy.trainer(callbacks=[enough] if dist.get_rank() else []).fit(9)["loss"])

    assert pools(2).call(run) == [2, 2]


def test_ctrl_c_has_two_stages_outside_a_pool(watched, capfd):
    def press(times):
        return once_in_step(2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(times)])

    # A test run in the background starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        assert len(trainer_with(press(1), toy.net()).fit(5)["loss"]) == 2
        assert "Interrupt again" in capfd.readouterr().err
        trainer = trainer_with(press(2), toy.net())
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(5)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) is on_term
    finally:
        signal.signal(signal.SIGINT, before)
    assert trainer.step == 1
    off_the_main_thread = threading.Thread(target=trainer.fit, args=[5])
    off_the_main_thread.start()
    off_the_main_thread.join()
    toy.assert_same(toy.outcome(trainer), toy.plain_run(5))


@pytest.mark.parametrize("presses", [1, 2])
def test_a_pools_stop_has_two_stages(pools, tmp_path, presses):
    def wait_for_the_presses():
        (tmp_path / f"waiting{dist.get_rank()}").touch()
        wait_for(tmp_path / "go on")

    def start():
        return trainer_with(once_in_step(2, wait_for_the_presses))

    def press():
        wait_for(tmp_path / "waiting0", tmp_path / "waiting1")
        for _ in range(presses):
            pool.interrupt()
            time.sleep(0.5)
        if presses == 1:
            (tmp_path / "go on").touch()

    pool, finger = pools(2), threading.Thread(target=press)
    pool.push(start=start, outcome=toy.outcome)
    pool.run("trainer = start()")
    ending = (
        pytest.raises(RankError, match="interrupted") if presses == 2 else contextlib.nullcontext()
    )
    finger.start()
    with ending:
        pool.run("trainer.fit(50)")
    finger.join()
    pool.run("step = trainer.step; trainer.fit(4); found = outcome(trainer); del trainer")
    assert pool.pull("step") == (2 if presses == 1 else 1)
    toy.assert_same(pool.pull("found"), toy.plain_run(4))


SWEEP = """
import os, signal, time, torch
from dtrain_nb import Trainer, make_loader

def press(trainer):
    if trainer.step == 2 and not finished:
        {press}

finished = []
for lr in 0.1, 0.2, 0.3:
    model = {wrap}(torch.nn.Linear(1, 1))
    data = make_loader([dict(x=[1.0])] * 2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    trainer = Trainer(model, optimizer, lambda m, b: m(b["x"]).mean(), data, callbacks=press)
    finished.append(len(trainer.fit(5)["loss"]))
    print("finished", finished)
"""
CTRL_C = SWEEP.format(press="signal.raise_signal(signal.SIGINT)", wrap="")


def test_stop_ends_a_sweep_on_the_ranks(kernel, tmp_path):
    wait = f"print('waiting'); wait_for(__import__('pathlib').Path('{tmp_path}/go on'))"
    kernel.ranks(f"import time\nfrom dtrain_nb import fsdp_wrapper\n{inspect.getsource(wait_for)}")
    cell = kernel.start("%%distributed" + SWEEP.format(press=wait, wrap="fsdp_wrapper"))
    cell.until("waiting")
    kernel.stop()
    cell.until("Stopping after this step")
    (tmp_path / "go on").touch()
    assert "KeyboardInterrupt" in cell.wait().error and "RankError" not in cell.error
    kernel.ranks("assert finished == [2] and len(trainer.fit(3)['loss']) == 3")


def test_a_stopped_sweep_in_the_background_has_not_failed(kernel):
    kernel.ranks("from dtrain_nb import fsdp_wrapper")
    sweep = SWEEP.format(press="print('running')", wrap="fsdp_wrapper").replace("(5)", "(10**9)")
    kernel.start("%%distributed --background" + sweep).until("running")
    assert "It has stopped." in kernel.run("%dist_interrupt").text
    kernel.ranks("assert len(finished) == 1")


def test_stop_ends_a_sweep_in_an_ordinary_cell_and_not_the_next_cell(kernel):
    assert "Stop ends the cell" in kernel.fail(CTRL_C).text
    kernel.run("assert finished == [2]")
    kernel.run(CTRL_C.replace("0.1, 0.2, 0.3", "[0.1]"))
    kernel.run("assert len(trainer.fit(3)['loss']) == 3")


def test_ctrl_c_ends_a_sweep_in_a_script(watched):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    script = {"__name__": "__main__"}
    try:
        with pytest.raises(KeyboardInterrupt):
            exec(CTRL_C, script)
    finally:
        signal.signal(signal.SIGINT, before)
    assert script["finished"] == [2]


def test_a_callback_that_stops_its_run_leaves_the_sweep_alone(pools):
    def run():
        script = {"__name__": "__main__", "wrap": toy.shard}
        exec(SWEEP.format(press="trainer.stop()", wrap="wrap"), script)
        return script["finished"]

    assert pools(2).call(run) == [[2, 5, 5]] * 2


def wait_for(*paths):
    deadline = time.monotonic() + 60
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_interrupt_on_any_line_costs_at_most_the_step(watched):
    """Interrupts each line that fit runs in our training code, in a run of its own."""
    folder, interrupted = str(Path(dtrain_nb.training.__file__).parent), set()
    expected = toy.plain_run(2, batch_size=2)

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and line not in interrupted:
            interrupted.add(line)
            sys.settrace(None)
            events.interrupt()
        return trace

    while True:
        trainer = toy.trainer(
            toy.net(), batch_size=2, accumulation=2, ema_decay=0.8, callbacks=[id]
        )
        try:
            sys.settrace(trace)
            trainer.fit(1)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        trainer.fit(2)
        toy.assert_same(toy.outcome(trainer), expected)
    assert len(interrupted) > 150


FAILURES = ["data", "forward", "backward", "callback"]


def failing_trainer(where, rank):
    """A trainer that fails once, after step 1. In the model, gradients are pending by then."""
    calls = []

    def fail(place, at_call):
        if place == where and trainer.step >= 1 and rank in (None, dist.get_rank()):
            calls.append(place)
            if len(calls) == at_call:
                raise ZeroDivisionError(where)

    def read():
        batches = next_step()
        fail("data", 1)
        return batches

    def watch_backward(module, inputs, output):
        output.register_hook(lambda grad: fail("backward", 2))

    model = toy.net()
    model.blocks[1].linear.register_forward_hook(lambda *_: fail("forward", 2))
    model.blocks[0].linear.register_forward_hook(watch_backward)
    callbacks = [lambda trainer: fail("callback", 2)] * (where == "callback")
    trainer = toy.trainer(toy.shard(model), accumulation=3, ema_decay=0.8, callbacks=callbacks)
    next_step, trainer.data.next_step = trainer.data.next_step, read
    return trainer


@pytest.mark.parametrize("where", FAILURES)
def test_fit_goes_on_exactly_after_a_failure_on_one_rank(pools, where):
    pool = pools(2)
    pool.push(failing_trainer=failing_trainer, outcome=toy.outcome)
    with pytest.raises(RankError, match=f"ZeroDivisionError: {where}"):
        pool.run(f"trainer = failing_trainer({where!r}, 1); trainer.fit(4)")
    pool.run("trainer.fit(4); found = outcome(trainer); del trainer")
    toy.assert_same(pool.pull("found"), toy.plain_run(4))


def test_fit_goes_on_exactly_after_a_failure_that_the_caller_catches(pools):
    def run(where):
        trainer = failing_trainer(where, None)
        with pytest.raises(ZeroDivisionError):
            trainer.fit(4)
        trainer.fit(4)
        return toy.outcome(trainer)

    for where in FAILURES:
        toy.assert_same(pools(2).call(run, where)[0], toy.plain_run(4))


def test_a_half_applied_update_is_neither_trained_on_nor_saved(pools, tmp_path):
    def start():
        def fail(*_):
            if trainer.step == 2 and dist.get_rank() == 1:
                raise MemoryError

        trainer = toy.trainer(checkpoint_dir=tmp_path, save_every=2)
        trainer.optimizer.register_step_pre_hook(fail)
        return trainer

    def go_on(trainer):
        for refused in lambda: trainer.fit(4), trainer.save:
            with pytest.raises(DtrainError, match="rank 1 in the middle of an optimizer step"):
                refused()
        trainer = toy.trainer(trainer.model, checkpoint_dir=tmp_path)
        trainer.fit(4)
        return toy.outcome(trainer)

    pool = pools(2)
    pool.push(start=start, go_on=go_on)
    with pytest.raises(RankError, match="MemoryError"):
        pool.run("trainer = start(); trainer.fit(4)")
    pool.run("found = go_on(trainer); del trainer")
    toy.assert_same(pool.pull("found"), toy.plain_run(4))


def terminated_in_step_2(folder):
    loss_fn = once_in_step(2, lambda: os.kill(os.getpid(), signal.SIGTERM), rank=1)

    def slow_callback(trainer):
        assert trainer.checkpointer.steps() == [2] * (trainer.step == 2)  # it saved first

    return trainer_with(loss_fn, checkpoint_dir=folder, callbacks=[slow_callback])


def test_sigterm_on_one_rank_saves_on_all_and_exits(pools, tmp_path):
    def run():
        with pytest.raises(SystemExit) as stopped:
            terminated_in_step_2(tmp_path).fit(50)
        committed = sorted(path.name for path in tmp_path.glob("step-*"))
        trainer = toy.trainer(checkpoint_dir=tmp_path)
        trainer.fit(4)
        return stopped.value.code, committed, toy.outcome(trainer)

    for code, committed, found in pools(2).call(run):
        assert (code, committed) == (143, ["step-00000002"])
        toy.assert_same(found, toy.plain_run(4))


SCRIPT = """
import os, signal, sys, torch
from dtrain_nb import Trainer, make_loader
from tests.training import toy

def end_the_whole_job(trainer):
    if trainer.step == 3:
        # As a scheduler does it: from another process, to the rank and its workers alike.
        if not (sender := os.fork()):
            os.killpg(0, signal.SIGTERM)
            os._exit(0)
        os.waitpid(sender, 0)

model = toy.net()
data = make_loader(toy.rows(), 6, num_workers=1, device="cpu")
optimizer = torch.optim.AdamW(model.parameters())
options = {"checkpoint_dir": sys.argv[1], "callbacks": [end_the_whole_job]}
Trainer(model, optimizer, toy.denoise, data, **options).fit(50)
"""


def test_a_plain_script_with_workers_saves_on_sigterm(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=120,
    )
    assert done.returncode == 143, done.stderr
    assert "Got SIGTERM, and stopped after step 3. Saved to" in done.stdout
    assert (tmp_path / "step-00000003" / "manifest.json").exists()
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize("ending", [None, events.STOP, events.TERMINATE, "own loop"])
def test_rank_0_tells_the_dashboard_that_a_loop_was_stopped(pools, ending):
    def run():
        def ask(trainer):
            if ending and trainer.step == 2 and dist.get_rank() == 1:
                events.request(ending)

        heard = []
        events.set_carrier(lambda topic, news: heard.append(news))
        with events.new_scope(), contextlib.suppress(SystemExit):
            if ending == "own loop":
                while between_steps():
                    events.request(events.STOP)
            else:
                toy.trainer(callbacks=[ask]).fit(4)
        events.set_carrier(None)
        return [news == {"stopped": True} for news in heard]

    first, second = pools(2).call(run)
    assert not any(second) and sum(first) == bool(ending) and first[-1] == bool(ending)
