"""Folders and lists of screenshots, all of which get the same questions."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onelook.batches.items import Entry, Item, dump_questions, relative_name, request_key
from onelook.protocol.content import to_json_values
from onelook.protocol.document import read_object
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.formats import IMAGE_SUFFIXES
from onelook.protocol.questions import Question
from onelook.protocol.request import Request
from onelook.protocol.wire import parse_request

Questions = Mapping[str, Question | Mapping[str, Any]]


class Screenshots:
    """The images among `paths` and in their subfolders, listed once. Each is named as seen from `output`'s folder."""

    def __init__(self, paths: Sequence[Path], questions: Questions, output: Path, allowed: Sequence[Path] = ()) -> None:
        self.name = str(paths[0]) if len(paths) == 1 else "the list of screenshots"
        self._questions, self._allowed = check_questions(questions), allowed
        self._files: dict[str, tuple[Path, Path]] = {}
        """For each name, the folder that the file must not leave through a link, and its path in there."""
        self.skipped: list[str] = []
        for given in paths:
            for path in _walk(given):
                name = relative_name(path, output.parent)
                if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir():
                    root = given if given.is_dir() else path.resolve().parent
                    inside = path.relative_to(root) if given.is_dir() else Path(path.resolve().name)
                    self._files[name] = root, inside
                elif not name.startswith(output.name):  # the batch's own files may lie among the screenshots
                    self.skipped.append(f"{path} (a link to a folder)" if path.is_dir() else str(path))
        if not self._files:
            raise SetupError(f"{self.name} holds no images ({', '.join(IMAGE_SUFFIXES)})")

    def __iter__(self) -> Iterator[Entry]:
        for name, (root, inside) in self._files.items():
            try:
                request = read_screenshot(root, inside, self._questions, self._allowed)
            except RequestError as error:
                yield Item(name, root / inside, questions=self._questions), RequestError(error.message)
            else:
                yield Item(name, root / inside, key=request_key(request), questions=self._questions), request


def read_screenshot(
    folder: Path, path: Path, questions: Mapping[str, Question], allowed: Sequence[Path] = ()
) -> Request:
    body = {"state": {"image": {"path": str(path)}}, "questions": dump_questions(questions)}
    return parse_request(body, folder=folder, allowed=allowed)


def read_questions(path: Path) -> dict[str, Question]:
    """A file that holds the `questions` object of a request, or a whole request."""
    if not path.exists():
        raise SetupError(f"{path} does not exist")
    try:
        fields = read_object(path.read_bytes(), "the file")
        inner = fields.get("questions")
        is_request = isinstance(inner, dict) and not isinstance(inner.get("type"), str)
        return check_questions(fields["questions"] if is_request else fields)
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None


def check_questions(questions: Questions) -> dict[str, Question]:
    images: dict[str, Any] = {}
    request = parse_request({"state": "a screenshot", "questions": to_json_values(questions, images)})
    if images or request.images:
        raise RequestError("questions about a folder cannot hold images of their own: write a file of requests")
    return request.questions


def _walk(given: Path) -> list[Path]:
    """Hidden files and folders are the system's own, such as `.DS_Store` or `.git`, and are passed over in silence."""
    if not given.is_dir():
        if not given.exists():
            raise SetupError(f"{given} does not exist")
        return [given]

    def refuse(error: OSError) -> None:
        raise SetupError(f"cannot list {error.filename}: {error.strerror}")

    found = []
    for folder, folders, files in os.walk(given, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links = [name for name in folders if Path(folder, name).is_symlink()]
        found += [Path(folder, name) for name in files + links if not name.startswith(".")]
    return sorted(found, key=_natural_order)


def _natural_order(path: Path) -> tuple[list[Any], str]:
    """As a file manager sorts: `2.png` comes before `10.png`."""
    parts = re.split(r"([0-9]+)", path.as_posix().casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
