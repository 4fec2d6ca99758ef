import contextlib
import errno
import io
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import CheckpointError, ConfigError, Pool, RankError, Trainer, make_loader
from tests.training import toy


def test_the_same_curve_across_a_kill_and_a_resume_on_other_numbers_of_ranks(pools, tmp_path):
    def run(steps, accumulation, die_at=None):
        def die(trainer):
            if trainer.step == die_at:
                trainer.checkpointer.wait()
                if dist.get_rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)

        trainer = toy.trainer(
            toy.shard(toy.net(seed=0 if die_at else 5)),
            accumulation=accumulation,
            ema_decay=0.8,
            checkpoint_dir=tmp_path,
            save_every=2,
            keep=1,
            callbacks=[die],
        )
        start = trainer.step
        trainer.fit(steps)
        return start, toy.outcome(trainer), trainer.checkpointer.steps()

    with Pool(2, "cpu") as pool, pytest.raises(RankError, match="SIGKILL"):
        pool.call(run, 9, 1, die_at=5)
    assert pools(4).call(run, 7, 2)[0][0] == 4
    start, found, kept = pools(1).call(run, 9, 3)[0]
    assert (start, kept) == (7, [9])
    toy.assert_same(found, toy.plain_run(9))


def test_on_the_same_ranks_it_goes_on_bit_for_bit_even_with_dropout(pools, tmp_path):
    def run(*stops, **options):
        for seed, steps in enumerate(stops):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(10 * seed + dist.get_rank())
                trainer = toy.trainer(toy.shard(toy.net(dropout=0.3)), ema_decay=0.8, **options)
                trainer.fit(steps)
        return toy.outcome(trainer)

    found = pools(2).call(run, 2, 4, checkpoint_dir=tmp_path)
    torch.testing.assert_close(found, pools(2).call(run, 4), rtol=0, atol=0)


def build_and_listen(folder, **options):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        trainer = toy.trainer(checkpoint_dir=folder, **options)
    return trainer, out.getvalue()


def test_every_resume_is_announced_with_what_it_overrode(pools, tmp_path):
    def run():
        trainer, fresh = build_and_listen(tmp_path, save_every=2)
        trainer.fit(5)
        assert trainer.checkpointer.steps() == [2, 4, 5]
        same = build_and_listen(tmp_path)[1]
        trainer, changed = build_and_listen(tmp_path, batch_size=3, resume=2)
        assert len(trainer.history["loss"]) == trainer.step == 2
        trainer.fit(4)
        with pytest.raises(ConfigError, match=r"resume='never', but .* up to step 4"):
            build_and_listen(tmp_path, resume="never")
        assert build_and_listen(tmp_path / "new", resume="never")[0].step == 0
        return fresh, same, changed, toy.outcome(trainer)

    (fresh, same, changed, found), quiet = pools(2).call(run)
    assert fresh == "" and same == f"Resumed from step 5 in {tmp_path}.\n"
    assert "Resumed from step 2" in changed
    assert "global_batch_size is 6, not 3" in changed and quiet[:3] == ("", "", "")
    toy.assert_same(found, toy.plain_run(4))


def test_saving_only_what_trains(pools, tmp_path):
    def run(steps):
        model = toy.net()
        model.blocks.requires_grad_(False)
        optimizer = torch.optim.AdamW(toy.shard(model).parameters(), 0.02)
        options = {"scheduler": toy.schedule(optimizer), "max_grad_norm": 1.0, "ema_decay": 0.8}
        data = make_loader(toy.rows(), 6)
        trainer = Trainer(
            model,
            optimizer,
            toy.denoise,
            data,
            checkpoint_dir=tmp_path,
            trainable_only=True,
            **options,
        )
        return {"loss": trainer.fit(steps)["loss"], "weights": toy.weights(model)}

    model = toy.net()
    model.blocks.requires_grad_(False)
    pools(2).call(run, 1)
    toy.assert_same(pools(2).call(run, 3)[0], toy.plain_run(3, model))
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.safetensors"))
    assert b"first.weight" in stored and b"blocks.0.linear.weight" not in stored


