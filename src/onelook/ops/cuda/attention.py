"""Flash attention: of runs to their ancestors' rows, read in place, and of an image's patches to each other."""

import math

import triton
import triton.language as tl
from torch import Tensor

from onelook.ops.cuda.elementwise import head_strides, pool_at
from onelook.ops.cuda.tables import CHUNK, PlacedBatch
from onelook.ops.cuda.tiles import Tuning, block
from onelook.ops.interface import KeyValues


def attend(queries: Tensor, cache: KeyValues, batch: PlacedBatch, tuning: Tuning) -> Tensor:
    _, heads, size = queries.shape
    out, tables = queries.new_empty(queries.shape), batch.tables
    _attend_runs[heads, len(tables.chunks) // 4](
        queries.contiguous(), *map(batch.address, cache), tables.chunks, tables.contexts, out, _log2_scale(size),
        heads, cache.keys.shape[1], size, block(size), CHUNK, tuning.key_block, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


def attend_all(queries: Tensor, keys: Tensor, values: Tensor, count: Tensor) -> Tensor:
    """Attention among the first `count` patches, which is a number on the device. Later rows are left unwritten."""
    patches, heads, size = queries.shape
    out, rows = queries.new_empty(queries.shape), 128 if size <= 64 else 64
    _attend_patches[triton.cdiv(patches, rows), heads](
        queries.contiguous(), keys.contiguous(), values, count, out, _log2_scale(size), *head_strides(values),
        heads, size, block(size), rows, 64, num_warps=4, num_stages=3 if size <= 64 else 2,
    )  # fmt: skip
    return out


def _log2_scale(size: int) -> float:
    return math.log2(math.e) / math.sqrt(size)


@triton.jit
def _online_softmax(scores, scale, values, row_max, row_sum, total):
    """Add a block of keys to a running softmax in base 2. Each query must see a key in its first block."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
    total = tl.dot(weights.to(values.dtype), values, total * rescale[:, None])
    return new_max, row_sum * rescale + tl.sum(weights, 1), total


@triton.jit
def _attend_runs(
    queries, keys_address, values_address, chunks, contexts, out, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Each program attends from one head of one chunk of a run to that run's context."""
    head, chunk = tl.program_id(0), chunks + 4 * tl.program_id(1)
    length = tl.load(chunk + 1).to(tl.int32)
    if length == 0:
        return
    context, before = contexts + tl.load(chunk + 2), tl.load(chunk + 3).to(tl.int32)
    keys, values = pool_at(keys_address, out.dtype.element_ty), pool_at(values_address, out.dtype.element_ty)
    step, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH)[None, :]
    place, inside = ((tl.load(chunk) + step) * HEADS + head) * SIZE + column, (step < length) & (column < SIZE)
    q = tl.load(queries + place, inside, 0.0)
    row_max, row_sum = tl.full((CHUNK,), float("-inf"), tl.float32), tl.full((CHUNK,), 0.0, tl.float32)
    total = tl.full((CHUNK, WIDTH), 0.0, tl.float32)
    for start in range(0, before + length, KEYS):
        key = start + tl.arange(0, KEYS)
        row = tl.load(context + tl.minimum(key, before + length - 1))[:, None]  # Later keys repeat the last, unseen.
        at = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * SIZE + column
        k, v = tl.load(keys + at, column < SIZE, 0.0), tl.load(values + at, column < SIZE, 0.0)
        scores = tl.where(key[None, :] <= before + step, tl.dot(q, tl.trans(k)), float("-inf"))
        row_max, row_sum, total = _online_softmax(scores, scale, v, row_max, row_sum, total)
    tl.store(out + place, total / row_sum[:, None], inside)


@triton.jit
def _attend_patches(
    queries, keys, values, count, out, scale, value_stride, value_head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Each program attends from one head of one block of patches to all the patches."""
    patches, head = tl.load(count).to(tl.int32), tl.program_id(1)
    patch, column = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    place, inside = (patch * HEADS + head) * SIZE + column, (patch < patches) & (column < SIZE)
    q = tl.load(queries + place, inside, 0.0)
    row_max, row_sum = tl.full((ROWS,), float("-inf"), tl.float32), tl.full((ROWS,), 0.0, tl.float32)
    total = tl.full((ROWS, WIDTH), 0.0, tl.float32)
    key, whole = tl.arange(0, KEYS), patches // KEYS * KEYS
    keys += (key[:, None] * HEADS + head) * SIZE + column
    values += key[:, None] * value_stride + head * value_head_stride + column
    for start in range(0, whole, KEYS):
        k = tl.load(keys + start * HEADS * SIZE, column < SIZE, 0.0)
        v = tl.load(values + start * value_stride, column < SIZE, 0.0)
        row_max, row_sum, total = _online_softmax(tl.dot(q, tl.trans(k)), scale, v, row_max, row_sum, total)
    if whole < patches:  # Only the last block of keys pays for masks.
        present = (whole + key[:, None] < patches) & (column < SIZE)
        k = tl.load(keys + whole * HEADS * SIZE, present, 0.0)
        v = tl.load(values + whole * value_stride, present, 0.0)
        scores = tl.where(whole + key[None, :] < patches, tl.dot(q, tl.trans(k)), float("-inf"))
        row_max, row_sum, total = _online_softmax(scores, scale, v, row_max, row_sum, total)
    tl.store(out + place, total / row_sum[:, None], inside)
