"""The model that answers requests, with the few parts swapped that autograd needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
import torch.utils.checkpoint
from torch import Tensor

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.model.decoder import Layer, Pass
from onelook.model.qwen import Model
from onelook.model.state import State
from onelook.model.vision import Block
from onelook.model.weights import Weights
from onelook.ops.interface import DeltaState, KeyValues, Linear, Lora, Loras, Norm, Rotation
from onelook.ops.plain_linear import joined
from onelook.ops.reference import ReferenceOps
from onelook.train.adapters import Adapters, LoraWeights

_recomputed = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False, preserve_rng_state=False)


class TrainableModel(Model):
    """A model with LoRAs that learn. Each pass must hold whole prompts: no state is kept from one to the next."""

    def __init__(self, checkpoint: Checkpoint, ops: DifferentiableOps, adapters: Adapters) -> None:
        super().__init__(checkpoint, ops, _TrainableWeights(checkpoint, ops, adapters=adapters))
        self.adapters = adapters
        self._layers, self._blocks = self.decoder.layers, self.vision.blocks if self.vision else []

    def recompute(self, count: int) -> None:
        """Let this many layers, the decoder's first, keep only their inputs and run again in the backward pass."""
        self.decoder.layers = [*map(_recomputed_layer, self._layers[:count]), *self._layers[count:]]
        if self.vision:
            count = max(0, count - len(self._layers))
            self.vision.blocks = [*map(_recomputed_block, self._blocks[:count]), *self._blocks[count:]]

    def new_state(self) -> State:
        return _ScratchState(self.config.text, self.ops)

    def logits_on_device(self, hidden: Tensor, tokens: Sequence[int] | None, adapter: AdapterKey | None) -> Tensor:
        logits = super().logits_on_device(hidden, tokens, None)
        if adapter and tokens and (lora := self.adapters[adapter].get("lm_head")):
            return logits + lora.scale * (hidden @ lora.a.T @ lora.b[list(tokens)].T)
        return logits


class DifferentiableOps(ReferenceOps):
    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """The norm's gradient needs the sum as it is now, and the next layer will overwrite it."""
        if update is not None:
            residual += update
        return super().add_norm(residual.clone(), None, norm)


class _TrainableLinear:
    """A frozen layer, with LoRAs that are joined anew on each call so that gradients reach each module's own."""

    def __init__(
        self, frozen: Linear, parts: Sequence[Tensor], loras: Mapping[str, Sequence[LoraWeights | None]]
    ) -> None:
        self.frozen, self.parts, self.loras = frozen, parts, loras

    def __call__(self, x: Tensor, adapter: str | None = None) -> Tensor:
        out = self.frozen(x)
        if adapter and adapter in self.loras:
            scaled = [Lora(lora.a, lora.b * lora.scale) if lora else None for lora in self.loras[adapter]]
            down, up = (matrix.to(x.dtype) for matrix in joined(self.parts, scaled))
            out.addmm_(x @ down.T, up.T)
        return out

    def pack(self) -> None:
        """Do nothing, since packed weights have no backward pass."""


@dataclass(frozen=True)
class _TrainableWeights(Weights):
    adapters: Adapters = field(default_factory=dict)

    def linear(self, *names: str, sensitive: bool = False) -> Linear:
        modules = [self.prefix + name for name in names]
        parts = [self.checkpoint.weights[f"{module}.weight"].tensor() for module in modules]
        loras: dict[str, list[LoraWeights | None]] = {
            key: [adapter.get(module) for module in modules]
            for key, adapter in self.adapters.items()
            if any(module in adapter for module in modules)
        }
        return _TrainableLinear(super().linear(*names), parts, loras)

    def loras(self, *names: str) -> Loras:
        """The frozen layers get no LoRAs, since `_TrainableLinear` adds the ones that learn."""
        return {}


class _ScratchState(State):
    """Each use of a layer gets pools of its own, since autograd cannot follow writes to one that all layers share."""

    def delta(self, layer: int) -> DeltaState:
        return DeltaState(*map(torch.empty_like, super().delta(layer)))

    def key_values(self, layer: int) -> KeyValues:
        return KeyValues(*map(torch.empty_like, super().key_values(layer)))


def _recomputed_layer(layer: Layer) -> Layer:
    """A layer adds to the residual in place, so it gets a copy: the second run needs the input as it was."""

    def run(residual: Tensor, update: Tensor | None, work: Pass) -> tuple[Tensor, Tensor]:
        return layer(residual.clone(), update, work)

    return cast(Layer, partial(_recomputed, run))


def _recomputed_block(block: Block) -> Block:
    """As for a layer, but the tower goes on with the same residual, so the new values are copied back into it."""

    def run(residual: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        residual = residual.clone()
        return residual, block(residual, *others)

    def call(residual: Tensor, update: Tensor, angles: Rotation, adapter: AdapterKey | None) -> Tensor:
        inputs = residual.clone(), update, angles, adapter
        residual[:], update = cast(tuple[Tensor, Tensor], _recomputed(run, *inputs))
        return update

    return cast(Block, call)
