"""Flash attention over runs and their contexts, on the same tiles as the projections.

Queries lie across a vector's lanes, so the softmax needs no sum across lanes, and the heads that share a key share
its loads. A task takes some queries past the keys a block at a time, and only one tile's scores ever exist. Scores are
float32, and in units of log 2.

In int16, a query's own block of keys is still multiplied in float32. Its scales would otherwise depend on later tokens,
and so on how a prompt was cut into passes.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import float32, prange
from torch import Tensor

from onelook.ops.batch import Batch, Indexes
from onelook.ops.cpu import buffers
from onelook.ops.cpu.attention_blocks import (
    CHANNEL_SCALES,
    INVERSE_LENGTHS,
    KEYS,
    LOG_LENGTHS,
    MASKED,
    WEIGHT_BITS,
    BlockChoice,
    BlockLayout,
    block_layout,
    gather,
    pack_blocks,
    packing_scratch,
    score_scale,
)
from onelook.ops.cpu.elementwise import copy_row
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, Pointer, Vector, kernel, routine, thread_count, workspace
from onelook.ops.cpu.quantize import INT16_LENGTH, finish_panel, quantize_row, scratch_for
from onelook.ops.cpu.simd import (
    LINE,
    ahead,
    exp2,
    get,
    integer_words,
    lane_max,
    load,
    load_line,
    maximum,
    minimum,
    nearest,
    prefetch,
    put,
    rough_exp2,
    row,
    splat,
)
from onelook.ops.cpu.tile import FLOAT32_TILE, ROWS, Tile, multiply, panel_size, write_starts
from onelook.ops.cpu.transpose import SIDE, transpose
from onelook.ops.cpu.work_queue import next_task, work_queue

QUERIES = 256
"""The most queries in a task. They share each block of keys while it is in the first-level cache."""
_TOKENS_AHEAD = 8
"""How early a query is fetched. One head's queries lie too far apart for the CPU to foresee."""
_REFERENCE_STEP = 32
"""Weights count from a multiple of this near their query's highest score, so its totals seldom need rescaling."""


class _Memory(NamedTuple):
    """Where things lie in a thread's scratch memory. The first four repeat every `tile` values, for each tile."""

    float_queries: int
    integer_queries: int
    totals: int
    """`[channel, lane]`: the weighted sum of the values so far."""
    state: int
    """Three vectors: the sum of the weights so far, the score that they count from, and the last key that is seen."""
    tile: int
    zeros: int
    scores: int
    weights: int
    rows: int
    float_keys: int
    float_values: int
    quantizing: int
    size: int


