"""`onelook serve`."""

import logging
from collections.abc import Callable
from typing import Annotated, Any

import typer

from onelook.cli.options import ModelOptions, help_of, with_model_options
from onelook.cli.sizes import parse_size
from onelook.cli.terminal import say
from onelook.protocol.errors import OnelookError, SetupError
from onelook.protocol.limits import MAX_BODY_BYTES
from onelook.server.plumbing.logs import start_log
from onelook.server.settings import DEFAULT_MAX_WAITING, DEFAULT_UPLOAD_SECONDS, LogFormat, LogLevel, ServerSettings

_DEFAULT_PORT = 8000
_log = logging.getLogger("onelook.server")


def _flag(name: str, text: str, panel: str | None = None, **settings: Any) -> Any:
    """The option `--some-name`, which the variable `ONELOOK_SOME_NAME` also sets."""
    variable = f"ONELOOK_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=text, rich_help_panel=panel, **settings)


def _limit(name: str, text: str, **settings: Any) -> Any:
    return _flag(name, text, "Limits", **settings)


def _size(name: str, text: str) -> Any:
    return _limit(name, text, parser=parse_size, metavar="SIZE")


def _ray(name: str, text: str, **settings: Any) -> Any:
    return _flag(name, text, "Replicas (the ray extra)", **settings)


def _parse_port(value: str | int) -> int:
    text = str(value).strip()
    if text.startswith("tcp://"):  # Kubernetes sets ONELOOK_PORT to this when there is a Service named onelook
        return _DEFAULT_PORT
    if not (text.isdecimal() and int(text) <= 65535):
        raise typer.BadParameter(f"{text!r} is not a port from 0 to 65535")
    return int(text)


@with_model_options
def serve(
    options: ModelOptions,
    host: Annotated[str, _flag("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _flag("port", "0 picks a free port.", parser=_parse_port, metavar="PORT")] = _DEFAULT_PORT,
    api_key: Annotated[
        list[str] | None, _flag("api-key", "Require a Bearer key. Repeat it to give each tenant its own.")
    ] = None,
    no_auth: Annotated[bool, _flag("no-auth", "Serve other machines without a key.")] = False,
    log_level: Annotated[LogLevel, _flag("log-level", "info logs each request.", case_sensitive=False)] = "info",
    log_format: Annotated[LogFormat, _flag("log-format", "json writes one object a line.")] = "text",
    cache_size: Annotated[int | None, _size("cache-size", help_of("cache_size"))] = None,
    max_waiting: Annotated[
        int, _limit("max-waiting", "Answer 429 when this many requests wait.", min=1)
    ] = DEFAULT_MAX_WAITING,
    max_waiting_bytes: Annotated[int | None, _size("max-waiting-bytes", help_of("max_waiting_bytes"))] = None,
    slice_tokens: Annotated[int | None, _limit("slice-tokens", help_of("slice_tokens"), min=1)] = None,
    max_body_size: Annotated[int | None, _size("max-body-size", "Refuse larger bodies. Default: 32MiB.")] = None,
    upload_timeout: Annotated[
        float, _limit("upload-timeout", "Seconds that a request may take to arrive.", min=1, max=3600)
    ] = DEFAULT_UPLOAD_SECONDS,
    replicas: Annotated[int | None, _ray("replicas", "Run this many copies of the model on Ray Serve.", min=1)] = None,
    ray_address: Annotated[str | None, _ray("ray-address", "A running cluster. Default: one on this machine.")] = None,
    gpus: Annotated[float | None, _ray("gpus", "Each replica's share of a GPU. Default: even.", min=0, max=1)] = None,
    max_ongoing: Annotated[
        int | None, _ray("max-ongoing", "Requests in a replica at once. CPU: 4, GPU: 16.", min=1)
    ] = None,
) -> None:
    """Serve the System One API, with a playground."""
    from onelook.server import standalone
    from onelook.server.ray_app.launch import serve_replicas
    from onelook.server.ray_app.placement import ReplicaOptions

    settings = ServerSettings(
        api_keys=tuple(key.strip() for key in api_key or ()),
        no_auth=no_auth,
        max_body_bytes=max_body_size or MAX_BODY_BYTES,
        upload_seconds=upload_timeout,
        max_waiting=max_waiting,
        log_level=log_level,
        log_format=log_format,
    )
    if not replicas and (ray_address, gpus, max_ongoing) != (None, None, None):
        raise SetupError("--ray-address, --gpus and --max-ongoing need --replicas")
    start_log(settings)
    tell: Callable[[str], None] = _log.info if log_format == "json" else say
    if any("," in key for key in settings.api_keys):
        tell("An API key has a comma, which counts as part of it. In ONELOOK_API_KEY, spaces separate several keys.")
    sizes = {"cache_size": cache_size, "slice_tokens": slice_tokens, "max_waiting_bytes": max_waiting_bytes}
    try:
        if replicas:
            replica_options = ReplicaOptions(replicas, ray_address, gpus, max_ongoing)
            serve_replicas(replica_options, options.arguments() | sizes, host, port, settings, tell)
        else:
            standalone.serve(lambda: options.load(tell, **sizes, max_waiting=max_waiting), host, port, settings, tell)
    except (OnelookError, OSError) as error:
        if log_format == "text":
            raise
        _log.error("%s", error)
        raise typer.Exit(1) from None
