"""The layout of a sheet of answers and labels: a row for each request, and three columns for each question.

The answer, probability and key columns are ours. All else is the user's: the labels, other columns and rows, the order
and the delimiter.

A row's name can pass to another screenshot, so the key of its request says what its labels are about. The key is in
the row itself. No kill, older copy of the sheet or loss of the answers can therefore separate the two.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from onelook.batches.items import KEY_PATTERN, Item, checksum
from onelook.batches.records import Record, holds_answers, read_records
from onelook.batches.table import NAME_COLUMNS, plain_title, read_table
from onelook.protocol.errors import SetupError
from onelook.protocol.limits import MAX_QUESTIONS

PROBABILITY, EXPECTED = "_probability", "_expected"
KEY_COLUMN = "onelook_key"
_KEY_CELL = re.compile(rf"({KEY_PATTERN})((?: [0-9a-f]+)+)")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


class Columns(NamedTuple):
    answer: int | None
    probability: int | None
    expected: int | None


class KeyCell(NamedTuple):
    key: str = ""
    """The key of the row's request, or nothing if that is not known."""
    copied: Sequence[str] = ()
    """A checksum of each label that a run copied into the row from its line."""
    stray_key: str = ""
    """In place of `key`, one that was written beside another name."""


class Sheet:
    """A table whose rows are known by name. `by_file` says whether `file` or `id` names them, if it has both."""

    def __init__(self, path: Path, by_file: bool = True) -> None:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file")
        self.table = read_table(path)
        titles = NAME_COLUMNS if by_file else NAME_COLUMNS[::-1]
        found = [column for title in titles if (column := self.table.find_column(title)) is not None]
        self.name_column = found[0] if found else self.table.add_column(titles[0])
        self.key_column = self.table.find_column(KEY_COLUMN)
        self._columns: dict[str, Columns] = {}

    def name(self, row: int) -> str:
        return _comparable(self.table.get(row, self.name_column))

    def named_rows(self) -> list[tuple[int, str]]:
        """Each row's index and name. A row may have been copied, so a name can come more than once."""
        return [(row, name) for row in self.table.body() if (name := self.name(row))]

    def rename(self, row: int, name: str) -> None:
        cell = self.key_cell(row)
        self.table.set(row, self.name_column, name)
        if cell.key:
            self.set_key_cell(row, cell)

    def key_cell(self, row: int) -> KeyCell:
        """The cell counts only beside the name that it was written for.

        A row that the user has given another name, or has sorted without this column, gets the key of its name
        in the next run.
        """
        found = _KEY_CELL.fullmatch(self.table.get(row, self.key_column).lower())
        if not found:
            return KeyCell()
        of_name, *copied = found[2].split()
        return KeyCell(found[1], copied) if of_name == checksum(self.name(row)) else KeyCell(stray_key=found[1])

    def set_key_cell(self, row: int, cell: KeyCell) -> None:
        if self.key_column is None:
            self.key_column = self.table.add_column(KEY_COLUMN)
        self.table.set_raw(row, self.key_column, " ".join([cell.key, checksum(self.name(row)), *cell.copied]))

    def check_key_cells(self) -> None:
        """Refuse a note that was typed into the key column, where a run would overwrite it."""
        for row, name in self.named_rows():
            text = self.table.get(row, self.key_column).lower()
            is_header = plain_title(name) in NAME_COLUMNS  # joined sheets repeat it
            if self.key_column is not None and text and not is_header and not _KEY_CELL.fullmatch(text):
                raise SetupError(
                    f"{self.table.place(row, self.key_column)} holds no key. This column belongs to onelook: move the "
                    "text to another one, and clear the cell"
                )

    def columns(self, question: str) -> Columns:
        if question not in self._columns:
            titles = (question.strip(), f"{question}{PROBABILITY}".strip(), f"{question}{EXPECTED}".strip())
            self._columns[question] = Columns(*map(self.table.find_column, titles))
        return self._columns[question]

    def add_columns(self, question: str) -> tuple[int, int, int]:
        """Add those of the question's columns that are missing, and return all three."""
        answer, probability, expected = (
            self.table.add_column(question + end) if column is None else column
            for column, end in zip(self.columns(question), ("", PROBABILITY, EXPECTED), strict=True)
        )
        self._columns[question] = Columns(answer, probability, expected)
        return answer, probability, expected

    def label_columns(self) -> list[int]:
        return [column for column, title in enumerate(self.table.columns()) if plain_title(title).endswith(EXPECTED)]


def is_sheet(path: Path) -> bool:
    if path.suffix.lower() in _WORKBOOKS:
        raise SetupError(f'{path} is a workbook, and onelook reads and writes CSV: save it as "CSV UTF-8"')
    return path.suffix.lower() in (".csv", ".tsv")


def answers_path(sheet: Path) -> Path:
    return sheet.with_name(f"{sheet.name}.jsonl")


def find_answers(sheet: Sheet) -> list[Path]:
    """The files of answers in the folder that know the most rows of a sheet that was saved under another name."""
    names = {name for _, name in sheet.named_rows()}
    if not names:
        return []
    candidates = [path for path in sorted(sheet.table.path.parent.glob("*.jsonl")) if _is_sheet_answers(path)]
    known = {path: len(names & {comparable_name(record) for record in read_records(path)}) for path in candidates}
    return [path for path, count in known.items() if count == max(known.values()) > 0]


def _is_sheet_answers(path: Path) -> bool:
    return path.name.lower().endswith((".csv.jsonl", ".tsv.jsonl")) and holds_answers(path)


def check_names(items: Sequence[Item]) -> None:
    """Each row and each column needs a name of its own, or a label could be taken for another's."""
    places: dict[str, Item] = {}
    for item in items:
        first = places.setdefault(comparable_name(item), item)
        if first is not item and item.id is not None:
            raise SetupError(f"{first.place} and {item.place} have the same id, and each row of a sheet needs its own")
    names = question_ids(items)
    if len(names) > MAX_QUESTIONS:
        raise SetupError(f"a sheet has columns for {MAX_QUESTIONS} question ids, not {len(names):,}: write to .jsonl")
    titles = Counter(plain_title(name + end) for name in names for end in ("", PROBABILITY, EXPECTED))
    titles.update([*NAME_COLUMNS, KEY_COLUMN])
    if twice := [title for title, count in titles.items() if count > 1]:
        raise SetupError(f"a sheet would have two columns named {twice[0]}: give that question another id")


def question_ids(items: Iterable[Item]) -> list[str]:
    return list(dict.fromkeys(name for item in items for name in item.questions))


def written_name(request: Item | Record) -> str:
    """A request without an id is named by its key, since its line number would pass to another after an edit."""
    if request.id is None:
        return f"request-{request.key[:12]}" if request.key else ""
    text = request.id if isinstance(request.id, str) else json.dumps(request.id, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode().strip()  # a file's name need not be valid Unicode


def comparable_name(request: Item | Record) -> str:
    """The name of the request's row, as `Sheet.name` reads it."""
    return _comparable(written_name(request))


def _comparable(name: str) -> str:
    """macOS and Windows spell the same file's name with other accents and slashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")
