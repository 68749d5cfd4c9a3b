"""Flash attention over runs and their contexts, with float32 scores.

Queries lie across a vector's lanes, so the softmax needs no sum across lanes, and the heads that share a key share
its loads. A thread takes a block of queries past the keys a block at a time; only one tile of scores ever exists.
"""

import torch
from numba import float32, prange
from torch import Tensor

from onelook.ops.batch import Batch
from onelook.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel, routine, workspace
from onelook.ops.cpu.simd import (
    LANES,
    add_products,
    ahead,
    exp,
    get,
    larger,
    load,
    put,
    rounded,
    row,
    smaller,
    splat,
    values_per_word,
    word,
)

QUERIES = 256
ROWS = 8 if LANES == 32 else 6
"""Accumulators in `_multiply`."""
KEYS = 16 * ROWS
_HUGE = 1e30


def attend(queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, *, causal: bool) -> Tensor:
    out = torch.empty(queries.shape, dtype=queries.dtype)
    size = -(-queries.shape[2] // ROWS) * ROWS
    scratch = workspace(QUERIES * (2 * size + 3) + KEYS * (2 * size + LANES))
    _attend(queries, keys, values, batch.starts, batch.contexts, batch.context_starts, causal, scratch.zero_(), out)
    return out


@kernel
def _attend(
    queries: Array,
    keys: Array,
    values: Array,
    starts: Array,
    contexts: Array,
    context_starts: Array,
    causal: bool,
    scratch: Array,
    out: Array,
) -> None:
    group = queries.shape[1] // keys.shape[1]
    for thread in prange(len(scratch)):
        task = 0
        for run in range(len(starts) - 1):
            tokens = slice(starts[run], starts[run + 1])
            context = contexts[context_starts[run] : context_starts[run + 1]]
            for head in range(keys.shape[1]):
                for first in range(0, (starts[run + 1] - starts[run]) * group, QUERIES):
                    if task % len(scratch) == thread:
                        memory = row(scratch, (thread,))
                        _block(queries[tokens], keys, values, context, head, first, causal, memory, out[tokens])
                    task += 1


@routine
def _block(
    queries: Array,
    keys: Array,
    values: Array,
    context: Array,
    head: int,
    first: int,
    causal: bool,
    memory: Pointer,
    out: Array,
) -> None:
    """Up to `QUERIES` of a run's queries that use one key head, counted by token and then by query head."""
    tokens, heads, size = queries.shape
    group, padded = heads // keys.shape[1], -(-size // ROWS) * ROWS
    count = min(QUERIES, tokens * group - first)
    lanes = -(-count // LANES) * LANES
    like = row(queries, (0, 0))
    per = values_per_word(like)
    words = size // per

    query_words = memory  # [tile, word, lane]
    totals = ahead(query_words, QUERIES * padded)  # [tile, channel, lane]
    peaks = ahead(totals, QUERIES * padded)
    sums = ahead(peaks, QUERIES)
    visible = ahead(sums, QUERIES)  # how many keys each query sees
    key_words = ahead(visible, QUERIES)  # [key, word]
    value_words = ahead(key_words, KEYS * padded)  # [word of keys, channel]
    scores = ahead(value_words, KEYS * padded)  # [key, lane]

    for lane in range(lanes):
        token, member = divmod(first + min(lane, count - 1), group)  # spare lanes repeat the last query
        query, place = row(queries, (token, head * group + member)), lane // LANES * LANES * padded + lane % LANES
        for i in range(words):
            put(query_words, place + i * LANES, word(like, get(query, i * per), get(query, i * per + per - 1)))
        put(visible, lane, len(context) - (tokens - 1 - token if causal else 0))
        put(peaks, lane, -_HUGE)
        put(sums, lane, 0)
    for i in range(lanes * padded):
        put(totals, i, 0)

    scale, end = splat(size**-0.5), int(get(visible, lanes - 1))
    for start in range(0, end, KEYS):
        taken = -(-min(KEYS, end - start) // ROWS) * ROWS
        _gather(keys, values, context, head, start, taken, padded, key_words, value_words)
        for lane in range(0, lanes, LANES):
            if get(visible, lane + LANES - 1) <= start:
                continue
            tile, total = ahead(query_words, lane * padded), ahead(totals, lane * padded)
            for key in range(0, taken, ROWS):
                _multiply(like, ahead(key_words, key * words), words, 1, tile, words, None, ahead(scores, key * LANES))
            if get(visible, lane) < start + taken:
                _mask(scores, taken, load(visible, lane) - splat(start))
            fade = _softmax(like, scores, taken, scale, ahead(peaks, lane), ahead(sums, lane))
            for i in range(0, padded, ROWS):
                _multiply(like, ahead(value_words, i), 1, padded, scores, taken // per, fade, ahead(total, i * LANES))

    for lane in range(count):
        token, member = divmod(first + lane, group)
        result, place = row(out, (token, head * group + member)), lane // LANES * LANES * padded + lane % LANES
        share = float32(1) / get(sums, lane)
        for i in range(size):
            put(result, i, get(totals, place + i * LANES) * share)


@routine
def _gather(
    keys: Array,
    values: Array,
    context: Array,
    head: int,
    start: int,
    count: int,
    padded: int,
    key_words: Pointer,
    value_words: Pointer,
) -> None:
    """Copy a block of the context into words. Past its end the last row repeats, to be masked later."""
    like, size, last = row(keys, (0, 0)), keys.shape[2], len(context) - 1
    per = values_per_word(like)
    for j in range(count):
        key, target = row(keys, (context[min(start + j, last)], head)), ahead(key_words, j * (size // per))
        for i in range(size // per):
            put(target, i, word(like, get(key, i * per), get(key, i * per + per - 1)))
    for j in range(count // per):
        low = row(values, (context[min(start + j * per, last)], head))
        high = row(values, (context[min(start + j * per + per - 1, last)], head))
        target = ahead(value_words, j * padded)
        for i in range(size):
            put(target, i, word(like, get(low, i), get(high, i)))


@inlined
def _mask(scores: Pointer, count: int, visible: Vector) -> None:
    for key in range(count):
        ceiling = (visible - splat(key + 0.5)) * splat(_HUGE)
        put(scores, key * LANES, smaller(load(scores, key * LANES), ceiling))


@inlined
def _softmax(like: Pointer, scores: Pointer, count: int, scale: Vector, peaks: Pointer, sums: Pointer) -> Vector:
    """Turn scores into words of weights under the running peak. Returns how much the earlier keys fade."""
    per, peak = values_per_word(like), load(peaks, 0)
    for key in range(count):
        peak = larger(peak, load(scores, key * LANES))
    fade = exp((load(peaks, 0) - peak) * scale)
    total = load(sums, 0) * fade
    for j in range(count // per):
        low = high = rounded(like, exp((load(scores, j * per * LANES) - peak) * scale))
        total = total + low
        if per == 2:
            high = rounded(like, exp((load(scores, (j * per + 1) * LANES) - peak) * scale))
            total = total + high
        put(scores, j * LANES, word(like, low, high))
    put(peaks, 0, peak)
    put(sums, 0, total)
    return fade


@inlined
def _multiply(
    like: Pointer, a: Pointer, a_row: int, a_step: int, b: Pointer, steps: int, fade: Vector | None, out: Pointer
) -> None:
    """`out[r] = out[r] * fade + Σ a[r * a_row + j * a_step] * b[j]` for `ROWS` vectors, all held in registers."""
    t0 = t1 = t2 = t3 = t4 = t5 = t6 = t7 = splat(0)
    if fade is not None:
        t0, t1 = load(out, 0 * LANES) * fade, load(out, 1 * LANES) * fade
        t2, t3 = load(out, 2 * LANES) * fade, load(out, 3 * LANES) * fade
        t4, t5 = load(out, 4 * LANES) * fade, load(out, 5 * LANES) * fade
        if ROWS == 8:
            t6, t7 = load(out, 6 * LANES) * fade, load(out, 7 * LANES) * fade
    for j in range(steps):
        column, lanes = ahead(a, j * a_step), load(b, j * LANES)
        t0 = add_products(like, t0, splat(get(column, 0 * a_row)), lanes)
        t1 = add_products(like, t1, splat(get(column, 1 * a_row)), lanes)
        t2 = add_products(like, t2, splat(get(column, 2 * a_row)), lanes)
        t3 = add_products(like, t3, splat(get(column, 3 * a_row)), lanes)
        t4 = add_products(like, t4, splat(get(column, 4 * a_row)), lanes)
        t5 = add_products(like, t5, splat(get(column, 5 * a_row)), lanes)
        if ROWS == 8:
            t6 = add_products(like, t6, splat(get(column, 6 * a_row)), lanes)
            t7 = add_products(like, t7, splat(get(column, 7 * a_row)), lanes)
    put(out, 0 * LANES, t0)
    put(out, 1 * LANES, t1)
    put(out, 2 * LANES, t2)
    put(out, 3 * LANES, t3)
    put(out, 4 * LANES, t4)
    put(out, 5 * LANES, t5)
    if ROWS == 8:
        put(out, 6 * LANES, t6)
        put(out, 7 * LANES, t7)
