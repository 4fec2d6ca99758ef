"""Invalid gradients, fp16, callbacks and options."""

import contextlib
import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from dtrain_nb import ConfigError, DtrainError, SequenceParallel, Trainer, make_loader
from dtrain_nb.metrics import logger
from dtrain_nb.runtime.errors import CheckpointError
from dtrain_nb.training.modules import start_training
from tests import tiny
from tests.training import toy


def poisoned(trainer, steps, value):
    """On the last rank, `last.bias` gets this gradient in these steps."""

    def spoil(parameter):
        if trainer.step + 1 in steps and dist.get_rank() == dist.get_world_size() - 1:
            parameter.grad.to_local().fill_(value)

    trainer.model.last.bias.register_post_accumulate_grad_hook(spoil)
    return trainer


def test_an_invalid_step_is_skipped_on_all_ranks(pools):
    def run():
        trainer = poisoned(toy.trainer(ema_decay=0.8), {2}, math.nan)
        trainer.fit(1)
        before = toy.outcome(trainer)
        with contextlib.redirect_stdout(io.StringIO()) as out:
            trainer.fit(2)
        after = toy.outcome(trainer)
        for name in "weights", "ema":
            torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)
        assert trainer.scheduler.last_epoch == 1
        return trainer.fit(4), out.getvalue()

    (history, said), (other, _) = pools(2).call(run)
    assert history["skipped"] == other["skipped"] == [2]
    assert all(map(math.isfinite, history["loss"])) and math.isnan(history["grad_norm"][1])
    assert "Skipped step 2: NaN or infinite gradients in last.bias." in said


def test_invalid_steps_that_keep_coming_stop_the_run_by_name(pools):
    def run():
        trainer = poisoned(toy.trainer(batch_size=2), range(2, 12), math.inf)
        with pytest.raises(DtrainError, match=r"10 steps in a row.* in last\.bias\. None"):
            trainer.fit(100)
        return trainer.step, trainer.fit(13)["skipped"]

    assert pools(2).call(run) == [(11, list(range(2, 12)))] * 2


def test_huge_finite_gradients_are_clipped_and_not_skipped(pools):
    def run():
        return poisoned(toy.trainer(), {1}, 1e30).fit(2)

    history = pools(2).call(run)[0]
    assert history["skipped"] == [] and history["grad_norm"][0] == pytest.approx(1e30)
    assert math.isfinite(history["loss"][1])


