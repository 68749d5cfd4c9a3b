"""Quantizes blocks of keys and values to int16, once for all the queries that will attend to them.

Two rescalings keep the rounding error small on trained models, and neither changes the exact result:

- Each channel of the keys is divided by its root mean square, and the queries' channel is multiplied by it. So one
  large channel on either side cannot round the others away.
- Each value is divided by its length, and its attention weight is multiplied by it. An attention sink has a huge weight
  and a tiny value, and would otherwise round every other weight in its block to nearly nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import float32, prange

from onelook.ops.batch import Batch, Indexes
from onelook.ops.cpu.elementwise import copy_row
from onelook.ops.cpu.launch import Array, Pointer, inlined, kernel, routine
from onelook.ops.cpu.quantize import INT16_LENGTH, pack_panel, scratch_for, words_for
from onelook.ops.cpu.simd import LINE, ahead, get, prefetch, put, row
from onelook.ops.cpu.tile import ROWS, Tile, panel_size
from onelook.ops.cpu.transpose import transpose
from onelook.ops.cpu.work_queue import next_task

KEYS = 96
"""How many keys a block has. It is a multiple of a tile's rows, and of the int16 values in a cache line."""
WEIGHT_BITS = 14
"""A query's largest attention weight in a block is scaled to `2 ** WEIGHT_BITS`."""
_VALUE_LENGTH = min(INT16_LENGTH, 2e9 / 2**WEIGHT_BITS / math.sqrt(KEYS))
"""Each channel of values is scaled to this length. By Cauchy-Schwarz, its product with the weights fits in int32."""
MASKED = -1e30
"""The score of a key that does not count."""
_LEAST_SQUARE = 2.0**-28
"""A channel or a value that is shorter than this, relative to the others, is not scaled up any further."""

# A packed block starts with a number for each key: the logarithm of its value's length, and the inverse of that length.
# Then come the factor for each channel of the queries, the keys' panels and the values' panels.
LOG_LENGTHS, INVERSE_LENGTHS, CHANNEL_SCALES = 0, KEYS, 2 * KEYS


class BlockLayout(NamedTuple):
    """Where the panels lie in a packed block, in 32-bit values."""

    words: int
    """The depth of a query or a key."""
    keys: int
    key_panel: int
    values: int
    value_panel: int
    size: int


