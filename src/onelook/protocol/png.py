"""Rewriting a PNG file into one that Pillow decodes to the same pixels, but sooner and without complaint."""

import struct
from collections.abc import Iterator

import deflate
import numpy as np
from numpy.typing import NDArray

_SIGNATURE_BYTES = 8
_FRAME_BYTES = 12
"""A chunk has eight bytes of length and type before its content, and four of checksum after it."""
_FOR_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf")
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"Raw profile type exif", b"XML:com.adobe.xmp", b"exif")
_HEADER = struct.Struct(">IIBBBBB")
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by the header's colour type
_UP, _PAETH = 2, 4
"""A row with one of these filters, and only zeros after it, equals the row above."""
_MAX_INFLATED_BYTES = 2**26
"""Enough for a 5K screen. A larger image is left to Pillow, which inflates one row at a time."""


def essentials(file: bytes) -> bytes:
    """The same image without the chunks that change no pixel, and with its orientation ahead of its data.

    Pillow takes a file with megabytes of colour profile or text for an attack. Without them there is nothing to unpack.
    """
    ahead, data = bytearray(file[:_SIGNATURE_BYTES]), bytearray()
    for kind, chunk in _chunks(file):
        if kind in (b"IDAT", b"IEND"):
            data += chunk
        elif kind in _FOR_PIXELS or (kind in _TEXT and _may_hold_orientation(kind, chunk)):
            ahead += chunk
    return bytes(ahead + data)


def without_repeated_rows(file: bytes) -> tuple[bytes, NDArray[np.intp]] | None:
    """An uncompressed PNG of the rows that differ from the one above, and each original row's place among them.

    Decoding is inflating and then undoing each row's filter. libdeflate inflates a screenshot over ten times as fast
    as zlib, and often half of its rows repeat. `file` comes from `essentials`, and Pillow has accepted its header.
    The result is None for an interlaced, huge or faulty file, which Pillow then takes as it is.
    """
    (kind, header), *others = _chunks(file)
    if kind != b"IHDR" or len(header) != _HEADER.size + _FRAME_BYTES or any(kind == b"IHDR" for kind, _ in others):
        return None
    width, height, depth, colour, *methods, interlaced = _HEADER.unpack(header[8:-4])
    row_bytes = 1 + (width * depth * _CHANNELS[colour] + 7) // 8  # the first is the number of the row's filter
    if interlaced or height * row_bytes > _MAX_INFLATED_BYTES:
        return None
    stream = b"".join(chunk[8:-4] for kind, chunk in others if kind == b"IDAT")
    try:
        rows = np.frombuffer(deflate.zlib_decompress(stream, height * row_bytes), np.uint8).reshape(height, row_bytes)
    except (deflate.DeflateError, ValueError):
        return None
    is_new = (rows[:, 1:].max(axis=1) > 0) | ((rows[:, 0] != _UP) & (rows[:, 0] != _PAETH))
    is_new[0] = True
    kept = rows[is_new]
    parts = [
        file[:_SIGNATURE_BYTES],
        *_chunk(b"IHDR", _HEADER.pack(width, len(kept), depth, colour, *methods, 0)),
        *(chunk for kind, chunk in others if kind in (b"PLTE", b"tRNS")),
        *_chunk(b"IDAT", deflate.zlib_compress(kept.reshape(-1).data, 0)),
        *_chunk(b"IEND", b""),
    ]
    return b"".join(parts), np.cumsum(is_new) - 1


def _chunk(kind: bytes, content: bytes | bytearray) -> tuple[bytes, bytes | bytearray, bytes]:
    return (
        struct.pack(">I4s", len(content), kind),
        content,
        struct.pack(">I", deflate.crc32(content, deflate.crc32(kind))),
    )


def _chunks(file: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's type, and all its bytes: length, type, content and checksum. The last may be cut short."""
    start, kind, view = _SIGNATURE_BYTES, b"", memoryview(file)
    while start + 8 <= len(file) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", file, start)
        yield kind, view[start : start + length + _FRAME_BYTES]
        start += length + _FRAME_BYTES


def _may_hold_orientation(kind: bytes, chunk: memoryview) -> bool:
    """Some programs write EXIF or XMP as text. Deflate grows data 1,032 times at most, and Pillow allows 1 MiB."""
    keyword, _, rest = bytes(chunk[8:40]).partition(b"\0")
    is_compressed = kind == b"zTXt" or (kind == b"iTXt" and rest[:1] != b"\0")
    return keyword in _ORIENTATION_KEYWORDS and len(chunk) <= (1000 if is_compressed else 2**16)
