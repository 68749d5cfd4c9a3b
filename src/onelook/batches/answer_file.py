"""The file of answers, kept in step with an input that may change between runs."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from onelook.batches import records
from onelook.batches.files import replacing
from onelook.batches.identity import ModelIdentity, RunningModel
from onelook.batches.items import Item, RequestSource, dump_questions, relative_name
from onelook.batches.window import Result
from onelook.protocol.answers import Response
from onelook.protocol.errors import SetupError


def unused_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.unused")


class AnswerFile:
    """Answers are appended as they finish, and `arrange` then gives the file one line for each request, in order.

    No answer is ever deleted. One whose request has left the input moves to the `.unused` file, from where it comes
    back with its request. The answers beside a sheet also hold their questions, and stay for as long as the sheet
    has their rows.
    """

    def __init__(self, path: Path, source: RequestSource, for_sheet: bool = False) -> None:
        self.path, self._unused, self._source, self._for_sheet = path, unused_path(path), source, for_sheet
        self._models: list[ModelIdentity | str] = []
        self._offsets: dict[str, int] = {}
        self._unused_offsets: dict[str, int] = {}
        self._unused_size = 0
        for record in records.read_records(path, source, to_rewrite=True):
            if record.answers:
                self._offsets[record.key] = record.offset
                if record.model not in self._models:
                    self._models.append(record.model)

    def __contains__(self, key: str) -> bool:
        return key in self._offsets or key in self._unused_offsets

    def continue_with(self, model: RunningModel) -> None:
        """Call it before anything is written. It refuses a model whose answers would differ from those in the file."""
        for earlier in self._models:
            if difference := model.difference(earlier):
                raise SetupError(f"the answers in {self.path} {difference}. To start anew, name another file")
        self._model = model.identity
        last = None
        for last in records.read_records(self._unused):
            if model.difference(last.model) is None:
                self._unused_offsets[last.key] = last.offset
        if last:
            with self._unused.open("rb") as file:
                file.seek(last.offset)
                self._unused_size = last.offset + len(file.readline().rstrip(b"\n"))

    def read(self) -> list[records.Record]:
        """The records that `arrange` can choose from: this model's unused ones, and then those in the file."""
        unused = records.read_records(self._unused)
        usable = [record for record in unused if self._unused_offsets.get(record.key) == record.offset]
        return usable + list(records.read_records(self.path, self._source))

    @contextmanager
    def appending(self) -> Iterator[Callable[[int, Item, Result], None]]:
        """Call `arrange` first, which drops a torn last line."""
        with self.path.open("ab") as file:

            def append(index: int, item: Item, result: Result) -> None:
                offset = file.tell()
                file.write(records.encode(self._head(index, item) | records.body(item, result)))
                file.flush()
                if isinstance(result, Response):
                    self._offsets[item.key] = offset

            yield append

    def arrange(self, items: Sequence[Item], errors: Mapping[int, Result], other_rows: Mapping[str, str]) -> None:
        """Write each item's answer, or else its error from `errors` by index. An item with neither gets no line.

        The answers of a sheet's `other_rows`, whose names are given by key, come after those.
        """
        keys = {item.key for item in items}
        staying = {key: name for key, name in other_rows.items() if key in self and key not in keys}
        self._set_aside(self._offsets.keys() - keys - staying.keys())
        offsets = {}
        with replacing(self.path) as draft, self._reading() as read:
            for index, item in enumerate(items):
                head = self._head(index, item)
                if item.key in self:
                    offsets[item.key] = draft.tell()
                    draft.write(records.encode(head | read(item.key) | head))  # the head comes first, and it wins
                elif index in errors:
                    draft.write(records.encode(head | records.body(item, errors[index])))
            for key, name in staying.items():
                offsets[key] = draft.tell()
                draft.write(records.encode(read(key) | records.head(key, None, name, self._model)))
        self._offsets = offsets

    def _set_aside(self, keys: set[str]) -> None:
        """They reach the disk before the file of answers is replaced, so a crash in between loses nothing."""
        leaving = sorted(keys - self._unused_offsets.keys(), key=self._offsets.__getitem__)
        if not leaving:
            return
        with self._reading() as read, self._unused.open("ab") as file:
            file.truncate(self._unused_size)  # up to the last whole answer, without its newline
            file.seek(0, os.SEEK_END)
            file.write(b"\n" if self._unused_size else b"")
            for key in leaving:
                fields = read(key)
                self._unused_offsets[key] = file.tell()
                file.write(records.encode(fields | records.head(key, None, fields.get("id"), self._model)))
            file.flush()
            os.fsync(file.fileno())
            self._unused_size = file.tell() - 1

    @contextmanager
    def _reading(self) -> Iterator[Callable[[str], dict[str, Any]]]:
        with ExitStack() as stack:
            files: dict[Path, BinaryIO] = {
                path: stack.enter_context(path.open("rb")) for path in (self.path, self._unused) if path.exists()
            }

            def read(key: str) -> dict[str, Any]:
                is_here = key in self._offsets
                file = files[self.path if is_here else self._unused]
                file.seek((self._offsets if is_here else self._unused_offsets)[key])
                fields: dict[str, Any] = json.loads(file.readline())
                return fields

            yield read

    def _head(self, index: int, item: Item) -> dict[str, Any]:
        head = records.head(item.key, index, item.id, self._model)
        if self._for_sheet:
            source = {"image" if item.line is None else "requests": relative_name(item.path, self.path.parent)}
            head |= {"x_source": source, "x_questions": dump_questions(item.questions)}
        return head
