"""How much memory this process can still get."""

from pathlib import Path

import psutil

INT8_BYTES = 1.2
"""What a weight takes on average with `dtype="int8"`, which leaves the embeddings and a few layers at 16 bits."""
BYTES_PER_WEIGHT = {"int8": INT8_BYTES, "bfloat16": 2, "float32": 4}
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def available_memory() -> int:
    """Linux kills a process that outgrows the free memory and swap, or its container's limit.

    macOS and Windows page other programs out instead, so there the installed memory is the bound.
    """
    memory = psutil.virtual_memory()
    if not psutil.LINUX:
        return int(memory.total)
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([memory.available + psutil.swap_memory().free, *(int(limit) for limit in limits if limit.isdigit())])
