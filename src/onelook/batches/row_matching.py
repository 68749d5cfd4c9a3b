"""Which request each row of a sheet belongs to, after screenshots or lines were renamed, renumbered or changed.

It looks only at the rows and at the input as they are now, so it does not matter how earlier runs ended.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onelook.batches.items import subject_of


class Row(NamedTuple):
    name: str
    key: str
    """The key of the request that its labels are about, or nothing if that is not known."""


class RowMatching:
    """`keys` holds each name in the input with its key, which is empty while the request cannot be read.

    `still_exists(name)` tells a screenshot that is merely not listed in this run from one that has gone.
    """

    def __init__(
        self, rows: Sequence[Row], keys: Mapping[str, str], by_file: bool, still_exists: Callable[[str], bool]
    ) -> None:
        self.moved: dict[Row, str] = {}
        """The new name of each row whose screenshot or line has one."""
        self.changed: set[Row] = set()
        """Rows that go on with a screenshot or line that is not quite the one they were labelled for."""
        self.replaced: set[Row] = set()
        """Rows that must give up their name, since it now stands for something else."""
        self.superseded: set[Row] = set()
        """Rows whose line has left, while a new line asks about the same screenshot or text."""

        self._keys, self._by_file = keys, by_file
        matched = {row for row in rows if row.key and self._content(row.key) == self._content(keys.get(row.name, ""))}
        self._unmatched = [row for row in rows if row.key and row not in matched]
        self._taken = {row.name for row in matched}
        """The names that have found their row."""
        self._reused = {row.name for row in self._unmatched if row.name in keys} - self._taken
        """Names that have passed from one request to another, which is the sign of a renumbering."""
        self._move_unchanged(still_exists)
        self._move_edited()
        self._keep_or_replace()
        arrivals = set(self.moved.values())
        self.replaced |= {row for row in rows if not row.key and row.name in arrivals}

    def _content(self, key: str) -> str:
        """What a row stands for: a screenshot, whatever is asked about it, or a whole line, since lines share those."""
        return subject_of(key) if self._by_file else key

    def _move_unchanged(self, still_exists: Callable[[str], bool]) -> None:
        """Among identical screenshots, the rows and names that take part in a renumbering are paired first."""
        candidates = defaultdict[str, deque[str]](deque)
        for name in sorted(self._free_names(), key=lambda name: name not in self._reused):
            candidates[self._content(self._keys[name])].append(name)
        for row in sorted(self._unmatched, key=lambda row: row.name not in self._keys):
            names = candidates[self._content(row.key)]
            if names and (row.name in self._keys or names[0] in self._reused or not still_exists(row.name)):
                self._move(row, names.popleft())

    def _move_edited(self) -> None:
        """A line that was renumbered and edited at once is known by its screenshot or text, if no other has that.

        Under an id that is simply new, an edited line may well ask something else, which the labels would not answer.
        """
        rows = [] if self._by_file else self._remaining_rows()
        counts = Counter(subject_of(row.key) for row in rows)
        names, new_subjects = defaultdict[str, list[str]](list), set()
        for name in self._free_names():
            names[subject := subject_of(self._keys[name])].append(name)
            if name not in self._reused:
                new_subjects.add(subject)
        for row in rows:
            subject = subject_of(row.key)
            if len(names[subject]) == counts[subject] == 1 and self._reused & {row.name, *names[subject]}:
                self._move(row, names[subject][0])
                self.changed.add(row)
            elif row.name not in self._keys and subject in new_subjects:
                self.superseded.add(row)

    def _keep_or_replace(self) -> None:
        """A row stays with its name, as when a screenshot is retaken, unless there are signs that it is another's."""
        rows = self._remaining_rows()
        without_a_name = {subject_of(row.key) for row in rows}
        without_a_row = {subject_of(self._keys[name]) for name in self._free_names()}
        for row in rows:
            if key := self._keys.get(row.name):
                was, now = subject_of(row.key), subject_of(key)
                is_mixed_up = was != now and (was in without_a_row or now in without_a_name)
                (self.replaced if row.name in self._taken or is_mixed_up else self.changed).add(row)

    def _move(self, row: Row, name: str) -> None:
        self.moved[row] = name
        self._taken.add(name)

    def _remaining_rows(self) -> list[Row]:
        return [row for row in self._unmatched if row not in self.moved]

    def _free_names(self) -> list[str]:
        return [name for name, key in self._keys.items() if key and name not in self._taken]
