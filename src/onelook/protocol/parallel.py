"""Sharing a few milliseconds of work among threads.

A `ThreadPoolExecutor` would refuse work once the main thread has ended, and hang in a forked process.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from queue import SimpleQueue


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """The caller's thread is one of `threads`. It takes every item that no other has begun, so it never queues."""
    results: list[Future[R]] = [Future() for _ in items]
    waiting = deque(zip(items, results, strict=True))

    def work() -> None:
        with suppress(IndexError):  # nothing is left
            while True:
                item, result = waiting.popleft()
                try:
                    result.set_result(function(item))
                except BaseException as error:  # a panic in a Rust library is not an `Exception`
                    result.set_exception(error)

    for _ in range(min(threads, len(items)) - 1):
        _pool(threads - 1, os.getpid()).put(work)
    work()
    return [result.result() for result in results]


@cache
def _pool(threads: int, process: int) -> SimpleQueue[Callable[[], None]]:
    """A queue whose tasks daemon threads run. A fork inherits no threads, so each `process` has its own."""
    tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    for _ in range(threads):
        threading.Thread(target=serve, name="image-decoder", daemon=True).start()
    return tasks
