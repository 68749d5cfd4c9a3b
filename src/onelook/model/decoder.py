"""The language model: Gated DeltaNet and gated attention layers on a flat batch of tokens."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from onelook.checkpoint import AdapterKey, TextConfig
from onelook.model.positions import InterleavedRope
from onelook.model.state import State
from onelook.model.weights import Weights
from onelook.ops.batch import Batch
from onelook.ops.interface import DeltaWeights, Norm, Rotation
from onelook.ops.reference import normalise


class Pass(NamedTuple):
    """What all layers of one pass share."""

    batch: Batch
    angles: Rotation
    state: State
    adapter: AdapterKey | None


def _rms_norm(weights: Weights, name: str, config: TextConfig) -> Norm:
    """These norms are stored as an offset from one."""
    return Norm(1 + weights.floats(f"{name}.weight"), None, config.rms_norm_eps)


class DeltaNet:
    """A Gated DeltaNet mixer. `index` counts the layers of this kind, and picks its part of the state."""

    def __init__(self, weights: Weights, config: TextConfig, index: int) -> None:
        self.ops, self.index = weights.ops, index
        self.qkvz = weights.linear("in_proj_qkv", "in_proj_z")
        self.ba = weights.linear("in_proj_b", "in_proj_a", sensitive=True)
        self.out = weights.linear("out_proj", sensitive=True)
        self.small = DeltaWeights(
            conv=weights.floats("conv1d.weight")[:, 0].T.contiguous(),
            decay_rate=-weights.floats("A_log").exp(),
            dt_bias=weights.floats("dt_bias"),
            norm=Norm(weights.floats("norm.weight"), None, config.rms_norm_eps),
        )

    def __call__(self, x: Tensor, work: Pass, last: bool) -> Tensor:
        qkvz, ba = self.qkvz(x, work.adapter), self.ba(x, work.adapter)
        x = self.ops.delta_net(qkvz, ba, self.small, work.state.delta(self.index), work.batch)
        return self.ops.outputs(x, work.batch) if last else x


class Attention:
    """A gated attention mixer. `index` counts the layers of this kind, and picks its part of the KV cache."""

    def __init__(self, weights: Weights, config: TextConfig, index: int) -> None:
        self.ops, self.index, self.head_size = weights.ops, index, config.head_dim
        self.queries, self.key_values = weights.linear("q_proj"), weights.linear("k_proj", "v_proj")
        self.out = weights.linear("o_proj")
        self.query_norm, self.key_norm = _rms_norm(weights, "q_norm", config), _rms_norm(weights, "k_norm", config)

    def __call__(self, x: Tensor, work: Pass, last: bool) -> Tensor:
        ops, (batch, angles, state, adapter) = self.ops, work
        cache = state.key_values(self.index)
        keys, values = self.key_values(x, adapter).unflatten(1, (2, -1, self.head_size)).unbind(1)
        ops.write_kv_cache(ops.rotate(keys, angles, self.key_norm), values, cache, batch)
        if last:
            x, cos, sin = (ops.outputs(tensor, batch) for tensor in (x, *angles))
            batch, angles = batch.final, Rotation(cos, sin)
            if not len(x):
                return x
        queries, gates = self.queries(x, adapter).unflatten(1, (-1, 2, self.head_size)).unbind(2)
        return ops.gate(ops.attend(ops.rotate(queries, angles, self.query_norm), cache, batch), gates).flatten(1)


class Layer:
    def __init__(self, weights: Weights, config: TextConfig, number: int) -> None:
        kind = config.layer_types[number]
        index = config.layer_types[:number].count(kind)
        self.ops = weights.ops
        self.mixer = (
            Attention(weights.under("self_attn"), config, index)
            if kind == "full_attention"
            else DeltaNet(weights.under("linear_attn"), config, index)
        )
        self.mixer_norm = _rms_norm(weights, "input_layernorm", config)
        self.mlp_norm = _rms_norm(weights, "post_attention_layernorm", config)
        self.up, self.down = weights.linear("mlp.gate_proj", "mlp.up_proj"), weights.linear("mlp.down_proj")
        self.last = number == len(config.layer_types) - 1

    def __call__(self, residual: Tensor, update: Tensor | None, work: Pass) -> tuple[Tensor, Tensor]:
        """Takes and returns the residual and what is still to be added to it.

        The last layer writes every token's state, but goes on with the output tokens alone.
        """
        x = self.mixer(self.ops.add_norm(residual, update, self.mixer_norm), work, self.last)
        if self.last:
            residual = self.ops.outputs(residual, work.batch)
            if not len(residual):
                return residual, residual
        x = self.ops.norm_linear(residual, self.mixer.out(x, work.adapter), self.mlp_norm, self.up, work.adapter)
        return residual, self.ops.swiglu_linear(x, self.down, work.adapter)


class Decoder:
    def __init__(self, weights: Weights, config: TextConfig) -> None:
        self.ops, self.taps = weights.ops, config.linear_conv_kernel_dim
        self.rope = InterleavedRope(config, weights.ops.device)
        self.layers = [Layer(weights.under(f"layers.{i}"), config, i) for i in range(len(config.layer_types))]
        self.norm = _rms_norm(weights, "norm", config)

    def __call__(
        self,
        embeddings: Tensor,
        positions: Tensor,
        batch: Batch,
        state: State,
        adapter: AdapterKey | None,
        progress: Callable[[float], None],
    ) -> Tensor:
        """The float32 hidden state of each output token. Overwrites the float32 `embeddings`."""
        self.ops.prepare(batch, self.taps)
        work = Pass(batch, self.rope(positions), state, adapter)
        residual, update = embeddings, None
        for number, layer in enumerate(self.layers):
            progress(number / len(self.layers))
            residual, update = layer(residual, update, work)
        assert update is not None
        return normalise(residual + update, self.norm)
