"""Counts the requests inside the engine and their memory, and refuses those for which there is no room."""

import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import PIL.Image

from onelook.engine.jobs import Job
from onelook.protocol.errors import OnelookError, OverloadedError

_NEWEST_WEIGHT = 0.25
"""The weight of the latest job in the moving average of their times."""


@dataclass
class _Place:
    """The memory that one admitted job is charged with, and the time at which it entered."""

    nbytes: int = 0
    since: float = field(default_factory=time.monotonic)


class Admission:
    """A job counts from `submit` to its end, whichever stage it is in. Any thread may call this."""

    def __init__(self, max_jobs: int | None, max_bytes: int | None) -> None:
        self._max_jobs, self._max_bytes = max_jobs, max_bytes
        self._lock = threading.Lock()
        self._places: dict[Job[Any], _Place] = {}
        self._seconds_a_job = 1.0
        """A moving average of the time between two answers, which a refusal gives as `retry_after`."""
        self.nbytes = 0
        self.closed = False

    def jobs(self) -> list[Job[Any]]:
        with self._lock:
            return list(self._places)

    def check_open(self) -> None:
        if self.closed:
            raise OnelookError("the engine was closed")

    def enter(self, job: Job[Any]) -> None:
        with self._lock:
            self.check_open()
            if self._max_jobs is not None and len(self._places) >= self._max_jobs:
                raise self._overloaded()
            self._places[job] = _Place()

    def charge(self, job: Job[Any], nbytes: int) -> None:
        """Count more memory for a job, before it is allocated where that is possible.

        A job must leave as much free as it takes, so that large requests never shut out small ones. One that is
        alone is never refused, since trying again would not help it.
        """
        with self._lock:
            if (place := self._places.get(job)) is None:
                return
            others, own = self.nbytes - place.nbytes, place.nbytes + nbytes
            if self._max_bytes is not None and others and others + 2 * own > self._max_bytes:
                raise self._overloaded()
            place.nbytes, self.nbytes = own, others + own

    def leave(self, job: Job[Any]) -> None:
        with self._lock:
            place = self._places.pop(job)
            self.nbytes -= place.nbytes
            if job.future.accepted.done():  # a refused request says nothing about the model's pace
                seconds = (time.monotonic() - place.since) / (len(self._places) + 1)
                self._seconds_a_job += (seconds - self._seconds_a_job) * _NEWEST_WEIGHT

    def close(self) -> None:
        with self._lock:
            self.closed = True

    def _overloaded(self) -> OverloadedError:
        return OverloadedError(max(1.0, self._seconds_a_job))


def deep_size(value: object) -> int:
    """About how many bytes a request holds, with all its texts and image files."""
    total, unvisited = 0, [value]
    while unvisited:
        value = unvisited.pop()
        total += sys.getsizeof(value)
        if isinstance(value, str | None):
            continue
        if isinstance(value, dict):
            unvisited += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            unvisited += value
        elif isinstance(value, PIL.Image.Image):
            total += 4 * value.width * value.height  # Pillow keeps up to four bytes for each pixel
        else:
            unvisited += getattr(value, "__dict__", {}).values()
    return total
