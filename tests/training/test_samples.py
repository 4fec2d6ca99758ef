import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image

from dtrain_nb import (
    ConfigError,
    FSDPConfig,
    SequenceParallel,
    Trainer,
    flow_matching_loss,
    fsdp_wrapper,
    log_samples,
    log_to,
    make_loader,
)
from dtrain_nb.metrics.values import Video
from dtrain_nb.training.samples import pipeline_parts
from tests import tiny, tiny_pipelines
from tests.sharding.test_gathering import collectives

PROMPTS = ["a fox", "an owl at night", "a fox"]
SMALL = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": 12}
SOURCE = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 80, 3), dtype="u1"))
OPTIONS = {
    "qwen_image": {"negative_prompt": "blur"},
    "qwen_edit": {"image": SOURCE, "negative_prompt": ""},
    "qwen_edit_plus": {"image": [SOURCE, SOURCE.rotate(90)]},
    "pixart": {"use_resolution_binning": False},
    "pixart_sigma": {"use_resolution_binning": False, "negative_prompt": "a blurred image"},
    "flux_dev": {"negative_prompt": "blur", "true_cfg_scale": 2},
    "flux_kontext": {"image": SOURCE, "max_area": 32**2, "_auto_resize": False},
    "flux2": {"image": SOURCE},
}


def options_of(name):
    video = {"num_frames": 5} if "wan" in name else {}
    return SMALL | video | OPTIONS.get(name, {"image": SOURCE} if "i2v" in name else {})


def pixels(sample):
    frames = sample.frames if isinstance(sample, Video) else sample
    return np.array(frames, dtype=int)


def assert_stock(samples, pipeline, prompts, seed=0, **options):
    """`samples` are what `pipeline` makes of the prompts' texts, to the last of 256 levels."""
    for i, (sample, prompt) in enumerate(zip(samples.values(), prompts, strict=True)):
        own = prompt if isinstance(prompt, dict) else {"prompt": prompt}
        generator = torch.Generator().manual_seed(seed + i)
        stock = pipeline(**options | own, generator=generator, output_type="pil")[0][0]
        assert pixels(stock).std() > 3
        np.testing.assert_allclose(pixels(sample), pixels(stock), atol=1)


def trainer_of(model, name="qwen_image", sp=None, loss=flow_matching_loss, **options):
    modules = torch.nn.ModuleDict(model) if isinstance(model, dict) else model
    optimizer = torch.optim.SGD([p for p in modules.parameters() if p.requires_grad], lr=0.3)
    data = make_loader(tiny.samples(name, 4), 2, sequence_parallel=sp)
    return Trainer(model, optimizer, loss, data, **options)


@pytest.fixture(autouse=True)
def scratch_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted(tiny_pipelines.MAKERS.keys() - {"unet"}))
@tiny_pipelines.small_sources()
def test_samples_are_the_stock_pipelines(name):
    pipeline, options = tiny_pipelines.build(name), options_of(name)
    model, pipeline.transformer = pipeline.transformer, None
    callback = log_samples(pipeline, "an owl", every=1, seed=5, **options)
    samples = callback.sample(trainer_of(model))
    assert pipeline.transformer is None
    pipeline.transformer = model
    assert_stock(samples, pipeline, ["an owl"], seed=5, **options)


def run(name, split=False, prompts=PROMPTS):
    """Samples of the EMA after two steps, that EMA, and the number of forwards that they took."""
    pipeline, forwards = tiny_pipelines.build(name), []
    model = fsdp_wrapper(pipeline.transformer, FSDPConfig(mixed_precision_dtype=None))
    sp = SequenceParallel("ulysses_attn") if split else None
    trainer = trainer_of(sp.apply(model) if sp else model, name, sp, ema_decay=0.5)
    trainer.fit(2)
    model.register_forward_hook(lambda *_: forwards.append(1))
    samples = log_samples(pipeline, prompts, every=1, **options_of(name)).sample(trainer)
    return samples, {k: x.full_tensor() for k, x in trainer.ema.weights.items()}, len(forwards)


