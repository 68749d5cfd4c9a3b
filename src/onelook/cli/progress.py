"""Waiting for the engine, with a progress bar when the wait is long."""

import sys
from concurrent.futures import wait

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn, TimeRemainingColumn

from onelook.protocol.answers import Response
from onelook.protocol.decider import Decider
from onelook.protocol.request import Request

_QUIET_SECONDS = 0.5


def decide_with_progress(decider: Decider, request: Request) -> Response:
    """The bar goes to stderr, only on a terminal, and disappears when the answer comes."""
    columns = ("Deciding", BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
    task = bar.add_task("", total=None)  # the bar pulses until there is progress, which a server never reports
    work = decider.submit(request, lambda fraction: bar.update(task, total=1, completed=fraction))
    try:
        if not sys.stderr.isatty() or wait([work], _QUIET_SECONDS).done:
            return work.result()
        with bar:
            return work.result()
    finally:
        work.cancel()
