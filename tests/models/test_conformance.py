"""What every diffusion family must do, with the stock pipeline as the oracle.

A new family needs only an entry in `tiny_pipelines.MAKERS`, and its model in `tiny`.
"""

from functools import partial
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from torch.testing import assert_close

import dtrain_nb as dt
from dtrain_nb.data.loader import to_device
from dtrain_nb.models.registry import families
from dtrain_nb.sharding.planner.cards import Card
from dtrain_nb.sharding.planner.planner import Estimator, PlanRequest, search
from tests import tiny, tiny_pipelines
from tests.models.conformance import (
    CAPTIONS,
    HEIGHT,
    WIDTH,
    Case,
    model_inputs,
    one_step,
    recorded,
    starting_from,
)

FP32 = dt.FSDPConfig(mixed_precision_dtype=None)


@pytest.fixture(scope="module", params=tiny_pipelines.MAKERS)
def case(request, tmp_path_factory):
    with tiny_pipelines.small_sources(WIDTH * HEIGHT):
        yield Case(request.param, tmp_path_factory.mktemp(request.param))


def test_every_pipeline_of_every_family_has_a_case():
    ours = [family for family in families() if type(family).__module__.startswith("dtrain_nb.")]
    built = {type(tiny_pipelines.build(name)).__name__ for name in tiny_pipelines.MAKERS}
    # DDIMPipeline differs from DDPMPipeline only in its scheduler.
    assert {name for family in ours for name in family.pipelines} == built | {"DDIMPipeline"}


def train_step(case, model, batch, **options):
    """The loss, the model's inputs, and the noise level or timestep."""
    predict = type(case.family).predict
    with (
        mock.patch.object(type(case.family), "predict", autospec=True, side_effect=predict) as spy,
        recorded(model, "forward") as calls,
    ):
        loss = case.loss_fn(model, batch, **options)
    return loss, model_inputs(*calls), spy.call_args.args[3]


def noised(case, batch, level):
    """A stock scheduler, the noisy latents, and the error in the sample for one in the output."""
    clean = batch["latents"]
    noise = dt.sample_randn(batch, clean)
    if case.is_flow:
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        scheduler.set_timesteps(sigmas=[float(level)])
        return scheduler, scheduler.scale_noise(clean, scheduler.timesteps, noise), level
    scheduler = diffusers.DDIMScheduler.from_config(
        case.pipeline.scheduler.config, clip_sample=False
    )
    kept = scheduler.alphas_cumprod[level]
    return scheduler, scheduler.add_noise(clean, noise, level), ((1 - kept) / kept).sqrt()


def stock_error(case, batch, spread, scheduler, sample):
    """How far from the first sample's own latents `sample()` ends, in the model's units."""
    if not case.family.text_keys:  # there is no VAE
        with recorded(scheduler, "step") as steps:
            sample()
        return steps[0]["result"].prev_sample - batch["latents"]
    vae = case.pipeline.vae
    with recorded(vae, "decode") as decoded, recorded(vae, "encode") as encoded:
        sample()
    for call in encoded:  # the sources, or the clip made of the first frame
        alike = [pixels for pixels in case.encoded_pixels if pixels.shape == call["x"].shape[1:]]
        assert min((pixels - call["x"][0]).abs().max() for pixels in alike) < 1e-6
    end = decoded[0]["x"]
    posterior = vae.encode(case.pixels[:, :, None] if end.ndim > case.pixels.ndim else case.pixels)[
        0
    ]
    error = ((end - posterior.mean) / posterior.std).view_as(spread) * spread
    return error[:, :, 1:] if case.name == "wan_5b_i2v" else error  # its first frame is given


@torch.no_grad()
def test_training_calls_the_model_as_the_pipeline_does_and_measures_its_error(case):
    pipeline, batch = case.pipeline, case.batch(0)
    spread = batch.pop("latents_std", None)
    for denoiser in case.denoisers:
        model = getattr(pipeline, denoiser)
        distilled = model.config.get("guidance_embeds")
        guidance = 2.5 if distilled else 0 if case.name == "z_image" else 1  # or else: no CFG
        options = {"guidance": guidance} if case.is_flow else {}
        for dropout, prompt in [(0, CAPTIONS[0]), (1, "")][: 1 + bool(case.family.text_keys)]:
            loss, ours, level = train_step(case, model, batch, caption_dropout=dropout, **options)
            scheduler, latents, gain = noised(case, batch, level)
            sample = partial(case.sample, prompt=prompt, guidance_scale=guidance)
            with (
                one_step(pipeline, scheduler, level),
                starting_from(pipeline, latents),
                recorded(model, "forward") as calls,
            ):
                error = stock_error(case, batch, spread, scheduler, sample)
            assert len(calls) == 1, "at this level the pipeline calls the other expert"
            assert_close(ours, model_inputs(*calls), check_dtype=False)
            assert_close(loss, (error / gain).square().mean())


