"""A sheet as the output of a run, while the user may be typing labels into it."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from onelook.batch.identity import RunningModel
from onelook.batch.items import Item, RequestSource, subject_of
from onelook.batch.records import Record, holds_answers, read_records
from onelook.batch.screenshots import Screenshots
from onelook.batch.sheet import Sheet, all_records, answers_path, check_names, find_answers, item_name, record_name


class SheetOutput:
    """Keeps a sheet in step with a run. Creating it checks that the run would overwrite nothing the user typed."""

    def __init__(self, path: Path, source: RequestSource, items: Sequence[Item]) -> None:
        self._path, self._answers, self._by_file = path, answers_path(path), isinstance(source, Screenshots)
        check_names(items)
        if holds_answers(path) and not self._answers.exists():
            # Release 0.1.0 wrote JSON lines under any name. They move only if they can be read.
            list(read_records(path, source))
            path.rename(self._answers)
        sheet = Sheet(path, self._by_file)
        originals = [] if self._answers.exists() else find_answers(sheet)
        self._original = originals[0] if len(originals) == 1 else None
        """The answers beside the sheet that this one is a copy of."""
        self._earlier = all_records(self._original or self._answers, source)
        sheet.check_answer_cells(self._earlier, items)

    def adopt_original(self, model: RunningModel) -> bool:
        """A sheet that was saved under another name goes on from its original's answers, if this model gave them."""
        if not self._original or any(model.difference(record.model) for record in read_records(self._original)):
            return False
        shutil.copyfile(self._original, self._answers)
        return True

    def follow_screenshots(self, items: Sequence[Item]) -> list[str]:
        """Give the row of each renamed or renumbered screenshot its new name, so that its labels stay with it.

        Call it before the answers are arranged, while they still say what each name stood for. It returns the labelled
        rows whose screenshot or text has changed, and has not turned up under another name.
        """
        sheet = Sheet(self._path, self._by_file)
        rows, now = sheet.rows(), {item_name(item): item for item in items if item.key}
        before = {name: each for each in self._earlier if each.answers and (name := record_name(each)) in rows}
        changed = [name for name in before if name in now and subject_of(before[name].key) != subject_of(now[name].key)]
        moves = self._moves(before, now, changed, rows.keys()) if self._by_file else {}
        taken = set(moves.values())
        moves |= {name: f"{name} (replaced)" for name in changed if name in taken and name not in moves}
        for old, new in moves.items():
            for row in rows[old]:
                sheet.rename(row, new, before[old].questions)
        if moves:
            sheet.table.save()
        return [
            moves.get(name, name)
            for name in changed
            if moves.get(name) not in taken and any(sheet.has_labels(row, before[name].questions) for row in rows[name])
        ]

    def _moves(
        self, before: Mapping[str, Record], now: Mapping[str, Item], changed: list[str], with_rows: Set[str]
    ) -> dict[str, str]:
        """Maps old names to new. A row moves only to a name that has no row, or whose own screenshot has left."""
        vacant = defaultdict(list)
        for name in [*changed, *(name for name in now if name not in with_rows)]:
            vacant[subject_of(now[name].key)].append(name)
        images = {name: record.source["image"] for name, record in before.items() if "image" in record.source}
        gone = [name for name, image in images.items() if name not in now and not (self._path.parent / image).exists()]
        return {name: names.pop(0) for name in changed + gone if (names := vacant[subject_of(before[name].key)])}

    def save(self, items: Sequence[Item]) -> None:
        """The sheet is read anew, since the user may have saved it while the model was at work."""
        records, sheet = all_records(self._answers), Sheet(self._path, self._by_file)
        sheet.check_answer_cells([*self._earlier, *records], items)
        sheet.update(items, records)
        sheet.table.save()
