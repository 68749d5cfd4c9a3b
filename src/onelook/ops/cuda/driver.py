"""Whether NVIDIA's driver can run this build of PyTorch. Asking takes no GPU memory, so it can come first."""

import ctypes
import sys

import torch

_FIRST_DRIVERS = {12: 525, 13: 580}
"""The oldest driver for each major release of CUDA. It runs every minor release too."""
_CUDA_12_BUILDS = "https://download.pytorch.org/whl/cu126"


def driver_fault() -> str | None:
    """What to install if the driver is too old. PyTorch counts such a machine's GPUs, and fails only on using one."""
    supported = _driver_cuda_version()
    if torch.version.cuda is None or supported is None:
        return None
    needed = int(torch.version.cuda.split(".")[0])
    if supported[0] >= needed:
        return None
    advice = "update the driver" + (f" to {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else "")
    if supported[0] == 12:
        release = torch.__version__.partition("+")[0]
        advice += f", or run `pip install --force-reinstall torch=={release} --index-url {_CUDA_12_BUILDS}`"
    return (
        f"this PyTorch needs CUDA {needed}, but the NVIDIA driver goes only up to CUDA {supported[0]}.{supported[1]}: "
        + advice
    )


def _driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or `None` if there is no driver."""
    version = ctypes.c_int()
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10
