"""Whatever decides an entry is in its key, and nothing else is."""

import functools
import random
import sys
import types

import pytest
import torch
from diffusers.pipelines.wan import pipeline_wan

from dtrain_nb.data.visual.cache import entry_path, read_entry, write_entry
from dtrain_nb.data.visual.encoders import Encoders, own_code
from dtrain_nb.models.family import Family
from dtrain_nb.models.registry import families
from dtrain_nb.runtime.hashing import hash_file, hash_json
from tests import tiny_pipelines
from tests.data.visual import test_encode_videos, test_encoding
from tests.data.visual.clips import noisy, write_clip
from tests.data.visual.test_colours import COLOUR, png, tagged, write_flat, write_interlaced
from tests.data.visual.test_encoding import assert_same, encode
from tests.models.conformance import recorded

folder = test_encoding.folder

FAMILY = """
import torch
from dtrain_nb.models.families.flux import Flux

SCALE = 2.0

@torch.no_grad()
def adjust(x, offset=0.0):
    return x * SCALE + offset

class Own(Flux):
    prefix = "a photo, "

    def encode_pixels(self, vae, pixels):
        mean, std = super().encode_pixels(vae, pixels)
        return self.adjusted(mean), std

    def adjusted(self, mean):
        return adjust(mean) + 1

    def encode_caption(self, pipeline, caption, **options):
        return super().encode_caption(pipeline, self.prefix + caption, **options)

    def predict(self, *args):
        return super().predict(*args) * 1.0
"""


@pytest.fixture
def define(monkeypatch):
    """Runs a cell. The families that it defines go when the test ends."""
    families()  # ours register as they are imported
    monkeypatch.setattr(Family, "known", list(Family.known))
    return lambda cell: exec(cell, {"__name__": "__main__"})


def test_editing_a_family_encodes_what_it_changes(folder, define):
    pipeline = tiny_pipelines.build("flux")

    def runs(old="", new=""):
        assert old in FAMILY
        define(FAMILY.replace(old, new, 1))
        return encode(pipeline, folder, max_sequence_length=16)[1]

    assert encode(pipeline, folder, max_sequence_length=16)[1] == (5, 6)
    define("from dtrain_nb.models.families.flux import Flux\nclass Own(Flux): snap = None")
    assert encode(pipeline, folder, max_sequence_length=16)[1] == (0, 0)
    assert runs() == (5, 6)
    assert runs("SCALE =", "adjusted = encode_pixels = 7\nSCALE =") == (
        0,
        0,
    )  # no such global is read
    assert runs("", "# a comment\n\n") == runs("* 1.0", "* -1.0") == (0, 0)
    for old, new in [("2.0", "3.0"), ("offset=0.0", "offset=0.5"), (") + 1", ") - 1")]:
        assert runs(old, new) == (5, 0)
    assert runs("a photo", "a sketch") == (0, 6)


def test_a_family_from_a_cell_has_one_key_in_every_process(folder, define, pools):
    define(FAMILY)
    family = Family.known[-1]
    alone, _ = encode(tiny_pipelines.build("flux"), folder, max_sequence_length=16)

    def on_rank():
        try:
            assert type(families()[0]) is family
            return encode(tiny_pipelines.build("flux"), folder, max_sequence_length=16)
        finally:
            Family.known.remove(family)

    for dataset, runs in pools(2).call(on_rank):
        assert runs == (0, 0)
        assert_same(dataset, alone)


def test_what_own_code_can_reach(monkeypatch):
    def described(value):
        class Owner:
            def encode(self):
                return value.setting

        return hash_json(own_code([Owner()], ["encode"]))

    def module(n):
        made = types.ModuleType("my_helpers")
        monkeypatch.setitem(sys.modules, "my_helpers", made)
        made.setting = n
        return made

    def layer(n):
        made = torch.nn.Linear(1, 1, bias=False)
        made.weight.data.fill_(n)
        return made

    def cycle(n):
        made = [n]
        made.append(made)
        return made

    for make in [
        lambda n: {"mean": [0.5, n]},
        lambda n: {"a", "b", str(n)},
        lambda n: torch.full((2,), n),
        lambda n: torch.full((2,), n).numpy(),
        lambda n: functools.partial(max, n),
        lambda n: functools.cache(lambda: n),
        lambda n: types.SimpleNamespace(setting=n),
        lambda n: type("Settings", (), {"setting": property(lambda self: n)})(),
        lambda n: type("Settings", (), {"setting": staticmethod(lambda: n)}),
        lambda n: [torch.sin, torch.cos][n - 1],
        module,
        layer,
        cycle,
    ]:
        assert described(make(1)) == described(make(1)) != described(make(2))


def test_subclasses_of_the_pipeline_and_the_vae_count(folder):
    def runs(suffix, gain):
        stock = tiny_pipelines.build("pixart")

        class Pipeline(type(stock)):
            def _text_preprocessing(self, text, clean_caption=False):
                return [text + self.suffix]

        class VAE(type(stock.vae)):
            def _encode(self, x):
                return super()._encode(gain * x)

        stock.__class__, stock.vae.__class__, stock.suffix = Pipeline, VAE, suffix
        return encode(stock, folder)[1]

    assert [runs("!", 1), runs("!", 1), runs("?", 1), runs("?", 2)] == [
        (5, 6),
        (0, 0),
        (0, 6),
        (5, 0),
    ]


def test_the_size_of_tiles_counts_while_they_are_used(folder):
    pipeline = tiny_pipelines.build("qwen_image")

    def encoded(cache="cache"):
        return encode(pipeline, folder, cache, max_sequence_length=8)

    encoded()
    for side in 16, 24:
        pipeline.vae.enable_tiling(side, side, side - 4, side - 4)
        assert encoded()[1][0] > 0 and encoded()[1] == (0, 0)
    assert_same(encoded()[0], encoded("fresh")[0])
    pipeline.vae.disable_tiling()
    assert encoded()[1] == (0, 0)


