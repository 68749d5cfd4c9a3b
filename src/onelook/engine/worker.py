"""The one thread that touches the model, and the queue in front of it."""

import threading
import time
from collections.abc import Callable, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from onelook.engine.jobs import Job, Totals
from onelook.model.qwen import Model
from onelook.protocol.errors import OnelookError, OverloadedError

T = TypeVar("T")


class Runner(Protocol):
    model: Model
    totals: Totals

    @property
    def jobs(self) -> Sized: ...

    @property
    def cache_bytes(self) -> int: ...

    def admit(self, job: Job) -> None: ...

    def step(self) -> None: ...

    def clear_cache(self) -> None: ...


class Worker:
    """Each step is a task that queues the next, so that new jobs come in between steps and an idle thread sleeps."""

    def __init__(self, thread: ThreadPoolExecutor, runner: Runner, max_waiting: int | None) -> None:
        self.runner, self._thread, self._max_waiting = runner, thread, max_waiting
        self._lock = threading.Lock()
        self._waiting: dict[Future[Any], tuple[Job, float]] = {}
        self._stepping = self._closed = False
        self._seconds_a_job = 1.0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def check_room(self) -> None:
        if self._closed:
            raise OnelookError("the engine is closed")
        if self._max_waiting is not None and self.waiting >= self._max_waiting:
            raise OverloadedError(max(1.0, self._seconds_a_job))

    def submit(self, job: Job) -> Future[Any]:
        with self._lock:
            self.check_room()
            self._waiting[job.future] = job, time.monotonic()
            job.future.add_done_callback(self._forget)
            self._thread.submit(self._guarded, self._admit, job)
        return job.future

    def clear_cache(self) -> None:
        self._thread.submit(self.runner.clear_cache).result()

    def call(self, task: Callable[[Model], T]) -> T:
        """Use the model between two steps."""
        return self._thread.submit(task, self.runner.model).result()

    def close(self) -> None:
        """Fail what waits. The step under way stops at its next layer."""
        with self._lock:
            self._closed = True
        self._fail_all(OnelookError("the engine was closed"))
        self._thread.shutdown(cancel_futures=True)

    def _forget(self, future: Future[Any]) -> None:
        _, since = self._waiting.pop(future)
        self._seconds_a_job += ((time.monotonic() - since) / (self.waiting + 1) - self._seconds_a_job) / 4

    def _admit(self, job: Job) -> None:
        self.runner.admit(job)
        if not self._stepping:
            self._go_on()

    def _step(self) -> None:
        self.runner.step()
        self._go_on()

    def _go_on(self) -> None:
        self._stepping = bool(self.runner.jobs)
        if self._stepping:
            with suppress(RuntimeError):  # the engine or the interpreter is shutting down
                self._thread.submit(self._guarded, self._step)

    def _guarded(self, task: Callable[..., None], *arguments: Job) -> None:
        """The runner deals with the model's failures. If it fails itself, nobody is left waiting."""
        try:
            task(*arguments)
        except Exception as error:
            self._stepping = False
            self._fail_all(error)

    def _fail_all(self, error: Exception) -> None:
        for job, _ in list(self._waiting.values()):
            job.fail(error)
