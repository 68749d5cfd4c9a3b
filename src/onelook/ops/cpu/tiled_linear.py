"""The linear layer in int16 and int8, on our own tiles.

Trained models have input channels that are thousands of times larger than the rest, with small weights behind them.
One scale for a block of channels would round the rest away. So each column of the weights is divided by its own root
mean square, and the tokens' channel is multiplied by it. That leaves the product as it was, and makes the rounding
error a fixed share of the result, however the model has spread its scales between activations and weights.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from onelook.ops.cpu import buffers, matmul, tokens
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, as_array, workspace
from onelook.ops.cpu.matvec import PREFERS_MATVEC
from onelook.ops.cpu.quantize import scratch_for, words_for
from onelook.ops.cpu.simd import LINE
from onelook.ops.cpu.tile import ROWS, Tile, panel_size
from onelook.ops.cpu.work_queue import work_queue
from onelook.ops.interface import Lora, Loras, Norm

UNPACKED_BYTES = 8 << 20
"""How much of a weight that is not packed yet is quantized at a time. It should stay in the last-level cache."""
_SUM_SHARES = 16
"""Columns are summed in this many parts whatever the number of threads, so that the rounding is always the same."""
_NO_VECTOR, _NO_MATRIX = np.empty(0, np.float32), np.empty((0, 0), np.float32)


class _PackedLora(NamedTuple):
    down: Array
    """The parts' `down` matrices together, as `[panels, inputs, LINE]`."""
    up: Array
    """The parts' `up` matrices together, as `[panels, highest rank, LANES]`."""
    places: Array
    """Where each panel's columns and ranks lie, as `matmul` describes."""
    scratch_size: int
    """How many floats a thread needs for a product with this LoRA."""


