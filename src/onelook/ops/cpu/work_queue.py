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


@intrinsic
def _fetch_add(_typing: Any, pointer: Any, _amount: Any) -> Any:
    return emit(types.int64, (pointer, types.int64), lambda builder, p, n: builder.atomic_rmw("add", p, n, "monotonic"))
