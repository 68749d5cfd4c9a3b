"""Picks the device, the precision and the backend."""

import logging
import re

import torch

from onelook.ops.check import Sizes, disagreement, faults, summary
from onelook.ops.cpu import hardware
from onelook.ops.cpu.backend import CpuOps
from onelook.ops.cpu.int8 import fastest_int8
from onelook.ops.cuda.tiles import tuning_for
from onelook.ops.interface import Ops
from onelook.ops.reference import ReferenceOps
from onelook.protocol.errors import SetupError

INTEGERS = ("int16", "int8")
PRECISIONS = ("auto", "float32", "bfloat16", *INTEGERS)
WORKING_ROOM = 0.15
"""What a GPU needs free beyond the weights, as a share of them."""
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
    if dtype in INTEGERS and device not in ("auto", "cpu"):
        raise SetupError(f"{dtype} runs on CPUs only")


def select_ops(device: str, dtype: str, *, threads: int | None, reference: bool, parameters: int, sizes: Sizes) -> Ops:
    """Call it on the thread that will run the model: thread counts belong to a thread."""
    torch.set_num_threads(threads or hardware.usable_cores())
    if dtype in INTEGERS:
        return cpu_ops(dtype, reference)
    for name in _roomy_gpus(parameters, dtype) if device == "auto" else [device]:
        if name == "cpu":
            break
        ops = _gpu_ops(torch.device(name), dtype, reference, sizes)
        # The kernels go first: a fault in one can leave the GPU unusable for the plain ops too.
        if (fault := disagreement(ReferenceOps(ops.device, ops.dtype))) is None:
            return ops
        if device != "auto":
            raise SetupError(f"{name} failed its check against the CPU ({fault}); use --device cpu")
        _log.warning("not using %s, which failed its check against the CPU: %s", name, fault)
    return cpu_ops(dtype, reference)


def _precision(dtype: str, fast_bfloat16: bool) -> torch.dtype:
    return torch.bfloat16 if dtype == "bfloat16" or (dtype == "auto" and fast_bfloat16) else torch.float32


def cpu_ops(dtype: str, reference: bool) -> Ops:
    wide = "auto" if dtype == "int8" else dtype  # for what int8 leaves alone
    activations = _precision(wide, hardware.has_fast_bfloat16())
    if reference:
        if dtype in INTEGERS:
            raise SetupError(f"the reference path has no {dtype}")
        return ReferenceOps(torch.device("cpu"), activations)
    in_int16 = wide == "int16" or (wide == "auto" and activations == torch.float32 and hardware.gains_from_int16())
    int8 = fastest_int8() if dtype == "int8" else None
    if dtype == "int8" and not int8:
        raise SetupError(
            "int8 would be wrong here: it needs an x86 CPU with VNNI or with AVX2 alone. Leave out --dtype"
        )
    return CpuOps(activations, int8=int8, in_int16=in_int16)


def _roomy_gpus(parameters: int, dtype: str) -> list[str]:
    """GPUs with room for the weights and the work, the emptiest first."""
    free = {}
    for name in [f"cuda:{i}" for i in range(torch.cuda.device_count())] + ["mps"] * torch.backends.mps.is_available():
        try:
            room = torch.mps.recommended_max_memory() if name == "mps" else torch.cuda.mem_get_info(name)[0]
            need = (1 + WORKING_ROOM) * parameters * _gpu_precision(torch.device(name), dtype).itemsize
        except RuntimeError as error:  # full, held by another process, or with too old a driver
            _log.warning("not using %s: %s", name, summary(error))
            continue
        if room >= need:
            free[name] = room
        else:
            _log.warning("not using %s, which has %.1f GiB free of the %.1f needed", name, room / 2**30, need / 2**30)
    return sorted(free, key=lambda name: -free[name])


def _gpu_precision(device: torch.device, dtype: str) -> torch.dtype:
    return _precision(dtype, device.type == "mps" or torch.cuda.get_device_capability(device)[0] >= 8)


def _gpu_ops(device: torch.device, dtype: str, reference: bool, sizes: Sizes) -> Ops:
    precision = _gpu_precision(device, dtype)
    if device.type != "cuda":
        return ReferenceOps(device, precision)
    torch.cuda.set_device(device.index or 0)  # Triton and graphs use the thread's device, not the tensors'
    if reference or precision == torch.float32:  # the kernels multiply on tensor cores, which would round it
        return ReferenceOps(device, precision)
    return checked_kernels(device, precision, sizes, torch.cuda.get_device_capability(device))


def checked_kernels(device: torch.device, dtype: torch.dtype, sizes: Sizes, capability: tuple[int, int]) -> Ops:
    """Triton's kernels, with the plain op in place of each that fails or differs from it at the model's sizes."""
    try:
        from onelook.ops.cuda.backend import CudaOps
    except ImportError as error:
        _log.warning("%s runs the plain ops, which are slower: install the cuda extra (%s)", device, summary(error))
        return ReferenceOps(device, dtype)
    ops = CudaOps(device, dtype, tuning_for(capability))
    for op, fault in faults(ops, ReferenceOps(device, torch.float32), sizes):
        _log.warning("%s runs the plain %s, which is slower: the kernel %s", device, op, fault)
        ops.use_plain(op)
    if not ops.pads_tokens or not ops.pads_patches:
        _log.warning("a part of the model that has a plain op runs without CUDA graphs")
    return ops
