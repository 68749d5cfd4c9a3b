"""Picks the device, the precision and the backend."""

import logging
import re

import torch

from onelook.ops.check import disagreement
from onelook.ops.cpu import hardware, int8
from onelook.ops.cpu.backend import CpuOps
from onelook.ops.interface import Ops
from onelook.ops.reference import ReferenceOps
from onelook.protocol.errors import SetupError

PRECISIONS = ("auto", "float32", "bfloat16", "int8")
_log = logging.getLogger("onelook")


def check_choices(device: str, dtype: str) -> None:
    """Refuse what cannot work here, before anything is downloaded."""
    if dtype not in PRECISIONS:
        raise SetupError(f"unknown dtype {dtype!r}: choose among {', '.join(PRECISIONS)}")
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", device):
        raise SetupError(f"unknown device {device!r}: choose among auto, cpu, cuda, cuda:N and mps")
    if device.startswith("cuda") and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise SetupError(f"there is no device {device}: this PyTorch sees {torch.cuda.device_count()} CUDA GPUs")
    if device == "mps" and not torch.backends.mps.is_available():
        raise SetupError("there is no device mps: it needs a Mac with Apple silicon")
    if dtype == "int8" and device not in ("auto", "cpu"):
        raise SetupError("int8 runs on CPUs only")


def select_ops(device: str, dtype: str, *, threads: int | None, reference: bool, parameters: int) -> Ops:
    """Call it on the thread that will run the model: thread counts belong to a thread."""
    torch.set_num_threads(threads or hardware.usable_cores())
    if dtype == "int8":
        return _int8_ops(reference)
    for name in _roomy_gpus(parameters * (4 if dtype == "float32" else 2)) if device == "auto" else [device]:
        if name == "cpu":
            break
        ops = _gpu_ops(torch.device(name), dtype, reference)
        if (fault := disagreement(ops)) is None:
            return ops
        if device != "auto":
            raise SetupError(f"{name} failed its check against the CPU ({fault}); use --device cpu")
        _log.warning("not using %s, which failed its check against the CPU: %s", name, fault)
    precision = _precision(dtype, hardware.has_fast_bfloat16())
    return ReferenceOps(torch.device("cpu"), precision) if reference else CpuOps(precision)


def _precision(dtype: str, fast_bfloat16: bool) -> torch.dtype:
    return torch.bfloat16 if dtype == "bfloat16" or (dtype == "auto" and fast_bfloat16) else torch.float32


def _int8_ops(reference: bool) -> Ops:
    if reference:
        raise SetupError("the reference path has no int8")
    ops = CpuOps(_precision("auto", hardware.has_fast_bfloat16()), quantize=True)
    if not int8.is_exact():
        raise SetupError("int8 would be wrong here: it needs oneDNN and an x86 CPU with VNNI. Leave out --dtype")
    return ops


def _roomy_gpus(weight_bytes: int) -> list[str]:
    """GPUs with room for the weights and the work, the emptiest first."""
    free = {f"cuda:{i}": torch.cuda.mem_get_info(i)[0] for i in range(torch.cuda.device_count())}
    if torch.backends.mps.is_available():
        free["mps"] = torch.mps.recommended_max_memory()
    return [name for name in sorted(free, key=lambda name: -free[name]) if free[name] > 1.15 * weight_bytes]


def _gpu_ops(device: torch.device, dtype: str, reference: bool) -> Ops:
    return ReferenceOps(
        device, _precision(dtype, device.type == "mps" or torch.cuda.get_device_capability(device)[0] >= 8)
    )
