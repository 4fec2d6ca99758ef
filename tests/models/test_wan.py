"""Wan 2.2's experts train on their own noise levels, and image-to-video gets what it needs."""

import diffusers
import pytest
import torch
from peft import LoraConfig, get_peft_model

from dtrain_nb import ConfigError, flow_matching_loss
from dtrain_nb.models.wrappers import unwrap
from tests import tiny, tiny_pipelines
from tests.models.conformance import recorded

Model = diffusers.WanTransformer3DModel


def levels(model, count=64, more=(), **options):
    batch = tiny.batch("wan", count, height=1, width=1, frames=1) | dict(more)
    with torch.no_grad(), recorded(unwrap(model), "forward") as calls:
        flow_matching_loss(model, batch, **options)
    return calls[0]["timestep"] / 1000


@pytest.fixture
def saved(tmp_path):
    """The folder of a pipeline with two experts."""
    pipeline = tiny_pipelines.build("wan22")
    (tmp_path / "model_index.json").write_text(pipeline.to_json_string())
    for name in ("transformer", "transformer_2"):
        getattr(pipeline, name).save_pretrained(tmp_path / name)
    return tmp_path


def test_an_expert_takes_its_range_from_its_pipeline_also_under_peft():
    pipeline = tiny_pipelines.build("wan22")
    pipeline.register_to_config(boundary_ratio=0.6)
    low = get_peft_model(pipeline.transformer_2, LoraConfig(target_modules=["to_q"]))
    assert levels(pipeline.transformer, pipeline=pipeline).min() >= 0.6
    assert levels(low, pipeline=pipeline).max() < 0.6


def test_an_expert_takes_its_range_from_its_folder(saved):
    assert levels(Model.from_pretrained(saved / "transformer")).min() >= 0.875
    assert levels(Model.from_pretrained(saved / "transformer_2")).max() < 0.875


def test_an_expert_that_cannot_be_told_is_refused(saved):
    unnamed = Model.from_pretrained(saved, subfolder="transformer_2")
    swapped = tiny_pipelines.build("wan22")
    swapped.transformer = Model.from_pretrained(saved / "transformer_2")
    from_two = {"expert_boundary": torch.full((64,), 0.875)}
    for call in [
        lambda: levels(unnamed),
        lambda: levels(swapped.transformer, pipeline=swapped),
        lambda: levels(tiny.build("wan"), more=from_two),
        lambda: levels(tiny.build("wan"), pipeline=swapped),
        lambda: levels(tiny.build("wan", in_channels=12)),
    ]:
        with pytest.raises(ConfigError, match="one of two experts"):
            call()
    assert levels(unnamed, noise_range=(0, 0.875)).max() < 0.875


def test_the_other_experts_range_gets_a_warning(saved):
    with pytest.warns(UserWarning, match="the other expert's"):
        levels(Model.from_pretrained(saved / "transformer"), noise_range=(0, 0.875))


@pytest.mark.parametrize("timesteps", ["logit_normal", "uniform"])
def test_a_range_cuts_the_distribution_and_keeps_its_shape(timesteps):
    model = tiny.build("wan", num_layers=1)
    whole = levels(model, 3000, timesteps=timesteps)
    cut = levels(model, 1000, timesteps=timesteps, noise_range=(0.3, 0.875))
    inside, shares = whole[(whole >= 0.3) & (whole < 0.875)], torch.linspace(0.1, 0.9, 9)
    assert cut.min() >= 0.3 and cut.max() <= 0.875
    torch.testing.assert_close(cut.quantile(shares), inside.quantile(shares), rtol=0, atol=0.02)


@pytest.mark.parametrize("wrong", [(875, 1000), (0.9, 0.1), (0.5, 0.5), 0.875, "01", (0, 1, 2)])
def test_a_range_that_is_none_is_refused(wrong):
    with pytest.raises(ConfigError, match=r"must be \(low, high\)"):
        levels(tiny.build("wan"), noise_range=wrong)


def test_image_to_video_refuses_data_without_its_conditions():
    batch, options = tiny.batch("wan"), {"noise_range": (0, 1)}
    with_first = batch | {"first_frame_latents": batch["latents"]}
    still = with_first | dict.fromkeys(
        ("latents", "first_frame_latents"), batch["latents"][:, :, :1]
    )
    with_clip = {"in_channels": 12, "image_dim": 8, "added_kv_proj_dim": 24}
    for message, config, given in [
        ("needs 'first_frame_latents'", {"in_channels": 12}, batch),
        ("needs 'first_frame_latents'", {}, with_first),
        ("lacks 'image_embeds'", with_clip, with_first),
        ("max_sequence_length=512", with_clip, with_first | {"image_embeds": torch.ones(2, 3, 8)}),
        ("Leave stills out", {}, still),
    ]:
        with pytest.raises(ConfigError, match=message):
            flow_matching_loss(tiny.build("wan", **config), given, **options)
