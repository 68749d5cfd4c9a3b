"""What recipes have in common."""

import json
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from onelook.prompt.images import Picture
from onelook.prompt.prompts import Control, Plan
from onelook.protocol.request import Request

Probabilities = NDArray[np.float64]
START, END, THINK = Control("<|im_start|>"), Control("<|im_end|>"), Control("<think>")


class Recipe(Protocol):
    def plan(self, request: Request, pictures: Sequence[Picture]) -> Plan[dict[str, Probabilities]]:
        """For each question, a probability for each option or level; a noul's are yes, then no.

        `pictures` are the request's images, in order. Yield the first round's prompts lazily, so that a request over
        the limits is refused before the rest is tokenized.
        """


def as_text(content: object) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def softmax(logits: NDArray[np.floating]) -> Probabilities:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    result: Probabilities = weights / weights.sum()
    return result
