"""Int8 products without VNNI, where bytes are multiplied into sums of only 16 bits.

Widening after each step would make them no faster than int16. So the sums run for a group of 64 channels, 32 in each
half of a lane, and the scales keep those 32 values' length within `NORM`: by Cauchy-Schwarz, their sum then fits in
16 bits. The instruction wants one side unsigned, so weights are stored plus `ZERO`, and each sum starts at minus what
that adds. It may wrap around on the way, and still ends right.

A weight row has one scale, and a token has one for each group.
"""

import math
from collections.abc import Sequence

import torch
from numba import float32, prange
from torch import Tensor

from onelook.ops.cpu import rotation
from onelook.ops.cpu.hardware import LANES, has
from onelook.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel, routine, workspace
from onelook.ops.cpu.results import result
from onelook.ops.cpu.simd import (
    ahead,
    forget_loads,
    get,
    lane_peak,
    lane_sum,
    larger,
    load,
    magnitude,
    nearest,
    prefetch,
    put,
    row,
    splat,
)
from onelook.ops.cpu.words import add_byte_products, byte_sums, byte_words, integer_words
from onelook.ops.cpu.work_queue import counter, take

GROUP = 4 * LANES
"""It is one vector of words. Word `i` holds the channels `i`, `LANES + i` and so on."""
NORM = 178
"""Rounding 32 values adds less than 3 to their length, and 181² fits in int16."""
ZERO = 128
ROWS = 6
"""`_multiply` keeps the sums of `ROWS` tokens and `LANES` outputs in registers."""
CACHED_BYTES = 192 * 1024
"""A thread takes every token past this much of the weights, which stays in the second-level cache."""

_START, _SCALE, _ROW = LANES, LANES + 1, LANES + 2  # a token's group: its words, its two sums' start, its scale


