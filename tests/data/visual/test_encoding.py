import os
import shutil

import numpy as np
import pytest
import torch
from diffusers.utils import import_utils
from PIL import Image

from dtrain_nb import (
    ConfigError,
    DtrainError,
    RankError,
    ddpm_loss,
    encode_images,
    flow_matching_loss,
    make_loader,
)
from dtrain_nb.data import work_sharing
from dtrain_nb.data.visual import cache, entries
from dtrain_nb.data.visual.encoders import TextEncoders
from tests import tiny_pipelines

SIZES = {
    "a.png": (32, 32),
    "b.JPG": (90, 30),
    "c.png": (50, 50),
    "d.png": (20, 60),
    "e.png": (8, 8),
}
OPTIONS = {"resolution": 32, "aspect_ratios": [1 / 3, 1, 3]}


def paint(path, size, seed):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    for i, (name, size) in enumerate(SIZES.items()):
        paint(folder / name, size, i)
        (folder / name).with_suffix(".txt").write_text(f"Image {'x' * i}!")
    return folder


def encode(pipeline, folder, cache="cache", **options):
    """The dataset, and how many images and captions the VAE and the first text encoder got."""
    images, captions = [], []
    with (
        pipeline.vae.encoder.register_forward_hook(lambda *io: images.append(len(io[2]))),
        pipeline.text_encoder.register_forward_hook(lambda *io: captions.append(len(io[2][0]))),
    ):
        dataset = encode_images(pipeline, folder, folder.parent / cache, **{**OPTIONS, **options})
    return dataset, (sum(images), sum(captions))


def assert_same(dataset, other):
    assert (dataset.names, dataset.sizes) == (other.names, other.sizes)
    torch.testing.assert_close(list(dataset), list(other))


@pytest.mark.parametrize("name", tiny_pipelines.NAMES)
def test_padding_in_a_batch_does_not_change_a_samples_loss(name, folder):
    pipeline = tiny_pipelines.build(name)
    dataset, _ = encode(pipeline, folder, max_sequence_length=20 if name == "flux" else None)
    assert dataset.sample_shapes[0] == dataset.sample_shapes[2] != dataset.sample_shapes[1]

    def loss(*rows):
        batch = {**dataset.collate([dataset[i] for i in rows]), "sample_seed": torch.tensor(rows)}
        objective = ddpm_loss if name == "pixart" else flow_matching_loss
        return objective(pipeline.transformer, batch, caption_dropout=0.3)

    torch.testing.assert_close(loss(0, 2, 4), (loss(0) + loss(2) + loss(4)) / 3)


@pytest.mark.parametrize("name", tiny_pipelines.NAMES)
def test_a_reloaded_pipeline_reuses_the_cache(name, folder):
    pipeline = tiny_pipelines.build(name)
    pipeline.save_pretrained(saved := folder.parent / "saved")
    first, runs = encode(type(pipeline).from_pretrained(saved), folder)
    assert runs == (5, 6)
    moved = saved.rename(folder.parent / "moved")
    again, runs = encode(type(pipeline).from_pretrained(moved, transformer=None), folder)
    assert runs == (0, 0)
    assert_same(again, first)


def test_only_what_changed_is_encoded_again(folder):
    pipeline = tiny_pipelines.build("qwen_image")

    def runs(**options):
        return encode(pipeline, folder, **options)[1]

    assert runs() == (5, 6)
    for path in folder.glob("a.*"):
        path.rename(path.with_stem("z"))
    assert runs() == (0, 0)
    paint(folder / "c.png", SIZES["c.png"], seed=99)
    assert runs() == (1, 0)
    (folder / "c.txt").write_text("Image yy!")
    assert runs() == (0, 1)
    pipeline.vae.quant_conv.bias.data[0] += 0.01
    assert runs() == (5, 0)
    pipeline.vae.register_to_config(latents_mean=[0.0] * 4)
    assert runs() == (5, 0)
    pipeline.text_encoder.get_input_embeddings().weight.data[7, 0] += 0.01
    assert runs() == (0, 6)
    pipeline.tokenizer.backend_tokenizer.post_processor = None
    assert runs() == (0, 6)
    pipeline.prompt_template_encode += "."
    assert runs() == (0, 6)
    assert runs(max_sequence_length=9) == (0, 6)
    assert runs(resolution=16) == (5, 0)
    assert_same(encode(pipeline, folder)[0], encode(pipeline, folder, "fresh")[0])