def attend(
    tile: Tile,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    in_int16: BlockChoice,
    *,
    causal: bool,
) -> Tensor:
    """Attention to the blocks that `in_int16` lists, and in float32 to the rest of each query's context."""
    _, heads, size = queries.shape
    key_heads, layout, blocks = keys.shape[1], block_layout(tile, size), batch.layout(in_int16)
    packed = buffers.array(key_heads, len(blocks.rows), layout.size)
    if len(blocks.rows):
        scratch = workspace(packing_scratch(tile, size))
        pack_blocks(tile, layout, keys, values, blocks.rows, blocks.samples, work_queue(), scratch, packed)
    out, memory = buffers.tensor(*queries.shape, dtype=queries.dtype), _memory(tile, layout, size)
    tasks = batch.layout(_tasks, in_int16, causal, heads // key_heads, -(-4 * thread_count() // key_heads))
    tables = tasks, batch.contexts, blocks.used
    _attend(tile, layout, memory, queries, keys, values, packed, *tables, work_queue(), workspace(memory.size), out)
    return out


@functools.cache
def _memory(tile: Tile, layout: BlockLayout, size: int) -> _Memory:
    padded, tiles = 2 * layout.words + SIDE, QUERIES // LANES
    own = np.cumsum([0, padded * LANES, panel_size(tile.right, layout.words), padded * LANES, 3 * LANES]).tolist()
    block, weights = (KEYS + 2 * SIDE) * padded, panel_size(tile.right, KEYS // 2)
    shared = [tiles * own[-1], LANES, KEYS * LANES, weights, block, block, block, scratch_for(tile.right, size)]
    return _Memory(*own, *np.cumsum(shared).tolist())


def _tasks(batch: Batch, in_int16: BlockChoice, causal: bool, group: int, wanted: int) -> Indexes:
    """The tasks of one key head, the longest first, each as the row of numbers that `_task` unpacks.

    A run's queries are counted by position, and then by the `group` of heads that share the key head. The causal
    queries of one task lie in one block, so they all have the same earlier blocks.
    """
    blocks, tasks = batch.layout(in_int16), []
    most = min(QUERIES, -(-int(batch.starts[-1]) * group // (wanted * LANES)) * LANES)
    for index, run in enumerate(batch.runs):
        used, used_end = blocks.used_starts[index : index + 2].tolist()
        end, context = len(run.context), int(batch.context_starts[index])
        token_offset, start = int(batch.starts[index + 1]) - end, end - run.length
        while start < end:
            stop = min(end, (start // KEYS + 1) * KEYS) if causal else end
            whole = min(used_end - used, start // KEYS) if causal else used_end - used
            pieces = -(-(stop - start) * group // most)
            each = -(-(stop - start) * group // (pieces * LANES)) * LANES
            for first in range(start * group, stop * group, each):
                count = min(each, stop * group - first)
                seen = (first + count - 1) // group + 1 if causal else end
                tasks.append((first, count, seen, 0 if causal else end, token_offset, context, used, whole))
            start = stop
    return np.array(sorted(tasks, key=lambda task: -task[1] * task[2]), np.int64)


@kernel
def _attend(
    tile: Tile,
    layout: BlockLayout,
    places: _Memory,
    queries: Array,
    keys: Array,
    values: Array,
    packed: Array,
    tasks: Array,
    contexts: Array,
    used: Array,
    queue: Array,
    scratch: Array,
    out: Array,
) -> None:
    for thread in prange(len(scratch)):
        while True:
            head, task = divmod(next_task(queue), len(tasks))
            if head >= len(packed):
                break
            tables, memory = (tasks[task], contexts, used), row(scratch, (thread,))
            _task(tile, layout, places, queries, keys, values, packed, *tables, head, memory, out)


@routine
def _task(
    tile: Tile,
    layout: BlockLayout,
    places: _Memory,
    queries: Array,
    keys: Array,
    values: Array,
    packed: Array,
    task: Array,
    contexts: Array,
    used: Array,
    head: int,
    memory: Pointer,
    out: Array,
) -> None:
    # The task's queries see up to `end`, and each sees at least `all_see` keys. The first `whole` blocks are in int16.
    first, count, end, all_see = task[0], task[1], task[2], task[3]
    token_offset, context, first_used, whole = task[4], task[5], task[6], task[7]
    group, size, stride = queries.shape[1] // keys.shape[1], queries.shape[2], 2 * layout.words
    tiles, rows, quantizing = -(-count // LANES), ahead(memory, places.rows), ahead(memory, places.quantizing)
    put(memory, places.zeros, splat(0))

    for index in range(tiles):
        own = ahead(memory, index * places.tile)
        for lane in range(LANES):  # Spare lanes repeat the last query.
            position, member = divmod(first + min(index * LANES + lane, count - 1), group)
            query = row(queries, (position + token_offset, head * group + member))
            put(own, places.state + 2 * LANES + lane, max(position, all_see - 1))
            for i in range(0, size, LINE):
                prefetch(query, _TOKENS_AHEAD * queries.strides[0] // queries.itemsize + i)
            if whole * KEYS < end:
                copy_row(query, size, ahead(rows, lane * stride), score_scale(size))
            if whole:
                scales = ahead(row(packed, (head, used[first_used])), CHANNEL_SCALES)
                quantize_row(tile.right, lane, query, size, scales, INT16_LENGTH, quantizing)
        if whole * KEYS < end:
            transpose(rows, stride, LANES, size, ahead(own, places.float_queries), LANES)
        if whole:
            finish_panel(tile.right, size, quantizing, ahead(own, places.integer_queries))
        for channel in range(size + ROWS):
            put(own, places.totals + channel * LANES, splat(0))
        put(own, places.state, splat(0))
        put(own, places.state + LANES, splat(MASKED))

    for number in range(whole):
        block = row(packed, (head, used[first_used + number]))
        for index in range(tiles):
            _integer_block(tile, layout, places, block, size, ahead(memory, index * places.tile), memory)
    for start in range(whole * KEYS, end, KEYS):
        block_rows = contexts[context + start : context + min(end, start + KEYS)]
        _float_panels(places, keys, values, block_rows, head, stride, memory)
        for index in range(tiles):
            _float_block(places, start, size, ahead(memory, index * places.tile), memory)

    for index in range(tiles):
        own = ahead(memory, index * places.tile)
        transpose(ahead(own, places.totals), LANES, size, LANES, rows, stride)
        for lane in range(min(LANES, count - index * LANES)):
            position, member = divmod(first + index * LANES + lane, group)
            result = row(out, (position + token_offset, head * group + member))
            copy_row(ahead(rows, lane * stride), size, result, float32(1) / get(own, places.state + lane))


@routine
def _integer_block(
    tile: Tile, layout: BlockLayout, places: _Memory, block: Pointer, size: int, own: Pointer, memory: Pointer
) -> None:
    """Add a packed block to one tile of queries."""
    zeros, scores, weights = ahead(memory, places.zeros), ahead(memory, places.scores), ahead(memory, places.weights)
    queries = ahead(own, places.integer_queries)
    for index in range(KEYS // ROWS):
        panel, target = ahead(block, layout.keys + index * layout.key_panel), ahead(scores, index * ROWS * LANES)
        multiply(tile, panel, queries, layout.words, zeros, 0, target, LANES, target)

    even = odd = splat(MASKED)
    for key in range(0, KEYS, 2):
        first = load(scores, key * LANES) + get(block, LOG_LENGTHS + key)
        second = load(scores, (key + 1) * LANES) + get(block, LOG_LENGTHS + key + 1)
        put(scores, key * LANES, first)
        put(scores, (key + 1) * LANES, second)
        even, odd = maximum(even, first), maximum(odd, second)
    floor = maximum(even, odd) - WEIGHT_BITS
    # A score that is not finite must spoil the result, and `exp2` alone would hide it.
    low_sum = high_sum = load(scores, 0) * 0
    for word in range(KEYS // 2):
        key = word + (word & -LINE)  # A word holds two keys that are `LINE` apart, as those of the values do.
        low = rough_exp2(load(scores, key * LANES) - floor)
        high = rough_exp2(load(scores, (key + LINE) * LANES) - floor)
        low_sum = low_sum + low * get(block, INVERSE_LENGTHS + key)
        high_sum = high_sum + high * get(block, INVERSE_LENGTHS + key + LINE)
        put(weights, word * LANES, integer_words((low, high)))
    scale = exp2(floor - _reference(places, floor + WEIGHT_BITS, size, own))
    put(own, places.state, load(own, places.state) + (low_sum + high_sum) * scale)
    put(weights, KEYS // 2 * LANES, scale)
    write_starts(tile.right, weights, KEYS // 2)

    for index in range(-(-size // ROWS)):
        panel = ahead(block, layout.values + index * layout.value_panel)
        totals = ahead(own, places.totals + index * ROWS * LANES)
        multiply(tile, panel, weights, KEYS // 2, totals, LANES, totals, LANES, totals)


@routine
def _float_panels(
    places: _Memory, keys: Array, values: Array, context: Array, head: int, stride: int, memory: Pointer
) -> None:
    """Lay up to a block of keys and values out as the left operands of float32 tiles."""
    size, rows, count = keys.shape[2], ahead(memory, places.rows), -(-len(context) // ROWS) * ROWS
    gather(keys, context, head, count, rows, stride)
    for key in range(0, count, ROWS):
        transpose(ahead(rows, key * stride), stride, SIDE, size, ahead(memory, places.float_keys + key * size), ROWS)
    gather(values, context, head, count, rows, stride)
    for channel in range(0, size, ROWS):
        panel = ahead(memory, places.float_values + channel * (KEYS + SIDE))
        for key in range(count):  # A whole line is quicker to copy, and the next key overwrites what is too much.
            put(panel, key * ROWS, load_line(rows, key * stride + channel))


@routine
def _float_block(places: _Memory, start: int, size: int, own: Pointer, memory: Pointer) -> None:
    """Add the keys from position `start` on to one tile of queries, masking those that a query does not see."""
    zeros, scores = ahead(memory, places.zeros), ahead(memory, places.scores)
    positions = ahead(own, places.state + 2 * LANES)
    count = min(KEYS, int(get(positions, LANES - 1)) + 1 - start)
    for key in range(0, count, ROWS):
        panel, target = ahead(memory, places.float_keys + key * size), ahead(scores, key * LANES)
        multiply(FLOAT32_TILE, panel, ahead(own, places.float_queries), size, zeros, 0, target, LANES, target)

    peak, total = splat(MASKED), splat(0)
    for key in range(count):
        score = load(scores, key * LANES)
        total = total + score * 0  # As in `_integer_block`.
        score = minimum(score, (load(positions, 0) - float32(start + key - 0.5)) * -MASKED)
        put(scores, key * LANES, score)
        peak = maximum(peak, score)
    reference = _reference(places, peak, size, own)
    for key in range(count):
        weight = exp2(load(scores, key * LANES) - reference)
        put(scores, key * LANES, weight)
        total = total + weight
    put(own, places.state, load(own, places.state) + total)

    for channel in range(0, size, ROWS):
        panel = ahead(memory, places.float_values + channel * (KEYS + SIDE))
        totals = ahead(own, places.totals + channel * LANES)
        multiply(FLOAT32_TILE, panel, scores, count, totals, LANES, totals, LANES, totals)


@routine
def _reference(places: _Memory, peak: Vector, size: int, own: Pointer) -> Vector:
    """The score that each query's weights count from, now that it has seen `peak`. Its totals are rescaled to that."""
    old = load(own, places.state + LANES)
    new = maximum(old, nearest(peak * (1 / _REFERENCE_STEP)) * _REFERENCE_STEP)
    if lane_max(new - old) > 0:
        fade = exp2(old - new)
        for channel in range(size):
            put(own, places.totals + channel * LANES, load(own, places.totals + channel * LANES) * fade)
        put(own, places.state, load(own, places.state) * fade)
        put(own, places.state + LANES, new)
    return new
