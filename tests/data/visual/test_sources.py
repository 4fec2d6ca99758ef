"""An editing model trains on its sources as its stock pipeline prepares them."""

import pytest
import torch
from PIL import Image

from dtrain_nb import ConfigError
from tests import tiny_pipelines
from tests.data.visual.test_pairs import encode, fill
from tests.models.conformance import recorded

EDITORS = ["qwen_edit", "qwen_edit_plus", "flux_kontext", "flux2", "flux2_klein"]


class Done(Exception):
    pass


def source_pixels(pipeline, call):
    """The first pixels of `call` that are no target's. They are too many for the tiny VAE."""
    stock, seen = pipeline.vae.encode, []

    def encode(x, **options):
        seen.append(x)
        if x.shape[-2:] != (32, 32):
            raise Done
        return stock(x, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Done):
        patch.setattr(pipeline.vae, "encode", encode)
        call()
    return seen[-1]


@pytest.mark.parametrize("size", [(203, 117), (1030, 1290)])
@pytest.mark.parametrize("name", EDITORS)
def test_the_vae_gets_the_pixels_that_it_gets_in_sampling(tmp_path, name, size):
    after, before = fill(tmp_path / "after", "a.png"), fill(tmp_path / "before", "a.png", size=size)
    pipeline, source = tiny_pipelines.build(name), Image.open(before / "a.png")
    options = {"height": 32, "width": 32, "max_sequence_length": 8}
    stock = source_pixels(pipeline, lambda: pipeline(image=source, prompt="a", **options))
    ours = source_pixels(pipeline, lambda: encode(pipeline, after, sources=before))
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("name", ["qwen_edit", "qwen_edit_plus"])
@tiny_pipelines.small_sources()
def test_the_text_encoder_sees_the_source_that_it_sees_in_sampling(tmp_path, name):
    after = fill(tmp_path / "after", "a.png")
    before = fill(tmp_path / "before", "a.png", size=(203, 117))
    pipeline = tiny_pipelines.build(name)
    (sample,) = encode(pipeline, after, sources=before)
    with recorded(pipeline, "encode_prompt") as calls:
        options = {"height": 32, "width": 32, "num_inference_steps": 1, "output_type": "latent"}
        pipeline(image=Image.open(before / "a.png"), prompt="add a hat", **options)
    torch.testing.assert_close(sample["prompt_embeds"], calls[0]["result"][0][0])


@pytest.mark.parametrize("name", ["qwen_edit", "flux_kontext", "flux2"])
@tiny_pipelines.small_sources()
def test_a_source_with_its_targets_proportions_loses_the_same_edges(tmp_path, name):
    after, before = fill(tmp_path / "after", "a.png", size=(122, 80)), tmp_path / "before"
    before.mkdir()
    source = Image.new("RGB", (96, 64), "black")
    source.paste("white", (16, 0, 80, 64))
    source.save(before / "a.png")
    pipeline = tiny_pipelines.build(name)
    pixels = source_pixels(
        pipeline, lambda: encode(pipeline, after, sources=before, aspect_ratios=[1])
    )
    assert pixels.shape[-2:] == (64, 64) and pixels.min() == 1


def test_a_source_is_encoded_again_only_at_another_size(tmp_path, capsys):
    after = fill(tmp_path / "after", "a.png", size=(96, 64))
    before = fill(tmp_path / "before", "a.png", size=(96, 64))
    pipeline = tiny_pipelines.build("flux_kontext")
    encode(pipeline, before, max_sequence_length=8)  # into its bucket, as any image
    for area, count in [(32**2, 1), (64**2, 1), (32**2, 0)]:
        with tiny_pipelines.small_sources(area):
            (sample,) = encode(pipeline, after, sources=before, max_sequence_length=8)
        assert sample["source_latents_0"][0].numel() == area // 4
        assert f"Encoded {count} of 2 images" in capsys.readouterr().out


def test_a_source_that_would_vanish_is_refused(tmp_path):
    after = fill(tmp_path / "after", "a.png")
    with pytest.raises(ConfigError, match=r"a\.png: would have a side of under 4 pixels"):
        encode("flux2_klein", after, sources=fill(tmp_path / "before", "a.png", size=(64, 3)))
