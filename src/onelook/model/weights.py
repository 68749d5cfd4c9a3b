"""From a checkpoint's mapped tensors to what the ops take."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from onelook.checkpoint import Adapter, AdapterKey, Checkpoint, TensorView
from onelook.ops.interface import Matrix, Ops


@dataclass(frozen=True)
class Linear:
    """Projections that share an input, side by side. The base weights serve every adapter, so none is merged in."""

    matrix: Matrix
    loras: Mapping[AdapterKey | None, tuple[Tensor, Tensor]]
    views: list[TensorView]

    def __call__(self, x: Tensor, adapter: AdapterKey | None) -> Tensor:
        out = self.matrix(x)
        if adapter in self.loras:
            down, up = self.loras[adapter]
            out.addmm_(x @ down.T, up.T)
        return out

    def release(self) -> None:
        """Let go of the file's pages, which count as a second copy once the matrix has its own."""
        for view in self.views:
            view.release()


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of a checkpoint."""

    checkpoint: Checkpoint
    ops: Ops
    prefix: str = ""
    linears: list[Linear] = field(default_factory=list)
    """Every `Linear` made so far, under any prefix."""

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def stored(self, name: str) -> Tensor:
        """On the device, in the file's precision. On a CPU this is the mapped file itself."""
        return self.checkpoint.weights[self.prefix + name].tensor().to(self.ops.device)

    def floats(self, name: str) -> Tensor:
        return self.stored(name).to(torch.float32, copy=True)

    def linear(self, *names: str, sensitive: bool = False) -> Linear:
        tensors, modules = self.checkpoint.weights, [self.prefix + name for name in names]
        views = [tensors[f"{module}.weight"] for module in modules]
        biases = [tensors[f"{module}.bias"].tensor() for module in modules if f"{module}.bias" in tensors]
        bias = torch.cat(biases) if biases else None
        loras: dict[AdapterKey | None, tuple[Tensor, Tensor]] = {
            modality: self._joined_lora(adapter, modules)
            for modality, adapter in self.checkpoint.adapters.items()
            if any(module in adapter.modules for module in modules)
        }
        linear = Linear(self.ops.matrix([view.tensor() for view in views], bias, sensitive=sensitive), loras, views)
        linear.release()
        self.linears.append(linear)
        return linear

    def _joined_lora(self, adapter: Adapter, modules: list[str]) -> tuple[Tensor, Tensor]:
        """One low-rank pair for all the modules: the A matrices stacked, and the B matrices along a diagonal."""
        downs, ups = [], []
        for module in modules:
            outputs, inputs = self.checkpoint.weights[f"{module}.weight"].shape
            lora = adapter.modules.get(module)
            downs.append(lora.a.tensor().float() if lora else torch.empty((0, inputs)))
            ups.append(lora.b.tensor().float() * lora.scale if lora else torch.empty((outputs, 0)))
        down, up = (x.to(self.ops.device, self.ops.dtype) for x in (torch.cat(downs), torch.block_diag(*ups)))
        for lora in filter(None, map(adapter.modules.get, modules)):
            lora.a.release()
            lora.b.release()
        return down, up
