"""Telling what kind of picture a file is by its first bytes."""

import re

from onelook.protocol.errors import RequestError

SIGNATURE_BYTES = 768
"""How much of a file `format_of` needs. An SVG may open with a declaration and comments."""
READABLE = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""The formats that onelook decodes, by Pillow's names for them."""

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


def format_of(data: bytes) -> str | None:
    """One of `READABLE`, or HEIC, PDF or SVG, which people send as images too. None for anything else."""
    match = _SIGNATURES.match(data[:SIGNATURE_BYTES])
    return match.lastgroup if match else None


def check_readable(name: str | None) -> None:
    """Refuse a format that is known and cannot be decoded."""
    if name is not None and name not in READABLE:
        raise RequestError(f"{name} is not supported: convert it to PNG or JPEG")
