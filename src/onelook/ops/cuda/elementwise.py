"""Kernels that treat each token alone. They compute in float32 whatever they load and store."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onelook.ops.cuda.tiles import block, rows_for
from onelook.ops.interface import Norm, Rotation


def add_norm(residual: Tensor, update: Tensor | None, norm: Norm, out: Tensor) -> Tensor:
    """`Ops.add_norm` into `out`, whose rows may have gaps between them."""
    tokens, size = residual.shape
    rows = rows_for(block(size))
    strides = residual.stride(0), 0 if update is None else update.stride(0), out.stride(0)
    _add_norm[(triton.cdiv(tokens, rows),)](
        residual, update, *norm, out, tokens, *strides, size, rows, block(size), num_warps=8
    )
    return out


def gate(x: Tensor, gates: Tensor, *, silu: bool, norm: Norm | None = None, out: Tensor | None = None) -> Tensor:
    """`x`, with each head RMS-normalised if asked, times the sigmoid or SiLU of `gates`: `[tokens, heads, size]`.

    The tokens of `out` may have gaps between them.
    """
    tokens, heads, size = x.shape
    width = block(size) if norm else min(block(size), 1024)
    out, rows = x.new_empty(x.shape) if out is None else out, rows_for(width)
    strides = *head_strides(x), *head_strides(gates), out.stride(0)
    scale, eps = (norm.scale, norm.eps) if norm else (None, 0.0)
    _gate[triton.cdiv(tokens * heads, rows), triton.cdiv(size, width)](
        x, gates, scale, eps, out, tokens, *strides, heads, size, silu, rows, width
    )
    return out


def swiglu(x: Tensor, out: Tensor) -> Tensor:
    gates, values = x[:, None].chunk(2, dim=2)
    gate(values, gates, silu=True, out=out[:, None])
    return out


def gelu(x: Tensor, out: Tensor) -> Tensor:
    """PyTorch's own is slow where the rows of `out` have gaps between them."""
    tokens, size = x.shape
    width = min(block(size), 1024)
    _gelu[tokens, triton.cdiv(size, width)](x, out, x.stride(0), out.stride(0), size, width)
    return out


def rotate(x: Tensor, rotation: Rotation, norm: Norm | None) -> Tensor:
    tokens, heads, size = x.shape
    cos, sin = (part.contiguous() for part in rotation)
    out, rows, pairs = x.new_empty(x.shape), rows_for(block(size)), cos.shape[1]
    scale, eps = (norm.scale, norm.eps) if norm else (None, 0.0)
    _rotate[(triton.cdiv(tokens * heads, rows),)](
        x, cos, sin, scale, eps, out, tokens, *head_strides(x), heads, size, pairs, rows, block(size), block(pairs)
    )
    return out


def scatter(x: Tensor, pool_address: Tensor, pool_rows: Tensor) -> None:
    """Copy each token of `[tokens, heads, size]` to its row of a pool, if it has one."""
    tokens, heads, size = x.shape
    rows = rows_for(block(size))
    _scatter[(triton.cdiv(tokens * heads, rows),)](
        x, pool_address, pool_rows, tokens, *head_strides(x), heads, size, rows, block(size)
    )


def logits(hidden: Tensor, weight: Tensor) -> Tensor:
    out = torch.empty((len(hidden), len(weight)), dtype=torch.float32, device=hidden.device)
    _logits[triton.cdiv(len(weight), 64), triton.cdiv(len(hidden), 16)](
        hidden.contiguous(), weight.contiguous(), out, *out.shape, hidden.shape[1], 16, 64, 32, num_stages=3
    )
    return out


def head_strides(x: Tensor) -> tuple[int, int]:
    """The strides between tokens and between heads. A lone head's is arbitrary, and a new value would compile anew."""
    return x.stride(0), x.stride(1) if x.shape[1] > 1 else 0


