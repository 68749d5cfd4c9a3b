"""The Ray Serve deployment: its replicas, their share of the hardware, and the router in front of them."""

import os
from dataclasses import asdict, fields
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, ByteSize, ConfigDict, Field, TypeAdapter
from ray import serve
from ray.serve.config import BackpressureConfig, RequestRouterConfig

import onelook
from onelook.engine.options import LoadOptions
from onelook.protocol.errors import ModelError, SetupError
from onelook.protocol.limits import MAX_BODY_BYTES
from onelook.server.app import create_app
from onelook.server.plumbing.logs import start_log
from onelook.server.ray_app.cluster import keep_replica_on_loopback
from onelook.server.ray_app.placement import Placement, cluster_placement
from onelook.server.settings import DEFAULT_MAX_WAITING, DEFAULT_UPLOAD_SECONDS, LogFormat, LogLevel, ServerSettings
from onelook.server.standalone import tune_interpreter

_ROUTER: dict[str, Any] = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
    "max_backoff_s": 0.05,
}
_CPU_ONGOING, _GPU_ONGOING = 4, 16
_DRAIN_SECONDS = 300  # a CPU may take minutes over what it has accepted


class Replica:
    """One engine behind the same app that `onelook serve` runs alone."""

    def __init__(self, model: dict[str, Any], settings: ServerSettings) -> None:
        start_log(settings)
        keep_replica_on_loopback()
        self._engine, self._settings = onelook.load(**model), settings
        tune_interpreter()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._engine, self._settings)

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if reason := self._engine.failure:
            raise ModelError(reason)

    def describe(self) -> str:
        return str(self._engine.info)


def application(model: dict[str, Any], settings: ServerSettings, placement: Placement) -> serve.Application:
    """`model` holds arguments of `onelook.load`. Requests queue in Ray's router, which answers 429 when it is full."""
    ongoing = placement.max_ongoing or (_GPU_ONGOING if placement.gpus else _CPU_ONGOING)
    queue = {"max_waiting": max(ongoing, settings.max_waiting)}  # the engine must take all that Ray lets in
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Replica",
        num_replicas=placement.replicas,
        ray_actor_options={"num_cpus": placement.threads, "num_gpus": placement.gpus},
        request_router_config=RequestRouterConfig(**_ROUTER),
        max_ongoing_requests=ongoing,
        max_queued_requests=settings.max_waiting,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False},  # the app writes its own, without the client's text
    )
    bound: serve.Application = deployment.bind(_within(placement, model) | queue, settings)
    return bound


def _within(placement: Placement, model: dict[str, Any]) -> dict[str, Any]:
    """Keep the engine to what Ray has set aside for it."""
    device = model.get("device") or "auto"
    if ":" in device:
        raise SetupError("Ray picks each replica's GPU: leave the device's number out, or set CUDA_VISIBLE_DEVICES")
    if device == ("cpu" if placement.gpus else "cuda"):
        raise SetupError(
            f"the device {device} contradicts a share of {placement.gpus:g} GPUs for each replica (--gpus)"
        )
    if not placement.gpus and device == "auto":
        device = "cpu"
    return model | {"device": device, "threads": placement.threads}


class Arguments(BaseModel):
    """The flags of `onelook serve`, with underscores. The keys come from `ONELOOK_API_KEY`, never from a config.

    Names that are not listed here are `LoadOptions`.
    """

    model_config = ConfigDict(extra="allow")

    replicas: int = Field(1, ge=1)
    gpus: float = Field(0, ge=0, le=1)
    max_ongoing: int | None = Field(None, ge=1)

    no_auth: bool = False
    max_waiting: int = Field(DEFAULT_MAX_WAITING, ge=1)
    max_body_size: ByteSize = Field(ByteSize(MAX_BODY_BYTES), gt=0)
    upload_timeout: float = Field(DEFAULT_UPLOAD_SECONDS, ge=1)
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"

    # These two are load options as well, but a config writes them with a unit, as in 4GiB.
    cache_size: ByteSize | None = None
    max_waiting_bytes: ByteSize | None = None

    def load_options(self) -> LoadOptions:
        given = self.model_extra or {}
        if unknown := given.keys() - {option.name for option in fields(LoadOptions)}:
            raise SetupError(f"the application has no argument named {', '.join(sorted(unknown))}")
        sizes = self.model_dump(include={"cache_size", "max_waiting_bytes"})
        return TypeAdapter(LoadOptions).validate_python(given | sizes)

    def application(self) -> serve.Application:
        options = self.load_options()
        settings = ServerSettings(
            api_keys=tuple(os.environ.get("ONELOOK_API_KEY", "").split()),
            no_auth=self.no_auth,
            max_body_bytes=int(self.max_body_size),
            upload_seconds=self.upload_timeout,
            max_waiting=self.max_waiting,
            log_level=self.log_level,
            log_format=self.log_format,
        )
        placement = cluster_placement(self.replicas, options.threads, self.gpus, self.max_ongoing)
        check_guarded(settings)
        return application(asdict(options), settings, placement)


def check_guarded(settings: ServerSettings) -> None:
    """A cluster's proxies may listen on every interface, whatever this application would like."""
    if not (settings.api_keys or settings.no_auth):
        raise SetupError("other machines could use a cluster's server: set ONELOOK_API_KEY, or no_auth (--no-auth)")
