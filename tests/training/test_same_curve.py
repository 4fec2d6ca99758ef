"""The trainer against one plain process, on any number of ranks."""

from functools import partial

import diffusers  # noqa: F401  (pools preload what is imported here)
import pytest
import torch
import transformers  # noqa: F401
from torch import nn

from dtrain_nb import (
    SequenceParallel,
    Trainer,
    causal_lm_loss,
    ddpm_loss,
    flow_matching_loss,
    make_loader,
)
from tests import tiny
from tests.sharding.test_accumulation import Collectives
from tests.training import toy


@pytest.mark.parametrize(
    ("ranks", "device"),
    [(1, "cpu"), (2, "cpu"), (4, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)],
)
def test_uneven_steps_of_mixed_shapes(pools, ranks, device):
    def run(strategy, accumulation, **options):
        model = toy.shard(toy.net(), strategy, **options)
        trainer = toy.trainer(model, accumulation=accumulation, ema_decay=0.8)
        trainer.fit(2)
        next(iter(trainer.data))  # a look at the data costs no sample
        trainer.fit(5)
        return toy.outcome(trainer)

    expected = toy.plain_run(5)
    assert max(expected["grad_norm"]) > 1 > min(expected["grad_norm"])  # clipping takes part
    cases = [("FULL_SHARD", 1, {}), ("NO_SHARD", 3, {})]
    cases += [("HYBRID_SHARD", 2, {"num_replicate": 2})] * (ranks == 4)
    cases += [("SHARD_GRAD_OP", 2, {"cpu_offload": True})] * (ranks == 2)
    for strategy, accumulation, options in cases:
        for found in pools(ranks, device).call(run, strategy, accumulation, **options):
            toy.assert_same(found, expected)


def test_a_plain_model_and_ddp(pools):
    def run(ddp):
        model = toy.net()
        trainer = toy.trainer(nn.parallel.DistributedDataParallel(model) if ddp else model)
        trainer.fit(4)
        return {**toy.outcome(trainer), "weights": toy.weights(model)}

    toy.assert_same(pools(1).call(run, False)[0], toy.plain_run(4))
    toy.assert_same(pools(2).call(run, True)[1], toy.plain_run(4))


def stock_job(name):
    """Nine samples in two shapes, five to a step. One row has no labelled token."""
    if name == "llama":
        dataset = tiny.samples(name, 6, seq=12) + tiny.samples(name, 3, seed=1, seq=7)
        dataset[1]["labels"] = torch.full((12,), -100)
        return dataset, causal_lm_loss
    dataset = tiny.samples(name, 6) + tiny.samples(name, 3, seed=1, height=3, width=3)
    return dataset, partial(
        ddpm_loss if name == "pixart" else flow_matching_loss, caption_dropout=0.4
    )


def train_stock(name, degree, accumulation, bare=False):
    dataset, loss_fn = stock_job(name)
    sp = SequenceParallel(degree=degree) if degree > 1 or bare else None
    model = toy.shard(sp.apply(tiny.build(name)) if sp else tiny.build(name))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    data = make_loader(dataset, 5, grad_accumulation=accumulation, sequence_parallel=sp)
    if bare:
        loss_fn = lambda model, batch: model(**sp.shard(batch)).loss  # noqa: E731
    trainer = Trainer(
        model, optimizer, loss_fn, data, scheduler=toy.schedule(optimizer), max_grad_norm=1.0
    )
    history = trainer.fit(3)
    return {"loss": history["loss"], "grad_norm": history["grad_norm"]}


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("qwen_image", [(1, 1, 3), (2, 2, 1), (4, 1, 1), (4, 2, 2)]),
        ("pixart", [(2, 1, 2)]),
        ("llama", [(1, 1, 3), (2, 1, 2), (4, 4, 1), (4, 2, 2)]),
    ],
)
def test_stock_models_with_any_ranks_degree_and_accumulation(pools, name, cases):
    dataset, loss_fn = stock_job(name)
    expected = toy.plain_run(3, tiny.build(name), loss_fn, dataset, 5, lr=1e-3)
    for ranks, degree, accumulation in cases:
        for found in pools(ranks).call(train_stock, name, degree, accumulation):
            toy.assert_same(found, expected)


def test_the_bare_loss_of_a_sharded_batch_is_weighed_by_tokens(pools):
    def stock_loss(model, batch):
        count = (batch["labels"][:, 1:] != -100).sum()
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "labels")}
        return model(**inputs, num_items_in_batch=count.clamp(min=1)).loss, count

    expected = toy.plain_run(3, tiny.build("llama"), stock_loss, stock_job("llama")[0], 5, lr=1e-3)
    toy.assert_same(pools(4).call(train_stock, "llama", 2, 2, bare=True)[3], expected)


def chained(models, batch):
    return toy.denoise(lambda x: models["audio"](models["video"](models["frozen"](x))), batch)


def three_nets():
    frozen = toy.net(3).requires_grad_(False)
    return {"video": toy.net(1), "audio": toy.net(2), "frozen": frozen}


def test_several_modules_train_together_and_resume(pools, tmp_path):
    def run(steps):
        models = three_nets()
        optimizers = [
            torch.optim.AdamW(toy.shard(models[name]).parameters(), 0.02)
            for name in ("video", "audio")
        ]
        trainer = Trainer(
            models,
            optimizers,
            chained,
            make_loader(toy.rows(), 6),
            scheduler=[toy.schedule(optimizer) for optimizer in optimizers],
            max_grad_norm=1.0,
            ema_decay=0.8,
            checkpoint_dir=tmp_path,
        )
        assert trainer.step == steps - 2
        losses = trainer.fit(steps)["loss"]
        weights = toy.weights(nn.ModuleDict(models))
        averages = {f"{n}.{k}": v for n, ema in trainer.ema.items() for k, v in ema.weights.items()}
        return {"loss": losses, "weights": weights, "ema": toy.whole(averages)}

    expected = toy.plain_run(4, nn.ModuleDict(three_nets()), chained)
    expected["ema"] = {k: v for k, v in expected["ema"].items() if not k.startswith("frozen")}
    pools(2).call(run, 2)
    toy.assert_same(pools(1).call(run, 4)[0], expected)


def test_micro_batches_share_one_reduction_of_the_gradients(pools):
    def run():
        seen = []
        for micro_batches in 1, 3:
            model = toy.shard(toy.net())
            data = make_loader(toy.rows(12, lengths=(2,)), 12, grad_accumulation=micro_batches)
            job = Trainer(model, torch.optim.SGD(model.parameters(), 0.1), toy.denoise, data)
            with Collectives() as counter:
                job.fit(1)
            seen.append(counter.seen["reduce_scatter"])
        return seen

    for once, accumulated in pools(2).call(run):
        assert 0 < once == accumulated
