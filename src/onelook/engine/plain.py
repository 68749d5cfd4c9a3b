"""The plain path: each prompt alone and from its first token, with nothing shared, kept or skipped."""

from functools import partial

import numpy as np

from onelook.engine.encoding import Encoding
from onelook.engine.jobs import Job, Totals, timed
from onelook.engine.tree import positions_of
from onelook.model.qwen import Logits, Model
from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.prompt.prompts import Prompt


class PlainRunner:
    """Takes jobs as `Scheduler` does, and runs one prompt a step, in the order they came."""

    cache_bytes = 0

    def __init__(self, model: Model, slice_tokens: int) -> None:
        self.model, self.slice_tokens = model, slice_tokens
        self.totals = Totals()
        self.jobs: dict[Job, list[Logits]] = {}

    def admit(self, job: Job) -> None:
        self.jobs[job] = []

    def clear_cache(self) -> None:
        """There is none."""

    def step(self) -> None:
        job, logits = next(iter(self.jobs.items()))
        if job.future.done():
            del self.jobs[job]
            return
        try:
            logits.append(self._answer(job, len(logits)))
            if len(logits) < len(job.prompts):
                return
            self.jobs[job], finish = [], job.reply(logits)
        except Exception as error:
            finish = partial(job.fail, error)
        if finish:
            del self.jobs[job]
            finish()
        elif job.token is not None:
            job.prompts = [Prompt(np.append(job.prompts[0].ids, job.token), None, job.prompts[0].images)]

    def _answer(self, job: Job, number: int) -> Logits:
        model, prompt = self.model, job.prompts[number]
        length, positions = len(prompt.ids), positions_of(prompt)
        with timed("vision", [job.tally] if prompt.images else []):
            features = [(start, Encoding(model, picture, job.adapter).finish()) for start, picture in prompt.images]
        with timed("decoder", [job.tally]):
            embeddings, state = model.embed(prompt.ids, features), model.new_state()
            state.reserve(2, length)
            source = NO_SLOT
            for start in range(0, length, self.slice_tokens):
                end, target = min(start + self.slice_tokens, length), int(source == 0)
                batch = Batch((Run(end - start, source, target, np.arange(end), output=end == length),))
                report = partial(_report, job, number + start / length, (end - start) / length)
                hidden = model.forward(
                    embeddings[start:end], positions[:, start:end], batch, state, job.adapter, report
                )
                source = target
                self.totals.passes += 1
        with timed("logits", [job.tally]):
            logits: Logits = model.logits(hidden, None)[0]
        job.tally.computed_tokens += length
        self.totals.tokens_computed += length
        self.totals.images_encoded += len(features)
        self.totals.rows_projected += 1
        return logits if prompt.labels is None else logits[list(prompt.labels)]


def _report(job: Job, prompts_done: float, share: float, fraction: float) -> None:
    job.report((prompts_done + share * fraction) / len(job.prompts))
