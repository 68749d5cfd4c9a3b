"""Matrix products in BF16 and float32."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from onelook.ops.cpu.dots import dots
from onelook.ops.cpu.hardware import has_onednn
from onelook.ops.cpu.results import result
from onelook.ops.plain_linear import PlainLinear

WIDENED_VALUES = 1 << 22
"""How much of a weight is held in float32 at a time."""
FEW_TOKENS = 12
"""Up to here, converting the weights first would cost more than it saves."""

# oneDNN and PyTorch each keep compiled code for the last 1,024 shapes: over a gigabyte, once lengths vary. One pass
# needs a few dozen. Both read their variable at the first product.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")
# Results over 32 MiB come fresh from Linux each time, and small pages' faults take up to a fifth of a product. PyTorch
# reads this at its first allocation.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def can_pack() -> bool:
    return has_onednn("mkldnn._reorder_linear_weight", "mkldnn._linear_pointwise")


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's own product. In float32, `F.linear` goes to MKL, which is half as fast on AMD."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


class PackedMatrix:
    """Multiplies by the mapped weights until `pack` copies them into oneDNN's blocked layout."""

    def __init__(self, parts: Sequence[Tensor], bias: Tensor | None, dtype: torch.dtype) -> None:
        self.plain: PlainLinear | None = PlainLinear(parts, bias, {}, torch.device("cpu"), dtype)
        self.bias, self.dtype = self.plain.bias, dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self.plain(x) if self.plain else _product(x, self.packed, self.bias)

    def pack(self) -> None:
        if self.plain:
            parts = [part.to(self.dtype) for part in self.plain.parts]
            self.packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(torch.cat(parts) if parts[1:] else parts[0])
            self.plain = None


class MappedMatrix(ABC):
    """Float32 results from weights that stay in their file's pages, which other processes can share."""

    def __init__(self, parts: Sequence[Tensor], bias: Tensor | None) -> None:
        self.parts, self.sizes = parts, [len(part) for part in parts]
        self.bias = None if bias is None else bias.float()

    def __call__(self, x: Tensor) -> Tensor:
        out = result(len(x), sum(self.sizes))
        columns = out.split(self.sizes, dim=1)
        if len(x) <= FEW_TOKENS and all(part.dtype != torch.float16 for part in self.parts):
            for part, own in zip(self.parts, columns, strict=True):
                dots(x, part, own)
        else:
            self.multiply(x, columns)
        return out if self.bias is None else out.add_(self.bias)

    @abstractmethod
    def multiply(self, x: Tensor, columns: Sequence[Tensor]) -> None:
        """Fill each part's columns of the result."""

    def pack(self) -> None:  # noqa: B027
        """A packed copy would gain little for its memory."""


class WidenedMatrix(MappedMatrix):
    """Float32 products from 16-bit weights: a block is widened just before it is used."""

    def multiply(self, x: Tensor, columns: Sequence[Tensor]) -> None:
        rows = max(1, WIDENED_VALUES // x.shape[1] // 64) * 64
        for part, own in zip(self.parts, columns, strict=True):
            for block, out in zip(part.split(rows), own.split(rows, dim=1), strict=True):
                out.copy_(_product(x, block.float(), None))