def test_a_stopped_run_goes_on_and_damage_is_repaired(folder):
    pipeline, calls = tiny_pipelines.build("pixart"), iter(range(1, -1, -1))
    pipeline.text_encoder.train()  # with T5's dropout

    def stop(*_):
        if not next(calls):
            raise KeyboardInterrupt

    with pipeline.vae.encoder.register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
        encode(pipeline, folder)
    dataset, runs = encode(pipeline, folder)
    assert runs == (2, 6) and pipeline.text_encoder.training

    flipped, cut, *_ = (folder.parent / "cache/v1/pictures").glob("*/*.safetensors")
    data = flipped.read_bytes()
    flipped.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    cut.write_bytes(b"")
    with pytest.raises(DtrainError, match="missing or damaged"):
        list(dataset)
    assert encode(pipeline, folder)[1] == (2, 0)
    assert_same(dataset, encode(pipeline, folder, "fresh")[0])


def test_bad_files_are_all_listed_before_any_work(folder, capsys):
    (folder / "a.txt").unlink()
    (folder / "b.JPG").write_bytes((folder / "b.JPG").read_bytes()[:-200])
    (folder / "f.heic").write_text("no image")
    (folder / "g.png").symlink_to(folder / "nowhere")
    pipeline = tiny_pipelines.build("pixart")
    problems = [
        "a.png: has no caption",
        "b.JPG: can't be read",
        "f.heic: isn't",
        "g.png: is a broken",
    ]
    with pytest.raises(ConfigError) as refusal:
        encode(pipeline, folder)
    assert all(problem in str(refusal.value) for problem in problems)
    assert not (folder.parent / "cache").exists()

    assert encode(pipeline, folder, skip_bad=True)[0].names == ["c.png", "d.png", "e.png"]
    printed = capsys.readouterr().out
    assert all(problem in printed for problem in problems)


def test_misuse_is_refused(folder):
    pipeline = tiny_pipelines.build("pixart")

    def refused(message, pipeline=pipeline, folder=folder, cache=folder.parent / "cache"):
        with pytest.raises(ConfigError, match=message):
            encode_images(pipeline, folder, cache)

    refused("can't run a str", "Qwen/Qwen-Image")
    refused("No such file", folder=folder / "nowhere")
    (folder / "empty").mkdir()
    refused("no images", folder=folder / "empty")
    refused("cache can't be written", cache=folder / "a.txt")
    for part, message in [("vae", "has no vae"), ("transformer", "resolution=512")]:
        refused(message, type(pipeline)(**{**pipeline.components, part: None}))
    pipeline.vae.quant_conv.bias.data[0] = torch.inf
    refused("a.png gave NaN or infinity")
    pipeline.text_encoder.to("meta")
    refused("text_encoder is sharded or offloaded")


@pytest.mark.parametrize("name", tiny_pipelines.NAMES)
def test_captions_are_batched_and_come_out_as_they_do_alone(name, folder, monkeypatch):
    pipeline, calls = tiny_pipelines.build(name), []
    with pipeline.text_encoder.register_forward_hook(lambda *_: calls.append(1)):
        batched, _ = encode(pipeline, folder)
    monkeypatch.setattr(TextEncoders, "captions_at_once", lambda _: 1)
    assert_same(batched, encode(pipeline, folder, "alone")[0])
    assert len(calls) == 1


def test_ranks_share_the_work_and_get_one_dataset(folder, pools):
    for i in range(40):  # more than one chunk
        shutil.copy(folder / "e.txt", folder / f"more{i}.txt")
        paint(folder / f"more{i}.png", (8, 8), seed=100 + i)
    shutil.copy(folder / "a.png", folder / "more0.png")

    (first, runs), (second, more) = pools(2).call(
        lambda: encode(tiny_pipelines.build("pixart"), folder)
    )
    assert runs[0] + more[0] == 44 and min(runs[0], more[0]) > 8 and runs[1] + more[1] == 6
    alone, _ = encode(tiny_pipelines.build("pixart"), folder, "alone")
    assert_same(first, alone)
    assert_same(second, alone)


def test_ranks_fail_together(folder, pools):
    def on_rank():
        rank, messages = torch.distributed.get_rank(), []
        different, failing = (
            tiny_pipelines.build("pixart", seed=rank),
            tiny_pipelines.build("pixart"),
        )
        failing.vae.encoder.register_forward_hook(lambda *_: 1 / (1 - rank) and None)
        for pipeline in (different, failing):
            with pytest.raises((ConfigError, RankError, ZeroDivisionError)) as error:
                encode(pipeline, folder)
            messages.append(str(error.value))
        return messages

    for disagreement, failure in pools(2).call(on_rank):
        assert "differ in their VAE or buckets, their text encoders" in disagreement
        assert "division by zero" in failure


@pytest.mark.gpu
def test_encoders_visit_the_gpu_and_leave_it(folder, pools):
    def on_rank():
        pipeline, places = tiny_pipelines.build("flux"), set()
        for part in (pipeline.vae.encoder, pipeline.text_encoder_2.encoder.final_layer_norm):
            part.register_forward_pre_hook(lambda _, args: places.add(args[0].device.type))
        return len(encode(pipeline, folder)[0]), places, pipeline.device.type

    assert pools(2, "cuda").call(on_rank) == [(5, {"cuda"}, "cpu")] * 2


