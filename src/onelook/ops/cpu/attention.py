"""Flash attention over runs and their contexts, with float32 scores.

Queries lie across a vector's lanes, so the softmax needs no sum across lanes, and the heads that share a key share
its loads. A thread takes a block of queries past the keys a block at a time; only one tile of scores ever exists.

In int16, each query and key is scaled to one length, as is each channel of a block of values, and weights count from
their block's largest. By Cauchy-Schwarz no sum can overflow.
"""

import math

import torch
from numba import float32, prange
from torch import Tensor

from onelook.ops.batch import Batch
from onelook.ops.cpu.elementwise import inverse_norm
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.int16 import NORM
from onelook.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel, routine, workspace
from onelook.ops.cpu.simd import ahead, exp2, get, larger, load, prefetch, put, rough_exp2, row, smaller, splat
from onelook.ops.cpu.transpose import transpose
from onelook.ops.cpu.words import add_products, in_integers, integer_sums, values_per_word, word
from onelook.ops.cpu.work_queue import counter, take_one

QUERIES = 256
ROWS = 8 if LANES == 32 else 6
"""Accumulators in `_multiply`."""
KEYS = 16 * ROWS
_HUGE = 1e30
_WEIGHT_BITS = 14
_VALUE_NORM = 2e9 / 2**_WEIGHT_BITS / math.sqrt(KEYS)


