"""`onelook serve --replicas`: deploying on Ray Serve, and staying until a signal comes."""

import logging
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.memory import available_memory
from onelook.protocol.errors import SetupError
from onelook.server.listen import open_port, ready_message, url_of
from onelook.server.ray_app.cluster import joined_cluster, own_cluster
from onelook.server.settings import Settings

if TYPE_CHECKING:
    from ray.serve import Application

    from onelook.server.ray_app.deployment import Share

APP_NAME = "onelook"
Say = Callable[[str], None]


@dataclass(frozen=True)
class Fleet:
    """The flags that ask for replicas."""

    replicas: int
    address: str | None
    gpus: float | None
    max_ongoing: int | None


def serve_replicas(fleet: Fleet, model: dict[str, Any], host: str, port: int, settings: Settings, say: Say) -> None:
    """`model` holds arguments of `onelook.load`."""
    if find_spec("ray") is None:
        raise SetupError("--replicas needs Ray Serve: pip install 'onelook[ray]'")
    model = model | _absolute_paths(model)
    if fleet.address is None:
        _serve_here(fleet, model, host, port, settings, say)
    else:
        _serve_on_cluster(fleet, fleet.address, model, host, port, settings, say)


def _absolute_paths(model: dict[str, Any]) -> dict[str, str]:
    """Replicas have another working folder. A name that is not a path here stays as it is, as it may be a Hub id."""
    paths = {name: Path(model[name]).expanduser() for name in ("model", "adapter", "calibration") if model.get(name)}
    return {name: str(path.absolute()) for name, path in paths.items() if path.exists()}


def _serve_here(fleet: Fleet, model: dict[str, Any], host: str, port: int, settings: Settings, say: Say) -> None:
    with open_port(host, port, settings) as listener:  # only to check the address and to pick a port
        url, (host, port, *_) = url_of(listener), listener.getsockname()
    checkpoint = open_checkpoint(model.get("model"), model.get("adapter"))  # downloads once, for all replicas
    with own_cluster():
        import ray
        from ray import serve

        from onelook.server.ray_app.deployment import application

        share = local_share(fleet, model, ray.cluster_resources())
        if not share.gpus:
            _check_memory(share.replicas, checkpoint.memory_needed(1.2 if model.get("dtype") == "int8" else 2))
        with _deployed(application(model, settings, share), share, host, port, say):
            say(ready_message(url))
            _wait()
        serve.shutdown()


def _serve_on_cluster(
    fleet: Fleet, address: str, model: dict[str, Any], host: str, port: int, settings: Settings, say: Say
) -> None:
    from ray import serve

    from onelook.server.ray_app.deployment import application, check_guarded, cluster_share

    share = cluster_share(fleet.replicas, model.get("threads"), fleet.gpus, fleet.max_ongoing)
    check_guarded(settings)
    if not port:
        raise SetupError("on a cluster, every node listens on the same port, so --port cannot be 0")
    app = application(model, settings, share)
    with joined_cluster(address):
        if APP_NAME in serve.status().applications:
            raise SetupError(f"the cluster already runs an application named {APP_NAME}: delete it first")
        with _deployed(app, share, host, port, say):
            say(f"Ready on the cluster's Serve proxies: on {host} port {port}, unless they were running before.")
            _wait()


def local_share(fleet: Fleet, model: dict[str, Any], resources: dict[str, float]) -> "Share":
    """An even share of this machine. Ray would wait for ever for one that does not fit."""
    from onelook.server.ray_app.deployment import Share

    cpus, cards, count = int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), fleet.replicas
    threads = model.get("threads") or max(1, min(cpus, psutil.cpu_count(logical=False) or cpus) // count)
    if count * threads > cpus:
        raise SetupError(f"{count} replicas need {count * threads} CPUs, and there are {cpus}")
    gpus = fleet.gpus
    if gpus is None:
        on_cpu = not cards or model.get("device") == "cpu" or model.get("dtype") in ("int16", "int8")
        gpus = 0 if on_cpu else math.floor(100 / math.ceil(count / cards)) / 100
    if gpus and count > cards * math.floor(1 / gpus):
        raise SetupError(f"{count} replicas with {gpus:g} of a GPU each do not fit on the {cards} GPUs that Ray finds")
    return Share(count, threads, gpus, fleet.max_ongoing)


def _check_memory(replicas: int, each: int) -> None:
    """Replicas load at the same time, so each would find room for itself."""
    if replicas * each > (available := available_memory()):
        raise SetupError(
            f"{replicas} replicas need {replicas * each / 1e9:.1f} GB of memory and {available / 1e9:.1f} GB is "
            "available: run fewer, with more --threads each"
        )


@contextmanager
def _deployed(app: "Application", share: "Share", host: str, port: int, say: Say) -> Iterator[None]:
    """Deleting the application lets its replicas finish what they have accepted."""
    from ray import serve
    from ray.exceptions import RayError

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    gpus = f" and {share.gpus:g} GPU" if share.gpus else ""
    say(f"Starting {share.replicas} × ({share.threads} CPU{gpus}) on Ray Serve.")
    try:
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config={"log_level": "WARNING"})
            say(serve.run(app, name=APP_NAME).describe.remote().result())
        except (RuntimeError, RayError, serve.exceptions.RayServeException) as error:
            raise SetupError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}") from None
        yield
    finally:
        serve.delete(APP_NAME)


def _wait() -> None:
    while True:
        time.sleep(3600)
