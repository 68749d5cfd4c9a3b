"""What this CPU, and this build of PyTorch, are fast at."""

import math
import os
from pathlib import Path

import torch
from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def has(feature: str) -> bool:
    """Whether Numba compiles for a CPU with this LLVM feature."""
    return f"+{feature}" in _FEATURES


LANES = 32 if has("avx512f") else 16
"""Floats in a vector: two of x86's registers. Eight vectors and their operands fit with AVX-512, and six elsewhere."""


def has_onednn(*operators: str) -> bool:
    """Whether oneDNN is there, with these private operators (`namespace.name`)."""
    names = (operator.split(".") for operator in operators)
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and all(hasattr(getattr(torch.ops, space), name) for space, name in names)


def has_fast_bfloat16() -> bool:
    """Without instructions for it, a BF16 product is many times slower than a float32 one."""
    instructions = has("avx512bf16") or has("amx-bf16") or has("bf16")
    return (
        instructions and has_onednn("mkldnn._is_mkldnn_bf16_supported") and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def gains_from_int16() -> bool:
    """AVX2 multiplies 16 pairs of them in one instruction, and 8 of float32. With AVX-512 the gain is unmeasured."""
    return has("avx2") and not has("avx512f")


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """PyTorch's own count (physical cores, or `OMP_NUM_THREADS`), within the affinity and the container's quota."""
    limits = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup versions 2 and 1
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
