"""Further metrics, evaluation, epochs, streams and rewinding, against one plain process."""

import contextlib
import gc
import io
import json
import math
import re
import weakref

import pytest
import torch
from IPython.lib.pretty import pretty

from dtrain_nb import ConfigError, DtrainError, Trainer, log, make_loader
from dtrain_nb.metrics import logger
from tests.training import toy


def with_metrics(model, batch):
    odd = batch["index"] % 2
    errors = (model(batch["x"]) - batch["x"]).square().mean((1, 2))
    weights = 1 + batch["index"]
    result = {"loss": (errors * weights).sum() / weights.sum(), "count": weights.sum()}
    return result | {"odd": (odd * weights).sum() / weights.sum()}


def test_further_metrics_are_weighed_as_the_loss_is(pools):
    def run():
        return toy.trainer(loss_fn=with_metrics, accumulation=2).fit(4)

    def as_pair(model, batch):
        result = with_metrics(model, batch)
        return result["loss"], result["count"]

    data = make_loader(toy.rows(), 6)
    steps = [torch.cat([batch["index"] for batch in data.next_step()]) for _ in range(4)]
    expected = [(((i % 2) * (1 + i)).sum() / (1 + i).sum()).item() for i in steps]
    for history in pools(3).call(run):
        assert history["odd"] == pytest.approx(expected)
        toy.assert_same({"loss": history["loss"]}, toy.plain_run(4, loss_fn=as_pair))


def test_a_metric_may_come_late_and_from_one_rank(pools):
    def run():
        def loss_fn(model, batch):
            now = torch.distributed.get_rank() == 1 and trainer.step in (1, 3)
            return {"loss": toy.denoise(model, batch), "rare": 7 if now else None}

        trainer = toy.trainer(loss_fn=loss_fn)
        return trainer.fit(5)["rare"]

    for rare in pools(2).call(run):
        assert rare == pytest.approx([math.nan, 7, math.nan, 7, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("result", "message"),
    [({"los": 1}, 'without "loss"'), ({"lr": 1}, "Rename"), ({"all": torch.ones(2)}, "one number")],
)
def test_a_bad_dict_is_refused(result, message):
    def loss_fn(model, batch):
        return result if "los" in result else {"loss": toy.denoise(model, batch), **result}

    with pytest.raises(ConfigError, match=message):
        toy.trainer(toy.net(), loss_fn).fit(1)


def test_evaluation_gives_the_plain_loss_and_leaves_the_run_alone(pools):
    def noisy(model, batch):
        return {
            "loss": toy.denoise(model, batch) + 0 * torch.rand(()),
            "index": batch["index"].float().mean(),
        }

    def run(evaluates):
        torch.manual_seed(0)
        options = {"eval_data": make_loader(toy.rows(7), 4), "eval_every": 2} if evaluates else {}
        trainer = toy.trainer(toy.shard(toy.net(dropout=0.3)), noisy, **options)
        return trainer.fit(4), toy.weights(trainer.model)

    (plain, _), (history, weights) = (pools(2).call(run, flag)[0] for flag in (False, True))
    assert history["loss"] == plain["loss"] and "eval_loss" not in plain
    model = toy.net()
    model.load_state_dict(weights)
    losses = [toy.denoise(model, batch).item() for (batch,) in make_loader(toy.rows(7), 1)]
    assert list(history["eval_loss"]) == [2, 4] and history["eval_index"] == pytest.approx(
        {2: 3, 4: 3}
    )
    assert history["eval_loss"][4] == pytest.approx(sum(losses) / 7, rel=1e-5)


def test_epochs_count_from_the_start_and_are_evaluated():
    trainer = toy.trainer(toy.net(), eval_data=make_loader(toy.rows(4), 4))
    trainer.fit(1)
    history = trainer.fit(epochs=2)
    assert trainer.step == 6 and list(history["eval_loss"]) == [1, 3, 6]
    for arguments in {}, {"steps": 9, "epochs": 3}, {"epochs": -1}, {"epochs": "3"}:
        with pytest.raises(ConfigError, match="epochs"):
            trainer.fit(**arguments)


def test_the_best_step_is_saved_and_outlives_a_resume(tmp_path):
    def build():
        def loss_fn(model, batch):
            loss = toy.denoise(model, batch)
            return loss if model.training else 0 * loss + abs(trainer.step - 4)

        options = {"eval_data": make_loader(toy.rows(2), 2), "eval_every": 2, "keep_best": 1}
        trainer = toy.trainer(toy.net(), loss_fn, checkpoint_dir=tmp_path, keep=1, **options)
        return trainer

    build().fit(7)
    trainer = build()
    assert trainer.fit(11)["eval_loss"] == {2: 2, 4: 0, 6: 2, 8: 4, 10: 6}
    assert trainer.checkpointer.steps() == [4, 11]


def test_a_failing_evaluation_costs_no_training(tmp_path):
    trainer = toy.trainer(toy.net(), checkpoint_dir=tmp_path, eval_data=make_loader([{"y": 1}], 1))
    with pytest.raises(KeyError):
        trainer.fit(3)
    assert trainer.checkpointer.steps() == [3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_every": 5}, "needs eval_data"),
        ({"keep_best": 1}, "checkpoint_dir"),
        ({"eval_data": [1]}, "`eval_data` must"),
    ],
)
def test_evaluation_options_are_checked(options, message):
    with pytest.raises(ConfigError, match=message):
        toy.trainer(toy.net(), **options)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(toy.rows(lengths=(2,)))


