"""Images as people bring them."""

import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onelook import Image, RequestError
from onelook.protocol import decoding, png
from onelook.protocol.decoding import decode, decode_rows, read_header
from support.requests import encoded, noise

COLOURS = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[255, 255, 255], [0, 0, 0], [255, 255, 0]]], np.uint8)
BLOCKS = PIL.Image.fromarray(COLOURS.repeat(16, 0).repeat(16, 1))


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
        ("RGB", "TIFF", {}),
        ("RGBA", "TIFF", {"compression": "tiff_lzw"}),
        ("RGB", "AVIF", {"quality": 100, "subsampling": "4:4:4"}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "JPEG", {"quality": 100, "subsampling": 0, "progressive": True}),
        ("CMYK", "JPEG", {"quality": 100}),
    ],
)
def test_formats_and_modes_give_the_same_pixels(mode, format, options):
    np.testing.assert_allclose(
        seen(BLOCKS.convert(mode), format, **options), BLOCKS, atol=2 * (format in ("JPEG", "AVIF"))
    )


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
        (b"%PDF-1.7", "PDF is not supported"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC is not supported"),
        (encoded(noise())[:2000], "damaged"),
        (encoded(noise())[:20], "damaged"),
        (encoded(BLOCKS, "JPEG")[:-2] + b"\xff\xda\0\x08\x01\x01\0\0\x3f\0" * 100, "100 scans"),
        (b"II*\0" + struct.pack("<IH" + "HHII" * 2, 8, 2, 322, 4, 1, 40_000, 323, 4, 1, 40_000), "TIFF's directory"),
        (claiming(8001, 8000), "64 megapixels"),
        (claiming(10_000, 10_000), "64 megapixels"),
        (claiming(60_000, 60_000), "64 megapixels"),
        (claiming(201, 1), "200 to 1"),
        (PIL.Image.new("RGB", (0, 0)), "no pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_refused_by_cause(data, cause):
    with pytest.raises(RequestError, match=cause):
        decode(Image(data))


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_an_alpha_of_zero_everywhere_hides_nothing(mode, format):
    image = BLOCKS.convert(mode)
    image.putalpha(0)
    np.testing.assert_array_equal(seen(image, format), BLOCKS.convert(mode).convert("RGB"))


def test_strips_change_no_pixel_and_alpha_is_judged_by_the_whole_image(monkeypatch):
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 96 * 5)
    image = noise().convert("RGBA")
    np.testing.assert_array_equal(decode(Image(image)), noise())
    image.putalpha(0)
    image.putpixel((95, 63), (1, 2, 3, 255))
    for source in image, encoded(image):
        assert decode(Image(source, region=(0, 0, 50, 50))).min() == 255
        assert decode(Image(source))[-1, -1].tolist() == [1, 2, 3]


def chunk(kind, content):
    return struct.pack(">I4s", len(content), kind) + content + struct.pack(">I", zlib.crc32(kind + content))


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCP", b"display\0\0" + zlib.compress(bytes(3_000_000))),
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(b"a" * 3_000_000)),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 3_000_000)),
    ],
    ids=["profile", "text", "xmp"],
)
def test_megabytes_of_metadata_do_no_harm(extra):
    file = encoded(BLOCKS)
    for place in 33, -12:  # before the pixels, and after them
        np.testing.assert_array_equal(decode(Image(file[:place] + extra + file[place:])), BLOCKS)


