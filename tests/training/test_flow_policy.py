"""Flow-GRPO's sampler, against the stock pipelines and against the loss's view of its steps."""

from unittest import mock

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from peft import LoraConfig

from dtrain_nb import ConfigError, FSDPConfig, SequenceParallel, fsdp_wrapper, sample_randn
from dtrain_nb.training.objectives.sde import step_distribution
from dtrain_nb.training.rollouts import flow
from dtrain_nb.training.rollouts.flow import FlowPolicy
from dtrain_nb.training.rollouts.policy import Draw
from tests import tiny_pipelines
from tests.training.test_samples import SMALL, SOURCE, options_of, pixels

PROMPTS = ["a fox", {"prompt": "an owl", "answer": 2}]
DRAWS = [Draw(0, 11), Draw(1, 12)]
FLOWS = sorted(name for name in tiny_pipelines.MAKERS if not name.startswith(("pixart", "unet")))
STEPS = {"num_inference_steps": 3}


def stock_sample(pipeline, prompt, seed, shape, options):
    """What `pipeline` makes from the first latents of this seed."""
    noise = sample_randn({"sample_seed": [seed]}, torch.empty(1, *shape))
    if "Flux2" in type(pipeline).__name__:
        noise = torch.nn.functional.pixel_unshuffle(noise, 2)
    elif type(pipeline).__name__.startswith("Qwen"):
        noise = noise[:, None]
    with mock.patch(f"{type(pipeline).__module__}.randn_tensor", return_value=noise):
        return pipeline(prompt=prompt, **options, output_type="pil")[0][0]


def assert_ratios_are_one(policy, model, rollouts):
    batches = policy.batches(rollouts)
    for batch in batches:
        logprobs = step_distribution(model, batch).logprobs
        assert logprobs.shape == (len(rollouts), 1) and logprobs.dtype == torch.float32
        assert torch.equal(logprobs, batch["sampled_logprobs"])
        logprobs.sum().backward()
    return batches


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", FLOWS)
@tiny_pipelines.small_sources()
def test_without_noise_the_samples_are_the_stock_pipelines(name):
    pipeline, options = tiny_pipelines.build(name), options_of(name) | STEPS
    if name == "wan22":
        options["guidance_scale_2"] = 2.0
    if name == "wan_i2v":
        options["max_sequence_length"] = 512
    if name in ("qwen_edit", "flux2"):  # the size follows the source's
        del options["height"], options["width"]
    model = pipeline.transformer
    policy = FlowPolicy(model, pipeline, PROMPTS, options | {"noise_level": 1e-9})
    (rollouts,) = policy.sample([DRAWS])
    shape = assert_ratios_are_one(policy, model, rollouts)[0]["latents"].shape[1:]
    for rollout, prompt in zip(rollouts, ["a fox", "an owl"], strict=True):
        stock = pixels(stock_sample(pipeline, prompt, rollout.draw.seed, shape, options))
        assert stock.std() > 3
        np.testing.assert_allclose(pixels(rollout.sample), stock, atol=1)


def test_steps_follow_the_papers_formula():
    pipeline = tiny_pipelines.build("sd3")
    model, other = pipeline.transformer, tiny_pipelines.build("sd3").transformer
    other.proj_out.weight.data *= 2
    policy = FlowPolicy(model, pipeline, PROMPTS, SMALL | STEPS)
    batches = policy.batches(policy.sample([DRAWS])[0])
    pipeline.scheduler.set_timesteps(3)
    sigmas = pipeline.scheduler.sigmas
    assert len(batches) == 2 and sigmas[0] == 1

    def normal(model, batch, index):
        x, t, dt = batch["latents"], sigmas[index], sigmas[index + 1] - sigmas[index]
        good, bad = (
            model(x, batch[f"{p}prompt_embeds"], batch[f"{p}pooled_prompt_embeds"], 1000 * t[None])
            for p in ("", "negative_")
        )
        v = bad.sample + 7 * (good.sample - bad.sample)
        noise = 0.7 * (t / (1 - sigmas[1])).sqrt()
        mean = x + (v + noise**2 / (2 * t) * (x + (1 - t) * v)) * dt
        return torch.distributions.Normal(mean, noise * (-dt).sqrt())

    for index, batch in enumerate(batches):
        ours, expected = step_distribution(model, batch), normal(model, batch, index)
        logprobs = expected.log_prob(batch["next_latents"]).mean((1, 2, 3))
        kl = torch.distributions.kl_divergence(expected, normal(other, batch, index))
        kl = kl.mean((1, 2, 3))
        our_kl = ours.kl(step_distribution(other, batch))[:, 0]
        torch.testing.assert_close((ours.logprobs[:, 0], our_kl), (logprobs, kl))
        gradients = [
            torch.autograd.grad(value.sum(), model.context_embedder.weight)
            for value in (ours.logprobs[:, 0] + our_kl, logprobs + kl)
        ]
        torch.testing.assert_close(*gradients)
        assert 0.9 < ((batch["next_latents"] - expected.mean) / expected.stddev).std() < 1.1


