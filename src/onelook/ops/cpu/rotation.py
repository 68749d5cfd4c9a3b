"""The rotation that spreads outliers before a row is rounded to int8.

Weights and activations go through the same block-wise Hadamard transform, which shares one large channel among up to
`BLOCK` others. It leaves their product as it was, but for a factor of the block's size.
"""

from numba import float32

from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Pointer, inlined, routine
from onelook.ops.cpu.simd import get, hadamard, load, put

BLOCK = 256


def block_size(inputs: int) -> int:
    return min(BLOCK, inputs & -inputs)


@routine
def rotate(x: Pointer, size: int, block: int, out: Pointer) -> None:
    for i in range(0, size, LANES):
        put(out, i, hadamard(load(x, i)))
    stride = LANES
    while stride < block:
        for pair in range(0, size // 2, LANES):
            i = pair + (pair & -stride)
            low, high = load(out, i), load(out, i + stride)
            put(out, i, low + high)
            put(out, i + stride, low - high)
        stride *= 2


@inlined
def taint(rotated: Pointer, size: int, block: int) -> float:
    """Zero, or NaN if a value was not finite. Added to a row's scale, it keeps rounding from hiding that."""
    total: float = float32(0)
    for i in range(0, size, block):
        total += float32(0) * get(rotated, i)
    return total
