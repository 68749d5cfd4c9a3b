"""A request with its labels and its answers, but without its images, which are read when they are needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from onelook.batches.identity import ModelIdentity
from onelook.batches.items import Failure, request_key, subject_of
from onelook.batches.labels import Label
from onelook.batches.records import Record
from onelook.batches.request_file import RequestFile
from onelook.batches.screenshots import read_screenshot
from onelook.batches.sheet import EXPECTED, is_sheet
from onelook.protocol.answers import Answer
from onelook.protocol.errors import OnelookError, RequestError, SetupError
from onelook.protocol.questions import Question
from onelook.protocol.request import Request


@dataclass(frozen=True, slots=True)
class Example:
    id: Any
    line: int
    """Its line in a file of requests, or its row in a sheet, counted from 1."""
    place: str
    key: str
    questions: Mapping[str, Question]
    labels: Mapping[str, Label]
    """The label of each question that has one."""
    answers: Mapping[str, Answer]
    request: Callable[[], Request]
    """Reads the request with its images. It raises `RequestError` if they are gone or have changed."""

    @property
    def subject(self) -> str:
        """A hash of the screenshot or text. Examples that share it must not be split between fitting and testing."""
        return subject_of(self.key)


@dataclass
class Examples:
    path: Path
    examples: list[Example] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    """Lines, rows and cells that are left out."""
    notes: list[str] = field(default_factory=list)
    count: int = 0
    """The number of lines or rows, including those that failed or have no label."""
    model: ModelIdentity | None = None
    """The model that gave the answers, if they record it."""

    def labelled(self) -> list[Example]:
        return [example for example in self.examples if example.labels]

    @property
    def unit(self) -> str:
        """What `Example.line` counts."""
        return "row" if is_sheet(self.path) else "line"

    def check_complete(self) -> None:
        """Raise if any line or cell was left out, so that partial figures do not pass for the whole."""
        if (failed := len(self.failures)) and is_sheet(self.path):
            raise OnelookError(f"the figures leave out {failed:,} of the cells in {self.path}, which could not be used")
        if failed:
            raise OnelookError(f"{failed:,} of {self.count:,} lines failed, and the figures leave out what failed")

    def check_labelled(self) -> None:
        if self.labelled():
            return
        if self.failures:
            raise SetupError(f"nothing in {self.path} can be scored. {self.failures[0]}")
        if is_sheet(self.path):
            raise SetupError(" ".join([f"{self.path} has no labels: fill in its {EXPECTED} columns.", *self.notes]))
        raise SetupError(f'no line of {self.path} has labels, such as "expected": {{"QUESTION_ID": "OPTION"}}')


class Rereader:
    """Reads a request again by its key, so that examples need not hold their images."""

    def __init__(self, folder: Path, allowed: Sequence[Path]) -> None:
        self._folder, self._allowed = folder, allowed
        self._files: dict[tuple[Path, int], tuple[RequestFile, dict[str, int]]] = {}
        """By path and time of change, each file of requests with the position of every key in it."""

    def record(self, record: Record) -> Request:
        if "image" not in record.source:
            return self.line(self._folder / record.source["requests"], record.key)
        path = (self._folder / record.source["image"]).resolve()
        request = read_screenshot(path.parent, Path(path.name), record.questions)
        if request_key(request) != record.key:
            raise RequestError(f"{record.id} has changed since it was answered: run `onelook batch` again")
        return request

    def line(self, path: Path, key: str) -> Request:
        version = path, path.stat().st_mtime_ns if path.exists() else 0
        if version not in self._files:
            requests = RequestFile(path, self._allowed)
            self._files[version] = requests, {requests.parse(line)[0].key: line.position for line in requests.lines()}
        requests, positions = self._files[version]
        if key in positions:
            item, request = requests.read_at(positions[key])
            if item.key == key and not isinstance(request, RequestError):
                return request
        raise RequestError(f"the request or one of its images has changed since {path} was read")


def stored_example(record: Record, line: int, place: str, labels: Mapping[str, Label], reread: Rereader) -> Example:
    request = partial(reread.record, record)
    return Example(record.id, line, place, record.key, record.questions, labels, record.answers, request)


def only_model(records: Sequence[Record], path: Path) -> ModelIdentity | None:
    models = [record.model for record in records if record.answers]
    if any(model is not models[0] and model != models[0] for model in models):
        raise SetupError(f"{path} mixes the answers of several models or settings")
    return models[0] if models and isinstance(models[0], ModelIdentity) else None
