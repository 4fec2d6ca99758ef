import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from dtrain_nb import ConfigError
from dtrain_nb.training.pictures import bucket_sizes, decode_picture, list_files, to_pixels


def round_trip(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return decode_picture(file.getvalue())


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


def test_a_picture_is_cropped_and_never_stretched():
    image = Image.new("RGB", (250, 100), "black")
    image.paste("white", (100, 25, 150, 75))
    white = np.array(to_pixels(image, bucket_sizes(40, 4, [1, 2]))[0] > 0)
    assert white.shape == (28, 56)
    assert white.any(0).sum() == white.any(1).sum() == 14


@pytest.mark.parametrize(("resolution", "ratios"), [(4, [1]), ((64, 64), [1]), (64, []), (64, [0])])
def test_impossible_buckets_are_refused(resolution, ratios):
    with pytest.raises(ConfigError, match="must be"):
        bucket_sizes(resolution, 16, ratios)


def test_linked_folders_are_followed_once(tmp_path):
    for folder in ("pictures", "elsewhere"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.png").touch()
    (tmp_path / "pictures/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "pictures")
    assert list_files(tmp_path / "pictures") == ["a.png", "more/a.png"]
