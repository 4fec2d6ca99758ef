"""The code of the guide's page on DMD, against the paper's formulas in one plain process."""

import json
import re
import warnings
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close

from dtrain_nb import FSDPConfig, fsdp_wrapper, make_loader, sample_rand, sample_randn
from dtrain_nb.models.families.qwen_image import QwenImage
from dtrain_nb.runtime.tensors import local_part, shard_like, whole_tensor
from tests import tiny

PAGE = json.loads((Path(__file__).parents[3] / "nbs/guide/dmd.ipynb").read_text("utf-8"))
TEXT = "".join(line for cell in PAGE["cells"] for line in cell["source"])
_, ADAPTERS, LOSS, _ = re.findall(r"```py\n(.*?)```", TEXT, re.S)
SAMPLES = 6


def adapter_weights(model):
    return {name: p for name, p in model.named_parameters() if "lora_" in name}


def train(folder, steps, recompute="none", loss=LOSS):
    """The adapters' weights after each step, and the step's gradients."""
    config = FSDPConfig(mixed_precision_dtype=None, recompute=recompute)
    model = fsdp_wrapper(tiny.build("qwen_image").requires_grad_(False), config)
    data = make_loader(tiny.samples("qwen_image", 12), SAMPLES, grad_accumulation=2)
    page = {"model": model, "data": data, "folder": folder}
    exec(ADAPTERS, page)
    # New adapters change nothing, so the three models couldn't be told apart.
    generator = torch.Generator().manual_seed(0)
    for weight in adapter_weights(model).values():
        values = 0.3 * torch.randn(weight.shape, generator=generator)
        local_part(weight).copy_(local_part(shard_like(values, weight)))
    exec(loss, page)
    seen = {}

    def record(trainer):
        weights = adapter_weights(model)
        seen[trainer.step] = (
            {name: whole_tensor(p).clone() for name, p in weights.items()},
            {name: whole_tensor(p.grad) for name, p in weights.items() if p.grad is not None},
        )

    page["trainer"].callbacks = [record]
    page["trainer"].fit(steps)
    return seen


def expected_gradients(weights, step):
    """From three separate models."""
    models = {name: tiny.build("qwen_image") for name in ("real", "generator", "fake")}
    for name in "generator", "fake":
        models[name].add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v"]), name)
        models[name].load_state_dict(weights, strict=False)
    data = make_loader(tiny.samples("qwen_image", 12), SAMPLES)
    data.seek(step - 1)
    (batch,) = data.next_step()

    def denoise(name, latents, level, text=batch):
        text = {key: text[key] for key in ("prompt_embeds", "prompt_mask") if key in text}
        velocity = QwenImage().predict(models[name], latents, level.flatten(), text)
        return latents - level * velocity

    start = sample_randn(batch, batch["latents"], stream="generator")
    sample = denoise("generator", start, torch.ones(SAMPLES, 1, 1, 1))
    level = (0.02 + 0.96 * sample_rand(batch)).bfloat16().float().view(-1, 1, 1, 1)
    noisy = (1 - level) * sample.detach() + level * sample_randn(batch, sample)
    fake = denoise("fake", noisy, level)
    if step % 6:
        trained = "fake"
        ((fake - sample.detach()) / level).square().mean().backward()
    else:
        trained = "generator"
        empty = {"prompt_embeds": batch["empty_prompt_embeds"]}
        real = 4 * denoise("real", noisy, level) - 3 * denoise("real", noisy, level, empty)
        scale = (sample - real).abs().mean((1, 2, 3), keepdim=True)
        sample.backward(((fake - real) / scale).detach() / sample.numel())
    weights = adapter_weights(models[trained])
    return {name: p.grad for name, p in weights.items() if p.grad is not None}


@pytest.mark.parametrize(("ranks", "recompute"), [(1, "none"), (2, "full"), (3, "none")])
def test_each_step_gives_one_adapter_the_papers_gradient(pools, tmp_path, ranks, recompute):
    seen = pools(ranks).call(train, tmp_path, 7, recompute)[0]
    for step in 5, 6, 7:
        before, (after, gradients) = seen[step - 1][0], seen[step]
        assert_close(gradients, expected_gradients(before, step), rtol=1e-4, atol=1e-6)
        changed = {name for name in after if not torch.equal(after[name], before[name])}
        assert changed and changed == gradients.keys()


def test_a_loss_that_ends_with_the_wrong_adapter_gets_a_warning(pools, tmp_path):
    forgetful = "".join(LOSS.rsplit('    model.set_adapter("generator")\n', 1))

    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(tmp_path, 6, loss=forgetful)
        return sum("trained nothing" in str(warning.message) for warning in caught)

    assert pools(2).call(run) == [1, 1]


def test_it_resumes_on_other_ranks_before_and_after_the_generators_first_step(pools, tmp_path):
    whole = pools(2).call(train, tmp_path / "whole", 12)[0]
    for ranks, first, last in (2, 1, 5), (3, 6, 6), (1, 7, 12):
        seen = pools(ranks).call(train, tmp_path / "parts", last)[0]
        assert min(seen) == first
        assert_close(seen[last], whole[last], rtol=1e-4, atol=1e-5)
