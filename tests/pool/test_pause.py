"""Cells, pushes and pulls between the steps of a background cell, in a real kernel."""

import threading

import pytest

from dtrain_nb import RankError
from tests.kernel import eventually, tidy_kernel  # noqa: F401

SETUP = """
import os, random, time
import numpy
from dtrain_nb import Checkpointer, FSDPConfig, Trainer, between_steps, fsdp_wrapper, make_loader

class Centre(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if self.training:
            self.mean = self.mean.lerp(x.detach().mean(0), 0.1)
        return x - self.mean

def build(folder=None, **options):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(2, 8), torch.nn.Dropout(0.5), Centre(), torch.nn.Linear(8, 1)]
    model = fsdp_wrapper(torch.nn.Sequential(*layers), FSDPConfig(mixed_precision_dtype=None))
    torch.manual_seed(rank), random.seed(rank), numpy.random.seed(rank)
    data = make_loader([{"x": [n / 9, 1.0]} for n in range(9)], 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return Trainer(model, optimizer, noisy, data, checkpoint_dir=folder, **options)

def noisy(model, batch):
    return (model(batch["x"]) - random.random() - numpy.random.rand()).square().mean()

def own_loop(trainer, steps, losses):
    while len(losses) < steps and between_steps():
        loss = noisy(trainer.model, trainer.data.next_step()[0])
        loss.backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        losses.append(loss.item())
        time.sleep(0.01)

slowly = [lambda _: time.sleep(0.01)]
"""


@pytest.fixture
def live(kernel):
    kernel.ranks(SETUP)
    return kernel


def disturb(kernel):
    """Everything that a look may do to a run, and every way for it to fail."""
    kernel.ranks("half_built = torch.nn.Sequential(Centre(), object.__new__(Centre))")
    look = kernel.ranks("""
        trainer.model(torch.ones(1, 2)).sum().backward()
        trainer.model.eval()
        torch.rand(3), random.random(), numpy.random.rand()
        trainer.model(torch.ones(1, 2)).sum().backward()
        trainer.model(torch.ones(1, 2))
        torch.set_grad_enabled(False)
        print("looked at", trainer.model[0].weight.full_tensor().shape)
    """)
    assert "looked at torch.Size([8, 2])" in look.text
    failed = kernel.fail("%%distributed\ntrainer.model(torch.ones(1, 2 + rank)).sum().backward()")
    assert "rank 1 raised RuntimeError" in failed.error
    assert "rank 0 only" in kernel.fail("%%rank 0\ntrainer.model(torch.ones(1, 2))").error
    stuck = kernel.start("%%distributed\nprint('in', rank); time.sleep(999 * rank); dist.barrier()")
    stuck.until("in 0").until("in 1")
    kernel.stop()
    assert "KeyboardInterrupt" in stuck.wait().error
    assert "NameError" in kernel.fail("%dist_pull not_there").error


def test_looks_and_failures_leave_the_trainers_losses_alone(live):
    live.ranks("trainer = build(callbacks=slowly)")
    background = live.ranks("trainer.fit(10**6); print('ended')", "--background")
    disturb(live)
    live.ranks(
        "seen = trainer.step; trainer.callbacks.append(lambda t: t.step > seen + 3 and t.stop())"
    )
    live.run("%dist_wait")
    assert "ended" in background.text and "looked" not in background.text
    live.ranks("""
        assert trainer.step > seen + 3
        assert build().fit(trainer.step)["loss"] == trainer.history["loss"]
    """)


def test_looks_and_failures_leave_an_own_loop_alone(live):
    live.ranks("trainer, losses = build(), []")
    background = live.ranks("own_loop(trainer, 10**6, losses); print('ended')", "--background")
    disturb(live)
    live.ranks("seen = len(losses)")
    live.ranks("assert len(losses) > seen")
    assert "It has stopped." in live.run("%dist_interrupt").text and "ended" in background.text
    live.ranks("own_loop(build(), len(losses), calm := []); assert calm == losses")


