"""An error keeps the last whole step, and a new trainer replaces no newer weights."""

import contextlib
import io
import subprocess
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from dtrain_nb import CheckpointError, ConfigError, RankError, Trainer, make_loader
from dtrain_nb.checkpoint import writer
from tests.checkpoint.helpers import dtrain, flip, names_in
from tests.training import toy
from tests.training.test_stopping import own_rank


class Centre(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(), 0.5)
        return x - self.mean


def job(folder, where=None, rank=None, error=ZeroDivisionError, wrap=toy.shard, **options):
    """Has dropout and running statistics, and fails once it has taken three steps."""

    def fail(place):
        if place == where and trainer.step == 3 and rank in (None, own_rank()):
            raise error(where)

    class Rows(list):
        def __getitem__(self, index):
            fail("data")
            return super().__getitem__(index)

    def loss_fn(model, batch):
        loss = toy.denoise(model, batch)
        fail("loss" if model.training else "evaluation")
        if loss.requires_grad:
            loss.register_hook(lambda _: fail("backward"))
        return loss

    torch.manual_seed(own_rank())
    rows = toy.rows(12, lengths=(2,))
    model = wrap(torch.nn.Sequential(Centre(), toy.net(dropout=0.3)))
    failing, where = where, None  # the loader reads its samples as it is made
    data = make_loader(Rows(rows), 6)
    options |= {"eval_data": make_loader(rows[:4], 4), "eval_every": 3, "ema_decay": 0.8}
    options |= {"checkpoint_dir": folder, "callbacks": lambda _: fail("callback")}
    trainer = Trainer(model, torch.optim.AdamW(model.parameters(), 0.02), loss_fn, data, **options)
    where = failing
    return trainer


def finish(folder, **options):
    trainer = job(folder, **options)
    start = trainer.step
    trainer.fit(5)
    return start, toy.outcome(trainer), toy.whole(dict(trainer.model.named_buffers()))


def assert_goes_on_exactly(found, expected):
    for (start, *results), (_, *wanted) in zip(found, expected, strict=True):
        assert start == 3
        torch.testing.assert_close(results, wanted, rtol=0, atol=0)


@pytest.fixture(scope="module")
def unbroken(pools):
    return pools(2).call(finish, None)


@pytest.mark.parametrize(
    ("where", "rank"),
    [("loss", 0), ("backward", 1), ("data", 1), ("callback", 0), ("evaluation", 1), ("loss", None)],
)
def test_an_error_in_a_pool_keeps_the_last_whole_step(pools, tmp_path, unbroken, where, rank):
    with pytest.raises(RankError, match=f"ZeroDivisionError: {where}"):
        pools(2).call(lambda: job(tmp_path, where, rank).fit(9))
    assert_goes_on_exactly(pools(2).call(finish, tmp_path), unbroken)


def test_an_interrupt_of_one_rank_inside_a_save(pools, tmp_path):
    def run():
        stop = mock.patch.object(writer.Save, "start", side_effect=KeyboardInterrupt)
        with stop if dist.get_rank() == 1 else contextlib.nullcontext():
            toy.trainer(checkpoint_dir=tmp_path, save_every=3).fit(9)

    with pytest.raises(RankError, match="KeyboardInterrupt"):
        pools(2).call(run)
    assert toy.trainer(toy.net(), checkpoint_dir=tmp_path).step == 3


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_an_error_in_one_process_keeps_the_last_whole_step(tmp_path, capsys, error):
    plain = {"wrap": lambda model: model}
    with pytest.raises(error):
        job(tmp_path, "loss", error=error, **plain).fit(9)
    assert f"Saved step 3 to {tmp_path}" in capsys.readouterr().err
    assert_goes_on_exactly([finish(tmp_path, **plain)], [finish(None, **plain)])


SCRIPT = """
import sys
sys.path.insert(0, {root!r})
from dtrain_nb import init_distributed
from tests.training.test_errors import job

init_distributed("cpu")
job("run", "backward", 1).fit(9)
"""


