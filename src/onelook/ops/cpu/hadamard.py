"""The Hadamard transform that spreads outliers before a row is quantized to int8.

Weights and activations go through the same block-wise transform, which shares one large channel among up to `BLOCK`
others. It is orthogonal, so it leaves their product as it was.
"""

import math
from typing import Any

from llvmlite import ir
from numba import float32
from numba.extending import intrinsic

from onelook.ops.cpu.codegen import CONTRACT, emit, shuffle
from onelook.ops.cpu.launch import Pointer, routine
from onelook.ops.cpu.simd import LINE, load_line, put

BLOCK = 256


@routine
def hadamard(x: Pointer, size: int) -> None:
    """Transform in place, in blocks of the largest power of two that divides `size`, which is a multiple of `LINE`."""
    block = min(BLOCK, size & -size)
    for i in range(0, size, LINE):
        put(x, i, _across_lanes(load_line(x, i) * float32(1 / math.sqrt(block))))
    stride = LINE
    while stride < block:
        for pair in range(0, size // 2, LINE):
            i = pair + (pair & -stride)
            low, high = load_line(x, i), load_line(x, i + stride)
            put(x, i, low + high)
            put(x, i + stride, low - high)
        stride *= 2


@intrinsic
def _across_lanes(_typing: Any, vector: Any) -> Any:
    def build(builder: Any, x: Any) -> Any:
        for stride in (1 << bit for bit in range(LINE.bit_length() - 1)):
            signs = ir.Constant(x.type, [-1.0 if lane & stride else 1.0 for lane in range(LINE)])
            partners = shuffle(builder, x, x, [lane ^ stride for lane in range(LINE)])
            x = builder.fadd(builder.fmul(x, signs, flags=CONTRACT), partners, flags=CONTRACT)
        return x

    return emit(vector, (vector,), build)
