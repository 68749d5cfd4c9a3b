"""The plain path: each prompt alone and from its first token, with nothing shared, kept or skipped."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from onelook.engine.jobs import Job, ModelStats, ReadLogits, timed
from onelook.engine.tree import positions_of
from onelook.engine.vision_pass import VisionPass
from onelook.model.qwen import Logits, Model
from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.prompt.images import Picture


@dataclass
class _JobState:
    logits: list[Logits] = field(default_factory=list)
    """The logits of those of this round's prompts that have been computed."""
    generated: list[int] = field(default_factory=list)
    runnable: bool = True


class PlainRunner:
    """A `worker.Runner` whose step is one whole prompt. Jobs run in the order in which they came."""

    cache_bytes = 0

    def __init__(self, model: Model, slice_tokens: int) -> None:
        self.model, self.slice_tokens = model, slice_tokens
        self.stats = ModelStats()
        self._jobs: dict[Job[Any], _JobState] = {}

    @property
    def has_work(self) -> bool:
        return self.schedule() is not None

    def clear_cache(self) -> None:
        """The plain path has no cache."""

    def prefetch(self, job: Job[Any], picture: Picture) -> None:
        """The plain path encodes no image ahead of its prompt."""

    def admit(self, job: Job[Any]) -> None:
        progress = self._jobs.setdefault(job, _JobState())
        progress.logits, progress.runnable = [], True
        if job.next_token is not None:
            progress.generated.append(job.next_token)

    def remove(self, job: Job[Any]) -> None:
        self._jobs.pop(job, None)

    def schedule(self) -> Job[Any] | None:
        return next((job for job, progress in self._jobs.items() if progress.runnable), None)

    def run(self, job: Job[Any], between_layers: Callable[[], None], /) -> None:
        logits = self._jobs[job].logits
        try:
            logits.append(self._answer(job, len(logits), between_layers))
        except Exception as error:
            job.fail(error)

    def finish(self) -> list[tuple[Job[Any], ReadLogits]]:
        done = {job: own for job, own in self._jobs.items() if own.runnable and len(own.logits) == len(job.prompts)}
        for progress in done.values():
            progress.runnable = False
        return [(job, progress.logits.copy) for job, progress in done.items()]

    def _answer(self, job: Job[Any], number: int, between_layers: Callable[[], None]) -> Logits:
        model, prompt, generated = self.model, job.prompts[number], self._jobs[job].generated
        ids = np.append(prompt.ids, np.array(generated, dtype=np.int64))
        length, positions = len(ids), positions_of(prompt, len(generated))
        with timed("vision", [job] if prompt.images else []):
            features = [(start, VisionPass(model, picture, job.adapter).finish()) for start, picture in prompt.images]
        with timed("decoder", [job]):
            embeddings, state = model.embed(ids, features), model.new_state()
            state.reserve(2, length)
            source = NO_SLOT
            for start in range(0, length, self.slice_tokens):
                end, target = min(start + self.slice_tokens, length), int(source == 0)
                batch = Batch((Run(end - start, source, target, np.arange(end), output=end == length),))
                report = partial(_report, job, between_layers, number + start / length, (end - start) / length)
                hidden = model.forward(
                    embeddings[start:end], positions[:, start:end], batch, state, job.adapter, report
                )
                source = target
                self.stats.passes += 1
        with timed("logits", [job]):
            logits: Logits = model.logits(hidden, None, job.adapter)[0]
        job.stats.computed_tokens += length
        self.stats.tokens_computed += length
        self.stats.images_encoded += len(features)
        self.stats.rows_projected += 1
        return logits if job.generates else logits[list(prompt.labels or ())]


def _report(
    job: Job[Any], between_layers: Callable[[], None], prompts_done: float, share: float, fraction: float
) -> None:
    between_layers()
    job.report((prompts_done + share * fraction) / len(job.prompts))