def test_a_generator_is_refused_for_evaluation():
    with pytest.raises(ConfigError, match="which a generator can't be"):
        toy.trainer(toy.net(), eval_data=make_loader(iter(toy.rows()), 4))


def test_a_stream_ends_fit_and_resumes_on_other_ranks(pools, tmp_path):
    def run(steps, folder):
        model = toy.shard(toy.net())
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        options = {"checkpoint_dir": tmp_path / folder, "eval_data": make_loader(Stream(), 8)}
        return Trainer(model, optimizer, toy.denoise, make_loader(Stream(), 4), **options).fit(
            steps
        )

    whole = pools(2).call(run, None, "whole")[0]
    pools(2).call(run, 2, "parts")
    for history in pools(3).call(run, 100, "parts"):
        assert len(history["loss"]) == 5 and history["loss"] == pytest.approx(
            whole["loss"], rel=2e-5
        )
        assert history["eval_loss"][5] == pytest.approx(whole["eval_loss"][5], rel=2e-5)


def test_rewind_repeats_the_run_and_deletes_nothing(pools, tmp_path):
    def run():
        model = toy.shard(toy.net(dropout=0.3))
        trainer = toy.trainer(model, checkpoint_dir=tmp_path, save_every=2, ema_decay=0.8)
        trainer.fit(6)
        first = toy.outcome(trainer)
        with pytest.raises(DtrainError, match="6, 4, 2"):
            trainer.rewind(3)
        trainer.rewind(2)
        assert trainer.step == len(trainer.history["loss"]) == 2
        assert trainer.checkpointer.steps() == [2, 4, 6]
        with pytest.warns() if torch.distributed.get_rank() == 0 else contextlib.nullcontext():
            trainer.fit(6)
        torch.testing.assert_close(toy.outcome(trainer), first, rtol=0, atol=0)

    pools(2).call(run)
    assert len(list(tmp_path.rglob("manifest.json"))) == 5


@pytest.mark.filterwarnings("ignore:Step")
def test_a_callback_may_rewind(tmp_path):
    def back(trainer):
        if trainer.step == 3 and not rewound:
            rewound.append(trainer.rewind(2))

    rewound = []
    trainer = toy.trainer(toy.net(), checkpoint_dir=tmp_path, save_every=2, callbacks=back)
    trainer.fit(5)
    toy.assert_same(toy.outcome(trainer), toy.plain_run(5))
    assert rewound


def test_a_callbacks_curve_comes_back_on_other_ranks(pools, tmp_path):
    def run(steps):
        logger.start_run("another", {}, 0)
        callback = lambda trainer: log(trainer.step, twice=2 * trainer.step)  # noqa: E731
        toy.trainer(checkpoint_dir=tmp_path, callbacks=callback, name=f"to {steps}").fit(steps)
        return logger.run_state()

    pools(2).call(run, 3)
    resumed = pools(3).call(run, 5)[0]
    assert resumed["curves"]["twice"]["value"].tolist() == [2, 4, 6, 8, 10]


def test_a_changed_setting_is_marked(monkeypatch):
    marks, trainer = [], toy.trainer(toy.net(), scheduler=None)
    monkeypatch.setattr(logger, "mark", lambda *mark: marks.append(mark))
    trainer.fit(2)
    trainer.fit(3)
    trainer.optimizer.param_groups[0]["lr"], trainer.max_grad_norm = 0.001, 2
    trainer.fit(4)
    assert marks == [(3, "lr 0.02 → 0.001; max_grad_norm 1 → 2")]


def test_the_history_is_a_dict_that_shows_in_a_line():
    history = toy.trainer(toy.net()).fit(30)
    assert pretty(history).startswith("History(30 steps, loss ") and len(pretty(history)) < 120
    torch.save(history, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file) == json.loads(json.dumps(history)) == history


def test_a_trainer_is_freed_without_a_collection(tmp_path):
    gc.disable()
    try:
        trainer = toy.trainer(toy.net(), checkpoint_dir=tmp_path, ema_decay=0.9)
        trainer.fit(2)
        weight = weakref.ref(trainer.model)
        del trainer
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_nan_in_evaluation_names_its_samples_and_changes_no_loss(pools, as_stream):
    def run():
        samples = toy.rows(lengths=(2,))
        for index in 3, 14:
            samples[index]["x"][0, 0] = torch.nan

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(samples)

        held_out = make_loader(Stream() if as_stream else samples, 6, shuffle=False)
        trainer = toy.trainer(eval_data=held_out, eval_every=2)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            trainer.fit(3)
        return printed.getvalue(), toy.outcome(trainer)

    printed, found = pools(2).call(run)[0]
    assert "NaN or infinite in 2 of its batches" in printed
    assert re.findall(r"sample (\d+)", printed) == ["3", "14"]
    assert printed.count("batch['x'] wasn't finite to begin with") == 2
    toy.assert_same(found, toy.plain_run(3))
