"""A file of requests, read one line at a time."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onelook.protocol.document import read_object
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.limits import MAX_BODY_BYTES
from onelook.protocol.request import Request
from onelook.protocol.wire import parse_request

_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


@dataclass(frozen=True)
class Line:
    """`index` counts requests from 0. `number` counts lines from 1, blank ones too, as an editor does."""

    index: int
    number: int
    request: Request | RequestError
    id: Any = None
    expected: Any = None


class RequestFile:
    """Opening it reads it through once, for `count` and `digest`. Neither depends on line ends or blank lines."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            problem = "is not a regular file, which can be read twice" if path.exists() else "does not exist"
            raise SetupError(f"{path} {problem}")
        self.path, self.count = path, 0
        digest = hashlib.sha256()
        for _, document in self._documents():
            if not self.count:
                self._check_start(document)
            self.count += 1
            digest.update(document + b"\n")
        if not self.count:
            raise SetupError(f"{path} holds no requests")
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[Line]:
        return (self._parse(index, *numbered) for index, numbered in enumerate(self._documents()))

    def _documents(self) -> Iterator[tuple[int, bytes]]:
        """Bytes that are not UTF-8 pass through, to fail only their own line. Of a huge line, only the start does."""
        with self.path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, start in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
                rest = start
                while rest and not rest.endswith("\n"):
                    rest = file.readline(2**20)
                if len(start.removesuffix("\n")) <= MAX_BODY_BYTES:
                    start = start.strip("\ufeff \t\n")  # each of several joined files may begin with a mark
                if start:
                    yield number, start.encode(errors="surrogateescape")

    def _check_start(self, first: bytes) -> None:
        """Mistakes that would otherwise fail every line."""
        if first.startswith(_UTF16_MARKS):
            raise SetupError(f"{self.path} is UTF-16: save it as UTF-8")
        if first == b"{" or first.startswith(b"["):
            raise SetupError(f"{self.path} must hold one whole request a line; `jq -c '.[]'` converts an array")

    def _parse(self, index: int, number: int, document: bytes) -> Line:
        fields: dict[str, Any] = {}
        request: Request | RequestError
        try:
            if len(document) > MAX_BODY_BYTES:
                raise RequestError(f'the line is over the limit of {MAX_BODY_BYTES >> 20} MiB; use {{"path": …}}')
            fields = read_object(document)
            body = {name: value for name, value in fields.items() if name not in ("id", "expected")}
            request = parse_request(body, folder=self.path.parent)
        except RequestError as error:
            request = RequestError(error.message.replace("at line 1, column", "at column"), error.loc)
        return Line(index, number, request, fields.get("id"), fields.get("expected"))