def test_batches_with_no_labelled_token(pools):
    def run(labelled):
        def entropy(model, batch):
            labels = torch.where(batch["index"] < labelled, 1, -100)
            loss = torch.nn.functional.cross_entropy(model(batch["x"])[:, 0], labels)
            return loss, (labels >= 0).sum()  # NaN and 0 for most micro-batches

        return toy.trainer(loss_fn=entropy, batch_size=17, accumulation=4).fit(10)

    history = pools(2).call(run, 1)[0]
    first = toy.net()(toy.rows()[0]["x"])[0].log_softmax(0)[1]
    assert history["skipped"] == [] and history["loss"][0] == pytest.approx(-first.item())
    with pytest.raises(DtrainError, match="no labelled token"):
        pools(1).call(run, 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_scales_the_loss_by_itself_and_keeps_the_scale(pools, device, tmp_path):
    def run(size, steps, **options):
        def loss_fn(model, batch):
            return toy.denoise(model, batch) * size

        model = toy.shard(toy.net(), dtype=torch.float16)
        return toy.trainer(model, loss_fn, **options).fit(steps)

    pool, norm = pools(2, device), toy.plain_run(1)["grad_norm"][0]
    assert pool.call(run, 1e-8, 1, loss_scaling=False)[0]["grad_norm"] == [0]
    assert pool.call(run, 1e-8, 1)[0]["grad_norm"][0] == pytest.approx(1e-8 * norm, rel=0.01)

    # More overflows in a row than would stop a run in fp32, and a resume among them.
    pool.call(run, 1e4, 8, checkpoint_dir=tmp_path)
    history = pool.call(run, 1e4, 16, checkpoint_dir=tmp_path)[0]
    assert history["skipped"][:11] == list(range(1, 12)) and 16 not in history["skipped"]


def test_callbacks_evaluate_and_sample_without_changing_the_run(pools):
    def run():
        validation, seen = make_loader(toy.rows(7), 3, grad_accumulation=2), {}

        def watch(trainer):
            if trainer.step % 2 == 0:
                with trainer.ema.applied():
                    averaged = trainer.evaluate(validation)
                seen[trainer.step] = trainer.evaluate(validation), averaged
                with torch.no_grad():
                    trainer.model.eval()(torch.ones(1, 3))

        def in_training(model, batch):
            assert model.training == torch.is_grad_enabled()
            return toy.denoise(model, batch)

        trainer = toy.trainer(loss_fn=in_training, ema_decay=0.8, callbacks=[watch])
        trainer.fit(4)
        return toy.outcome(trainer), seen

    (found, seen), expected = pools(2).call(run)[1], toy.plain_run(4)
    toy.assert_same(found, expected)
    assert list(seen) == [2, 4]
    for loss, name in zip(seen[4], ["weights", "ema"], strict=True):
        model = toy.net()
        model.load_state_dict(expected[name])
        losses = [toy.denoise(model, batch).item() for (batch,) in make_loader(toy.rows(7), 1)]
        assert loss == pytest.approx(sum(losses) / 7, rel=1e-5)


def test_each_step_is_logged_and_fit_counts_from_the_start(pools):
    def run():
        trainer = toy.trainer()
        with mock.patch.object(logger, "log", wraps=logger.log) as log:
            first = trainer.fit(2)
            with contextlib.redirect_stdout(io.StringIO()) as out:
                assert trainer.fit(1) == first
            history = trainer.fit(3)
        assert len(first["loss"]) == 2 and history["lr"] == pytest.approx([0.02, 0.02, 0.018])
        assert all(parameter.grad is None for parameter in trainer.model.parameters())
        return [(call.args, call.kwargs) for call in log.call_args_list], history, out.getvalue()

    calls, history, said = pools(2).call(run)[0]
    assert [(step, values["total_steps"]) for (step,), values in calls] == [(1, 2), (2, 2), (3, 3)]
    assert [values["loss"] for _, values in calls] == history["loss"]
    assert calls[0][1]["samples_per_second"] > 0 and "Already at step 2" in said


def test_what_cannot_work_is_refused_on_all_ranks(pools):
    def run():
        model, data, plain = toy.shard(toy.net()), make_loader(toy.rows(), 4), toy.net()
        optimizer, stale = torch.optim.SGD(model.parameters()), torch.optim.SGD(plain.parameters())
        good = {"model": model, "optimizer": optimizer, "loss_fn": toy.denoise, "data": data}
        split = toy.shard(SequenceParallel(degree=2).apply(tiny.build("llama")))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        cases = [
            ({"model": plain, "optimizer": stale}, "NO_SHARD"),
            ({"optimizer": stale}, "after fsdp_wrapper"),
            ({"model": [model]}, "dict of modules"),
            ({"model": split}, r"make_loader\(sequence_parallel"),
            ({"optimizer": torch.optim.SGD}, "takes an optimizer"),
            ({"optimizer": None}, "optimizer"),
            ({"data": toy.rows()}, "must come from make_loader"),
            ({"scheduler": toy.schedule(stale)}, "another optimizer"),
            ({"scheduler": plateau}, "from a callback"),
            ({"max_grad_norm": -dist.get_rank() + 1}, "above 0"),
            ({"ema_decay": 1}, "below 1"),
            ({"save_every": 5}, "needs a checkpoint_dir"),
            ({"resume": 5}, "needs a checkpoint_dir"),
            ({"resume": "newer"}, "Did you mean 'never'"),
            ({"resume": False}, "'never' or a step"),
            ({"callbacks": ["evaluate"]}, "takes a function"),
            ({"loss_scaling": "yes"}, "True or False"),
            ({"loss_fn": lambda model, batch: model(batch["x"])}, "tensor of shape"),
            ({"loss_fn": lambda model, batch: {}}, "a dict without"),
            ({"loss_fn": lambda *args: (toy.denoise(*args),) * 2}, "two losses"),
        ]
        for change, message in cases:
            with pytest.raises(ConfigError, match=message):
                Trainer(**good | change).fit(1)
        for steps in 2.5, -1, 1 + dist.get_rank():
            with pytest.raises(ConfigError, match="steps"):
                Trainer(**good).fit(steps)
        with pytest.warns(UserWarning, match="No optimizer holds first.weight, first.bias"):
            Trainer(**good | {"optimizer": torch.optim.SGD(model.last.parameters())})
        trainer = toy.trainer(model)
        trainer.fit(2)
        return toy.outcome(trainer)

    toy.assert_same(pools(2).call(run)[0], toy.plain_run(2))


def test_a_pretrained_model_trains_in_training_mode_inside_any_wrapper():
    wrapped = get_peft_model(tiny.build("llama").eval(), LoraConfig(target_modules=["q_proj"]))
    frozen, norm = tiny.build("llama").requires_grad_(False).eval(), torch.nn.BatchNorm1d(2).eval()
    start_training(torch.nn.Sequential(wrapped, frozen, norm))
    assert all(part.training for part in wrapped.modules())
    assert not frozen.training and not norm.training


def test_state_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    model = toy.net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler, data = toy.schedule(optimizer), make_loader(toy.rows(), 6, device="cpu")
    scheduler.curve = lambda step: 1.0
    with pytest.raises(CheckpointError, match=r"scheduler\.curve is a function"):
        Trainer(model, optimizer, toy.denoise, data, scheduler=scheduler, checkpoint_dir=tmp_path)
