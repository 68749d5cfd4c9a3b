"""Around every request: an id, timings, one log line, metrics, and a response whatever fails."""

import logging
import secrets
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPMethod

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onelook.protocol.answers import Response
from onelook.server.plumbing.errors import error_response, log_failure
from onelook.server.plumbing.metrics import Metrics

_POLLED = ("/health", "/metrics")
_log = logging.getLogger("onelook.server")


class Trace:
    """What is known about one request. It holds numbers only, never any of the content."""

    def __init__(self) -> None:
        self.id = f"req_{secrets.token_hex(12)}"
        self.status = 0
        """The response's status, or 0 until the response starts."""
        self.seconds: dict[str, float] = {}
        self.counts: dict[str, int] = {}
        self._started = time.perf_counter()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = time.perf_counter() - started

    def record(self, response: Response) -> None:
        self.seconds |= {f"engine-{name}": seconds for name, seconds in response.x_seconds.items()}
        self.counts |= {
            "questions": len(response.answers),
            "images": len(response.x_images),
            "input_tokens": response.usage.input_tokens,
            "computed_tokens": response.usage.x_computed_tokens,
            "cached_tokens": response.usage.x_cached_tokens,
        }

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def headers(self) -> dict[str, str]:
        stages = self.seconds | {"total": self.elapsed()}
        return {
            "x-typesafe-request-id": self.id,
            "x-request-id": self.id,
            "server-timing": ", ".join(f"{name};dur={seconds * 1000:.2f}" for name, seconds in stages.items()),
            "x-content-type-options": "nosniff",
        }


def trace_of(http: Request) -> Trace:
    trace: Trace = http.scope["onelook.trace"]
    return trace


def route_path(scope: Scope) -> str:
    """The path within the app, wherever a proxy or Ray Serve has mounted it."""
    path: str = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
    return path or "/"


class Tracing:
    """The outermost middleware. It also turns every exception into an error response."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        trace = scope["onelook.trace"] = Trace()
        path = route_path(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                trace.status = message["status"]
                MutableHeaders(scope=message).update(trace.headers())
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            response = error_response(error, path)
            if response.status_code in (500, 501):
                log_failure(error)
            # A future's exception and the frames that awaited it form a cycle, which would keep the body in memory.
            traceback.clear_frames(error.__traceback__)
            if not trace.status:
                await response(scope, receive, send_with_headers)
        finally:
            self._report(scope, trace)

    def _report(self, scope: Scope, trace: Trace) -> None:
        route = getattr(scope.get("route"), "path", "-")  # the pattern, since a path is the client's own text
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
        elapsed = trace.elapsed()
        self._metrics.observe(route, trace.status, elapsed, trace.counts)
        level = logging.DEBUG if route in _POLLED and trace.status in (200, 503) else logging.INFO
        fields = {
            "id": trace.id,
            "method": method,
            "route": route,
            "status": trace.status,
            "ms": round(elapsed * 1000, 1),
        }
        counts = "".join(f" {name}={count}" for name, count in trace.counts.items())
        _log.log(level, "%s %s %s %d %.1f ms%s", *fields.values(), counts, extra={"fields": fields | trace.counts})
