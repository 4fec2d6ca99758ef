import pytest
import torch
from PIL import Image

from dtrain_nb import ConfigError, encode_images, flow_matching_loss, make_loader
from tests import tiny_pipelines
from tests.data.visual.test_encoding import paint

OPTIONS = {"resolution": 32, "aspect_ratios": [1, 4], "default_caption": "add a hat"}


def fill(folder, *names, size=(32, 32)):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        paint(folder / name, size, list(f"{folder.name}/{name}".encode()))
    return folder


def encode(name, folder, **options):
    pipeline = tiny_pipelines.build(name) if isinstance(name, str) else name
    return encode_images(pipeline, folder, folder.parent / "cache", **{**OPTIONS, **options})


def test_sources_pair_up_by_name_and_keep_their_order(tmp_path):
    after = fill(tmp_path / "after", "cat.png", "sub/dog.png")
    before = fill(after / "before", "cat_10.png", "cat_2.jpg", "Sub/DOG.webp")
    style = fill(tmp_path / "style", "cat.png.png", "sub/dog.png", size=(64, 16))
    pipeline = tiny_pipelines.build("flux2_klein")
    dataset = encode(pipeline, after, sources=[before, style], max_sequence_length=8)
    assert dataset.names == ["cat.png", "sub/dog.png"]

    alone = {}
    for folder in before, style:
        found = encode(pipeline, folder, max_sequence_length=8)
        alone |= {name: x["latents"] for name, x in zip(found.names, found, strict=True)}
    expected = [["cat_2.jpg", "cat_10.png", "cat.png.png"], ["Sub/DOG.webp", "sub/dog.png"]]
    for sample, names in zip(dataset, expected, strict=True):
        sources = {key: x for key, x in sample.items() if key.startswith("source")}
        torch.testing.assert_close(
            sources, {f"source_latents_{i}": alone[name] for i, name in enumerate(names)}
        )
    batches = make_loader(dataset, 2).next_step()
    assert len(batches) == 2
    assert all(flow_matching_loss(pipeline.transformer, batch).isfinite() for batch in batches)


@tiny_pipelines.small_sources()
def test_every_unpaired_file_is_named(tmp_path):
    after = fill(tmp_path / "after", *(f"{name}.png" for name in "abcdefg"))
    before = fill(tmp_path / "before", "a.png", "c.png", "c.jpg", "d_0.png", "d_1.png", "z.png")
    fill(before, "e.png", "f.png", "g.png")
    (before / "e.png").write_bytes(b"")
    masks = fill(tmp_path / "masks", *(f"{name}.png" for name in "abcdey"))
    fill(masks, "g.png", size=(32, 48))
    with pytest.raises(ConfigError) as refusal:
        encode("flux_kontext", after, sources=before, masks=masks)
    for problem in [
        "b.png: has no source",
        "c.png: its source may be any of",
        "d.png: has 2 sources; a FluxKontextPipeline takes 1",
        "before/e.png: isn't an image",
        "before/z.png: has no target",
        "f.png: has no mask",
        "masks/g.png: is 32×48, but its target is 32×32",
        "masks/y.png: has no target",
    ]:
        assert problem in str(refusal.value)
    assert not (tmp_path / "cache").exists()
    kept = encode("flux_kontext", after, sources=before, masks=masks, skip_bad=True)
    assert kept.names == ["a.png"]


def test_a_pipeline_gets_the_sources_that_it_takes(tmp_path):
    after, before = fill(tmp_path / "after", "a.png"), fill(tmp_path / "before", "a.png")
    for name, sources, message in [
        ("qwen_image", before, "takes no source images"),
        ("qwen_edit", None, "Pass the folder of its inputs as sources="),
        ("qwen_edit", after, "a folder of their own"),
        ("qwen_edit", tmp_path / "nowhere", "No such file"),
    ]:
        with pytest.raises(ConfigError, match=message):
            encode(name, after, sources=sources)


@tiny_pipelines.small_sources()
def test_a_caption_that_sees_its_source_follows_it(tmp_path):
    after = fill(tmp_path / "after", "a.png", "b.png")
    before = fill(tmp_path / "before", "a.png", "b.png")
    a, b = encode("qwen_edit", after, sources=before)
    for key in "prompt_embeds", "empty_prompt_embeds":
        assert not torch.equal(a[key], b[key])
    (before / "a.png").write_bytes((before / "b.png").read_bytes())
    changed, _ = encode("qwen_edit", after, sources=before)
    assert torch.equal(changed["latents"], a["latents"])
    for key in "prompt_embeds", "empty_prompt_embeds", "source_latents_0":
        assert torch.equal(changed[key], b[key])


@pytest.mark.parametrize("form", ["L", "1", "P", "red", "cut-out", "opaque", "16 bits", "turned"])
def test_a_mask_as_tools_save_it_gets_its_targets_crop(tmp_path, form):
    images, masks = fill(tmp_path / "images", "a.png", size=(96, 64)), tmp_path / "masks"
    grey, exif = Image.new("L", (96, 64)), Image.Exif()
    grey.paste(255, (0, 0, 48, 32))
    black = grey.point(lambda _: 0)
    forms = {
        "red": Image.merge("RGB", (grey, black, black)),
        "cut-out": Image.merge("LA", (black, grey)),
        "opaque": grey.convert("RGBA"),
        "16 bits": grey.convert("I").point(lambda x: x * 257).convert("I;16"),
        "turned": grey.rotate(90, expand=True),
    }
    exif[0x0112] = 6 if form == "turned" else 1
    masks.mkdir()
    (forms.get(form) or grey.convert(form)).save(masks / "a.png", exif=exif)
    expected = torch.zeros(1, 16, 16)
    expected[:, :8, :8] = 1
    assert torch.equal(encode("qwen_image", images, masks=masks)[0]["loss_mask"], expected)


def test_a_mask_weighs_the_loss_and_needs_no_vae(tmp_path, capsys):
    images, masks = fill(tmp_path / "images", "a.png"), tmp_path / "masks"
    masks.mkdir()
    pipeline = tiny_pipelines.build("qwen_image")

    def loss(box=None, level=255):
        if box:
            mask = Image.new("L", (32, 32))
            mask.paste(level, box)
            mask.save(masks / "a.png")
        (batch,) = make_loader(encode(pipeline, images, masks=box and masks), 1).next_step()
        return flow_matching_loss(pipeline.transformer, batch)

    torch.testing.assert_close(loss(), loss((0, 0, 9, 32)) + loss((9, 0, 32, 32)))
    assert capsys.readouterr().out.count("Encoded 0 of 1 images") == 2
    with pytest.raises(ConfigError, match="holds only 0 and 1"):
        loss((0, 0, 9, 32), level=1)