def test_the_loader_batches_each_bucket_by_itself(folder):
    pipeline = tiny_pipelines.build("qwen_image")
    dataset, _ = encode(pipeline, folder)
    steps, batches = iter(make_loader(dataset, 2)), []
    while sum(len(batch["latents"]) for batch in batches) < len(dataset):
        batches += next(steps)
    assert {batch["latents"].shape[2:] for batch in batches} == {(16, 16), (10, 28), (28, 10)}
    for batch in batches:
        assert flow_matching_loss(pipeline.transformer, batch, caption_dropout=0.5).isfinite()


def test_a_bucket_is_encoded_in_batches_that_shrink_to_fit(folder):
    for i in range(15):
        shutil.copy(folder / "e.txt", folder / f"more{i}.txt")
        paint(folder / f"more{i}.png", (8, 8), seed=100 + i)

    def with_room_for(room):
        pipeline, sizes = tiny_pipelines.build("qwen_image"), []

        def allocate(_, args):
            if len(args[0]) > room:
                raise torch.OutOfMemoryError
            sizes.append(len(args[0]))

        pipeline.vae.encoder.register_forward_pre_hook(allocate)
        return encode(pipeline, folder, f"cache{room}")[0], sorted(sizes)

    (batched, sizes), (single, ones) = with_room_for(99), with_room_for(1)
    assert sizes == [1, 1, 2, 16] and ones == [1] * 20
    assert_same(batched, single)


def test_captions_have_the_models_length_whatever_the_cache_holds(folder):
    schnell = tiny_pipelines.build("flux")

    def length(cache, **options):
        dataset, runs = encode(schnell, folder, cache, **options)
        return len(dataset[0]["prompt_embeds"]), runs[1]

    assert length("new") == (256, 6)
    assert length("old", max_sequence_length=512) == (512, 6)
    assert length("old") == (256, 6)
    assert length("old", max_sequence_length=512) == (512, 0)


def test_installing_ftfy_encodes_pixarts_captions_again(folder, monkeypatch):
    pipeline = tiny_pipelines.build("pixart")
    monkeypatch.setattr(import_utils, "is_bs4_available", lambda: True)
    monkeypatch.setattr(import_utils, "is_ftfy_available", lambda: False)
    encode(pipeline, folder)
    monkeypatch.setattr(import_utils, "is_ftfy_available", lambda: True)
    assert encode(pipeline, folder)[1] == (0, 6)
    assert encode(pipeline, folder)[1] == (0, 0)


def test_reopening_reads_only_the_files_that_changed(folder, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0.0)
    pipeline, read = tiny_pipelines.build("pixart"), []
    first, _ = encode(pipeline, folder)
    for module, name in (entries, "hash_file"), (cache, "entry_shape"):
        stock = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path, f=stock: read.append(path) or f(path))
    assert_same(encode(pipeline, folder)[0], first)
    assert not read

    path = folder / "a.png"
    before = path.stat()
    paint(path, SIZES["a.png"], seed=7)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as rsync -t does
    assert path.stat().st_size == before.st_size
    entries_before = set(folder.parent.glob("cache/v1/pictures/*/*"))
    assert encode(pipeline, folder)[1] == (1, 0)
    (new_entry,) = set(folder.parent.glob("cache/v1/pictures/*/*")) - entries_before
    assert set(read) == {str(path), str(new_entry)}

    (stored,) = (folder.parent / "cache/v1/index").glob("*/*")
    stored.write_bytes(b"damaged")
    assert encode(pipeline, folder)[1] == (0, 0)


@pytest.mark.parametrize("late", ["images", "cache"])
@pytest.mark.parametrize("looks", [2, 99])
def test_a_slow_file_system_is_waited_for(folder, pools, late, looks):
    def on_rank():
        hidden = iter([torch.distributed.get_rank() == 1] * looks)
        listdir, walk = os.listdir, os.walk

        def slow_listdir(path):
            return [] if "/pictures/" in str(path) and next(hidden, False) else listdir(path)

        def slow_walk(path, **options):
            rows, hide = walk(path, **options), next(hidden, False)
            return [(top, folders, sorted(files)[2 * hide :]) for top, folders, files in rows]

        pipeline = tiny_pipelines.build("pixart")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(work_sharing, "PAUSES", (0.01,) * 5)
            patch.setattr(
                os, *(("walk", slow_walk) if late == "images" else ("listdir", slow_listdir))
            )
            try:
                return len(encode(pipeline, folder)[0])
            except DtrainError as error:
                return str(error)

    for result in pools(2).call(on_rank):
        if looks == 2:
            assert result == 5
        else:
            assert "slow to show new files" in result
