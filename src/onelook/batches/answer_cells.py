"""The cells of a sheet that show the model's answers: writing them, and noticing what a user has typed over them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from onelook.batches.items import Item, subject_of
from onelook.batches.labels import outcome_names, read_cell
from onelook.batches.records import Record
from onelook.batches.sheet import EXPECTED, Sheet, comparable_name, question_ids
from onelook.protocol.answers import Answer
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.outcomes import likeliest, outcomes
from onelook.protocol.questions import Question

# A spreadsheet may save a probability as 0,97, 97 % or 9.7E-01.
_NUMBER = re.compile(r"[.,]?\d[\d\s.,'’]*(?:e[-+]?\d+)?%?", re.IGNORECASE)


def write_answers(sheet: Sheet, rows: Sequence[tuple[int, Item]], records: Iterable[Record]) -> None:
    """Show each item's answers in its row, or nothing if it has none yet."""
    answers = {record.key: record.answers for record in records if record.answers}
    columns = {name: sheet.add_columns(name) for name in question_ids(item for _, item in rows)}
    mark = _decimal_mark(sheet, (probability for _, probability, _ in columns.values()))
    for row, item in rows:
        given = answers.get(item.key, {})
        for name, (answer, probability, _) in columns.items():
            text, share = _shown(given[name], item.questions[name]) if name in given else ("", None)
            sheet.table.set(row, answer, text)
            sheet.table.set_raw(row, probability, "" if share is None else f"{share:.9f}".replace(".", mark))


def check_answer_cells(sheet: Sheet, records: Iterable[Record], items: Sequence[Item] = ()) -> None:
    """Refuse a sheet in which a label was typed over an answer, where `eval` would miss it and a run overwrite it.

    `records` should include earlier answers: a sheet that was open during a run still shows those.
    """
    by_key, by_name = dict[str, Record](), defaultdict[str, list[Record]](list)
    for record in records:
        by_name[comparable_name(record)].append(record)
        if record.answers:
            by_key[record.key] = record
    to_write, names = question_ids(items), {comparable_name(item) for item in items}
    for row, name in sheet.named_rows():
        cell = sheet.key_cell(row)
        # The columns of questions that are no longer asked show earlier answers about the same screenshot.
        own = [record for record in by_name[name] if not cell.key or subject_of(record.key) == subject_of(cell.key)]
        if record_of_key := by_key.get(cell.key or cell.stray_key):
            own.append(record_of_key)
        asked = [question for record in own for question in record.questions]
        for question in dict.fromkeys([*asked, *(to_write if name in names else ())]):
            known = [
                (record.answers[question], record.questions[question])
                for record in own
                if question in record.answers and question in record.questions
            ]
            if (column := _typed_over(sheet, row, question, known)) is not None:
                raise SetupError(
                    f"{sheet.table.place(row, column)}: {sheet.table.get(row, column)[:60]!r} is not the model's "
                    f"answer. This column belongs to onelook: move a label to {question}{EXPECTED}, and clear the cell"
                )


def _typed_over(sheet: Sheet, row: int, question: str, known: Sequence[tuple[Answer, Question]]) -> int | None:
    """The question's answer or probability column, if its cell holds something that no run wrote there."""
    columns = sheet.columns(question)
    text, probability = sheet.table.get(row, columns.answer), sheet.table.get(row, columns.probability)
    if probability and not _NUMBER.fullmatch(probability):
        return columns.probability
    if not text or any(_still_shows(text, *each) for each in known):
        return None
    return None if _is_from_another_run(probability, [answer for answer, _ in known]) else columns.answer


def _shown(answer: Answer, question: Question) -> tuple[str, float]:
    outcome, probability = likeliest(answer)
    return outcome_names(question)[outcomes(question).index(outcome)], probability


def _still_shows(text: str, answer: Answer, question: Question) -> bool:
    """Whether a cell still holds this answer, in whatever form a spreadsheet saved it."""
    written, names = _shown(answer, question)[0], outcome_names(question)
    try:
        return text == written.strip() or [names[each] for each in read_cell(text, question)] == [written]
    except RequestError:
        # It names no outcome, but a spreadsheet may have read the answer as a date in its own language.
        return any(char.isdigit() for char in written) and any(char.isdigit() for char in text)


def _is_from_another_run(probability: str, known: Sequence[Answer]) -> bool:
    """Whether the text of a probability cell shows that a run wrote an answer which is not among the `known` ones."""
    if not known:
        return bool(probability)
    if not re.fullmatch(r"[01][.,][0-9]{6,}", probability):
        return False  # a short number may be a known one rounded, or typed
    return all(abs(float(probability.replace(",", ".")) - likeliest(answer)[1]) > 1e-6 for answer in known)


def _decimal_mark(sheet: Sheet, columns: Iterable[int]) -> str:
    """A spreadsheet that saved decimal commas would read our points as text, or as thousands."""
    cells = (sheet.table.get(row, column) for column in columns for row in sheet.table.body())
    marks = (found[0] for cell in cells if (found := re.search("[.,]", cell)))
    return next(marks, "," if sheet.table.delimiter == ";" else ".")
