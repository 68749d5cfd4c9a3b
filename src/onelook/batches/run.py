"""A batch from start to end: read the input, ask what has no answer yet, and bring the output in step."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import onelook
from onelook.batches import IN_FLIGHT
from onelook.batches.answer_file import AnswerFile
from onelook.batches.files import locked
from onelook.batches.identity import RunningModel
from onelook.batches.items import Failure, Item, RequestSource, dump_questions, some
from onelook.batches.request_file import RequestFile
from onelook.batches.screenshots import Questions, Screenshots
from onelook.batches.sheet import answers_path, is_sheet
from onelook.batches.sheet_output import SheetOutput
from onelook.batches.window import Result, answer_in_order
from onelook.protocol.errors import SetupError
from onelook.protocol.formats import IMAGE_SUFFIXES
from onelook.protocol.questions import Question

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Callbacks:
    """How a long run tells its caller what is going on."""

    progress: Callable[[int, int], None] = lambda done, total: None
    failure: Callable[[Failure], None] = lambda failure: None
    note: Callable[[str], None] = lambda text: None


@dataclass(frozen=True)
class BatchResult:
    """`count` requests are in the output: `reused` from earlier runs, the `failures`, and the rest newly answered."""

    count: int
    reused: int
    failures: list[Failure]
    notes: list[str]


def batch(
    engine: onelook.Engine | onelook.Client,
    source: PathName | Sequence[PathName],
    output: PathName,
    *,
    questions: Questions | None = None,
    orders: int | None = None,
    in_flight: int = IN_FLIGHT,
    allowed: Sequence[PathName] = (),
    progress: Callable[[int, int], None] | None = None,
) -> BatchResult:
    """What `onelook batch` does. `source` is a file of requests or, with `questions`, folders and screenshots."""
    callbacks = Callbacks(progress) if progress else Callbacks()
    with BatchRun(source, output, questions, allowed, callbacks) as prepared:
        return prepared.run(engine, orders, in_flight)


class BatchRun:
    """One run of a batch. Entering it locks the output and makes every check that can be made before a model loads."""

    def __init__(
        self,
        source: PathName | Sequence[PathName],
        output: PathName,
        questions: Questions | None = None,
        allowed: Sequence[PathName] = (),
        callbacks: Callbacks | None = None,
    ) -> None:
        self._output, self._callbacks, self._notes = Path(output), callbacks or Callbacks(), list[str]()
        if self._output.suffix.lower() in IMAGE_SUFFIXES:
            raise SetupError(f"the last name is the output's, such as answers.csv, and {output} is an image's")
        paths = [Path(source)] if isinstance(source, str | os.PathLike) else [*map(Path, source)]
        self._source = self._open(paths, questions, [*map(Path, allowed)])
        self._has_sheet = is_sheet(self._output)
        self.answers_path = answers_path(self._output) if self._has_sheet else self._output

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(locked(self.answers_path))
            self._items = self._scan()
            self._sheet = SheetOutput(self._output, self._source, self._items, self._note) if self._has_sheet else None
            self._answers = AnswerFile(self.answers_path, self._source, self._has_sheet)
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def run(
        self, engine: onelook.Engine | onelook.Client, orders: int | None = None, in_flight: int = IN_FLIGHT
    ) -> BatchResult:
        model, items = RunningModel(engine, orders), self._items
        if self._sheet and self._sheet.adopt_original(model):
            self._answers = AnswerFile(self.answers_path, self._source, for_sheet=True)
        self._answers.continue_with(model)
        self._save(items, {})
        pending = [index for index, item in enumerate(items) if item.key not in self._answers]
        reused = len(items) - len(pending)
        if reused:
            self._note(f"{self._output} already has {reused:,} of {len(items):,} answers.")
        errors = self._answer(pending, engine, model, in_flight) if pending else {}
        failures = [Failure(items[index].place, str(error)) for index, error in errors.items()]
        return BatchResult(len(items), reused, failures, self._notes)

    def _answer(
        self, pending: list[int], engine: onelook.Engine | onelook.Client, model: RunningModel, in_flight: int
    ) -> dict[int, Result]:
        """Returns the errors by index. It succeeds only if the output then answers the input as it is at the end."""
        items, keys = self._items, [item.key for item in self._items]
        done = {key for key in keys if key in self._answers}
        finished, errors = len(items) - len(pending), dict[int, Result]()

        def receive(tag: tuple[int, Item], result: Result) -> None:
            nonlocal finished
            index, item = tag
            model.check_unchanged()
            append(index, item, result)
            if isinstance(result, Exception):
                self._callbacks.failure(Failure(item.place, str(result)))
                if keys[index : index + 1] == [item.key]:
                    errors[index] = result
            finished += 1
            self._callbacks.progress(min(finished, len(keys)), len(keys))

        # The input is read again, so that each answer gets the key of the very bytes that were asked about.
        requests = (
            ((index, item), model.with_orders(request))
            for index, (item, request) in enumerate(self._source)
            if item.key not in done
        )
        self._callbacks.progress(finished, len(keys))
        try:
            with self._answers.appending() as append:
                answer_in_order(requests, engine.submit, receive, in_flight)
            items = self._scan()
        finally:
            is_unchanged = [item.key for item in items] == keys
            self._save(items, errors if is_unchanged else {})
        if not (is_unchanged and all(index in errors or keys[index] in self._answers for index in pending)):
            raise SetupError(f"{self._source.name} changed during the run. Every finished answer is kept: run again")
        return errors

    def _open(self, paths: list[Path], questions: Questions | None, allowed: list[Path]) -> RequestSource:
        has_images = any(path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES for path in paths)
        if questions is None:
            if has_images:
                raise SetupError("say what to ask about each screenshot: --questions FILE.json or --ask TEXT")
            if len(paths) != 1:
                raise SetupError("give one file of requests, and then the output's name")
            return RequestFile(paths[0], allowed)
        if not has_images and len(paths) == 1 and paths[0].is_file():
            raise SetupError(f"{paths[0]} is not a folder or an image, and a file of requests has its own questions")
        screenshots = Screenshots(paths, questions, self._output, allowed)
        if skipped := screenshots.skipped:
            self._note(f"Skipped what is not an image ({len(skipped):,}): {some(skipped)}")
        return screenshots

    def _scan(self) -> list[Item]:
        """Questions are most of an item's size. Only a sheet needs them again, and equal ones share one object."""
        items, shared = [], dict[str, Mapping[str, Question]]()
        for item, _ in self._source:
            questions, expected = (item.questions, item.expected) if self._has_sheet else ({}, None)
            questions = shared.setdefault(json.dumps(dump_questions(questions)), questions)
            items.append(replace(item, questions=questions, expected=expected))
        return items

    def _save(self, items: list[Item], errors: dict[int, Result]) -> None:
        """Each of the two files is replaced in one step and is right by itself, so a kill between them does no harm."""
        other_rows = self._sheet.save(items, self._answers.read()) if self._sheet else {}
        self._answers.arrange(items, errors, other_rows)

    def _note(self, text: str) -> None:
        if text not in self._notes:  # a sheet is saved before and after the model's work, and may say the same twice
            self._notes.append(text)
            self._callbacks.note(text)
