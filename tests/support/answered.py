"""Labelled answers made from given or simulated probabilities."""

from pathlib import Path

import numpy as np

from onelook.batches.identity import ModelIdentity
from onelook.batches.labels import read_expected
from onelook.measure.dataset import Example, Examples
from onelook.protocol.answers import answer


def answered(questions, rows, subject=lambda number: number, calibration=None):
    """Each row is the `expected` of a line, and its probabilities by question id."""
    examples = [
        Example(
            id=number,
            line=number,
            place=f"line {number}",
            key=f"{number}.{subject(number)}",
            questions=questions,
            labels=read_expected(expected, questions),
            answers={name: answer(questions[name], list(own)) for name, own in shares.items()},
            request=None,
        )
        for number, (expected, shares) in enumerate(rows, 1)
    ]
    model = ModelIdentity(name="m", fingerprint="f", model_fingerprint="w", calibration=calibration)
    return Examples(Path("in.jsonl"), examples, count=len(examples), model=model)


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def simulate(random, count, options, temperature, biases=0):
    """Probabilities that `temperature` and `biases` calibrate exactly, and the outcomes drawn from the true ones."""
    logits = random.normal(0, 2, (count, options))
    truth = (logits + random.gumbel(size=logits.shape)).argmax(1)
    return softmax((logits - biases) * temperature), truth
