"""Trainers, checkpoints, the EMA and exports on a base whose adapters change."""

import pytest
import torch
from peft import PeftModel

from dtrain_nb import (
    EMA,
    Checkpointer,
    ConfigError,
    Trainer,
    causal_lm_loss,
    export_pretrained,
    fsdp_wrapper,
    make_loader,
)
from tests import tiny
from tests.sharding.common import error, fp32, loss_of, share, step, whole
from tests.sharding.test_adapters import add, frozen, lora, trainable

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


def trainer_of(model, folder, holds_all=False, **options):
    held = model.parameters() if holds_all else trainable(model).values()
    optimizer = torch.optim.AdamW(held, 1e-2)
    data = make_loader(tiny.samples("llama", 12), 6)
    options |= {"checkpoint_dir": folder, "trainable_only": True, "ema_decay": 0.5}
    return Trainer(model, optimizer, causal_lm_loss, data, **options)


def test_a_run_of_a_sweep_resumes_in_a_model_that_tried_nothing_else(pools, tmp_path):
    configs = {"first": lora("q_proj", "lm_head"), "second": lora("v_proj", r=4)}

    def sweep():
        model = fsdp_wrapper(frozen("llama"), fp32())
        for name, config in configs.items():
            trainer = trainer_of(add(model, config), tmp_path / name, save_every=2)
            losses = trainer.fit(4)["loss"]
            loss = loss_of(model, tiny.inputs("llama")).item()
            export_pretrained(model, tmp_path / "adapter")
            model.delete_adapter("default")
            with pytest.raises(ConfigError, match="new optimizer"):
                trainer.fit(5)
        export_pretrained(model, tmp_path / "base")
        return losses, loss

    def resumed():
        model = fsdp_wrapper(add(frozen("llama"), configs["second"], seed=7), fp32())
        return trainer_of(model, tmp_path / "second", resume=2).fit(4)["loss"]

    losses, loss = pools(2).call(sweep)[0]
    assert pools(3).call(resumed)[0] == pytest.approx(losses, rel=1e-5)
    base = tiny.model_class("llama").from_pretrained(tmp_path / "base")
    assert error(base.state_dict(), frozen("llama").state_dict()) == 0
    exported = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert loss_of(exported, tiny.inputs("llama")).item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("holds_all", [False, True])
def test_two_trainers_take_turns_and_resume_their_own_adapters(pools, tmp_path, holds_all):
    def start(folder, seed):
        model, trainers = fsdp_wrapper(frozen("llama"), fp32()), {}
        for name in "ab":
            add(model, lora("q_proj"), name, seed)
        for name in "ab":
            model.set_adapter(name)
            trainers[name] = trainer_of(model, tmp_path / folder / name, holds_all)
        return model, trainers

    def train(model, trainers, turns):
        for name in turns:
            model.set_adapter(name)
            trainers[name].fit(trainers[name].step + 1)
        return whole(dict(model.named_parameters()))

    def check():
        expected = train(*start("straight", 0), "ababa")
        train(*start("stopped", 0), "aba")  # so b's checkpoint has an old a
        model, trainers = start("stopped", 5)
        assert error(train(model, trainers, "ba"), expected) == 0
        if not holds_all:  # or it would train whichever adapter is active
            with pytest.raises(ConfigError, match="set_adapter"):
                trainers["b"].fit(9)

    pools(2).call(check)


def test_a_run_ends_when_a_callback_leaves_another_adapter_active(pools, tmp_path):
    def check():
        model = add(fsdp_wrapper(frozen("llama"), fp32()), lora("q_proj"))
        trainer = trainer_of(model, tmp_path, callbacks=lambda _: add(model, lora("v_proj"), "b"))
        with pytest.raises(ConfigError, match="set_adapter"):
            trainer.fit(2)
        assert trainer.step == 1
        trainer.callbacks = []
        model.set_adapter("default")
        assert all(trainer.fit(2)["grad_norm"])

    pools(2).call(check)


def test_an_ema_and_a_checkpointer_follow_the_adapters(pools, tmp_path):
    def train(model, ema):
        before = whole(trainable(model))
        optimizer = torch.optim.SGD(trainable(model).values(), 1.0)
        step(model, share(tiny.inputs("llama", 4)))
        optimizer.step()
        ema.update()
        return {key: (value + before[key]) / 2 for key, value in whole(trainable(model)).items()}

    def check():
        model = add(fsdp_wrapper(frozen("llama"), fp32()), lora("q_proj"), "one")
        ema = EMA(model, 0.5)
        saver = Checkpointer(tmp_path, {"model": model, "ema": ema}, trainable_only=True)
        train(model, ema)
        expected = train(add(model, lora("q_proj", "v_proj"), "two"), ema)
        saver.save(1, blocking=True)
        saved = whole(model.state_dict())

        other = add(fsdp_wrapper(frozen("llama"), fp32()), lora("q_proj"), "one", seed=3)
        add(other, lora("q_proj", "v_proj"), "two", seed=4)
        Checkpointer(tmp_path, {"model": other, "ema": EMA(other)}).resume()
        assert error(whole(other.state_dict()), saved) == 0

        model.delete_adapter("one")
        assert error(whole(ema.state_dict()), expected) < 1e-6

    pools(2).call(check)
