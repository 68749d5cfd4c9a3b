"""The labels in a sheet, joined with the full answers beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from onelook.batches.answer_file import unused_path
from onelook.batches.items import Failure, some
from onelook.batches.labels import Label, read_cell
from onelook.batches.records import Record, read_records
from onelook.batches.sheet import EXPECTED, Sheet, answers_path, record_name
from onelook.batches.table import cell_name, plain_title
from onelook.measure.dataset import Examples, Rereader, only_model, stored_example
from onelook.protocol.errors import RequestError, SetupError


def read_sheet(path: Path, stored: Path, is_own: bool, allowed: Sequence[Path]) -> Examples:
    """`is_own` says that the sheet shows the answers in `stored`, and not those of another run."""
    records = list(read_records(stored))
    if any(record.answers and not record.questions for record in records):
        raise SetupError(f"{stored} was not written beside a sheet: give `onelook batch` an output that ends in .csv")
    sheet = Sheet(path, by_file=any("image" in record.source for record in records))
    if is_own:
        sheet.check_answer_cells([*read_records(unused_path(stored)), *records])
    found = Examples(path, model=only_model(records, stored))
    if is_own and stored != answers_path(path):
        found.notes.append(f"The answers are those in {stored}.")
    questions = list(dict.fromkeys(question for record in records for question in record.questions))
    columns = {name: column for name in questions if (column := sheet.columns(name).expected) is not None}
    found.notes += _column_notes(sheet, questions, columns)
    by_name = {record_name(record): record for record in records}
    _read_rows(sheet, columns, by_name, found, Rereader(stored.parent, allowed))
    return found


def _column_notes(sheet: Sheet, questions: Sequence[str], columns: Mapping[str, int]) -> list[str]:
    """A renamed column's labels would otherwise be left out in silence."""
    table, notes = sheet.table, []
    if missing := [name + EXPECTED for name in questions if name not in columns]:
        notes.append(f"{table.path} has no column named {some(missing)}.")
    for column, title in enumerate(table.columns()):
        if plain_title(title).endswith(EXPECTED) and column not in columns.values():
            notes.append(f"{table.place(table.header, column)}: no question goes with {title!r}, so it is left out.")
    return notes


def _read_rows(
    sheet: Sheet, columns: Mapping[str, int], records: Mapping[str, Record], found: Examples, reread: Rereader
) -> None:
    """A row that appears twice counts once, and a faulty cell costs only its own label."""
    table = sheet.table
    first_rows: dict[str, int] = {}
    labels: dict[str, dict[str, tuple[Label, int]]] = {}
    # Rows share their question objects, and most cells repeat a few texts, so each pair is read once.
    read: dict[tuple[str, int], Label] = {}
    for row in table.body():
        name, record = sheet.name(row), records.get(sheet.name(row))
        cells = {question: text for question, column in columns.items() if (text := table.get(row, column))}
        if not (record and record.answers):
            if cells and table.rows[row] != table.rows[table.header]:  # joined sheets repeat the header
                reason = (
                    record.error if record else f"there is no answer about {name!r}" if name else "it names nothing"
                )
                found.failures.append(Failure(table.place(row, sheet.key_column), str(reason)))
                found.count += 1
            continue
        first_rows.setdefault(name, row)
        own = labels.setdefault(name, {})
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
    for name, row in first_rows.items():
        own_labels = {question: label for question, (label, _) in labels[name].items()}
        found.examples.append(stored_example(records[name], row + 1, f"row {row + 1}", own_labels, reread))
    found.count += len(first_rows)
