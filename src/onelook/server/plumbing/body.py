"""A request's bytes: received within limits, decompressed and split into parts, all in memory."""

import asyncio
import zlib
from compression import zstd
from dataclasses import dataclass

import numpy as np
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

from onelook.protocol.errors import RequestError
from onelook.protocol.limits import MAX_IMAGES
from onelook.server.plumbing.budget import Lease

_BYTES_PER_VALUE = 100
"""About what Python needs for one small JSON value, such as `{}`."""


@dataclass(frozen=True)
class Body:
    """The JSON document, and the files that came beside it."""

    document: bytes
    parts: dict[str, bytes]
    values: int
    """An upper bound on the document's JSON values, found by counting its commas and brackets."""

    @property
    def memory_when_parsed(self) -> int:
        """An estimate that counts the values as well as the bytes, since 1 MB of `{},` parses to over 20 MB."""
        return len(self.document) + _BYTES_PER_VALUE * self.values + sum(map(len, self.parts.values()))


async def receive(http: Request, limit: int, seconds: float, lease: Lease) -> bytes:
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise _too_large(limit)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(seconds):
            async for chunk in http.stream():
                size += len(chunk)
                if size > limit:
                    raise _too_large(limit)
                lease.hold(size)
                chunks.append(chunk)
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {seconds:g} s", {"connection": "close"}) from None
    return b"".join(chunks)


def unpack(raw: bytes, headers: Headers, limit: int) -> Body:
    """Decompress and split a body. Whatever is not multipart is JSON, since `curl -d` labels JSON as a form."""
    data = _decompress(raw, headers.get("content-encoding", "").strip().lower(), limit)
    kind, parameters = parse_options_header(headers.get("content-type"))
    if kind.lower() != b"multipart/form-data":
        return Body(data, {}, _count_values(data))
    parts = _Parts().split(data, parameters.get(b"boundary", b""))
    if "request" not in parts:
        raise RequestError("a multipart body needs a JSON part named 'request'")
    document = parts.pop("request")
    return Body(document, parts, _count_values(document))


def _count_values(document: bytes) -> int:
    characters = np.frombuffer(document, np.uint8)  # many times quicker than `bytes.count`, and it releases the GIL
    return sum(int(np.count_nonzero(characters == mark)) for mark in b",[{")


def _too_large(limit: int, when: str = "") -> HTTPException:
    return HTTPException(413, f"the body is over the limit of {limit:,} bytes{when}")


def _decompress(raw: bytes, encoding: str, limit: int) -> bytes:
    if encoding in ("", "identity"):
        return raw
    if encoding not in ("zstd", "gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be zstd, gzip or deflate", {"accept-encoding": "zstd, gzip"})
    stream = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        data = stream.decompress(raw, limit + 1)
    except zstd.ZstdError, zlib.error:
        raise RequestError(f"the body is not valid {encoding} data") from None
    if len(data) > limit:
        raise _too_large(limit, " once decompressed")
    if not stream.eof or stream.unused_data:
        raise RequestError(f"the body is not exactly one whole {encoding} stream")
    return data


class _Parts:
    """Collects a multipart body's parts in memory. Starlette's form parser would spool a large screenshot to disk."""

    def __init__(self) -> None:
        self._parts: dict[str, bytes] = {}
        self._header, self._value, self._data = bytearray(), bytearray(), bytearray()
        self._name = ""
        self._whole = False

    def split(self, body: bytes, boundary: bytes) -> dict[str, bytes]:
        try:
            MultipartParser(
                boundary,
                {
                    "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_part_data": lambda data, start, end: self._data.extend(data[start:end]),
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            ).write(body)
        except FormParserError:
            self._whole = False
        if not self._whole:
            raise RequestError("the multipart body is malformed or cut short")
        return self._parts

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._name = parse_options_header(bytes(self._value))[1].get(b"name", b"").decode(errors="replace")
        self._header.clear()
        self._value.clear()

    def _end_part(self) -> None:
        if not self._name or self._name in self._parts:
            raise RequestError("each multipart part needs a name of its own")
        if len(self._parts) > MAX_IMAGES:
            raise RequestError(f"the request is over the limit of {MAX_IMAGES} images")
        self._parts[self._name] = bytes(self._data)
        self._name = ""
        self._data.clear()

    def _end(self) -> None:
        self._whole = True
