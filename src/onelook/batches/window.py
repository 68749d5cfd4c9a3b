"""Keeping a bounded number of requests in flight, and handing their results back in order."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from onelook.batches import IN_FLIGHT
from onelook.protocol.answers import Response
from onelook.protocol.errors import ModelError, RequestError
from onelook.protocol.request import Request

Result = Response | RequestError | ModelError


def answer_in_order[Tag](
    requests: Iterable[tuple[Tag, Request | RequestError]],
    submit: Callable[[Request], Future[Response]],
    receive: Callable[[Tag, Result], None],
    in_flight: int = IN_FLIGHT,
) -> None:
    """An error that is a request's own is its result. Any other, such as a server that has gone, ends the run.

    When the run ends early, answers that had finished behind a slower request are still received.
    """
    window: deque[tuple[Tag, Future[Response]]] = deque()

    def receive_oldest() -> None:
        result = _result(window[0][1])
        receive(window.popleft()[0], result)

    try:
        for tag, request in requests:
            window.append((tag, _start(request, submit)))
            while window and (len(window) >= in_flight or window[0][1].done()):
                receive_oldest()
        while window:
            receive_oldest()
    finally:
        abandoned = [future.cancel() or not future.done() for _, future in window]
        for (tag, future), is_abandoned in zip(window, abandoned, strict=True):
            if not (is_abandoned or future.exception()):
                receive(tag, future.result())


def _start(request: Request | RequestError, submit: Callable[[Request], Future[Response]]) -> Future[Response]:
    try:
        if isinstance(request, RequestError):
            raise request
        return submit(request)
    except RequestError as error:
        refused: Future[Response] = Future()
        refused.set_exception(error)
        return refused


def _result(future: Future[Response]) -> Result:
    try:
        return future.result()
    except (RequestError, ModelError) as error:
        return error.with_traceback(None)  # the traceback's frames would keep the request's images in memory
