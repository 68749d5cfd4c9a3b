"""Index tensors with which the plain ops treat many runs of a batch in one call.

Every call to PyTorch is costly on a GPU, so the tree is walked once a pass, here on the host, and never by a layer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onelook.ops.batch import NO_SLOT, Batch, Indexes
from onelook.ops.transfers import upload

CHUNK_SIZES = (64, 32, 16, 8, 4, 2, 1)
QUERY_BLOCK = 512
"""The most queries in one call to attention, which bounds its scores on devices that have no fused kernel."""
SHARED_SCORES = 2**19
"""Runs share a call to attention while it has at most this many scores a head, counting those that are masked."""


def cache_rows(batch: Batch, device: torch.device) -> Tensor:
    return upload(batch.rows, device)


def output_tokens(batch: Batch, device: torch.device) -> Tensor:
    return upload(batch.outputs, device)


class QueryBlock(NamedTuple):
    """Consecutive queries that attend in one call."""

    queries: int
    rows: Tensor
    """The rows of the KV cache that any of them sees."""
    visible: Tensor
    """`[queries, rows]`: whether this query sees that row."""


class _Piece(NamedTuple):
    """The last `queries` tokens of `context`: a run, or a part of a long one."""

    queries: int
    context: Indexes


def query_blocks(batch: Batch, device: torch.device) -> list[QueryBlock]:
    """Siblings see mostly the same rows, so they attend together, under a mask that keeps them apart."""
    blocks: list[tuple[list[_Piece], Indexes]] = []
    for piece in _pieces(batch):
        if blocks:
            pieces, rows = blocks[-1]
            queries, rows = piece.queries + sum(other.queries for other in pieces), np.union1d(rows, piece.context)
            if queries <= QUERY_BLOCK and queries * len(rows) <= SHARED_SCORES:
                blocks[-1] = [*pieces, piece], rows
                continue
        blocks.append(([piece], np.sort(piece.context)))
    return [_query_block(pieces, rows, device) for pieces, rows in blocks]


def _pieces(batch: Batch) -> Iterator[_Piece]:
    for run in batch.runs:
        for start in range(len(run.context) - run.length, len(run.context), QUERY_BLOCK):
            context = run.context[: start + QUERY_BLOCK]
            yield _Piece(len(context) - start, context)


def _query_block(pieces: list[_Piece], rows: Indexes, device: torch.device) -> QueryBlock:
    """A query sees the rows that come no later in its own prompt than it does. Other prompts' rows come last."""
    row_places = np.full((len(pieces), len(rows)), len(rows))
    for places, (_, context) in zip(row_places, pieces, strict=True):
        places[np.searchsorted(rows, context)] = np.arange(len(context))
    query_places = [np.arange(len(context) - queries, len(context))[:, None] for queries, context in pieces]
    owners = np.repeat(np.arange(len(pieces)), [piece.queries for piece in pieces])
    visible = upload(row_places, device)[upload(owners, device)] <= upload(np.concatenate(query_places), device)
    return QueryBlock(len(owners), upload(rows, device), visible)


class Wave(NamedTuple):
    """Chunks that have equally many before them in this pass, so that none of them waits for another."""

    chunks: int
    parents: Tensor | None
    """For each, which state of the wave before it starts from. `None` if each continues the one in its own place."""
    kept: Tensor | None
    """The chunks that end a run whose state goes to a slot, if there are any."""


class Chunks(NamedTuple):
    """The runs, cut into chunks of one size and sorted into waves. A chunk is padded with its last token.

    The first wave starts from an empty state followed by the states in `sources`. The convolution's inputs are laid
    out in the same way: an empty tail, the tails in `sources`, and then the batch's tokens.
    """

    sources: Tensor
    """The slots that were written by earlier passes and are read by this one."""
    waves: list[Wave]
    tokens: Tensor
    """`[chunks, size]`"""
    real: Tensor
    """`[chunks, size]`: one for a token, and zero for padding."""
    windows: Tensor
    """`[chunks, taps - 1 + size]`: the convolution's inputs for each chunk, from before its first token on."""
    places: Tensor
    """`[tokens]`: where each token lies among the chunks, end to end."""
    targets: Tensor
    """The slot for each kept chunk, in the waves' order."""
    tails: Tensor
    """`[targets, taps - 1]`: the convolution's last inputs in those chunks."""


class _Chunk(NamedTuple):
    parent: int
    tokens: Indexes
    window: Indexes
    tail: Indexes
    target: int


def chunks(batch: Batch, device: torch.device, taps: int) -> Chunks:
    lengths = np.diff(batch.starts)
    # The largest size at which padding does not double the work. Generation's runs of one token get none.
    size = next(size for size in CHUNK_SIZES if (-lengths % size).sum() < lengths.sum())
    sources, waves = _waves(batch, size, taps - 1)
    ordered = [chunk for wave in waves for chunk in wave]
    kept = [chunk for chunk in ordered if chunk.target != NO_SLOT]
    real = np.arange(size) < np.array([[len(chunk.tokens)] for chunk in ordered])
    order = np.argsort(np.concatenate([chunk.tokens for chunk in ordered]))
    counts_before = [1 + len(sources), *map(len, waves)]
    return Chunks(
        sources=upload(sources, device),
        waves=[_wave(wave, count, device) for wave, count in zip(waves, counts_before, strict=False)],
        tokens=upload([_padded(chunk.tokens, size) for chunk in ordered], device),
        real=upload(real, device).float(),
        windows=upload([_padded(chunk.window, taps - 1 + size) for chunk in ordered], device),
        places=upload(np.flatnonzero(real)[order], device),
        targets=upload([chunk.target for chunk in kept], device),
        tails=upload([chunk.tail for chunk in kept], device),
    )


def _waves(batch: Batch, size: int, tail_length: int) -> tuple[list[int], list[list[_Chunk]]]:
    written = {run.target for run in batch.runs if run.target != run.source}
    sources = sorted({run.source for run in batch.runs} - written - {NO_SLOT})
    # For each slot: the wave that can start from it, the state's place in the wave before, and its tail's inputs.
    ends = {
        slot: (0, place, np.arange(tail_length) + place * tail_length) for place, slot in enumerate([NO_SLOT, *sources])
    }
    first_token = len(ends) * tail_length
    waves: list[list[_Chunk]] = []
    for run, start in zip(batch.runs, batch.starts.tolist(), strict=False):
        wave, parent, tail = ends[run.source]
        end = start + run.length
        for first in range(start, end, size):
            if wave == len(waves):
                waves.append([])
            tokens = np.arange(first, min(first + size, end))
            window = np.concatenate([tail, first_token + tokens])
            tail = window[len(tokens) :]
            waves[wave].append(_Chunk(parent, tokens, window, tail, run.target if first + size >= end else NO_SLOT))
            wave, parent = wave + 1, len(waves[wave]) - 1
        if run.target != NO_SLOT:
            ends[run.target] = wave, parent, tail
    return sources, waves


def _wave(wave: list[_Chunk], count_before: int, device: torch.device) -> Wave:
    parents = [chunk.parent for chunk in wave]
    kept = [place for place, chunk in enumerate(wave) if chunk.target != NO_SLOT]
    in_place = parents == list(range(count_before))
    return Wave(len(wave), None if in_place else upload(parents, device), upload(kept, device) if kept else None)


def _padded(indexes: Indexes, size: int) -> Indexes:
    return indexes[np.minimum(np.arange(size), len(indexes) - 1)]
