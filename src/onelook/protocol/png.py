"""Taking a PNG file apart, so that Pillow decodes it to the same pixels, but sooner and without complaint."""

import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import deflate
import numpy as np
import PIL.Image
import PIL.ImageFile
from numpy.typing import NDArray

_SIGNATURE_BYTES = 8
_FRAME_BYTES = 12
"""A chunk has eight bytes of length and type before its content, and four of checksum after it."""
_FOR_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf")
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"Raw profile type exif", b"XML:com.adobe.xmp", b"exif")
_HEADER = struct.Struct(">IIBBBBB")
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by the header's colour type
_NONE, _SUB, _UP, _PAETH = 0, 1, 2, 4  # among the filters of a row
_SUMMED_ROWS = 64
_MAX_INFLATED_BYTES = 2**26
"""Enough for a 5K screen. A larger image is left to Pillow, which inflates one row at a time."""
_MIN_BAND_BYTES, _MAX_BAND_BYTES = 2**17, 2**20
"""A smaller band is not worth waking a thread for, and a larger one does not stay in a core's cache."""


class FilteredRows(NamedTuple):
    """A PNG's data, inflated. What is left of decoding, and most of its time, is to undo each row's filter."""

    rows: NDArray[np.uint8]
    """Each row's first byte is the number of its filter."""
    is_new: NDArray[np.bool_]
    """False for a row that is known to equal the one above, as half of a screenshot's rows often are."""

    def bands(self, threads: int) -> list[NDArray[np.intp]]:
        """The numbers of the new rows, in runs of about equal length that can each be decoded alone.

        A run can begin at any row with the filter None or Sub, since those do not refer to the row above.
        """
        new = np.flatnonzero(self.is_new)
        size = len(new) * self.rows.shape[1]
        count = max(1, min(threads, size // _MIN_BAND_BYTES), size // _MAX_BAND_BYTES)
        starts = np.concatenate([[0], np.flatnonzero(self.rows[new, 0] <= _SUB), [len(new)]])
        cuts = {int(starts[np.abs(starts - len(new) * share / count).argmin()]) for share in range(count + 1)}
        return [new[start:end] for start, end in pairwise(sorted(cuts))]

    def unfilter(self, band: NDArray[np.intp], opened: PIL.ImageFile.ImageFile) -> PIL.Image.Image:
        """One of `bands` as an image with the colours of `opened`, which is the whole file."""
        uncompressed = deflate.zlib_compress(self.rows[band].reshape(-1).data, 0)
        codec, _, _, raw_mode = opened.tile[0]
        image = PIL.Image.frombytes(opened.mode, (opened.width, len(band)), uncompressed, codec, raw_mode)
        if opened.palette:
            image.putpalette(opened.palette)
        image.info = dict(opened.info)
        return image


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


def inflate(file: bytes) -> FilteredRows | None:
    """By libdeflate, which is over ten times as fast on a screenshot as Pillow's zlib.

    `file` comes from `essentials`, and Pillow has accepted its header.
    The result is None for an interlaced, huge or faulty file, which Pillow then takes as it is.
    """
    (kind, header), *others = _chunks(file)
    if kind != b"IHDR" or len(header) != _HEADER.size + _FRAME_BYTES or any(kind == b"IHDR" for kind, _ in others):
        return None
    width, height, depth, colour, *_, interlaced = _HEADER.unpack(header[8:-4])
    row_bytes = 1 + (width * depth * _CHANNELS[colour] + 7) // 8
    if interlaced or height * row_bytes > _MAX_INFLATED_BYTES:
        return None
    stream = b"".join(chunk[8:-4] for kind, chunk in others if kind == b"IDAT")
    try:
        rows = np.frombuffer(deflate.zlib_decompress(stream, height * row_bytes), np.uint8).reshape(height, row_bytes)
    except deflate.DeflateError, ValueError:
        return None
    # With either of these filters, a row of zeros equals the row above.
    is_new = (rows[:, 1:].max(axis=1) > 0) | ((rows[:, 0] != _UP) & (rows[:, 0] != _PAETH))
    is_new[0] = True
    if (rows[1:, 0] == _UP).all() and rows[0, 0] in (_NONE, _UP):
        # Quick encoders, such as Chromium's with `optimizeForSpeed`, give no row at which a band could begin.
        # But each of their rows is the sum of those so far, so some are unfiltered here.
        for row in range(_SUMMED_ROWS, height, _SUMMED_ROWS):
            rows[row] = rows[row - _SUMMED_ROWS : row + 1].sum(axis=0, dtype=np.uint8)
            rows[row, 0], is_new[row] = _NONE, True
    return FilteredRows(rows, is_new)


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
