"""Telling what kind of picture a file is by its first bytes, and whether it is safe to decode."""

import re
import struct

from onelook.protocol.errors import RequestError
from onelook.protocol.limits import MAX_IMAGE_PIXELS

SIGNATURE_BYTES = 768
"""How much of a file `format_of` needs. An SVG may open with a declaration and comments."""
READABLE = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""The formats that onelook decodes, by Pillow's names for them."""
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".avif", ".tif", ".tiff")
"""How the names of such files end. Chrome on Windows saves a JPEG as `.jfif`."""

_SIGNATURES = re.compile(
    rb"""(?P<PNG>\x89PNG\r\n\x1a\n)
    | (?P<JPEG>\xff\xd8\xff[\xc0-\xc4\xdb\xe0-\xef\xfe])
    | (?P<WEBP>RIFF....WEBP)
    | (?P<GIF>GIF8[79]a)
    | (?P<BMP>BM....\0\0\0\0)
    | (?P<TIFF>II[*+]\0|MM\0[*+])
    | (?P<AVIF>....ftyp(?:....){0,8}avi[fs])
    | (?P<HEIC>....ftyp(?:he[iv][cxms]|m[is]f1))
    | (?P<PDF>%PDF-\d)
    | (?P<SVG>(?:\xef\xbb\xbf)?\s*(?:<[?!][^>]*>\s*)*<svg[\s>/:])""",
    re.DOTALL | re.VERBOSE,
)
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e][\x01-\x04]")
_MAX_JPEG_SCANS = 100  # a progressive file has about ten, and each is a pass over the whole image
_TIFF_STRIP_OFFSETS, _TIFF_TILE_WIDTH, _TIFF_TILE_LENGTH, _TIFF_TILE_OFFSETS = 273, 322, 323, 324
_MAX_TIFF_STRIPS = 2**17


def format_of(data: bytes) -> str | None:
    """One of `READABLE`, or HEIC, PDF or SVG, which people send as images too. None for anything else."""
    match = _SIGNATURES.match(data[:SIGNATURE_BYTES])
    return match.lastgroup if match else None


def check_readable(name: str | None) -> None:
    """Refuse a format that is known and cannot be decoded."""
    if name is not None and name not in READABLE:
        raise RequestError(f"{name} is not supported: convert it to PNG or JPEG")


def check_effort(file: bytes) -> None:
    """Refuse a file that would take far more time or memory to decode than its pixels justify."""
    if file.startswith(b"\xff\xd8") and len(_JPEG_SCAN.findall(file)) > _MAX_JPEG_SCANS:
        raise RequestError(f"the JPEG is over the limit of {_MAX_JPEG_SCANS} scans")
    if file.startswith((b"II*\0", b"II\0*", b"II+\0", b"MM\0*", b"MM*\0", b"MM\0+")):
        fields = _tiff_fields(file)
        counts = {tag: count for tag, count, _ in fields}
        values = {tag: value for tag, _, value in fields}
        if (
            sum(count for _, count, _ in fields) > len(file)
            or counts.get(_TIFF_STRIP_OFFSETS, 0) + counts.get(_TIFF_TILE_OFFSETS, 0) > _MAX_TIFF_STRIPS
            or values.get(_TIFF_TILE_WIDTH, 0) * values.get(_TIFF_TILE_LENGTH, 0) > MAX_IMAGE_PIXELS
        ):
            raise RequestError("the TIFF's directory asks for more than such an image can hold")


def _tiff_fields(file: bytes) -> list[tuple[int, int, int]]:
    """The tag, the number of values, and the value or offset of each field in the first directory."""
    order = "<" if file.startswith(b"II") else ">"
    if file[2:4] not in (b"*\0", b"\0*"):
        raise RequestError("BigTIFF is not supported: convert it to PNG or JPEG")
    (start,) = struct.unpack_from(f"{order}I", file, 4)
    (size,) = struct.unpack_from(f"{order}H", file, start)
    entries = struct.iter_unpack(f"{order}HHI4s", file[start + 2 : start + 2 + 12 * size])
    short = 3  # the one type of number that does not fill its four bytes
    return [
        (tag, count, struct.unpack_from(f"{order}{'H' if kind == short else 'I'}", value)[0])
        for tag, kind, count, value in entries
    ]
