"""Memory for large results. The system must zero fresh pages first, so those of a freed result are used again."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Allocator = Callable[..., NDArray[np.float32]]
LARGE_FLOATS = 1 << 18
"""Below a megabyte, the allocator reuses memory well enough by itself."""
SPARES = 8
"""A layer has fewer large results than this at a time."""
_CACHE_LINE = 64


class _Spares(threading.local):
    """Blocks of memory that are free for reuse. Each engine's thread has its own, which are freed when it ends."""

    def __init__(self) -> None:
        self.blocks: deque[NDArray[np.float32]] = deque(maxlen=SPARES)


_spares = _Spares()


def huge_pages(*shape: int) -> NDArray[np.float32]:
    """A fresh float32 array. On Linux, NumPy asks for huge pages for large ones, and PyTorch does not.

    It starts at a cache line. Starting it at a huge page would waste half of one at its end, for every weight.
    """
    size = 4 * math.prod(shape)
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % _CACHE_LINE :][:size].view(np.float32).reshape(shape)


def array(*shape: int) -> NDArray[np.float32]:
    """As `np.empty`. The memory becomes a spare when the array and all its views are gone."""
    size, blocks = math.prod(shape), _spares.blocks
    if size < LARGE_FLOATS:
        return torch.empty(shape, dtype=torch.float32).numpy()
    # The smallest spare that fits is taken. If none does, the largest makes way for a new one.
    spares = [blocks.pop() for _ in range(len(blocks))]
    spares.sort(key=lambda block: (len(block) < size, abs(len(block) - size)))
    blocks.extend(spares[1:])
    block = spares[0] if spares and len(spares[0]) >= size else huge_pages(size)
    lease: Any = np.frombuffer(block.data, np.float32, size)  # Views of it keep it alive, rather than the block.
    weakref.finalize(lease, blocks.append, block)
    leased: NDArray[np.float32] = lease.reshape(shape)
    return leased


def tensor(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """As `array`, in float32 or BF16."""
    size = math.prod(shape)
    if size < LARGE_FLOATS:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(array(-(-size * dtype.itemsize // 4))).view(dtype)[:size].view(shape)
