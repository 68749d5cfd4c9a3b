"""An image in a request, still encoded."""

import binascii
import os
import re
import secrets
from pathlib import Path
from typing import Self

import PIL.Image

from onelook.protocol.errors import RequestError
from onelook.protocol.limits import MAX_IMAGE_BYTES

REFERENCE = re.compile(r"<image:[0-9a-f]{32}>")
_DATA_URL_HEAD = re.compile(r"\s*data:[^,]{0,200},", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)
_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")


class Image:
    """A path, the bytes of an image file, or a PIL image. It can stand anywhere in a state or a question.

    `str(image)` is its reference, with which a text can mention an image that stands elsewhere in the request.
    """

    def __init__(self, data: str | os.PathLike[str] | bytes | bytearray | memoryview | PIL.Image.Image) -> None:
        self.source: bytes | PIL.Image.Image
        if isinstance(data, PIL.Image.Image):
            self.source = data
        elif isinstance(data, bytes | bytearray | memoryview):
            self.source = bytes(data)
        elif isinstance(data, str | os.PathLike):
            self.source = _read(data)
        else:
            raise RequestError(f"an Image takes a path, bytes or a PIL image, not {type(data).__name__}")
        if isinstance(self.source, bytes) and not self.source:
            raise RequestError("the image is empty")
        self.reference = f"<image:{secrets.token_hex(16)}>"

    @classmethod
    def from_base64(cls, data: str) -> Self:
        """Base64 in either alphabet, with or without a data-URL head, line breaks or padding."""
        if _URL.match(data):
            raise RequestError("URLs are never fetched: send the image itself, as base64 or a data URL")
        head = _DATA_URL_HEAD.match(data)
        try:
            digits = data[head.end() if head else 0 :].encode("ascii").translate(_URL_SAFE_ALPHABET, b" \t\r\n")
            digits = digits.rstrip(b"=")
            decoded = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
        except ValueError:
            raise RequestError("the image is not valid base64") from None
        return cls(decoded)

    @classmethod
    def from_pil(cls, image: PIL.Image.Image) -> Self:
        """The same as `Image(image)`, under the official SDK's name."""
        return cls(image)

    def __str__(self) -> str:
        return self.reference

    def __repr__(self) -> str:
        return f"Image(<{len(self.source)} bytes>)" if isinstance(self.source, bytes) else f"Image({self.source!r})"


def _read(path: str | os.PathLike[str]) -> bytes:
    name = os.fspath(path)
    if _URL.match(name) or _DATA_URL_HEAD.match(name):
        raise RequestError("URLs are never fetched: pass a path or bytes, or use Image.from_base64 for a data URL")
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"cannot read the image {name[:200]!r}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError(f"the image {name!r} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    return data
