"""A batch as integer tables on the device, so that one recorded launch serves every tree that fits them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onelook.ops.batch import NO_SLOT, Batch, Indexes
from onelook.ops.transfers import staged

CHUNK = 64
"""The most tokens of one run that a kernel takes at a time."""


class Capacity(NamedTuple):
    """What a set of tables has room for."""

    tokens: int
    runs: int
    outputs: int
    contexts: int

    @classmethod
    def of(cls, batch: Batch) -> Capacity:
        return cls(int(batch.starts[-1]), len(batch.runs), len(batch.outputs), int(batch.context_starts[-1]))

    def holds(self, other: Capacity) -> bool:
        return all(room >= need for room, need in zip(self, other, strict=True))


class Tables(NamedTuple):
    """Flat int64 tables. Tokens past the batch's end belong to no run: they are never stored or attended to."""

    addresses: Tensor
    """`[pools, 2]`: where each layer's pool lies. Pools move when they grow, and a graph cannot follow a pointer."""
    rows: Tensor
    """`[tokens]`: the row that takes the key and value, or -1."""
    previous: Tensor
    """`[tokens]`: the token before it in its prompt; or `-2 - slot` if an earlier pass left that in a slot; or -1."""
    targets: Tensor
    """`[tokens]`: the slot that takes the state after it, or -1."""
    run_count: Tensor
    runs: Tensor
    """`[runs, 4]`: first token, length, source and target."""
    chunks: Tensor
    """`[chunks, 4]`: first token, length (0 if unused), start in `contexts`, and the number of tokens before it."""
    final_chunks: Tensor
    """The chunks of `Batch.final`, in the same form."""
    outputs: Tensor
    contexts: Tensor


@dataclass(frozen=True)
class PlacedBatch(Batch):
    """A batch whose tables are on the device."""

    tables: Tables
    pools: Sequence[int]
    """The host's copy of the addresses in `tables.addresses`."""

    def address(self, pool: Tensor) -> Tensor:
        """The cell that says where this layer's pool lies when the kernel runs."""
        return self.tables.addresses[2 * self.pools.index(pool.data_ptr() if pool.numel() else 0) :]

    @cached_property
    def final(self) -> PlacedBatch:
        return replace(self, runs=super().final.runs, tables=self.tables._replace(chunks=self.tables.final_chunks))


class Layout:
    """Tables at fixed places in one buffer, which a single copy fills."""

    def __init__(self, capacity: Capacity, pool_count: int, device: torch.device, buffer: Tensor | None = None) -> None:
        tokens, runs, outputs, contexts = self.capacity = capacity
        self._pool_count = pool_count
        chunks = tokens // CHUNK + runs
        sizes = [2 * pool_count, tokens, tokens, tokens, 1, 4 * runs, 4 * chunks, 4 * outputs, outputs, contexts]
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = itertools.accumulate((size + size % 2 for size in sizes), initial=0)
        self._spans = {name: slice(at, at + n) for name, at, n in zip(Tables._fields, starts, sizes, strict=False)}
        length = self._spans["contexts"].stop
        self._buffer = torch.empty(length, dtype=torch.int64, device=device) if buffer is None else buffer
        self._tables = Tables(**{name: self._buffer[span] for name, span in self._spans.items()})

    def part(self, capacity: Capacity) -> Layout:
        """A layout of smaller tables in the same memory."""
        return Layout(capacity, self._pool_count, self._buffer.device, self._buffer)

    def place(self, batch: Batch, pools: Sequence[int]) -> PlacedBatch:
        """Overwrite the tables, once the device has finished what was asked of it before."""
        values = np.zeros(self._spans["contexts"].start + len(batch.contexts), dtype=np.int64)
        for name in ("rows", "previous", "targets"):
            values[self._spans[name]] = -1
        for name, table in _contents(batch, pools).items():
            values[self._spans[name]][: table.size] = table.ravel()
        self._buffer[: len(values)].copy_(staged(values, self._buffer.device), non_blocking=True)
        return PlacedBatch(batch.runs, self._tables, pools)


def place(batch: Batch, pools: Sequence[int], device: torch.device) -> PlacedBatch:
    """The batch in tables of its own, with no padding."""
    return Layout(Capacity.of(batch), len(pools), device).place(batch, pools)


def addresses(*pools: Tensor) -> list[int]:
    """The address of each layer of these contiguous `[layers, …]` pools. An empty pool's is 0."""
    found: list[int] = []
    for pool in pools:
        first, step = (pool.data_ptr(), pool.stride(0) * pool.element_size()) if pool.numel() else (0, 0)
        found += [first + layer * step for layer in range(len(pool))]
    return found


def _contents(batch: Batch, pools: Sequence[int]) -> dict[str, Indexes]:
    firsts, lasts = batch.starts[:-1], batch.starts[1:] - 1
    ends = {run.target: last for run, last in zip(batch.runs, lasts, strict=True) if run.target != NO_SLOT}
    previous, targets = np.arange(batch.starts[-1]) - 1, np.full(batch.starts[-1], NO_SLOT)
    previous[firsts] = [ends.get(run.source, -2 - run.source) for run in batch.runs]
    targets[lasts] = batch.slots[:, 1]
    chunks, final_chunks = _chunks(batch)
    return {
        "addresses": np.repeat(np.array(pools, dtype=np.int64), 2),
        "rows": batch.rows,
        "previous": previous,
        "targets": targets,
        "run_count": np.array([len(batch.runs)]),
        "runs": np.column_stack([firsts, np.diff(batch.starts), batch.slots]),
        "chunks": chunks,
        "final_chunks": final_chunks,
        "outputs": batch.outputs,
        "contexts": batch.contexts,
    }


def _chunks(batch: Batch) -> tuple[Indexes, Indexes]:
    chunks: list[tuple[int, ...]] = []
    final: list[tuple[int, ...]] = []
    for run, first, context in zip(batch.runs, batch.starts.tolist(), batch.context_starts.tolist(), strict=False):
        before = len(run.context) - run.length
        for done in range(0, run.length, CHUNK):
            chunks.append((first + done, min(CHUNK, run.length - done), context, before + done))
        if run.output:
            final.append((len(final), 1, context, len(run.context) - 1))
    return np.array(chunks, dtype=np.int64), np.array(final, dtype=np.int64)
