"""The lines of a file of answers. Each says which request it answers and which model answered it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from onelook.batches import format_1
from onelook.batches.identity import ModelIdentity
from onelook.batches.items import Item, RequestSource
from onelook.batches.window import Result
from onelook.protocol.answers import Answer, Response
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.questions import Question, parse_question

VERSION = 2
_START = b'{"x_origin":"'
_ORIGIN = re.compile(r"v([0-9]+):(.*)")


@dataclass(frozen=True, slots=True)
class Record:
    key: str
    id: Any
    offset: int
    """Where the line starts in its file."""
    model: ModelIdentity | str
    answers: Mapping[str, Answer]
    """Empty if the request failed."""
    error: str | None
    questions: Mapping[str, Question]
    source: Mapping[str, str]
    """`{"image": PATH}` or `{"requests": PATH}`. Only the answers beside a sheet hold it, and `questions`."""


def head(key: str, index: int | None, id: Any, model: ModelIdentity) -> dict[str, Any]:
    """The fields that begin every line."""
    return {"x_origin": f"v{VERSION}:{key}", "x_index": index, "id": id, "x_model": model.model_dump(exclude_none=True)}


def body(item: Item, result: Result) -> dict[str, Any]:
    if isinstance(result, Response):
        return result.model_dump(mode="json")
    kind = "invalid_request_error" if isinstance(result, RequestError) else "api_error"
    return {"error": {"type": kind, "message": str(result), "line": item.line}}


def encode(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def holds_answers(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"x_origin"', file.read(64)) is not None


def read_records(path: Path, source: RequestSource | None = None, *, to_rewrite: bool = False) -> Iterator[Record]:
    """Every whole line. `source` is needed only for answers in format 1, which do not identify their requests.

    `to_rewrite` refuses such an answer while its request cannot be read, since format 2 could never find it again.
    """
    if not path.exists():
        return
    if not path.is_file():
        raise SetupError(f"{path} is not a regular file, which a later run could resume")
    format_1_keys, offset = format_1.Format1Keys(source), 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield _parse(json.loads(line), offset, path, format_1_keys, to_rewrite)
            except ValueError, LookupError, TypeError, AttributeError, RecursionError:
                if not _is_torn(line):
                    problem = f"is damaged at line {number}" if offset else "was not written by onelook batch"
                    raise SetupError(f"{path} {problem}, so it is left as it is") from None
            offset += len(line)


def _is_torn(line: bytes) -> bool:
    """A kill can cut the last line short, and a power cut can leave zeros. Any other text is somebody's own."""
    start = line.rstrip(b"\0")
    return not line.endswith(b"\n") and (start.startswith(_START) or _START.startswith(start))


def _parse(
    fields: dict[str, Any], offset: int, path: Path, format_1_keys: format_1.Format1Keys, to_rewrite: bool
) -> Record:
    model: ModelIdentity | str
    if old := format_1.ORIGIN.fullmatch(fields["x_origin"]):
        key, model = format_1_keys.key(old[1], old[3], fields["x_index"]), old[2]
        if key is None:
            raise SetupError(
                f"{path} was written by onelook 0.1.0, which tied answers to the whole of their input. Run "
                "`onelook batch` once on that input as it was: this asks nothing again, and frees the input for edits"
            )
        if to_rewrite and "error" not in fields and (problem := format_1_keys.unreadable(fields["x_index"])):
            raise SetupError(
                f"{problem}, so its answer from onelook 0.1.0 would be lost. Make it readable again, or give the "
                f"answer up: delete the line with x_index {fields['x_index']} from {path}"
            )
    else:
        version, key = _ORIGIN.findall(fields["x_origin"])[0]
        if int(version) != VERSION:
            raise SetupError(f"{path} is in format {version}, which needs a newer onelook")
        model = _model(json.dumps(fields["x_model"]))
    error = str(fields["error"]["message"]) if "error" in fields else None
    answers = {} if "error" in fields else Response.model_validate(fields).answers
    questions = _questions(json.dumps(fields.get("x_questions", {})))
    return Record(key, fields.get("id"), offset, model, answers, error, questions, fields.get("x_source", {}))


@lru_cache(16)
def _model(text: str) -> ModelIdentity:
    """Cached, like `_questions`, since most lines repeat it: they then share one object."""
    return ModelIdentity.model_validate_json(text)


@lru_cache(16)
def _questions(text: str) -> dict[str, Question]:
    return {name: parse_question(question) for name, question in json.loads(text).items()}
