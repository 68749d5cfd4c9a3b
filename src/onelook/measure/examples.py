"""Reading labelled examples and their answers: from a sheet, from a batch's output, or by asking a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from onelook.batches import IN_FLIGHT
from onelook.batches.identity import RunningModel
from onelook.batches.items import Failure, Item, some
from onelook.batches.labels import Label, read_expected
from onelook.batches.records import holds_answers, read_records
from onelook.batches.request_file import RequestFile
from onelook.batches.run import Callbacks, PathName
from onelook.batches.sheet import Sheet, answers_path, find_answers, is_sheet
from onelook.batches.window import Result, answer_in_order
from onelook.measure.dataset import Example, Examples, Rereader, only_model, stored_example
from onelook.measure.sheet_labels import read_sheet
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.request import Request

if TYPE_CHECKING:
    from onelook.client import Client
    from onelook.engine.engine import Engine


def read_examples(path: Path, allowed: Sequence[Path] = ()) -> Examples:
    """The labelled examples, whether or not a model has answered them."""
    found = read_answered(path, None, allowed) if _is_table(path) else _read_lines(RequestFile(path, allowed))
    found.check_labelled()
    return replace(found, examples=found.labelled())


def load_examples(
    labels: PathName, answers: PathName | None, engine: Engine | Client | None, allowed: Sequence[PathName]
) -> Examples:
    """Examples with their stored answers or, with an `engine`, with new ones."""
    path, folders = Path(labels), [*map(Path, allowed)]
    if engine is None:
        return read_answered(path, None if answers is None else Path(answers), folders)
    if answers is not None or has_stored_answers(path):
        raise SetupError("stored answers are scored as they are, so no engine is needed")
    return Asker(path, folders).ask(engine)


def has_stored_answers(path: Path) -> bool:
    """Whether `read_answered` needs no other file to be named, and no model."""
    return _is_table(path) or holds_answers(path)


def read_answered(path: Path, answers: Path | None = None, allowed: Sequence[Path] = ()) -> Examples:
    """Examples with what a batch answered. `path` is a sheet, a file of answers, or the requests of `answers`."""
    if _is_table(path):
        if not path.exists():
            raise SetupError(f"{path} does not exist")
        return read_sheet(path, stored_answers(answers or path), answers is None, allowed)
    if holds_answers(path) and answers is None:
        return read_run(path)
    requests = RequestFile(path, allowed)
    if answers is None:
        raise SetupError(f"{path} holds no answers: run `onelook batch` on it, and name its output with --answers")
    found = _read_lines(requests)
    records = list(read_records(stored_answers(answers), requests))
    by_key = {record.key: record for record in sorted(records, key=lambda record: bool(record.answers))}
    unanswered, found.examples, found.model = found.examples, [], only_model(records, answers)
    for example in unanswered:
        record = by_key.get(example.key)
        if record and record.answers:
            found.examples.append(replace(example, answers=record.answers))
        elif record and example.labels:
            found.failures.append(Failure(example.place, str(record.error)))
        elif example.labels:
            raise SetupError(f"{answers} has no answer to {example.place} as it is now: run `onelook batch` again")
    return found


def read_run(path: Path, requests: RequestFile | None = None) -> Examples:
    """The answers of a batch, without labels. `path` is its output, of either kind."""
    records = list(read_records(stored_answers(path), requests))
    found = Examples(path, count=len(records), model=only_model(records, path))
    reread = Rereader(path.parent, ())
    for number, record in enumerate(records, 1):
        if record.answers:
            found.examples.append(stored_example(record, number, f"line {number}", {}, reread))
    return found


def stored_answers(path: Path) -> Path:
    """The file of answers behind a batch's output: the output itself, or the file that belongs to a sheet."""
    if not path.exists():
        raise SetupError(f"{path} does not exist: `onelook batch` writes it")
    if not _is_table(path) or answers_path(path).exists():
        return answers_path(path) if _is_table(path) else path
    found = find_answers(Sheet(path))
    if len(found) == 1:
        return found[0]
    if found:
        raise SetupError(f"{path} could belong to {some([*map(str, found)])}: name its answers with --answers")
    raise SetupError(
        f"{path} needs the full answers that `onelook batch` wrote beside it, such as {answers_path(path).name}: "
        "keep the two together, or name that file with --answers"
    )


class Asker:
    """Answers a file of requests with a model. Creating it reads the labels, so that faulty ones cost no model time."""

    def __init__(self, path: Path, allowed: Sequence[Path] = (), unlabelled_too: bool = False) -> None:
        self._found = _read_lines(RequestFile(path, allowed))
        if not unlabelled_too:
            self._found.check_labelled()
            self._found.examples = self._found.labelled()

    def ask(
        self,
        engine: Engine | Client,
        orders: int | None = None,
        in_flight: int = IN_FLIGHT,
        callbacks: Callbacks | None = None,
    ) -> Examples:
        examples, model = self._found.examples, RunningModel(engine, orders)
        found = replace(self._found, examples=[], failures=[*self._found.failures], model=model.identity)
        progress, finished = (callbacks or Callbacks()).progress, 0

        def requests() -> Iterator[tuple[Example, Request | RequestError]]:
            for example in examples:
                try:
                    request: Request | RequestError = example.request()
                except RequestError as error:
                    request = error
                yield example, model.with_orders(request)

        def receive(example: Example, result: Result) -> None:
            nonlocal finished
            model.check_unchanged()
            if isinstance(result, Exception):
                found.failures.append(Failure(example.place, str(result)))
            else:
                found.examples.append(replace(example, answers=result.answers))
            finished += 1
            progress(finished, len(examples))

        progress(0, len(examples))
        answer_in_order(requests(), engine.submit, receive, in_flight)
        return found


def _is_table(path: Path) -> bool:
    return is_sheet(path) and not holds_answers(path)  # release 0.1.0 wrote JSON lines under any name


def _read_lines(requests: RequestFile) -> Examples:
    found, reread = Examples(requests.path), Rereader(Path(), requests.allowed)
    for item, request in requests:
        found.count += 1
        try:
            if isinstance(request, RequestError):
                raise request
            found.examples.append(_unanswered(item, read_expected(item.expected, item.questions), reread))
        except RequestError as error:
            found.failures.append(Failure(item.place, str(error)))
    if 0 < len(found.labelled()) < len(found.examples):
        found.notes.append(f"Lines without a label: {len(found.examples) - len(found.labelled()):,}.")
    return found


def _unanswered(item: Item, labels: Mapping[str, Label], reread: Rereader) -> Example:
    request = partial(reread.line, item.path, item.key)
    return Example(item.id, item.line or 0, item.place, item.key, item.questions, labels, {}, request)
