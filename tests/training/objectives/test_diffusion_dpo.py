"""`dpo_loss` on images and video, against Diffusion-DPO's formula in one plain process."""

import math
from functools import partial

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

import dtrain_nb as dt
from dtrain_nb.runtime.tensors import whole_tensor
from tests import tiny

BETA, PAIRS = 20.0, 7
FP32 = dt.FSDPConfig(mixed_precision_dtype=None)


def pairs(name):
    both = zip(tiny.samples(name, PAIRS), tiny.samples(name, PAIRS, seed=1), strict=True)
    return [
        chosen | {"rejected_latents": rejected["latents"], "loss_weight": torch.tensor(1 + i / 4)}
        for i, (chosen, rejected) in enumerate(both)
    ]


def with_adapter(name, new=False):
    model = tiny.build(name).requires_grad_(False)
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=new)
    return inject_adapter_in_model(config, model)


def formula(name, reference_seed):
    """The loss and the gradients, with each half of the pairs in a call of its own."""
    model, reference = with_adapter(name), tiny.build(name, reference_seed)
    (batch,) = dt.make_loader(pairs(name), PAIRS).next_step()
    rejected, weights = batch.pop("rejected_latents"), batch.pop("loss_weight")
    error = partial(dt.ddpm_loss if name == "pixart" else dt.flow_matching_loss, reduction="none")
    won, lost = (
        error(model, half) - error(reference, half)
        for half in (batch, {**batch, "latents": rejected})
    )
    loss = (-logsigmoid(-BETA / 2 * (won - lost)) * weights).mean()
    loss.backward()
    return loss.item(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def one_step(name, reference_seed, split):
    model, reference = dt.fsdp_wrapper(with_adapter(name), FP32), None
    if reference_seed:
        reference = dt.fsdp_wrapper(tiny.build(name, reference_seed).requires_grad_(False), FP32)
    sp = dt.SequenceParallel("ulysses_attn") if split else None
    if sp:
        sp.apply(model)
    data = dt.make_loader(pairs(name), PAIRS, grad_accumulation=2, sequence_parallel=sp)
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
    gradients = {}

    def record(_):
        gradients.update({n: whole_tensor(p.grad) for n, p in trained.items()})

    loss_fn = partial(dt.dpo_loss, beta=BETA, reference=reference)
    optimizer = torch.optim.SGD(trained.values(), 0.1)
    history = dt.Trainer(model, optimizer, loss_fn, data, callbacks=[record]).fit(1)
    return history["loss"][0], gradients


@pytest.mark.parametrize(
    ("name", "ranks", "reference_seed", "split"),
    [
        ("pixart", 1, 0, False),
        ("qwen_image", 2, 1, False),
        ("wan", 3, 0, False),
        ("wan", 2, 0, True),
    ],
)
def test_a_step_has_the_formulas_loss_and_gradients(pools, name, ranks, reference_seed, split):
    found = pools(ranks).call(one_step, name, reference_seed, split)[0]
    assert_close(found, formula(name, reference_seed), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["pixart", "qwen_image", "wan"])
def test_a_new_adapter_starts_at_ln_2(name):
    (batch,) = dt.make_loader(pairs(name), PAIRS).next_step()
    del batch["loss_weight"]
    loss = dt.dpo_loss(with_adapter(name, new=True), batch)["loss"]
    assert loss.item() == pytest.approx(math.log(2), abs=1e-6)
