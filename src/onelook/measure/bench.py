"""The work of `onelook bench`: timing requests from their bytes to their responses, alone or beside the plain path."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from onelook.measure import machine
from onelook.measure.gate import FLOAT32_ERROR, Agreement, compare_answers, probabilities_of
from onelook.measure.workloads import Workload, headline_workloads, warm_up_workload
from onelook.protocol.answers import Response, Usage
from onelook.protocol.errors import RequestError
from onelook.protocol.request import Request

if TYPE_CHECKING:
    from onelook.engine.engine import Engine
    from onelook.engine.info import Info

Engines = Mapping[str, "Engine"]
"""The paths to time, by name. If there are two, the second is the plain path that the first is compared with."""

ROUNDED_TOLERANCE = 0.05
"""How far apart two paths' probabilities may be when both round their arithmetic."""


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

    @property
    def usage(self) -> Usage:
        return self.samples[-1].response.usage

    def summary(self) -> dict[str, Any]:
        return {
            "p50": self.percentile(50),
            "p95": self.percentile(95),
            "prompt_tokens": self.usage.input_tokens,
            "computed_tokens": self.usage.x_computed_tokens,
            "cached_tokens": self.usage.x_cached_tokens,
            "stages": self.stages,
            "samples": [{"seconds": sample.seconds, "stages": sample.stages} for sample in self.samples],
        }

    @property
    def probabilities(self) -> dict[tuple[int, str], list[float]]:
        """The probabilities of every question, by run and question id."""
        runs = enumerate(probabilities_of(sample.response) for sample in self.samples)
        return {(run, question): own for run, answers in runs for question, own in answers.items()}


@dataclass(frozen=True)
class WorkloadResult:
    """`agreement` and `speed_up` are there when the plain path ran too."""

    name: str
    timings: Mapping[str, Timing]
    agreement: Agreement | None = None
    speed_up: float | None = None

    def summary(self) -> dict[str, Any]:
        summary = {"name": self.name, "paths": {path: timing.summary() for path, timing in self.timings.items()}}
        if not self.agreement:
            return summary
        return summary | {
            "largest_difference": self.agreement.error,
            "changed_choices": self.agreement.flips,
            "agrees": self.agreement.passed,
            "speed_up": self.speed_up,
        }


@dataclass(frozen=True)
class BenchReport:
    runs: int
    screenshot_cached: bool
    workloads: Sequence[WorkloadResult]
    peak_memory_bytes: Mapping[str, int]
    engines: Mapping[str, Info]
    environment: Mapping[str, Any]

    def summary(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return vars(self) | {
            "workloads": [result.summary() for result in self.workloads],
            "engines": {path: asdict(info) for path, info in self.engines.items()},
        }


def plain_dtype(dtype: str) -> str:
    """The precision of the plain path beside an engine of this one.

    The plain path has no integer formats. In BF16 it would be less exact than int16, and its own error would count.
    """
    return "float32" if dtype.startswith("int") else dtype


def warm_up(engine: Engine, with_image: bool) -> None:
    """Answer one small request, since a process's first pays for things that no later one does."""
    _answer(engine, warm_up_workload(with_image).request())


def warm_up_for(engines: Engines, given: Sequence[Workload], tell: Callable[[str], None]) -> list[Workload]:
    """Return the workloads to time: those given, or else the headline ones whose kind of state the model can take."""
    workloads = [(workload, bool(workload.request().images)) for workload in given or headline_workloads()]
    refusals = {}
    for with_image in sorted({with_image for _, with_image in workloads}):
        try:
            for engine in engines.values():
                warm_up(engine, with_image)
        except RequestError as error:
            refusals[with_image] = error
    kept = [workload for workload, with_image in workloads if with_image not in refusals]
    for with_image, refusal in refusals.items():
        if given or not kept:
            raise RequestError(refusal.message)
        tell(f"The workloads {'with' if with_image else 'without'} a screenshot are left out: {refusal.message}")
    return kept


def run_bench(
    engines: Engines,
    workloads: Sequence[Workload],
    runs: int,
    *,
    cached: bool = False,
    tolerance: float | None = None,
    after_run: Callable[[], None] = lambda: None,
) -> BenchReport:
    info = next(iter(engines.values())).info
    if tolerance is None:
        tolerance = FLOAT32_ERROR if info.dtype == "float32" else ROUNDED_TOLERANCE
    results = []
    for workload in workloads:
        with blaming(workload.name):
            timings = time_workload(engines, workload, runs, cached=cached, after_run=after_run)
        results.append(compare_paths(workload.name, timings, tolerance))
    infos = {path: engine.info for path, engine in engines.items()}
    return BenchReport(runs, cached, results, machine.peak_memory(info.device), infos, machine.environment(info.device))


def time_workload(
    engines: Engines,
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


def compare_paths(name: str, timings: Mapping[str, Timing], tolerance: float) -> WorkloadResult:
    if len(timings) == 1:
        return WorkloadResult(name, timings)
    ours, plain = timings.values()
    agreement = compare_answers(ours.probabilities, plain.probabilities, tolerance)
    return WorkloadResult(name, timings, agreement, plain.percentile(50) / ours.percentile(50))


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put a request's name before the reason for which it is refused."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None


def _answer(engine: Engine, request: Request) -> Response:
    future = engine.submit(request)
    try:
        return future.result()
    finally:
        future.cancel()  # After an interrupt, this drops the work that is left.
