import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from dtrain_nb import ConfigError
from dtrain_nb.data.files import list_files
from dtrain_nb.data.visual.images import bucket_sizes, decode_image, fit_image


def round_trip(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return decode_image(file.getvalue())


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation(format):
    upright = Image.new("RGB", (16, 48), "blue")
    upright.paste("red", (0, 0, 16, 16))
    for orientation, turn in [(6, Image.Transpose.ROTATE_90), (8, Image.Transpose.ROTATE_270)]:
        exif = Image.Exif()
        exif[0x0112] = orientation
        found = round_trip(upright.transpose(turn), format, exif=exif)
        assert found.size == (16, 48)
        assert found.getpixel((8, 4)) == pytest.approx((255, 0, 0), abs=8)


def palette():
    image = plain("P", 0)
    image.putpalette([0, 255, 0])
    return image


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (plain("L", 100), "JPEG", {}, (100, 100, 100)),
        (plain("1", 1), "PNG", {}, (255, 255, 255)),
        (plain("I;16", 100 * 257), "PNG", {}, (100, 100, 100)),
        (plain("F", 0.4), "TIFF", {}, (102, 102, 102)),
        (plain("CMYK", (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (plain("CMYK", (0, 0, 0, 255)), "TIFF", {}, (0, 0, 0)),
        (plain("RGBA", (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (plain("RGBA", (0, 255, 0, 0)), "WEBP", {"lossless": True}, (255, 255, 255)),
        (plain("LA", (0, 0)), "PNG", {}, (255, 255, 255)),
        (plain("RGB", (0, 255, 0)), "PNG", {"transparency": (0, 255, 0)}, (255, 255, 255)),
        (palette(), "GIF", {"transparency": 0}, (255, 255, 255)),
        (palette(), "PNG", {}, (0, 255, 0)),
        (plain("RGB", (9, 99, 199)), "PNG", {"icc_profile": b"damaged"}, (9, 99, 199)),
    ],
)
def test_colours_are_those_that_a_viewer_shows(image, format, options, colour):
    found = round_trip(image, format, **options)
    assert found.mode == "RGB"
    assert found.getpixel((4, 4)) == pytest.approx(colour, abs=2)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    for mode in ("RGB", "RGBA"):
        found = round_trip(plain(mode, "red"), "PNG", icc_profile=swapped)
        assert found.getpixel((4, 4)) == pytest.approx((0, 0, 255), abs=2)


def test_values_of_unknown_range_are_refused():
    with pytest.raises(ConfigError, match="unknown range"):
        round_trip(plain("F", 7.5), "TIFF")


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "format", ["JPEG", "progressive", "WEBP", "PNG", "GIF", "AVIF", "JPEG2000"]
)
def test_a_file_whose_second_half_is_zeros_is_refused(format):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    options = {"progressive": True} if format == "progressive" else {}
    data = saved(Image.fromarray(noise), "JPEG" if options else format, **options)
    assert decode_image(data).size == (64, 64)
    with pytest.raises((ConfigError, OSError, SyntaxError)):
        decode_image(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_zeros_in_a_whole_jpeg_are_no_damage():
    flat = saved(Image.new("L", (512, 512), 128), "JPEG", optimize=True)
    assert bytes(500) in flat
    for data in flat, flat + bytes(4096):
        assert decode_image(data).getpixel((500, 500)) == (128, 128, 128)


def test_a_flat_webp_is_whole():
    image = Image.new("RGB", (2048, 2048), "white")
    image.paste(Image.effect_noise((200, 200), 60))
    data = saved(image, "WEBP")
    assert data.endswith(bytes(256)) and decode_image(data).size == image.size


def test_deep_grey():
    values = Image.fromarray(np.array([[100 * 257, 7]], dtype=np.uint16))
    clear = round_trip(values, "PNG", transparency=7)
    assert [clear.getpixel((x, 0))[0] for x in (0, 1)] == [100, 255]
    black_is_zero = b"\x06\x01\x03\x00\x01\x00\x00\x00\x01"
    data = saved(values, "TIFF")
    assert data.count(black_is_zero) == 1
    inverted = decode_image(data.replace(black_is_zero, black_is_zero[:-1] + b"\0"))
    assert inverted.getpixel((0, 0)) == (155, 155, 155)
    with pytest.raises(ConfigError, match="unknown range"):
        round_trip(plain("I", 200), "TIFF")


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0MM\0*\0\0\0\x08\0\x09"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_broken_exif_counts_as_none(exif):
    assert round_trip(plain("RGB", "red"), "PNG", exif=exif).getpixel((0, 0)) == (255, 0, 0)


def test_an_image_is_cropped_and_never_stretched():
    image = Image.new("RGB", (250, 100), "black")
    image.paste("white", (100, 25, 150, 75))
    white = np.array(fit_image(image, bucket_sizes(40, 4, [1, 2])[1]))[..., 0] > 127
    assert white.shape == (28, 56)
    assert white.any(0).sum() == white.any(1).sum() == 14


@pytest.mark.parametrize(("resolution", "ratios"), [(4, [1]), ((64, 64), [1]), (64, []), (64, [0])])
def test_impossible_buckets_are_refused(resolution, ratios):
    with pytest.raises(ConfigError, match="must be"):
        bucket_sizes(resolution, 16, ratios)


def test_linked_folders_are_followed_once(tmp_path):
    for folder in ("images", "elsewhere"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.png").touch()
    (tmp_path / "images/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "images")
    assert list_files(tmp_path / "images") == ["a.png", "more/a.png"]
