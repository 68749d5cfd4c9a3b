"""The linear layer in int16 and int8, on our own tiles.

Trained models have input channels that are thousands of times larger than the rest, with small weights behind them.
One scale for a block of channels would round the rest away. So each column of the weights is divided by its own root
mean square, and the tokens' channel is multiplied by it. That leaves the product as it was, and makes the rounding
error a fixed share of the result, however the model has spread its scales between activations and weights.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor
from torch.nn import functional

from onelook.ops.cpu import buffers, matmul
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, as_array, workspace
from onelook.ops.cpu.quantize import scratch_for, words_for
from onelook.ops.cpu.simd import LINE
from onelook.ops.cpu.tile import ROWS, Tile, panel_size
from onelook.ops.cpu.transpose import SIDE
from onelook.ops.cpu.work_queue import work_queue
from onelook.ops.interface import Lora, Loras, Norm

UNPACKED_BYTES = 8 << 20
"""How much of a weight that is not packed yet is quantized at a time. It should stay in the last-level cache."""
_SUM_SHARES = 16
"""Columns are summed in this many parts whatever the number of threads, so that the rounding is always the same."""
_NO_VECTOR, _NO_MATRIX, _NO_PANELS = (np.empty((0,) * dimensions, np.float32) for dimensions in (1, 2, 3))


class _PackedLora(NamedTuple):
    down: Array
    """The parts' `down` matrices together, as `[panels, inputs, LINE]`."""
    ups: list[Array]
    """Each part's `up` matrix as `[panels, rank, LANES]`, with a rank of zero if it has none."""


class TiledLinear:
    """Takes and gives float32. Until `pack`, it quantizes the stored weights for each product, to the same integers."""

    def __init__(self, tile: Tile, parts: Sequence[Tensor], bias: Tensor | None, loras: Loras) -> None:
        self.tile, self.sizes, self.inputs = tile, [len(part) for part in parts], parts[0].shape[1]
        self.words = words_for(tile.element, self.inputs)
        self.blocks, self.depth = -(-self.words // tile.element.block), min(self.words, tile.element.block)
        biases = (torch.zeros(sum(self.sizes), dtype=torch.float32) if bias is None else bias.float()).split(self.sizes)
        self.biases = [functional.pad(own, (0, -len(own) % LANES)).numpy() for own in biases]
        self.loras = {name: _pack_lora(own) for name, own in loras.items()}
        self.no_lora = _PackedLora(_NO_PANELS, [_NO_PANELS] * len(parts))

        self.stored = [as_array(part.float() if part.dtype == torch.float16 else part) for part in parts]
        self.packed: list[Array] = []
        # Int8 is packed at once, since it is chosen to save memory. So is float16, which had to be copied to float32.
        if tile.element.per_word == 4 or any(part.dtype == torch.float16 for part in parts):
            self.pack()

    @cached_property
    def column_scales(self) -> Array:
        """They are found at the first use, which reads the weights anyway."""
        squares = np.zeros((_SUM_SHARES, self.inputs), np.float32)
        for weight in self.stored:
            matmul.column_squares(weight, squares)
        return np.sqrt(squares.sum(0) / sum(self.sizes) + np.float32(1e-30))

    def pack(self) -> None:
        if not self.packed:
            self.packed = [self._quantized(weight, buffers.huge_pages) for weight in self.stored]
            self.stored = []

    def __call__(self, x: Tensor, adapter: str | None = None) -> Tensor:
        return self.after(matmul.PLAIN, x, adapter)

    def after(
        self, step: int, x: Tensor, adapter: str | None, update: Tensor | None = None, norm: Norm | None = None
    ) -> Tensor:
        """The product with what `step`, one of `matmul`'s, makes of `x`. `ADD_NORM` needs the last two arguments."""
        tile, count, tiles = self.tile, len(x), -(-len(x) // ROWS)
        out = buffers.array(tiles * ROWS, sum(self.sizes))
        if not count:
            return torch.from_numpy(out)
        lora = self.loras.get(adapter or "", self.no_lora)
        rank = len(lora.down) * LINE
        tokens = buffers.array(self.blocks, tiles, panel_size(tile.left, self.depth))
        low_rank = buffers.array(tiles, rank * ROWS)
        quantizing = scratch_for(tile.left, self.depth * tile.element.per_word)
        scratch = workspace(SIDE * (self.inputs + 2 * LINE) + max(quantizing, SIDE * (matmul.LORA_DEPTH + 1 + rank)))
        scale, bias, eps = norm or (_NO_VECTOR, None, 0.0)
        normalising = _NO_MATRIX if update is None else update, scale, _NO_VECTOR if bias is None else bias, eps
        matmul.quantize_tokens(
            tile, step, x, *normalising, self.column_scales, lora.down, work_queue(), scratch, tokens, low_rank
        )

        scratch, column = workspace(matmul.PANELS_AT_A_TIME * matmul.TILES_AT_A_TIME * ROWS * LANES), 0
        for part, (size, up) in enumerate(zip(self.sizes, lora.ups, strict=True)):
            rows = size if self.packed else max(1, UNPACKED_BYTES // (4 * self.words * LANES)) * LANES
            for first in range(0, size, rows):
                end = min(size, first + rows)
                if self.packed:
                    weights = self.packed[part]
                else:
                    weights = self._quantized(self.stored[part][first:end], buffers.array)
                start = self.biases[part][first:], low_rank, up[first // LANES :]
                own = out[:, column + first : column + end]
                matmul.matmul(tile, tokens, weights, self.words, *start, count, work_queue(), scratch, own)
            column, low_rank = column + size, low_rank[:, up.shape[1] * ROWS :]
        return torch.from_numpy(out[:count])

    def _quantized(self, weight: Array, allocate: buffers.Allocator) -> Array:
        panel = self.tile.right
        # The last block may be shorter than the others. The next panel starts right after it, so no memory is wasted.
        whole, last = panel_size(panel, self.depth), panel_size(panel, self.words - (self.blocks - 1) * self.depth)
        memory = allocate(-(-len(weight) // LANES), (self.blocks - 1) * whole + last)
        out = as_strided(memory, (len(memory), self.blocks, whole), (memory.strides[0], 4 * whole, 4))
        scratch = workspace(scratch_for(panel, self.depth * panel.element.per_word))
        matmul.pack_weights(self.tile, weight, 1 / self.column_scales, work_queue(), scratch, out)
        return out


def _pack_lora(loras: Sequence[Lora | None]) -> _PackedLora:
    down = torch.cat([lora.down for lora in loras if lora])
    return _PackedLora(_panels(down, LINE), [_panels(lora.up, LANES) if lora else _NO_PANELS for lora in loras])


def _panels(matrix: Tensor, width: int) -> Array:
    """`[outputs, depth]` as float32 panels: `[panels, depth, width]`."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % width))
    return padded.unflatten(0, (-1, width)).transpose(1, 2).contiguous().numpy()
