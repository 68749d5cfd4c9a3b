"""The tuned CPU ops."""

import functools
from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.cpu import attention, buffers, delta, elementwise, tokens
from onelook.ops.cpu.formats import formats
from onelook.ops.cpu.gemv import gemv
from onelook.ops.cpu.tile import INT16_TILE
from onelook.ops.cpu.tiled_linear import TiledLinear
from onelook.ops.interface import NO_LORAS, Backend, DeltaState, DeltaWeights, KeyValues, Linear, Loras, Norm, Rotation
from onelook.ops.reference import ReferenceOps
from onelook.ops.threads import use_threads


class CpuOps(ReferenceOps):
    """See `Ops` for what each method computes. Create it on the thread that will use it."""

    def __init__(self, dtype: str) -> None:
        """Kernels take as many threads as PyTorch has on this one."""
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        use_threads(threads)  # Starting Numba's pool resets the OpenMP count that the two share.
        self.formats = formats(dtype)
        super().__init__(torch.device("cpu"), self.formats.activations)
        self.precision = self.formats.precision

    def describe(self) -> Backend:
        return super().describe()._replace(kernels=f"Numba, {self.formats.kernels}")

    def linear(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, loras: Loras = NO_LORAS, *, sensitive: bool = False
    ) -> Linear:
        return (self.formats.sensitive_weights if sensitive else self.formats.weights)(parts, bias, loras)

    def touch(self, size: int) -> None:
        buffers.tensor(size // 4).zero_()

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype == torch.float16:
            return super().logits(hidden, weight)
        out = torch.empty((len(hidden), len(weight)), dtype=torch.float32)
        gemv(hidden, weight, out)
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out = buffers.tensor(*residual.shape, dtype=self.dtype)
        bias = norm.scale[:0] if norm.bias is None else norm.bias
        elementwise.add_norm(residual, out[:0] if update is None else update, norm.scale, bias, norm.eps, out)
        return out

    def swiglu(self, x: Tensor) -> Tensor:
        out = buffers.tensor(len(x), x.shape[1] // 2, dtype=self.dtype)
        elementwise.swiglu(x, out)
        return out

    def gelu(self, x: Tensor) -> Tensor:
        out = buffers.tensor(*x.shape, dtype=self.dtype)
        elementwise.gelu(x, out)
        return out

    def norm_linear(self, residual: Tensor, update: Tensor, norm: Norm, linear: Linear, adapter: str | None) -> Tensor:
        if isinstance(linear, TiledLinear):
            return linear.after(tokens.ADD_NORM, residual, adapter, update, norm)
        return super().norm_linear(residual, update, norm, linear, adapter)

    def swiglu_linear(self, x: Tensor, linear: Linear, adapter: str | None) -> Tensor:
        if isinstance(linear, TiledLinear):
            return linear.after(tokens.SWIGLU, x, adapter)
        return super().swiglu_linear(x, linear, adapter)

    def gelu_linear(self, x: Tensor, linear: Linear, adapter: str | None) -> Tensor:
        if isinstance(linear, TiledLinear):
            return linear.after(tokens.GELU, x, adapter)
        return super().gelu_linear(x, linear, adapter)

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        elementwise.gate(x, gate)
        return x

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        out = buffers.tensor(*x.shape, dtype=self.dtype)
        scale, _, eps = norm or Norm(torch.ones(x.shape[2], dtype=torch.float32), None, 0.0)
        elementwise.rotate(x, *rotation, scale, norm is not None, eps, out)
        return out

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.formats.attention.prefers_pytorch:
            return super().attend_all(queries, keys, values)
        blocks = self.formats.attention.image_blocks
        return attention.attend(INT16_TILE, queries, keys, values, _one_run(len(keys)), blocks, causal=False)

    def attend(self, queries: Tensor, cache: KeyValues, batch: Batch) -> Tensor:
        # Decoding one token of each run is bound by memory, so matrix units would not help it.
        if not batch.runs or (self.formats.attention.prefers_pytorch and len(queries) > len(batch.runs)):
            return super().attend(queries, cache, batch)
        return attention.attend(INT16_TILE, queries, *cache, batch, self.formats.attention.decoder_blocks, causal=True)

    def delta_net(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
        return delta.delta_net(qkvz, ba, weights, state, batch)


@functools.lru_cache(maxsize=8)
def _one_run(patches: int) -> Batch:
    """An image's patches as a batch. It is kept so that the blocks of the tower share its tables."""
    return Batch((Run(patches, NO_SLOT, NO_SLOT, np.arange(patches), output=False),))
