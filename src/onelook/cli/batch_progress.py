"""What a long run shows on stderr: its progress, its notes and its first failures."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from onelook.cli.terminal import printable, say

if TYPE_CHECKING:
    from onelook.batches.items import Failure
    from onelook.batches.run import Callbacks

_LOG_SECONDS = 10
_FAILURES_SHOWN = 10


class FailureLog:
    """Shows the first few failures as they come."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, failure: Failure) -> None:
        self._count += 1
        if self._count <= _FAILURES_SHOWN:
            say(printable(str(failure)))
        elif self._count == _FAILURES_SHOWN + 1:
            say("There are more failures; they are only counted from here on.")


def show_remarks(notes: Sequence[str], failures: Sequence[Failure]) -> None:
    for note in notes:
        say(printable(note))
    log = FailureLog()
    for failure in failures:
        log.add(failure)


@contextmanager
def showing_progress(title: str = "Answering") -> Iterator[Callbacks]:
    """A terminal gets a bar once the work has begun, and a log gets a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    from onelook.batches.run import Callbacks

    console = Console(stderr=True)
    bar = Progress(title, BarColumn(), "{task.description}", console=console, transient=True, refresh_per_second=2)
    task, on_terminal = bar.add_task(""), sys.stderr.isatty()
    first: int | None = None
    started = logged = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal first, started, logged
        now, status = time.monotonic(), f"{done:,} of {total:,}"
        if first is None:
            first, started, logged = done, now, now
        if done > first:
            rate = (done - first) / max(now - started, 1e-3)
            status += f", {rate:.3g} a second, {timedelta(seconds=round((total - done) / rate))} left"
        if on_terminal:
            bar.update(task, completed=done, total=total, description=status)
            bar.start()
        elif now - logged >= _LOG_SECONDS:
            logged = now
            say(f"{title} {status}")

    try:
        yield Callbacks(progress, FailureLog().add, lambda note: say(printable(note)))
    finally:
        if on_terminal:
            bar.stop()
