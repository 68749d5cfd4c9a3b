"""The labels in a sheet, joined with the full answers beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from onelook.batches.answer_cells import check_answer_cells
from onelook.batches.answer_file import unused_path
from onelook.batches.items import Failure, some, subject_of
from onelook.batches.labels import Label, read_cell
from onelook.batches.records import Record, read_records
from onelook.batches.sheet import EXPECTED, KEY_COLUMN, KeyCell, Sheet, answers_path, comparable_name
from onelook.batches.table import cell_name
from onelook.measure.dataset import Examples, Rereader, only_model, stored_example
from onelook.protocol.errors import RequestError, SetupError


class _RecordIndex:
    """Finds the record about a row's own screenshot or line, also if it was answered under another name."""

    def __init__(self, records: Sequence[Record], by_file: bool) -> None:
        answered = [record for record in records if record.answers]
        self._by_name = {comparable_name(record): record for record in records}
        self._by_key = {record.key: record for record in answered}
        self._by_screenshot = {subject_of(record.key): record for record in answered} if by_file else {}

    def find(self, name: str, cell: KeyCell) -> Record | str:
        """The record, or else why the row cannot be scored. Only a row without a key goes by its name alone."""
        named, key = self._by_name.get(name), cell.key
        if named and cell.stray_key and subject_of(cell.stray_key) != subject_of(named.key):
            return f"{name!r} was renamed here, or sorted without {KEY_COLUMN}: run `onelook batch` again"
        if named and named.answers and key in ("", named.key):
            return named
        reworded = named if named and named.answers and subject_of(named.key) == subject_of(key) else None
        if record := self._by_key.get(key) or reworded or self._by_screenshot.get(subject_of(key)):
            return record
        if named:
            return named.error or f"the answer about {name!r} is about another screenshot or text than this row"
        return f"there is no answer about {name!r}" if name else "it names nothing"


def read_sheet(path: Path, stored: Path, is_own: bool, allowed: Sequence[Path]) -> Examples:
    """`is_own` says that the sheet shows the answers in `stored`, and not those of another run."""
    records = list(read_records(stored))
    if any(record.answers and not record.questions for record in records):
        raise SetupError(f"{stored} was not written beside a sheet: give `onelook batch` an output that ends in .csv")
    by_file = any("image" in record.source for record in records)
    sheet = Sheet(path, by_file)
    if is_own:
        check_answer_cells(sheet, [*read_records(unused_path(stored)), *records])
    found = Examples(path, model=only_model(records, stored))
    if is_own and stored != answers_path(path):
        found.notes.append(f"The answers are those in {stored}.")
    questions = list(dict.fromkeys(question for record in records for question in record.questions))
    columns = {name: column for name in questions if (column := sheet.columns(name).expected) is not None}
    found.notes += _column_notes(sheet, questions, columns)
    _read_rows(sheet, columns, _RecordIndex(records, by_file), found, Rereader(stored.parent, allowed))
    return found


def _column_notes(sheet: Sheet, questions: Sequence[str], columns: Mapping[str, int]) -> list[str]:
    """A renamed column's labels would otherwise be left out in silence."""
    table, notes = sheet.table, []
    if missing := [name + EXPECTED for name in questions if name not in columns]:
        notes.append(f"{table.path} has no column named {some(missing)}.")
    for column in sheet.label_columns():
        if column not in columns.values():
            title = table.get(table.header, column)
            notes.append(f"{table.place(table.header, column)}: no question goes with {title!r}, so it is left out.")
    return notes


def _read_rows(
    sheet: Sheet, columns: Mapping[str, int], records: _RecordIndex, found: Examples, reread: Rereader
) -> None:
    """A row that appears twice counts once, and a faulty cell costs only its own label."""
    table = sheet.table
    first_rows: dict[tuple[str, str], tuple[int, Record]] = {}
    labels: dict[tuple[str, str], dict[str, tuple[Label, int]]] = {}
    # Rows share their question objects, and most cells repeat a few texts, so each pair is read once.
    read: dict[tuple[str, int], Label] = {}
    for row in table.body():
        name = sheet.name(row)
        record = records.find(name, sheet.key_cell(row))
        cells = {question: text for question, column in columns.items() if (text := table.get(row, column))}
        if isinstance(record, str):
            if cells and table.rows[row] != table.rows[table.header]:  # joined sheets repeat the header
                found.failures.append(Failure(table.place(row, sheet.name_column), record))
                found.count += 1
            continue
        first_rows.setdefault((name, record.key), (row, record))
        own = labels.setdefault((name, record.key), {})
        for question, text in cells.items():
            try:
                if question not in record.questions:
                    raise RequestError(f"{name!r} was not asked this question")
                asked = record.questions[question]
                if (label := read.get((text, id(asked)))) is None:
                    label = read[text, id(asked)] = read_cell(text, asked)
                other, other_row = own.setdefault(question, (label, row))
                if other != label:
                    raise RequestError(f"{name!r} has another label in {cell_name(other_row, columns[question])}")
            except RequestError as error:
                own.pop(question, None)
                found.failures.append(Failure(table.place(row, columns[question]), str(error)))
    for identity, (row, record) in first_rows.items():
        own_labels = {question: label for question, (label, _) in labels[identity].items()}
        found.examples.append(stored_example(record, row + 1, f"row {row + 1}", own_labels, reread))
    found.count += len(first_rows)
