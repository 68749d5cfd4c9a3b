"""The decoder and the vision tower as CUDA graphs: one for each adapter and bucket of sizes.

A graph repeats its launches on fixed memory. So a pass copies its inputs into buffers, and its result out of one. No
real token reads the padding up to the bucket's size, so that is never cleared.
"""

import logging
from collections.abc import Callable, Generator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.model.qwen import Model
from onelook.model.state import State
from onelook.model.vision import VisionTower
from onelook.ops.batch import NO_SLOT, Batch, Indexes, Run
from onelook.ops.check import summary
from onelook.ops.cuda.recorder import Recordable, Trial, Work, record_checked
from onelook.ops.cuda.tables import Capacity, Layout, PlacedBatch, addresses, place
from onelook.ops.interface import Rotation
from onelook.ops.transfers import staged

TOKEN_BUCKETS: Sequence[int] = (16, 32, *range(64, 512, 64), *range(512, 2049, 128))
IMAGE_BUCKETS: Sequence[int] = range(64, 1025, 64)
"""Sizes in image tokens. Beyond the last, the GPU works for longer than the launches take, so no graph is needed."""
MAX_RUNS = 64
MAX_CONTEXTS = 2**19
"""The most tokens that the contexts of a graphed pass's runs may hold together."""

Replays = dict[tuple[AdapterKey | None, int], Work]
_log = logging.getLogger("onelook")


class GraphedModel(Model):
    """A model that replays CUDA graphs. Work that fits no graph runs the same kernels, launched one by one."""

    ops: Recordable

    def __init__(self, checkpoint: Checkpoint, ops: Recordable) -> None:
        super().__init__(checkpoint, ops)
        self._adapters: list[AdapterKey | None] = [*checkpoint.adapters, None]
        self._passes: DecoderGraphs | None = None
        self.graphs: tuple[str, ...] = ()
        """The parts that run as graphs."""
        self.fallbacks: tuple[str, ...] = ()
        """Each part that `pack` could not capture, with the reason."""

    def pack(self) -> None:
        """Capture every graph now: none is captured while requests wait."""
        super().pack()
        reason = "it has a plain op, which a graph cannot hold"
        try:
            recorder = self.ops.recorder()
            if self.ops.pads_tokens:
                self._passes = DecoderGraphs(self, recorder, self._adapters)
                self.graphs += ("decoder",)
            if self.vision and self.ops.pads_patches:
                self.vision = GraphedTower(self.vision, recorder, [x for x in self._adapters if x != "text"])
                self.graphs += ("vision tower",)
            torch.cuda.empty_cache()
        except Exception as error:  # after one failed capture, no other is tried
            reason = summary(error)
        missing = [part for part in ("decoder", "vision tower")[: 2 if self.vision else 1] if part not in self.graphs]
        self.fallbacks = tuple(f"the {part} runs without CUDA graphs: {reason}" for part in missing)
        for fallback in self.fallbacks:
            _log.warning(fallback)

    def forward(
        self,
        embeddings: Tensor,
        positions: Indexes,
        batch: Batch,
        state: State,
        adapter: AdapterKey | None,
        progress: Callable[[float], None],
    ) -> Tensor:
        if self._passes and (bucket := self._passes.bucket(batch)):
            progress(0)
            return self._passes.forward(embeddings, positions, batch, state, adapter, bucket)
        placed = place(batch, _addresses(state), self.ops.device)
        return super().forward(embeddings, positions, placed, state, adapter, progress)


class DecoderGraphs:
    def __init__(self, model: Model, recorder: Callable[[Work], Work], adapters: Sequence[AdapterKey | None]) -> None:
        device, width, most = model.ops.device, model.config.text.hidden_size, TOKEN_BUCKETS[-1]
        self._decoder = model.decoder
        self._embeddings = torch.zeros((most, width), dtype=torch.float32, device=device)
        self._positions = torch.zeros((most, 3), dtype=torch.int64, device=device)
        self._hidden = torch.zeros((MAX_RUNS, width), dtype=torch.float32, device=device)
        largest = Layout(_capacity(most), len(_addresses(model.new_state())), device)
        self._layouts = {bucket: largest.part(_capacity(bucket)) for bucket in TOKEN_BUCKETS}
        self._replays: Replays = record_checked(recorder, adapters, TOKEN_BUCKETS, partial(self._trial, model))

    def bucket(self, batch: Batch) -> int | None:
        need = Capacity.of(batch)
        return next((bucket for bucket, layout in self._layouts.items() if layout.capacity.holds(need)), None)

    def forward(
        self,
        embeddings: Tensor,
        positions: Indexes,
        batch: Batch,
        state: State,
        adapter: AdapterKey | None,
        bucket: int,
    ) -> Tensor:
        self._load(embeddings, positions, batch, state, bucket)
        self._replays[adapter, bucket]()
        return self._hidden[: len(batch.outputs)].clone()

    def _load(self, embeddings: Tensor, positions: Indexes, batch: Batch, state: State, bucket: int) -> PlacedBatch:
        self._embeddings[: len(embeddings)] = embeddings
        self._positions[: len(embeddings)].copy_(staged(positions.T.copy(), embeddings.device), non_blocking=True)
        return self._layouts[bucket].place(batch, _addresses(state))

    def _work(self, batch: PlacedBatch, state: State, adapter: AdapterKey | None, bucket: int) -> None:
        inputs = self._embeddings[:bucket], self._positions[:bucket].T
        hidden = self._decoder(*inputs, batch, state, adapter, lambda _: None)
        self._hidden[: len(hidden)] = hidden

    def _trial(self, model: Model, adapter: AdapterKey | None, bucket: int, tokens: int) -> Trial:
        """A made-up pass of a prefix and two branches. Its sizes, values and pools all differ with `tokens`."""
        rng, state, third = np.random.default_rng(tokens), model.new_state(), tokens // 3
        state.reserve(1, tokens)
        pools = [pool.zero_().flatten(0, 1) for pool in (*state.slots, *state.rows)]
        prefix, first, second = np.split(rng.permutation(tokens), [third, 2 * third])
        branches = (Run(len(rows), 0, NO_SLOT, np.concatenate([prefix, rows]), True) for rows in (first, second))
        batch = Batch((Run(third, NO_SLOT, 0, prefix, output=False), *branches))
        embeddings = model.embed(rng.integers(len(model.table), size=tokens), [])
        positions = rng.integers(tokens, size=(3, tokens))
        placed = self._load(embeddings, positions, batch, state, bucket)
        return Trial(partial(self._work, placed, state, adapter, bucket), [self._hidden.zero_()[:2], *pools])


