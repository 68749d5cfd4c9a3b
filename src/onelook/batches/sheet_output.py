"""A sheet as the output of a run, while the user may be typing labels into it."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from onelook.batches.answer_cells import check_answer_cells, write_answers
from onelook.batches.answer_file import unused_path
from onelook.batches.copied_labels import copy_labels
from onelook.batches.files import replacing
from onelook.batches.identity import RunningModel
from onelook.batches.items import Item, RequestSource, some
from onelook.batches.records import Record, holds_answers, read_records
from onelook.batches.row_matching import Row, RowMatching
from onelook.batches.screenshots import Screenshots
from onelook.batches.sheet import (
    KeyCell,
    Sheet,
    answers_path,
    check_names,
    comparable_name,
    find_answers,
    question_ids,
    written_name,
)


class SheetOutput:
    """Keeps a sheet in step with a run. Creating it checks that the run would overwrite nothing the user typed."""

    def __init__(self, path: Path, source: RequestSource, items: Sequence[Item], note: Callable[[str], None]) -> None:
        self._path, self._answers, self._note = path, answers_path(path), note
        self._by_file = isinstance(source, Screenshots)
        check_names(items)
        if holds_answers(path) and not self._answers.exists():
            # Release 0.1.0 wrote JSON lines under any name. They move only if they can be read.
            list(read_records(path, source, to_rewrite=True))
            path.rename(self._answers)
        sheet = Sheet(path, self._by_file)
        originals = [] if self._answers.exists() else find_answers(sheet)
        self._original = originals[0] if len(originals) == 1 else None
        """The answers beside the sheet that this one is a copy of."""
        answers = self._original or self._answers
        present = list(read_records(answers, source))
        self._earlier = [*read_records(unused_path(answers)), *present]
        self._earlier_keys = {comparable_name(record): record.key for record in present}
        """What each name stood for in the last run. It serves a sheet whose key column has been deleted."""
        sheet.check_key_cells()
        check_answer_cells(sheet, self._earlier, items)

    def adopt_original(self, model: RunningModel) -> bool:
        """A sheet that was saved under another name goes on from its original's answers, if this model gave them."""
        if not self._original or any(model.difference(record.model) for record in read_records(self._original)):
            return False
        with replacing(self._answers) as copy, self._original.open("rb") as original:
            shutil.copyfileobj(original, copy)
        return True

    def save(self, items: Sequence[Item], records: Sequence[Record]) -> dict[str, str]:
        """Give each item a row with its answers, in one write. Returns the names of all other rows, by their keys.

        The sheet and its names are checked anew, since the user may have saved it or the input during the run.
        """
        sheet = Sheet(self._path, self._by_file)
        check_names(items)
        sheet.check_key_cells()
        check_answer_cells(sheet, [*self._earlier, *records], items)
        named = {name: item for item in items if (name := comparable_name(item))}
        for question in question_ids(items):
            sheet.add_columns(question)  # before the key column, which comes last in a new sheet
        self._follow_renames(sheet, named)
        has_row = {name for _, name in sheet.named_rows()}
        for name, item in named.items():
            if name not in has_row:
                sheet.table.set(sheet.table.add_row(), sheet.name_column, written_name(item))
        rows = sheet.named_rows()
        listed = [(row, named[name]) for row, name in rows if name in named]
        write_answers(sheet, listed, records)
        conflicts = [cell for row, item in listed if item.key for cell in copy_labels(sheet, row, item)]
        self._note_all("These cells keep what was typed in them, though their lines have other labels", conflicts)
        sheet.table.save()
        return {key: name for row, name in rows if name not in named and (key := sheet.key_cell(row).key)}

    def _follow_renames(self, sheet: Sheet, named: Mapping[str, Item]) -> None:
        """Rename the rows whose screenshots or lines have other names now, and name those whose labels are in doubt."""
        fallback = self._earlier_keys if sheet.key_column is None else {}
        rows = defaultdict[Row, list[int]](list)
        for index, name in sheet.named_rows():
            if key := fallback.get(name):
                sheet.set_key_cell(index, KeyCell(key))
            rows[Row(name, sheet.key_cell(index).key)].append(index)
        keys = {name: item.key for name, item in named.items()}
        matching = RowMatching(list(rows), keys, self._by_file, self._is_screenshot)
        new_names = {row: written_name(named[name]) for row, name in matching.moved.items()}
        new_names |= {row: f"{row.name} (replaced)" for row in matching.replaced}
        for row, name in new_names.items():
            for index in rows[row]:
                sheet.rename(index, name)
        columns = sheet.label_columns()
        for heading, doubtful in (
            ("Check the labels of what has changed since it was labelled", matching.changed),
            ("These labels stay with a screenshot or line that has left", matching.replaced | matching.superseded),
        ):
            indexes = sorted(index for row in doubtful for index in rows[row])
            labelled = [index for index in indexes if any(sheet.table.get(index, column) for column in columns)]
            self._note_all(heading, [sheet.name(index) for index in labelled])

    def _is_screenshot(self, name: str) -> bool:
        return self._by_file and (self._path.parent / name).exists()

    def _note_all(self, heading: str, names: Sequence[str]) -> None:
        if names:
            self._note(f"{heading} ({len(names):,}): {some(names)}")
