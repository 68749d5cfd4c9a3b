"""The Gated DeltaNet on a tree, in the chunked form of the reference op.

Only `_scan` depends on the order of the runs. Each of its programs owns some columns of one head's state and walks the
whole batch, so it has itself written every parent's state that it reads. One launch serves a tree of any depth.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onelook.ops.cuda import elementwise
from onelook.ops.cuda.elementwise import pool_at
from onelook.ops.cuda.tables import CHUNK, PlacedBatch
from onelook.ops.cuda.tiles import Tuning, block, rows_for
from onelook.ops.delta_rule import L2_EPS
from onelook.ops.interface import DeltaState, DeltaWeights

_STATE_COLUMNS = 32
"""The columns of a state that one program owns. The 4B then has 128 programs, about one for each multiprocessor."""


def delta_net(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: PlacedBatch, tuning: Tuning
) -> Tensor:
    _, heads, key_size, value_size = state.recurrent.shape
    tokens, channels, tables = len(qkvz), weights.conv.shape[1], batch.tables
    key_heads = (channels - heads * value_size) // (2 * key_size)
    sizes = channels, heads, key_heads, key_size, block(key_size), CHUNK
    mixed = _convolved(qkvz, weights.conv, state.tails, batch)
    solved, remainder, attended = (qkvz.new_empty((tokens, heads, CHUNK)) for _ in range(3))
    factors = qkvz.new_empty((tokens, heads, 4), dtype=torch.float32)
    _solve[heads, len(tables.chunks) // 4](
        mixed, ba.contiguous(), weights.decay_rate, weights.dt_bias, tables.chunks, solved, remainder, attended,
        factors, L2_EPS, key_size**-0.5, *sizes, num_warps=4, num_stages=1,
    )  # fmt: skip
    out, columns = qkvz.new_empty((tokens, heads, value_size)), min(_STATE_COLUMNS, block(value_size))
    _scan[triton.cdiv(value_size, columns), heads](
        mixed, solved, remainder, attended, factors, batch.address(state.recurrent), tables.runs, tables.run_count,
        out, *sizes, value_size, columns, num_warps=tuning.scan_warps, num_stages=tuning.scan_stages,
    )  # fmt: skip
    z = qkvz[:, channels:].unflatten(1, (heads, value_size))
    return elementwise.gate(out, z, silu=True, norm=weights.norm).flatten(1)


def _convolved(qkvz: Tensor, conv: Tensor, tails: Tensor, batch: PlacedBatch) -> Tensor:
    (taps, channels), tables = conv.shape, batch.tables
    mixed, width = qkvz.new_empty((len(qkvz), channels)), min(256, block(channels))
    rows = rows_for(width)
    _convolve[triton.cdiv(len(qkvz), rows), triton.cdiv(channels, width)](
        qkvz, conv, batch.address(tails), tables.previous, tables.targets, mixed, len(qkvz), qkvz.stride(0),
        channels, taps, rows, width, num_warps=8,
    )  # fmt: skip
    return mixed


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    inputs, weights, tails_address, previous, targets, out, tokens, stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Each token follows `previous` back through the batch, and on into the tail that an earlier pass left."""
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    tails, inside = pool_at(tails_address, tl.float32) + channel, channel < CHANNELS
    target = tl.load(targets + token, token < tokens, -1)
    at, tail_row = tl.where(token < tokens, token, -1), tl.full((ROWS, 1), TAPS - 2, tl.int64)
    total = tl.full((ROWS, WIDTH), 0.0, tl.float32)
    for back in tl.static_range(TAPS):
        x = tl.load(inputs + at * stride + channel, (at >= 0) & inside, 0.0).to(tl.float32)
        x += tl.load(tails + ((-2 - at) * (TAPS - 1) + tail_row) * CHANNELS, (at < -1) & inside, 0.0)
        total += x * tl.load(weights + (TAPS - 1 - back) * CHANNELS + channel, inside, 0.0)
        if back < TAPS - 1:
            tl.store(tails + (target * (TAPS - 1) + TAPS - 2 - back) * CHANNELS, x, (target >= 0) & inside)
            tail_row = tl.where(at < -1, tail_row - 1, tail_row)
            at = tl.where(at >= 0, tl.load(previous + at, at >= 0, -1), at)
    tl.store(out + token * CHANNELS + channel, total / (1 + tl.exp(-total)), (token < tokens) & inside)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))  # A tiny one takes the series of log1p: adding it to one would round a slow decay away.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _inverse(lower, SIZE: tl.constexpr, OPERANDS: tl.constexpr):
    """The inverse of the identity plus the strictly lower triangle `lower`, by joining diagonal blocks in pairs.

    The shorter series in powers of `lower` loses every digit when a chunk's keys are alike, as on a blank screen.
    """
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    lower, width = lower.to(OPERANDS), 2
    while width < SIZE:
        between, blocks = tl.where((apart >= width) & (apart < 2 * width), lower, 0.0), inverse.to(OPERANDS)
        inverse = tl.dot((-tl.dot(blocks, between)).to(OPERANDS), blocks, inverse)
        width *= 2
    return inverse


