"""What a backend provides. Activations have the backend's `dtype`; anything called float32 here always is."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from onelook.ops.batch import Batch


class Lora(NamedTuple):
    """Adds `x @ down.T @ up.T` to a projection. Both are float32, and the adapter's scale is already in `up`."""

    down: Tensor
    up: Tensor


Loras = Mapping[str, Sequence[Lora | None]]
"""For each adapter, the LoRA of each part of a `Linear`, or `None` where it leaves a part alone."""
NO_LORAS: Loras = MappingProxyType({})


class Linear(Protocol):
    """Projections that share an input, side by side, in the backend's own weight format."""

    def __call__(self, x: Tensor, adapter: str | None = None) -> Tensor:
        """`x @ weight.T + bias`, plus that adapter's LoRA if it has one here, as a new contiguous tensor."""

    def pack(self) -> None:
        """Spend time now to make later products faster."""


class Backend(NamedTuple):
    """What a model runs on, in words for `info`, `/health` and `/metrics`."""

    kernels: str
    fallbacks: tuple[str, ...] = ()
    """The ops that run in their plain form although this backend has a kernel for them."""


class Norm(NamedTuple):
    """An RMS norm or, with a bias, a layer norm. The tensors are float32."""

    scale: Tensor
    bias: Tensor | None
    eps: float


class Rotation(NamedTuple):
    """RoPE's angles, as float32 `[tokens, pairs]`. Channel `i` of a head turns with `pairs + i`; later ones stay."""

    cos: Tensor
    sin: Tensor


class DeltaWeights(NamedTuple):
    """A Gated DeltaNet's small weights, in float32."""

    conv: Tensor
    """`[taps, channels]`, the oldest token first."""
    decay_rate: Tensor
    """`-exp(A_log)`, for each value head."""
    dt_bias: Tensor
    norm: Norm


class DeltaState(NamedTuple):
    """One layer's slots, in float32."""

    recurrent: Tensor
    """`[slots, value heads, key size, value size]`"""
    tails: Tensor
    """`[slots, taps - 1, channels]`: the convolution's last inputs."""


class KeyValues(NamedTuple):
    """One layer's KV cache. Both tensors are `[rows, key heads, head size]`."""

    keys: Tensor
    values: Tensor


class Ops(Protocol):
    """The operations that the model calls. Inputs may be views, but their last dimension is contiguous."""

    device: torch.device
    dtype: torch.dtype
    precision: str
    """The precision of the matmuls, by the name that `--dtype` gives it."""

    def describe(self) -> Backend: ...

    def linear(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, loras: Loras = NO_LORAS, *, sensitive: bool = False
    ) -> Linear:
        """Join stored `[outputs, inputs]` weights that share an input. A `sensitive` one never has under 16 bits."""

    def touch(self, size: int) -> None:
        """Have the system supply this many bytes for results now, so that no request has to wait for fresh pages."""

    def prepare(self, batch: Batch, taps: int) -> None:
        """Put what the ops need to know of a pass's batch on the device, so that no layer has to wait for it."""

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """`hidden @ weight.T` in float32, without a float32 copy of the weight."""

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to the float32 `residual` in place, and return the sum normalised."""

    def swiglu(self, x: Tensor) -> Tensor:
        """`silu(first half) * second half` of each row."""

    def gelu(self, x: Tensor) -> Tensor:
        """GELU in its tanh form. May overwrite `x`."""

    def norm_linear(self, residual: Tensor, update: Tensor, norm: Norm, linear: Linear, adapter: str | None) -> Tensor:
        """`add_norm` and then `linear`. A backend may fuse this pair, and the next two, into one kernel."""

    def swiglu_linear(self, x: Tensor, linear: Linear, adapter: str | None) -> Tensor:
        """`swiglu` and then `linear`."""

    def gelu_linear(self, x: Tensor, linear: Linear, adapter: str | None) -> Tensor:
        """`gelu` and then `linear`."""

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """`x * sigmoid(gate)` on `[tokens, heads, size]`. May overwrite `x`."""

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        """RMS-normalise each head of `[tokens, heads, size]`, if asked, then turn it by its token's angles."""

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attention of every patch to every patch, on `[patches, heads, size]`, never holding all scores."""

    def write_kv_cache(self, keys: Tensor, values: Tensor, cache: KeyValues, batch: Batch) -> None:
        """Write the batch's keys and values to their rows."""

    def attend(self, queries: Tensor, cache: KeyValues, batch: Batch) -> Tensor:
        """Causal attention of each run to its context."""

    def delta_net(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch) -> Tensor:
        """Convolution, gated delta rule and gated norm, each run from its source slot to its target slot."""

    def outputs(self, x: Tensor, batch: Batch) -> Tensor:
        """The rows of `x` that belong to the batch's output tokens."""
