"""The file of answers. Each line says what it came from, so the file alone shows whether it can be resumed."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from onelook.batch.lines import Line, RequestFile
from onelook.batch.window import Result
from onelook.protocol.answers import Response
from onelook.protocol.errors import ModelError, RequestError, SetupError

_DIGITS = 12


class AnswerFile:
    """A line's `x_origin` is three hashes: of the whole input, of the model, and of that line's images."""

    def __init__(self, path: Path, requests: RequestFile) -> None:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file, which a later run could resume")
        self.path, self._input = path, requests.digest[:_DIGITS]
        self._model: str | None = None
        self._size = 0
        """Of the whole lines that `recorded` has checked."""
        self.rest = iter(requests)
        """The input's lines that `recorded` has not come to."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two runs on one file would double lines. The system frees the lock of a run that is killed."""
        path = self.path.resolve()
        if not path.parent.is_dir():
            raise SetupError(f"the folder {self.path.parent} does not exist")
        try:
            with FileLock(f"{path}.lock", timeout=0):
                yield
        except Timeout:
            raise SetupError(f"another run is writing {self.path}") from None

    def recorded(self) -> Iterator[tuple[Line, Result]]:
        """The results that the file holds, each checked against its input line. It changes nothing."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for written in file:
                if not written.endswith(b"\n"):
                    self._check_torn(written)
                    return
                yield self._read(written)
                self._size += len(written)

    @contextmanager
    def appending(self, model: str) -> Iterator["Writer"]:
        """Call it after `recorded` has ended. `model` is any text that differs between models."""
        short = _hash(model.encode())
        if self._model not in (None, short):
            raise self._refusal("was written by another model, precision or --max-pixels")
        with self.path.open("ab") as file:
            file.truncate(self._size)
            yield Writer(file, f"{self._input}.{short}")

    def _read(self, written: bytes) -> tuple[Line, Result]:
        try:
            record = json.loads(written)
            source, model, images = record["x_origin"].split(".")
            result = _result_in(record)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._refusal("is damaged" if self._size else "was not written by onelook batch") from None
        if source != self._input:
            raise self._refusal("holds the answers to another input")
        line = next(self.rest, None)
        if line is None or record.get("x_index") != line.index or self._model not in (None, model):
            raise self._refusal("has had lines added, removed or reordered")
        if isinstance(result, Response) and images != _hash_of_images(line):
            raise self._refusal(f"holds the answer to another image than line {line.number} has now")
        self._model = model
        return line, result

    def _check_torn(self, written: bytes) -> None:
        """A kill can cut the last line short, and a power cut can leave zeros. Any other text is somebody's own."""
        start, found = f'{{"x_origin":"{self._input}.'.encode(), written.rstrip(b"\0")
        if not (found.startswith(start) or start.startswith(found)):
            raise self._refusal("does not end with an answer to this input")

    def _refusal(self, reason: str) -> SetupError:
        return SetupError(f"{self.path} {reason}, so it is left as it is: name another file, or delete it")


class Writer:
    def __init__(self, file: BinaryIO, origin: str) -> None:
        self._file, self._origin = file, origin

    def write(self, line: Line, result: Result) -> None:
        head = {"x_origin": f"{self._origin}.{_hash_of_images(line)}", "x_index": line.index, "id": line.id}
        body = result.model_dump(mode="json") if isinstance(result, Response) else {"error": _describe(result, line)}
        self._file.write(json.dumps(head | body, separators=(",", ":")).encode() + b"\n")
        self._file.flush()


def _describe(error: RequestError | ModelError, line: Line) -> dict[str, Any]:
    kind = "invalid_request_error" if isinstance(error, RequestError) else "api_error"
    return {"type": kind, "message": str(error), "line": line.number}


def _result_in(record: dict[str, Any]) -> Result:
    if "error" not in record:
        return Response.model_validate(record)
    return (ModelError if record["error"]["type"] == "api_error" else RequestError)(str(record["error"]["message"]))


def _hash_of_images(line: Line) -> str:
    """The same text in another folder, or a week later, may name other screenshots."""
    images = () if isinstance(line.request, RequestError) else line.request.images
    return _hash(*(each.image.source for each in images if isinstance(each.image.source, bytes)))


def _hash(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_DIGITS]
