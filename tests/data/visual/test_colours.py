"""Colours and fields come out as a viewer shows them, whatever a file's tags."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from dtrain_nb import ConfigError
from dtrain_nb.data.visual.entries import Media
from dtrain_nb.data.visual.images import decode_image
from dtrain_nb.data.visual.videos import check_clip, read_clip
from tests.data.visual.clips import counting, write_clip
from tests.data.visual.test_images import saved
from tests.data.visual.test_videos import numbers, read

COLOUR = (230, 40, 90)
# From sRGB's light, as SMPTE EG 432-1 and BT.2087 give them. The keys are H.273's numbers.
GAMUTS = {
    12: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
    9: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
}
LIGHT = ((np.array(COLOUR) / 255 + 0.055) / 1.055) ** 2.4


def in_gamut(primaries):
    """The values that stand for `COLOUR`."""
    values = 1.055 * (GAMUTS[primaries] @ LIGHT) ** (1 / 2.4) - 0.055
    return tuple((255 * values).round().astype(int).tolist())


def swapped_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def png(colour, mode="RGB", profile=None, **chunks):
    info = PngImagePlugin.PngInfo()
    for name, contents in chunks.items():
        info.add(name.encode(), contents)
    return saved(Image.new(mode, (16, 16), colour), "PNG", pnginfo=info, icc_profile=profile)


def tagged(format, colour, primaries, transfer, mode="RGB"):
    if format == "PNG":
        return png(colour, mode, cICP=bytes([primaries, transfer, 0, 1]))
    data = saved(Image.new(mode, (16, 16), colour), "AVIF", quality=100)
    assert data.count(b"nclx\0\1\0\x0d") == 1
    return data.replace(b"nclx\0\1\0\x0d", b"nclx" + struct.pack(">HH", primaries, transfer))


def shown(data):
    return decode_image(data).getpixel((8, 8))


def write_flat(path, size, matrix, colour=COLOUR, **tags):
    """One frame of one colour, made with the standard's `matrix`, whatever the `tags` say."""
    red_share, blue_share = {601: (0.299, 0.114), 709: (0.2126, 0.0722), 2020: (0.2627, 0.0593)}[
        matrix
    ]
    red, green, blue = np.array(colour) / 255
    luma = red_share * red + (1 - red_share - blue_share) * green + blue_share * blue
    chroma = np.array([(blue - luma) / (1 - blue_share), (red - luma) / (1 - red_share)]) / 2
    if tags.get("color_range") == 2:
        levels = [255 * luma, *(128 + 255 * chroma)]
    else:
        levels = [16 + 219 * luma, *(128 + 224 * chroma)]
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 16, width=size[0], height=size[1])
        stream.options = {"preset": "ultrafast", "crf": "1"}
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        frame = av.VideoFrame(*size, "yuv420p")
        for plane, level in zip(frame.planes, levels, strict=True):
            plane.update(bytes([round(level)]) * plane.buffer_size)
        file.mux([*stream.encode(frame), *stream.encode()])
    return path


def played(path):
    return read_clip(path, 16, (8, 8), 1)[:, 0, 4, 4].tolist()


def write_interlaced(path, codec="libx264", order="tt", count=9):
    """A bar that moves by 8 pixels in each field."""
    frames = np.zeros((count, 64, 192, 3), np.uint8)
    for field in range(2 * count):
        first_row = field % 2 if order == "tt" else 1 - field % 2
        frames[field // 2, first_row::2, 8 * field : 8 * field + 24] = (255, 255, 0)
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 25, width=192, height=64, colorspace=1)
        stream.options = {"flags": "+ildct+ilme", "crf": "4", "qmax": "2", "field_order": order}
        graph = av.filter.Graph()
        source = graph.add_buffer(None, 192, 64, "rgb24", time_base=Fraction(1, 25))
        steps = [
            ("setfield", "tff" if order == "tt" else "bff"),
            ("scale", "interl=1:out_color_matrix=bt709"),
            ("format", "yuv420p"),
            ("buffersink", None),
        ]
        graph.link_nodes(source, *(graph.add(*step) for step in steps)).configure()
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            graph.push(frame)
            file.mux(stream.encode(graph.pull()))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("primaries", GAMUTS)