@torch.no_grad()
def test_a_step_with_predict_and_decode_latents_gives_the_pipelines_sample(case):
    pipeline, batch = case.pipeline, case.batch(0)
    model = getattr(pipeline, case.denoisers[0])
    distilled = model.config.get("guidance_embeds")
    guidance = 2.5 if distilled else 0 if case.name == "z_image" else 1
    level = torch.tensor([0.9375 if case.is_flow else 300])
    scheduler, noisy, _ = noised(case, batch, level)
    for prompt in (CAPTIONS[0], "")[: 1 + bool(case.family.text_keys)]:
        output = dt.predict(
            model, noisy, level.item(), batch, guidance=guidance, unconditional=not prompt
        )
        with one_step(pipeline, scheduler, level), starting_from(pipeline, noisy):
            stock = torch.as_tensor(case.sample(prompt=prompt, guidance_scale=guidance)[0])
        if case.is_flow:
            latents = noisy - level * output
        else:
            latents = scheduler.step(output, level, noisy).prev_sample
        if case.name == "wan_5b_i2v":
            latents[:, :, :1] = batch["first_frame_latents"]
        with torch.enable_grad():
            pixels = dt.decode_latents(pipeline, latents.requires_grad_(), output_type="pt")
        assert pixels.requires_grad
        assert_close(pixels.movedim(-3, -1), stock, rtol=0, atol=1e-4)
    images = torch.from_numpy(np.array(dt.decode_latents(pipeline, latents)))
    assert_close(images.float(), stock * 255, rtol=0, atol=0.53)


@torch.no_grad()
def test_noise_levels_are_shifted_as_the_pipeline_shifts_them(case):
    if not case.is_flow:
        pytest.skip("DDPM has no shift")
    if case.family.name == "flux2":
        pytest.skip("it trains with less shift than it samples with")
    pipeline, batch = case.pipeline, case.batch(0)
    del batch["scheduler_config"]  # so the family's own is checked
    schedulers, options = [pipeline.scheduler], {"timesteps": "uniform", "noise_range": (0, 1)}
    if pipeline.scheduler.config.use_dynamic_shifting:  # one on which the count of tokens tells
        steep = {"base_image_seq_len": 100, "max_image_seq_len": 300, "use_dynamic_shifting": True}
        schedulers.append(diffusers.FlowMatchEulerDiscreteScheduler(**steep))
    for scheduler in schedulers:
        given = None if scheduler is pipeline.scheduler else scheduler
        level = train_step(case, pipeline.transformer, batch, scheduler=given, **options)[2]
        with one_step(pipeline, scheduler, dt.sample_rand(batch)):
            case.sample(prompt="", output_type="latent")
        assert_close(level, case.family.snap(scheduler.sigmas[:1]))


@torch.no_grad()
def test_a_samples_loss_does_not_depend_on_its_batch(case):
    model, dropout = getattr(case.pipeline, case.denoisers[0]), 0.5 * bool(case.family.text_keys)
    loss = partial(case.loss_fn, model, caption_dropout=dropout)
    alone = torch.stack([loss(case.batch(row)) for row in (0, 1, 3)])
    assert_close(loss(case.batch(0, 1, 3)), alone.mean())
    assert_close(loss(case.batch(0, 1, 3), reduction="none"), alone)


def test_encoded_prompts_sample_as_their_text_does(case):
    if not case.family.text_keys:
        pytest.skip("it takes no prompts")
    sample, keys = case.samples[0], case.family.text_keys
    text, empty = ({key: sample[prefix + key] for key in keys} for prefix in ("", "empty_"))
    encoded = case.family.prompt_arguments(case.pipeline, text, None, empty)
    options = {"num_inference_steps": 2, "output_type": "latent"}
    ours, stock = (
        case.sample(**prompt, **options, generator=torch.Generator().manual_seed(0))[0]
        for prompt in (encoded, {"prompt": CAPTIONS[0]})
    )
    assert_close(ours, stock, rtol=1e-4, atol=1e-4)


