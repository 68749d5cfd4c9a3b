"""How much memory this process can still get."""

import psutil

from onelook.checkpoint import cgroups

INT8_BYTES = 1.2
"""What a weight takes on average with `dtype="int8"`, which leaves the embeddings and a few layers at 16 bits."""
BYTES_PER_WEIGHT = {"int8": INT8_BYTES, "bfloat16": 2, "float32": 4}


def available_memory() -> int:
    """Linux kills a process that outgrows the free memory and swap, or the limit of its container or service.

    macOS and Windows page other programs out instead, so there the installed memory is the bound.
    """
    memory = psutil.virtual_memory()
    if not psutil.LINUX:
        return int(memory.total)
    return min([memory.available + psutil.swap_memory().free, *cgroups.memory_limits()])
