"""An assignment acts, checked as in the constructor, or raises."""

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import EMA, Checkpointer, ConfigError, Trainer, make_loader
from dtrain_nb.metrics import logger
from tests.training import toy
from tests.training.test_resuming import reading

FIXED = "model optimizer scheduler checkpoint_dir checkpointer resume trainable_only loss_scaling"
FIXED += " eval_data eval_every keep_best step history ema"


def test_what_would_do_nothing_is_refused(tmp_path):
    trainer = toy.trainer(toy.net(), checkpoint_dir=tmp_path, ema_decay=0.8)
    cases = [(trainer, name, 5, f"{name} is fixed") for name in FIXED.split()]
    cases += [
        (trainer, "save_evry", 5, "Did you mean 'save_every'"),
        (trainer, "lr", 0.1, "param_groups"),
        (trainer, "max_grad_norm", -1, "above 0"),
        (trainer, "save_every", 0, "at least 1"),
        (trainer, "keep", 0, "at least 1"),
        (trainer, "loss_fn", None, "must be a function"),
        (trainer, "callbacks", ["print"], "takes a function"),
        (trainer, "data", toy.rows(), "make_loader"),
        (trainer, "ema_decay", 1, "below 1"),
        (trainer, "ema_decay", None, "added or removed"),
        (trainer.data, "global_batch_size", 2, "call make_loader again"),
        (trainer.data, "epoch", 2, "epoch is fixed"),
        (trainer.data, "position", -1, "at least 0"),
        (trainer.ema, "decay", -1, "below 1"),
        (trainer.ema, "model", toy.net(), "model is fixed"),
        (trainer.ema, "decai", 0.5, "Did you mean 'decay'"),
        (trainer.checkpointer, "folder", tmp_path / "other", "folder is fixed"),
        (trainer.checkpointer, "keep", 0, "at least 1"),
        (trainer.checkpointer, "keep_best", 1, "needs keep"),
        (trainer.checkpointer, "state", {"step": 1}, "can't be restored"),
        (trainer.checkpointer, "kep", 1, "Did you mean 'keep'"),
        (toy.trainer(toy.net()), "keep", 1, "needs a checkpoint_dir"),
        (toy.trainer(toy.net()), "save_every", 1, "needs a checkpoint_dir"),
        (toy.trainer(toy.net()), "ema_decay", 0.9, "added or removed"),
    ]
    for owner, name, value, message in cases:
        with pytest.raises(ConfigError, match=message):
            setattr(owner, name, value)
    trainer.model = trainer.model
    trainer.fit(3)
    toy.assert_same(toy.outcome(trainer), toy.plain_run(3))


def test_the_others_act(tmp_path):
    options = {"checkpoint_dir": tmp_path, "keep": 1, "ema_decay": 0.1, "max_grad_norm": None}
    trainer, seen = toy.trainer(toy.net(), print, **options), []
    trainer.keep, trainer.save_every, trainer.ema_decay, trainer.max_grad_norm = None, 1, 0.8, 1.0
    trainer.loss_fn, trainer.callbacks = toy.denoise, lambda trainer: seen.append(trainer.step)
    trainer.fit(3)
    toy.assert_same(toy.outcome(trainer), toy.plain_run(3))
    assert seen == trainer.checkpointer.steps() == [1, 2, 3]
    trainer.keep = 2
    trainer.fit(4)
    assert trainer.checkpointer.steps() == [3, 4]


def test_a_checkpointers_and_an_emas_options_act(tmp_path):
    model = torch.nn.Linear(1, 1)
    checkpointer, ema = Checkpointer(tmp_path, {"model": model}), EMA(model)
    checkpointer.keep, checkpointer.keep_best, checkpointer.higher_is_better = 1, 1, True
    for step, metric in enumerate([1, 3, 2, 0]):
        checkpointer.save(step, metric=metric, blocking=True)
    assert checkpointer.steps() == [1, 3]
    ema.decay = 0
    torch.nn.init.ones_(model.bias)
    ema.update()
    assert ema.weights["bias"] == 1


def test_a_callback_may_rename_the_run(monkeypatch):
    trainer = toy.trainer(toy.net(), callbacks=lambda trainer: setattr(trainer, "name", "renamed"))
    names = []
    monkeypatch.setattr(logger, "start_run", lambda name, *_: names.append(name))
    trainer.fit(2)
    assert names == [None, "renamed"]


def test_a_callback_may_keep_its_own_values_on_the_trainer():
    def note(trainer):
        trainer.best = trainer.best_loss = min(trainer.history["loss"])
        trainer.lrs = [*getattr(trainer, "lrs", []), trainer.history["lr"][-1]]

    trainer = toy.trainer(toy.net(), callbacks=note)
    history = trainer.fit(3)
    assert (trainer.best_loss, trainer.lrs) == (min(history["loss"]), history["lr"])


def test_a_subclass_may_have_attributes_of_its_own():
    class Mine(Trainer):
        pass

    model = toy.net()
    mine = Mine(model, torch.optim.SGD(model.parameters()), toy.denoise, make_loader(toy.rows(), 6))
    mine.best = 0.5
    with pytest.raises(ConfigError, match="above 0"):
        mine.max_grad_norm = 0
    assert mine.best == 0.5


def test_new_data_starts_at_its_beginning_and_a_rerun_goes_on_in_it(tmp_path):
    def script(last):
        trainer, seen = reading(tmp_path, 32)
        trainer.fit(3)
        trainer.data = reading(None, 12)[0].data
        trainer.fit(last)
        return trainer, seen

    assert script(5)[1] == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3]
    with pytest.warns(UserWarning, match="fresh epoch"):
        trainer, seen = script(6)
    trainer.fit(epochs=1)
    assert seen == list(range(4, 12))
    trainer.data = reading(None, 12)[0].data
    trainer.fit(trainer.step + 1)
    assert seen[8:] == [0, 1]


def test_an_assigned_position_moves_the_run_and_a_look_does_not():
    trainer, seen = reading(None, 32)
    trainer.fit(1)
    trainer.data.next_step()
    trainer.fit(2)
    trainer.data.position = 5
    trainer.fit(3)
    assert seen == [0, 1, 2, 3, 10, 11]


def test_an_assignment_on_one_rank_is_refused_by_the_next_fit(pools):
    def run():
        for name, value in ("data", make_loader(toy.rows(), 6)), ("max_grad_norm", 2.0):
            trainer = toy.trainer()
            trainer.fit(1)
            if dist.get_rank() == 1:
                setattr(trainer, name, value)
            with pytest.raises(ConfigError, match=f"differ in .*{name}"):
                trainer.fit(2)

    pools(2).call(run)
