"""The tuned CPU ops."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.cpu import attention, delta, elementwise, hardware, int16, products
from onelook.ops.cpu.dots import dots
from onelook.ops.cpu.int8 import Int8Kind
from onelook.ops.cpu.results import result
from onelook.ops.interface import NO_LORAS, DeltaState, DeltaWeights, KeyValues, Linear, Loras, Norm, Rotation
from onelook.ops.plain_linear import PlainLinear
from onelook.ops.reference import ReferenceOps


class CpuOps(ReferenceOps):
    """See `Ops` for what each method computes. Create it on the thread that will use it."""

    def __init__(self, dtype: torch.dtype, *, int8: Int8Kind | None = None, in_int16: bool = False) -> None:
        """Int16 products take float32 activations. With both, they serve where int8 must not."""
        super().__init__(torch.device("cpu"), dtype)
        self.int8, self.in_int16 = int8, in_int16
        self.precision = "int8" if int8 else "int16" if in_int16 else self.precision
        self.matrix_units = dtype == torch.bfloat16 and hardware.has("amx-bf16")
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP count that the two share

    def linear(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, loras: Loras = NO_LORAS, *, sensitive: bool = False
    ) -> Linear:
        layer: Any = PlainLinear(parts, bias, loras, self.device, self.dtype)
        matrix = self.matrix(parts, bias, sensitive=sensitive)
        layer.base, layer.pack = matrix, matrix.pack
        linear: Linear = layer
        return linear

    def matrix(self, parts: Sequence[Tensor], bias: Tensor | None = None, *, sensitive: bool = False) -> Any:
        if self.int8 and not sensitive and bias is None and parts[0].shape[1] % self.int8.INPUT_MULTIPLE == 0:
            return self.int8(parts)
        if self.in_int16 and all(map(int16.can_multiply, parts)):
            return int16.Int16Matrix(parts, bias)
        if not products.can_pack() or (self.dtype == torch.bfloat16 and not hardware.has_fast_bfloat16()):
            return super().linear(parts, bias)
        if self.dtype.itemsize > parts[0].dtype.itemsize:
            return products.WidenedMatrix(parts, bias)
        return products.PackedMatrix(parts, bias, self.dtype)

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype == torch.float16:
            return super().logits(hidden, weight)
        out = torch.empty((len(hidden), len(weight)))
        dots(hidden, weight, out)
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out = torch.empty(residual.shape, dtype=self.dtype)
        bias = norm.scale[:0] if norm.bias is None else norm.bias
        elementwise.add_norm(residual, out[:0] if update is None else update, norm.scale, bias, norm.eps, out)
        return out

    def swiglu(self, x: Tensor) -> Tensor:
        out = result(len(x), x.shape[1] // 2, self.dtype)
        elementwise.swiglu(x, out)
        return out

    def gelu(self, x: Tensor) -> Tensor:
        elementwise.gelu(x)
        return x

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        elementwise.gate(x, gate)
        return x

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        out = torch.empty(x.shape, dtype=self.dtype)
        scale, _, eps = norm or Norm(torch.ones(x.shape[2]), None, 0.0)
        elementwise.rotate(x, *rotation, scale, norm is not None, eps, out)
        return out

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.matrix_units:  # PyTorch's attention uses them, and ours cannot
            return super().attend_all(queries, keys, values)
        patches = Run(len(keys), NO_SLOT, NO_SLOT, np.arange(len(keys)), output=False)
        return attention.attend(queries, keys, values, Batch((patches,)), causal=False, in_int16=self.in_int16)

    def attend(self, queries: Tensor, cache: KeyValues, batch: Batch) -> Tensor:
        odd = queries.shape[2] % 2  # the kernel takes channels in pairs
        if odd or not batch.runs or (self.matrix_units and len(queries) > len(batch.runs)):
            return super().attend(queries, cache, batch)
        return attention.attend(queries, *cache, batch, causal=True, in_int16=self.in_int16)

    def delta_net(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
        return delta.delta_net(qkvz, ba, weights, state, batch)
