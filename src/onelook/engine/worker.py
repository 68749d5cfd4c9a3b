"""The one thread that touches the model, and its loop: receive, schedule, run, finish."""

import atexit
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import torch

from onelook.checkpoint import Checkpoint
from onelook.engine.admission import Admission
from onelook.engine.jobs import Job, ModelStats, ReadLogits
from onelook.engine.preparing import ImageReady, Preparer, RoundReady
from onelook.engine.threads import EngineFuture, EngineThread, is_forked, on_engine_thread
from onelook.model.qwen import Model
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Decode
from onelook.protocol.errors import OnelookError


class Runner[StepT](Protocol):
    """Computes jobs' prompts: `Scheduler`, or `PlainRunner` on the plain path. Only the model's thread calls it."""

    model: Model
    stats: ModelStats

    @property
    def cache_bytes(self) -> int: ...

    @property
    def has_work(self) -> bool: ...

    def prefetch(self, job: Job[Any], picture: Picture) -> None:
        """A hint that the job's prompts, which are still to come, will show this picture."""

    def admit(self, job: Job[Any]) -> None:
        """Take on what the job asks for now: a round of prompts, or a generation's next token."""

    def remove(self, job: Job[Any]) -> None:
        """Let go of a job that has ended, whether or not it was ever admitted."""

    def schedule(self) -> StepT | None:
        """Choose a bounded piece of work, or None if nothing needs computing."""

    def run(self, step: StepT, between_layers: Callable[[], None], /) -> None:
        """Compute it. A failure fails no job but the one that caused it. `between_layers` may raise to stop it."""

    def finish(self) -> list[tuple[Job[Any], ReadLogits]]:
        """The jobs that have all they asked for, each with its prompts' logits. They wait until admitted again."""

    def clear_cache(self) -> None: ...


class _JobEnded(NamedTuple):
    job: Job[Any]


class _Call(NamedTuple):
    task: Callable[[], Any]
    future: EngineFuture[Any]


class _Stop:
    pass


_Message = ImageReady | RoundReady | _JobEnded | _Call | _Stop


class Worker:
    """Other threads reach the model only by messages, which its thread reads between two steps."""

    runner: Runner[Any]
    """It is set once `built` has its result."""

    def __init__(
        self, build: Callable[[], Runner[Any]], checkpoint: Checkpoint, admission: Admission, max_request_tokens: int
    ) -> None:
        """`build` runs on the new thread, since thread counts and the current GPU belong to a thread."""
        self.admission, self._checkpoint, self._max_request_tokens = admission, checkpoint, max_request_tokens
        self.built: EngineFuture[None] = EngineFuture()
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._thread = EngineThread("model", partial(self._main, build))
        self._thread.start()
        # Python first waits for the host's threads, and then runs this: a thread must not be killed inside a kernel.
        atexit.register(self.close)

    def submit[T](self, job: Job[T]) -> EngineFuture[T]:
        job.on_end = self._job_ended
        self.admission.enter(job)
        self._preparer.start(job)
        return job.future

    def call[T](self, task: Callable[[], T]) -> EngineFuture[T]:
        """Run a task on the model's thread, between two steps."""
        future: EngineFuture[T] = EngineFuture()
        self._inbox.put(_Call(task, future))
        if self.admission.closed:  # the thread may have read its last message already
            _refuse(future)
        return future

    def close(self) -> None:
        """Fail what waits, and wait for the threads to end. The step under way stops at its next layer."""
        if is_forked():
            return
        self.stop_soon()
        self._refuse_all()
        if not on_engine_thread():
            self._thread.join()
            atexit.unregister(self.close)

    def stop_soon(self) -> None:
        """It takes no lock, so the garbage collector may call it on any thread at any time."""
        self._inbox.put(_Stop())

    def _main(self, build: Callable[[], Runner[Any]]) -> None:
        torch.set_grad_enabled(False)
        try:
            self.runner = build()
            # On a CPU, a second team of OpenMP threads would slow the model's.
            threads = 1 if self.runner.model.ops.device.type == "cpu" else torch.get_num_threads()
            self._preparer = Preparer(self.admission, self._max_request_tokens, threads, self._inbox.put)
        except BaseException as error:
            self.built.set_exception(error)
            return
        self.built.set_result(None)
        try:
            while self._receive():
                self._step()
        finally:
            self._refuse_all()
            while not self._inbox.empty():
                if isinstance(message := self._inbox.get(), _Call):
                    _refuse(message.future)
            self._preparer.stop()
            atexit.unregister(self.close)

    def _receive(self) -> bool:
        """Read all messages, and sleep until there is something to compute. False once the engine is to stop."""
        while not (self._inbox.empty() and self.runner.has_work):
            if not self._handle(self._inbox.get()):
                return False
        return True

    def _step(self) -> None:
        """Schedule one step, run it, and hand the logits of each job that it completes back to that job's plan."""
        runner = self.runner
        try:
            self._checkpoint.check_unchanged()  # reading a file that was cut short would kill the process
            if (step := runner.schedule()) is not None:
                runner.run(step, self.admission.check_open)
            finished = runner.finish()
            self._checkpoint.check_unchanged()  # what was computed meanwhile may come from two models
        except Exception as error:  # it is no single job's fault, and nobody may be left waiting
            for job in self.admission.jobs():
                job.fail(error)
            return
        for job, read_logits in finished:
            if job.generates:
                self._sample(job, read_logits)
            else:
                self._preparer.resume(job, read_logits)

    def _sample(self, job: Job[Any], read_logits: ReadLogits) -> None:
        """A generation chooses its token on this thread, so that all running generations share the next pass."""
        try:
            asked = job.plan.send(read_logits())
            assert isinstance(asked, Decode)
            job.next_token = asked.token
            self.runner.admit(job)
        except StopIteration as finished:
            job.finish(finished.value)
        except Exception as error:
            job.fail(error)

    def _handle(self, message: _Message) -> bool:
        if isinstance(message, _Stop):
            return False
        if isinstance(message, _Call):
            _run(message)
            return True
        try:
            match message:
                case _JobEnded(job):
                    self.runner.remove(job)
                case ImageReady(job, picture) if not job.ended:
                    self.runner.prefetch(job, picture)
                case RoundReady(job) if not job.ended:
                    self.runner.admit(job)
        except Exception as error:
            message.job.fail(error)
        return True

    def _job_ended(self, job: Job[Any]) -> None:
        self.admission.leave(job)
        self._inbox.put(_JobEnded(job))

    def _refuse_all(self) -> None:
        self.admission.close()
        for job in self.admission.jobs():
            job.fail(OnelookError("the engine was closed"))


def _run(call: _Call) -> None:
    with suppress(InvalidStateError):  # refused meanwhile
        try:
            result = call.task()
        except Exception as error:
            call.future.set_exception(error)
        else:
            call.future.set_result(result)


def _refuse(future: EngineFuture[Any]) -> None:
    with suppress(InvalidStateError):
        future.set_exception(OnelookError("the engine was closed"))
