"""A text encoder trains beside its denoiser, is sampled with, and exports in the same file."""

import gc

import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image

from dtrain_nb import (
    ConfigError,
    Trainer,
    encode_images,
    export_pretrained,
    flow_matching_loss,
    fsdp_wrapper,
    load_sharded,
    log_samples,
    log_to,
    make_loader,
)
from dtrain_nb.checkpoint.export.layouts import LOADED_ENCODERS
from tests import tiny_pipelines
from tests.checkpoint.export.test_export import same_files
from tests.checkpoint.export.test_merge import trained
from tests.checkpoint.helpers import dtrain
from tests.sharding.common import fp32
from tests.training.test_samples import PROMPTS, SMALL, assert_stock, trainer_of

IDS = torch.tensor([[0, 5, 9, 200, 1]])
LORAS = {
    "transformer": {"r": 4, "lora_alpha": 2, "target_modules": ["to_q", "to_v"]},
    "unet": {"r": 4, "lora_alpha": 2, "target_modules": ["to_q", "conv1"]},
    "text_encoder": {
        "r": 2,
        "lora_alpha": 6,
        "target_modules": ["q_proj", "fc1", "token_embedding"],
    },
    "text_encoder_2": {"r": 3, "use_rslora": True, "use_dora": True, "target_modules": ["fc2"]},
}


def adapt(pipeline, *names):
    torch.manual_seed(0)
    models = {name: getattr(pipeline, name) for name in names}
    for name, model in models.items():
        model.add_adapter(LoraConfig(init_lora_weights=False, **LORAS[name]))
    return models


def latents(pipeline):
    options = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent"}
    return pipeline("a fox", generator=torch.Generator().manual_seed(0), **options)[0]


def build(name):
    if name != "sdxl":
        return tiny_pipelines.build(name)
    parts = tiny_pipelines.build("sd3").components
    parts["text_encoder"] = tiny_pipelines.build("flux").text_encoder
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=[8],
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=12,
        attention_head_dim=2,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=16,
    )
    kept = ("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return diffusers.StableDiffusionXLPipeline(
        unet=unet.eval(), scheduler=scheduler, **{key: parts[key] for key in kept}
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("flux", "FluxTransformer2DModel"),
        ("sd3", "SD3Transformer2DModel"),
        ("sdxl", "UNet2DConditionModel"),
    ],
)
def test_one_file_for_the_stock_pipeline_and_for_each_part(pools, tmp_path, name, kind):
    pipeline, stock = build(name), build(name)
    assert list(LOADED_ENCODERS[kind]) == stock._lora_loadable_modules
    models = adapt(pipeline, *LOADED_ENCODERS[kind])
    for key, model in models.items():
        getattr(stock, key).save_pretrained(tmp_path / "base" / key)
        trained(model)
    export_pretrained(models, tmp_path / "out")
    assert not torch.allclose(latents(stock), latents(pipeline), atol=1e-3)
    stock.load_lora_weights(tmp_path / "out")
    torch.testing.assert_close(latents(stock), latents(pipeline))
    classes = {key: type(model) for key, model in models.items()}

    def reload():
        parts = {}
        for key, cls in classes.items():
            with pytest.warns(UserWarning, match="also has an adapter for"):
                options = {"subfolder": key, "lora": tmp_path / "out"}
                parts[key] = load_sharded(cls, tmp_path / "base", fp32(), **options)
        export_pretrained(parts, tmp_path / "again")
        return {key: parts[key](IDS)[0].detach() for key in parts if "text" in key}

    for key, found in pools(2).call(reload)[0].items():
        torch.testing.assert_close(found, models[key](IDS)[0])
    again = build(name)
    again.load_lora_weights(tmp_path / "again")
    torch.testing.assert_close(latents(again), latents(pipeline))


def test_peft_models_and_an_adapter_for_each_part(tmp_path):
    pipeline, stock = build("flux"), build("flux")
    models = adapt(pipeline, "transformer")
    config = LoraConfig(init_lora_weights=False, **LORAS["text_encoder"])
    models["text_encoder"] = get_peft_model(pipeline.text_encoder, config, "words")
    expected = latents(pipeline)
    pipeline.transformer.add_adapter(LoraConfig(target_modules=["to_k"]), "other")
    stock.load_lora_weights(export_pretrained(models, tmp_path, adapter={"transformer": "default"}))
    torch.testing.assert_close(latents(stock), expected)


