"""The way from an HTTP request to the engine and back, which every route that needs the model takes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from onelook.protocol.answers import Response
from onelook.protocol.errors import OverloadedError
from onelook.server.plumbing.body import Body, receive, unpack
from onelook.server.plumbing.budget import lease_of
from onelook.server.plumbing.errors import LoadingError
from onelook.server.plumbing.tracing import trace_of
from onelook.server.settings import Settings

if TYPE_CHECKING:
    from onelook.engine.engine import Engine

T = TypeVar("T")
_WORKERS = 4  # each may hold one image at full size


class Service:
    """Parsing, image decoding and tokenizing run on a few threads, so the event loop is always free for `/health`."""

    def __init__(self, settings: Settings) -> None:
        self._engine: Engine | None = None
        self.settings = settings
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="onelook-http")
        self._preparing = 0

    @property
    def engine(self) -> "Engine":
        if self._engine is None:
            raise LoadingError
        return self._engine

    def attach(self, engine: "Engine") -> None:
        self._engine = engine

    async def prepare(self, http: HttpRequest, start: Callable[[Body], T], abandon: Callable[[T], object]) -> T:
        """Read the body and call `start` with it on a worker. What it starts for a client that left is abandoned."""
        limit, trace, lease = self.settings.max_body_bytes, trace_of(http), lease_of(http)
        if self._engine is None:
            raise LoadingError
        with trace.stage("upload"):
            raw = await receive(http, limit, self.settings.upload_seconds, lease)
        if self._preparing >= self.settings.max_waiting + _WORKERS:
            raise OverloadedError(1)

        def unpack_and_start() -> T:
            body = unpack(raw, http.headers, limit)
            lease.hold(body.memory_when_parsed())
            return start(body)

        self._preparing += 1
        job = self._workers.submit(unpack_and_start)
        try:
            with trace.stage("accept"):
                return await while_connected(http, asyncio.wrap_future(job))
        except BaseException:
            job.add_done_callback(lambda _: job.cancelled() or job.exception() or abandon(job.result()))
            raise
        finally:
            self._preparing -= 1

    async def finish(self, http: HttpRequest, work: Future[Response]) -> Response:
        """Wait for the engine's answer, and drop the work if the client leaves first."""
        trace, started = trace_of(http), time.perf_counter()
        try:
            response = await while_connected(http, asyncio.wrap_future(work))
        finally:
            work.cancel()
            trace.seconds["wait"] = time.perf_counter() - started
        trace.record(response)
        return response

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)


def service_of(http: HttpRequest) -> Service:
    service: Service = http.app.state.service
    return service


async def while_connected(http: HttpRequest, work: Awaitable[T]) -> T:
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


async def _disconnection(http: HttpRequest) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