class TiledLinear:
    """Takes and gives float32. Until `pack`, it quantizes the stored weights for each product, to the same integers."""

    def __init__(self, tile: Tile, parts: Sequence[Tensor], bias: Tensor | None, loras: Loras) -> None:
        self.tile, self.sizes, self.inputs = tile, [len(part) for part in parts], parts[0].shape[1]
        self.words = words_for(tile.element, self.inputs)
        self.blocks, self.depth = -(-self.words // tile.element.block), min(self.words, tile.element.block)
        self.outputs, self.left_size = sum(self.sizes), panel_size(tile.left, self.depth)
        self.first_panels = np.cumsum([0, *(-(-size // LANES) for size in self.sizes)]).tolist()
        """Each part starts a new panel. The last entry is the number of panels."""
        biases = (torch.zeros(self.outputs, dtype=torch.float32) if bias is None else bias.float()).split(self.sizes)
        self.bias = np.concatenate([_panels(own[:, None], LANES)[:, 0] for own in biases])
        self.loras = {name: self._pack_lora(own) for name, own in loras.items()}
        self.no_lora = self._pack_lora([None] * len(parts))

        self.stored = [as_array(part.float() if part.dtype == torch.float16 else part) for part in parts]
        self.packed: Array = None
        # Int8 is packed at once, since it is chosen to save memory. So is float16, which had to be copied to float32.
        if tile.element.per_word == 4 or any(part.dtype == torch.float16 for part in parts):
            self.pack()

    @cached_property
    def column_scales(self) -> Array:
        """They are found at the first use, which reads the weights anyway."""
        squares = np.zeros((_SUM_SHARES, self.inputs), np.float32)
        for weight in self.stored:
            matmul.column_squares(weight, squares)
        return np.sqrt(squares.sum(0) / self.outputs + np.float32(1e-30))

    def pack(self) -> None:
        if self.packed is None:
            packed = self._empty_panels(self.first_panels[-1], buffers.huge_pages)
            for weight, (first, end) in zip(self.stored, pairwise(self.first_panels), strict=True):
                self._quantize(weight, packed[first:end])
            self.packed, self.stored = packed, []

    def __call__(self, x: Tensor, adapter: str | None = None) -> Tensor:
        return self.after(tokens.PLAIN, x, adapter)

    def after(
        self, step: int, x: Tensor, adapter: str | None, update: Tensor | None = None, norm: Norm | None = None
    ) -> Tensor:
        """The product with what a `step` like `tokens.GELU` makes of `x`. `ADD_NORM` needs the last two arguments."""
        rows, other = as_array(x), _NO_MATRIX if update is None else update
        tile, count, tiles = self.tile, len(rows), -(-len(rows) // ROWS)
        out = buffers.array(tiles * ROWS, self.outputs)
        if not count:
            return torch.from_numpy(out)
        down, up, places, scratch_size = self.loras.get(adapter or "", self.no_lora)
        left = buffers.array(self.blocks, tiles, self.left_size)
        low_rank = buffers.array(tiles, len(down) * LINE * ROWS)
        if step == tokens.SWIGLU:
            rows, other = rows[:, : self.inputs], rows[:, self.inputs :]
        scale, bias, eps = norm or (_NO_VECTOR, None, 0.0)
        inputs = rows, other, scale, _NO_VECTOR if bias is None else bias, eps, self.column_scales, down
        scratch = workspace(scratch_size)
        tokens.quantize_tokens(tile, step, *inputs, work_queue(), scratch, left, low_rank)
        for own, weights in self._pieces() if self.packed is None else [(slice(None), self.packed)]:
            start = self.bias[own], low_rank, up[own], places[own]
            matmul.matmul(tile, left, weights, self.words, *start, count, PREFERS_MATVEC, work_queue(), scratch, out)
        return torch.from_numpy(out[:count])

    def _pieces(self) -> Iterator[tuple[slice, Array]]:
        """Quantizes the stored weights a few panels at a time. Each piece overwrites the one before."""
        most = min(self.first_panels[-1], max(1, UNPACKED_BYTES // (4 * self.words * LANES)))
        memory = self._empty_panels(most, buffers.array)
        for weight, (part_start, part_end) in zip(self.stored, pairwise(self.first_panels), strict=True):
            for first in range(part_start, part_end, most):
                end = min(part_end, first + most)
                self._quantize(weight[(first - part_start) * LANES :], memory[: end - first])
                yield slice(first, end), memory[: end - first]

    def _empty_panels(self, count: int, allocate: buffers.Allocator) -> Array:
        """The last block may be shorter than the others. The next panel starts right after it, so nothing is wasted."""
        panel = self.tile.right
        whole, last = panel_size(panel, self.depth), panel_size(panel, self.words - (self.blocks - 1) * self.depth)
        memory = allocate(count, (self.blocks - 1) * whole + last)
        return as_strided(memory, (count, self.blocks, whole), (memory.strides[0], 4 * whole, 4))

    def _quantize(self, weight: Array, out: Array) -> None:
        scratch = workspace(scratch_for(self.tile.right, self.depth * self.tile.element.per_word))
        matmul.pack_weights(self.tile, weight, 1 / self.column_scales, work_queue(), scratch, out)

    def _pack_lora(self, loras: Sequence[Lora | None]) -> _PackedLora:
        ranks = [len(lora.down) if lora else 0 for lora in loras]
        up = buffers.huge_pages(self.first_panels[-1], max(ranks), LANES)
        places = np.empty((len(up), 4), np.int64)
        for part, (lora, size, rank) in enumerate(zip(loras, self.sizes, ranks, strict=True)):
            own, columns = slice(*self.first_panels[part : part + 2]), np.arange(0, size, LANES)
            places[own, 0], places[own, 1] = sum(self.sizes[:part]) + columns, np.minimum(LANES, size - columns)
            places[own, 2:] = sum(ranks[:part]), rank
            if lora:
                up[own, :rank] = _panels(lora.up, LANES)
        down = buffers.huge_pages(-(-sum(ranks) // LINE), self.inputs, LINE)
        if any(ranks):
            down[:] = _panels(torch.cat([lora.down for lora in loras if lora]), LINE)
        return _PackedLora(down, up, places, max(tokens.scratch_size(self.tile, len(down) * LINE), matmul.SCRATCH_SIZE))


def _panels(matrix: Tensor, width: int) -> Array:
    """`[outputs, depth]` as float32 panels: `[panels, depth, width]`. The result is not contiguous."""
    values = matrix.numpy()
    if len(values) % width:
        values = np.pad(values, ((0, -len(values) % width), (0, 0)))
    return values.reshape(-1, width, values.shape[1]).transpose(0, 2, 1)
