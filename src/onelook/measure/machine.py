"""What a timing ran on, and how much memory it took."""

import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

import onelook


def peak_memory(device: str) -> dict[str, int]:
    """The most bytes that this process has held since it started: resident, and on a CUDA device if it uses one."""
    on_device = {"device": torch.cuda.max_memory_reserved(device)} if device.startswith("cuda") else {}
    return {"resident": _peak_resident()} | on_device


def environment(device: str) -> dict[str, Any]:
    return {
        "processor": _processor(),
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "python": platform.python_version(),
        "onelook": onelook.__version__,
    } | {name: version(name) for name in ("torch", "numba", "numpy", "pillow")}


def _peak_resident() -> int:
    if sys.platform == "linux":  # There, `getrusage` would count the parent process's peak too.
        return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024
    elif sys.platform == "win32":  # noqa: RET505, since mypy follows platforms only through a whole `if`
        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", listing.read_text(encoding="utf-8")) if listing.exists() else None
    return name[1] if name else platform.processor() or platform.machine()