@functools.cache
def block_layout(tile: Tile, head_size: int) -> BlockLayout:
    words = words_for(tile.element, head_size)
    keys, key_panel = CHANNEL_SCALES + 2 * words, panel_size(tile.left, words)
    values, value_panel = keys + KEYS // ROWS * key_panel, panel_size(tile.left, KEYS // 2)
    end = values + -(-head_size // ROWS) * value_panel
    return BlockLayout(words, keys, key_panel, values, value_panel, end + -end % LINE)


def packing_scratch(tile: Tile, head_size: int) -> int:
    padded = 2 * words_for(tile.element, head_size)
    return (2 * KEYS + 1) * padded + scratch_for(tile.left, max(KEYS, head_size))


class Blocks(NamedTuple):
    """The blocks of keys that a pass quantizes."""

    rows: Indexes
    """`[blocks, KEYS]`: each block's rows in the KV cache. Only an image's last block can be short, and ends in -1."""
    samples: Indexes
    """`[blocks, KEYS]`: the rows that set its channels' scales. They are the same for all blocks of one context."""
    used: Indexes
    """The blocks that each run attends to, in order, and all runs end to end."""
    used_starts: Indexes


BlockChoice = Callable[[Batch], Blocks]


def no_blocks(batch: Batch) -> Blocks:
    nothing = np.empty((0, KEYS), np.int64)
    return Blocks(nothing, nothing, nothing[:, 0], np.zeros(len(batch.runs) + 1, np.int64))


def earlier_blocks(batch: Batch) -> Blocks:
    """The whole blocks before each run's last token. A block is known by its last row, so runs share their parents'."""
    counts = np.array([(len(run.context) - 1) // KEYS for run in batch.runs], np.int64)
    used_starts = np.concatenate([[0], counts.cumsum()])
    context_starts = np.repeat(batch.context_starts[:-1], counts)
    starts = context_starts + KEYS * (np.arange(used_starts[-1]) - np.repeat(used_starts[:-1], counts))
    _, firsts, used = np.unique(batch.contexts[starts + KEYS - 1], return_index=True, return_inverse=True)
    rows, samples = (batch.contexts[x[firsts, None] + np.arange(KEYS)] for x in (starts, context_starts))
    return Blocks(rows, samples, used.astype(np.int64), used_starts)


def image_blocks(batch: Batch) -> Blocks:
    """All the patches of one image, with scales from patches that are spread over it."""
    patches = batch.runs[0].length
    rows = np.pad(np.arange(patches), (0, -patches % KEYS), constant_values=-1).reshape(-1, KEYS)
    samples = np.tile(np.arange(KEYS) * patches // KEYS, (len(rows), 1))
    return Blocks(rows, samples, np.arange(len(rows)), np.array([0, len(rows)]))


@kernel
def pack_blocks(
    tile: Tile,
    layout: BlockLayout,
    keys: Array,
    values: Array,
    rows: Array,
    samples: Array,
    queue: Array,
    scratch: Array,
    out: Array,
) -> None:
    """Fill `out`, which is `[key heads, blocks, layout.size]`."""
    for thread in prange(len(scratch)):
        while True:
            block, head = divmod(next_task(queue), len(out))
            if block >= len(rows):
                break
            memory, packed = row(scratch, (thread,)), row(out, (head, block))
            _pack_keys(tile, layout, keys, rows[block], samples[block], head, memory, packed)
            _pack_values(tile, layout, values, rows[block], head, memory, packed)


@inlined
def score_scale(head_size: int) -> float:
    """What turns the product of a query and a key into a score in units of log 2."""
    scale: float = float32(math.log2(math.e) / math.sqrt(head_size))
    return scale


@routine
def gather(pool: Array, rows: Array, head: int, count: int, out: Pointer, stride: int) -> None:
    """Copy `count` keys or values as float32. Zeros stand for a row of -1, and for any past the end of `rows`."""
    size = pool.shape[2]
    for j in range(count):
        own = ahead(out, j * stride)
        if j < len(rows) and rows[j] >= 0:
            for i in range(0, size, LINE):
                prefetch(row(pool, (rows[min(j + 8, len(rows) - 1)], head)), i)
            copy_row(row(pool, (rows[j], head)), size, own)
        else:
            for i in range(size):
                put(own, i, 0)


@routine
def _pack_keys(
    tile: Tile, layout: BlockLayout, keys: Array, rows: Array, samples: Array, head: int, memory: Pointer, out: Pointer
) -> None:
    size, stride, scales = keys.shape[2], 2 * layout.words, ahead(out, CHANNEL_SCALES)
    gathered, inverses = memory, ahead(memory, KEYS * stride)
    gather(keys, samples, head, KEYS, gathered, stride)
    least = _channel_squares(gathered, stride, size, scales) * float32(_LEAST_SQUARE)
    for i in range(size):
        root = math.sqrt(get(scales, i) + least)
        put(scales, i, root * score_scale(size))
        put(inverses, i, float32(1) / root)
    gather(keys, rows, head, KEYS, gathered, stride)
    for index in range(KEYS // ROWS):
        own, panel = ahead(gathered, index * ROWS * stride), ahead(out, layout.keys + index * layout.key_panel)
        pack_panel(tile.left, own, stride, ROWS, size, inverses, INT16_LENGTH, ahead(inverses, stride), panel)


@routine
def _pack_values(
    tile: Tile, layout: BlockLayout, values: Array, rows: Array, head: int, memory: Pointer, out: Pointer
) -> None:
    size, stride, inverses = values.shape[2], 2 * layout.words, ahead(out, INVERSE_LENGTHS)
    gathered, by_channel = memory, ahead(memory, KEYS * stride)
    shares = ahead(by_channel, KEYS * stride)
    gather(values, rows, head, KEYS, gathered, stride)
    _channel_squares(gathered, stride, size, shares)
    for i in range(size):  # Channels count alike in a value's length, since each gets a scale of its own below.
        put(shares, i, float32(1 / size) / get(shares, i))
    for j in range(KEYS):
        x, square = ahead(gathered, j * stride), float32(_LEAST_SQUARE)
        for i in range(size):
            square += get(x, i) * get(x, i) * get(shares, i)
        put(out, LOG_LENGTHS + j, math.log2(square) / float32(2) if rows[j] >= 0 else float32(MASKED))
        put(inverses, j, float32(1) / math.sqrt(square) if rows[j] >= 0 else float32(0))
    transpose(gathered, stride, KEYS, size, by_channel, KEYS)
    for channel in range(0, size, ROWS):
        own, panel = ahead(by_channel, channel * KEYS), ahead(out, layout.values + channel // ROWS * layout.value_panel)
        pack_panel(tile.left, own, KEYS, size - channel, KEYS, inverses, _VALUE_LENGTH, shares, panel)


@inlined
def _channel_squares(x: Pointer, stride: int, size: int, out: Pointer) -> float:
    """Each channel's mean square over a block, held above zero. Returns their own mean."""
    for i in range(size):
        put(out, i, 1e-30)
    for j in range(KEYS):
        own = ahead(x, j * stride)
        for i in range(size):
            put(out, i, get(out, i) + get(own, i) * get(own, i) * float32(1 / KEYS))
    total: float = float32(0)
    for i in range(size):
        total += get(out, i) / float32(size)
    return total
