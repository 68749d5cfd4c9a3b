"""Memory for large results. The system must zero fresh pages first, so those of a freed result are used again."""

import bisect
import functools
import math
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Allocator = Callable[..., Floats]
LARGE_FLOATS = 1 << 16
"""Below a quarter of a megabyte, the allocator reuses memory well enough by itself."""
ARENA_FLOATS = 1 << 27
"""Half a gigabyte holds the results of the largest image that is allowed by default. Only used pages take memory."""
_CACHE_LINE = 64
_LINE_FLOATS = _CACHE_LINE // 4


class _Arena:
    """The memory that results borrow. Each takes the lowest gap that fits, so few pages are ever used."""

    def __init__(self) -> None:
        self.memory = huge_pages(ARENA_FLOATS)
        self._loans: list[tuple[int, int, weakref.ref[Floats]]] = []
        """The start and end of each array that is out, in order. A loan ends when the array and its views are gone."""

    def lend(self, size: int) -> Floats:
        """If no gap is large enough, the array has memory of its own."""
        self._loans, start = [loan for loan in self._loans if loan[2]() is not None], 0
        for first, end, _ in self._loans:
            if start + size <= first:
                break
            start = end
        if start + size > len(self.memory):
            return huge_pages(size)
        lent = np.frombuffer(self.memory.data, np.float32, size, 4 * start)  # Its views keep it alive, not `memory`.
        bisect.insort(self._loans, (start, start + size + -size % _LINE_FLOATS, weakref.ref(lent)))
        return lent


class _ThreadMemory(threading.local):
    """Each engine's thread has its own, which is freed when the thread ends."""

    scratch: Floats = np.empty((0, 0), np.float32)

    @functools.cached_property
    def arena(self) -> _Arena:
        return _Arena()


_own = _ThreadMemory()


def huge_pages(*shape: int) -> Floats:
    """A fresh float32 array. On Linux, NumPy asks for huge pages for large ones, and PyTorch does not.

    It starts at a cache line. Starting it at a huge page would waste half of one at its end, for every weight.
    """
    raw = np.empty(4 * math.prod(shape) + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, np.float32, raw, -raw.ctypes.data % _CACHE_LINE)


def array(*shape: int) -> Floats:
    """As `np.empty`. The memory is used again once the array and all its views are gone."""
    size = math.prod(shape)
    return np.empty(shape, np.float32) if size < LARGE_FLOATS else _own.arena.lend(size).reshape(shape)


def scratch(rows: int, floats: int) -> Floats:
    """Rows that start at cache lines. Every call gives the same memory, so it is likely to be in the cache."""
    if len(_own.scratch) != rows or _own.scratch.shape[1] < floats:
        _own.scratch = huge_pages(rows, floats + -floats % _LINE_FLOATS)
    return _own.scratch[:, :floats]


def tensor(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """As `array`, in float32 or BF16."""
    size = math.prod(shape)
    if size < LARGE_FLOATS:
        return torch.empty(shape, dtype=dtype)
    if dtype == torch.float32:
        return torch.from_numpy(array(*shape))
    return torch.from_numpy(array(-(-size // 2))).view(dtype)[:size].view(shape)