class Avx2Matrix:
    INPUT_MULTIPLE = GROUP

    @staticmethod
    def is_exact() -> bool:
        """With AVX-512's wider vectors a group would pass `NORM`'s margin."""
        return has("avx2") and GROUP == 64

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
        self.block = rotation.block_size(inputs)
        self.panels = torch.zeros((-(-self.outputs // LANES), inputs // 4, LANES))
        self.scales, first = torch.zeros(len(self.panels) * LANES), 0
        for part in parts:
            weight = part if part.dtype == torch.bfloat16 else part.float()
            _round_weights(weight, self.block, first, workspace(inputs), self.panels, self.scales)
            first += len(part)

    def __call__(self, x: Tensor) -> Tensor:
        tiles = torch.empty((-(-len(x) // ROWS), x.shape[1] // GROUP, ROWS * _ROW))
        _round_tokens(x, self.block, workspace(x.shape[1]), tiles)
        out = result(len(x), len(self.scales), x.dtype)
        _product(tiles, self.panels, self.scales, counter(), workspace(ROWS * LANES), out)
        return out[:, : self.outputs].contiguous()

    def pack(self) -> None:
        """The weights were packed as they were quantized."""


@inlined
def _quarters(group: Pointer, factor: float) -> tuple[Vector, Vector, Vector, Vector]:
    by = splat(factor)
    return load(group, 0) * by, load(group, LANES) * by, load(group, 2 * LANES) * by, load(group, 3 * LANES) * by


@inlined
def _least_scale(group: Pointer) -> float:
    """It bounds each half's length. It also keeps each pair within 128 together, or the instruction would saturate."""
    a, b, c, d = _quarters(group, 1)
    length = math.sqrt(max(lane_sum(a * a + b * b), lane_sum(c * c + d * d)))
    pair = lane_peak(larger(magnitude(a) + magnitude(b), magnitude(c) + magnitude(d)))
    scale: float = max(length / float32(NORM), pair / float32(126), float32(1e-18))
    return scale


@kernel
def _round_weights(weight: Array, block: int, first: int, scratch: Array, panels: Array, scales: Array) -> None:
    threads, size = len(scratch), weight.shape[1]
    for thread in prange(threads):
        rotated = row(scratch, (thread,))
        for index in range(thread * len(weight) // threads, (thread + 1) * len(weight) // threads):
            rotation.rotate(row(weight, (index,)), size, block, rotated)
            output = first + index
            words = ahead(row(panels, (output // LANES, 0)), output % LANES)
            scales[output] = _round_row(rotated, size, block, words) / block


@routine
def _round_row(rotated: Pointer, size: int, block: int, out: Pointer) -> float:
    scale: float = float32(0)
    for start in range(0, size, GROUP):
        scale = max(scale, _least_scale(ahead(rotated, start)))
    scale += rotation.taint(rotated, size, block)
    for start in range(0, size, GROUP):
        (a, b, c, d), zero = _quarters(ahead(rotated, start), float32(1) / scale), splat(ZERO)
        put(rotated, start // 4, byte_words(a + zero, b + zero, c + zero, d + zero))
    for i in range(size // 4):
        put(out, i * LANES, get(rotated, i))
    return scale


@kernel
def _round_tokens(x: Array, block: int, scratch: Array, tiles: Array) -> None:
    """Spare rows repeat the last token."""
    threads, rows = len(scratch), len(tiles) * ROWS
    for thread in prange(threads):
        rotated = row(scratch, (thread,))
        for token in range(thread * rows // threads, (thread + 1) * rows // threads):
            rotation.rotate(row(x, (min(token, len(x) - 1),)), x.shape[1], block, rotated)
            for group in range(tiles.shape[1]):
                target = ahead(row(tiles, (token // ROWS, group)), token % ROWS * _ROW)
                _round_group(ahead(rotated, group * GROUP), target)


@inlined
def _round_group(group: Pointer, out: Pointer) -> None:
    scale = _least_scale(group)
    a, b, c, d = _quarters(group, float32(1) / scale)
    a, b, c, d = nearest(a), nearest(b), nearest(c), nearest(d)
    put(out, 0, byte_words(a, b, c, d))
    put(out, _START, integer_words(-ZERO * lane_sum(a + b), -ZERO * lane_sum(c + d)))
    put(out, _SCALE, scale)


@kernel
def _product(tiles: Array, panels: Array, scales: Array, taken: Array, scratch: Array, out: Array) -> None:
    threads, cached = len(scratch), max(1, CACHED_BYTES // (4 * LANES * panels.shape[1]))
    for thread in prange(threads):
        totals = row(scratch, (thread,))
        while True:
            first, end = take(taken, len(panels), cached, threads)
            if first == end:
                break
            for tile in range(len(tiles)):
                for panel in range(first, end):
                    _multiply(row(tiles, (tile, 0)), row(panels, (panel, 0)), tiles.shape[1], totals)
                    factors = load(row(scales, ()), panel * LANES)
                    for i in range(min(ROWS, len(out) - tile * ROWS)):
                        put(row(out, (tile * ROWS + i,)), panel * LANES, load(totals, i * LANES) * factors)


@routine
def _multiply(tokens: Pointer, weights: Pointer, groups: int, totals: Pointer) -> None:
    for i in range(ROWS):
        put(totals, i * LANES, splat(0))
    for _ in range(groups):
        s0, s1 = splat(get(tokens, 0 * _ROW + _START)), splat(get(tokens, 1 * _ROW + _START))
        s2, s3 = splat(get(tokens, 2 * _ROW + _START)), splat(get(tokens, 3 * _ROW + _START))
        s4, s5 = splat(get(tokens, 4 * _ROW + _START)), splat(get(tokens, 5 * _ROW + _START))
        for j in range(LANES):
            prefetch(weights, (LANES + j) * LANES)
            words = load(weights, j * LANES)
            s0 = add_byte_products(s0, words, splat(get(tokens, 0 * _ROW + j)))
            s1 = add_byte_products(s1, words, splat(get(tokens, 1 * _ROW + j)))
            s2 = add_byte_products(s2, words, splat(get(tokens, 2 * _ROW + j)))
            s3 = add_byte_products(s3, words, splat(get(tokens, 3 * _ROW + j)))
            s4 = add_byte_products(s4, words, splat(get(tokens, 4 * _ROW + j)))
            s5 = add_byte_products(s5, words, splat(get(tokens, 5 * _ROW + j)))
        _add_scaled(s0, tokens, 0, totals)
        _add_scaled(s1, tokens, 1, totals)
        _add_scaled(s2, tokens, 2, totals)
        _add_scaled(s3, tokens, 3, totals)
        _add_scaled(s4, tokens, 4, totals)
        _add_scaled(s5, tokens, 5, totals)
        forget_loads()
        tokens, weights = ahead(tokens, ROWS * _ROW), ahead(weights, LANES * LANES)


@inlined
def _add_scaled(sums: Vector, tokens: Pointer, token: int, totals: Pointer) -> None:
    scale = splat(get(tokens, token * _ROW + _SCALE))
    put(totals, token * LANES, load(totals, token * LANES) + byte_sums(sums) * scale)
