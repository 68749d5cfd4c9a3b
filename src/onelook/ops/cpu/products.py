"""Matrix products in BF16 and float32."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from onelook.ops.cpu.hardware import has_onednn
from onelook.ops.reference import PlainMatrix

WIDENED_VALUES = 1 << 22
"""How much of a weight is held in float32 at a time."""


# oneDNN and PyTorch each keep compiled code for the last 1,024 shapes: over a gigabyte, once lengths vary. One pass
# needs a few dozen. Both read their variable at the first product.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


def can_pack() -> bool:
    return has_onednn("mkldnn._reorder_linear_weight", "mkldnn._linear_pointwise")


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's own product. In float32, `F.linear` goes to MKL, which is half as fast on AMD."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


class PackedMatrix:
    """Multiplies by the mapped weights until `pack` copies them into oneDNN's blocked layout."""

    def __init__(self, parts: Sequence[Tensor], bias: Tensor | None, dtype: torch.dtype) -> None:
        self.plain: PlainMatrix | None = PlainMatrix(parts, bias, torch.device("cpu"), dtype)
        self.bias, self.dtype = self.plain.bias, dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self.plain(x) if self.plain else _product(x, self.packed, self.bias)

    def pack(self) -> None:
        if self.plain:
            parts = [part.to(self.dtype) for part in self.plain.parts]
            self.packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(torch.cat(parts) if parts[1:] else parts[0])
            self.plain = None


class WidenedMatrix:
    """Float32 products from 16-bit weights, which stay mapped: a block is widened just before it is used."""

    def __init__(self, parts: Sequence[Tensor], bias: Tensor | None) -> None:
        self.blocks = [
            block for part in parts for block in part.split(max(1, WIDENED_VALUES // part.shape[1] // 64) * 64)
        ]
        sizes = [len(block) for block in self.blocks]
        self.biases = [None] * len(sizes) if bias is None else bias.float().split(sizes)

    def __call__(self, x: Tensor) -> Tensor:
        products = [_product(x, block.float(), bias) for block, bias in zip(self.blocks, self.biases, strict=True)]
        return torch.cat(products, dim=1) if products[1:] else products[0]

    def pack(self) -> None:
        """A packed copy would double the memory."""