def test_an_error_on_one_rank_under_torchrun(pools, tmp_path, unbroken, capfd):
    from tests.cli.test_script import torchrun  # here, or the script would import it too

    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(root=str(Path(__file__).parents[2])))
    with pytest.raises(subprocess.CalledProcessError):
        torchrun(script)
    assert "ZeroDivisionError: backward" in capfd.readouterr().err
    assert_goes_on_exactly(pools(2).call(finish, tmp_path / "run"), unbroken)


def test_that_checkpoint_is_like_any_other(pools, tmp_path):
    """It exports, resumes on other ranks without a warning, and is pruned by the same trainer."""

    def fail_at(step):
        return lambda trainer: 1 / (trainer.step - step)

    def run(folder):
        trainer = toy.trainer(checkpoint_dir=folder, keep=1, save_every=2, callbacks=fail_at(3))
        with pytest.raises(ZeroDivisionError):
            trainer.fit(9)
        return trainer

    def go_on():
        trainer = run(tmp_path / "live")
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            trainer.fit(5)
        return trainer.checkpointer.steps()

    def resume():
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            trainer = toy.trainer(checkpoint_dir=tmp_path / "run")
        assert trainer.checkpointer.steps() == [2, 3]
        trainer.fit(5)
        return toy.outcome(trainer)

    assert pools(2).call(go_on)[0] == [5]
    pools(2).call(lambda: run(tmp_path / "run").step)
    assert dtrain("verify", tmp_path / "run") == 0
    assert dtrain("export", tmp_path / "run", tmp_path / "out") == 0
    exported = load_file(next((tmp_path / "out").glob("*.safetensors")))
    toy.assert_same(exported, toy.plain_run(3)["weights"])
    toy.assert_same(pools(3).call(resume)[2], toy.plain_run(5))


def test_replicated_weights_and_a_frozen_base_resume_too(pools, tmp_path):
    def build(wrap, **options):
        model = toy.net()
        model.blocks.requires_grad_(False)
        folder = tmp_path / wrap.__name__
        return toy.trainer(wrap(model), checkpoint_dir=folder, trainable_only=True, **options)

    def fail(wrap):
        with pytest.raises(ZeroDivisionError):
            build(wrap, callbacks=lambda trainer: 1 / (trainer.step - 2)).fit(9)

    def go_on(wrap):
        trainer = build(wrap)
        return trainer.step, trainer.fit(4)["loss"]

    model = toy.net()
    model.blocks.requires_grad_(False)
    expected = toy.plain_run(4, model)["loss"]
    for wrap in toy.shard, torch.nn.parallel.DistributedDataParallel:
        pools(2).call(fail, wrap)
        assert pools(3).call(go_on, wrap)[2] == (2, pytest.approx(expected, rel=1e-5))


@pytest.mark.filterwarnings("ignore:Step")
def test_an_error_after_a_rewind_continues_the_new_branch(tmp_path):
    trainer = toy.trainer(toy.net(), checkpoint_dir=tmp_path, save_every=2)
    trainer.fit(6)
    trainer.rewind(2)
    trainer.callbacks = lambda trainer: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.fit(6)
    assert trainer.checkpointer.steps() == [2, 3]
    trainer.callbacks = []
    trainer.fit(4)
    assert trainer.checkpointer.steps() == [2, 3, 4]
    assert len(list(tmp_path.glob("set-aside/*/step-*"))) == 2


def test_a_schedule_that_runs_out_costs_no_step(tmp_path):
    def build(folder, total):
        model, data = toy.net(), make_loader(toy.rows(), 6)
        optimizer, factors = torch.optim.AdamW(model.parameters()), [1, 0.5, 0.4, 0.3, 0.2, 0.1]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: factors[:total][n])
        options = {"scheduler": scheduler, "ema_decay": 0.8, "checkpoint_dir": folder}
        return Trainer(model, optimizer, toy.denoise, data, **options)

    with pytest.raises(IndexError):
        build(tmp_path, 3).fit(5)
    resumed, unbroken = build(tmp_path, 6), build(None, 6)
    assert resumed.step == 3 and resumed.fit(5) == unbroken.fit(5)
    toy.assert_same(toy.outcome(resumed), toy.outcome(unbroken))


