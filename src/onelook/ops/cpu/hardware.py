"""What this CPU, and this build of PyTorch, are fast at."""

import torch
from numba.core.registry import cpu_target
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

_TRIPLE, NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
IS_X86 = _TRIPLE.startswith("x86_64")


def has(feature: str) -> bool:
    """Whether Numba compiles for a CPU with this LLVM feature. On ARM Linux, LLVM reports only a few of them."""
    return f"+{feature}" in _FEATURES.split(",")


REGISTER = 16 if has("avx512f") else 8 if has("avx2") else 4
"""How many 32-bit lanes one vector register has."""
LANES = 32 if has("avx512f") else 16
"""How many floats a kernel's vector has. It spans at least two registers, whose instructions can overlap."""


def has_arm_dot_product() -> bool:
    return bool(__cpu_features__.get("ASIMDDP"))


def has_onednn(*operators: str) -> bool:
    """Whether oneDNN is there, with these private operators (`namespace.name`)."""
    names = (operator.split(".") for operator in operators)
    built = torch.backends.mkldnn.is_available()
    return bool(built) and all(hasattr(getattr(torch.ops, space), name) for space, name in names)


def has_fast_bfloat16() -> bool:
    """Without instructions for it, a BF16 product is many times slower than a float32 one.

    On ARM, PyTorch's check looks for those instructions. On x86 it also accepts CPUs on which oneDNN emulates them.
    """
    if IS_X86 and not (has("avx512bf16") or has("amx-bf16")):
        return False
    return has_onednn("mkldnn._is_mkldnn_bf16_supported") and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
