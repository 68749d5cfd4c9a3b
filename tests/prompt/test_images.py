"""Images as people bring them."""

import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from onelook import Image, RequestError
from onelook.checkpoint import Preprocessing, open_checkpoint
from onelook.prompt.images import ImageReader, decode
from onelook.protocol.limits import DEFAULT_MAX_PIXELS
from support.requests import encoded, noise

COLOURS = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[255, 255, 255], [0, 0, 0], [255, 255, 0]]], np.uint8)
BLOCKS = PIL.Image.fromarray(COLOURS.repeat(16, 0).repeat(16, 1))


@pytest.fixture(scope="module")
def reader(checkpoint):
    vision = open_checkpoint(checkpoint / "base").config.vision
    return lambda most: ImageReader(vision, Preprocessing(65536, 16777216, (0.5,) * 3, (0.5,) * 3), most)


def seen(image, *arguments, **options):
    return decode(Image(encoded(image, *arguments, **options)))


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {"save_all": True, "append_images": [noise(size=BLOCKS.size)]}),
        ("RGB", "BMP", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "JPEG", {"quality": 100, "subsampling": 0, "progressive": True}),
        ("CMYK", "JPEG", {"quality": 100}),
    ],
)
def test_formats_and_modes_give_the_same_pixels(mode, format, options):
    np.testing.assert_allclose(seen(BLOCKS.convert(mode), format, **options), BLOCKS, atol=2 * (format == "JPEG"))


@pytest.mark.parametrize(
    "levels", [np.array([[0, 100, 255]], np.uint8), np.array([[0, 100 * 257, 65535]], np.uint16)], ids=["8", "16"]
)
def test_grey_is_scaled_and_its_transparent_level_is_white(levels):
    image = PIL.Image.fromarray(levels)
    assert seen(image).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]
    assert seen(image, transparency=0)[0, :, 0].tolist() == [255, 100, 255]


def test_transparency_lies_over_white():
    image = PIL.Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], np.uint8))
    for mode in ("RGBA", "LA"):
        assert seen(image.convert(mode))[0, :, 0].tolist() == [255, 127, 9]


def test_exif_rotation_is_applied_and_the_callers_image_is_untouched():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    sideways = BLOCKS.rotate(90, expand=True)
    np.testing.assert_array_equal(seen(sideways, exif=exif), BLOCKS)
    sideways.info["exif"] = exif.tobytes()
    np.testing.assert_array_equal(decode(Image(sideways)), BLOCKS)
    assert sideways.size == (32, 48)


def claiming(width, height):
    """A small PNG whose header gives another size."""
    png, header = encoded(BLOCKS), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<svg/>", "SVG is not supported"),
        (encoded(BLOCKS, "ICO"), "not a PNG, JPEG"),
        (encoded(noise())[:2000], "damaged"),
        (claiming(8001, 8000), "64 megapixels"),
        (claiming(10_000, 10_000), "64 megapixels"),
        (claiming(60_000, 60_000), "64 megapixels"),
        (claiming(201, 1), "200 to 1"),
        (PIL.Image.new("RGB", (0, 0)), "no pixels"),
    ],
    ids=range(8),
)
def test_bad_images_are_refused_by_cause(data, cause):
    with pytest.raises(RequestError, match=cause):
        decode(Image(data))


@given(st.integers(1, 6000), st.integers(1, 6000), st.sampled_from([0, DEFAULT_MAX_PIXELS]))
def test_sizes_are_the_reference_processors(reader, height, width, most):
    if max(height, width) <= 200 * min(height, width):
        assert reader(most).fit(height, width) == smart_resize(height, width, 32, 65536, most or 16777216)


def test_a_5k_screen_is_scaled_to_the_default_area(reader):
    assert reader(DEFAULT_MAX_PIXELS).read(Image(PIL.Image.new("L", (5120, 2880)))).pixels.shape == (1152, 2080, 3)


def test_equal_bytes_in_another_shape_have_another_digest(reader):
    wide, tall = (reader(0).read(Image(PIL.Image.new("RGB", size))) for size in [(512, 256), (256, 512)])
    assert wide.digest != tall.digest
