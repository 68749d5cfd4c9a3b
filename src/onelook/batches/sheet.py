"""The sheet of answers and labels: a row for each request, and three columns for each question.

The answer and probability columns are ours, and show what the file of answers beside the sheet holds. All else is the
user's: the labels, other columns and rows, the order and the delimiter.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from onelook.batches.answer_file import unused_path
from onelook.batches.items import Item
from onelook.batches.labels import SEPARATOR, outcome_names, read_cell, read_expected
from onelook.batches.records import Record, holds_answers, read_records
from onelook.batches.table import KEY_COLUMNS, Table, plain_title, read_table
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.limits import MAX_QUESTIONS
from onelook.protocol.outcomes import likeliest, outcomes

PROBABILITY, EXPECTED = "_probability", "_expected"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


class Columns(NamedTuple):
    answer: int | None
    probability: int | None
    expected: int | None


def is_sheet(path: Path) -> bool:
    if path.suffix.lower() in _WORKBOOKS:
        raise SetupError(f'{path} is a workbook, and onelook reads and writes CSV: save it as "CSV UTF-8"')
    return path.suffix.lower() in (".csv", ".tsv")


def answers_path(sheet: Path) -> Path:
    return sheet.with_name(f"{sheet.name}.jsonl")


def row_name(id: Any, key: str) -> str:
    """A request without an id is named by its key, since its line number would pass to another after an edit."""
    if id is None:
        return f"request-{key[:12]}" if key else ""
    text = id if isinstance(id, str) else json.dumps(id, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode().strip()  # a file's name need not be valid Unicode


def check_names(items: Sequence[Item]) -> None:
    """Each row and each column needs a name of its own, or a label could be taken for another's."""
    places: dict[str, Item] = {}
    for item in items:
        first = places.setdefault(item_name(item), item)
        if first is not item and item.id is not None:
            raise SetupError(f"{first.place} and {item.place} have the same id, and each row of a sheet needs its own")
    names = _question_ids(items)
    if len(names) > MAX_QUESTIONS:
        raise SetupError(f"a sheet has columns for {MAX_QUESTIONS} question ids, not {len(names):,}: write to .jsonl")
    titles = Counter(plain_title(name + end) for name in names for end in ("", PROBABILITY, EXPECTED))
    titles.update(KEY_COLUMNS)
    if twice := [title for title, count in titles.items() if count > 1]:
        raise SetupError(f"a sheet would have two columns named {twice[0]}: give that question another id")


