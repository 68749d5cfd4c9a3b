"""A Ray cluster on this machine that tells nobody about itself and that nobody else can reach.

What follows was read from the source of Ray 2.61, to which the `ray` extra is pinned for that reason.
"""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onelook.protocol.errors import SetupError

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With reports switched off, Ray may still send one that says so. This is not an address, so it goes nowhere.
    "RAY_USAGE_STATS_REPORT_URL": "none",
}
_LOCAL = {
    # Despite its name, this makes Ray take loopback as the node's address and bind to it alone, on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Each of these two proxies would listen on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    # Ray's ports run any code that they are sent, also by another user of this machine.
    "RAY_AUTH_MODE": "token",
    # Under `uv run`, Ray would copy the working folder for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "onelook.server.ray_sessions.middleware",
}
_HOME = "USERPROFILE" if sys.platform == "win32" else "HOME"


def forward_logs_unchanged(with_prefix: bool) -> None:
    """Keep Ray from merging and colouring the replicas' log lines. It reads these settings when it is imported."""
    os.environ.update(RAY_DEDUP_LOGS="0", RAY_COLOR_PREFIX="0", RAY_DISABLE_WORKER_LOG_PREFIX=str(int(not with_prefix)))


@contextmanager
def own_cluster() -> Iterator[None]:
    """Start a cluster and join it, for the length of the block."""
    if "ray" in sys.modules:
        raise SetupError("Ray is already imported, so its settings can no longer keep it on this machine")
    os.environ.update(_QUIET | _LOCAL)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray warns about its own calls
    import ray

    with tempfile.TemporaryDirectory(prefix="onelook-ray-") as folder:
        try:
            with _home_without_cloud(Path(folder)) as real_home:
                ray.init(
                    "local",
                    include_dashboard=False,
                    resources={"TPU": 0},  # a TPU, once found, is looked up in Google's metadata service
                    runtime_env={"env_vars": {_HOME: real_home}},  # replicas need the real home for their caches
                    logging_level=logging.WARNING,
                )
            yield
        finally:
            ray.shutdown()


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """Join somebody's cluster, whose own settings decide what it reports and where it listens."""
    if address.strip() in ("", "local"):  # given these, Ray would start a cluster with its own defaults
        raise SetupError("--ray-address takes HOST:PORT or auto; leave it out for a cluster on this machine")
    os.environ.update(_QUIET | {"RAY_ADDRESS": address})
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"cannot join a Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def keep_replica_on_loopback() -> None:
    """Call it in a replica's constructor, after which Ray opens a gRPC port on every interface, with no setting."""
    import ray
    from ray._common.network_utils import build_address, is_localhost
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    host = ray.util.get_node_ip_address()
    if is_localhost(host):
        on_loopback = lambda server, _: add_port_to_grpc_server(server, build_address(host, 0))  # noqa: E731
        replica.add_port_to_grpc_server = on_loopback


@contextmanager
def _home_without_cloud(folder: Path) -> Iterator[str]:
    """Ray's head asks three clouds' metadata services where it is, unless this file is in its home. Nothing else
    stops it, and the user's home is not ours to write to, so Ray's own processes get another. Yields the real one.
    """
    real_home = str(Path.home())
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n", encoding="utf-8")
    os.environ |= {_HOME: str(folder), "PYTHONUSERBASE": site.getuserbase()}
    try:
        yield real_home
    finally:
        os.environ[_HOME] = real_home
