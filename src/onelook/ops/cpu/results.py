"""Memory for large results. The system must zero fresh pages first, so those of a freed result are used again."""

import threading
import weakref
from collections import deque

import torch
from torch import Tensor

LARGE_BYTES = 32 << 20
"""The allocator reuses smaller blocks by itself."""


class _Spares(threading.local):
    """They belong to an engine's thread, and go when it ends. A layer has two large results at a time."""

    def __init__(self) -> None:
        self.blocks: deque[Tensor] = deque(maxlen=2)


_spares = _Spares()


def result(rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """As `torch.empty`. The memory becomes a spare when the tensor and all its views are gone."""
    size, blocks = rows * columns * dtype.itemsize, _spares.blocks
    if size < LARGE_BYTES:
        return torch.empty((rows, columns), dtype=dtype)
    spares = sorted((blocks.pop() for _ in range(len(blocks))), key=lambda block: (len(block) < size, len(block)))
    if not spares or len(spares[0]) < size:
        spares = [torch.empty(size, dtype=torch.uint8)]
    blocks.extend(spares[1:])
    lease = spares[0][:size].numpy()
    weakref.finalize(lease, blocks.append, spares[0])
    return torch.from_numpy(lease).view(dtype).view(rows, columns)
