"""Counts the time and the arithmetic of each CPU op, by wrapping the methods of `Ops` and of its `Linear`s."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import repeated, timed
from onelook.ops.batch import Batch
from onelook.ops.interface import Linear, Ops
from onelook.ops.selection import cpu_ops

PROJECTIONS = "Projections"
"""This includes the adapter, the rounding of activations, and any norm or gate that is fused with a projection."""
OUTSIDE_THE_OPS = "Outside the ops"
_SMALL_OPS = "add_norm", "swiglu", "gelu", "gate", "rotate", "write_kv_cache", "outputs", "logits"


@dataclass
class Profile:
    """Seconds and floating-point operations, for each group of ops. Only matmuls count as operations."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    flops: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def total_flops(self) -> float:
        return sum(self.flops.values())


class Profiler:
    """Make it before the model loads. It changes the backend's classes for good, so give it a process of its own."""

    def __init__(self, dtype: str) -> None:
        self._profile, self._inside_an_op = Profile(), False
        self._widths: dict[int, int] = {}
        self._watched_linears: set[type] = set()
        backend = type(cpu_ops(dtype, reference=False))
        self._watch_new_linears(backend)
        for fused in ("norm_linear", "swiglu_linear", "gelu_linear"):
            self._watch(backend, fused, PROJECTIONS, lambda out, *arguments: self._projection(out, arguments[-2]))
        self._watch(backend, "attend", "Decoder attention", _causal_attention)
        self._watch(backend, "attend_all", "Vision attention", lambda out, *_: 4 * out.numel() * len(out))
        self._watch(backend, "delta_net", "Delta rule and convolution")
        for method in _SMALL_OPS:
            self._watch(backend, method, "Other norms, gates and rotary")

    def profile(self, action: Callable[[], object]) -> Profile:
        profile = self._profile = Profile()
        seconds, _ = timed(action)
        self._profile = Profile()
        profile.seconds[OUTSIDE_THE_OPS] = seconds - profile.total_seconds
        return profile

    def _watch(self, owner: type, method: str, group: str, flops: Callable[..., float] = lambda *_: 0) -> None:
        """An op that another op calls is counted as a part of its caller."""
        real = getattr(owner, method)

        def watched(*arguments: Any, **options: Any) -> Any:
            if self._inside_an_op:
                return real(*arguments, **options)
            self._inside_an_op = True
            try:
                seconds, out = timed(real, *arguments, **options)
            finally:
                self._inside_an_op = False
            self._profile.seconds[group] += seconds
            self._profile.flops[group] += flops(out, *arguments)
            return out

        setattr(owner, method, watched)

    def _watch_new_linears(self, backend: Any) -> None:
        real = backend.linear

        def linear(ops: Ops, parts: Sequence[Tensor], *arguments: Any, **options: Any) -> Linear:
            made: Linear = real(ops, parts, *arguments, **options)
            self._widths[id(made)] = parts[0].shape[1]
            if type(made) not in self._watched_linears:
                self._watched_linears.add(type(made))
                self._watch(type(made), "__call__", PROJECTIONS, lambda out, own, *_: self._projection(out, own))
            return made

        backend.linear = linear

    def _projection(self, out: Tensor, linear: Linear) -> float:
        return 2 * out.numel() * self._widths[id(linear)]


def matmul_rate(dtype: str) -> float:
    """The best operations a second of one large projection in this precision: 1,024 tokens at the 4B's width."""
    ops = cpu_ops(dtype, reference=False)
    x, linear = torch.randn(1024, 2560, dtype=ops.dtype), ops.linear([torch.randn(9216, 2560, dtype=torch.bfloat16)])
    linear.pack()
    return 2 * x.numel() * 9216 / min(repeated(lambda: linear(x), runs=10))


def _causal_attention(out: Tensor, _ops: Ops, _queries: Tensor, _cache: object, batch: Batch) -> float:
    scores = sum(run.length * (len(run.context) - run.length / 2) for run in batch.runs)
    return 4 * out.shape[1:].numel() * scores