def test_a_sample_depends_on_neither_its_batch_nor_the_number_of_prompts():
    pipeline, options = tiny_pipelines.build("qwen_image"), SMALL | {"max_sequence_length": 99}
    few = FlowPolicy(pipeline.transformer, pipeline, PROMPTS, options)
    many = FlowPolicy(pipeline.transformer, pipeline, PROMPTS * flow.FEW_PROMPTS, options)
    assert few.encoding is None and len(many.encoded) == 1
    (together,) = few.sample([DRAWS])
    for ours, (alone,) in zip(together, many.sample([[d] for d in DRAWS]), strict=True):
        torch.testing.assert_close(ours.record, alone.record)


@pytest.mark.parametrize("place", ["transformer", "transformer_2"])
def test_an_expert_trains_on_its_own_steps_at_unipcs_levels(place):
    pipeline, options = tiny_pipelines.build("wan22"), options_of("wan22")
    pipeline.scheduler = UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0)
    model = getattr(pipeline, place)
    setattr(pipeline, place, None)
    policy = FlowPolicy(model, pipeline, PROMPTS, options | {"num_inference_steps": 5})
    batches = assert_ratios_are_one(policy, model, policy.sample([DRAWS])[0])
    pipeline.scheduler.set_timesteps(5)
    sigmas = pipeline.scheduler.sigmas.tolist()
    own = sigmas[:2] if place == "transformer" else sigmas[2:4]
    assert [batch["sigma"][0] for batch in batches] == own
    assert all(batch["diffusion"][0] < 3 for batch in batches)  # UniPC starts just below 1


def sharded_ratios(name, split, **config):
    size = {"num_layers": 1} if config.get("compile") else {}  # SD3's last block compiles apart
    pipeline, rank = tiny_pipelines.build(name, **size), torch.distributed.get_rank()
    lora = LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False)
    pipeline.transformer.add_adapter(lora)
    model = fsdp_wrapper(pipeline.transformer, FSDPConfig(**config))
    if split:
        SequenceParallel("ulysses_attn").apply(model)
    prompts = [*PROMPTS, {"prompt": "a wide fox", "width": 48}]
    options = options_of(name) | STEPS | {"max_sequence_length": 300}  # so that some are padded
    policy = FlowPolicy(model, pipeline, prompts, options)
    (rollouts,) = policy.sample([DRAWS if split or rank == 0 else [Draw(2, 5)]])
    return len(assert_ratios_are_one(policy, model, rollouts))


@pytest.mark.timeout(900)  # for a cold inductor cache
@pytest.mark.parametrize(
    "name, split, config",
    [
        ("qwen_image", False, {"recompute": "full", "quantize": "int8"}),
        ("qwen_image", True, {}),
        ("wan", True, {"recompute": "full"}),
        ("sd3", False, {"compile": True}),
    ],
    ids=["quantized", "split", "split_video", "compiled"],
)
def test_the_first_ratio_is_exactly_one_in_bf16(pools, name, split, config):
    config = {"mixed_precision_dtype": torch.bfloat16, **config}
    assert pools(2).call(sharded_ratios, name, split, **config) == [2, 2]


@pytest.mark.parametrize(
    "name, prompts, options, message",
    [
        ("pixart", PROMPTS, {}, "is a DDPM"),
        ("sd3", PROMPTS, {"skip_guidance_layers": [0]}, "sample with skip_guidance_layers="),
        ("sd3", PROMPTS, {"true_cfg_scale": 2}, "true_cfg_scale"),
        ("sd3", PROMPTS, {"noise_level": 0}, "noise_level=0 must"),
        ("sd3", PROMPTS, {"num_inference_steps": 1}, "Raise num_inference_steps"),
        ("sd3", [{"prompt": "a", "guidance_scale": 2}], {}, "can't set 'guidance_scale'"),
        ("sd3", [{"prompt": "a", "image": SOURCE}], {}, "'image'"),
        ("sd3", ["a"] * 99 + [{"prompt": "b", "height": 33}], {}, "refuses prompt 99"),
    ],
)
def test_what_cant_be_sampled_is_refused_at_the_start(name, prompts, options, message):
    pipeline = tiny_pipelines.build(name)
    with pytest.raises(ConfigError, match=message):
        FlowPolicy(pipeline.transformer, pipeline, prompts, SMALL | options)


def test_a_scheduler_without_flow_levels_is_refused():
    pipeline = tiny_pipelines.build("sd3")
    pipeline.scheduler = DDIMScheduler()
    with pytest.raises(ConfigError, match=FlowMatchEulerDiscreteScheduler.__name__):
        FlowPolicy(pipeline.transformer, pipeline, PROMPTS, SMALL)
