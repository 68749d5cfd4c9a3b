"""`onelook serve --replicas`: deploying on Ray Serve, and staying until a signal comes."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.memory import INT8_BYTES
from onelook.protocol.errors import SetupError
from onelook.server.listen import open_port, ready_message, url_of
from onelook.server.ray_app.cluster import forward_logs_unchanged, joined_cluster, own_cluster
from onelook.server.ray_app.placement import Placement, ReplicaOptions, check_memory, cluster_placement, local_placement
from onelook.server.settings import ServerSettings

if TYPE_CHECKING:
    from ray.serve import Application

APP_NAME = "onelook"
Say = Callable[[str], None]


def serve_replicas(
    options: ReplicaOptions, model: dict[str, Any], host: str, port: int, settings: ServerSettings, say: Say
) -> None:
    """`model` holds arguments of `onelook.load`."""
    if find_spec("ray") is None:
        raise SetupError('--replicas needs Ray Serve, on Python 3.14: in your clone of onelook, pip install ".[ray]"')
    forward_logs_unchanged(with_prefix=settings.log_format == "text")
    model = model | _absolute_paths(model)
    if options.address is None:
        _serve_here(options, model, host, port, settings, say)
    else:
        _serve_on_cluster(options, options.address, model, host, port, settings, say)


def _absolute_paths(model: dict[str, Any]) -> dict[str, str]:
    """Replicas have another working folder. A name that is not a path here stays as it is, as it may be a Hub id."""
    paths = {name: Path(model[name]).expanduser() for name in ("model", "adapter", "calibration") if model.get(name)}
    return {name: str(path.absolute()) for name, path in paths.items() if path.exists()}


def _serve_here(
    options: ReplicaOptions, model: dict[str, Any], host: str, port: int, settings: ServerSettings, say: Say
) -> None:
    with open_port(host, port, settings) as listener:  # This only checks the address and picks a port.
        url, (host, port, *_) = url_of(listener), listener.getsockname()
    checkpoint = open_checkpoint(model.get("model"), model.get("adapter"))  # One download serves all replicas.
    with own_cluster():
        import ray
        from ray import serve

        from onelook.server.ray_app.deployment import application

        placement = local_placement(options, model, ray.cluster_resources())
        if not placement.gpus:
            check_memory(
                placement.replicas, checkpoint.memory_needed(INT8_BYTES if model.get("dtype") == "int8" else 2)
            )
        with _deployed(application(model, settings, placement), placement, host, port, say):
            say(ready_message(url))
            _wait()
        serve.shutdown()


def _serve_on_cluster(
    options: ReplicaOptions,
    address: str,
    model: dict[str, Any],
    host: str,
    port: int,
    settings: ServerSettings,
    say: Say,
) -> None:
    from ray import serve

    from onelook.server.ray_app.deployment import application, check_guarded

    placement = cluster_placement(options.replicas, model.get("threads"), options.gpus, options.max_ongoing)
    check_guarded(settings)
    if not port:
        raise SetupError("on a cluster, every node listens on the same port, so --port cannot be 0")
    app = application(model, settings, placement)
    with joined_cluster(address):
        if APP_NAME in serve.status().applications:
            raise SetupError(f"the cluster already runs an application named {APP_NAME}: delete it first")
        with _deployed(app, placement, host, port, say):
            say(f"Ready on the cluster's Serve proxies: on {host} port {port}, unless they were running before.")
            _wait()


@contextmanager
def _deployed(app: Application, placement: Placement, host: str, port: int, say: Say) -> Iterator[None]:
    """Run the application for the length of the block. At its end, the replicas finish what they have accepted."""
    from ray import serve
    from ray.exceptions import RayError

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    gpus = f" and {placement.gpus:g} GPU" if placement.gpus else ""
    say(f"Starting {placement.replicas} × ({placement.threads} CPU{gpus}) on Ray Serve.")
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
