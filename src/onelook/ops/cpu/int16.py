"""Int16 products, for CPUs without BF16: one instruction multiplies twice as many of these as of float32.

Each row of weights and of activations is cut into blocks, and each block is scaled to the length `NORM` before it is
rounded. So no value passes 16 bits and, by Cauchy-Schwarz, no block's sum passes 32, whatever the outliers.
The weights stay mapped: a thread rounds `OUTPUTS` rows at a time, and takes every token past them.
"""

import math
from collections.abc import Sequence

import torch
from numba import float32, prange
from torch import Tensor

from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel, routine, workspace
from onelook.ops.cpu.products import MappedMatrix
from onelook.ops.cpu.results import result
from onelook.ops.cpu.simd import ahead, get, lane_sum, load, prefetch, put, row, splat
from onelook.ops.cpu.transpose import transpose
from onelook.ops.cpu.words import add_integer_products, integer_sums, integer_words
from onelook.ops.cpu.work_queue import counter, take

NORM = 32000
BLOCK = 256
WORDS = BLOCK // 2
ROWS = 6
"""`_multiply` keeps the sums of `LANES` tokens and `ROWS` outputs in registers."""
OUTPUTS = 16 * ROWS

_TILE = LANES * (WORDS + 1)  # a block of activations: [word, token], then each token's scale
_ROW = WORDS + LANES  # a block of weights: its words, then its scale


def can_multiply(weight: Tensor) -> bool:
    return weight.shape[1] % (2 * LANES) == 0 and weight.dtype != torch.float16


class Int16Matrix(MappedMatrix):
    def multiply(self, x: Tensor, columns: Sequence[Tensor]) -> None:
        inputs = x.shape[1]
        blocks = inputs // min(BLOCK, inputs & -inputs)
        tiles = result(-(-len(x) // LANES), blocks * _TILE).unflatten(1, (blocks, _TILE))
        _round_tokens(x, workspace(blocks * LANES * _ROW), tiles)
        scratch = workspace(OUTPUTS * (blocks * _ROW + LANES))
        for part, out in zip(self.parts, columns, strict=True):
            _product(tiles, part, counter(), scratch, out)


@inlined
def _round_block(x: Pointer, size: int, out: Pointer) -> None:
    low = high = splat(0)
    for i in range(0, size, 2 * LANES):
        prefetch(x, i + 4 * BLOCK)
        low, high = low + load(x, i) * load(x, i), high + load(x, i + LANES) * load(x, i + LANES)
    length = math.sqrt(lane_sum(low + high) + float32(1e-36))
    steps = float32(NORM) / length
    for i in range(0, size // 2, LANES):
        put(out, i, integer_words(load(x, 2 * i) * splat(steps), load(x, 2 * i + LANES) * splat(steps)))
    put(out, WORDS, length / float32(NORM))


@kernel
def _round_tokens(x: Array, scratch: Array, tiles: Array) -> None:
    threads, size = len(scratch), x.shape[1] // tiles.shape[1]
    for thread in prange(threads):
        words = row(scratch, (thread,))
        for tile in range(thread * len(tiles) // threads, (thread + 1) * len(tiles) // threads):
            for lane in range(LANES):  # spare lanes repeat the last token
                values = row(x, (min(tile * LANES + lane, len(x) - 1),))
                for block in range(tiles.shape[1]):
                    _round_block(ahead(values, block * size), size, ahead(words, (block * LANES + lane) * _ROW))
            for block in range(tiles.shape[1]):
                transpose(ahead(words, block * LANES * _ROW), _ROW, LANES, WORDS + 1, row(tiles, (tile, block)), LANES)


@kernel
def _product(tiles: Array, weight: Array, taken: Array, scratch: Array, out: Array) -> None:
    threads, groups = len(scratch), -(-len(weight) // ROWS)
    for thread in prange(threads):
        while True:
            first, end = take(taken, groups, OUTPUTS // ROWS, threads)
            if first == end:
                break
            _outputs(
                tiles, weight, first * ROWS, min(end * ROWS, len(weight)) - first * ROWS, row(scratch, (thread,)), out
            )


@routine
def _outputs(tiles: Array, weight: Array, first: int, count: int, memory: Pointer, out: Array) -> None:
    """`count` outputs of every token."""
    blocks, padded = tiles.shape[1], -(-count // ROWS) * ROWS
    size = weight.shape[1] // blocks
    totals = memory  # [output, token]
    words = ahead(totals, OUTPUTS * LANES)  # [block, output, _ROW]
    for i in range(padded):
        values = row(weight, (first + min(i, count - 1),))
        for block in range(blocks):
            _round_block(ahead(values, block * size), size, ahead(words, (block * OUTPUTS + i) * _ROW))
    for tile in range(len(tiles)):
        for i in range(padded):
            put(totals, i * LANES, splat(0))
        for block in range(blocks):
            tokens = row(tiles, (tile, block))
            for i in range(0, padded, ROWS):
                rows, later = ahead(words, (block * OUTPUTS + i) * _ROW), ahead(tokens, _TILE + i * _TILE // OUTPUTS)
                _multiply(rows, tokens, size // 2, ahead(totals, i * LANES), later)
        target = ahead(row(out, (tile * LANES,)), first)
        transpose(totals, LANES, count, min(LANES, len(out) - tile * LANES), target, out.strides[0] // 4)


@routine
def _multiply(weights: Pointer, tokens: Pointer, steps: int, totals: Pointer, later_tokens: Pointer) -> None:
    s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
    for j in range(steps):
        prefetch(weights, ROWS * _ROW + 7 * j)
        prefetch(later_tokens, 2 * j)
        words = load(tokens, j * LANES)
        s0 = add_integer_products(s0, splat(get(weights, 0 * _ROW + j)), words)
        s1 = add_integer_products(s1, splat(get(weights, 1 * _ROW + j)), words)
        s2 = add_integer_products(s2, splat(get(weights, 2 * _ROW + j)), words)
        s3 = add_integer_products(s3, splat(get(weights, 3 * _ROW + j)), words)
        s4 = add_integer_products(s4, splat(get(weights, 4 * _ROW + j)), words)
        s5 = add_integer_products(s5, splat(get(weights, 5 * _ROW + j)), words)
    scales = load(tokens, WORDS * LANES)
    _add_scaled(s0, scales * splat(get(weights, 0 * _ROW + WORDS)), ahead(totals, 0 * LANES))
    _add_scaled(s1, scales * splat(get(weights, 1 * _ROW + WORDS)), ahead(totals, 1 * LANES))
    _add_scaled(s2, scales * splat(get(weights, 2 * _ROW + WORDS)), ahead(totals, 2 * LANES))
    _add_scaled(s3, scales * splat(get(weights, 3 * _ROW + WORDS)), ahead(totals, 3 * LANES))
    _add_scaled(s4, scales * splat(get(weights, 4 * _ROW + WORDS)), ahead(totals, 4 * LANES))
    _add_scaled(s5, scales * splat(get(weights, 5 * _ROW + WORDS)), ahead(totals, 5 * LANES))


@inlined
def _add_scaled(sums: Vector, scales: Vector, totals: Pointer) -> None:
    put(totals, 0, load(totals, 0) + integer_sums(sums) * scales)
