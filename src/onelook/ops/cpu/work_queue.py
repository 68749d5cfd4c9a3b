"""Threads take tasks as they become free, so a slow core, or a shared one, holds up none of the others."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from onelook.ops.cpu.codegen import emit
from onelook.ops.cpu.launch import Array, inlined
from onelook.ops.cpu.simd import row


def work_queue() -> Array:
    """The count of tasks that have been taken in one launch of a kernel."""
    return np.zeros(1, dtype=np.int64)


@inlined
def next_task(queue: Array) -> int:
    """The number of this thread's next task. Once all are taken, it is past the last."""
    task: int = _fetch_add(row(queue, ()), 1)
    return task


@inlined
def next_tasks(queue: Array, total: int, most: int, threads: int) -> tuple[int, int]:
    """The start and end of this thread's next few tasks. They get fewer towards the end, so threads finish together."""
    taken = row(queue, ())
    size = max(1, min(most, (total - _fetch_add(taken, 0)) // (4 * threads)))
    first = min(total, _fetch_add(taken, size))
    return first, min(total, first + size)


@intrinsic
def _fetch_add(_typing: Any, pointer: Any, _amount: Any) -> Any:
    return emit(types.int64, (pointer, types.int64), lambda builder, p, n: builder.atomic_rmw("add", p, n, "monotonic"))
