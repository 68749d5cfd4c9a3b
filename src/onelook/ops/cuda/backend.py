"""The CUDA ops. Matmuls are PyTorch's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from onelook.ops.batch import Batch
from onelook.ops.cuda import attention, delta, elementwise
from onelook.ops.cuda.linear import CudaLinear
from onelook.ops.cuda.recorder import Recorder, Work
from onelook.ops.cuda.tables import PlacedBatch, addresses, place
from onelook.ops.cuda.tiles import Tuning
from onelook.ops.interface import NO_LORAS, Backend, DeltaState, DeltaWeights, KeyValues, Linear, Loras, Norm, Rotation
from onelook.ops.plain_linear import PlainLinear
from onelook.ops.reference import ReferenceOps


class CudaOps(ReferenceOps):
    """See `Ops` and `Recordable`. Given a `PlacedBatch`, no op reads the batch on the host or waits for the GPU."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tuning: Tuning) -> None:
        super().__init__(device, dtype)
        self.tuning = tuning
        self.plain: set[str] = set()
        """The ops that run in their plain form."""
        self._patch_count: Tensor | None = None

    def describe(self) -> Backend:
        return Backend("Triton", tuple(self.fallbacks))

    def use_plain(self, op: str, fault: str = "was switched off") -> None:
        self.plain.add(op)
        self.fallbacks.append(f"{op} runs in its plain form: the kernel {fault}")
        setattr(self, op, getattr(ReferenceOps(self.device, self.dtype), op))

    @property
    def pads_tokens(self) -> bool:
        return self.plain.isdisjoint({"write_kv_cache", "attend", "delta_net", "outputs"})

    @property
    def pads_patches(self) -> bool:
        return "attend_all" not in self.plain

    @contextmanager
    def first_patches(self, count: Tensor) -> Iterator[None]:
        self._patch_count = count
        try:
            yield
        finally:
            self._patch_count = None

    def recorder(self) -> Callable[[Work], Work]:
        return Recorder()

    def linear(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, loras: Loras = NO_LORAS, *, sensitive: bool = False
    ) -> Linear:
        return (CudaLinear if loras else PlainLinear)(parts, bias, loras, self.device, self.dtype)

    def norm_linear(self, residual: Tensor, update: Tensor, norm: Norm, linear: Linear, adapter: str | None) -> Tensor:
        if not isinstance(linear, CudaLinear):
            return super().norm_linear(residual, update, norm, linear, adapter)
        return linear.of_written(partial(elementwise.add_norm, residual, update, norm), len(residual), adapter)

    def swiglu_linear(self, x: Tensor, linear: Linear, adapter: str | None) -> Tensor:
        if not isinstance(linear, CudaLinear):
            return super().swiglu_linear(x, linear, adapter)
        return linear.of_written(partial(elementwise.swiglu, x), len(x), adapter)

    def gelu_linear(self, x: Tensor, linear: Linear, adapter: str | None) -> Tensor:
        if not isinstance(linear, CudaLinear):
            return super().gelu_linear(x, linear, adapter)
        return linear.of_written(partial(elementwise.gelu, x), len(x), adapter)

    def prepare(self, batch: Batch, taps: int) -> None:
        """The kernels' tables are on the device already, and a plain op uploads its own in the background."""

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return elementwise.logits(hidden, weight)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return elementwise.add_norm(residual, update, norm, residual.new_empty(residual.shape, dtype=self.dtype))

    def swiglu(self, x: Tensor) -> Tensor:
        return elementwise.swiglu(x, x.new_empty((len(x), x.shape[1] // 2)))

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return elementwise.gate(x, gate, silu=False)

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        return elementwise.rotate(x, rotation, norm)

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        count = torch.full((1,), len(keys), device=self.device) if self._patch_count is None else self._patch_count
        return attention.attend_all(queries, keys, values, count)

    def write_kv_cache(self, keys: Tensor, values: Tensor, cache: KeyValues, batch: Batch) -> None:
        placed = self._placed(batch, *cache)
        for x, pool in zip((keys, values), cache, strict=True):
            elementwise.scatter(x, placed.address(pool), placed.tables.rows)

    def attend(self, queries: Tensor, cache: KeyValues, batch: Batch) -> Tensor:
        if not len(queries):
            return queries
        return attention.attend(queries, cache, self._placed(batch, *cache), self.tuning)

    def delta_net(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
        return delta.delta_net(qkvz, ba, weights, state, self._placed(batch, *state), self.tuning)

    def outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, self._placed(batch).tables.outputs)

    def _placed(self, batch: Batch, *pools: Tensor) -> PlacedBatch:
        if isinstance(batch, PlacedBatch):
            return batch
        return place(batch, addresses(*(pool[None] for pool in pools)), self.device)
