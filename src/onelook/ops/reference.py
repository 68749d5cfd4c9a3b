"""Every op in plain PyTorch, on any device: the definition that the tuned kernels are tested against."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from onelook.ops.batch import NO_SLOT, Batch, Indexes, Run
from onelook.ops.interface import NO_LORAS, Backend, DeltaState, DeltaWeights, KeyValues, Linear, Loras, Norm, Rotation
from onelook.ops.plain_linear import PlainLinear

QUERY_BLOCK = 512
VOCABULARY_BLOCK = 2048
DELTA_CHUNK = 64
L2_EPS = 1e-6


class ReferenceOps:
    """See `Ops` for what each method computes."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.precision = str(dtype).removeprefix("torch.")

    def describe(self) -> Backend:
        return Backend("plain PyTorch")

    def linear(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, loras: Loras = NO_LORAS, *, sensitive: bool = False
    ) -> Linear:
        return PlainLinear(parts, bias, loras, self.device, self.dtype)

    def prepare(self, batch: Batch, taps: int) -> None:
        pass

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
        return _attention(queries, keys, values, causal=False)

    def write_kv_cache(self, keys: Tensor, values: Tensor, cache: KeyValues, batch: Batch) -> None:
        rows = self._index(batch.rows)
        cache.keys[rows] = keys
        cache.values[rows] = values

    def attend(self, queries: Tensor, cache: KeyValues, batch: Batch) -> Tensor:
        out = torch.empty_like(queries)
        for run, tokens in _spans(batch):
            rows = self._index(run.context)
            out[tokens] = _attention(queries[tokens], cache.keys[rows], cache.values[rows], causal=True)
        return out

    def delta_net(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
        _, heads, key_size, value_size = state.recurrent.shape
        qkv, z = qkvz.split([weights.conv.shape[1], heads * value_size], dim=1)
        key_width = (qkv.shape[1] - z.shape[1]) // 2
        b, a = ba.float().chunk(2, dim=1)
        beta, log_decay = b.sigmoid(), weights.decay_rate * functional.softplus(a + weights.dt_bias)
        out = torch.empty((len(z), heads, value_size), device=self.device)
        for run, tokens in _spans(batch):
            memory, tail = (torch.zeros_like(pool[0]) if run.source == NO_SLOT else pool[run.source] for pool in state)
            window = torch.cat([tail, qkv[tokens].float()])
            mixed = torch.stack([tap * window[i : i + run.length] for i, tap in enumerate(weights.conv)]).sum(0)
            q, k, v = functional.silu(mixed).split([key_width, key_width, heads * value_size], dim=1)
            q, k = (_unit_heads(x.unflatten(1, (-1, key_size)), heads) for x in (q, k))
            inputs = q * key_size**-0.5, k, v.unflatten(1, (heads, -1)), beta[tokens], log_decay[tokens]
            out[tokens], memory = _delta_rule(inputs, memory)
            if run.target != NO_SLOT:
                state.recurrent[run.target] = memory
                state.tails[run.target] = window[run.length :]
        return (normalise(out, weights.norm).flatten(1) * functional.silu(z.float())).to(self.dtype)

    def outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x[self._index(batch.outputs)]

    def _index(self, indexes: Indexes) -> Tensor:
        return torch.from_numpy(indexes).to(self.device)


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.scale, norm.bias, norm.eps)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.scale


def _spans(batch: Batch) -> Iterator[tuple[Run, slice]]:
    for run, start in zip(batch.runs, batch.starts.tolist(), strict=False):
        yield run, slice(start, start + run.length)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, *, causal: bool) -> Tensor:
    """The queries are the last tokens of the keys. Blocks bound the scores on devices with no fused kernel."""
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    seen, blocks = len(keys) - len(queries), []
    for block in q.split(QUERY_BLOCK, dim=2):
        count = block.shape[2]
        end = seen + count if causal else len(keys)
        mask = torch.ones((count, end), dtype=torch.bool, device=q.device).tril(seen) if causal else None
        blocks.append(
            functional.scaled_dot_product_attention(block, k[:, :, :end], v[:, :, :end], mask, enable_gqa=True)
        )
        seen += count
    return torch.cat(blocks, dim=2)[0].transpose(0, 1).contiguous()


def _unit_heads(x: Tensor, value_heads: int) -> Tensor:
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)
    return x.repeat_interleave(value_heads // x.shape[1], dim=1)


def _delta_rule(inputs: Sequence[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
    """For each token: `S *= decay; u = beta * (v - k S); S += kᵀ u; out = q S`.

    Within a chunk each `u` depends linearly on the earlier ones, so one triangular solve finds them all.
    """
    outs = []
    for q, k, v, beta, log_decay in zip(*(x.transpose(0, 1).split(DELTA_CHUNK, dim=1) for x in inputs), strict=True):
        total, beta = log_decay.cumsum(1)[..., None], beta[..., None]
        since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
        coupling = (beta * between * (k @ k.mT)).tril(-1) + torch.eye(k.shape[1], device=k.device)
        u = torch.linalg.solve_triangular(coupling, beta * (v - since_start * (k @ memory)), upper=False)
        outs.append(since_start * (q @ memory) + (between * (q @ k.mT)) @ u)
        memory = since_start[:, -1:] * memory + (k * between[:, -1, :, None]).mT @ u
    return torch.cat(outs, dim=1).transpose(0, 1), memory
