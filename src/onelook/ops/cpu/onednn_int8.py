"""The int8 linear layer for CPUs with AMX, whose matrix units only oneDNN reaches.

Each token and each output has one scale, after the same Hadamard transform as in our own int8.
"""

from collections.abc import Sequence

import torch
from numba import float32, int32, prange
from torch import Tensor

from onelook.ops.cpu.elementwise import copy_row
from onelook.ops.cpu.hadamard import BLOCK, hadamard
from onelook.ops.cpu.hardware import has_onednn
from onelook.ops.cpu.launch import Array, Pointer, kernel, routine, workspace
from onelook.ops.cpu.onednn import bound_compiled_shapes
from onelook.ops.cpu.simd import LINE, get, lane_max, lane_sum, load_line, magnitude, maximum, put, row, splat_line
from onelook.ops.interface import NO_LORAS, Loras
from onelook.ops.plain_linear import PlainLinear

ZERO = 128
"""Activations are unsigned: oneDNN's kernel for signed ones is thousands of times slower."""


class OneDnnInt8Linear(PlainLinear):
    """It takes no bias, and its number of inputs must be a multiple of `LINE`."""

    @classmethod
    def is_exact(cls) -> bool:
        """Without VNNI, oneDNN's sums saturate at 16 bits. Its settings can turn VNNI off, so try the largest sums."""
        if not has_onednn("onednn.qlinear_prepack", "onednn.qlinear_pointwise"):
            return False
        spikes = torch.zeros((64, BLOCK), dtype=torch.float32)
        spikes[:, 0] = 1  # After the transform, every value is the largest.
        layer = cls(torch.float32, [spikes], None, NO_LORAS)
        return all(bool((layer(spikes[:rows]) - 1).abs().max() < 1e-3) for rows in (1, 64))

    def __init__(self, dtype: torch.dtype, parts: Sequence[Tensor], bias: Tensor | None, loras: Loras) -> None:
        bound_compiled_shapes()
        super().__init__(parts, bias, loras, torch.device("cpu"), dtype)
        quantized = [_quantize(part if part.dtype == torch.bfloat16 else part.float()) for part in parts]
        values, scales = (torch.cat(column) for column in zip(*quantized, strict=True))
        self.packed = torch.ops.onednn.qlinear_prepack(values.bitwise_xor_(ZERO).view(torch.int8), None)
        self.parts, self.scales = [], scales
        self.zeros = torch.zeros(len(scales), dtype=torch.long)

    def base(self, x: Tensor) -> Tensor:
        values, scales = _quantize(x)
        weights = self.packed, self.scales, self.zeros
        out: Tensor = torch.ops.onednn.qlinear_pointwise(
            values, 1.0, ZERO, *weights, None, 1.0, 0, x.dtype, "none", [], ""
        )
        _scale_rows(out, scales)
        return out


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty(x.shape, dtype=torch.uint8), torch.empty(len(x), dtype=torch.float32)
    _quantize_rows(x, workspace(x.shape[1]), values, scales)
    return values, scales


@kernel
def _quantize_rows(x: Array, scratch: Array, values: Array, scales: Array) -> None:
    threads = len(scratch)
    for thread in prange(threads):
        for i in range(thread * len(x) // threads, (thread + 1) * len(x) // threads):
            scales[i] = _quantize_row(row(x, (i,)), x.shape[1], row(scratch, (thread,)), row(values, (i,)))


@routine
def _quantize_row(x: Pointer, size: int, rotated: Pointer, out: Pointer) -> float:
    copy_row(x, size, rotated)
    hadamard(rotated, size)
    peaks = taint = splat_line(1e-30)
    for i in range(0, size, LINE):
        peaks, taint = maximum(peaks, magnitude(load_line(rotated, i))), taint + load_line(rotated, i) * 0
    peak: float = lane_max(peaks) + lane_sum(taint)  # NaN if a value was not finite, which rounding must not hide.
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