def test_latents_that_needed_tiles_dont_pass_for_whole_ones(folder, capsys):
    pipeline = tiny_pipelines.build("qwen_image")

    def encoded(side, room, cache="cache"):
        def allocate(_, args):
            if max(args[0].shape[-2:]) > room:
                raise torch.OutOfMemoryError

        pipeline.vae.enable_tiling(side, side, side - 4, side - 4)
        pipeline.vae.disable_tiling()
        with pipeline.vae.encoder.register_forward_pre_hook(allocate):
            return encode(pipeline, folder, cache, max_sequence_length=8)

    first, _ = encoded(32, room=32)
    capsys.readouterr()
    again, runs = encoded(32, room=32)
    assert runs == (0, 0) and "in tiles on up to 2 file" in capsys.readouterr().out
    assert_same(again, first)
    assert_same(encoded(24, room=99)[0], encoded(24, room=99, cache="fresh")[0])


def test_only_files_that_need_a_conversion_leave_their_plain_key(tmp_path):
    """A cache from before a conversion was made has every file under its plain key."""
    (clips := tmp_path / "clips").mkdir()
    hdr = {"color_trc": 18, "color_primaries": 9, "colorspace": 9, "pix_fmt": "yuv420p10le"}
    write_clip(clips / "kept hdr.mov", noisy(1), **hdr)
    write_flat(clips / "kept sd.mp4", (720, 576), 601)
    write_flat(clips / "kept tagged.mp4", (1280, 720), 709, colorspace=1)
    (clips / "kept.avif").write_bytes(tagged("AVIF", COLOUR, 1, 13))
    (clips / "kept.png").write_bytes(png(COLOUR, gAMA=(45455).to_bytes(4, "big")))
    write_flat(clips / "hd.mp4", (1280, 720), 709)
    write_flat(clips / "p3.mp4", (32, 32), 709, colorspace=1, color_primaries=12)
    write_interlaced(clips / "interlaced.mts")
    (clips / "hdr.avif").write_bytes(tagged("AVIF", COLOUR, 9, 16))

    pipeline = tiny_pipelines.build("wan")
    image_key = hash_json(Encoders(pipeline).vae_fingerprint(), [(32, 32)])
    for path in clips.iterdir():
        key = image_key if path.suffix in (".avif", ".png") else hash_json(image_key, [1], 16.0)
        entry = entry_path(
            str(tmp_path / "cache"), "pictures", hash_json(key, hash_file(str(path)))
        )
        write_entry(entry, {"latents": torch.zeros(4, 1, 4, 4)})
    dataset = test_encode_videos.encode(
        clips, pipeline, frames=1, aspect_ratios=[1], default_caption="a"
    )
    for name, sample in zip(dataset.names, dataset, strict=True):
        assert sample["latents"].any() != name.startswith("kept"), name


@pytest.mark.filterwarnings("error:Accessing config attribute")
def test_a_wan_caption_follows_its_cleaning(folder, monkeypatch):
    pipeline = tiny_pipelines.build("wan")
    (folder / "a.txt").write_text("a fox\N{RIGHT SINGLE QUOTATION MARK}s den")
    fixer = types.SimpleNamespace(fix_text=lambda text: text.replace("\u2019", "'"))
    monkeypatch.setattr(pipeline_wan, "ftfy", fixer, raising=False)
    for installed, count in (False, 6), (True, 1), (False, 0):
        monkeypatch.setattr(pipeline_wan, "is_ftfy_available", lambda found=installed: found)
        assert encode(pipeline, folder, max_sequence_length=16)[1][1] == count


def test_no_damage_to_an_entry_is_served_or_raises(tmp_path):
    path, tensors = tmp_path / "entry", {"latents": torch.rand(2, 3), "ids": torch.arange(3)}
    write_entry(str(path), tensors)
    data, draw = path.read_bytes(), random.Random(0)
    for place in range(len(data)):
        flipped = data[:place] + bytes([data[place] ^ 1 << draw.randrange(8)]) + data[place + 1 :]
        for damaged in flipped, data[:place], data[:place].ljust(len(data), b"\0"):
            path.write_bytes(damaged)
            if (found := read_entry(str(path))) is not None:
                torch.testing.assert_close(found, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["qwen_image", "pixart", "flux", "flux2", "flux2_klein", "sd3", "z_image", "wan"]
)
def test_cut_captions_are_counted_as_the_pipeline_cuts_them(name):
    pipeline = tiny_pipelines.build(name)
    limit = 300
    encoders = Encoders(pipeline, limit)
    model = encoders.text_models[-1]
    caption = "x" * 30
    cut = encoders.tokens_cut(caption)
    assert cut < 0

    def tokens(length):
        with recorded(model, "forward") as calls, torch.no_grad():
            embeds = Encoders(pipeline, length).encode_caption(caption)["prompt_embeds"]
        ids = calls[0]["input_ids"]
        return len(embeds) if name == "qwen_image" else int(ids.count_nonzero())

    assert tokens(limit) == tokens(limit + cut) == tokens(limit + cut - 1) + 1


def test_cut_captions_are_reported_by_every_call(folder, capsys):
    pipeline = tiny_pipelines.build("pixart")
    for _ in range(2):
        encode(pipeline, folder, max_sequence_length=10)  # with its end, c.txt has just 10
        said = "2 of 5 captions are too long, and lose their ends: that of e.png by 2 tokens"
        assert said in capsys.readouterr().out
    encode(pipeline, folder)
    assert "too long" not in capsys.readouterr().out
