"""The linear layer in plain PyTorch, on any device."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from onelook.ops.interface import Lora, Loras

_COLUMN_MULTIPLE = 64
"""A GPU multiplies in steps of this many inputs, and reads rows fastest if they start at such a step."""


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


class FoldedLinear:
    """The LoRA's second product is a part of the base's: `[x | x @ down.T] @ [weight | up].T`.

    So the output is written once and not read again. Every adapter's `up` has columns of its own beside the weight, and
    an adapter's `down` is zero in the rows of the others.
    """

    def __init__(
        self, parts: Sequence[Tensor], bias: Tensor | None, loras: Loras, device: torch.device, dtype: torch.dtype
    ) -> None:
        pairs = {name: joined(parts, own) for name, own in loras.items()}
        ranks = [len(lora.down) for lora in pairs.values()]
        self.inputs, self.spare = parts[0].shape[1], sum(ranks) + -sum(ranks) % _COLUMN_MULTIPLE
        ups = functional.pad(torch.cat([lora.up for lora in pairs.values()], dim=1), (0, self.spare - sum(ranks)))
        self.weight = torch.cat([torch.cat([part.to(device, dtype) for part in parts]), ups.to(device, dtype)], dim=1)
        self.bias = None if bias is None else bias.to(device, dtype)
        self.downs = {
            name: functional.pad(lora.down, (0, 0, first, self.spare - first - len(lora.down))).to(device, dtype)
            for (name, lora), first in zip(pairs.items(), accumulate(ranks, initial=0), strict=False)
        }

    def __call__(self, x: Tensor, adapter: str | None = None) -> Tensor:
        if adapter not in self.downs:
            return self.base(x)
        return functional.linear(torch.cat([x, x @ self.downs[adapter].T], dim=1), self.weight, self.bias)

    def base(self, x: Tensor) -> Tensor:
        """The product without any adapter. The input is padded, because MPS would copy a slice of the weight."""
        return functional.linear(functional.pad(x, (0, self.spare)), self.weight, self.bias)

    def pack(self) -> None:
        """The weights were arranged when they were copied to the device."""


def joined(parts: Sequence[Tensor], loras: Sequence[Lora | None]) -> Lora:
    """One LoRA for all the parts: their `down` matrices stacked, and their `up` matrices along a diagonal."""
    downs = [lora.down for lora in loras if lora]
    ups = [lora.up if lora else downs[0].new_empty((len(part), 0)) for part, lora in zip(parts, loras, strict=True)]
    return Lora(torch.cat(downs), torch.block_diag(*ups))
