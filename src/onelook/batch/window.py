"""Keeping a bounded number of lines in flight, and handing their results back in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from onelook.batch.lines import Line
from onelook.protocol.answers import Response
from onelook.protocol.errors import ModelError, RequestError
from onelook.protocol.request import Request

_WORKERS = 4  # each may hold one image at full size

Submit = Callable[[Request], Future[Response]]
Result = Response | RequestError | ModelError


def answer_lines(lines: Iterable[Line], submit: Submit, in_flight: int) -> Generator[tuple[Line, Result], None, None]:
    """An error that is a line's own is its result. Any other, such as a server that has gone, ends the run.

    `submit` runs on a few threads, since an engine decodes images in it. Closing the generator abandons the rest.
    """
    window: deque[tuple[Line, Future[Future[Response]]]] = deque()
    workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="onelook-batch")

    def oldest() -> tuple[Line, Result]:
        result = _result(window[0][1])
        return window.popleft()[0], result

    try:
        for line in lines:
            window.append((line, workers.submit(_start, line, submit)))
            if len(window) == in_flight:
                yield oldest()
        while window:
            yield oldest()
    finally:
        workers.shutdown(cancel_futures=True)
        for _, started in window:
            if not (started.cancelled() or started.exception()):
                started.result().cancel()


def _start(line: Line, submit: Submit) -> Future[Response]:
    if isinstance(line.request, RequestError):
        raise line.request
    return submit(line.request)


def _result(started: Future[Future[Response]]) -> Result:
    try:
        return started.result().result()
    except (RequestError, ModelError) as error:
        return error.with_traceback(None)  # whose frames would hold the line's images until a collection