def test_the_loss_reads_nothing_back_from_the_device(case, monkeypatch):
    """A meta tensor has no values, so any read of one raises."""
    # Z-Image switches autocast off on its input's device, and the meta device has no autocast.
    monkeypatch.setattr(
        torch.amp, "autocast", lambda _, **options: torch.autocast("cpu", **options)
    )
    model = getattr(tiny_pipelines.build(case.name), case.denoisers[0]).to("meta")
    batch = to_device(case.batch(0, 1), torch.device("meta"))
    for dropout, low in [(0, 0), (0.5 * bool(case.family.text_keys), 0.9)]:
        options = {"noise_range": (low, 1)} if case.is_flow else {}
        assert case.loss_fn(model, batch, caption_dropout=dropout, **options).is_meta


def test_gradients_on_ranks_are_those_of_one_process(case, pools):
    model = getattr(case.pipeline, case.denoisers[0])
    build = partial(type(model).from_config, dict(model.config))
    loss_fn = partial(case.loss_fn, noise_range=(0.3, 1)) if case.is_flow else case.loss_fn
    batch, splits = case.small_batch(0, 1), case.family.split is not None

    def run():
        reports = []
        for algo, config in [
            (None, FP32),
            ("zigzag_ring_attn", dt.FSDPConfig(mixed_precision_dtype=None, recompute="full")),
            ("ulysses_attn", dt.FSDPConfig(recompute="selective")),  # in bf16
        ]:
            sp = dt.SequenceParallel(algo) if algo and splits else None
            report = dt.check_parity(build, batch, loss_fn, config, sequence_parallel=sp)
            reports += [] if report else [f"{algo}: {report}"]
        return reports

    assert pools(2).call(run)[0] == []


def test_exports_give_the_trained_model_back(case, pools, tmp_path):
    denoiser, loss_fn, batch = case.denoisers[-1], case.loss_fn, case.small_batch(0, 1)
    cls, name = type(getattr(case.pipeline, denoiser)), case.name
    getattr(case.pipeline, denoiser).save_pretrained(tmp_path / denoiser)
    (tmp_path / "model_index.json").write_text(case.pipeline.to_json_string())
    layers = getattr(case.pipeline, denoiser).named_modules()
    linear = [path for path, layer in layers if isinstance(layer, torch.nn.Linear)]
    for_comfyui = [path for path in linear if case.family.comfyui_name(path)]
    targets = "|".join(for_comfyui or linear)

    def train():
        lora = LoraConfig(r=4, lora_alpha=1, target_modules=targets)
        model = dt.load_sharded(cls, tmp_path, FP32, subfolder=denoiser, lora=lora)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.1)
        before = loss_fn(model, batch)
        before.backward()
        optimizer.step()
        dt.export_pretrained(model, tmp_path / "adapter")
        dt.export_pretrained(model, tmp_path / "merged", merge=True)
        if for_comfyui:
            dt.export_pretrained(model, tmp_path / "comfy.safetensors", format="comfyui")
        with torch.no_grad():
            return before.item(), loss_fn(model, batch).item()

    before, trained = pools(2).call(train)[0]
    assert trained != pytest.approx(before, rel=1e-3)
    for export in ["merged", "adapter", *["comfy.safetensors"] * bool(for_comfyui)]:
        pipeline, path = tiny_pipelines.build(name), tmp_path / export
        if export == "merged":
            setattr(pipeline, denoiser, cls.from_pretrained(path))
        elif hasattr(pipeline, "load_lora_weights"):
            second = {"load_into_transformer_2": True} if denoiser == "transformer_2" else {}
            pipeline.load_lora_weights(str(path), **second)
        elif export == "adapter":
            PeftModel.from_pretrained(getattr(pipeline, denoiser), path)
        else:
            continue  # PixArt's pipelines load no LoRA file
        options = {"pipeline": pipeline} if case.is_flow else {}
        loss = loss_fn(getattr(pipeline, denoiser), batch, **options)
        assert loss.item() == pytest.approx(trained, rel=1e-5), export


@pytest.mark.parametrize("name", tiny.MORE)
def test_the_planner_finds_a_batch_that_fits(pools, name):
    job = partial(tiny.build, name), partial(tiny.inputs, name, height=16, width=16)
    request = PlanRequest(*job, 1, Card(100 * 2**20), dt.FSDPConfig())
    (plan,) = pools(1).call(lambda: search(Estimator(request)))
    batches = [row["batch"] for row in plan.rows]
    assert 0 < min(batches) < max(batches)
