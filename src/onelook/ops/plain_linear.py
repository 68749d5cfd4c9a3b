"""The linear layer in plain PyTorch, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from onelook.ops.interface import Lora, Loras


class PlainLinear:
    """On a CPU the weights stay as they are stored, and are converted for each product if they must be.

    A weight format that only has a faster base product overrides `base` and `pack`.
    """

    def __init__(
        self, parts: Sequence[Tensor], bias: Tensor | None, loras: Loras, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.parts = list(parts) if device.type == "cpu" else [torch.cat([p.to(device, dtype) for p in parts])]
        self.bias = None if bias is None else bias.to(device, dtype)
        self.loras = {name: Lora(*(x.to(device, dtype) for x in joined(parts, own))) for name, own in loras.items()}

    def __call__(self, x: Tensor, adapter: str | None = None) -> Tensor:
        out = self.base(x)
        if adapter in self.loras:
            down, up = self.loras[adapter]
            out.addmm_(x @ down.T, up.T)
        return out

    def base(self, x: Tensor) -> Tensor:
        """The product without any adapter."""
        if len(self.parts) == 1:
            return functional.linear(x, self.parts[0].to(x.dtype), self.bias)
        product = torch.cat([functional.linear(x, part.to(x.dtype)) for part in self.parts], dim=1)
        return product if self.bias is None else product.add_(self.bias)

    def pack(self) -> None:
        """Plain products have nothing to prepare."""


def joined(parts: Sequence[Tensor], loras: Sequence[Lora | None]) -> Lora:
    """One LoRA for all the parts: their `down` matrices stacked, and their `up` matrices along a diagonal."""
    downs = [lora.down for lora in loras if lora]
    ups = [lora.up if lora else downs[0].new_empty((len(part), 0)) for part, lora in zip(parts, loras, strict=True)]
    return Lora(torch.cat(downs), torch.block_diag(*ups))
