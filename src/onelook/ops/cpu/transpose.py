"""Turns rows of float32 into columns, eight by eight."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onelook.ops.cpu.codegen import F32, emit, read, shuffle, write
from onelook.ops.cpu.launch import Pointer, routine
from onelook.ops.cpu.simd import ahead, get, put

SIDE = 8
_ROUNDS = (  # which rows meet, and the lanes of each result: one x86 instruction apiece
    (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
)
_ORDER = (0, 2, 1, 3, 4, 6, 5, 7)


@routine
def transpose(source: Pointer, source_row: int, rows: int, columns: int, target: Pointer, target_row: int) -> None:
    """`source_row` and `target_row` are the distances between rows.

    The target's rows are written in order. So `SIDE` rows can be turned into a panel that is narrower than that: what
    spills over from each of its rows is overwritten by the next, and only the last needs room behind it.
    """
    whole_rows, whole_columns = rows & -SIDE, columns & -SIDE
    for j in range(0, whole_columns, SIDE):
        for i in range(0, whole_rows, SIDE):
            _square(ahead(source, i * source_row + j), source_row, ahead(target, j * target_row + i), target_row)
    for j in range(0 if whole_rows < rows else whole_columns, columns):
        for i in range(whole_rows if j < whole_columns else 0, rows):
            put(target, j * target_row + i, get(source, i * source_row + j))


@intrinsic
def _square(_typing: Any, source: Any, _source_row: Any, _target: Any, _target_row: Any) -> Any:
    def build(builder: Any, start: Any, distance: Any, target: Any, target_distance: Any) -> None:
        kind = ir.VectorType(F32, SIDE)
        rows = [read(builder, start, builder.mul(distance, cgutils.intp_t(i)), kind) for i in range(SIDE)]
        for bit, *lanes in _ROUNDS:
            rows = [shuffle(builder, rows[i & ~bit], rows[i | bit], lanes[bool(i & bit)]) for i in range(SIDE)]
        for place, i in enumerate(_ORDER):
            write(builder, target, builder.mul(target_distance, cgutils.intp_t(place)), rows[i])

    floats = types.CPointer(types.float32)
    return emit(types.none, (floats, types.intp, floats, types.intp), build) if source == floats else None
