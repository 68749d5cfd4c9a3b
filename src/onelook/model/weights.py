"""From a checkpoint's mapped tensors to what the ops take."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from onelook.checkpoint import Adapter, Checkpoint, TensorView
from onelook.ops.interface import Linear, Lora, Loras, Ops


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of a checkpoint."""

    checkpoint: Checkpoint
    ops: Ops
    prefix: str = ""
    linears: list[tuple[Linear, list[TensorView]]] = field(default_factory=list)
    """Every linear layer made so far, under any prefix, with the stored weights that it was made from."""

    def under(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def stored(self, name: str) -> Tensor:
        """On the device, in the file's precision. On a CPU this is the mapped file itself."""
        return self.checkpoint.weights[self.prefix + name].tensor().to(self.ops.device)

    def floats(self, name: str) -> Tensor:
        return self.stored(name).to(torch.float32, copy=True)

    def linear(self, *names: str, sensitive: bool = False) -> Linear:
        """One layer for projections that share an input. Its base weights serve every adapter."""
        tensors, modules = self.checkpoint.weights, [self.prefix + name for name in names]
        views = [tensors[f"{module}.weight"] for module in modules]
        biases = [tensors[f"{module}.bias"].tensor() for module in modules if f"{module}.bias" in tensors]
        bias = torch.cat(biases) if biases else None
        linear = self.ops.linear([view.tensor() for view in views], bias, self.loras(*names), sensitive=sensitive)
        _release(views)
        self.linears.append((linear, views))
        return linear

    def loras(self, *names: str) -> Loras:
        """The LoRAs of these modules, from each adapter that changes any of them."""
        modules = [self.prefix + name for name in names]
        return {
            key: [_lora(adapter, module) for module in modules]
            for key, adapter in self.checkpoint.adapters.items()
            if any(module in adapter.modules for module in modules)
        }

    def pack(self) -> None:
        for linear, views in self.linears:
            linear.pack()
            _release(views)


def _lora(adapter: Adapter, module: str) -> Lora | None:
    if (stored := adapter.modules.get(module)) is None:
        return None
    lora = Lora(stored.a.tensor().to(torch.float32, copy=True), stored.b.tensor().float() * stored.scale)
    _release([stored.a, stored.b])
    return lora


def _release(views: list[TensorView]) -> None:
    """Let go of the file's pages, which count as a second copy once a layer has its own."""
    for view in views:
        view.release()
