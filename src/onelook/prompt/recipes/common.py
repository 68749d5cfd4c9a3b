"""What recipes have in common."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from string import ascii_uppercase
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from onelook.model.qwen import Logits
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Control, Plan, Prompt, Prompter
from onelook.protocol.errors import RequestError
from onelook.protocol.questions import Question
from onelook.protocol.request import Request
from onelook.protocol.schema import at

Probabilities = NDArray[np.float64]
START, END, THINK = Control("<|im_start|>"), Control("<|im_end|>"), Control("<think>")
REPLY_AT_ONCE = END, "\n", START, "assistant\n", THINK, "\n\n", Control("</think>"), "\n\n"
"""Ends the user's turn and opens the reply, with thinking off."""


class Recipe(Protocol):
    def plan(self, request: Request, pictures: Sequence[Picture]) -> Plan[dict[str, Probabilities]]:
        """For each question, a probability for each option or level; a noul's are yes, then no.

        `pictures` are the request's images, in order. Yield the first round's prompts lazily, so that a request over
        the limits is refused before the rest is tokenized.
        """


def ask_each(request: Request, prompt: Callable[[Question], Prompt]) -> Plan[dict[str, Logits]]:
    """One round, with one prompt for each question."""

    def prompts() -> Iterator[Prompt]:
        for name, question in request.questions.items():
            with at("questions", name):
                built = prompt(question)
            yield built

    return dict(zip(request.questions, (yield prompts()), strict=True))


def letter_pairs(prompter: Prompter, count: int) -> list[str]:
    """Labels beyond the alphabet: the first pairs from AA on that are one token each."""
    pairs = (first + second for first, second in product(ascii_uppercase, repeat=2))
    found = list(islice((pair for pair in pairs if len(prompter.encode(pair)) == 1), count))
    if len(found) < count:
        raise RequestError("the model's vocabulary has too few labels for so many options")
    return found


def numbering_images(text: str, request: Request) -> str:
    """References are random, and must never change an answer."""
    for number, attachment in enumerate(request.images, start=1):
        text = text.replace(attachment.reference, f"[image {number}]")
    return text


def as_text(content: object) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def softmax(logits: NDArray[np.floating]) -> Probabilities:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    result: Probabilities = weights / weights.sum()
    return result
