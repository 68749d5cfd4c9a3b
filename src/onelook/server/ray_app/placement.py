"""How the cores, GPUs and memory are divided among replicas. Nothing here needs Ray."""

import math
from dataclasses import dataclass
from typing import Any

import psutil

from onelook.checkpoint.memory import available_memory
from onelook.protocol.errors import SetupError


@dataclass(frozen=True)
class ReplicaOptions:
    """The flags that ask for replicas. `None` leaves a choice to `local_placement` or `cluster_placement`."""

    replicas: int
    address: str | None
    gpus: float | None
    max_ongoing: int | None


@dataclass(frozen=True)
class Placement:
    """How many replicas there are, and what each gets."""

    replicas: int
    threads: int
    gpus: float = 0
    max_ongoing: int | None = None
    """Past this many requests at once, a session's next one goes to another replica."""


def local_placement(options: ReplicaOptions, model: dict[str, Any], resources: dict[str, float]) -> Placement:
    """An even share of this machine. One that does not fit is refused, since Ray would wait for it for ever."""
    cpus, cards, count = int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), options.replicas
    threads = model.get("threads") or max(1, min(cpus, psutil.cpu_count(logical=False) or cpus) // count)
    if count * threads > cpus:
        raise SetupError(f"{count} replicas need {count * threads} CPUs, and there are {cpus}")
    gpus = options.gpus
    if gpus is None:
        on_cpu = not cards or model.get("device") == "cpu" or model.get("dtype") in ("int16", "int8")
        gpus = 0 if on_cpu else math.floor(100 / math.ceil(count / cards)) / 100
    if gpus and count > cards * math.floor(1 / gpus):
        raise SetupError(f"{count} replicas with {gpus:g} of a GPU each do not fit on the {cards} GPUs that Ray finds")
    return Placement(count, threads, gpus, options.max_ongoing)


def cluster_placement(replicas: int, threads: int | None, gpus: float | None, max_ongoing: int | None) -> Placement:
    """A cluster's machines differ, and may not be running yet, so nothing is guessed from them."""
    if not (threads or gpus):
        raise SetupError("on a cluster, say what each replica gets: threads (CPU cores), gpus, or both")
    return Placement(replicas, threads or 1, gpus or 0, max_ongoing)


def check_memory(replicas: int, each: int) -> None:
    """Check the total here, because replicas load at the same time and each one's own check would find room."""
    if replicas * each > (available := available_memory()):
        raise SetupError(
            f"{replicas} replicas need {replicas * each / 1e9:.1f} GB of memory and {available / 1e9:.1f} GB is "
            "available: run fewer, with more --threads each"
        )
