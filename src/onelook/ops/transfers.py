"""Copies between the host and the device. On CUDA they run in the background, in order with the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """The values in memory that the device can copy from by itself. PyTorch keeps pinned memory until it has."""
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Only CUDA copies in the background: MPS would read the values after they are freed."""
    return staged(values, device).to(device, non_blocking=device.type == "cuda")


def upload(indexes: ArrayLike, device: torch.device) -> Tensor:
    """Integers on the device."""
    return to_device(np.ascontiguousarray(indexes, dtype=np.int64), device)


def download(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Start copying a result to the host. Any thread may call the returned function, which waits for the values."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return host.numpy()

    return wait