@pytest.mark.parametrize("format", ["PNG", "late PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
def test_the_header_and_a_region_are_those_of_the_upright_image(format):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    sideways = BLOCKS.rotate(90, expand=True)
    if format == "late PNG":
        file = encoded(sideways)[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + chunk(b"IEND", b"")
    else:
        file = encoded(sideways, format, exif=exif, quality=100, lossless=True)
    for source in file, PIL.Image.open(io.BytesIO(file)):
        assert read_header(Image(source)).size == decode(Image(source)).shape[:2] == (32, 48)
        blue = decode(Image(source, region=(36, 4, 46, 12)))
        np.testing.assert_allclose(blue, np.full((8, 10, 3), [0, 0, 255]), atol=16)


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        ((0, 0, 49, 32), "reaches outside the 48×32 image"),
        ((30, 10, 20, 20), "left < right"),
        ((-1, 0, 5, 5), "0 <= left"),
        ((0, 0, 5), "four numbers"),
        ("0,0,5,5", "four numbers"),
        ((0, 0, float("nan"), 5), "four numbers"),
    ],
)
def test_a_bad_region_is_refused(region, cause):
    with pytest.raises(RequestError, match=cause):
        read_header(Image(BLOCKS, region))


def png_of(rows, width, colour=2, depth=8, chunks=b""):
    """`rows` are filtered already, and each begins with the number of its filter."""
    stream = zlib.compress(b"".join(rows))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(rows), depth, colour, 0, 0, 0))
    data = chunk(b"IDAT", stream[:5]) + chunk(b"IDAT", stream[5:])
    return b"\x89PNG\r\n\x1a\n" + header + chunks + data + chunk(b"IEND", b"")


@settings(max_examples=200)
@given(
    st.sampled_from(
        [(2, 8, 24), (6, 8, 32), (2, 16, 48), (6, 16, 64), (0, 8, 8), (0, 16, 16), (0, 1, 1), (4, 8, 16), (3, 4, 4)]
    ),
    st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=12),
    st.booleans(),
    st.integers(1, 4),
    st.randoms(use_true_random=True),
)
def test_bands_without_repeated_rows_give_pillows_pixels(kind, rows, has_key, threads, random):
    (colour, depth, bits), width = kind, 7
    length = -(-width * bits // 8)
    raw = [bytes([filter]) + (bytes(length) if zeros else random.randbytes(length)) for filter, zeros in rows]
    transparent = {0: bytes(2), 2: bytes(6), 3: b"\0" + random.randbytes(9)}.get(colour) if has_key else None
    palette = chunk(b"PLTE", random.randbytes(48)) * (colour in (2, 3))
    file = png_of(raw, width, colour, depth, palette + (chunk(b"tRNS", transparent) if transparent else b""))
    assert png.inflate(file) is not None
    region = 1, random.randrange(len(rows)), 6, len(rows)
    with patch.object(png, "_MIN_BAND_BYTES", 1):
        for part in None, region:
            expected = decode(Image(PIL.Image.open(io.BytesIO(file)), part))
            np.testing.assert_array_equal(decode_rows(Image(file, part), threads).pixels(), expected)


@pytest.mark.parametrize(("filters", "lengths"), [([1, 4, 4, 4], [100] * 4), ([0, 3], [100] * 4), ([4], [400])])
def test_a_screenshot_is_shared_evenly_among_threads_where_its_filters_allow(filters, lengths):
    rows = [bytes([filters[number % len(filters)]]) + b"\1" * 3840 for number in range(400)]
    assert [len(band) for band in png.inflate(png_of(rows, 1280)).bands(4)] == lengths


@pytest.mark.parametrize("first", range(5))
def test_a_png_with_only_the_up_filter_is_shared_too(first):
    rows = np.random.default_rng(0).integers(0, 256, (200, 1 + 3840), np.uint8)
    rows[100:130] = 0
    rows[0, 0], rows[1:, 0] = first, 2
    file = png_of(rows, 1280)
    assert len(png.inflate(file).bands(3)) == (3 if first in (0, 2) else 1)
    np.testing.assert_array_equal(decode_rows(Image(file), 3).pixels(), PIL.Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("faulty", [1, 399])
def test_a_fault_in_any_band_is_reported(faulty):
    rows = [bytes([9 if number == faulty else 1]) + b"\1" * 3840 for number in range(400)]
    with pytest.raises(RequestError, match="damaged"):
        decode_rows(Image(png_of(rows, 1280)), 4)


def test_threads_can_share_a_pil_image_that_is_not_loaded_yet():
    whole = noise(size=(600, 400))
    opened = PIL.Image.open(io.BytesIO(encoded(whole, compress_level=1)))
    with ThreadPoolExecutor(4) as threads:
        for pixels in threads.map(decode, [Image(opened) for _ in range(4)]):
            np.testing.assert_array_equal(pixels, whole)
