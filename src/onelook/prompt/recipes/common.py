"""What the wordings of all recipes are made of."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from string import ascii_uppercase
from typing import NamedTuple, Protocol

from onelook.model.qwen import Logits
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Ask, Control, Plan, Prompt, Prompter
from onelook.protocol.errors import RequestError
from onelook.protocol.limits import MAX_OPTIONS, MAX_PROMPTS
from onelook.protocol.questions import Question
from onelook.protocol.request import Request
from onelook.protocol.schema import at

START, END, THINK = Control("<|im_start|>"), Control("<|im_end|>"), Control("<think>")
REPLY_AT_ONCE = END, "\n", START, "assistant\n", THINK, "\n\n", Control("</think>"), "\n\n"
"""Ends the user's turn and opens the reply, with thinking off."""


class Variant(NamedTuple):
    """A question with its options in one order: starting from option number `shift`, and going round."""

    name: str
    question: Question
    shift: int

    def arrange[T](self, options: Sequence[T]) -> list[T]:
        """One item for each option, taken from the question's order into this variant's."""
        return [*options[self.shift :], *options[: self.shift]]


class Wording(Protocol):
    """The part of a recipe that differs between models."""

    def ask(self, request: Request, pictures: Sequence[Picture], variants: Sequence[Variant]) -> Plan[list[Logits]]:
        """For each variant, a logit for each option in the order in which that variant shows them."""


def ask_each(variants: Sequence[Variant], prompt: Callable[[Variant], Prompt]) -> Plan[list[Logits]]:
    """One round, with one prompt for each variant."""

    def prompts() -> Iterator[Prompt]:
        for variant in variants:
            with at("questions", variant.name):
                built = prompt(variant)
            yield built

    return (yield Ask(prompts()))


def check_prompt_count(count: int) -> None:
    if count > MAX_PROMPTS:
        raise RequestError(f"the request makes {count:,} prompts, over the limit of {MAX_PROMPTS:,}: use fewer orders")


class LetterPairs:
    """Labels beyond the alphabet: the pairs from AA on that are one token each."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._found: list[str] | None = None

    def first(self, count: int) -> list[str]:
        if count <= 0:
            return []
        if self._found is None:
            pairs = (first + second for first, second in product(ascii_uppercase, repeat=2))
            self._found = [pair for pair in pairs if len(self._prompter.encode(pair)) == 1][:MAX_OPTIONS]
        if len(self._found) < count:
            raise RequestError("the model's vocabulary has too few labels for so many options")
        return self._found[:count]


def numbering_images(text: str, request: Request) -> str:
    """Write `[image 1]` and so on for the references, which are random and must never change an answer."""
    for number, attachment in enumerate(request.images, start=1):
        text = text.replace(attachment.reference, f"[image {number}]")
    return text


def as_text(content: object) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