class Sheet:
    """A table whose rows are known by name. `by_file` says whether `file` or `id` names them, if it has both."""

    def __init__(self, path: Path, by_file: bool = True) -> None:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file")
        is_new = not path.exists() or not path.stat().st_size
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
        self.table = Table(path, delimiter=delimiter) if is_new else read_table(path)
        titles = KEY_COLUMNS if by_file else KEY_COLUMNS[::-1]
        found = (column for title in titles if (column := self.table.find_column(title)) is not None)
        self.key_column = self.table.add_column(titles[0]) if is_new else next(found)
        self._columns: dict[str, Columns] = {}

    def name(self, row: int) -> str:
        return _comparable(self.table.get(row, self.key_column))

    def columns(self, question: str) -> Columns:
        if question not in self._columns:
            titles = (question.strip(), f"{question}{PROBABILITY}".strip(), f"{question}{EXPECTED}".strip())
            self._columns[question] = Columns(*map(self.table.find_column, titles))
        return self._columns[question]

    def check_answer_cells(self, records: Iterable[Record], items: Sequence[Item] = ()) -> None:
        """Refuse a sheet in which a label was typed over an answer, where `eval` would miss it and a run overwrite it.

        `records` should include earlier answers: a sheet that was open during a run still shows those.
        """
        given: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            given[record_name(record)].append(record)
        to_write, names = _question_ids(items), {item_name(item) for item in items}
        for row in self.table.body():
            name = self.name(row)
            asked = [question for record in given.get(name, ()) for question in record.questions]
            for question in dict.fromkeys([*asked, *(to_write if name and name in names else ())]):
                column, probability, _ = self.columns(question)
                if column is None or not (text := self.table.get(row, column)):
                    continue
                known = [each for each in given[name] if question in each.answers and question in each.questions]
                # If the answers have been deleted, a probability beside the cell shows that a run wrote it.
                share = self.table.get(row, probability)
                if any(_shows(text, each, question) for each in known) or _is_from_another_run(share, known, question):
                    continue
                raise SetupError(
                    f"{self.table.place(row, column)}: {text[:60]!r} is not the model's answer. This column belongs "
                    f"to onelook: move a label to {question}{EXPECTED}, and clear the cell"
                )

    def update(self, items: Sequence[Item], records: Sequence[Record]) -> None:
        """Give each item a row, and show its answer there, or nothing if it has none yet."""
        rows = self.rows()
        by_key = {record.key: record for record in records if record.answers}
        columns = {name: self._add_columns(name) for name in _question_ids(items)}
        mark = self._decimal_mark(probability for _, probability, _ in columns.values())
        for item in items:
            name, record = item_name(item), by_key.get(item.key)
            # Labels are copied only into a new row, so a labelled line gets its row once its questions can be read.
            if name and name not in rows and (item.key or item.expected is None):
                rows[name] = [self._add_row(item)]
            for row in rows.get(name, ()):
                for question, (answer, probability, _) in columns.items():
                    text, share = _answer_of(record, question) if record and question in record.answers else ("", None)
                    self.table.set(row, answer, text)
                    self.table.set_raw(row, probability, "" if share is None else f"{share:.9f}".replace(".", mark))

    def rows(self) -> dict[str, list[int]]:
        """The rows' indexes, by name. A row may have been copied, so a name can have several."""
        rows = defaultdict(list)
        for row in self.table.body():
            if name := self.name(row):
                rows[name].append(row)
        return dict(rows)

    def has_labels(self, row: int, questions: Iterable[str]) -> bool:
        return any(self.table.get(row, self.columns(question).expected) for question in questions)

    def rename(self, row: int, name: str, questions: Iterable[str]) -> None:
        """Its answers to `questions` are cleared, since they are on record under its old name."""
        self.table.set(row, self.key_column, name)
        for column in (column for question in questions for column in self.columns(question)[:2]):
            if column is not None:
                self.table.set_raw(row, column, "")

    def _add_row(self, item: Item) -> int:
        """A new row starts with the line's own labels. Faulty ones are left for `eval` on the lines to report."""
        row = self.table.add_row()
        self.table.set(row, self.key_column, row_name(item.id, item.key))
        for question, given in item.expected.items() if isinstance(item.expected, dict) else ():
            with suppress(RequestError):
                if label := read_expected({question: given}, item.questions).get(question):
                    names = outcome_names(item.questions[question])
                    self.table.set(row, self._add_columns(question)[2], f" {SEPARATOR} ".join(names[i] for i in label))
        return row

    def _add_columns(self, question: str) -> tuple[int, int, int]:
        answer, probability, expected = (
            self.table.add_column(question + end) if column is None else column
            for column, end in zip(self.columns(question), ("", PROBABILITY, EXPECTED), strict=True)
        )
        self._columns[question] = Columns(answer, probability, expected)
        return answer, probability, expected

    def _decimal_mark(self, columns: Iterable[int]) -> str:
        """A spreadsheet that saved decimal commas would read our points as text, or as thousands."""
        cells = (self.table.get(row, column) for column in columns for row in self.table.body())
        marks = (found[0] for cell in cells if (found := re.search("[.,]", cell)))
        return next(marks, "," if self.table.delimiter == ";" else ".")


def record_name(record: Record) -> str:
    return _comparable(row_name(record.id, record.key))


def all_records(answers: Path) -> list[Record]:
    """The earlier answers, and then the present ones, which therefore win in a dictionary."""
    return [*read_records(unused_path(answers)), *read_records(answers)]


def find_answers(sheet: Sheet) -> list[Path]:
    """The files of answers in the folder that know the most rows of a sheet that was saved under another name."""
    names = sheet.rows().keys()
    if not names:
        return []
    candidates = [path for path in sorted(sheet.table.path.parent.glob("*.jsonl")) if _is_sheet_answers(path)]
    known = {path: len(names & {record_name(record) for record in read_records(path)}) for path in candidates}
    return [path for path, count in known.items() if count == max(known.values()) > 0]


def _is_sheet_answers(path: Path) -> bool:
    return path.name.lower().endswith((".csv.jsonl", ".tsv.jsonl")) and holds_answers(path)


def item_name(item: Item) -> str:
    return _comparable(row_name(item.id, item.key))


def _question_ids(items: Iterable[Item]) -> list[str]:
    return list(dict.fromkeys(name for item in items for name in item.questions))


def _answer_of(record: Record, question: str) -> tuple[str, float]:
    (outcome, probability), asked = likeliest(record.answers[question]), record.questions[question]
    return outcome_names(asked)[outcomes(asked).index(outcome)], probability


def _shows(text: str, record: Record, question: str) -> bool:
    """Whether a cell still holds this answer, in whatever form a spreadsheet saved it."""
    answer, asked = _answer_of(record, question)[0], record.questions[question]
    try:
        return text == answer.strip() or [outcome_names(asked)[each] for each in read_cell(text, asked)] == [answer]
    except RequestError:
        # It names no outcome, but a spreadsheet may have read the answer as a date in its own language.
        return any(char.isdigit() for char in answer) and any(char.isdigit() for char in text)


def _is_from_another_run(share: str, known: Sequence[Record], question: str) -> bool:
    """Whether a probability cell belongs to none of the `known` answers. A short one may be rounded, or typed."""
    if not known or not re.fullmatch(r"[01][.,][0-9]{6,}", share):
        return bool(share) and not known
    return all(abs(float(share.replace(",", ".")) - _answer_of(each, question)[1]) > 1e-6 for each in known)


def _comparable(name: str) -> str:
    """macOS and Windows spell the same file's name with other accents and slashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")
