"""The chunks of a PNG file."""

import struct
from collections.abc import Iterator

_SIGNATURE_BYTES = 8
_FOR_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf")
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"Raw profile type exif\0", b"XML:com.adobe.xmp\0", b"exif\0")
_MAX_ORIENTATION_BYTES = 2**16


def essentials(file: bytes) -> bytes:
    """The same image without the chunks that change no pixel, and with its orientation ahead of its data.

    Pillow takes a file with megabytes of colour profile or text for an attack. Without them there is nothing to unpack.
    """
    ahead, data = bytearray(file[:_SIGNATURE_BYTES]), bytearray()
    for kind, chunk in _chunks(file):
        if kind in (b"IDAT", b"IEND"):
            data += chunk
        elif kind in _FOR_PIXELS or (kind in _TEXT and _may_hold_orientation(chunk)):
            ahead += chunk
    return bytes(ahead + data)


def _chunks(file: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's type, and all its bytes: length, type, content and checksum. The last may be cut short."""
    start, kind, view = _SIGNATURE_BYTES, b"", memoryview(file)
    while start + 8 <= len(file) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", file, start)
        yield kind, view[start : start + length + 12]
        start += length + 12


def _may_hold_orientation(chunk: memoryview) -> bool:
    return len(chunk) <= _MAX_ORIENTATION_BYTES and bytes(chunk[8:40]).startswith(_ORIENTATION_KEYWORDS)