class GraphedTower(VisionTower):
    """A tower with the weights of the given one. An image that fits a bucket takes one step, not one for each block."""

    ops: Recordable

    def __init__(
        self, tower: VisionTower, recorder: Callable[[Work], Work], adapters: Sequence[AdapterKey | None]
    ) -> None:
        vars(self).update(vars(tower))
        config, device, most = self.config, self.ops.device, IMAGE_BUCKETS[-1]
        self._merged, pairs = config.spatial_merge_size**2, config.hidden_size // config.num_heads // 2
        widths = config.in_channels * config.patch_size**2, config.hidden_size, pairs, pairs
        self._inputs = [torch.zeros((most * self._merged, n), dtype=torch.float32, device=device) for n in widths]
        self._count = torch.zeros(1, dtype=torch.int64, device=device)
        self._features = torch.zeros((most, config.out_hidden_size), dtype=self.ops.dtype, device=device)
        self._loaded_grid = 0, 0
        self._loaded_places: tuple[Tensor, Rotation] | None = None
        self._replays: Replays = record_checked(recorder, adapters, IMAGE_BUCKETS, self._trial)

    def encode(
        self, patches: Tensor, grid: tuple[int, int], adapter: AdapterKey | None
    ) -> Generator[None, None, Tensor]:
        tokens = len(patches) // self._merged
        if bucket := next((bucket for bucket in IMAGE_BUCKETS if tokens <= bucket), None):
            self._load(patches, grid)
            self._replays[adapter, bucket]()
            return self._features[:tokens].clone()
        steps = super().encode(patches, grid, adapter)
        del patches
        return (yield from steps)

    def _load(self, patches: Tensor, grid: tuple[int, int]) -> None:
        self._inputs[0][: len(patches)] = patches
        if grid != self._loaded_grid:  # an agent's screenshots nearly always have the same size
            residual, angles = self._place(grid)
            for buffer, values in zip(self._inputs[1:], (residual, *angles), strict=True):
                buffer[: len(values)] = values
            self._count.fill_(len(patches))
            self._loaded_grid = grid

    def _place(self, grid: tuple[int, int]) -> tuple[Tensor, Rotation]:
        """A graph serves many grids, so it reads the places that `_load` has worked out."""
        return self._loaded_places or super()._place(grid)

    def _work(self, adapter: AdapterKey | None, bucket: int) -> None:
        patches, residual, cos, sin = (buffer[: bucket * self._merged] for buffer in self._inputs)
        self._loaded_places, steps = (residual.clone(), Rotation(cos, sin)), super().encode(patches, (0, 0), adapter)
        try:
            with self.ops.first_patches(self._count):
                while True:
                    next(steps)
        except StopIteration as finished:
            self._features[:bucket] = finished.value
        finally:
            self._loaded_places = None

    def _trial(self, adapter: AdapterKey | None, bucket: int, tokens: int) -> Trial:
        side, generator = self.config.spatial_merge_size, torch.Generator(self.ops.device).manual_seed(tokens)
        patches = torch.empty_like(self._inputs[0][: tokens * self._merged]).uniform_(-1, 1, generator=generator)
        self._load(patches, (side, side * tokens))
        return Trial(partial(self._work, adapter, bucket), [self._features.zero_()[:tokens]])


def _capacity(tokens: int) -> Capacity:
    return Capacity(tokens, min(tokens, MAX_RUNS), min(tokens, MAX_RUNS), MAX_CONTEXTS)


def _addresses(state: State) -> list[int]:
    return addresses(*state.slots, *state.rows)
