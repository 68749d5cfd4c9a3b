"""The Gated DeltaNet in plain PyTorch: all chunks at once, but for a short walk that hands the state on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onelook.ops.interface import DeltaState, DeltaWeights
from onelook.ops.layouts import Chunks, Wave

L2_EPS = 1e-6


def gated_delta_net(qkv: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, chunks: Chunks) -> Tensor:
    """The convolution and the delta rule, as float32 `[tokens, value heads, value size]`."""
    _, heads, key_size, value_size = state.recurrent.shape
    memory, tails = (_starting_states(pool, chunks.sources) for pool in state)
    inputs = torch.cat([tails.flatten(0, 1), qkv.float()])
    mixed = functional.silu(_convolve(_rows(inputs, chunks.windows), weights.conv))
    key_width = (qkv.shape[1] - heads * value_size) // 2
    q, k, v = mixed.split([key_width, key_width, heads * value_size], dim=2)
    q, k = (_unit_heads(x.unflatten(2, (-1, key_size)), heads).flatten(2) for x in (q, k))

    b, a = _rows(ba, chunks.tokens).float().chunk(2, dim=2)
    real = chunks.real[..., None]  # padding neither writes to the state nor lets it decay
    beta, log_decay = real * b.sigmoid(), real * weights.decay_rate * functional.softplus(a + weights.dt_bias)

    by_head = [x.unflatten(2, (heads, -1)).transpose(1, 2).flatten(0, 1) for x in (q, k, v, beta, log_decay)]
    out, kept = _delta_rule(by_head, memory, chunks.waves)
    if kept:
        state.recurrent[chunks.targets] = torch.cat(kept)
        state.tails[chunks.targets] = _rows(inputs, chunks.tails)
    return _rows(out.unflatten(0, (-1, heads)).transpose(1, 2).flatten(0, 1), chunks.places)


def _starting_states(pool: Tensor, sources: Tensor) -> Tensor:
    empty = pool.new_zeros((1, *pool.shape[1:]))
    return torch.cat([empty, pool[sources]]) if len(sources) else empty


def _rows(x: Tensor, indexes: Tensor) -> Tensor:
    """`x[indexes]`, in the form whose gradient is quickest."""
    return x.index_select(0, indexes.flatten()).view(*indexes.shape, *x.shape[1:])


class _Convolution(torch.autograd.Function):
    """Autograd's own gradient would fill a whole tensor of zeros for each tap. The taps are never trained."""

    @staticmethod
    def forward(context: Any, windows: Tensor, taps: Tensor) -> Tensor:
        context.taps, size = taps, windows.shape[1] - len(taps) + 1
        mixed = taps[0] * windows[:, :size]
        for shift in range(1, len(taps)):
            mixed.addcmul_(taps[shift], windows[:, shift : shift + size])
        return mixed

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        chunks, size, channels = gradient.shape
        windows = gradient.new_zeros((chunks, size + len(context.taps) - 1, channels))
        for shift, tap in enumerate(context.taps):
            windows[:, shift : shift + size].addcmul_(tap, gradient)
        return windows, None


_convolve: Callable[[Tensor, Tensor], Tensor] = _Convolution.apply


def _unit_heads(x: Tensor, heads: int) -> Tensor:
    """Each head at length one, and repeated for all the value heads that share it."""
    x = x * torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + L2_EPS)
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], dim=2)


def _delta_rule(inputs: list[Tensor], memory: Tensor, waves: list[Wave]) -> tuple[Tensor, list[Tensor]]:
    """For each token: `S *= decay; u = beta * (v - k S); S += kᵀ u; out = q S / √(key size)`.

    The inputs are `[chunks × heads, tokens, channels]`. Returns the outputs, and the states that the waves keep.

    Within a chunk each `u` depends linearly on the earlier ones and on the state `S` at the chunk's start, so one
    triangular solve gives `u = u_fresh - u_per_state @ S` for all chunks. The solve is by substitution: a series of
    powers would save it, but loses every digit when the keys are all alike, as they are on a blank screen.
    """
    q, k, v, beta, log_decay = inputs
    heads, size, scale = memory.shape[1], k.shape[1], k.shape[2] ** -0.5
    total = log_decay.cumsum(1)
    since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
    identity = torch.eye(size, dtype=k.dtype, device=k.device)
    coupling = (beta * between * k.bmm(k.mT)).tril(-1) + identity
    mixing = torch.linalg.solve_triangular(coupling, identity, upper=False) * beta.mT
    u_fresh, u_per_state = mixing.bmm(v), (mixing * since_start.mT).bmm(k)
    until_end, whole_decay = between[:, -1, :, None], since_start[:, -1:]

    us, recalls, kept = [], [], []
    counts = [wave.chunks * heads for wave in waves]
    parts = (x.split(counts) for x in (u_fresh, u_per_state, q, k * until_end, whole_decay))
    for wave, fresh, per_state, queries, keys, decay in zip(waves, *parts, strict=True):
        start = (memory if wave.parents is None else _rows(memory, wave.parents)).flatten(0, 1)
        us.append(torch.baddbmm(fresh, per_state, start, alpha=-1))
        recalls.append(queries.bmm(start))
        memory = (decay * start).baddbmm_(keys.mT, us[-1]).unflatten(0, (-1, heads))
        if wave.kept is not None:
            kept.append(memory[wave.kept])
    recalled = since_start * torch.cat(recalls)
    return recalled.baddbmm_(between * q.bmm(k.mT), torch.cat(us), beta=scale, alpha=scale), kept