@pytest.mark.parametrize("format", ["AVIF", "PNG"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_wide_gamut_image(format, primaries, mode):
    data = tagged(format, in_gamut(primaries), primaries, 13, mode)
    assert shown(data) == pytest.approx(COLOUR, abs=3)


@pytest.mark.parametrize("transfer", [16, 18])
@pytest.mark.parametrize("format", ["AVIF", "PNG"])
def test_an_hdr_image_is_tone_mapped(format, transfer):
    """BT.2408 gives a signal of 0.38 for a grey card, which has 26 of white's 203 nits."""
    card = 255 * (26 / 203) ** (1 / 2.4)
    assert shown(tagged(format, (97, 97, 97), 9, transfer)) == pytest.approx([card] * 3, abs=3)


def test_tags_of_another_item_of_an_avif_dont_count():
    data = tagged("AVIF", COLOUR, 9, 16)
    properties = b"\0\1\4\1\2\x83\4"  # item 1 has four, of which the last is its colours
    assert data.count(properties) == 1
    assert shown(data.replace(properties, properties[:-1] + b"\0")) == pytest.approx(COLOUR, abs=3)


def test_a_pngs_older_chunks():
    def chunks(gamma, *primaries):
        points = [round(1e5 * value) for value in (0.3127, 0.329, *primaries, 0.15, 0.06)]
        return {"gAMA": struct.pack(">I", gamma), "cHRM": struct.pack(">8I", *points)}

    srgb, p3 = (0.64, 0.33, 0.3, 0.6), (0.68, 0.32, 0.265, 0.69)
    assert shown(png(COLOUR, **chunks(45455, *srgb))) == COLOUR
    assert shown(png(COLOUR, sRGB=b"\0", **chunks(100_000, *p3))) == COLOUR
    assert shown(png(in_gamut(12), **chunks(45455, *p3))) == pytest.approx(COLOUR, abs=2)
    assert shown(png(55, "L", **chunks(100_000, *srgb))) == (128, 128, 128)  # linear light


def test_a_profile_comes_before_tags_unless_they_say_hdr():
    both = png("red", profile=swapped_profile(), cICP=bytes([12, 13, 0, 1]))
    assert shown(both) == pytest.approx((0, 0, 255), abs=2)
    hdr = png(COLOUR, profile=swapped_profile(), cICP=bytes([9, 16, 0, 1]))
    assert shown(hdr) == shown(tagged("PNG", COLOUR, 9, 16))


@pytest.mark.parametrize(
    "size, matrix",
    [
        ((1280, 720), 709),
        ((720, 1280), 709),
        ((1280, 544), 709),
        ((720, 576), 601),
    ],
)
def test_an_untagged_clip_has_the_matrix_of_its_size(tmp_path, size, matrix):
    assert played(write_flat(tmp_path / "a.mp4", size, matrix)) == pytest.approx(COLOUR, abs=3)


def test_a_tag_comes_before_the_size(tmp_path):
    path = write_flat(tmp_path / "a.mp4", (1280, 720), 601, colorspace=6)
    assert played(path) == pytest.approx(COLOUR, abs=3)


@pytest.mark.parametrize("primaries, matrix, tag", [(12, 709, 1), (9, 2020, 9), (9, 2020, 2)])
@pytest.mark.parametrize("color_range", [1, 2])
def test_a_wide_gamut_clip(tmp_path, primaries, matrix, tag, color_range):
    tags = {"color_primaries": primaries, "colorspace": tag, "color_range": color_range}
    path = write_flat(tmp_path / "a.mp4", (32, 32), matrix, in_gamut(primaries), **tags)
    assert played(path) == pytest.approx(COLOUR, abs=4)


@pytest.mark.parametrize("primaries", GAMUTS)
def test_an_hdr_clip_has_its_own_primaries(tmp_path, primaries):
    root = (100 * (GAMUTS[primaries] @ LIGHT) / 1e4) ** 0.1593017578125  # white has 100 nits
    signal = ((0.8359375 + 18.8515625 * root) / (1 + 18.6875 * root)) ** 78.84375
    tags = {"color_primaries": primaries, "color_trc": 16, "colorspace": 9}
    path = write_flat(tmp_path / "a.mp4", (32, 32), 2020, 255 * signal, **tags)
    assert played(path) == pytest.approx(255 * (LIGHT * 100 / 203) ** (1 / 2.4), abs=5)


@pytest.mark.parametrize("color_range, levels", [(1, [0, 255]), (2, [16, 235])])
def test_a_grey_clip_has_the_range_of_its_tag(tmp_path, color_range, levels):
    with av.open(tmp_path / "a.mkv", "w") as file:
        stream = file.add_stream("ffv1", 16, width=16, height=16, pix_fmt="gray")
        stream.codec_context.color_range = color_range
        for level in 16, 235:
            frame = av.VideoFrame.from_ndarray(np.full((16, 16), level, np.uint8), "gray")
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    assert read(tmp_path / "a.mkv")[:, 0, 0, 0].tolist() == levels


def test_a_clip_with_a_profile(tmp_path):
    def write(codec, format):
        picture = saved(Image.new("RGB", (16, 16), "red"), format, icc_profile=swapped_profile())
        with av.open(tmp_path / "a.mov", "w") as file:
            stream = file.add_mux_stream(codec, 16, width=16, height=16)
            packet = av.Packet(picture)
            packet.stream, packet.time_base = stream, Fraction(1, 16)
            packet.pts, packet.dts, packet.duration = 0, 0, 1
            file.mux(packet)
        return tmp_path / "a.mov"

    assert read(write("mjpeg", "JPEG"))[0, 4, 4].tolist() == pytest.approx((0, 0, 255), abs=3)
    with pytest.raises(ConfigError, match="PNG frames with an ICC profile"):
        read(write("png", "PNG"))


@pytest.mark.parametrize("order", ["tt", "bb"])
@pytest.mark.parametrize("name, codec", [("a.mts", "libx264"), ("a.mpg", "mpeg2video")])
def test_an_interlaced_clip_shows_the_first_field_of_each_frame(tmp_path, name, codec, order):
    clip = read(write_interlaced(tmp_path / name, codec, order), fps=25)
    assert len(clip) == 9
    for number, frame in enumerate(clip[:-1]):
        bar = np.zeros((64, 192), bool)
        bar[:, 16 * number : 16 * number + 24] = True
        assert np.array_equal(frame[..., 0] > 128, bar)
        assert frame[32, 16 * number + 12].tolist() == pytest.approx((255, 255, 0), abs=12)


def test_deinterlacing_keeps_the_time_and_the_rotation(tmp_path):
    def prepare(stream):
        stream.options = {"flags": "+ildct", "crf": "4"}
        stream.set_display_rotation(90)

    path = write_clip(tmp_path / "a.mp4", counting(12), 32, prepare=prepare)
    assert Media([(8, 8)], [81], 16).check(str(path)) == (32, 48, 6, ["deinterlace"])
    assert numbers(path) == [0, 2, 4, 6, 8, 10]


def test_colours_that_cant_be_converted_are_refused(tmp_path):
    for data in tagged("AVIF", COLOUR, 10, 17), png(COLOUR, cICP=bytes([1, 1, 0, 0])):
        with pytest.raises(ConfigError, match="save it"):
            decode_image(data)
    for tags in {"colorspace": 8}, {"color_trc": 9}:
        path = write_flat(tmp_path / "a.mp4", (32, 32), 709, **tags)
        with pytest.raises(ConfigError, match="can't be converted"):
            check_clip(path, 16, 81)
