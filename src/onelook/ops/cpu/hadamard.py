"""The Hadamard transform that spreads outliers before a row is quantized to int8.

Weights and activations go through the same block-wise transform, which shares one large channel among up to `BLOCK`
others. It is orthogonal, so it leaves their product as it was.
"""

import math
from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.extending import intrinsic

from onelook.ops.cpu.codegen import CONTRACT, broadcast, emit, read, shuffle, write
from onelook.ops.cpu.launch import Pointer, routine
from onelook.ops.cpu.simd import LINE, ahead, load_line, put

BLOCK = 256


@routine
def hadamard(x: Pointer, size: int) -> None:
    """Transform in place, in blocks of the largest power of two that divides `size`, which is a multiple of `LINE`."""
    block = min(BLOCK, size & -size)
    factor = float32(1 / math.sqrt(block))
    if block == BLOCK:
        for i in range(0, size, BLOCK):
            _whole_block(ahead(x, i), factor)
        return
    for i in range(0, size, LINE):
        _one_line(ahead(x, i), factor)
    stride = LINE
    while stride < block:
        for pair in range(0, size // 2, LINE):
            i = pair + (pair & -stride)
            low, high = load_line(x, i), load_line(x, i + stride)
            put(x, i, low + high)
            put(x, i + stride, low - high)
        stride *= 2


def _in_registers(size: int) -> Any:
    """An intrinsic that multiplies `size` floats by a factor and transforms them, with one load and store of each."""

    def build(builder: Any, x: Any, factor: Any) -> None:
        factors, places = broadcast(builder, factor, LINE), range(0, size, LINE)
        lines = {i: builder.fmul(read(builder, x, i, factors.type), factors, flags=CONTRACT) for i in places}
        for stride in (1 << bit for bit in range(size.bit_length() - 1)):
            lines = {i: _butterfly(builder, lines, i, stride) for i in places}
        for i, line in lines.items():
            write(builder, x, i, line)

    return intrinsic(lambda _typing, x, _factor: emit(types.none, (x, types.float32), build))


def _butterfly(builder: Any, lines: dict[int, Any], place: int, stride: int) -> Any:
    """The line at `place`, after values that are `stride` apart have become their sum and their difference."""
    own = lines[place]
    if stride >= LINE:
        return (builder.fsub if place & stride else builder.fadd)(lines[place ^ stride], own, flags=CONTRACT)
    signs = ir.Constant(own.type, [-1.0 if lane & stride else 1.0 for lane in range(LINE)])
    partners = shuffle(builder, own, own, [lane ^ stride for lane in range(LINE)])
    return builder.fadd(builder.fmul(own, signs, flags=CONTRACT), partners, flags=CONTRACT)


_one_line, _whole_block = _in_registers(LINE), _in_registers(BLOCK)
