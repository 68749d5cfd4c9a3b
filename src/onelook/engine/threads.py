"""The engine's threads, and the future through which other threads wait for them."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from onelook.protocol.errors import OnelookError, SetupError

_processes_with_engines: set[int] = set()


class EngineThread(threading.Thread):
    """A daemon, so that it serves the host's threads for as long as any of them runs, and never prevents an exit."""

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        super().__init__(name=f"onelook-{name}", target=target, daemon=True)
        _processes_with_engines.add(os.getpid())


def on_engine_thread() -> bool:
    return isinstance(threading.current_thread(), EngineThread)


def is_forked() -> bool:
    """Whether this process is a fork of one that had loaded a model."""
    return bool(_processes_with_engines) and os.getpid() not in _processes_with_engines


def check_not_forked() -> None:
    """A fork has none of the engine's threads, and OpenMP and CUDA hang or abort in it."""
    if is_forked():
        raise SetupError(
            "this process was forked after a model was loaded, and no model can run in it: "
            'start it with spawn, as in multiprocessing.get_context("spawn"), and load the model there'
        )


class EngineFuture[T](Future[T]):
    """A future that can be cancelled until it has its result, and whose callbacks may use the engine."""

    def __init__(self) -> None:
        super().__init__()
        self.accepted: Future[None] = Future()
        """Ends when the request has passed every check and waits for the model, or when it has ended before that."""
        self.accepted.set_running_or_notify_cancel()
        self.on_cancel: Callable[[], object] | None = None
        self._callbacks: Future[None] = Future()
        self._callbacks_lock = threading.Lock()
        self._has_callbacks = False
        super().add_done_callback(_announce_cancellation)

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            check_not_forked()
            if on_engine_thread():
                raise OnelookError("a callback for progress or text runs on the engine's thread and cannot wait for it")
        return super().result(timeout)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Callbacks run in their order as usual, but never on one of the engine's threads."""
        self._callbacks.add_done_callback(lambda _: fn(self))
        with self._callbacks_lock:
            is_first, self._has_callbacks = not self._has_callbacks, True
        if is_first:
            super().add_done_callback(lambda _: self._run_callbacks())

    def _run_callbacks(self) -> None:
        if on_engine_thread():
            threading.Thread(target=self._callbacks.set_result, args=[None], name="onelook-done", daemon=False).start()
        else:
            self._callbacks.set_result(None)


def _announce_cancellation[T](future: Future[T]) -> None:
    assert isinstance(future, EngineFuture)
    if future.cancelled():
        if on_cancel := future.on_cancel:
            on_cancel()
        future.set_running_or_notify_cancel()  # only this makes `wait` and `as_completed` see it
