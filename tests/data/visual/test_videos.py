import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from dtrain_nb import ConfigError
from dtrain_nb.data.visual.videos import check_clip, read_clip
from tests.data.visual.clips import counting, noisy, write_clip


def read(path, fps=16, limit=81):
    """(frames, height, width, 3), at the size that a player shows."""
    info = check_clip(path, fps, limit)
    return read_clip(path, fps, info[:2], info.frames).permute(1, 2, 3, 0).float()


def numbers(path, fps=16, limit=81):
    """Which of the `counting` frames were picked."""
    return (read(path, fps, limit).mean((1, 2, 3)) / 4).round().int().tolist()


@pytest.mark.parametrize(
    "name, settings",
    [
        ("a.mp4", {}),
        ("sound.mp4", {"sound": 3}),
        ("a.mov", {"codec": "prores_ks", "pix_fmt": "yuv422p10le"}),
        ("ten bits: é.mp4", {"pix_fmt": "yuv420p10le"}),
        ("a.webm", {"sound": 1}),
        ("a.mkv", {"sound": 3}),
        ("a.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p", "color_range": 2}),
        ("a.mts", {}),
    ],
)
def test_a_clip_at_the_models_rate_keeps_every_frame(tmp_path, name, settings):
    assert numbers(write_clip(tmp_path / name, counting(21), **settings)) == list(range(21))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("rate", [8, 24, Fraction(30000, 1001), 60])
def test_frames_are_picked_by_time(tmp_path, suffix, rate):
    path = write_clip(tmp_path / f"a{suffix}", counting(40), rate)
    expected = [int((Fraction(tick, 16) + Fraction(3, 2000)) * rate) for tick in range(99)]
    assert numbers(path, limit=99) == [number for number in expected if number < 40]


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_a_variable_rate_and_a_late_start(tmp_path, suffix):
    times = [5000 + ms for ms in (0, 20, 40, 60, 200, 210, 520, 600)]
    path = write_clip(tmp_path / f"a{suffix}", counting(8), times=times)
    assert numbers(path, fps=10, limit=7) == [0, 3, 4, 5, 5, 5, 7]


def test_a_gif_has_its_own_delays_and_goes_on_white(tmp_path):
    frames = [Image.fromarray(frame).convert("RGBA") for frame in counting(4)]
    for frame in frames:
        frame.paste((0, 255, 0, 0), (0, 0, 8, 8))
    options = {"append_images": frames[1:], "duration": [100, 300, 100, 200], "disposal": 2}
    frames[0].save(tmp_path / "a.gif", save_all=True, loop=0, **options)
    clip = read(tmp_path / "a.gif", fps=10)
    assert (clip[:, 20, 20, 0] / 4).tolist() == [0, 1, 1, 1, 2, 3, 3]
    assert (clip[:, :8, :8] == 255).all()


def test_a_transparent_webm_goes_on_white(tmp_path):
    frame = np.zeros((32, 48, 4), np.uint8)
    frame[:, 24:, 3] = 255
    clip = read(write_clip(tmp_path / "a.webm", [frame] * 3, pix_fmt="yuva420p"))
    assert len(clip) == 3 and clip[:, :, :16].min() > 250 and clip[:, :, 32:].max() < 5


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_phones_rotation_is_applied(tmp_path, degrees, mirrored):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[:8, :24] = 255

    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    shown = np.rot90(frame, degrees // 90)[:, :: -1 if mirrored else 1]
    clip = read(write_clip(tmp_path / "a.mov", [frame], prepare=turn))
    np.testing.assert_allclose(clip[0], shown, atol=8)


def test_wide_pixels_are_stretched_and_the_crop_is_centred(tmp_path):
    frame = np.zeros((32, 32, 3), np.uint8)
    frame[:, 8:24] = 255
    path = write_clip(tmp_path / "a.mp4", [frame], sample_aspect_ratio=Fraction(2))
    assert check_clip(path, 16, 81)[:2] == (64, 32)
    assert read_clip(path, 16, (16, 16), 1)[..., 1:-1].min() > 230


@pytest.mark.parametrize(
    "settings",
    [{}, {"colorspace": 1}, {"color_range": 2}, {"colorspace": 1, "pix_fmt": "yuv420p10le"}],
)
def test_colours_come_back(tmp_path, settings):
    frame = np.full((32, 48, 3), (230, 40, 90), np.uint8)
    np.testing.assert_allclose(
        read(write_clip(tmp_path / "a.mp4", [frame], **settings))[0], frame, atol=3
    )


@pytest.mark.parametrize("transfer, grey, white", [(18, 0.38, 0.75), (16, 0.38, 0.58)])
def test_hdr_is_tone_mapped(tmp_path, transfer, grey, white):
    """BT.2408 gives these signal levels for a grey card (26 nits) and for white (203 nits)."""
    frames = [np.full((32, 48, 3), round(255 * level), np.uint8) for level in (grey, white, 1)]
    tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9}
    clip = read(write_clip(tmp_path / "a.mov", frames, pix_fmt="yuv420p10le", **tags))
    card, paper, sun = clip.mean((1, 2, 3)).tolist()
    assert card == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=3)
    assert 235 < paper < sun - 5


@pytest.mark.parametrize("damage", ["cut", "zeros", "empty"])
@pytest.mark.parametrize("name", ["a.mp4", "streamable.mp4", "a.mkv", "a.webm", "a.gif"])
def test_a_broken_download_is_refused(tmp_path, name, damage):
    muxer = {"movflags": "faststart"} if "streamable" in name else None
    path = write_clip(tmp_path / name, noisy(24), muxer=muxer)
    assert check_clip(path, 16, 81).frames == 24
    data = path.read_bytes()
    kept = 0 if damage == "empty" else len(data) // 2
    path.write_bytes(data[:kept].ljust(len(data) * (damage == "zeros"), b"\0"))
    with pytest.raises(ConfigError, match=r"damaged|copy it again"):
        check_clip(path, 16, 81 if damage == "zeros" else 5)


def test_damage_that_the_decoder_conceals_is_refused(tmp_path):
    path = write_clip(tmp_path / "a.mp4", noisy(8, (128, 96)))
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 200] = bytes(200)
    path.write_bytes(data)
    with pytest.raises(ConfigError, match="damaged"):
        check_clip(path, 16, 81)


def test_sound_alone_and_playlists_are_refused(tmp_path):
    with av.open(tmp_path / "sound.mkv", "w") as file:
        stream = file.add_stream("pcm_s16le", rate=8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        samples.sample_rate = 8000
        file.mux(stream.encode(samples))
    with pytest.raises(ConfigError, match="no video track"):
        check_clip(tmp_path / "sound.mkv", 16, 81)
    write_clip(tmp_path / "a.mp4", counting(2))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(ConfigError, match="isn't a video"):
        check_clip(tmp_path / "list.mp4", 16, 81)


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(count):
        path = write_clip(tmp_path / f"{count}.mkv", counting(1, (64, 64)) * count)
        tracemalloc.start()
        clip = read(path, limit=5)
        try:
            return clip, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (short, little), (long, much) = peak(10), peak(2000)
    assert torch.equal(short, long) and much < 1.2 * little
