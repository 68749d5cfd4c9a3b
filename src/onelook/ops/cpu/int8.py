"""Int8 products: a scale for each token and each output, after a rotation that spreads outliers.

Weights and activations go through the same block-wise Hadamard transform, which leaves their product as it was and
shares one large channel among up to `BLOCK` others.
"""

from collections.abc import Sequence

import torch
from numba import float32, int32, prange
from torch import Tensor

from onelook.ops.cpu.hardware import has_onednn
from onelook.ops.cpu.launch import Array, Pointer, kernel, routine, workspace
from onelook.ops.cpu.simd import LANES, get, hadamard, larger, load, put, row, splat

BLOCK = 256
ZERO = 128
"""Activations are unsigned: oneDNN's kernel for signed ones is thousands of times slower."""


def is_exact() -> bool:
    """Whether int8 sums are right here. Without VNNI they saturate at 16 bits, so try the largest ones."""
    if not has_onednn("onednn.qlinear_prepack", "onednn.qlinear_pointwise"):
        return False
    spikes = torch.zeros((64, BLOCK))
    spikes[:, 0] = 1  # rotated, every value is the largest
    return all(torch.allclose(Int8Matrix([spikes])(spikes[:rows]), torch.ones(()), atol=1e-3) for rows in (1, 64))


def can_quantize(inputs: int) -> bool:
    return inputs % 32 == 0


class Int8Matrix:
    def __init__(self, parts: Sequence[Tensor]) -> None:
        quantized = [_quantize(part if part.dtype == torch.bfloat16 else part.float()) for part in parts]
        values, scales = (torch.cat(column) for column in zip(*quantized, strict=True))
        self.packed = torch.ops.onednn.qlinear_prepack(values.bitwise_xor_(ZERO).view(torch.int8), None)
        self.scales = scales / _block(values.shape[1])  # the two transforms together scale by the block's size
        self.zeros = torch.zeros(len(scales), dtype=torch.long)

    def __call__(self, x: Tensor) -> Tensor:
        values, scales = _quantize(x)
        weights = self.packed, self.scales, self.zeros
        out: Tensor = torch.ops.onednn.qlinear_pointwise(
            values, 1.0, ZERO, *weights, None, 1.0, 0, x.dtype, "none", [], ""
        )
        _scale_rows(out, scales)
        return out

    def pack(self) -> None:
        """The weights were packed as they were quantized."""


def _block(size: int) -> int:
    return min(BLOCK, size & -size)


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty(x.shape, dtype=torch.uint8), torch.empty(len(x))
    _quantize_rows(x, _block(x.shape[1]), workspace(x.shape[1] + LANES), values, scales)
    return values, scales


@kernel
def _quantize_rows(x: Array, block: int, scratch: Array, values: Array, scales: Array) -> None:
    threads = len(scratch)
    for thread in prange(threads):
        for i in range(thread * len(x) // threads, (thread + 1) * len(x) // threads):
            scales[i] = _quantize_row(row(x, (i,)), x.shape[1], block, row(scratch, (thread,)), row(values, (i,)))


@routine
def _quantize_row(x: Pointer, size: int, block: int, rotated: Pointer, out: Pointer) -> float:
    peaks = splat(1e-30)
    for start in range(0, size, block):
        for i in range(start, start + block, LANES):
            put(rotated, i, hadamard(load(x, i)))
        stride = LANES
        while stride < block:
            for i in range(start, start + block, LANES):
                if not i & stride:
                    low, high = load(rotated, i), load(rotated, i + stride)
                    put(rotated, i, low + high)
                    put(rotated, i + stride, low - high)
            stride *= 2
        for i in range(start, start + block, LANES):
            peaks = larger(peaks, larger(load(rotated, i), splat(0) - load(rotated, i)))
    put(rotated, size, peaks)
    peak: float = float32(0)
    for lane in range(LANES):
        peak = max(peak, get(rotated, size + lane))
    steps = float32(127) / peak
    for i in range(size):
        out[i] = int32(get(rotated, i) * steps + float32(ZERO + 0.5))
    return peak / 127


@kernel
def _scale_rows(x: Array, scales: Array) -> None:
    for token in prange(len(x)):
        values, scale = row(x, (token,)), scales[token]
        for i in range(x.shape[1]):
            put(values, i, get(values, i) * scale)