@pytest.mark.parametrize("name, split, rounds", [("qwen_image", False, 2), ("wan", True, 3)])
def test_ranks_share_the_prompts_and_sample_the_ema(pools, name, split, rounds):
    prompts = [PROMPTS[0], {"prompt": PROMPTS[1], "width": 48}, PROMPTS[2]]
    (samples, ema, forwards), (same, *_) = pools(2).call(run, name, split, prompts)
    assert list(samples) == ["a fox #1", "an owl at night", "a fox #3"]
    assert np.array_equal(pixels(same["a fox #3"]), pixels(samples["a fox #3"]))
    assert forwards == rounds * 2 * 2  # two steps, with guidance
    pipeline = tiny_pipelines.build(name)
    pipeline.transformer.load_state_dict(ema)
    assert_stock(samples, pipeline, prompts, **options_of(name))


def test_the_run_is_unchanged_and_the_samples_are_logged(pools, tmp_path):
    def history(sampling):
        log_to(tmp_path / "logs" if sampling else None)
        pipeline = tiny_pipelines.build("qwen_image")
        torch.manual_seed(0)
        lora = LoraConfig(r=2, lora_dropout=0.3, target_modules=["to_q", "to_v"])
        config = FSDPConfig(mixed_precision_dtype=torch.bfloat16)  # beside a VAE in fp32
        model = fsdp_wrapper(get_peft_model(pipeline.transformer, lora), config)
        callbacks = [log_samples(pipeline, PROMPTS, every=2, **SMALL)] if sampling else []
        loss = partial(flow_matching_loss, scheduler=pipeline.scheduler)
        trainer = trainer_of(model, loss=loss, ema_decay=0.5, callbacks=callbacks)
        losses = trainer.fit(5)["loss"]
        log_to(None)
        return losses, [x.to_local().tolist() for x in trainer.ema.weights.values()]

    assert pools(2).call(history, True) == pools(2).call(history, False)
    assert len(list((tmp_path / "logs").rglob("*.png"))) == 2 * len(PROMPTS)


def test_no_text_encoder_is_kept():
    pipeline = tiny_pipelines.build("flux")
    callback = log_samples(pipeline, PROMPTS[:1], every=1, **SMALL)
    model, encoder = pipeline.transformer, weakref.ref(pipeline.text_encoder_2)
    del pipeline
    gc.collect()
    assert encoder() is None
    assert_stock(
        callback.sample(trainer_of(model)), tiny_pipelines.build("flux"), PROMPTS[:1], **SMALL
    )


@pytest.mark.parametrize("pipeline_dtype", [torch.bfloat16, torch.float32])
def test_the_model_and_the_vae_may_differ_in_dtype(pipeline_dtype):
    pipeline = tiny_pipelines.build("flux_kontext").to(pipeline_dtype)
    other = torch.float32 if pipeline_dtype is torch.bfloat16 else torch.bfloat16
    callback = log_samples(pipeline, "a", every=1, **options_of("flux_kontext"))
    samples = callback.sample(trainer_of(pipeline.transformer.to(other)))
    assert pixels(samples["a"]).std() > 3


def test_each_of_two_experts_takes_its_place():
    stock, options = tiny_pipelines.build("wan22"), options_of("wan22")
    high, low = stock.transformer, stock.transformer_2

    def sample(model, **held):
        empty = {"transformer": None, "transformer_2": None, "boundary_ratio": 0.875}
        pipeline = type(stock)(**stock.components | empty | held)
        return log_samples(pipeline, "a", every=9, **options).sample(trainer_of(model))

    for samples in (
        sample(low, transformer=high),
        sample(low, transformer=high, transformer_2=low),
        sample({"transformer_2": low, "transformer": high}),
    ):
        assert_stock(samples, stock, "a", **options)
    with pytest.raises(ConfigError, match="transformer and transformer_2"):
        sample(low)


