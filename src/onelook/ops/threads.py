"""How many threads PyTorch uses, without changing that for the program around us."""

import math
import os
import threading

import psutil
import torch

from onelook.checkpoint import cgroups

_ONE_CHANGE_AT_A_TIME = threading.Lock()


def usable_cores() -> int:
    """`OMP_NUM_THREADS` or else the physical cores, within the affinity and the quota of a container or service."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    limits = [(asked.isdecimal() and int(asked)) or psutil.cpu_count(logical=False), os.process_cpu_count()]
    limits += map(math.ceil, cgroups.cpu_limits())
    return min(filter(None, limits), default=1)


def use_threads(count: int) -> None:
    """Set the count of the calling thread alone.

    `torch.set_num_threads` also sets the count that new threads start with. A short-lived thread reads that count
    first, and puts it back afterwards.
    """
    read, changed = threading.Event(), threading.Event()

    def keep_default() -> None:
        default = torch.get_num_threads()
        read.set()
        changed.wait()
        torch.set_num_threads(default)

    with _ONE_CHANGE_AT_A_TIME:
        torch.get_num_threads()  # A thread takes the default at its first use of PyTorch, which must not come later.
        keeper = threading.Thread(target=keep_default, daemon=True)
        keeper.start()
        read.wait()
        try:
            torch.set_num_threads(count)
        finally:
            changed.set()
            keeper.join()
