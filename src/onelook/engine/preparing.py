"""All of a request's work that is not the model's: decoding images, building prompts, and reading logits as answers.

It is done in short steps, between which a request can be cancelled and others get their turn. Requests that prove
costly move to threads of their own kind, so that an ordinary one never queues behind them:

- `QUICK_THREADS` threads start every request, and finish the ordinary ones.
- One thread takes turns among the requests whose prompts need more than `TURN_SECONDS` to build.
- One thread takes turns among the requests whose images have more than `QUICK_PIXELS` in all. So however many requests
  wait, at most one image of the largest size and `QUICK_THREADS × QUICK_PIXELS` more are at full size at any time.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from onelook.engine.admission import Admission, deep_size
from onelook.engine.distinct import DistinctTokens
from onelook.engine.jobs import Job, ReadLogits, timed
from onelook.engine.threads import EngineThread
from onelook.engine.tree import NODE_BYTES, TOKEN_BYTES
from onelook.ops.threads import use_threads
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Ask, Prefill, Prompt
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.schema import at

QUICK_THREADS = 3
QUICK_PIXELS = 9_000_000
"""A little more than a 4K screen."""
TURN_SECONDS = 0.02

Steps = Iterator[None]
"""Work that pauses wherever it yields."""


class ImageReady(NamedTuple):
    """For the model's thread: this picture is decoded, though the rest of its request is not ready yet."""

    job: Job[Any]
    picture: Picture


class RoundReady(NamedTuple):
    """For the model's thread: the job's prompts are built, and all their pictures decoded."""

    job: Job[Any]


class Preparer:
    """Takes a job from `start` to its prompts, and from their logits (`resume`) to its answer or its next round."""

    def __init__(
        self,
        admission: Admission,
        max_tokens: int,
        torch_threads: int,
        to_model: Callable[[ImageReady | RoundReady], None],
    ) -> None:
        """`torch_threads` is how many threads PyTorch may use for resizing one image."""
        self._admission, self._max_tokens, self._to_model = admission, max_tokens, to_model
        self._long_prompts = _Pool("prompts", 1, torch_threads)
        self._large_images = _Pool("images", 1, torch_threads)
        self._quick = _Pool("prepare", QUICK_THREADS, torch_threads, overflow=self._long_prompts)

    def start(self, job: Job[Any]) -> None:
        self._quick.put(job, self._open(job))

    def resume(self, job: Job[Any], read_logits: ReadLogits) -> None:
        """Give a plan the logits that it asked for. It then has its answer, or prompts for another round."""
        self._quick.put(job, self._later_round(job, read_logits))

    def stop(self) -> None:
        """Wait for the threads to end. Every job must have ended."""
        for pool in (self._quick, self._long_prompts, self._large_images):
            pool.stop()

    def _open(self, job: Job[Any]) -> Steps:
        """An image's header tells how many tokens it takes, so the prompts are built while its pixels are decoded."""
        job.open()
        pixel_bytes = sum(3 * picture.size[0] * picture.size[1] for picture in job.pictures)
        self._admission.charge(job, deep_size(job.request) + pixel_bytes)
        parts = _Countdown(1 + len(job.pictures))
        images = [(image.loc, picture) for image, picture in zip(job.request.images, job.pictures, strict=True)]
        work = [self._first_round(job, parts)]
        if sum(picture.source_pixels for picture in job.pictures) > QUICK_PIXELS:
            self._large_images.put(job, self._decode(job, images, parts))
        else:
            work += [self._decode(job, [image], parts) for image in images]
        for steps in work[:-1]:
            self._quick.put(job, steps)
        yield from work[-1]  # an image if there is one, since it takes longest and should not wait for a thread

    def _first_round(self, job: Job[Any], parts: _Countdown) -> Steps:
        with timed("prompt", [job]):
            asked = next(job.plan)
        assert isinstance(asked, Ask | Prefill)
        job.generates = isinstance(asked, Prefill)
        tokens = yield from self._build(job, [asked.prompt] if isinstance(asked, Prefill) else asked.prompts)
        # Each prompt adds at most two nodes to the prefix tree: its own, and one where it branches off.
        self._admission.charge(job, 2 * len(job.prompts) * NODE_BYTES + tokens * TOKEN_BYTES)
        if parts.count_down():
            self._hand_over(job)

    def _later_round(self, job: Job[Any], read_logits: ReadLogits) -> Steps:
        with timed("logits", [job]):  # This thread waits for a GPU, so that the model's can queue the next pass.
            logits = read_logits()
        try:
            asked = job.plan.send(logits)
        except StopIteration as finished:
            job.finish(finished.value)
            return
        assert isinstance(asked, Ask)
        yield from self._build(job, asked.prompts)
        self._hand_over(job)

    def _decode(self, job: Job[Any], images: Sequence[tuple[Location, Picture]], parts: _Countdown) -> Steps:
        for number, (loc, picture) in enumerate(images):
            if number:
                yield
            with timed("image", [job]), at(*loc):
                picture.decode()
            if parts.count_down():
                self._hand_over(job)
            else:
                self._to_model(ImageReady(job, picture))

    def _build(self, job: Job[Any], prompts: Iterable[Prompt]) -> Generator[None, None, int]:
        """Returns the number of distinct tokens. A request over the limit is refused before the rest is tokenized."""
        built: list[Prompt] = []
        distinct, unbuilt, limit = DistinctTokens(), iter(prompts), self._max_tokens
        while True:
            with timed("prompt", [job]):
                if (prompt := next(unbuilt, None)) is None:
                    break
                built.append(prompt)
                distinct.add(prompt.ids)
            if distinct.count > limit:
                raise RequestError(f"the request is over the limit of {limit:,} distinct tokens (--max-request-tokens)")
            job.stats.input_tokens += prompt.length
            yield
        job.prompts, job.digest = built, distinct.digest
        return distinct.count

    def _hand_over(self, job: Job[Any]) -> None:
        self._to_model(RoundReady(job))
        job.accept()


class _Pool:
    """Threads that take work from one queue. Work that outlasts its turn goes to the back of `overflow`'s queue."""

    def __init__(self, name: str, threads: int, torch_threads: int, overflow: _Pool | None = None) -> None:
        self._queue: SimpleQueue[tuple[Job[Any], Steps] | None] = SimpleQueue()
        self._overflow = overflow or self
        started = threading.Barrier(threads + 1)
        self._threads = [EngineThread(name, partial(self._serve, torch_threads, started)) for _ in range(threads)]
        for thread in self._threads:
            thread.start()
        started.wait()

    def put(self, job: Job[Any], steps: Steps) -> None:
        self._queue.put((job, steps))

    def stop(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, torch_threads: int, started: threading.Barrier) -> None:
        use_threads(torch_threads)
        started.wait()
        while work := self._queue.get():
            self._take_turn(*work)
            del work  # an idle thread must not keep the last request's images

    def _take_turn(self, job: Job[Any], steps: Steps) -> None:
        end = time.thread_time() + TURN_SECONDS
        try:
            while not job.ended:
                next(steps)
                if time.thread_time() > end:
                    self._overflow.put(job, steps)
                    break
        except StopIteration:
            pass
        except BaseException as error:  # a panic in the tokenizer is not an `Exception`
            job.fail(error)


class _Countdown:
    """Tells which of several threads finishes last."""

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()

    def count_down(self) -> bool:
        with self._lock:
            self._count -= 1
            return not self._count
