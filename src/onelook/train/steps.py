"""What is done with one screenshot: a step of training, or a measurement."""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from onelook.checkpoint import AdapterKey
from onelook.measure.dataset import Example
from onelook.prompt.prompts import Ask
from onelook.train.dataset import ExampleGroup
from onelook.train.passes import Passes
from onelook.train.samples import Sample, SampleReader

MAX_GRADIENT_NORM = 1.0
_LEAST_PROBABILITY = 1e-15
"""This is added to the right answers' probability, so that the log loss stays finite."""


class HeldOutScore(NamedTuple):
    """How the model does on the held-out questions."""

    questions: int
    right: int
    log_loss: float
    """The mean of the questions' log losses."""

    def beats(self, other: HeldOutScore) -> bool:
        """Accuracy comes first, because calibration can mend a log loss afterwards."""
        return math.isfinite(self.log_loss) and (self.right, -self.log_loss) > (other.right, -other.log_loss)


def add_gradients(passes: Passes, samples: Sequence[Sample], adapter: AdapterKey) -> float:
    """Add the gradients of the samples' summed loss to the adapter's, and return that loss."""
    total = 0.0
    for span, logits in passes.logits([sample.prompt for sample in samples], adapter):
        loss = torch.stack([sample.loss(row) for sample, row in zip(samples[span], logits, strict=True)]).sum()
        loss.backward()
        total += loss.item()
    return total


def train_step(
    group: ExampleGroup, reader: SampleReader, passes: Passes, optimizer: torch.optim.Optimizer, shuffler: random.Random
) -> bool:
    """One update from all the questions about one state. False, with no update, if the gradient is not finite."""
    optimizer.zero_grad()
    samples = [sample for example in group.examples for sample in reader.samples(example, shuffler)]
    add_gradients(passes, samples, group.adapter)
    if not torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_GRADIENT_NORM).isfinite():
        return False
    optimizer.step()
    return True


def measure(
    groups: Sequence[ExampleGroup], reader: SampleReader, passes: Passes, advance: Callable[[], None]
) -> HeldOutScore:
    """The questions are asked as they were written, and answered as the engine would answer them."""
    right, losses = 0, []
    for examples, adapter in groups:
        for example in examples:
            for name, shares in _probabilities(example, adapter, reader, passes).items():
                right += shares.index(max(shares)) in example.labels[name]
                losses.append(-math.log(sum(shares[i] for i in set(example.labels[name])) + _LEAST_PROBABILITY))
        advance()
    return HeldOutScore(len(losses), right, sum(losses) / len(losses))


@torch.no_grad()
def _probabilities(
    example: Example, adapter: AdapterKey, reader: SampleReader, passes: Passes
) -> dict[str, list[float]]:
    plan = reader.recipe.plan(*reader.read(example))
    step = next(plan)
    while True:
        assert isinstance(step, Ask)
        rows = [row.cpu().numpy() for _, logits in passes.logits(list(step), adapter) for row in logits]
        try:
            step = plan.send(rows)
        except StopIteration as finished:
            return {name: shares.tolist() for name, shares in finished.value.items()}
