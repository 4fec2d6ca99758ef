import pytest
import torch

from dtrain_nb import ConfigError, encode_videos, flow_matching_loss, make_loader
from dtrain_nb.training.objectives.diffusion import pair_errors
from tests import tiny_pipelines
from tests.data.visual.clips import noisy, write_clip
from tests.data.visual.test_pairs import encode, fill


def assert_pairs_of(pairs, chosen, rejected):
    for pair, better, worse in zip(pairs, chosen, rejected, strict=True):
        added = {f"rejected_{key}": worse[key] for key in ("latents", "latents_std")}
        torch.testing.assert_close(pair, better | added, rtol=0, atol=0)
        assert not torch.equal(pair["latents"], pair["rejected_latents"])


def test_a_pair_holds_what_its_files_give_alone_and_reuses_their_entries(tmp_path, capsys):
    better = fill(tmp_path / "better", "cat.png", "sub/dog.png")
    worse = fill(tmp_path / "worse", "cat.jpg", "sub/DOG.webp", size=(64, 64))
    (worse / "cat.txt").write_text("another caption")
    pipeline = tiny_pipelines.build("qwen_image")
    chosen, rejected = encode(pipeline, better), encode(pipeline, worse)
    pairs = encode(pipeline, better, rejected=worse.rename(better / "worse"))
    assert "Encoded 0 of 4 images" in capsys.readouterr().out
    assert_pairs_of(pairs, chosen, rejected)
    (batch,) = make_loader(pairs, 2).next_step()
    with pytest.raises(ConfigError, match="dpo_loss"):
        flow_matching_loss(pipeline.transformer, batch)


def test_every_bad_pair_is_named(tmp_path):
    better = fill(tmp_path / "better", *(f"{name}.png" for name in "abcde"))
    worse = fill(tmp_path / "worse", "a.png", "c.png", "c.jpg", "e.png", "z.png")
    fill(worse, "d.png", size=(32, 36))  # the same bucket, with another crop
    (worse / "e.png").write_bytes(b"")
    with pytest.raises(ConfigError) as refusal:
        encode("pixart", better, rejected=worse)
    for problem in [
        "b.png: has no rejected file",
        "c.png: its rejected file may be any of",
        "worse/d.png: is 32×36, but its target is 32×32",
        "worse/e.png: isn't an image",
        "worse/z.png: has no target",
    ]:
        assert problem in str(refusal.value)
    assert encode("pixart", better, rejected=worse, skip_bad=True).names == ["a.png"]
    with pytest.raises(ConfigError, match="folder of their own"):
        encode("pixart", better, rejected=better)


def test_clips_pair_up_with_one_length_and_the_chosen_first_frame(tmp_path):
    pipeline = tiny_pipelines.build("wan_5b_i2v")
    for seed, name in enumerate(["better", "worse"]):
        (tmp_path / name).mkdir()
        write_clip(tmp_path / name / "a.mp4", noisy(5, (64, 64), seed))

    def clips(name, **options):
        options |= {"resolution": 64, "frames": 9, "default_caption": "a fox"}
        return encode_videos(pipeline, tmp_path / name, tmp_path / "cache", **options)

    pairs = clips("better", rejected=tmp_path / "worse")
    assert_pairs_of(pairs, clips("better"), clips("worse"))
    (batch,) = make_loader(pairs, 1).next_step()
    assert pair_errors(pipeline.transformer, batch).shape == (2, 1)
    write_clip(tmp_path / "worse/a.mp4", noisy(9, (64, 64)))
    with pytest.raises(ConfigError, match=r"a.mp4: gives 9 frame\(s\), but its target 5"):
        clips("better", rejected=tmp_path / "worse")
