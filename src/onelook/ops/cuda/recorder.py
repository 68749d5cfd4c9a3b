"""Captures CUDA graphs, checks them and replays them."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from onelook.ops.check import close
from onelook.ops.interface import Ops

Work = Callable[[], None]
_TOLERANCE = 5e-3
"""It can be tight, because a replay runs the same kernels at the same sizes as the uncaptured pass."""


@runtime_checkable
class Recordable(Ops, Protocol):
    """Ops that a graph can hold."""

    @property
    def pads_tokens(self) -> bool:
        """Whether the ops on a tree read it from its tables alone."""

    @property
    def pads_patches(self) -> bool:
        """Whether `attend_all` can leave out padding, as `first_patches` asks."""

    def first_patches(self, count: Tensor) -> AbstractContextManager[None]:
        """Inside, `attend_all` takes the patches from `count` on as padding. It is a number on the device."""

    def recorder(self) -> Callable[[Work], Work]:
        """Given some work, it returns the call that launches the same kernels on the same memory again."""


class Recorder:
    """Its graphs share one pool of memory. They can replay in any order, if their work leaves no new tensor alive."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._running = torch.cuda.Event()

    def __call__(self, work: Work) -> Work:
        # Loading kernels and starting cuBLAS cannot be captured. This run is not on our stream, so that the stream's
        # cuBLAS workspace comes from the pool: PyTorch frees it with any one graph, while the others still use it.
        work()
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), capture:  # A failed capture would not restore the stream by itself.
            work()
        return partial(self._replay, graph)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """Stay one graph ahead of the GPU. Any further, and new requests would wait behind all of a long prompt."""
        graph.replay()
        before, self._running = self._running, torch.cuda.Event()
        self._running.record()
        before.synchronize()


class Trial(NamedTuple):
    """Work on made-up inputs, which are in its buffers already, and the zeroed tensors that it will write."""

    work: Work
    results: Sequence[Tensor]


def record_checked[Variant: Hashable](
    recorder: Callable[[Work], Work],
    variants: Sequence[Variant],
    buckets: Sequence[int],
    trial: Callable[[Variant, int, int], Trial],
) -> dict[tuple[Variant, int], Work]:
    """A graph of each variant at each size, or an error if any replays wrongly on other inputs than it was made with.

    `trial` takes a variant, a bucket and how much of it to fill. The largest goes first, so the rest fit in its memory.
    """
    keys = [(variant, bucket) for bucket in reversed(buckets) for variant in variants]
    replays = {key: recorder(trial(*key, key[1]).work) for key in keys}
    for (variant, bucket), replay in replays.items():
        if not _replays_right(replay, partial(trial, variant, bucket, bucket - 3)):
            raise RuntimeError(f"the graph for {bucket} tokens gave other numbers than the uncaptured pass")
    return replays


def _replays_right(replay: Work, trial: Callable[[], Trial]) -> bool:
    uncaptured = trial()
    uncaptured.work()
    expected = [result.clone() for result in uncaptured.results]
    replayed = trial()  # while the first is alive, so that whatever it allocates lies elsewhere
    replay()
    return all(close(*pair, _TOLERANCE) for pair in zip(replayed.results, expected, strict=True))