@pytest.mark.parametrize(
    ("name", "key", "target"),
    [("flux", "text_encoder_2", "q"), ("qwen_image", "text_encoder", "q_proj")],
)
def test_other_encoders_are_refused_with_advice_that_works(tmp_path, name, key, target):
    pipeline, stock = build(name), build(name)
    models = adapt(pipeline, "transformer") | {key: getattr(pipeline, key)}
    models[key].add_adapter(LoraConfig(r=2, target_modules=[target], init_lora_weights=False))
    for refused in (models, {key: models[key]}):
        with pytest.raises(ConfigError, match=rf"pipeline\.{key}\.load_adapter"):
            export_pretrained(refused, tmp_path / "both")
    stock.load_lora_weights(export_pretrained(models["transformer"], tmp_path / "one"))
    getattr(stock, key).load_adapter(export_pretrained(models[key], tmp_path / "two"))
    torch.testing.assert_close(latents(stock), latents(pipeline))


def test_an_encoder_alone_says_how_a_pipeline_loads_it(tmp_path, capsys):
    pipeline, stock = build("flux"), build("flux")
    models = adapt(pipeline, "text_encoder")
    export_pretrained(models["text_encoder"], tmp_path / "bare")
    assert '{"text_encoder": encoder}' in capsys.readouterr().out
    stock.load_lora_weights(export_pretrained(models, tmp_path / "dict"))
    torch.testing.assert_close(latents(stock), latents(pipeline))


def test_what_a_joint_export_refuses(tmp_path):
    pipeline = build("flux")
    models = adapt(pipeline, "transformer", "text_encoder")
    for given, options, message in [
        (models | {"vae": pipeline.vae}, {}, "vae: This model has no adapter"),
        ({"unet": models["transformer"]}, {}, "unet can't be FluxTransformer2DModel"),
        ({"clip": models["text_encoder"]}, {}, "no place for 'clip'"),
        (models, {"merge": True}, "each by itself"),
        (models, {"adapter": "style"}, "text_encoder: adapter='style' is unknown"),
    ]:
        with pytest.raises(ConfigError, match=message):
            export_pretrained(given, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def train(folder, wrap):
    """The guide's recipe. Returns the losses and the last samples."""
    log_to(None)
    pipeline = build("flux")
    dataset = encode_images(pipeline, folder / "images", folder / "cache", resolution=32)
    models = {k: wrap(m) for k, m in adapt(pipeline, "transformer", "text_encoder").items()}

    def loss_fn(models, batch):
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        ids = pipeline.tokenizer(batch["caption"], **options).input_ids
        pooled = models["text_encoder"](ids.to(batch["latents"].device)).pooler_output
        return flow_matching_loss(models["transformer"], batch | {"pooled_prompt_embeds": pooled})

    weights = [p for model in models.values() for p in model.parameters() if p.requires_grad]
    callback = log_samples(pipeline, PROMPTS, every=2, **SMALL)
    trainer = Trainer(
        models,
        torch.optim.Adam(weights, lr=0.1),
        loss_fn,
        make_loader(dataset.with_captions(), 4),
        ema_decay=0.5,
        callbacks=[callback],
        checkpoint_dir=folder / wrap.__name__ / "run",
        trainable_only=True,
    )
    losses = trainer.fit(3)["loss"]
    export_pretrained(trainer.ema, folder / wrap.__name__ / "out")
    return list(losses), callback.sample(trainer)


def test_training_sampling_and_exporting_agree_with_one_plain_process(pools, tmp_path):
    (tmp_path / "images").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 32, 32, 3))):
        Image.fromarray(pixels.astype("u1")).save(tmp_path / f"images/{i}.png")
        (tmp_path / f"images/{i}.txt").write_text(f"picture {'x' * i}")

    def plain(model):
        return model

    def sharded(model):
        return fsdp_wrapper(model, fp32())

    expected, _ = train(tmp_path, plain)
    losses, samples = pools(2).call(train, tmp_path, sharded)[0]
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    stock = build("flux")
    stock.load_lora_weights(tmp_path / "plain/out")
    assert_stock(samples, stock, PROMPTS, **SMALL)
    # The encoder's training shows in these samples.
    stock.text_encoder = adapt(build("flux"), "text_encoder")["text_encoder"]
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_stock(samples, stock, PROMPTS, **SMALL)

    modules = ("--module", "transformer", "--module", "text_encoder")
    dtrain("export", tmp_path / "sharded/run", tmp_path / "command", "--ema", *modules)
    same_files(tmp_path / "sharded/out", tmp_path / "command")


def test_samples_use_the_trainers_encoder_or_say_why_not():
    log_to(None)
    pipeline, other = build("flux"), build("flux")
    callback = log_samples(pipeline, PROMPTS[:1], every=1, **SMALL)
    models = adapt(other, "transformer", "text_encoder")
    assert_stock(callback.sample(trainer_of(models)), other, PROMPTS[:1], **SMALL)
    misnamed = {"transformer": other.transformer, "clip": other.text_encoder}
    with pytest.raises(ConfigError, match="clip looks like a text encoder"):
        callback.sample(trainer_of(misnamed))
    del pipeline
    gc.collect()
    with pytest.raises(ConfigError, match="text_encoder_2 too"):
        callback.sample(trainer_of(models))
