"""Timing requests, from their bytes to their responses."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from onelook.measure.outcomes import distribution, likeliest
from onelook.measure.workloads import Workload, smallest
from onelook.protocol.answers import Response
from onelook.protocol.request import Request

if TYPE_CHECKING:
    from onelook.engine.engine import Engine

CLEAR_MARGIN = 0.05
"""A choice that the reference makes by less than this may go either way."""


@dataclass(frozen=True)
class Sample:
    seconds: float
    response: Response

    @property
    def stages(self) -> dict[str, float]:
        """`other` is what no stage claims: parsing the body, scheduling and building the answers."""
        stages = self.response.x_seconds
        return stages | {"other": max(0.0, self.seconds - sum(stages.values()))}


@dataclass(frozen=True)
class Timing:
    """The runs of one workload on one path."""

    samples: Sequence[Sample]

    def percentile(self, rank: float) -> float:
        return float(np.percentile([sample.seconds for sample in self.samples], rank))

    @property
    def stages(self) -> dict[str, float]:
        """The median seconds of each stage."""
        runs = [sample.stages for sample in self.samples]
        names = dict.fromkeys(name for run in runs for name in run)
        return {name: float(np.median([run.get(name, 0) for run in runs])) for name in names}

    def summary(self) -> dict[str, Any]:
        usage = self.samples[-1].response.usage
        return {
            "p50": self.percentile(50),
            "p95": self.percentile(95),
            "prompt_tokens": usage.input_tokens,
            "computed_tokens": usage.x_computed_tokens,
            "cached_tokens": usage.x_cached_tokens,
            "stages": self.stages,
            "samples": [{"seconds": sample.seconds, "stages": sample.stages} for sample in self.samples],
        }


@dataclass(frozen=True)
class Agreement:
    """How far two paths' answers are apart, over all runs, questions and options."""

    largest_difference: float
    changed_choices: int
    """Counted only where the reference chose by a clear margin."""

    def holds(self, tolerance: float) -> bool:
        return self.largest_difference <= tolerance and not self.changed_choices


def warm_up(engine: "Engine", with_image: bool) -> None:
    """A process's first request pays for things that no later one does."""
    _answer(engine, smallest(with_image).request())


def time_workload(
    engines: Mapping[str, "Engine"],
    workload: Workload,
    runs: int,
    *,
    cached: bool = False,
    after_run: Callable[[], None] = lambda: None,
) -> dict[str, Timing]:
    """Time each engine in turn, run by run, so that a machine's drift falls on all of them alike.

    A run finds only the system prompt in the cache. With `cached`, it finds what an earlier question left there.
    """
    samples: dict[str, list[Sample]] = {path: [] for path in engines}
    for engine in engines.values():
        if cached and not engine.info.reference:
            request = workload.request()
            _answer(engine, replace(request, questions=dict(islice(request.questions.items(), 1))))
    for _ in range(runs):
        for path, engine in engines.items():
            if not cached:
                engine.clear_cache()
            start = time.perf_counter()
            response = _answer(engine, workload.request())
            samples[path].append(Sample(time.perf_counter() - start, response))
            after_run()
    return {path: Timing(own) for path, own in samples.items()}


def compare(timing: Timing, reference: Timing) -> Agreement:
    largest, changed = 0.0, set()
    for ours, theirs in zip(timing.samples, reference.samples, strict=True):
        for name, wanted in theirs.response.answers.items():
            given = ours.response.answers[name]
            got, want = distribution(given), distribution(wanted)
            largest = max(largest, *(abs(got[outcome] - want[outcome]) for outcome in want))
            first, second, *_ = [*sorted(want.values(), reverse=True), 0]
            if first - second >= CLEAR_MARGIN and likeliest(given)[0] != likeliest(wanted)[0]:
                changed.add(name)
    return Agreement(largest, len(changed))


def _answer(engine: "Engine", request: Request) -> Response:
    future = engine.submit(request)
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt
