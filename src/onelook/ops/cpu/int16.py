"""Int16 products, for CPUs without BF16: one instruction multiplies twice as many of these as of float32.

Each row of weights and of activations is cut into blocks, and each block is scaled to the length `NORM` before it is
rounded. So no value passes 16 bits and, by Cauchy-Schwarz, no block's sum passes 32, whatever the outliers.
The weights stay mapped: a thread rounds `OUTPUTS` rows at a time, and takes every token past them.
"""

from collections.abc import Sequence

import torch
from numba import float32, prange
from torch import Tensor

from onelook.ops.cpu import elementwise
from onelook.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel, routine, workspace
from onelook.ops.cpu.simd import (
    LANES,
    add_integer_products,
    ahead,
    get,
    integer_sums,
    integer_words,
    load,
    put,
    row,
    splat,
)

NORM = 32000
BLOCK = 256
WORDS = BLOCK // 2
TOKENS = 2 * LANES
ROWS = 6
"""`_multiply` keeps the sums of `TOKENS` tokens and `ROWS` outputs in registers."""
OUTPUTS = 8 * ROWS
FEW_TOKENS = 8
"""Up to here, rounding the weights would cost more than it saves."""

_TILE = TOKENS * (WORDS + 1)  # a block of activations: [word, token], then each token's scale
_ROW = WORDS + LANES  # a block of weights: its words, then its scale


def can_multiply(weight: Tensor) -> bool:
    return weight.shape[1] % (2 * LANES) == 0 and weight.dtype != torch.float16


class Int16Matrix:
    def __init__(self, parts: Sequence[Tensor], bias: Tensor | None) -> None:
        self.parts, self.sizes = parts, [len(part) for part in parts]
        self.bias = None if bias is None else bias.float()
        inputs = parts[0].shape[1]
        self.block = min(BLOCK, inputs & -inputs)

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty((len(x), sum(self.sizes)))
        columns = zip(self.parts, out.split(self.sizes, dim=1), strict=True)
        if len(x) <= FEW_TOKENS:
            for part, own in columns:
                elementwise.logits(x, part, own)
        else:
            blocks = x.shape[1] // self.block
            tiles = torch.empty((-(-len(x) // TOKENS), blocks, _TILE))
            _round_tokens(x, workspace(_ROW), tiles)
            scratch = workspace(OUTPUTS * (blocks * _ROW + TOKENS))
            for part, own in columns:
                _product(tiles, part, scratch, own)
        return out if self.bias is None else out.add_(self.bias)

    def pack(self) -> None:
        """Rounding the weights for each product costs little, and keeps them shared with other processes."""


@inlined
def _round_block(x: Pointer, size: int, out: Pointer) -> None:
    steps = float32(NORM) * elementwise.inverse_norm(x, size, 1, 1e-36)
    for i in range(0, size // 2, LANES):
        put(out, i, integer_words(load(x, 2 * i) * splat(steps), load(x, 2 * i + LANES) * splat(steps)))
    put(out, WORDS, float32(1) / steps)


@kernel
def _round_tokens(x: Array, scratch: Array, tiles: Array) -> None:
    threads, size = len(scratch), x.shape[1] // tiles.shape[1]
    for thread in prange(threads):
        words = row(scratch, (thread,))
        for tile in range(thread * len(tiles) // threads, (thread + 1) * len(tiles) // threads):
            for block in range(tiles.shape[1]):
                target = row(tiles, (tile, block))
                for lane in range(TOKENS):  # spare lanes repeat the last token
                    _round_block(ahead(row(x, (min(tile * TOKENS + lane, len(x) - 1),)), block * size), size, words)
                    for i in range(size // 2):
                        put(target, i * TOKENS + lane, get(words, i))
                    put(target, WORDS * TOKENS + lane, get(words, WORDS))


@kernel
def _product(tiles: Array, weight: Array, scratch: Array, out: Array) -> None:
    threads, groups = len(scratch), -(-len(weight) // ROWS)
    for thread in prange(threads):
        end = min(len(weight), (thread + 1) * groups // threads * ROWS)
        for first in range(thread * groups // threads * ROWS, end, OUTPUTS):
            _outputs(tiles, weight, first, min(OUTPUTS, end - first), row(scratch, (thread,)), out)


@routine
def _outputs(tiles: Array, weight: Array, first: int, count: int, memory: Pointer, out: Array) -> None:
    """`count` outputs of every token."""
    blocks, padded = tiles.shape[1], -(-count // ROWS) * ROWS
    size = weight.shape[1] // blocks
    totals = memory  # [output, token]
    words = ahead(totals, OUTPUTS * TOKENS)  # [block, output, _ROW]
    for i in range(padded):
        values = row(weight, (first + min(i, count - 1),))
        for block in range(blocks):
            _round_block(ahead(values, block * size), size, ahead(words, (block * OUTPUTS + i) * _ROW))
    for tile in range(len(tiles)):
        for i in range(0, padded * TOKENS, LANES):
            put(totals, i, splat(0))
        for block in range(blocks):
            tokens = row(tiles, (tile, block))
            for i in range(0, padded, ROWS):
                _multiply(ahead(words, (block * OUTPUTS + i) * _ROW), tokens, size // 2, ahead(totals, i * TOKENS))
        for lane in range(min(TOKENS, len(out) - tile * TOKENS)):
            target = ahead(row(out, (tile * TOKENS + lane,)), first)
            for i in range(count):
                put(target, i, get(totals, i * TOKENS + lane))


@routine
def _multiply(weights: Pointer, tokens: Pointer, steps: int, totals: Pointer) -> None:
    s0 = s1 = s2 = s3 = s4 = s5 = (splat(0), splat(0))
    for j in range(steps):
        both = load(tokens, j * TOKENS), load(tokens, j * TOKENS + LANES)
        s0 = _step(s0, get(weights, 0 * _ROW + j), both)
        s1 = _step(s1, get(weights, 1 * _ROW + j), both)
        s2 = _step(s2, get(weights, 2 * _ROW + j), both)
        s3 = _step(s3, get(weights, 3 * _ROW + j), both)
        s4 = _step(s4, get(weights, 4 * _ROW + j), both)
        s5 = _step(s5, get(weights, 5 * _ROW + j), both)
    _add_scaled(s0, 0, weights, tokens, totals)
    _add_scaled(s1, 1, weights, tokens, totals)
    _add_scaled(s2, 2, weights, tokens, totals)
    _add_scaled(s3, 3, weights, tokens, totals)
    _add_scaled(s4, 4, weights, tokens, totals)
    _add_scaled(s5, 5, weights, tokens, totals)


@inlined
def _step(sums: tuple[Vector, Vector], word: float, tokens: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    return add_integer_products(sums[0], splat(word), tokens[0]), add_integer_products(sums[1], splat(word), tokens[1])


@inlined
def _add_scaled(sums: tuple[Vector, Vector], output: int, weights: Pointer, tokens: Pointer, totals: Pointer) -> None:
    for half in range(2):
        scales = load(tokens, WORDS * TOKENS + half * LANES) * splat(get(weights, output * _ROW + WORDS))
        place = output * TOKENS + half * LANES
        put(totals, place, load(totals, place) + integer_sums(sums[half]) * scales)
