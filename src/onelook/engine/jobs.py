"""A request inside the engine: its plan, its prompts, and what it has cost."""

import bisect
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onelook.checkpoint import AdapterKey
from onelook.engine.tree import keys_of
from onelook.model.qwen import Logits
from onelook.prompt.prompts import Plan, Prompt, common_length
from onelook.protocol.errors import ModelError, OnelookError, RequestError

_log = logging.getLogger("onelook")


@dataclass
class Tally:
    """What one request has cost so far."""

    input_tokens: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass
class Totals:
    """What the model has done since it was loaded."""

    passes: int = 0
    tokens_computed: int = 0
    images_encoded: int = 0
    rows_projected: int = 0


@contextmanager
def timed(stage: str, tallies: Iterable[Tally]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    for tally in tallies:
        tally.seconds[stage] = tally.seconds.get(stage, 0) + time.perf_counter() - start


class Job:
    """Builds and checks the plan's first prompts on the thread that creates it, before any model work.

    The future stays pending until it has a result, so that it can be cancelled at any time.
    """

    def __init__(
        self,
        plan: Plan[Any],
        adapter: AdapterKey | None,
        tally: Tally,
        max_tokens: int,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        self.adapter, self.tally, self._plan, self._progress = adapter, tally, plan, progress
        self.future: Future[Any] = Future()
        self._reported = 0.0
        self._failure: Exception | None = None
        with timed("prompt", [tally]):
            prompts = next(plan)
            assert not isinstance(prompts, int)
            self.prompts = list(_within(prompts, max_tokens))
        tally.input_tokens += sum(len(prompt.ids) for prompt in self.prompts)
        self.token: int | None = None
        """What the plan asks for now, if not `prompts`: its only prompt continued by this token."""

    def reply(self, logits: list[Logits]) -> Callable[[], None] | None:
        """Give the plan its logits. When it has ended, returns the call that hands over its result."""
        try:
            asked = self._plan.send(logits)
        except StopIteration as finished:
            result = finished.value
            return lambda: self._finish(result)
        if isinstance(asked, int):
            self.token = asked
        else:
            self.prompts, self.token = list(asked), None
            self.tally.input_tokens += sum(len(prompt.ids) for prompt in self.prompts)
        return None

    def report(self, fraction: float) -> None:
        """Called between layers, so it is also where a closing engine stops a pass."""
        if self._failure:
            raise self._failure
        if self._progress and fraction > self._reported:
            self._reported = fraction
            try:
                self._progress(fraction)
            except Exception:  # the pass may be shared with other requests
                _log.exception("a progress callback failed")
                self._progress = None

    def fail(self, error: Exception) -> None:
        if not isinstance(error, OnelookError):
            cause, error = error, ModelError(f"the model failed: {type(error).__name__}: {error}".splitlines()[0])
            error.__cause__ = cause
        self._failure = error
        with suppress(InvalidStateError):  # cancelled meanwhile
            self.future.set_exception(error)

    def _finish(self, result: object) -> None:
        with suppress(InvalidStateError, OnelookError):  # cancelled or failed meanwhile
            self.report(1.0)
            self.future.set_result(result)


def _within(prompts: Iterable[Prompt], limit: int) -> Iterator[Prompt]:
    """Stop at the first prompt that takes the distinct tokens over the limit."""
    seen: list[bytes] = []  # sorted, so that a prompt shares the most with a neighbour
    distinct = 0
    for prompt in prompts:
        keys = keys_of(prompt)
        place = bisect.bisect(seen, keys.tobytes())
        neighbours = (np.frombuffer(other, np.int64) for other in seen[max(0, place - 1) : place + 1])
        distinct += len(keys) - max((common_length(keys, other) for other in neighbours), default=0)
        if distinct > limit:
            raise RequestError(f"the request is over the limit of {limit:,} distinct tokens (--max-request-tokens)")
        seen.insert(place, keys.tobytes())
        yield prompt
