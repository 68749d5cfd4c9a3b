"""Temperature and bias scaling: `softmax(log(p) / temperature + bias)`, fitted to labels by their log loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onelook.batches.labels import Label
from onelook.measure.metrics import Flags, Floats

Indices = NDArray[np.intp]

# Normal priors, as standard deviations. Answers that are all right would otherwise drive parameters to infinity.
_LOG_TEMPERATURE_PRIOR, _BIAS_PRIOR = 1.0, 2.0
_LARGEST_LOG_TEMPERATURE = math.log(100)


@dataclass(frozen=True)
class Parameters:
    temperature: float
    biases: Floats


class AnswerScores(NamedTuple):
    """For each answer: its log loss, the probability of its likeliest outcome, and 1 if that is right or else 0."""

    log_loss: Floats
    probability: Floats
    right: Floats


class LabelledLogits:
    """Answers with any numbers of outcomes, laid end to end, so that the loss is a few array operations.

    Each outcome has an index into the vector of biases. Answers to the same question share those indices.
    """

    def __init__(self, probabilities: Sequence[Sequence[float]], labels: Sequence[Label], biases: Indices) -> None:
        self.sizes = np.array([*map(len, probabilities)])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.logits = np.log(np.fromiter(chain.from_iterable(probabilities), np.float64))
        self.bias_indices, self.bias_count = biases, int(biases.max()) + 1
        self.is_right = np.zeros(len(self.logits), bool)
        offsets = np.fromiter(chain.from_iterable(labels), np.intp)
        self.is_right[np.repeat(self.starts, [*map(len, labels)]) + offsets] = True

    def unchanged(self) -> Parameters:
        return Parameters(1, np.zeros(self.bias_count))

    def fit(self, rows: Flags, temperature: bool, biases: Flags, start: Parameters | None = None) -> Parameters:
        """Fit to the answers in `rows`. Only the temperature, if asked for, and the flagged biases are free."""
        from scipy.optimize import minimize

        if not (rows.any() and (temperature or biases.any())):
            return self.unchanged()
        start, count, weights = start or self.unchanged(), rows.sum(), np.repeat(rows, self.sizes)

        def unpack(free: Floats) -> Parameters:
            values = np.zeros(self.bias_count)
            values[biases] = free[1:]
            return Parameters(math.exp(free[0]), values)

        def objective(free: Floats) -> tuple[float, Floats]:
            parameters = unpack(free)
            scaled = self._scaled(parameters)
            (total, shares), (right, right_shares) = self._softmax(scaled), self._softmax(self._only_right(scaled))
            slopes = (shares - right_shares) * weights  # the loss's derivative by each scaled logit
            by_temperature = -(slopes * self.logits).sum() / parameters.temperature
            by_bias = np.bincount(self.bias_indices, slopes, self.bias_count)[biases]
            precisions = np.append(_LOG_TEMPERATURE_PRIOR**-2, np.full(len(by_bias), _BIAS_PRIOR**-2))
            loss = (total - right)[rows].sum() + (precisions * free**2).sum() / 2
            return loss / count, (np.append(by_temperature, by_bias) + precisions * free) / count

        limit = _LARGEST_LOG_TEMPERATURE * temperature
        bounds = [(-limit, limit)] + [(-math.inf, math.inf)] * int(biases.sum())
        first = np.append(math.log(start.temperature), start.biases[biases])
        return unpack(minimize(objective, first, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-7).x)

    def score(self, parameters: Parameters) -> AnswerScores:
        scaled = self._scaled(parameters)
        total, shares = self._softmax(scaled)
        top = np.maximum.reduceat(shares, self.starts)
        places = np.where(shares == np.repeat(top, self.sizes), np.arange(len(shares)), len(shares))
        likeliest = np.minimum.reduceat(places, self.starts)
        losses = total - self._softmax(self._only_right(scaled))[0]
        return AnswerScores(losses, top, self.is_right[likeliest].astype(np.float64))

    def _scaled(self, parameters: Parameters) -> Floats:
        return self.logits / parameters.temperature + parameters.biases[self.bias_indices]

    def _only_right(self, scaled: Floats) -> Floats:
        return np.where(self.is_right, scaled, -np.inf)

    def _softmax(self, scaled: Floats) -> tuple[Floats, Floats]:
        """Each answer's log-sum-exp, and each outcome's share of its answer."""
        top = np.maximum.reduceat(scaled, self.starts)
        weights = np.exp(scaled - np.repeat(top, self.sizes))
        totals = np.add.reduceat(weights, self.starts)
        return top + np.log(totals), weights / np.repeat(totals, self.sizes)
