"""Chooses the next token. Qwen has 248,320 of them, so nothing here sorts or accumulates them all needlessly."""

import numpy as np
from numpy.typing import NDArray

from onelook.model.qwen import Logits
from onelook.protocol.chat import Sampling
from onelook.protocol.errors import ModelError

_COLDEST = 1e-5
"""A lower temperature counts as 0."""
_BLOCK = 512

Weights = NDArray[np.float32]


class Sampler:
    """Each has its own random numbers, so a seed gives the same ones whatever else is running."""

    def __init__(self, sampling: Sampling) -> None:
        self._temperature, self._top_p = sampling.temperature, sampling.top_p
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)

    def __call__(self, logits: Logits) -> int:
        likeliest = int(logits.argmax())  # or the first NaN
        if not np.isfinite(logits[likeliest]):
            raise ModelError("the model's logits are not finite numbers; try the float32 precision")
        if self._temperature < _COLDEST:
            return likeliest
        weights = logits - logits[likeliest]
        weights /= self._temperature
        np.exp(weights, out=weights)
        if self._top_p < 1:
            weights *= weights >= _least_in_nucleus(weights, self._top_p)
        start = _BLOCK * self._draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._draw(weights[start : start + _BLOCK])

    def _draw(self, weights: Weights) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted((1 - self._random.random()) * totals[-1]))


def _least_in_nucleus(weights: Weights, top_p: float) -> float:
    """The nucleus is the fewest tokens that hold `top_p` of the weight, and any that tie with the last of them."""
    total = float(weights.sum())
    floor = min(1, (1 - top_p) * total / len(weights))  # all below it together weigh less than what is cut off
    descending = np.sort(weights[weights >= floor])[::-1]
    last = descending.cumsum(dtype=np.float64).searchsorted(top_p * total)
    return float(descending[min(int(last), len(descending) - 1)])
