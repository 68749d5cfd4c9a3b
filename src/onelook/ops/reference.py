"""Every op in plain PyTorch, on any device: the definition that the tuned kernels are tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from onelook.ops import layouts
from onelook.ops.batch import Batch
from onelook.ops.delta_rule import gated_delta_net
from onelook.ops.interface import NO_LORAS, Backend, DeltaState, DeltaWeights, KeyValues, Linear, Loras, Norm, Rotation
from onelook.ops.plain_linear import FoldedLinear, PlainLinear

VOCABULARY_BLOCK = 2048
"""How many rows of the output head are converted to float32 at a time."""


class ReferenceOps:
    """See `Ops` for what each method computes."""

    def __init__(self, device: torch.device, dtype: torch.dtype, fallbacks: Sequence[str] = ()) -> None:
        """`fallbacks` say why these ops run where something faster was expected."""
        self.fallbacks = list(fallbacks)
        self.device = device
        self.dtype = dtype
        self.precision = str(dtype).removeprefix("torch.")

    def describe(self) -> Backend:
        return Backend("plain PyTorch", tuple(self.fallbacks))

    def linear(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, loras: Loras = NO_LORAS, *, sensitive: bool = False
    ) -> Linear:
        # Folding trades a pass over the output for a copy of the input. On a CPU it would copy the mapped weights.
        if loras and self.device.type != "cpu" and sum(map(len, parts)) > parts[0].shape[1]:
            return FoldedLinear(parts, bias, loras, self.device, self.dtype)
        return PlainLinear(parts, bias, loras, self.device, self.dtype)

    def touch(self, size: int) -> None:
        """PyTorch's results are not kept for reuse on a CPU, and cost nothing at first use on other devices."""

    def prepare(self, batch: Batch, taps: int) -> None:
        if self.device.type == "cpu":  # nothing is copied, so each op can ask for its layout when it needs it
            return
        batch.layout(layouts.chunks, self.device, taps)
        for make in layouts.cache_rows, layouts.output_tokens, layouts.query_blocks:
            batch.layout(make, self.device)
        batch.final.layout(layouts.query_blocks, self.device)

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return torch.cat([hidden @ block.float().T for block in weight.split(VOCABULARY_BLOCK)], dim=1)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        return normalise(residual, norm).to(self.dtype)

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=1)
        return functional.silu(gate) * up

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def norm_linear(self, residual: Tensor, update: Tensor, norm: Norm, linear: Linear, adapter: str | None) -> Tensor:
        return linear(self.add_norm(residual, update, norm), adapter)

    def swiglu_linear(self, x: Tensor, linear: Linear, adapter: str | None) -> Tensor:
        return linear(self.swiglu(x), adapter)

    def gelu_linear(self, x: Tensor, linear: Linear, adapter: str | None) -> Tensor:
        return linear(self.gelu(x), adapter)

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        x = x.float() if norm is None else normalise(x.float(), norm)
        cos, sin = rotation.cos[:, None], rotation.sin[:, None]
        pairs = cos.shape[-1]
        first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(self.dtype)

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # PyTorch's attention for CPUs never holds all the scores. On other devices it may.
        blocks = [queries] if self.device.type == "cpu" else queries.split(layouts.QUERY_BLOCK)
        return torch.cat([_attention(block, keys, values, None) for block in blocks])

    def write_kv_cache(self, keys: Tensor, values: Tensor, cache: KeyValues, batch: Batch) -> None:
        rows = batch.layout(layouts.cache_rows, self.device)
        cache.keys[rows] = keys
        cache.values[rows] = values

    def attend(self, queries: Tensor, cache: KeyValues, batch: Batch) -> Tensor:
        if not len(queries):
            return queries
        blocks = batch.layout(layouts.query_blocks, self.device)
        outs = [
            _attention(part, cache.keys.index_select(0, rows), cache.values.index_select(0, rows), visible)
            for part, (_, rows, visible) in zip(queries.split([block.queries for block in blocks]), blocks, strict=True)
        ]
        return torch.cat(outs)

    def delta_net(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
        taps, channels = weights.conv.shape
        qkv, z = qkvz.split([channels, qkvz.shape[1] - channels], dim=1)
        out = gated_delta_net(qkv, ba, weights, state, batch.layout(layouts.chunks, self.device, taps))
        return (normalise(out, weights.norm).flatten(1) * functional.silu(z.float())).to(self.dtype)

    def outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x[batch.layout(layouts.output_tokens, self.device)]


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.scale, norm.bias, norm.eps)
    return functional.rms_norm(x, x.shape[-1:], norm.scale, norm.eps)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    return functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)
