"""oneDNN's int8 products, with a scale for each token and each output, after `rotation`."""

from collections.abc import Sequence

import torch
from numba import float32, int32, prange
from torch import Tensor

from onelook.ops.cpu import rotation
from onelook.ops.cpu.hardware import LANES, has_onednn
from onelook.ops.cpu.launch import Array, Pointer, kernel, routine, workspace
from onelook.ops.cpu.simd import get, lane_peak, larger, load, magnitude, put, row, splat

ZERO = 128
"""Activations are unsigned: oneDNN's kernel for signed ones is thousands of times slower."""


class VnniMatrix:
    INPUT_MULTIPLE = 32

    @classmethod
    def is_exact(cls) -> bool:
        """Without VNNI, oneDNN's sums saturate at 16 bits. Its settings can turn VNNI off, so try the largest sums."""
        if not has_onednn("onednn.qlinear_prepack", "onednn.qlinear_pointwise"):
            return False
        spikes = torch.zeros((64, rotation.BLOCK))
        spikes[:, 0] = 1  # rotated, every value is the largest
        return all(torch.allclose(cls([spikes])(spikes[:rows]), torch.ones(()), atol=1e-3) for rows in (1, 64))

    def __init__(self, parts: Sequence[Tensor]) -> None:
        quantized = [_quantize(part if part.dtype == torch.bfloat16 else part.float()) for part in parts]
        values, scales = (torch.cat(column) for column in zip(*quantized, strict=True))
        self.packed = torch.ops.onednn.qlinear_prepack(values.bitwise_xor_(ZERO).view(torch.int8), None)
        self.scales = scales / rotation.block_size(values.shape[1])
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


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty(x.shape, dtype=torch.uint8), torch.empty(len(x))
    _quantize_rows(x, rotation.block_size(x.shape[1]), workspace(x.shape[1]), values, scales)
    return values, scales


@kernel
def _quantize_rows(x: Array, block: int, scratch: Array, values: Array, scales: Array) -> None:
    threads = len(scratch)
    for thread in prange(threads):
        for i in range(thread * len(x) // threads, (thread + 1) * len(x) // threads):
            scales[i] = _quantize_row(row(x, (i,)), x.shape[1], block, row(scratch, (thread,)), row(values, (i,)))


@routine
def _quantize_row(x: Pointer, size: int, block: int, rotated: Pointer, out: Pointer) -> float:
    rotation.rotate(x, size, block, rotated)
    peaks = splat(1e-30)
    for i in range(0, size, LANES):
        peaks = larger(peaks, magnitude(load(rotated, i)))
    peak: float = lane_peak(peaks) + rotation.taint(rotated, size, block)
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