@triton.jit
def _solve(
    mixed, ba, decay_rate, dt_bias, chunks, solved, remainder, attended, factors, eps, query_scale,
    CHANNELS: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """All that one head of one chunk can compute without the state before it.

    `solved` turns the tokens' errors against that state into their updates, and `attended` turns updates into outputs.
    `remainder` is what rounding to BF16 took from `solved`. Without it, the error on repeated tokens would grow to a
    tenth of the state. Queries and keys are not normalised in memory: their inverse lengths, and the decay, are
    multiplied into `solved`, `attended` and the four `factors` of each token.
    """
    head, chunk = tl.program_id(0), chunks + 4 * tl.program_id(1)
    length = tl.load(chunk + 1).to(tl.int32)
    if length == 0:
        return
    step, column = tl.arange(0, CHUNK), tl.arange(0, KEY_WIDTH)[None, :]
    token, live = tl.load(chunk) + step, step < length
    queries = mixed + token[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE + column
    q = tl.load(queries, live[:, None] & (column < KEY_SIZE), 0.0)
    k = tl.load(queries + KEY_HEADS * KEY_SIZE, live[:, None] & (column < KEY_SIZE), 0.0)
    overlaps, diagonal = tl.dot(k, tl.trans(k)), step[:, None] == step[None, :]
    q_unit = tl.rsqrt(tl.sum(tl.where(diagonal, tl.dot(q, tl.trans(q)), 0.0), 1) + eps) * query_scale
    k_unit = tl.rsqrt(tl.sum(tl.where(diagonal, overlaps, 0.0), 1) + eps)

    b = tl.load(ba + token * 2 * HEADS + head, live, 0.0).to(tl.float32)
    a = tl.load(ba + token * 2 * HEADS + HEADS + head, live, 0.0).to(tl.float32)
    beta = 1 / (1 + tl.exp(-b))
    log_decay = tl.where(live, tl.load(decay_rate + head) * _softplus(a + tl.load(dt_bias + head)), 0.0)
    total = tl.cumsum(log_decay, 0)
    last = tl.sum(tl.where(step == length - 1, total, 0.0), 0)
    between = tl.exp(tl.where(step[:, None] >= step[None, :], total[:, None] - total[None, :], float("-inf")))
    between *= k_unit[None, :]

    entry = token * HEADS + head
    square = entry[:, None] * CHUNK + step[None, :]
    tl.store(attended + square, q_unit[:, None] * between * tl.dot(q, tl.trans(k)), live[:, None])
    tl.store(factors + 4 * entry, q_unit * tl.exp(total), live)
    tl.store(factors + 4 * entry + 1, k_unit * tl.exp(total), live)
    tl.store(factors + 4 * entry + 2, k_unit * tl.exp(last - total), live)
    tl.store(factors + 4 * entry + 3, tl.exp(last), live)

    # The entries lie within ±1, so float16 holds them, with three bits more than BF16 and at the same speed.
    operands: tl.constexpr = tl.float32 if solved.dtype.element_ty == tl.float32 else tl.float16
    coupling = tl.where(step[:, None] > step[None, :], (beta * k_unit)[:, None] * between * overlaps, 0.0)
    inverse = _inverse(coupling, CHUNK, operands) * beta[None, :]
    rounded = inverse.to(solved.dtype.element_ty)
    tl.store(solved + square, rounded, live[:, None])
    tl.store(remainder + square, inverse - rounded.to(tl.float32), live[:, None])


@triton.jit
def _scan(
    mixed, solved, remainder, attended, factors, states_address, runs, run_count, out,
    CHANNELS: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Walks the runs in order, carrying the state in float32. The matmuls take a rounded copy of it."""
    dtype: tl.constexpr = out.dtype.element_ty
    head = tl.program_id(1)
    step, key = tl.arange(0, CHUNK)[:, None], tl.arange(0, KEY_WIDTH)
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    states = pool_at(states_address, tl.float32) + (head * KEY_SIZE + key[:, None]) * VALUE_SIZE + column
    owned = (key[:, None] < KEY_SIZE) & (column < VALUE_SIZE)
    queries = mixed + head // (HEADS // KEY_HEADS) * KEY_SIZE + key[None, :]
    values = mixed + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + column
    for run in range(tl.load(run_count).to(tl.int32)):
        first, length = tl.load(runs + 4 * run), tl.load(runs + 4 * run + 1).to(tl.int32)
        source, target = tl.load(runs + 4 * run + 2), tl.load(runs + 4 * run + 3)
        # The slots are compared as blocks, because Triton's interpreter cannot broadcast a comparison of scalars.
        state = tl.load(states + source * (HEADS * KEY_SIZE * VALUE_SIZE), owned & (source[None, None] >= 0), 0.0)
        for done in range(0, length, CHUNK):
            token, live = first + done + step, done + step < length
            entry = token * HEADS + head
            square = entry * CHUNK + tl.arange(0, CHUNK)[None, :]
            q = tl.load(queries + token * CHANNELS, live & (key[None, :] < KEY_SIZE), 0.0)
            k = tl.load(queries + token * CHANNELS + KEY_HEADS * KEY_SIZE, live & (key[None, :] < KEY_SIZE), 0.0)
            v = tl.load(values + token * CHANNELS, live & (column < VALUE_SIZE), 0.0).to(tl.float32)
            rounded = state.to(dtype)
            errors = (v - tl.load(factors + 4 * entry + 1, live, 0.0) * tl.dot(k, rounded)).to(dtype)
            updates = tl.dot(tl.load(solved + square, live, 0.0), errors)
            updates = tl.dot(tl.load(remainder + square, live, 0.0), errors, updates)
            recalled = tl.load(factors + 4 * entry, live, 0.0) * tl.dot(q, rounded)
            result = tl.dot(tl.load(attended + square, live, 0.0), updates.to(dtype), recalled)
            tl.store(out + entry * VALUE_SIZE + column, result, live & (column < VALUE_SIZE))
            kept = (updates * tl.load(factors + 4 * entry + 2, live, 0.0)).to(dtype)
            state = tl.dot(tl.trans(k), kept, state * tl.load(factors + 4 * ((first + done) * HEADS + head) + 3))
        tl.store(states + target * (HEADS * KEY_SIZE * VALUE_SIZE), state, owned & (target[None, None] >= 0))
        tl.debug_barrier()  # another of this program's threads may load what this one stored