def attend(queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, *, causal: bool, in_int16: bool) -> Tensor:
    out = torch.empty(queries.shape, dtype=queries.dtype)
    size = -(-queries.shape[2] // ROWS) * ROWS
    scratch = workspace(QUERIES * (2 * size + 4) + KEYS * (2 * size + LANES + 1) + 2 * size)
    precision = torch.empty(0, dtype=torch.int32 if in_int16 else queries.dtype)
    runs = batch.starts, batch.contexts, batch.context_starts
    _attend(precision, queries, keys, values, *runs, causal, counter(), scratch.zero_(), out)
    return out


@kernel
def _attend(
    precision: Array,
    queries: Array,
    keys: Array,
    values: Array,
    starts: Array,
    contexts: Array,
    context_starts: Array,
    causal: bool,
    taken: Array,
    scratch: Array,
    out: Array,
) -> None:
    group = queries.shape[1] // keys.shape[1]
    for thread in prange(len(scratch)):
        task, mine = 0, take_one(taken)
        for run in range(len(starts) - 1):
            tokens = slice(starts[run], starts[run + 1])
            context = contexts[context_starts[run] : context_starts[run + 1]]
            for head in range(keys.shape[1]):
                for first in range(0, (starts[run + 1] - starts[run]) * group, QUERIES):
                    if task == mine:
                        like, memory = row(precision, ()), row(scratch, (thread,))
                        _block(like, queries[tokens], keys, values, context, head, first, causal, memory, out[tokens])
                        mine = take_one(taken)
                    task += 1


@routine
def _block(
    like: Pointer,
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
    per = values_per_word(like)
    words, scale = size // per, math.log2(math.e) / math.sqrt(size)

    query_words = memory  # [tile, word, lane]
    totals = ahead(query_words, QUERIES * padded)  # [tile, channel, lane]
    peaks = ahead(totals, QUERIES * padded)
    sums = ahead(peaks, QUERIES)
    visible = ahead(sums, QUERIES)  # how many keys each query sees
    query_scales = ahead(visible, QUERIES)
    key_words = ahead(query_scales, QUERIES)  # [word, key]
    value_words = ahead(key_words, KEYS * padded)  # [word of keys, channel]
    scores = ahead(value_words, KEYS * padded)  # [key, lane]
    key_scales = ahead(scores, KEYS * LANES)
    value_scales = ahead(key_scales, KEYS)  # each channel's, then their inverses

    for lane in range(lanes):
        token, member = divmod(first + min(lane, count - 1), group)  # spare lanes repeat the last query
        query, place = row(queries, (token, head * group + member)), lane // LANES * LANES * padded + lane % LANES
        put(query_scales, lane, _row_words(like, query, size, ahead(query_words, place), LANES) * scale)
        put(visible, lane, len(context) - (tokens - 1 - token if causal else 0))
        put(peaks, lane, -_HUGE)
        put(sums, lane, 0)
    for i in range(lanes * padded):
        put(totals, i, 0)

    end = int(get(visible, lanes - 1))
    for start in range(0, end, KEYS):
        taken = -(-min(KEYS, end - start) // ROWS) * ROWS
        _key_words(like, keys, values, context[start:], head, taken, value_words, key_scales)  # free until below
        transpose(value_words, words, taken, words, key_words, KEYS)
        _value_words(like, values, context[start:], head, taken, padded, value_words, value_scales)
        for lane in range(0, lanes, LANES):
            if get(visible, lane + LANES - 1) <= start:
                continue
            tile, total = ahead(query_words, lane * padded), ahead(totals, lane * padded)
            for key in range(0, taken, ROWS):
                products = _multiply(like, ahead(key_words, key), KEYS, tile, words)
                for i in range(ROWS):
                    put(scores, (key + i) * LANES, _unscaled(like, products[i], key_scales, key + i))
            if get(visible, lane) < start + taken:
                _mask(scores, taken, load(visible, lane) - splat(start))
            fade, gain = _softmax(like, scores, taken, load(query_scales, lane), ahead(peaks, lane), ahead(sums, lane))
            for channel in range(0, padded, ROWS):
                products = _multiply(like, ahead(value_words, channel), padded, scores, taken // per)
                for i in range(ROWS):
                    own = ahead(total, (channel + i) * LANES)
                    put(own, 0, load(own, 0) * fade + _unscaled(like, products[i], value_scales, channel + i) * gain)

    for lane in range(count):
        token, member = divmod(first + lane, group)
        result, place = row(out, (token, head * group + member)), lane // LANES * LANES * padded + lane % LANES
        share = float32(1) / get(sums, lane)
        for i in range(size):
            put(result, i, get(totals, place + i * LANES) * share)


@inlined
def _row_words(like: Pointer, x: Pointer, size: int, out: Pointer, stride: int) -> float:
    """A query or a key as words. Returns their scale."""
    per = values_per_word(like)
    steps = float32(NORM) * inverse_norm(x, size, 1, 1e-20) if in_integers(like) else float32(1)
    words = size // per
    for i in range(words):
        put(out, i * stride, word(like, get(x, i) * steps, get(x, size - words + i) * steps))
    scale: float = float32(1) / steps
    return scale


@routine
def _key_words(
    like: Pointer, keys: Array, values: Array, context: Array, head: int, count: int, out: Pointer, scales: Pointer
) -> None:
    """A row of words for each key, while its value is fetched. Past the end, the last key repeats, to be masked."""
    size, last = keys.shape[2], len(context) - 1
    for j in range(count):
        for i in range(0, size, 16):
            prefetch(row(keys, (context[min(j + 4, last)], head)), i)
            prefetch(row(values, (context[min(j, last)], head)), i)
        key, words = row(keys, (context[min(j, last)], head)), ahead(out, j * (size // values_per_word(like)))
        put(scales, j, _row_words(like, key, size, words, 1))


@routine
def _value_words(
    like: Pointer, values: Array, context: Array, head: int, count: int, padded: int, out: Pointer, scales: Pointer
) -> None:
    size, last, per = values.shape[2], len(context) - 1, values_per_word(like)
    inverses = ahead(scales, padded)
    if in_integers(like):
        for i in range(size):
            put(scales, i, 1e-20)
        for j in range(count):
            x = row(values, (context[min(j, last)], head))
            for i in range(size):
                put(scales, i, get(scales, i) + get(x, i) * get(x, i))
        for i in range(size):
            put(scales, i, math.sqrt(get(scales, i)) / float32(_VALUE_NORM))
            put(inverses, i, float32(1) / get(scales, i))
    for j in range(count // per):
        low = row(values, (context[min(j * per, last)], head))
        high = row(values, (context[min(j * per + per - 1, last)], head))
        for i in range(size):
            steps = get(inverses, i) if in_integers(like) else float32(1)
            put(out, j * padded + i, word(like, get(low, i) * steps, get(high, i) * steps))


@inlined
def _unscaled(like: Pointer, sums: Vector, scales: Pointer, index: int) -> Vector:
    return integer_sums(sums) * splat(get(scales, index)) if in_integers(like) else sums


@inlined
def _mask(scores: Pointer, count: int, visible: Vector) -> None:
    for key in range(count):
        ceiling = (visible - splat(key + 0.5)) * splat(_HUGE)
        put(scores, key * LANES, smaller(load(scores, key * LANES), ceiling))


@inlined
def _softmax(
    like: Pointer, scores: Pointer, count: int, scale: Vector, peaks: Pointer, sums: Pointer
) -> tuple[Vector, Vector]:
    """Turn scores into words of weights. Returns what the earlier keys, and these, count for under the running peak."""
    per, own_peak, total = values_per_word(like), splat(-_HUGE), splat(0)
    for key in range(0, count, 2):
        own_peak = larger(own_peak, larger(load(scores, key * LANES), load(scores, (key + 1) * LANES)))
    ones = word(like, splat(1), splat(1))
    for j in range(count // per):
        low = (load(scores, j * per * LANES) - own_peak) * scale + splat(_WEIGHT_BITS)
        high = (load(scores, (j * per + per - 1) * LANES) - own_peak) * scale + splat(_WEIGHT_BITS)
        weights = word(like, rough_exp2(low), rough_exp2(high)) if per == 2 else exp2(low)
        total = add_products(like, total, weights, ones)
        put(scores, j * LANES, weights)
    peak = larger(load(peaks, 0), own_peak)
    fade, gain = exp2((load(peaks, 0) - peak) * scale), exp2((own_peak - peak) * scale)
    put(peaks, 0, peak)
    put(sums, 0, load(sums, 0) * fade + (integer_sums(total) if in_integers(like) else total) * gain)
    return fade, gain


@inlined
def _multiply(like: Pointer, a: Pointer, a_step: int, b: Pointer, steps: int) -> tuple[Vector, ...]:
    """`Σ a[r + j * a_step] * b[j]` for `ROWS` vectors, all held in registers."""
    t0 = t1 = t2 = t3 = t4 = t5 = t6 = t7 = splat(0)
    for j in range(steps):
        column, lanes = ahead(a, j * a_step), load(b, j * LANES)
        t0 = add_products(like, t0, splat(get(column, 0)), lanes)
        t1 = add_products(like, t1, splat(get(column, 1)), lanes)
        t2 = add_products(like, t2, splat(get(column, 2)), lanes)
        t3 = add_products(like, t3, splat(get(column, 3)), lanes)
        t4 = add_products(like, t4, splat(get(column, 4)), lanes)
        t5 = add_products(like, t5, splat(get(column, 5)), lanes)
        if ROWS == 8:
            t6 = add_products(like, t6, splat(get(column, 6)), lanes)
            t7 = add_products(like, t7, splat(get(column, 7)), lanes)
    return t0, t1, t2, t3, t4, t5, t6, t7