def test_the_model_is_gathered_once_however_many_steps_a_sample_takes(pools):
    def gathers(steps):
        pipeline = tiny_pipelines.build("qwen_image")
        trainer = trainer_of(fsdp_wrapper(pipeline.transformer))
        options = SMALL | {"num_inference_steps": steps}
        callback = log_samples(pipeline, PROMPTS, every=1, **options)
        with collectives() as found:
            callback.sample(trainer)
        return found["allgather_base"]

    assert (
        pools(2).call(gathers, 2) == pools(2).call(gathers, 5) == [3, 3]
    )  # two blocks and the root


def test_all_ranks_gather_two_experts_in_one_order():
    names = list(pipeline_parts(tiny_pipelines.build("wan22")))
    assert names == sorted(names)  # a set's order differs between processes


def test_a_key_tells_the_model_from_its_teacher():
    stock, pipeline = tiny_pipelines.build("flux"), tiny_pipelines.build("flux")
    models = {"transformer": stock.transformer, "teacher": tiny.build("flux", seed=1)}
    samples = log_samples(pipeline, "a", every=1, **SMALL).sample(trainer_of(models))
    assert_stock(samples, stock, "a", **SMALL)


def test_a_model_with_no_place_is_refused_at_the_first_step():
    callback = log_samples(tiny_pipelines.build("wan22"), "a", every=100)
    trainer = trainer_of(tiny.build("wan"), "wan", callbacks=[callback])
    with pytest.raises(ConfigError, match="must know which the trainer trains"):
        trainer.fit(50)
    assert trainer.step == 1


@pytest.mark.parametrize(
    "name, prompts, options, message",
    [
        ("flux", [], {}, "1 to 256 prompts"),
        ("flux", 4, {}, "1 to 256 prompts"),
        ("flux", [{"text": "a"}], {}, "a dict with one as 'prompt'"),
        ("flux", "a", {"every": 0}, "every=0"),
        ("flux", "a", {"num_inference_step": 4}, "Did you mean 'num_inference_steps'"),
        ("flux", "a", {"prompt_2": "b"}, "can't pass prompt_2="),
        ("flux", "a", {"num_images_per_prompt": 2}, "can't pass num_images_per_prompt="),
        ("flux", "a", {"negative_prompt": ["b"]}, "must be one str"),
        ("qwen_edit", "a", {}, "PIL image"),
        ("qwen_edit", [{"prompt": "a", "image": "cat.png"}], {}, "PIL image"),
        ("wan22_i2v", "a", {}, "PIL image"),
        ("unet", "a", {}, "whole number"),
    ],
)
def test_mistakes_show_before_training(name, prompts, options, message):
    with pytest.raises(ConfigError, match=message):
        log_samples(tiny_pipelines.build(name), prompts, **{"every": 1, **options})


def test_ranks_with_different_prompts_are_refused(pools):
    def on_rank():
        prompts = PROMPTS[torch.distributed.get_rank() :]
        with pytest.raises(ConfigError, match="differ in prompts"):
            log_samples(tiny_pipelines.build("qwen_image"), prompts, every=1)

    pools(2).call(on_rank)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_only_the_vae_visits_the_gpu(pools, offload):
    def on_rank():
        pipeline, places = tiny_pipelines.build("qwen_image"), set()
        model = fsdp_wrapper(pipeline.transformer, FSDPConfig(cpu_offload=offload))
        callback = log_samples(pipeline, PROMPTS, every=1, **SMALL)
        parts = pipeline.vae, pipeline.text_encoder
        model.register_forward_hook(lambda *_: places.add(tuple(p.device.type for p in parts)))
        callback.sample(trainer_of(model))
        return places, pipeline.vae.device.type

    assert pools(2, "cuda").call(on_rank) == [({("cuda", "cpu")}, "cpu")] * 2