def test_pushes_pulls_and_ordinary_cells_steer_the_run(live):
    live.ranks("trainer = build()\ncallback = lambda t: globals().update(a=t.step, b=t.step)")
    live.ranks("rate = 1\ntrainer.callbacks.append(callback); trainer.fit(10**6)", "--background")
    live.run("%dist_pull a b --all\nassert len({*a, *b}) == 1")
    live.run("rate = 0.0")
    live.ranks("trainer.optimizer.param_groups[0]['lr'] = rate; changed = trainer.step")
    live.run("rate = 2\nnote = 'pushed'\n%dist_push note")
    live.ranks("assert note == 'pushed'; trainer.stop()")
    live.run("%dist_wait")
    live.ranks("""
        assert trainer.history["lr"][changed - 1 : changed + 1] == [0.01, 0]
        assert rate == 2  # the background cell ended later, but wrote it earlier
    """)


def test_watching_a_notebooks_model_is_no_change_to_it(live):
    live.run("import torch; norm = torch.nn.BatchNorm1d(2).eval()")
    live.ranks("trainer = build(callbacks=slowly); norm.eps")
    live.ranks("trainer.fit(10**6)", "--background")
    live.run("norm.eps = 0.5")
    look = live.ranks("norm(torch.ones(3, 2)); assert norm.eps == 0.5")
    assert "`norm`" not in look.text
    live.run("%dist_pull norm\nassert not norm._forward_hooks and not norm._forward_pre_hooks")


def test_rewinding_and_training_between_steps_continue_the_same_run(live, tmp_path):
    live.ranks(f"trainer = build({str(tmp_path)!r}, callbacks=slowly); trainer.fit(2)")
    live.ranks("trainer.fit(10**6)", "--background")
    live.ranks("trainer.rewind(2)")
    live.ranks("trainer.fit(trainer.step + 2)")
    live.ranks("trainer.stop()")
    live.run("%dist_wait")
    live.ranks("assert build().fit(trainer.step)['loss'] == trainer.history['loss']")


def test_a_cell_says_what_it_waits_for_and_can_be_stopped(live):
    code = "while not os.path.exists('ready'): time.sleep(0.01)\nwhile between_steps(): pass"
    background = live.ranks(code, "--background")
    waiting = live.start("%%distributed\nran = True").until("between_steps()")
    assert "os.path.exists('ready')" in waiting.text
    live.stop()
    assert "has not run" in waiting.wait().error and not background.text
    waiting = live.start("%%distributed\nassert 'ran' not in dir()")
    (live.folder / "ready").touch()
    assert not waiting.wait().error and "Between two steps" in waiting.text


def test_a_waiting_cell_runs_after_a_background_cell_but_not_after_its_failure(live):
    live.ranks("time.sleep(0.5); result = 1", "--background")
    assert live.ranks("assert result == 1").text == ""
    live.ranks("time.sleep(0.5); 1 / 0", "--background")
    assert "background cell failed" in live.fail("%%distributed\npass").error


def test_running_the_background_cell_again_is_refused(live):
    live.ranks("while between_steps(): pass", "--background")
    for options in "--background", "":
        again = live.fail(f"%%distributed {options}\nwhile between_steps(): pass")
        assert "still running, and goes on" in again.error
    assert "busy" in live.run("%dist_status").displays[-1]["text/plain"]


def test_the_toolbars_stop_says_what_stops_a_background_cell(live):
    background = live.ranks("while between_steps(): pass", "--background")

    def hinted():
        live.stop()  # one that comes before the kernel is idle is lost
        return "%dist_interrupt" in background.text

    eventually(hinted)
    assert "Between two steps" in live.ranks("pass").text


def test_the_ranks_are_free_as_soon_as_an_interrupt_returns(live):
    for code in "time.sleep(999)", "build().fit(10**6)":
        live.ranks(f"print('began'); {code}", "--background").until("began")
        again = "get_ipython().run_cell_magic('distributed', '--background', 'pass')"
        assert (
            "It has stopped" in live.run(f"%dist_interrupt\n%dist_wait\n{again}\n%dist_wait").text
        )


