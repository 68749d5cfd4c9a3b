"""From an `Image` to the RGB pixels that a viewer would show: upright, over white, and cut to its region."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
from numpy.typing import NDArray

from onelook.protocol import png
from onelook.protocol.errors import RequestError
from onelook.protocol.formats import READABLE, check_effort, format_of
from onelook.protocol.image import Image, Region
from onelook.protocol.limits import MAX_ASPECT, MAX_IMAGE_PIXELS
from onelook.protocol.parallel import map_in_threads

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


class Rows(NamedTuple):
    """An image whose repeated rows are stored once, so that work along a row is done once too."""

    distinct: Pixels
    places: NDArray[np.intp] | None = None
    """The place of each of the image's rows in `distinct`. None if that is the whole image."""

    def pixels(self) -> Pixels:
        return self.distinct if self.places is None else self.distinct.take(self.places, axis=0)


def read_header(image: Image) -> Header:
    """Refuses all that can be refused without decoding."""
    with _opened(image) as opened:
        return _header(opened, image.region)


def decode(image: Image) -> Pixels:
    return decode_rows(image).pixels()


def decode_rows(image: Image, threads: int = 1) -> Rows:
    with _opened(image) as opened:
        region = _header(opened, image.region).region
        upright_png = image.source if opened.format == "PNG" and _orientation(opened) == 1 else None
        if isinstance(upright_png, bytes) and (filtered := png.inflate(png.essentials(upright_png))):
            assert isinstance(opened, PIL.ImageFile.ImageFile)
            return _decode_bands(filtered, opened, region, threads)
        opened.load()
        upright = PIL.ImageOps.exif_transpose(opened) if _orientation(opened) > 1 else opened
        pixels = np.empty((region.bottom - region.top, region.right - region.left, 3), np.uint8)
        _flatten(upright, region, pixels)
        return Rows(pixels)


def _decode_bands(filtered: png.FilteredRows, opened: PIL.ImageFile.ImageFile, region: Region, threads: int) -> Rows:
    places = np.cumsum(filtered.is_new) - 1
    distinct = np.empty((places[-1] + 1, region.right - region.left, 3), np.uint8)

    def part_for(band: NDArray[np.intp]) -> Pixels:
        return distinct[places[band[0]] : places[band[-1]] + 1]

    def decode_band(band: NDArray[np.intp]) -> bool:
        return _flatten(filtered.unfilter(band, opened), region._replace(top=0, bottom=len(band)), part_for(band))

    bands = filtered.bands(threads)
    are_visible = map_in_threads(decode_band, bands, threads)
    for band, is_visible in zip(bands, are_visible, strict=True):
        if not is_visible and any(are_visible):  # the alpha channel does say something, though not in this band
            part_for(band).fill(255)
    places = places[region.top : region.bottom]
    return Rows(distinct[places[0] : places[-1] + 1], places - places[0])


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
    except RequestError, MemoryError:
        raise
    except PIL.UnidentifiedImageError:
        if isinstance(source, bytes) and (name := format_of(source)):
            raise RequestError(f"the image is damaged: it begins as {name}, but its header cannot be read") from None
        raise RequestError("not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF image") from None
    except PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning:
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


def _flatten(image: PIL.Image.Image, region: Region, out: Pixels) -> bool:
    """Write the region's colours to `out`. Returns whether any pixel of the whole image has an alpha above zero.

    Some capture tools write an alpha of zero for every pixel. Such a channel says nothing, and is ignored.
    """
    least, most = _alpha_range(image)
    row = 0
    for strip in _strips(image, region):
        flat = _over_white(strip) if least < 255 and most > 0 else _in_colour(strip)
        out[row : row + strip.height] = np.frombuffer(flat.tobytes("raw", "RGB"), np.uint8).reshape(strip.height, -1, 3)
        row += strip.height
    return most > 0


def _alpha_range(image: PIL.Image.Image) -> tuple[int, int]:
    if not image.has_transparency_data:
        return 255, 255
    # Read as a little-endian number, a pixel has its alpha in the highest byte.
    strips = (np.frombuffer(_with_alpha(strip).tobytes(), "<u4") for strip in _strips(image, Region(0, 0, *image.size)))
    extremes = [int(extreme) >> 24 for pixels in strips for extreme in (pixels.min(), pixels.max())]
    return min(extremes), max(extremes)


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


def _in_colour(image: PIL.Image.Image) -> PIL.Image.Image:
    """In RGB or RGBA."""
    if image.mode == "RGB":
        return image
    return _with_alpha(image) if image.has_transparency_data else image.convert("RGB")


def _over_white(image: PIL.Image.Image) -> PIL.Image.Image:
    layer, page = _with_alpha(image), PIL.Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
