"""From an `Image` to the RGB pixels that a viewer would show: upright, over white, and cut to its region."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray

from onelook.protocol import png
from onelook.protocol.errors import RequestError
from onelook.protocol.formats import READABLE, check_effort, format_of
from onelook.protocol.image import Image, Region
from onelook.protocol.limits import MAX_ASPECT, MAX_IMAGE_PIXELS

Pixels = NDArray[np.uint8]
"""`[height, width, 3]`"""

_TOO_LARGE = f"over the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels"
_STRIP_PIXELS = 2**20
"""Colours are converted in strips of this size, so that no step makes another copy of a large image."""
_PIL_SOURCES = threading.Lock()
"""A caller's PIL image may read its file on first use, which two threads must not do at once."""


class Header(NamedTuple):
    """What is known of an image before it is decoded."""

    source_pixels: int
    """The area of the whole image, which is what decoding costs."""
    region: Region
    """The part that is looked at, which lies wholly inside the upright image."""

    @property
    def size(self) -> tuple[int, int]:
        """The region's height and width."""
        return self.region.bottom - self.region.top, self.region.right - self.region.left


def read_header(image: Image) -> Header:
    """Refuses all that can be refused without decoding."""
    with _opened(image) as opened:
        return _header(opened, image.region)


def decode(image: Image) -> Pixels:
    with _opened(image) as opened:
        region = _header(opened, image.region).region
        upright_png = image.source if opened.format == "PNG" and _orientation(opened) == 1 else None
        if isinstance(upright_png, bytes) and (shortened := png.without_repeated_rows(png.essentials(upright_png))):
            return _decode_rows(*shortened, region)
        opened.load()
        return _flatten(PIL.ImageOps.exif_transpose(opened) if _orientation(opened) > 1 else opened, region)


def _decode_rows(file: bytes, places: NDArray[np.intp], region: Region) -> Pixels:
    """The region of an image whose row `n` is the file's row `places[n]`."""
    opened = PIL.Image.open(io.BytesIO(file), formats=["PNG"])
    opened.decodermaxblock = len(file)  # the file is in memory already, so there is no need to read it in blocks
    places = places[region.top : region.bottom]
    first, last = int(places[0]), int(places[-1])
    return _flatten(opened, region._replace(top=first, bottom=last + 1)).take(places - first, axis=0)


@contextmanager
def _opened(image: Image) -> Iterator[PIL.Image.Image]:
    """Open the image with Pillow. Any exception inside the block is reported as a fault of the image."""
    source = image.source
    try:
        if isinstance(source, bytes):
            check_effort(source)
            file = png.essentials(source) if format_of(source) == "PNG" else source
            yield PIL.Image.open(io.BytesIO(file), formats=READABLE)
        else:
            with _PIL_SOURCES:
                _check_area(*source.size)
                source.load()
                yield source
    except (RequestError, MemoryError):
        raise
    except PIL.UnidentifiedImageError:
        if isinstance(source, bytes) and (name := format_of(source)):
            raise RequestError(f"the image is damaged: it begins as {name}, but its header cannot be read") from None
        raise RequestError("not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF image") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise RequestError(f"the image is {_TOO_LARGE}") from None
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise RequestError(f"the image is damaged: {error}") from None


def _header(opened: PIL.Image.Image, wanted: Region | None) -> Header:
    width, height = opened.size
    _check_area(width, height)
    tiles = (tile.extents or (0, 0, width, height) for tile in getattr(opened, "tile", ()))
    # A sound file's strips cover each pixel once for each channel at most, so eight times is a safe bound.
    if sum((right - left) * (bottom - top) for left, top, right, bottom in tiles) > 8 * width * height:
        raise RequestError("the image is damaged: its strips cover it many times over")
    if _orientation(opened) > 4 and opened.format != "TIFF":  # Pillow gives a TIFF's size as it is when upright
        width, height = height, width
    left, top, right, bottom = wanted or (0, 0, width, height)
    if right > width or bottom > height:
        raise RequestError(f"the region {left, top, right, bottom} reaches outside the {width}×{height} image")
    sides = right - left, bottom - top
    if max(sides) > MAX_ASPECT * min(sides):
        what = "region" if wanted else "image"
        raise RequestError(f"the sides of a {sides[0]}×{sides[1]} {what} are over the limit of {MAX_ASPECT} to 1")
    return Header(width * height, Region(left, top, right, bottom))


def _check_area(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise RequestError(f"a {width}×{height} image is {_TOO_LARGE}")
    if not width or not height:
        raise RequestError("the image has no pixels")


def _orientation(opened: PIL.Image.Image) -> int:
    """EXIF's number for it: 1 is upright, and 5 to 8 exchange the sides.

    A PNG's own `getexif` decodes the whole file in case the tag comes last. `png.essentials` has moved it to the front.
    """
    orientation = PIL.Image.Image.getexif(opened).get(PIL.ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _flatten(image: PIL.Image.Image, region: Region) -> Pixels:
    """Some capture tools write an alpha of zero for every pixel. Such a channel says nothing, and is ignored."""
    whole = Region(0, 0, *image.size)
    uses_alpha = image.has_transparency_data and any(_with_alpha(strip).getbbox() for strip in _strips(image, whole))
    pixels = np.empty((region.bottom - region.top, region.right - region.left, 3), np.uint8)
    row = 0
    for strip in _strips(image, region):
        pixels[row : row + strip.height] = np.asarray(_over_white(strip) if uses_alpha else _without_alpha(strip))
        row += strip.height
    return pixels


def _strips(image: PIL.Image.Image, region: Region) -> Iterator[PIL.Image.Image]:
    rows = max(1, _STRIP_PIXELS // (region.right - region.left))
    for top in range(region.top, region.bottom, rows):
        box = region.left, top, region.right, min(top + rows, region.bottom)
        strip = image if box == (0, 0, *image.size) else image.crop(box)
        yield _to_eight_bits(strip) if strip.mode.startswith("I") else strip


def _to_eight_bits(grey: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's `convert` would clip 16-bit grey, where it should be scaled."""
    levels = np.asarray(grey).clip(0, 65535).astype(np.uint32)
    scaled = PIL.Image.fromarray(((levels + 128) // 257).astype(np.uint8))  # 65,535 / 255 is 257, and 128 rounds
    if "transparency" in grey.info:
        scaled.putalpha(PIL.Image.fromarray(levels != grey.info["transparency"]))
    return scaled


def _with_alpha(image: PIL.Image.Image) -> PIL.Image.Image:
    return image if image.mode == "RGBA" else image.convert("RGBA")


def _without_alpha(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode == "RGB":
        return image
    return (_with_alpha(image) if image.has_transparency_data else image).convert("RGB")


def _over_white(image: PIL.Image.Image) -> PIL.Image.Image:
    layer, page = _with_alpha(image), PIL.Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
