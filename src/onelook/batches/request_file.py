"""A file of requests, one a line."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onelook.batches.items import Entry, Item, request_key
from onelook.protocol.document import read_object
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.limits import MAX_BODY_BYTES
from onelook.protocol.wire import parse_request

_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class Line(NamedTuple):
    """A line that is not blank. `number` counts from 1, and `position` is where `read_at` finds it again."""

    number: int
    position: int
    text: bytes


class RequestFile:
    """Images that lines name must lie in the file's own folder, or in one of the `allowed` folders."""

    def __init__(self, path: Path, allowed: Sequence[Path] = ()) -> None:
        if not path.is_file():
            problem = "is not a regular file, which can be read twice" if path.exists() else "does not exist"
            raise SetupError(f"{path} {problem}")
        self.path, self.name, self.allowed = path, str(path), allowed
        first = next(self.lines(), None)
        if first is None:
            raise SetupError(f"{path} holds no requests")
        if first.text.startswith(_UTF16_MARKS):
            raise SetupError(f"{path} is UTF-16: save it as UTF-8")
        if first.text == b"{" or first.text.startswith(b"["):
            raise SetupError(f"{path} must hold one whole request a line; `jq -c '.[]'` converts an array")

    def __iter__(self) -> Iterator[Entry]:
        return map(self.parse, self.lines())

    def lines(self, position: int = 0) -> Iterator[Line]:
        """Bytes that are not UTF-8 pass through, and so does the start of a huge line: each fails only its own line."""
        with self.path.open(encoding="utf-8", errors="surrogateescape") as file:
            file.seek(position)
            for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
                rest = text
                while rest and not rest.endswith("\n"):
                    rest = file.readline(2**20)
                if len(text.removesuffix("\n")) <= MAX_BODY_BYTES:
                    text = text.strip("\ufeff \t\n")  # each of several joined files may begin with a byte-order mark
                if text:
                    yield Line(number, position, text.encode(errors="surrogateescape"))
                position = file.tell()

    def read_at(self, position: int) -> Entry:
        return self.parse(next(self.lines(position), Line(1, position, b"")))

    def parse(self, line: Line) -> Entry:
        fields: dict[str, Any] = {}
        try:
            if len(line.text) > MAX_BODY_BYTES:
                raise RequestError(f'the line is over the limit of {MAX_BODY_BYTES >> 20} MiB; use {{"path": …}}')
            fields = read_object(line.text)
            body = {name: value for name, value in fields.items() if name not in ("id", "expected")}
            request = parse_request(body, folder=self.path.parent, allowed=self.allowed)
        except RequestError as error:
            refusal = RequestError(error.message.replace("at line 1, column", "at column"), error.loc)
            return Item(fields.get("id"), self.path, line.number, expected=fields.get("expected")), refusal
        key = request_key(request)
        return Item(fields.get("id"), self.path, line.number, key, request.questions, fields.get("expected")), request
