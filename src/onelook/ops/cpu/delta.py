"""The Gated DeltaNet between its projections: convolution, delta rule and gated norm in one kernel.

Value heads are independent, so a thread takes one head through all runs in order, and a child finds its parent's state
already written. The state's columns are independent too: one vector's width of them stays in the first-level cache
while a chunk of tokens goes by.
"""

import math

import torch
from numba import float32, prange
from torch import Tensor

from onelook.ops.batch import NO_SLOT, Batch
from onelook.ops.cpu.elementwise import inverse_norm, sigmoid
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, Pointer, inlined, kernel, routine, workspace
from onelook.ops.cpu.simd import ahead, get, load, put, row, splat
from onelook.ops.interface import DeltaState, DeltaWeights
from onelook.ops.reference import L2_EPS

CHUNK = 32


def delta_net(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
    _, heads, key_size, value_size = state.recurrent.shape
    out = torch.empty((len(qkvz), heads * value_size), dtype=qkvz.dtype)
    padded = -(-value_size // LANES) * LANES
    scratch = workspace(key_size * padded + (2 * CHUNK + len(weights.conv) + 1) * (padded + 2 * key_size) + 2 * CHUNK)
    small = weights.conv, weights.decay_rate, weights.dt_bias, weights.norm.scale, weights.norm.eps
    _delta_net(qkvz, ba, *small, *state, batch.starts, batch.slots, scratch.zero_(), out)
    return out


@kernel
def _delta_net(
    qkvz: Array,
    ba: Array,
    conv: Array,
    decay_rate: Array,
    dt_bias: Array,
    scale: Array,
    eps: float,
    recurrent: Array,
    tails: Array,
    starts: Array,
    slots: Array,
    scratch: Array,
    out: Array,
) -> None:
    heads, threads = recurrent.shape[1], len(scratch)
    for thread in prange(threads):
        for head in range(thread * heads // threads, (thread + 1) * heads // threads):
            for run in range(len(slots)):
                tokens, memory = slice(starts[run], starts[run + 1]), row(scratch, (thread,))
                weights = conv, decay_rate[head], dt_bias[head], row(scale, ()), eps
                _run(qkvz[tokens], ba[tokens], weights, recurrent, tails, slots[run], head, memory, out[tokens])


@routine
def _run(
    qkvz: Array,
    ba: Array,
    weights: tuple[Array, float, float, Pointer, float],
    recurrent: Array,
    tails: Array,
    slots: Array,
    head: int,
    memory: Pointer,
    out: Array,
) -> None:
    conv, decay_rate, dt_bias, scale, eps = weights
    _, heads, key_size, value_size = recurrent.shape
    source, target = slots[0], slots[1]
    tail, channels = len(conv) - 1, conv.shape[1]
    key_width = (channels - heads * value_size) // 2
    key_column = head // (heads * key_size // key_width) * key_size
    padded = -(-value_size // LANES) * LANES
    width = padded + 2 * key_size
    parts = (  # column of the projection, column of our rows, size
        (2 * key_width + head * value_size, 0, value_size),
        (key_column, padded, key_size),
        (key_width + key_column, padded + key_size, key_size),
    )

    state = memory  # [block of columns, key channel, lane]
    mixed = ahead(state, key_size * padded)  # [token, value | query | key]; the output replaces the value
    window = ahead(mixed, (CHUNK + 1) * width)  # the same before the convolution, led by the tail
    decays = ahead(window, (CHUNK + tail) * width)
    betas = ahead(decays, CHUNK)

    if source == NO_SLOT:
        _clear(state, key_size * padded)
        _clear(window, tail * width)
    else:
        _exchange(state, window, width, parts, recurrent[source, head], tails[source], False)

    for start in range(0, len(qkvz), CHUNK):
        count = min(CHUNK, len(qkvz) - start)
        for t in range(count):
            for column, place, size in parts:
                _copy(ahead(row(qkvz, (start + t,)), column), ahead(window, (tail + t) * width + place), size)
        for t in range(count):
            for column, place, size in parts:
                _convolve(ahead(window, t * width + place), width, conv, column, size, ahead(mixed, t * width + place))
            query, key = ahead(mixed, t * width + padded), ahead(mixed, t * width + padded + key_size)
            _scale(query, key_size, inverse_norm(query, key_size, 1, L2_EPS) / math.sqrt(key_size))
            _scale(key, key_size, inverse_norm(key, key_size, 1, L2_EPS))
            gates = row(ba, (start + t,))
            step = get(gates, heads + head) + dt_bias
            put(betas, t, sigmoid(get(gates, head)))
            put(decays, t, math.exp(decay_rate * (max(step, 0.0) + math.log1p(math.exp(-abs(step))))))
        for t in range(tail):
            _copy(ahead(window, (count + t) * width), ahead(window, t * width), width)

        for column in range(0, padded, LANES):
            block, values = ahead(state, column * key_size), ahead(mixed, column)
            _recur(block, values, ahead(mixed, padded), width, key_size, decays, betas, count)

        for t in range(count):
            result, z = ahead(mixed, t * width), ahead(row(qkvz, (start + t,)), channels + head * value_size)
            y = ahead(row(out, (start + t,)), head * value_size)
            factor = inverse_norm(result, value_size, value_size, eps)
            for i in range(value_size):
                put(y, i, get(result, i) * factor * get(scale, i) * get(z, i) * sigmoid(get(z, i)))

    if target != NO_SLOT:  # heads that share a key write the same tail for it
        _exchange(state, window, width, parts, recurrent[target, head], tails[target], True)


@routine
def _recur(
    state: Pointer,
    values: Pointer,
    queries: Pointer,
    width: int,
    size: int,
    decays: Pointer,
    betas: Pointer,
    count: int,
) -> None:
    """One sweep of the state for each token: update it, read it by the query, and read it by the next token's key."""
    recalled = splat(0)
    for i in range(size):
        recalled = recalled + splat(get(queries, size + i)) * load(state, i * LANES)
    for t in range(count):
        query, decay = ahead(queries, t * width), splat(get(decays, t))
        key, next_key = ahead(query, size), ahead(query, width + size)
        update = splat(get(betas, t)) * (load(values, t * width) - decay * recalled)
        result = recalled = splat(0)
        for i in range(size):
            cell = load(state, i * LANES) * decay + splat(get(key, i)) * update
            put(state, i * LANES, cell)
            result = result + splat(get(query, i)) * cell
            recalled = recalled + splat(get(next_key, i)) * cell
        put(values, t * width, result)


@routine
def _exchange(
    state: Pointer,
    window: Pointer,
    width: int,
    parts: tuple[tuple[int, int, int], ...],
    recurrent: Array,
    tails: Array,
    save: bool,
) -> None:
    """Copy one head's state and tail from a slot or, with `save`, to it."""
    key_size, value_size = recurrent.shape
    for i in range(key_size):
        for column in range(0, value_size, LANES):
            ours, theirs = ahead(state, column * key_size + i * LANES), ahead(row(recurrent, (i,)), column)
            source, target = (ours, theirs) if save else (theirs, ours)
            if column + LANES <= value_size:
                put(target, 0, load(source, 0))
            else:
                _copy(source, target, value_size - column)
    for t in range(len(tails)):
        for column, place, size in parts:
            ours, theirs = ahead(window, t * width + place), ahead(row(tails, (t,)), column)
            _copy(ours if save else theirs, theirs if save else ours, size)


@inlined
def _convolve(window: Pointer, width: int, conv: Array, column: int, size: int, out: Pointer) -> None:
    _clear(out, size)
    for tap in range(len(conv)):
        weights, inputs = ahead(row(conv, (tap,)), column), ahead(window, tap * width)
        for i in range(size):
            put(out, i, get(out, i) + get(weights, i) * get(inputs, i))
    for i in range(size):
        put(out, i, get(out, i) * sigmoid(get(out, i)))


@inlined
def _copy(source: Pointer, target: Pointer, size: int) -> None:
    for i in range(size):
        put(target, i, get(source, i))


@inlined
def _clear(x: Pointer, size: int) -> None:
    for i in range(size):
        put(x, i, 0)


@inlined
def _scale(x: Pointer, size: int, factor: float) -> None:
    for i in range(size):
        put(x, i, get(x, i) * float32(factor))
