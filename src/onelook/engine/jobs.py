"""A request inside the engine: its plan, what it asks of the model next, and what it has cost."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onelook.checkpoint import AdapterKey
from onelook.engine.threads import EngineFuture
from onelook.model.qwen import Logits
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Plan, Prompt
from onelook.protocol.chat import Chat
from onelook.protocol.errors import ModelError, OnelookError
from onelook.protocol.request import Request

_log = logging.getLogger("onelook")


@dataclass
class JobStats:
    """What one request has cost so far."""

    input_tokens: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass
class ModelStats:
    """What the model has done since it was loaded."""

    passes: int = 0
    tokens_computed: int = 0
    images_encoded: int = 0
    rows_projected: int = 0


@contextmanager
def timed(stage: str, jobs: Iterable[Job[Any]]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    for job in jobs:
        job.stats.seconds[stage] = job.stats.seconds.get(stage, 0) + time.perf_counter() - start


ReadLogits = Callable[[], list[Logits]]
"""Returns the logits of each of a job's prompts. It waits for a GPU that is still computing them."""


class Opened[T](NamedTuple):
    """What the first step of preparing finds out. The pictures' sizes are known, but they are not decoded yet."""

    adapter: AdapterKey | None
    pictures: Sequence[Picture]
    plan: Plan[T]


class Job[T]:
    """One request on its way through the engine.

    A job goes back and forth between the preparing threads and the model's thread, and any thread may end it.
    """

    adapter: AdapterKey | None
    pictures: Sequence[Picture]
    plan: Plan[T]

    def __init__(
        self,
        request: Request | Chat,
        opener: Callable[[JobStats], Opened[T]],
        tenant: str = "",
        progress: Callable[[float], None] | None = None,
    ) -> None:
        self.request, self._opener, self.tenant = request, opener, tenant
        self.prompts: Sequence[Prompt] = ()
        """The prompts of the present round."""
        self.digest = b""
        """A hash of those prompts' token ids, by which a retry finds the work of a cancelled request."""
        self.generates = False
        """Whether its only prompt is to be continued, so that it wants the logits of the whole vocabulary."""
        self.next_token: int | None = None
        """Once a generation's prompt is computed, the token that is to follow it."""
        self.stats = JobStats()
        self.future: EngineFuture[T] = EngineFuture()
        self.future.on_cancel = self._end
        self.on_end: Callable[[Job[T]], None] = lambda _: None
        """Called once, and before the caller learns of the end, so that its next request finds this one gone."""
        self.ended = False
        self._ending = threading.Lock()
        self._progress, self._reported = progress, 0.0

    def open(self) -> None:
        self.adapter, self.pictures, self.plan = self._opener(self.stats)

    def accept(self) -> None:
        with suppress(InvalidStateError):  # in a later round, or ended meanwhile
            self.future.accepted.set_result(None)

    def report(self, fraction: float) -> None:
        if self._progress and fraction > self._reported and not self.ended:
            self._reported = fraction
            try:
                self._progress(fraction)
            except Exception:  # the pass may be shared with other requests
                _log.exception("a progress callback failed")
                self._progress = None

    def finish(self, result: T) -> None:
        self.report(1.0)
        if self._end():
            with suppress(InvalidStateError):  # cancelled meanwhile
                self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        failure = _for_the_caller(error)
        if self._end(failure):
            with suppress(InvalidStateError):  # cancelled meanwhile
                self.future.set_exception(failure)

    def _end(self, failure: OnelookError | None = None) -> bool:
        """Mark the job as ended. Returns False if it had ended already."""
        with self._ending:
            if self.ended:
                return False
            self.ended = True
            self.on_end(self)
            # A future that the caller keeps must not keep the job's images alive, nor the job the model.
            self.future.on_cancel, self.on_end = None, lambda _: None
        with suppress(InvalidStateError):
            self.future.accepted.set_exception(failure or CancelledError())
        return True


def _for_the_caller(error: BaseException) -> OnelookError:
    """One of our own errors, without the frames that would keep the request's images and tensors alive."""
    frames, error.__traceback__ = error.__traceback__, None
    error.__context__ = error.__cause__ = None
    if isinstance(error, OnelookError):
        return error
    error.add_note("".join(traceback.format_tb(frames)))
    failure = ModelError(f"the model failed: {type(error).__name__}: {error}".splitlines()[0])
    failure.__cause__ = error
    return failure
