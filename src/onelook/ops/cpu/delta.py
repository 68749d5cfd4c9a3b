"""The Gated DeltaNet between its projections: the convolution and the delta rule in one kernel, then the gated norm.

The columns of a head's state are independent. They are cut into *strips* one vector wide, and a strip stays in the
first-level cache while a chunk of tokens goes by. A task takes some strips of one key head through all runs in order,
so a child finds its parent's state already written. Tokens go one at a time, as in the definition, which makes the
result the same wherever a prompt is cut into runs. The *tail* is the convolution's input for the last few tokens.
"""

import math

import torch
from numba import float32, prange
from torch import Tensor

from onelook.ops.batch import NO_SLOT, Batch
from onelook.ops.cpu import buffers
from onelook.ops.cpu.elementwise import copy_row, inverse_norm, sigmoid, silu
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel, routine, thread_count, workspace
from onelook.ops.cpu.simd import LINE, ahead, exp, get, lane_sum, load, prefetch, prefetch_far, put, row, splat
from onelook.ops.cpu.work_queue import next_task, work_queue
from onelook.ops.delta_rule import L2_EPS
from onelook.ops.interface import DeltaState, DeltaWeights

CHUNK = 32
"""How many tokens are convolved at a time. Each strip is then updated for all of them before the next strip is."""
_STATE_AHEAD = 1024
"""How early a slot is fetched, since the CPU's own prefetching stops at the end of each page."""