def test_weights_that_an_optimizer_failed_on_are_replaced_only_if_asked(tmp_path, capsys):
    trainer = toy.trainer(toy.net(), checkpoint_dir=tmp_path)
    trainer.fit(1)
    trainer.optimizer.register_step_post_hook(lambda *_: 1 / (trainer.step - 4))
    with pytest.raises(ZeroDivisionError):
        trainer.fit(9)
    assert "Step 4 was NOT saved" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="are at step 4"):
        toy.trainer(trainer.model, checkpoint_dir=tmp_path)
    assert toy.trainer(trainer.model, checkpoint_dir=tmp_path, resume=1).step == 1


def test_an_error_before_any_update_leaves_no_checkpoint(tmp_path):
    with pytest.raises(KeyError):
        toy.trainer(toy.net(), lambda model, batch: batch["y"], checkpoint_dir=tmp_path).fit(3)
    assert not list(tmp_path.glob("*step*"))


def test_weights_that_could_not_be_saved_are_not_replaced(pools, tmp_path):
    def run():
        trainer = toy.trainer(checkpoint_dir=tmp_path)
        trainer.fit(2)
        trainer.callbacks = lambda trainer: 1 / (trainer.step - 4)
        full = mock.patch.object(writer, "write_file", side_effect=OSError("No space"))
        disk = full if dist.get_rank() == 1 else contextlib.nullcontext()
        said = io.StringIO()
        with disk, contextlib.redirect_stderr(said), pytest.raises(ZeroDivisionError):
            trainer.fit(9)
        with pytest.raises(ConfigError, match=r"are at step 4.*save\(\) first.*resume=2"):
            toy.trainer(trainer.model, checkpoint_dir=tmp_path)
        trainer.save()
        again = toy.trainer(trainer.model, checkpoint_dir=tmp_path)
        again.fit(5)
        return said.getvalue(), toy.outcome(again)

    said, found = pools(2).call(run)[1]
    assert "Step 4 was NOT saved" in said
    assert not [name for name in names_in(tmp_path) if name.startswith(".")]
    toy.assert_same(found, toy.plain_run(5))


def test_weights_that_were_trained_on_elsewhere_are_replaced_only_if_asked(tmp_path):
    model = toy.net()
    toy.trainer(model, checkpoint_dir=tmp_path).fit(2)
    assert toy.trainer(model, checkpoint_dir=tmp_path).step == 2
    toy.trainer(model).fit(1)
    with pytest.raises(ConfigError, match="have changed since step 2"):
        toy.trainer(model, checkpoint_dir=tmp_path)
    toy.trainer(model, checkpoint_dir=tmp_path, resume=2)
    toy.assert_same(toy.weights(model), toy.plain_run(2)["weights"])


def test_a_damaged_checkpoint_does_not_cost_its_live_weights(tmp_path):
    model = toy.net()
    toy.trainer(model, checkpoint_dir=tmp_path, save_every=1).fit(2)
    flip(tmp_path / "step-00000002/rank-00000.safetensors")
    with pytest.raises(CheckpointError, match="Step 2 is damaged"):
        toy.trainer(model, checkpoint_dir=tmp_path)


def test_a_script_of_two_phases_resumes_its_second(tmp_path):
    def script(steps):
        model = toy.net()
        toy.trainer(model).fit(3)
        second = toy.trainer(model, checkpoint_dir=tmp_path)
        return second.step, len(second.fit(steps)["loss"])

    assert [script(1), script(2)] == [(0, 1), (1, 2)]
