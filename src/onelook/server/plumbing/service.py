"""The way from an HTTP request to the engine and back, which every route that needs the model takes."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from onelook.protocol.answers import Response
from onelook.protocol.chat import Chat, Completion
from onelook.protocol.errors import OverloadedError
from onelook.protocol.request import Request
from onelook.server.plumbing.body import Body, receive, unpack
from onelook.server.plumbing.budget import lease_of
from onelook.server.plumbing.errors import NotReadyError
from onelook.server.plumbing.guard import tenant_of
from onelook.server.plumbing.tracing import trace_of
from onelook.server.settings import ServerSettings

if TYPE_CHECKING:
    from onelook.engine.engine import Engine

_THREADS = 2
_UNPACKED_AT_ONCE = 2**20
"""Bytes of an uncompressed body up to which unpacking it costs less than handing it to a thread."""
_MANY_VALUES, _MANY_BYTES = 5000, 8 * 2**20
"""Past either, parsing takes tens of milliseconds or more, so the body waits its turn among other such bodies."""


class Service:
    """A route calls `read`, then `decide` or `generate`. Each stops its work when the client disconnects.

    Bodies are parsed on a few threads and the engine takes a request at once, so the event loop stays free for
    `/health`. Routes submit work only through this class, which names the tenant.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._engine: Engine | None = None
        self._unpackers = ThreadPoolExecutor(_THREADS, thread_name_prefix="onelook-unpack")
        self._parsers = ThreadPoolExecutor(_THREADS, thread_name_prefix="onelook-parse")
        # Parsing holds the GIL, so more threads for large bodies would gain nothing and would starve the event loop.
        self._large_parser = ThreadPoolExecutor(1, thread_name_prefix="onelook-parse-large")
        self._parsing = 0

    @property
    def engine(self) -> Engine:
        return self.check_ready()

    def check_ready(self) -> Engine:
        if self._engine is None:
            raise NotReadyError("loading", "the model is still loading")
        if reason := self._engine.failure:
            raise NotReadyError("failed", reason)
        return self._engine

    def attach(self, engine: Engine) -> None:
        self._engine = engine

    async def read[T](self, http: HttpRequest, parse: Callable[[Body], T]) -> T:
        """Receive the body within the limits, and return what `parse` makes of it on another thread."""
        self.check_ready()  # A server that cannot answer says so before the client uploads its body.
        limit, trace, lease = self.settings.max_body_bytes, trace_of(http), lease_of(http)
        with trace.stage("upload"):
            raw = await receive(http, limit, self.settings.upload_seconds, lease)
        if self._parsing >= self.settings.max_waiting + 2 * _THREADS:
            raise OverloadedError(1)
        self._parsing += 1
        try:
            with trace.stage("accept"):
                if len(raw) <= _UNPACKED_AT_ONCE and "content-encoding" not in http.headers:
                    body = unpack(raw, http.headers, limit)
                else:
                    body = await _on_thread(http, self._unpackers, lambda: unpack(raw, http.headers, limit))
                lease.hold(body.memory_when_parsed)
                is_large = body.values > _MANY_VALUES or len(body.document) > _MANY_BYTES
                return await _on_thread(http, self._large_parser if is_large else self._parsers, lambda: parse(body))
        finally:
            self._parsing -= 1

    async def decide(self, http: HttpRequest, request: Request) -> Response:
        trace, work = trace_of(http), self.engine.submit(request, tenant=tenant_of(http.headers))
        try:
            with trace.stage("wait"):
                response = await while_connected(http, asyncio.wrap_future(work))
        finally:
            work.cancel()
        trace.record(response)
        return response

    def generate(self, http: HttpRequest, chat: Chat, emit: Callable[[str], None] | None) -> Future[Completion]:
        """Start a generation. It may outlive the route's function as a stream, so the caller must cancel it."""
        return self.engine.submit_chat(chat, emit, tenant=tenant_of(http.headers))

    def close(self) -> None:
        for threads in (self._unpackers, self._parsers, self._large_parser):
            threads.shutdown(wait=False, cancel_futures=True)


def service_of(http: HttpRequest) -> Service:
    service: Service = http.app.state.service
    return service


async def while_connected[T](http: HttpRequest, work: Awaitable[T]) -> T:
    """The result of `work`, which is cancelled if the client disconnects. The body must have been read."""
    task, left = asyncio.ensure_future(work), asyncio.create_task(_disconnection(http))
    try:
        await asyncio.wait([task, left], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        left.cancel()


async def _on_thread[T](http: HttpRequest, threads: ThreadPoolExecutor, task: Callable[[], T]) -> T:
    """A task that still waits for a thread when its client leaves is never run."""
    return await while_connected(http, asyncio.wrap_future(threads.submit(task)))


async def _disconnection(http: HttpRequest) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
