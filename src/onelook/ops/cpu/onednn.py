"""Linear layers in BF16 and float32, on oneDNN where PyTorch has it."""

import os
import threading
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from onelook.ops.cpu import buffers
from onelook.ops.cpu.gemv import gemv
from onelook.ops.cpu.hardware import has_onednn
from onelook.ops.interface import Loras
from onelook.ops.plain_linear import PlainLinear

WIDENED_VALUES = 1 << 22
"""How much of a weight is held in float32 at a time."""
FEW_TOKENS = 12
"""Up to here, converting the weights first would cost more than it saves."""
_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_ENVIRONMENT = threading.Lock()
_thread = threading.local()


def can_pack() -> bool:
    return has_onednn("mkldnn._reorder_linear_weight", "mkldnn._linear_pointwise")


def bound_compiled_shapes() -> None:
    """oneDNN and PyTorch each keep code for the last 1,024 shapes, which passes a gigabyte once lengths vary.

    One pass needs a few dozen. The only way to say so is a variable that each reads at its first product, so the
    variables are set just for the length of one. A program that has already used oneDNN keeps its own capacity.
    """
    if getattr(_thread, "bounded", False) or not can_pack():
        return
    with _ENVIRONMENT:
        unset = [name for name in _CACHE_VARIABLES if name not in os.environ]
        os.environ.update(dict.fromkeys(unset, "64"))
        try:
            one = torch.ones((1, 1), dtype=torch.float32)
            _product(one, one, None)
        finally:
            for name in unset:
                del os.environ[name]
    _thread.bounded = True


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's own product. In float32, `F.linear` goes to MKL, which is half as fast on AMD."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


class PackedLinear(PlainLinear):
    """Multiplies by the mapped weights until `pack` copies them into oneDNN's blocked layout."""

    def __init__(self, dtype: torch.dtype, parts: Sequence[Tensor], bias: Tensor | None, loras: Loras) -> None:
        bound_compiled_shapes()
        super().__init__(parts, bias, loras, torch.device("cpu"), dtype)
        self.dtype = dtype

    def base(self, x: Tensor) -> Tensor:
        return super().base(x) if self.parts else _product(x, self.packed, self.bias)

    def pack(self) -> None:
        if self.parts:
            parts = [part.to(self.dtype) for part in self.parts]
            self.packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(torch.cat(parts) if parts[1:] else parts[0])
            self.parts = []


class WidenedLinear(PlainLinear):
    """Float32 products from weights that stay in their file's pages. A block is widened just before it is used."""

    def __init__(self, parts: Sequence[Tensor], bias: Tensor | None, loras: Loras) -> None:
        bound_compiled_shapes()
        super().__init__(parts, bias, loras, torch.device("cpu"), torch.float32)
        self.product = _product if can_pack() else functional.linear

    def base(self, x: Tensor) -> Tensor:
        sizes = [len(part) for part in self.parts]
        out = buffers.tensor(len(x), sum(sizes))
        rows = max(1, WIDENED_VALUES // x.shape[1] // 64) * 64
        for part, columns in zip(self.parts, out.split(sizes, dim=1), strict=True):
            if len(x) <= FEW_TOKENS and part.dtype != torch.float16:
                gemv(x, part, columns)
            else:
                for block, own in zip(part.split(rows), columns.split(rows, dim=1), strict=True):
                    own.copy_(self.product(x, block.float(), None))
        return out if self.bias is None else out.add_(self.bias)
