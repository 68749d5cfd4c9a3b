"""An image in a request, still encoded."""

import operator
import os
import re
import secrets
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import PIL.Image
import pybase64

from onelook.protocol.errors import RequestError
from onelook.protocol.formats import check_readable, format_of
from onelook.protocol.limits import MAX_IMAGE_BYTES, MAX_IMAGES

REFERENCE = re.compile(r"<image:[0-9a-f]{32}>")
DATA_URL_HEAD = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)
_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")


class Region(NamedTuple):
    """A part of an upright image, in its own pixels. As in Pillow, `right` and `bottom` lie just outside it."""

    left: int
    top: int
    right: int
    bottom: int


class Image:
    """A path, the bytes of an image file, or a PIL image. It can stand anywhere in a state or a question.

    With `region=(left, top, right, bottom)` the model sees only that part. `str(image)` is its reference, with which
    a text can mention an image that stands elsewhere in the request.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | bytes | bytearray | memoryview | PIL.Image.Image | Image,
        region: Sequence[float] | None = None,
    ) -> None:
        self.region: Region | None = None if region is None else _check_region(region)
        self.source: bytes | PIL.Image.Image
        if isinstance(data, Image):
            if data.region and self.region:
                raise RequestError("the image has a region already: take the new one from the whole image")
            self.source, self.region = data.source, self.region or data.region
        else:
            self.source = _source(data)
        self.reference = f"<image:{secrets.token_hex(16)}>"

    @classmethod
    def from_base64(cls, data: str, region: Sequence[float] | None = None) -> Self:
        """Base64 in either alphabet, with or without a data-URL head, line breaks or padding."""
        if _URL.match(data):
            raise RequestError("URLs are never fetched: send the image itself, as base64 or a data URL")
        head = DATA_URL_HEAD.match(data)
        if head and "svg" in head[1].lower():  # which is often written without base64
            check_readable("SVG")
        decoded = decode_base64(data[head.end() :] if head else data)
        if decoded is None:
            raise RequestError("the image is not valid base64")
        return cls(decoded, region)

    @classmethod
    def from_pil(cls, image: PIL.Image.Image) -> Self:
        """The same as `Image(image)`, under the official SDK's name."""
        return cls(image)

    def __str__(self) -> str:
        return self.reference

    def __repr__(self) -> str:
        source = f"<{len(self.source)} bytes>" if isinstance(self.source, bytes) else repr(self.source)
        return f"Image({source}, region={tuple(self.region)})" if self.region else f"Image({source})"


def is_image_object(value: object) -> bool:
    """Whether `as_image` would take it."""
    return isinstance(value, Image | PIL.Image.Image) or _is_from_sdk(value)


def as_image(value: Any) -> Image | None:
    """Our own image, a PIL image or the official SDK's as an `Image`, and None for any other value."""
    if isinstance(value, Image):
        return value
    if not is_image_object(value):
        return None
    image = Image(value)
    if _is_from_sdk(value):  # a text may already mention it by the SDK's reference, which has the same form as ours
        image.reference = str(value)
    return image


def check_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise RequestError(f"the request is over the limit of {MAX_IMAGES} images")


def decode_base64(text: str) -> bytes | None:
    """None if it is not base64. Either alphabet will do, and whitespace and padding do not matter."""
    with suppress(ValueError):  # the usual, canonical form needs none of the copies below
        return pybase64.b64decode(text, validate=True)
    try:
        digits = text.encode("ascii").translate(_URL_SAFE_ALPHABET, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        return None


def _is_from_sdk(value: object) -> bool:
    """Told by name, since the SDK is not among our dependencies."""
    return any(kind.__name__ == "Image" and kind.__module__.startswith("typesafe_sdk.") for kind in type(value).__mro__)


def _source(data: Any) -> bytes | PIL.Image.Image:
    if isinstance(data, PIL.Image.Image):
        return data
    if _is_from_sdk(data):
        data = data.data if isinstance(data.data, str | os.PathLike | bytes) else memoryview(data.data)
    if isinstance(data, str | os.PathLike):
        source = _read(data)
    elif isinstance(data, bytes):
        source = data
    elif isinstance(data, bytearray | memoryview):
        source = bytes(data)
    else:
        raise RequestError(f"an Image takes a path, bytes or a PIL image, not {type(data).__name__}")
    if not source:
        raise RequestError("the image is empty")
    check_readable(format_of(source))
    return source


def _check_region(region: Any) -> Region:
    """Browsers give an element's box in fractions of a pixel, so the edges are rounded."""
    try:
        checked = Region(*(operator.index(round(edge)) for edge in region))
    except TypeError, ValueError, OverflowError:
        raise RequestError("a region is four numbers of pixels: left, top, right and bottom") from None
    if not (0 <= checked.left < checked.right < 2**31 and 0 <= checked.top < checked.bottom < 2**31):
        raise RequestError("a region is (left, top, right, bottom), and needs 0 <= left < right and 0 <= top < bottom")
    return checked


def _read(path: str | os.PathLike[str]) -> bytes:
    name = os.fspath(path)
    if _URL.match(name) or DATA_URL_HEAD.match(name):
        raise RequestError("URLs are never fetched: pass a path or bytes, or use Image.from_base64 for a data URL")
    try:
        with open(Path(path).expanduser(), "rb", opener=_open_at_once) as file:
            status = os.fstat(file.fileno())
            # `read` allocates all that it is asked for, and Windows then commits that memory.
            size = status.st_size if stat.S_ISREG(status.st_mode) else MAX_IMAGE_BYTES
            data = file.read(min(size, MAX_IMAGE_BYTES) + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"cannot read the image {name[:200]!r}: {getattr(error, 'strerror', error)}") from None
    if stat.S_ISFIFO(status.st_mode) and not data:
        raise RequestError(f"cannot read the image {name!r}: it is a pipe that nothing writes to")
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError(f"the image {name!r} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    return data


def _open_at_once(path: str, flags: int) -> int:
    """A plain `open` would wait for ever for a named pipe's writer. One that has a writer is still read to its end."""
    if not hasattr(os, "O_NONBLOCK"):  # Windows has no such pipes among its files
        return os.open(path, flags)
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor
