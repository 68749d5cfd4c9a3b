"""Running an app on a port, with uvicorn."""

import asyncio
import errno
import ipaddress
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from onelook.protocol.errors import SetupError
from onelook.server.settings import ServerSettings

_BACKLOG = 2048
# Windows numbers its socket errors from 10,000, and Python has no text for those.
_CAUSES = {
    (errno.EADDRINUSE, 10048): "another program is using that port; stop it, or choose another --port",
    (errno.EACCES, 10013): "the system reserves that port; choose another --port",
    (errno.EADDRNOTAVAIL, 10049): "this machine does not have that address; choose another --host",
}


def open_port(host: str, port: int, settings: ServerSettings) -> socket.socket:
    """Listen before the model loads, so that a taken port or an unsafe host is reported at once."""
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise SetupError(f"{host!r} is not a host name or an IP address of this machine") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or settings.api_keys or settings.no_auth):
        raise SetupError(
            f"other machines could use a server on {host!r}: set --api-key or ONELOOK_API_KEY, or pass --no-auth"
        )
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(f"cannot listen on {host} port {port}: {_cause(error)}") from None
    # asyncio switches off Nagle's algorithm, which adds 40 ms to a response, only where the protocol is named.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def _cause(error: OSError) -> str:
    return next((cause for numbers, cause in _CAUSES.items() if error.errno in numbers), str(error))


def url_of(listener: socket.socket) -> str:
    """Where a client on this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def ready_message(url: str) -> str:
    return f"Ready on {url}: the playground is at /, the API's description at /docs."


@contextmanager
def running(app: ASGIApp, listener: socket.socket, settings: ServerSettings) -> Iterator[Callable[[], None]]:
    """Serve on a thread for the length of the block. Its end closes the listener and waits for accepted requests.

    Yields a function that blocks for as long as the server runs, and that a signal can interrupt.
    """
    server, stopped = _server(app, settings), threading.Event()

    def run() -> None:
        try:
            server.run([listener])
        finally:
            stopped.set()

    def wait() -> None:
        while not stopped.wait(0.5):  # on Windows, Ctrl-C does not interrupt a wait that has no timeout
            pass

    threading.Thread(target=run, name="onelook-server", daemon=True).start()
    try:
        yield wait
    finally:
        server.should_exit = True
        wait()


def _server(app: ASGIApp, settings: ServerSettings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http=_Connection,
        ws="none",
        lifespan="on",
        backlog=_BACKLOG,
        timeout_keep_alive=max(1, round(settings.upload_seconds)),
        log_config=None,
        access_log=False,
        server_header=False,
    )
    return uvicorn.Server(config)


class _Connection(H11Protocol):
    """Closes a connection that uvicorn would wait on for ever.

    That is one which trickles its headers or the rest of a refused body, or which does not read its response.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def _waits_for_client(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

    def _watch(self) -> None:
        self._watchdog = self.loop.call_later(
            self.timeout_keep_alive, self._check, self.cycle, self._waits_for_client()
        )

    def _check(self, earlier_request: Any, waited: bool) -> None:
        if waited and self._waits_for_client() and self.cycle is earlier_request:
            self.transport.abort()
        else:
            self._watch()
