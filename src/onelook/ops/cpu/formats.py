"""The one table that turns `--dtype` and the CPU into weight formats.

A weight format is a `Linear` that owns its rounding, packing and multiplying. A new one needs a case in `formats`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from onelook.ops.cpu import hardware, onednn
from onelook.ops.cpu.attention_blocks import BlockChoice, earlier_blocks, image_blocks, no_blocks
from onelook.ops.cpu.onednn_int8 import OneDnnInt8Linear
from onelook.ops.cpu.simd import LINE
from onelook.ops.cpu.tile import INT8_TILE, INT16_TILE
from onelook.ops.cpu.tiled_linear import TiledLinear
from onelook.ops.interface import Linear, Loras
from onelook.ops.plain_linear import PlainLinear

WeightFormat = Callable[[Sequence[Tensor], Tensor | None, Loras], Linear]


class Attention(NamedTuple):
    """Which blocks of keys our kernel takes in int16, in the vision tower and in the decoder. The rest is float32."""

    image_blocks: BlockChoice
    decoder_blocks: BlockChoice
    prefers_pytorch: bool = False
    """Whether PyTorch's kernel takes over wherever matrix units help, which only it can reach."""


INT16_ATTENTION = Attention(image_blocks, earlier_blocks)
FLOAT32_ATTENTION = Attention(no_blocks, no_blocks)
PYTORCH_ATTENTION = FLOAT32_ATTENTION._replace(prefers_pytorch=True)


class Formats(NamedTuple):
    precision: str
    """What `--dtype` calls it."""
    kernels: str
    activations: torch.dtype
    weights: WeightFormat
    sensitive_weights: WeightFormat
    """For the layers that lose too much in 8 bits."""
    attention: Attention


def formats(dtype: str) -> Formats:
    amx = hardware.has("amx-bf16") and hardware.has_fast_bfloat16()
    int16, int8 = partial(TiledLinear, INT16_TILE), partial(TiledLinear, INT8_TILE)
    # Except on x86, int16 multiplies no faster than float32.
    sensitive, attention = (int16, INT16_ATTENTION) if hardware.IS_X86 else (_float32, FLOAT32_ATTENTION)
    library = "oneDNN" if onednn.can_pack() else "PyTorch"
    match dtype:
        case "auto":
            return formats("int16" if hardware.IS_X86 and not amx else _float_name())
        case "float32":
            return Formats(dtype, library, torch.float32, _float32, _float32, FLOAT32_ATTENTION)
        case "bfloat16":
            return Formats(
                dtype, library, torch.bfloat16, _bfloat16, _bfloat16, PYTORCH_ATTENTION if amx else attention
            )
        case "int16":
            return Formats(dtype, str(INT16_TILE), torch.float32, int16, int16, INT16_ATTENTION)
        case "int8" if amx and OneDnnInt8Linear.is_exact():
            return Formats(dtype, library, torch.bfloat16, _onednn_int8, _bfloat16, PYTORCH_ATTENTION)
        case "int8":
            return Formats(dtype, str(INT8_TILE), torch.float32, int8, sensitive, attention)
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