def test_a_save_follows_the_callbacks_and_can_be_made_after_one_fails(tmp_path):
    drawn = []

    def draw(trainer):
        drawn.append(torch.rand(()))
        if trainer.step == 2:
            raise ZeroDivisionError

    options = {"checkpoint_dir": tmp_path, "save_every": 1, "callbacks": [draw]}
    trainer = toy.trainer(toy.net(), **options)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(2)
    trainer = toy.trainer(toy.net(), resume=1, **options)
    trainer.save_every = None
    with pytest.raises(ZeroDivisionError):
        trainer.fit(2)
    assert drawn[2] == drawn[1] != drawn[0]
    trainer.save()
    trainer.checkpointer.wait()
    assert trainer.checkpointer.steps() == [1, 2]


def test_a_callback_that_fails_at_the_first_save_leaves_that_checkpoint(pools, tmp_path):
    def sample(trainer):
        assert trainer.step < 2 or dist.get_rank() == 0, "out of memory"

    def run(steps, *callbacks):
        trainer = toy.trainer(checkpoint_dir=tmp_path, save_every=2, callbacks=callbacks)
        return trainer.step, trainer.fit(steps)["loss"]

    with pytest.raises(RankError, match="out of memory"):
        pools(2).call(run, 3, sample)
    resumed_at, losses = pools(2).call(run, 3)[0]
    assert resumed_at == 2
    assert losses == pytest.approx(toy.trainer(toy.net()).fit(3)["loss"], rel=1e-5)


def test_a_read_only_folder_resumes_and_refuses_to_train(pools, tmp_path):
    def run():
        toy.trainer(checkpoint_dir=tmp_path).fit(2)

        def refuse(path, *args, **kwargs):  # root may write anywhere, whatever the mode says
            raise OSError(errno.EROFS, "Read-only file system", str(path))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("os.mkdir", refuse)
            patch.setattr("pathlib.Path.mkdir", refuse)  # which on Python 3.10 has its own copy
            trainer = toy.trainer(checkpoint_dir=tmp_path)
            assert len(trainer.fit(2)["loss"]) == 2
            with pytest.raises(CheckpointError, match="nothing that is trained now could be saved"):
                trainer.fit(100)
        return trainer.step

    assert pools(2).call(run) == [2, 2]


def reading(folder, count, batch_size=2):
    """A trainer on `count` samples in their order, and the list of those that it has read."""
    model, seen = toy.net(), []

    def loss_fn(model, batch):
        seen.extend(batch["index"].tolist())
        return toy.denoise(model, batch)

    data = make_loader(toy.rows(count, lengths=(2,)), batch_size, shuffle=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return Trainer(model, optimizer, loss_fn, data, checkpoint_dir=folder), seen


def test_rewinding_onto_a_changed_dataset_begins_an_epoch_as_resuming_does(tmp_path):
    reading(tmp_path, 10)[0].fit(3)
    with pytest.warns(UserWarning, match="fresh epoch"):
        trainer, seen = reading(tmp_path, 16)
        trainer.fit(5)
        trainer.rewind(3)
    trainer.fit(5)
    assert seen == [0, 1, 2, 3] * 2


def test_checkpoints_follow_a_loader_that_was_assigned_later(tmp_path):
    whole, expected = reading(None, 32)
    stopped, seen = reading(tmp_path, 32)
    for trainer, steps in (whole, 4), (stopped, 3):
        trainer.fit(1)
        trainer.data = reading(None, 32, batch_size=4)[0].data
        trainer.fit(steps)
    resumed, rest = reading(tmp_path, 32, batch_size=4)
    resumed.fit(4)
    assert seen + rest == expected


def test_every_resume_onto_a_changed_dataset_warns(tmp_path):
    reading(tmp_path, 10)[0].fit(1)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("default")
        for _ in range(3):
            reading(tmp_path, 16)
    assert sum("fresh epoch" in str(warning.message) for warning in given) == 3
