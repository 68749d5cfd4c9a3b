"""`onelook serve`."""

import signal
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onelook.cli.options import ModelOptions, with_model_options
from onelook.cli.sizes import parse_size
from onelook.cli.terminal import say
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.limits import MAX_BODY_BYTES
from onelook.server.settings import DEFAULT_MAX_WAITING, Settings
from onelook.server.startup import settle, start_log

if TYPE_CHECKING:
    from onelook.engine.engine import Engine


def _flag(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Load", **settings)


def _size(text: str) -> Any:
    return _flag(text, parser=parse_size, metavar="SIZE", show_default=False)


def _ray(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Replicas (the ray extra)", show_default=False, **settings)


@with_model_options
def serve(
    options: ModelOptions,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="ONELOOK_API_KEY", help="Require this Bearer key.", show_default=False)
    ] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Serve other machines without a key.")] = False,
    cache_size: Annotated[int | None, _size("Memory for cached screenshots; 0: none. On a CPU: 512MiB.")] = None,
    max_waiting: Annotated[int, _flag("Answer 429 when this many requests wait.", min=1)] = DEFAULT_MAX_WAITING,
    slice_tokens: Annotated[int | None, _flag("Most tokens in a pass. On a CPU: 512.", min=1)] = None,
    max_body_size: Annotated[int | None, _size("Refuse larger bodies. Default: 32MiB.")] = None,
    upload_timeout: Annotated[float, _flag("Seconds that a request may take to arrive.", min=1, max=3600)] = 30,
    replicas: Annotated[int | None, _ray("Run this many copies of the model on Ray Serve.", min=1)] = None,
    ray_address: Annotated[str | None, _ray("A running cluster. Default: one on this machine alone.")] = None,
    gpus: Annotated[float | None, _ray("Each replica's share of a GPU. Default: an even one.", min=0, max=1)] = None,
    max_ongoing: Annotated[int | None, _ray("Requests in a replica at once. CPU: 4, GPU: 16.", min=1)] = None,
) -> None:
    """Serve the System One API, with a playground."""
    from onelook.server.app import create_app
    from onelook.server.listen import open_port, run, saying_not_ready, url_of

    settings = Settings(
        api_key=api_key if api_key is None else api_key.strip(),
        no_auth=no_auth,
        max_body_bytes=max_body_size or MAX_BODY_BYTES,
        upload_seconds=upload_timeout,
        max_waiting=max_waiting,
    )
    if replicas:
        from onelook.cli.replicas import Fleet, serve_replicas

        model = options.arguments() | {"cache_size": cache_size, "slice_tokens": slice_tokens}
        serve_replicas(Fleet(replicas, ray_address, gpus, max_ongoing), model, host, port, settings)
        return
    if (ray_address, gpus, max_ongoing) != (None, None, None):
        raise SetupError("--ray-address, --gpus and --max-ongoing need --replicas")
    with open_port(host, port, settings) as listener:
        start_log()
        with saying_not_ready(listener, settings):
            engine = options.load(cache_size=cache_size, max_waiting=max_waiting, slice_tokens=slice_tokens)
            _say_speed(engine)
            app = create_app(engine, settings)
            settle()
        with engine:
            # uvicorn finishes the accepted work, then passes the signal on to this handler.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            say(f"Ready on {url_of(listener)}: the playground is at /, the API's description at /docs.")
            run(app, listener, settings)


def _say_speed(engine: "Engine") -> None:
    from onelook.server.speed import describe_speed, measure_speed

    try:
        say(describe_speed(measure_speed(engine)))
    except RequestError as error:
        say(f"The speed is not measured, since the limits refuse even a small request: {error.message}")
    except SetupError as error:
        say(f"warning: decisions will be refused, since {error}")