def test_an_own_loop_saves_on_request_and_stays_stopped(pools, tmp_path, capsys):
    pool = pools(2)
    pool.push(folder=str(tmp_path))
    pool.run("""
from dtrain_nb import Checkpointer, between_steps
checkpointer, step = Checkpointer(folder, {"values": {"seed": 1}}), 0
""")
    loop = "for epoch in range(3):\n  while between_steps(checkpointer, step): step += 1"
    pool.run(loop, background=True)
    eventually(lambda: pool._session.jobs.request("save"))
    eventually(lambda: "is on disk" in capsys.readouterr().out)
    pool.interrupt()
    pool.wait()
    pool.run("assert len(checkpointer.steps()) == 1 and epoch == 2 and between_steps()")


def test_a_button_pressed_during_a_visit_is_for_the_background_cell(pools, tmp_path):
    pool, began = pools(2), tmp_path / "began"
    pool.push(began=began)
    pool.run("from dtrain_nb import between_steps\nwhile between_steps(): pass", background=True)

    def press():
        eventually(began.exists)
        assert pool._session.jobs.request("stop")
        began.unlink()

    threading.Thread(target=press).start()
    pool.run("if rank: began.touch()\nwhile began.exists(): pass\nassert between_steps()")
    pool.wait()


def test_a_failure_that_a_pull_outwaited_is_still_raised(pools):
    pools(2).run("import time; time.sleep(0.3); early = 1; 1 / 0", background=True)
    assert pools(2).pull("early") == 1
    with pytest.raises(RankError, match="ZeroDivisionError"):
        pools(2).wait()


def test_an_idle_boundary_adds_no_collective(pools):
    pool = pools(2)
    pool.run(SETUP)
    pool.run("""
from dtrain_nb.runtime.internals.c10d_state import operations_started
model, counts = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), []
def counted(model, batch):
    counts.append(operations_started(dist.group.WORLD))
    return model(batch["x"]).mean()
data = make_loader([{"x": [1.0, 1.0]}] * 4, 4)
Trainer(model, torch.optim.SGD(model.parameters(), 0.1), counted, data).fit(6)
assert counts[-1] - counts[-2] == 2  # DDP's all-reduce, and the step's own
""")


def test_a_rank_that_dies_between_steps_ends_both_cells(live):
    live.ranks("while between_steps(): pass", "--background")
    assert "rank 1 on" in live.fail("%%distributed\nif rank: os._exit(3)\ndist.barrier()").error
    assert "rank 1 on" in live.fail("%dist_wait").error
    assert "fresh ranks" in live.ranks("dist.barrier()").text


def test_a_first_callback_runs_and_a_change_on_one_rank_stops_fit(pools):
    pool = pools(2)
    pool.run(SETUP + "trainer, seen = build(), []")
    pool.run("trainer.fit(10**6)", background=True)
    pool.run("trainer.callbacks.append(lambda t: seen.append(t.step))")
    assert pool.pull("seen")
    pool.run("trainer.optimizer.param_groups[0]['lr'] = 0.5", ranks=[1])
    with pytest.raises(RankError, match=r"differ in optimizer lr \(0.01 and 0.5\)"):
        pool.wait()


def test_an_export_between_steps_holds_that_step_and_leaves_the_run_alone(live, tmp_path):
    live.ranks("trainer = build(callbacks=slowly)")
    live.ranks("trainer.fit(10**6);", "--background")
    live.ranks(f"""
        from dtrain_nb import export_pretrained
        from safetensors.torch import load_file
        export_pretrained(trainer.model, "{tmp_path}/export")
        saved = load_file("{tmp_path}/export/model.safetensors")
        assert torch.equal(saved["0.weight"], trainer.model[0].weight.full_tensor())
        seen = trainer.step
        trainer.callbacks.append(lambda t: t.step > seen + 3 and t.stop())
    """)
    live.run("%dist_wait")
    live.ranks("""
        assert trainer.step > seen + 3
        assert build().fit(trainer.step)["loss"] == trainer.history["loss"]
    """)


def test_training_on_the_ranks_replaces_no_global(live):
    live.ranks("""
        import posix
        build().fit(2)
        assert os._exit is posix._exit
        assert torch.nn.Module.zero_grad.__code__.co_filename == torch.nn.modules.module.__file__
    """)
