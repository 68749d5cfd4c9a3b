"""The size at which an image is seen, and what tells one picture from another."""

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from onelook import Image, Noul, RequestError
from onelook.checkpoint import Preprocessing, open_checkpoint
from onelook.prompt.images import ImageReader
from onelook.protocol.limits import DEFAULT_MAX_PIXELS
from support.requests import encoded, noise


@pytest.fixture(scope="module")
def reader(checkpoint):
    vision = open_checkpoint(checkpoint / "base").config.vision
    return lambda most: ImageReader(vision, Preprocessing(65536, 16777216, (0.5,) * 3, (0.5,) * 3), most)


@given(st.integers(1, 6000), st.integers(1, 6000), st.sampled_from([0, DEFAULT_MAX_PIXELS]))
def test_sizes_are_the_reference_processors(reader, height, width, most):
    if max(height, width) <= 200 * min(height, width):
        assert reader(most).fit(height, width) == smart_resize(height, width, 32, 65536, most or 16777216)


def test_a_5k_screen_is_scaled_to_the_default_area(reader):
    assert reader(DEFAULT_MAX_PIXELS).read(Image(PIL.Image.new("L", (5120, 2880)))).pixels.shape == (1152, 2080, 3)


@pytest.mark.parametrize("size", [(1280, 720), (683, 384), (700, 450), (130, 90), (2560, 1440)])
def test_a_png_with_repeated_rows_is_resized_as_in_one_step(reader, size):
    pixels = np.asarray(noise(size=(size[0], size[1] // 6))).repeat(6, axis=0)
    picture = reader(DEFAULT_MAX_PIXELS).read(Image(encoded(PIL.Image.fromarray(pixels), compress_level=1)))
    planes = torch.from_numpy(pixels).permute(2, 0, 1).contiguous()[None]
    expected = torch.nn.functional.interpolate(planes, picture.size, mode="bicubic", antialias=True)
    np.testing.assert_array_equal(picture.pixels, expected[0].permute(1, 2, 0))


def test_equal_bytes_in_another_shape_have_another_digest(reader):
    wide, tall = (reader(0).read(Image(PIL.Image.new("RGB", size))) for size in [(512, 256), (256, 512)])
    assert wide.digest != tall.digest


@given(st.integers(32, 3000), st.integers(32, 3000), st.integers(1024, 4_000_000))
def test_a_requests_limit_lowers_the_engines_and_never_raises_it(reader, height, width, asked):
    most = min(asked, DEFAULT_MAX_PIXELS)
    assert reader(DEFAULT_MAX_PIXELS).fit(height, width, asked) == smart_resize(
        height, width, 32, min(65536, most), most
    )


def test_the_size_is_known_from_the_header_alone(reader):
    picture = reader(0).open(Image(encoded(noise(size=(640, 480)))[:1000], region=(0, 0, 512, 256)))
    assert (picture.size, picture.tokens, picture.source_pixels) == ((256, 512), 128, 640 * 480)
    with pytest.raises(RequestError, match="damaged"):
        picture.decode()


def test_the_digest_follows_the_pixels_and_not_the_file(reader):
    stripes = np.zeros((256, 256, 3), np.uint8)
    stripes[100:] = 200
    image, moved, dotted = PIL.Image.fromarray(stripes), np.roll(stripes, 1, 0), stripes.copy()
    moved[0], dotted[-1, -1, -1] = 0, 201
    same = [image, encoded(image), encoded(image, "BMP")]
    assert len({reader(0).read(Image(each)).digest for each in same}) == 1
    others = [image, PIL.Image.fromarray(moved), PIL.Image.fromarray(dotted)]
    assert len({reader(0).read(Image(each)).digest for each in others}) == 3


def test_one_pixel_anywhere_in_a_screenshot_changes_its_digest(reader):
    screens = [PIL.Image.new("RGB", (1280, 800)) for _ in range(5)]
    for screen, place in zip(screens, [(0, 0), (85, 273), (640, 400), (1279, 799)], strict=False):
        screen.putpixel(place, (0, 0, 1))
    assert len({reader(0).read(Image(screen)).digest for screen in screens}) == 5


def test_a_region_is_answered_as_the_cropped_image(engine):
    whole, box, asked = noise(size=(200, 120)), (10, 20, 106, 84), {"q": Noul(instructions="Is it red?")}
    answers = [engine.decide(x, asked).nouls["q"].noul for x in (Image(encoded(whole), box), whole.crop(box), whole)]
    assert answers[0] == pytest.approx(answers[1], abs=1e-5)
    assert answers[0] != pytest.approx(answers[2], abs=1e-4)