def delta_net(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
    _, heads, key_size, value_size = state.recurrent.shape
    taps, channels = weights.conv.shape
    key_heads = (channels - heads * value_size) // (2 * key_size)
    # A task convolves its queries and keys itself, so a key head is split only as far as the threads need.
    strips = all_strips = heads // key_heads * -(-value_size // LANES)
    while strips % 2 == 0 and key_heads * all_strips // strips < 2 * thread_count():
        strips //= 2
    padded = -(-key_size // LANES) * LANES
    width = 2 * padded + strips * LANES
    scratch = workspace(strips * padded * LANES + (2 * CHUNK + 2 * taps) * width + 2 * CHUNK)
    if key_size % LANES or value_size % LANES:
        scratch.fill(0)
    raw = buffers.tensor(len(qkvz), heads * value_size)
    small = weights.conv, weights.decay_rate, weights.dt_bias, L2_EPS
    _delta_rule(qkvz, ba, *small, *state, batch.starts, batch.slots, strips, work_queue(), scratch, raw)
    out = raw if qkvz.dtype == torch.float32 else buffers.tensor(*raw.shape, dtype=qkvz.dtype)
    _gated_norm(raw, qkvz[:, channels:], weights.norm.scale, weights.norm.eps, out)
    return out


@kernel
def _gated_norm(x: Array, z: Array, scale: Array, eps: float, out: Array) -> None:
    size = len(scale)
    for token in prange(len(x)):
        for first in range(0, x.shape[1], size):
            own, gate = ahead(row(x, (token,)), first), ahead(row(z, (token,)), first)
            y = ahead(row(out, (token,)), first)
            factor, weights, whole = inverse_norm(own, size, size, eps), row(scale, ()), size & -LANES
            for i in range(0, whole, LANES):
                put(y, i, load(own, i) * factor * load(weights, i) * silu(load(gate, i)))
            for i in range(whole, size):
                put(y, i, get(own, i) * factor * get(weights, i) * silu(get(gate, i)))


@kernel
def _delta_rule(
    qkvz: Array,
    ba: Array,
    conv: Array,
    decay_rate: Array,
    dt_bias: Array,
    eps: float,
    recurrent: Array,
    tails: Array,
    starts: Array,
    slots: Array,
    strips: int,
    queue: Array,
    scratch: Array,
    out: Array,
) -> None:
    all_strips = recurrent.shape[1] * -(-recurrent.shape[3] // LANES)
    for thread in prange(len(scratch)):
        while True:
            first = next_task(queue) * strips
            if first >= all_strips:
                break
            weights, state = (conv, decay_rate, dt_bias, eps), (recurrent, tails)
            _task(qkvz, ba, *weights, *state, starts, slots, first, strips, row(scratch, (thread,)), out)


@routine
def _task(
    qkvz: Array,
    ba: Array,
    conv: Array,
    decay_rate: Array,
    dt_bias: Array,
    eps: float,
    recurrent: Array,
    tails: Array,
    starts: Array,
    slots: Array,
    first: int,
    strips: int,
    memory: Pointer,
    out: Array,
) -> None:
    _, heads, key_size, value_size = recurrent.shape
    taps, channels = conv.shape
    per_head, padded, tail = -(-value_size // LANES), -(-key_size // LANES) * LANES, taps - 1
    width, key_width = 2 * padded + strips * LANES, (channels - heads * value_size) // 2
    query = first // per_head // (heads * key_size // key_width) * key_size
    columns = query, key_width, key_size, value_size, first, strips

    # A row of ours holds a token's query, its key and the task's strips of its value, each padded with zeros.
    state = memory  # [strip, key channel, lane]
    filters = ahead(state, strips * padded * LANES)  # [tap, row]
    window = ahead(filters, taps * width)  # [token, row], led by the tail
    mixed = ahead(window, (tail + CHUNK) * width)  # the same after the convolution, where outputs replace values
    decays = ahead(mixed, (CHUNK + 1) * width)
    betas = ahead(decays, CHUNK)
    for tap in range(taps):
        _exchange_row(row(conv, (tap,)), columns, ahead(filters, tap * width), False)

    for run in range(len(slots)):
        source, target = slots[run, 0], slots[run, 1]
        if source == NO_SLOT or padded != key_size:  # The padding could still hold another run's NaN.
            _clear(state, strips * padded * LANES)
        if source == NO_SLOT:
            _clear(window, tail * width)
        else:
            _exchange_state(recurrent[source], tails[source], columns, state, window, False)

        for start in range(starts[run], starts[run + 1], CHUNK):
            count = min(CHUNK, starts[run + 1] - start)
            for t in range(count):
                _exchange_row(row(qkvz, (start + t,)), columns, ahead(window, (tail + t) * width), False)
                own = ahead(mixed, t * width)
                _convolve(ahead(window, t * width), filters, taps, width, own)
                _normalise(own, padded, eps, 1 / math.sqrt(key_size))
                _normalise(ahead(own, padded), padded, eps, 1.0)
            # The last token's sweep reads a next key too, where old bits could be slow subnormals.
            _clear(ahead(mixed, count * width + padded), padded)
            for t in range(tail):
                copy_row(ahead(window, (count + t) * width), width, ahead(window, t * width))

            for strip in range(strips):
                head, column = (first + strip) // per_head, (first + strip) % per_head * LANES
                if strip == 0 or column == 0:
                    for t in range(count):
                        gates = row(ba, (start + t,))
                        step = get(gates, heads + head) + dt_bias[head]
                        softplus = max(step, float32(0)) + math.log1p(exp(-abs(step)))
                        put(decays, t, math.exp(decay_rate[head] * softplus))
                        put(betas, t, sigmoid(get(gates, head)))
                values = ahead(mixed, 2 * padded + strip * LANES)
                own, place = ahead(state, strip * padded * LANES), head * value_size + column
                recalled = _recall(own, ahead(mixed, padded), padded)
                for t in range(count):
                    # The CPU does not foresee a stride of many pages, so each strip fetches some of the next chunk.
                    later, result = row(qkvz, (start + t + CHUNK,)), ahead(row(out, (start + t,)), place)
                    for i in range(strip * LINE, key_size, strips * LINE):
                        prefetch_far(later, query + i)
                        prefetch_far(later, key_width + query + i)
                    for i in range(0, LANES, LINE):
                        prefetch_far(later, 2 * key_width + place + i)
                        prefetch(result, i)
                    token, value = ahead(mixed, t * width), ahead(values, t * width)
                    update = (load(value, 0) - recalled * get(decays, t)) * get(betas, t)
                    output, recalled = _sweep(own, token, width, padded, get(decays, t), update)
                    put(value, 0, output)
                    _copy(value, min(LANES, value_size - column), result)

        if target != NO_SLOT:  # Tasks that share a key head write the same tail for it.
            _exchange_state(recurrent[target], tails[target], columns, state, window, True)


@inlined
def _recall(state: Pointer, key: Pointer, size: int) -> Vector:
    """The product of a key with a strip: the value that the state recalls for it. It sums in `_sweep`'s order."""
    even = odd = splat(0)
    for i in range(0, size, 2):
        even = even + load(state, i * LANES) * get(key, i)
        odd = odd + load(state, (i + 1) * LANES) * get(key, i + 1)
    return even + odd


@inlined
def _sweep(
    state: Pointer, query: Pointer, width: int, size: int, decay: float, update: Vector
) -> tuple[Vector, Vector]:
    """Update a strip for one token. Returns what it then holds for that token's query, and for the next token's key.

    Even and odd channels have sums of their own, so that one need not wait for the other.
    """
    key, next_key = ahead(query, size), ahead(query, width + size)
    even = odd = even_output = odd_output = splat(0)
    for i in range(0, size, 2):
        first = update * get(key, i) + load(state, i * LANES) * decay
        second = update * get(key, i + 1) + load(state, (i + 1) * LANES) * decay
        put(state, i * LANES, first)
        put(state, (i + 1) * LANES, second)
        even_output, odd_output = even_output + first * get(query, i), odd_output + second * get(query, i + 1)
        even, odd = even + first * get(next_key, i), odd + second * get(next_key, i + 1)
    return even_output + odd_output, even + odd


@routine
def _exchange_row(theirs: Pointer, columns: tuple[int, ...], ours: Pointer, save: bool) -> None:
    """Copy the task's channels from a row in the projection's order or, with `save`, to it."""
    query, key_width, key_size, value_size, first, strips = columns
    per_head, padded = -(-value_size // LANES), -(-key_size // LANES) * LANES
    head, column = divmod(first, per_head)
    for part in range(2 + strips):
        if part < 2:
            place, own, size = query + part * key_width, part * padded, key_size
        else:
            place, own = 2 * key_width + head * value_size + column * LANES, 2 * padded + (part - 2) * LANES
            size = min(LANES, value_size - column * LANES)
            head, column = (head, column + 1) if column + 1 < per_head else (head + 1, 0)
        if save:
            _copy(ahead(ours, own), size, ahead(theirs, place))
        else:
            _copy(ahead(theirs, place), size, ahead(ours, own))


@routine
def _exchange_state(
    recurrent: Array, tails: Array, columns: tuple[int, ...], state: Pointer, window: Pointer, save: bool
) -> None:
    """Copy the task's strips and tail from a slot or, with `save`, to it."""
    _, _, key_size, value_size, first, strips = columns
    per_head, padded = -(-value_size // LANES), -(-key_size // LANES) * LANES
    start = divmod(first, per_head)
    for i in range(key_size):  # In this order, each head's part of the slot is one stretch of memory.
        head, column = start
        for strip in range(strips):
            ours, theirs = ahead(state, (strip * padded + i) * LANES), ahead(row(recurrent, (head, i)), column * LANES)
            for j in range(0, LANES, LINE):
                prefetch(theirs, _STATE_AHEAD + j)
            _copy(ours if save else theirs, min(LANES, value_size - column * LANES), theirs if save else ours)
            head, column = (head, column + 1) if column + 1 < per_head else (head + 1, 0)
    for t in range(len(tails)):
        _exchange_row(row(tails, (t,)), columns, ahead(window, t * (2 * padded + strips * LANES)), save)


@inlined
def _convolve(window: Pointer, filters: Pointer, taps: int, width: int, out: Pointer) -> None:
    """The causal convolution and its SiLU, for one token."""
    for i in range(0, width, LANES):
        total = splat(0)
        for tap in range(taps):
            total = total + load(filters, tap * width + i) * load(window, tap * width + i)
        put(out, i, silu(total))


@inlined
def _normalise(x: Pointer, size: int, eps: float, length: float) -> None:
    squares = splat(0)
    for i in range(0, size, LANES):
        squares = squares + load(x, i) * load(x, i)
    factor = float32(length) / math.sqrt(lane_sum(squares) + float32(eps))
    for i in range(0, size, LANES):
        put(x, i, load(x, i) * factor)


@inlined
def _copy(source: Pointer, size: int, target: Pointer) -> None:
    """As `copy_row`, without the checks that a short row cannot pay for."""
    for i in range(0, size - LANES + 1, LANES):
        put(target, i, load(source, i))
    if size % LANES:
        copy_row(ahead(source, size & -LANES), size % LANES, ahead(target, size & -LANES))


@inlined
def _clear(x: Pointer, size: int) -> None:
    for i in range(size):
        put(x, i, 0)
