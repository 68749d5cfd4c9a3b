"""What `batch` and `eval` share: a local model or a server to send lines to, and a display of progress."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from onelook.cli.decide import connect
from onelook.cli.options import ModelOptions
from onelook.cli.terminal import printable, say
from onelook.protocol.errors import OverloadedError, SetupError

if TYPE_CHECKING:
    from onelook.batch.lines import Line
    from onelook.batch.window import Submit
    from onelook.cli.client import Client
    from onelook.protocol.answers import Response
    from onelook.protocol.request import Request

UrlFlag = Annotated[str | None, typer.Option(help="Ask the server or cluster there; load no model.")]
KeyFlag = Annotated[str | None, typer.Option(envvar="ONELOOK_API_KEY", help="That server's key.")]
InFlightFlag = Annotated[int, typer.Option(min=1, max=1024, help="Lines at work at once. More for a large cluster.")]
IN_FLIGHT = 32
RETRY_SECONDS = (0.5, 2, 5)
_SMALLEST_CACHE = 16 * 2**20
_LOG_SECONDS = 10
_FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Target:
    submit: "Submit"
    model: str
    """Differs between models, and between settings that change their answers."""


@contextmanager
def open_target(options: ModelOptions, url: str | None, api_key: str | None) -> Iterator[Target]:
    if url is not None:
        with connect(options, url, api_key) as (client, health):
            yield Target(partial(_send, client), str(health.get("x_fingerprint", health.get("model"))))
        return
    from onelook.engine.engine import missing_recipe

    with options.load(cache_size=_cache_size(options)) as engine:
        if engine.info.recipe is None:
            raise missing_recipe(engine.info.model)
        yield Target(engine.submit, engine.info.fingerprint)


def _cache_size(options: ModelOptions) -> int | None:
    """Only recent screenshots come back. A small model's are small, and would fill the usual cache for hours."""
    from onelook.checkpoint import open_checkpoint
    from onelook.engine.loading import CACHE_SIZE
    from onelook.ops.selection import check_choices

    check_choices(options.device or "auto", options.dtype or "auto")  # before any download
    share = open_checkpoint(options.model, options.adapter).memory_needed() // 4
    return max(share, _SMALLEST_CACHE) if share < CACHE_SIZE else None


def _send(client: "Client", request: "Request") -> Future["Response"]:
    """On a daemon thread, so that an interrupt need not wait for a slow server."""
    future: Future[Response] = Future()

    def ask() -> None:
        try:
            future.set_result(_persist(client, request))
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=ask, daemon=True).start()
    return future


def _persist(client: "Client", request: "Request") -> "Response":
    """A replica that dies takes its requests with it, and another can answer them."""
    for seconds in RETRY_SECONDS:
        try:
            return client.decide(request)
        except (SetupError, OverloadedError):
            time.sleep(seconds)
    return client.decide(request)


class Faults:
    """Counts bad lines, and shows the first few as they come."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, line: "Line", error: Exception) -> None:
        self.count += 1
        if self.count <= _FAULTS_SHOWN:
            say(f"line {line.number}: {printable(str(error))}")
        elif self.count == _FAULTS_SHOWN + 1:
            say("More lines fail; they are only counted from here on.")


@contextmanager
def showing_progress(title: str, done: int, total: int) -> Iterator[Callable[[], None]]:
    """Yields the call for each finished line. A terminal gets a bar; a log gets a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    first, started = done, time.monotonic()
    logged, on_terminal = started, sys.stderr.isatty()
    console = Console(stderr=True)
    bar = Progress(title, BarColumn(), "{task.description}", console=console, transient=True, refresh_per_second=2)
    task = bar.add_task(f"{done:,} of {total:,}", total=total, completed=done)

    def advance() -> None:
        nonlocal done, logged
        done, now = done + 1, time.monotonic()
        rate = (done - first) / max(now - started, 1e-3)
        status = f"{done:,} of {total:,}, {rate:.3g} a second, {timedelta(seconds=round((total - done) / rate))} left"
        if on_terminal:
            bar.update(task, completed=done, description=status)
        elif now - logged >= _LOG_SECONDS:
            logged = now
            say(f"{title} {status}")

    with bar if on_terminal else nullcontext():
        yield advance
