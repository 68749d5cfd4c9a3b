"""Chooses the next token. Qwen has 248,320 of them, so nothing here sorts or accumulates them all needlessly."""

from collections import Counter

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onelook.model.qwen import Logits
from onelook.protocol.chat import Sampling
from onelook.protocol.errors import ModelError

_COLDEST = 1e-5
"""A lower temperature counts as 0."""
_BLOCK = 512
"""A draw first picks a block of this many tokens by its summed weight, and then a token within that block."""

TokenWeights = NDArray[np.float32]


class Sampler:
    """Chooses the tokens of one generation, with random numbers of its own, so a seed holds whatever else is running.

    The steps come in the order of Transformers: penalties, temperature, `top_k`, `top_p`, `min_p`.
    """

    def __init__(self, sampling: Sampling, prompt_ids: ArrayLike = ()) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._in_prompt = np.unique(np.asarray(prompt_ids if sampling.repetition_penalty != 1 else (), np.int64))
        self._generated: Counter[int] = Counter()

    def __call__(self, logits: Logits) -> int:
        logits = self._penalize(logits)
        token = int(logits.argmax())  # `argmax` finds a NaN if there is one
        if not np.isfinite(logits[token]):
            raise ModelError("the model's logits are not finite numbers; try the float32 precision")
        if self._sampling.temperature >= _COLDEST:
            weights = self._weights(logits - logits[token])
            start = _BLOCK * self._draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
            token = start + self._draw(weights[start : start + _BLOCK])
        self._generated[token] += 1
        return token

    def _penalize(self, logits: Logits) -> Logits:
        """The repetition penalty counts the prompt too, as in Transformers. OpenAI's two count only the reply."""
        sampling = self._sampling
        if (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) == (1, 0, 0):
            return logits
        logits = logits.copy()  # identical requests may be handed the same array
        generated = np.fromiter(self._generated, np.int64)
        seen = np.concatenate([self._in_prompt, generated])
        scores = logits[seen]
        logits[seen] = np.where(scores < 0, scores * sampling.repetition_penalty, scores / sampling.repetition_penalty)
        counts = np.fromiter(self._generated.values(), np.float32)
        logits[generated] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return logits

    def _weights(self, shifted: Logits) -> TokenWeights:
        """Turn logits whose largest is 0 into each token's probability relative to the likeliest's, in place."""
        sampling, weights = self._sampling, shifted
        weights /= sampling.temperature
        np.exp(weights, out=weights)
        if 0 < sampling.top_k < len(weights):
            weights *= weights >= np.partition(weights, -sampling.top_k)[-sampling.top_k]
        if sampling.top_p < 1:
            weights *= weights >= _least_in_nucleus(weights, sampling.top_p)
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        return weights

    def _draw(self, weights: TokenWeights) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted((1 - self._random.random()) * totals[-1]))


def _least_in_nucleus(weights: TokenWeights, top_p: float) -> float:
    """The nucleus is the fewest tokens that hold `top_p` of the weight, and any that tie with the last of them."""
    total = float(weights.sum())
    floor = min(1, (1 - top_p) * total / len(weights))  # all below it together weigh less than what is cut off
    descending = np.sort(weights[weights >= floor])[::-1]
    last = descending.cumsum(dtype=np.float64).searchsorted(top_p * total)
    return float(descending[min(int(last), len(descending) - 1)])
