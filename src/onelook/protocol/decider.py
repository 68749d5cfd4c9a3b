"""`decide` and `decide_async`, written once for a local model and for a server's client."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from onelook.protocol.answers import Response
from onelook.protocol.content import Content
from onelook.protocol.errors import RequestError
from onelook.protocol.questions import CuaForm, Question
from onelook.protocol.request import Request, build_request


class Decider(ABC):
    """Anything that answers requests."""

    @abstractmethod
    def submit(self, request: Request, progress: Callable[[float], None] | None = None) -> Future[Response]:
        """Start on a request and return at once. Cancelling the future stops the work."""

    def decide(
        self,
        state: Content,
        questions: Mapping[str, Question | Mapping[str, Any]],
        *,
        cua: CuaForm | Mapping[str, Any] | None = None,
        timeout: float | None = None,
        max_pixels: int | None = None,
        orders: int | None = None,
    ) -> Response:
        """Answer every question about the state: an `Image`, text, JSON values, or a mix.

        After `timeout` seconds the work is stopped and `TimeoutError` is raised. `max_pixels` lowers the limit on an
        image's area for this request. `orders` averages each answer over that many orders of its options.
        """
        started, timeout = time.monotonic(), _checked(timeout)
        future = self.submit(build_request(state, questions, cua, max_pixels=max_pixels, orders=orders))
        try:
            return future.result(None if timeout is None else started + timeout - time.monotonic())
        except TimeoutError:
            raise _too_late(timeout) from None
        finally:
            future.cancel()  # stops the work after a timeout or an interrupt

    async def decide_async(
        self,
        state: Content,
        questions: Mapping[str, Question | Mapping[str, Any]],
        *,
        cua: CuaForm | Mapping[str, Any] | None = None,
        timeout: float | None = None,
        max_pixels: int | None = None,
        orders: int | None = None,
    ) -> Response:
        """As `decide`, without blocking the event loop. Cancelling the task stops the work."""
        try:
            async with asyncio.timeout(_checked(timeout)):
                request = await asyncio.to_thread(
                    build_request, state, questions, cua, max_pixels=max_pixels, orders=orders
                )
                return await asyncio.wrap_future(self.submit(request))
        except TimeoutError:
            raise _too_late(timeout) from None


def _checked(timeout: float | None) -> float | None:
    """A timeout too long for the system to wait for, such as infinity, is none at all."""
    if timeout is None:
        return None
    if not isinstance(timeout, int | float) or isinstance(timeout, bool) or not timeout >= 0:
        raise RequestError(f"must be a number of seconds, 0 or more, not {timeout!r}", ("timeout",))
    return timeout if timeout < threading.TIMEOUT_MAX else None


def _too_late(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"there was no answer within the timeout of {timeout} s")
