"""Running an app on a port, with uvicorn."""

import asyncio
import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from onelook.protocol.errors import SetupError
from onelook.server.settings import Settings

_BACKLOG = 2048


def open_port(host: str, port: int, settings: Settings) -> socket.socket:
    """Listen before the model loads, so that a taken port or an unsafe host is reported at once."""
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SetupError(f"{host!r} is not a host name or an IP address of this machine") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or settings.api_key or settings.no_auth):
        raise SetupError(
            f"other machines could use a server on {host!r}: set --api-key or ONELOOK_API_KEY, or pass --no-auth"
        )
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}") from None
    # asyncio switches off Nagle's algorithm, which adds 40 ms to a response, only where the protocol is named.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def url_of(listener: socket.socket) -> str:
    """Where a client on this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: ASGIApp, listener: socket.socket, settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests that were accepted."""
    _server(app, settings).run([listener])


@contextmanager
def running(app: ASGIApp, listener: socket.socket, settings: Settings, lifespan: bool = True) -> Iterator[None]:
    """Serve on a thread for the length of the block. The listener stays open, so no later connection is lost."""
    server = _server(app, settings, lifespan)
    thread = threading.Thread(target=server.run, args=([listener.dup()],), name="onelook-server", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def saying_not_ready(listener: socket.socket, settings: Settings) -> Iterator[None]:
    """Answer everything with 503 for the length of the block."""
    body = {"status": "loading", "detail": {"error_type": "unavailable_error", "message": "the model is still loading"}}
    response = JSONResponse(body, 503, {"retry-after": "5"})
    with running(response, listener, settings, lifespan=False):
        yield


def _server(app: ASGIApp, settings: Settings, lifespan: bool = True) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http=_Connection,
        ws="none",
        lifespan="on" if lifespan else "off",
        backlog=_BACKLOG,
        timeout_keep_alive=max(1, round(settings.upload_seconds)),
        log_config=None,
        access_log=False,
        server_header=False,
    )
    return uvicorn.Server(config)


class _Connection(H11Protocol):
    """Closes a connection that trickles headers, or the rest of a refused body. uvicorn would wait for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        finished = self.cycle is None or self.cycle.response_complete
        self._watchdog = self.loop.call_later(self.timeout_keep_alive, self._check, self.cycle, finished)

    def _check(self, earlier: Any, finished: bool) -> None:
        if finished and self.cycle is earlier:
            self.transport.abort()
        else:
            self._watch()
