"""Hands out the slots of recurrent state and the rows of the KV cache."""

from collections.abc import Iterable

import numpy as np

from onelook.model.state import State
from onelook.ops.batch import Indexes


class FreeList:
    """Freed numbers go out again before fresh ones, so that memory is touched no further than the peak needed."""

    def __init__(self) -> None:
        self.peak = 0
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return self.peak - len(self._free)

    def take(self, count: int) -> Indexes:
        keep = max(0, len(self._free) - count)
        numbers = self._free[keep:]
        del self._free[keep:]
        fresh = range(self.peak, self.peak + count - len(numbers))
        self.peak = fresh.stop
        return np.array([*numbers, *fresh], dtype=np.int64)

    def give(self, numbers: Iterable[int]) -> None:
        self._free += numbers


class Pools:
    """The model's `State`, and which of its slots and rows are free."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.slots, self.rows = FreeList(), FreeList()

    def reserve(self, slots: int, rows: int) -> None:
        """Make sure that this many more can be taken. Only this can run out of memory."""
        self.state.reserve(self.slots.used + slots, self.rows.used + rows)
