"""Picks the device and its backend. A backend is imported only once it is chosen."""

import logging
import re

import torch

from onelook.ops.check import Sizes, disagreement, faults, summary
from onelook.ops.cuda.driver import driver_fault
from onelook.ops.cuda.tiles import tuning_for
from onelook.ops.interface import Ops
from onelook.ops.reference import ReferenceOps
from onelook.ops.threads import usable_cores, use_threads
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
    if device.startswith("cuda") and (fault := driver_fault()):
        raise SetupError(fault)
    if device.startswith("cuda") and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise SetupError(f"there is no device {device}: this PyTorch sees {torch.cuda.device_count()} CUDA GPUs")
    if device == "mps" and not torch.backends.mps.is_available():
        raise SetupError("there is no device mps: it needs a Mac with Apple silicon")
    if dtype in INTEGERS and device not in ("auto", "cpu"):
        raise SetupError(f"{dtype} runs on CPUs only")


def select_ops(device: str, dtype: str, *, threads: int | None, reference: bool, parameters: int, sizes: Sizes) -> Ops:
    """Call it on the thread that will run the model: thread counts belong to a thread."""
    use_threads(threads or usable_cores())
    passed_over: list[str] = []
    gpus = [] if dtype in INTEGERS or device == "cpu" else [device]
    for name in _roomy_gpus(parameters, dtype, passed_over) if gpus == ["auto"] else gpus:
        ops = _gpu_ops(torch.device(name), dtype, reference, sizes)
        # The kernels go first: a fault in one can leave the GPU unusable for the plain ops too.
        if (fault := disagreement(ReferenceOps(ops.device, ops.dtype))) is None:
            break
        if device != "auto":
            raise SetupError(f"{name} failed its check against the CPU ({fault}); use --device cpu")
        passed_over.append(f"not using {name}, which failed its check against the CPU: {fault}")
    else:
        ops = cpu_ops(dtype, reference)
    for reason in passed_over:
        _log.warning("%s", reason)
    ops.fallbacks += passed_over
    return ops


def cpu_ops(dtype: str, reference: bool = False) -> ReferenceOps:
    from onelook.ops.cpu.backend import CpuOps
    from onelook.ops.cpu.formats import plain_dtype

    if not reference:
        return CpuOps(dtype)
    if dtype in INTEGERS:
        raise SetupError(f"the reference path has no {dtype}")
    return ReferenceOps(torch.device("cpu"), plain_dtype(dtype))


def _roomy_gpus(parameters: int, dtype: str, passed_over: list[str]) -> list[str]:
    """GPUs with room for the weights and the work, the emptiest first. `passed_over` gets why the others are not."""
    if fault := driver_fault():
        passed_over.append(f"not using the GPUs: {fault}")
        return []
    free = {}
    for name in [f"cuda:{i}" for i in range(torch.cuda.device_count())] + ["mps"] * torch.backends.mps.is_available():
        try:
            room = torch.mps.recommended_max_memory() if name == "mps" else torch.cuda.mem_get_info(name)[0]
            need = (1 + WORKING_ROOM) * parameters * _gpu_precision(torch.device(name), dtype).itemsize
        except RuntimeError as error:  # The card is full, or is held by another process.
            passed_over.append(f"not using {name}: {summary(error)}")
            continue
        if room >= need:
            free[name] = room
        else:
            shortage = f"{room / 2**30:.1f} GiB free of the {need / 2**30:.1f} needed"
            passed_over.append(f"not using {name}, which has {shortage}")
    return sorted(free, key=lambda name: -free[name])


def _gpu_precision(device: torch.device, dtype: str) -> torch.dtype:
    if dtype == "auto":
        dtype = "bfloat16" if device.type == "mps" or torch.cuda.get_device_capability(device)[0] >= 8 else "float32"
    return torch.bfloat16 if dtype == "bfloat16" else torch.float32


def _gpu_ops(device: torch.device, dtype: str, reference: bool, sizes: Sizes) -> ReferenceOps:
    precision = _gpu_precision(device, dtype)
    if device.type != "cuda":
        return ReferenceOps(device, precision)
    torch.cuda.set_device(device.index or 0)  # Triton and graphs use the thread's device, not the tensors'.
    if reference or precision == torch.float32:  # The kernels multiply on tensor cores, which would round float32.
        return ReferenceOps(device, precision)
    return checked_kernels(device, precision, sizes, torch.cuda.get_device_capability(device))


def checked_kernels(
    device: torch.device, dtype: torch.dtype, sizes: Sizes, capability: tuple[int, int]
) -> ReferenceOps:
    """Triton's kernels, with the plain op in place of each that fails or differs from it at the model's sizes."""
    try:
        from onelook.ops.cuda.backend import CudaOps
    except ImportError as error:
        reason = f"every op runs in its plain form, which is slower: install the cuda extra ({summary(error)})"
        _log.warning("on %s, %s", device, reason)
        return ReferenceOps(device, dtype, [reason])
    ops = CudaOps(device, dtype, tuning_for(capability))
    for op, fault in faults(ops, ReferenceOps(device, torch.float32), sizes):
        _log.warning("%s runs the plain %s, which is slower: the kernel %s", device, op, fault)
        ops.use_plain(op, fault)
    return ops
