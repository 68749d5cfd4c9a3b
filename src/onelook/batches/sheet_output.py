"""A sheet as the output of a run, while the user may be typing labels into it."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from onelook.batches.answer_file import unused_path
from onelook.batches.identity import RunningModel
from onelook.batches.items import Item, RequestSource, subject_of
from onelook.batches.records import Record, holds_answers, read_records
from onelook.batches.screenshots import Screenshots
from onelook.batches.sheet import (
    Sheet,
    all_records,
    answers_path,
    check_names,
    find_answers,
    item_name,
    record_name,
    row_name,
)


class SheetOutput:
    """Keeps a sheet in step with a run. Creating it checks that the run would overwrite nothing the user typed."""

    def __init__(self, path: Path, source: RequestSource, items: Sequence[Item]) -> None:
        self._path, self._answers, self._by_file = path, answers_path(path), isinstance(source, Screenshots)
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
        self._present = list(read_records(answers, source))
        self._earlier = [*read_records(unused_path(answers)), *self._present]
        sheet.check_answer_cells(self._earlier, items)

    def adopt_original(self, model: RunningModel) -> bool:
        """A sheet that was saved under another name goes on from its original's answers, if this model gave them."""
        if not self._original or any(model.difference(record.model) for record in read_records(self._original)):
            return False
        shutil.copyfile(self._original, self._answers)
        return True

    def follow_renames(self, items: Sequence[Item]) -> list[str]:
        """Give the row of each renamed or renumbered screenshot or line its new name, so that its labels stay with it.

        Call it once, just before the arranged answers replace those that say what each name stood for. It returns the
        labelled rows whose screenshot or text has changed, and has not turned up under another name.
        """
        sheet = Sheet(self._path, self._by_file)
        rows, now = sheet.rows(), {item_name(item): item for item in items if item.key}
        # An unused answer keeps the name that it had when it was set aside, and its row may have moved since then.
        present = {name: each for each in self._present if each.key and (name := record_name(each)) in rows}
        moves = self._moves(present, now, self._gone(present, items), rows.keys())
        taken = set(moves.values())
        in_the_way = [name for name in present if name in taken and name not in moves]
        moves |= {name: f"{name} (replaced)" for name in in_the_way}
        for old, new in moves.items():
            for row in rows[old]:
                sheet.rename(row, row_name(now[new].id, now[new].key) if new in now else new, present[old].questions)
        if moves:
            sheet.table.save()
        before = {
            name: each for each in self._earlier if each.answers and (name := record_name(each)) in rows
        } | present
        changed = [name for name in before if name in now and subject_of(before[name].key) != subject_of(now[name].key)]
        return [
            moves.get(name, name)
            for name in dict.fromkeys(changed + in_the_way)
            if moves.get(name) not in taken and any(sheet.has_labels(row, before[name].questions) for row in rows[name])
        ]

    def _moves(
        self, before: Mapping[str, Record], now: Mapping[str, Item], gone: list[str], with_rows: Set[str]
    ) -> dict[str, str]:
        """Maps old names to new. A row moves only to a name that has no row, or whose own content has left."""
        was = {name: self._content(record.key) for name, record in before.items()}
        changed = [name for name in before if name in now and was[name] != self._content(now[name].key)]
        vacant = defaultdict(list)
        for name in [*changed, *(name for name in now if name not in with_rows)]:
            vacant[self._content(now[name].key)].append(name)
        return {name: names.pop(0) for name in changed + gone if (names := vacant[was[name]])}

    def _content(self, key: str) -> str:
        """What a row stands for: a screenshot, or a line's whole request, since lines may share a screenshot."""
        return subject_of(key) if self._by_file else key

    def _gone(self, before: Mapping[str, Record], items: Sequence[Item]) -> list[str]:
        """The names that have left the input. A screenshot that is merely not listed in this run has not."""
        listed = {item_name(item) for item in items}
        images = {name: record.source.get("image") for name, record in before.items() if name not in listed}
        if self._by_file:
            return [name for name, image in images.items() if image and not (self._path.parent / image).exists()]
        return [name for name, image in images.items() if not image]

    def save(self, items: Sequence[Item]) -> None:
        """The sheet is read anew, since the user may have saved it while the model was at work."""
        records, sheet = all_records(self._answers), Sheet(self._path, self._by_file)
        sheet.check_answer_cells([*self._earlier, *records], items)
        sheet.update(items, records)
        sheet.table.save()
