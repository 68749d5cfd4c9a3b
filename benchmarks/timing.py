"""The timer, and the summary of repeated runs."""

import math
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor


def timed[**P, T](action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> tuple[float, T]:
    """The seconds that a call takes by the wall clock, and its result."""
    start = time.perf_counter()
    result = action(*arguments, **options)
    return time.perf_counter() - start, result


def repeated(action: Callable[[], object], runs: int) -> Samples:
    return Samples(timed(action)[0] for _ in range(runs))


def in_own_process[**P, T](action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Call a function in a new process, so that its memory and its threads are gone before the next timing."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(action, *arguments, **options).result()


class Samples(list[float]):
    """Repeated measurements of one quantity. They print as the median, followed by the range if there are several."""

    @property
    def median(self) -> float:
        return statistics.median(self)

    def __str__(self) -> str:
        return self.shown_as("{}")

    def shown_as(self, median_format: str) -> str:
        spread = f" ({figure(min(self))}–{figure(max(self))})" if len(self) > 1 else ""
        return median_format.format(figure(self.median)) + spread


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"
