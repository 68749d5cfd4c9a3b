"""The one table that turns `--dtype` and the CPU into weight formats.

A weight format is a `Linear` that owns its rounding, packing and multiplying. A new one needs a case in `formats`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from onelook.ops.cpu import hardware, onednn
from onelook.ops.cpu.onednn_int8 import OneDnnInt8Linear
from onelook.ops.cpu.simd import LINE
from onelook.ops.cpu.tile import INT8_TILE, INT16_TILE
from onelook.ops.cpu.tiled_linear import TiledLinear
from onelook.ops.interface import Linear, Loras
from onelook.ops.plain_linear import PlainLinear

WeightFormat = Callable[[Sequence[Tensor], Tensor | None, Loras], Linear]


class Formats(NamedTuple):
    precision: str
    """What `--dtype` calls it."""
    kernels: str
    activations: torch.dtype
    weights: WeightFormat
    sensitive_weights: WeightFormat
    """For the layers that lose too much in 8 bits."""
    attention: str
    """`int16` or `float32` for our kernel, or `PyTorch` for the one that can reach matrix units."""


def formats(dtype: str) -> Formats:
    amx = hardware.has("amx-bf16") and hardware.has_fast_bfloat16()
    integers = "int16" if hardware.IS_X86 else "float32"  # Elsewhere, int16 multiplies no faster than float32.
    library = "oneDNN" if onednn.can_pack() else "PyTorch"
    int16, int8 = partial(TiledLinear, INT16_TILE), partial(TiledLinear, INT8_TILE)
    match dtype:
        case "auto":
            return formats("int16" if hardware.IS_X86 and not amx else _float_name())
        case "float32":
            return Formats(dtype, library, torch.float32, _float32, _float32, "float32")
        case "bfloat16":
            return Formats(dtype, library, torch.bfloat16, _bfloat16, _bfloat16, "PyTorch" if amx else integers)
        case "int16":
            return Formats(dtype, str(INT16_TILE), torch.float32, int16, int16, "int16")
        case "int8" if amx and OneDnnInt8Linear.is_exact():
            return Formats(dtype, library, torch.bfloat16, _onednn_int8, _bfloat16, "PyTorch")
        case "int8":
            return Formats(dtype, str(INT8_TILE), torch.float32, int8, int16 if hardware.IS_X86 else _float32, integers)
    raise ValueError(dtype)


def plain_dtype(dtype: str) -> torch.dtype:
    """What the plain ops compute in."""
    return torch.bfloat16 if (_float_name() if dtype == "auto" else dtype) == "bfloat16" else torch.float32


def _float_name() -> str:
    return "bfloat16" if hardware.has_fast_bfloat16() else "float32"


def _float32(parts: Sequence[Tensor], bias: Tensor | None, loras: Loras) -> Linear:
    """Weights that are stored in 16 bits are not packed, which would double their memory."""
    if parts[0].dtype == torch.float32 and onednn.can_pack():
        return onednn.PackedLinear(torch.float32, parts, bias, loras)
    return onednn.WidenedLinear(parts, bias, loras)


def _bfloat16(parts: Sequence[Tensor], bias: Tensor | None, loras: Loras) -> Linear:
    if hardware.has_fast_bfloat16() and onednn.can_pack():
        return onednn.PackedLinear(torch.bfloat16, parts, bias, loras)
    return PlainLinear(parts, bias, loras, torch.device("cpu"), torch.bfloat16)


def _onednn_int8(parts: Sequence[Tensor], bias: Tensor | None, loras: Loras) -> Linear:
    if bias is None and parts[0].shape[1] % LINE == 0:
        return OneDnnInt8Linear(torch.bfloat16, parts, bias, loras)
    return _bfloat16(parts, bias, loras)