@triton.jit
def pool_at(address, dtype: tl.constexpr):
    """The pointer in a cell of `Tables.addresses`."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    residual, update, scale, bias, eps, out, tokens, residual_stride, update_stride, out_stride,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (token < tokens) & (column < SIZE)
    x = tl.load(residual + token * residual_stride + column, inside, 0.0)
    if update is not None:
        x += tl.load(update + token * update_stride + column, inside, 0.0).to(tl.float32)
        tl.store(residual + token * residual_stride + column, x, inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / SIZE, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps) * tl.load(scale + column, column < SIZE, 0.0)
    if bias is not None:
        x += tl.load(bias + column, column < SIZE, 0.0)
    tl.store(out + token * out_stride + column, x, inside)


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    values, gates, scale, eps, out, tokens, token_stride, head_stride, gate_token_stride, gate_head_stride, out_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token, head = (row // HEADS).to(tl.int64), row % HEADS
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    inside = (token < tokens) & (column < SIZE)
    x = tl.load(values + token * token_stride + head * head_stride + column, inside, 0.0).to(tl.float32)
    g = tl.load(gates + token * gate_token_stride + head * gate_head_stride + column, inside, 0.0).to(tl.float32)
    if scale is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps) * tl.load(scale + column, column < SIZE, 0.0)
    if SILU:
        x *= g
    tl.store(out + token * out_stride + head * SIZE + column, x / (1 + tl.exp(-g)), inside)


@triton.jit
def _gelu(values, out, stride, out_stride, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """The tanh form, in which `(1 + tanh(u)) / 2` is `sigmoid(2u)`."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(values + token * stride + column, column < SIZE, 0.0).to(tl.float32)
    twice = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    tl.store(out + token * out_stride + column, x / (1 + tl.exp(-twice)), column < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    values, cosines, sines, scale, eps, out, tokens, token_stride, head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, PAIR_WIDTH: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token = (row // HEADS).to(tl.int64)
    values += token * token_stride + row % HEADS * head_stride
    out += row.to(tl.int64) * SIZE
    column, pair = tl.arange(0, WIDTH)[None, :], tl.arange(0, PAIR_WIDTH)[None, :]
    inside, turning = (token < tokens) & (column < SIZE), (token < tokens) & (pair < PAIRS)
    whole = tl.load(values + column, inside, 0.0).to(tl.float32)
    first = tl.load(values + pair, turning, 0.0).to(tl.float32)
    second = tl.load(values + PAIRS + pair, turning, 0.0).to(tl.float32)
    if scale is not None:
        factor = tl.rsqrt(tl.sum(whole * whole, 1)[:, None] / SIZE + eps)
        whole *= factor * tl.load(scale + column, column < SIZE, 0.0)
        first *= factor * tl.load(scale + pair, pair < PAIRS, 0.0)
        second *= factor * tl.load(scale + PAIRS + pair, pair < PAIRS, 0.0)
    cos = tl.load(cosines + token * PAIRS + pair, turning, 0.0)
    sin = tl.load(sines + token * PAIRS + pair, turning, 0.0)
    tl.store(out + pair, first * cos - second * sin, turning)
    tl.store(out + PAIRS + pair, second * cos + first * sin, turning)
    if 2 * PAIRS < SIZE:
        tl.store(out + column, whole, inside & (column >= 2 * PAIRS))


@triton.jit(do_not_specialize=["tokens"])
def _scatter(
    values, pool_address, pool_rows, tokens, token_stride, head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token, head = (row // HEADS).to(tl.int64), row % HEADS
    column = tl.arange(0, WIDTH)[None, :]
    pool_row = tl.load(pool_rows + token, token < tokens, -1)
    inside = (pool_row >= 0) & (column < SIZE)
    x = tl.load(values + token * token_stride + head * head_stride + column, inside, 0.0)
    tl.store(pool_at(pool_address, values.dtype.element_ty) + (pool_row * HEADS + head) * SIZE + column, x, inside)


@triton.jit(do_not_specialize=["states", "words"])
def _logits(
    hidden, weight, out, states, words,
    SIZE: tl.constexpr, STATES: tl.constexpr, WORDS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    word = (tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS))[None, :]
    state = (tl.program_id(1).to(tl.int64) * STATES + tl.arange(0, STATES))[:, None]
    total = tl.full((STATES, WORDS), 0.0, tl.float32)
    for start in range(0, SIZE, WIDTH):
        column = start + tl.arange(0, WIDTH)
        x = tl.load(hidden + state * SIZE + column[None, :], (state < states) & (column[None, :] < SIZE), 0.0)
        w = tl.load(weight + word * SIZE + column[:, None], (word < words) & (column[:, None] < SIZE), 0.0)
        total = tl.dot(x, w.to(tl.float32), total, input_precision="ieee")
    tl.store(out + state * words + word, total, (state < states) & (word < words))
