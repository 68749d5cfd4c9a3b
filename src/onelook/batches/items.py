"""One request of a batch, and the key that ties its answer to it."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Protocol

from onelook.protocol.errors import RequestError
from onelook.protocol.questions import Question
from onelook.protocol.request import Request

_KEY_DIGITS = 16
KEY_PATTERN = rf"[0-9a-f]{{{_KEY_DIGITS}}}\.[0-9a-f]{{{_KEY_DIGITS}}}"
_CHECKSUM_DIGITS = 6
_NAMES_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Item:
    """What a batch remembers of a request. It holds no image, so a long list of items stays small."""

    id: Any
    path: Path
    """The screenshot, or the file of requests that holds the line."""
    line: int | None = None
    """The line's number, counted from 1 with blank lines, as an editor does. A screenshot has none."""
    key: str = ""
    """The result of `request_key`. It is empty if the request cannot be read."""
    questions: Mapping[str, Question] = field(default_factory=dict)
    expected: Any = None

    @property
    def place(self) -> str:
        return str(self.id) if self.line is None else f"line {self.line}"


Entry = tuple[Item, Request | RequestError]


class RequestSource(Protocol):
    """Where a batch's requests come from. Each iteration reads them from the disk again."""

    @property
    def name(self) -> str: ...

    def __iter__(self) -> Iterator[Entry]: ...


@dataclass(frozen=True)
class Failure:
    """A line, screenshot or cell that is left out, and why."""

    place: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


def request_key(request: Request) -> str:
    """`REQUEST.SUBJECT`: a hash of all that the model is given, then one of only the images or the text asked about.

    It is made from the parsed request, so a file's name, a line's labels and fields that nothing reads do not count.
    Keys are stored with the answers: a change here makes every user's next run ask everything again.
    """
    images = [short_hash([source]) for source in image_bytes(request)]
    # Settings at their defaults are left out, so that a new setting changes no stored key.
    parts = {each.name: value for each in fields(request) if (value := getattr(request, each.name)) != each.default}
    parts["questions"] = sorted(dump_questions(request.questions).items())
    parts["images"] = [[digest, each.image.region] for digest, each in zip(images, request.images, strict=True)]
    text = json.dumps(parts, default=lambda form: form.model_dump(exclude_defaults=True))
    for number, each in enumerate(request.images):
        text = text.replace(each.reference, f"<image {number}>")  # references are random
    return f"{short_hash([text.encode()])}.{short_hash([json.dumps(images or request.state).encode()])}"


def dump_questions(questions: Mapping[str, Question]) -> dict[str, Any]:
    return {name: question.model_dump(exclude_none=True) for name, question in questions.items()}


def subject_of(key: str) -> str:
    """The part of a key that is equal for requests about the same screenshots or text, whatever they ask."""
    return key.partition(".")[2]


def image_bytes(request: Request) -> list[bytes]:
    return [each.image.source for each in request.images if isinstance(each.image.source, bytes)]


def short_hash(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_KEY_DIGITS]


def checksum(*texts: str) -> str:
    """A few digits by which a sheet notices that a cell has been edited."""
    return short_hash([ascii(texts).encode()])[:_CHECKSUM_DIGITS]


def relative_name(path: Path, folder: Path) -> str:
    """How a file in `folder` names `path`, so that the two can move together, also to another system."""
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # on Windows, no relative path leads to another drive
        return path.absolute().as_posix()


def some(names: Sequence[str]) -> str:
    """The first few names, joined for a message."""
    return ", ".join(names[:_NAMES_SHOWN]) + (", …" if len(names) > _NAMES_SHOWN else "")
