"""Threads take work as they become free, so a slow core, or a shared one, holds up none of the others."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from onelook.ops.cpu.codegen import emit
from onelook.ops.cpu.launch import Array, Pointer, inlined
from onelook.ops.cpu.simd import row


def counter() -> Array:
    """How much of one launch's work has been taken."""
    return np.zeros(1, dtype=np.int64)


@inlined
def take(taken: Array, total: int, most: int, threads: int) -> tuple[int, int]:
    """The start and end of this thread's next share, which is empty when all is taken. The last shares are smaller."""
    count: Pointer = row(taken, ())
    size = min(most, max(most // 4, (total - _fetch_add(count, 0)) // (threads + 1)) + 1)
    first = min(total, _fetch_add(count, size))
    return first, min(total, first + size)


@inlined
def take_one(taken: Array) -> int:
    """The number of this thread's next task."""
    task: int = _fetch_add(row(taken, ()), 1)
    return task


@intrinsic
def _fetch_add(_typing: Any, pointer: Any, _amount: Any) -> Any:
    return emit(types.int64, (pointer, types.int64), lambda builder, p, n: builder.atomic_rmw("add", p, n, "monotonic"))
