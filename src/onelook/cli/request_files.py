"""Requests as the command line gives them: in files, or as flags."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.formats import IMAGE_SUFFIXES

if TYPE_CHECKING:
    from onelook.protocol.request import Request


def read_requests(files: list[str], allowed: Sequence[Path] = ()) -> list[tuple[str, Request]]:
    """Every file's name and request, all checked before a model loads. `-` is standard input."""
    from onelook.protocol.wire import parse_request

    requests = []
    for file in files:
        name = "standard input" if file == "-" else file
        with naming(name):
            requests.append((name, parse_request(read_body(file), folder=Path(file).parent, allowed=allowed)))
    return requests


def read_body(file: str) -> bytes:
    if is_image_name(file):
        raise RequestError("this is an image, and a request file is needed here")
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise RequestError(error.strerror or str(error)) from None


def questions_from_flags(asks: list[str], options: list[str], levels: list[str]) -> dict[str, dict[str, Any]]:
    """One question for each `--ask`, named `q1`, `q2` and so on. They share the `--option`s or the `--level`s."""
    if not (asks or options or levels):
        raise SetupError("give a question: --ask TEXT, and --option for each possible answer")
    if options and levels:
        raise SetupError("give --option for a choice or --level for a score, but not both")
    kind = "choice" if options else "score" if levels else "noul"
    return {
        f"q{number}": {"type": kind, "instructions": ask, "criteria": options or levels or None}
        for number, ask in enumerate(asks or [""], 1)
    }


def is_image_name(file: str) -> bool:
    return Path(file).suffix.lower() in IMAGE_SUFFIXES


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which file a faulty request came from."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{name}: {error}" if name else str(error)) from None
