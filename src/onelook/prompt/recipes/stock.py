"""Qwen3.5 as it was published, asked in SGLang's words. The state comes first, so all questions share it."""

import json
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from onelook.model.qwen import Logits
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Mark, Part, Plan, Prompt, Prompter
from onelook.prompt.recipes.common import REPLY_AT_ONCE, START, LetterPairs, Variant, ask_each, numbering_images
from onelook.protocol.questions import Noul, Score
from onelook.protocol.request import Request


class Stock:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter, self._pairs = prompter, LetterPairs(prompter)

    def ask(self, request: Request, pictures: Sequence[Picture], variants: Sequence[Variant]) -> Plan[list[Logits]]:
        prompter = self.prompter.for_request()
        state = numbering_images(f"{_text(request.state)}\n\n", request)
        head: list[Part] = [START, "user\n", *pictures, state if pictures else state.lstrip(), Mark.SHARED]
        prompter.build(head, [])  # a state that is too long is no question's fault

        def prompt(variant: Variant) -> Prompt:
            labels, (first, *others) = self._lines(variant)
            lines = [numbering_images(text, request) for text in (first and f"{first}\n", "\n".join(others))]
            return prompter.build([*head, *lines, *REPLY_AT_ONCE], [*map(prompter.token, labels)])

        return ask_each(variants, prompt)

    def _lines(self, variant: Variant) -> tuple[Sequence[str], list[str]]:
        """The answers' labels, and the lines after the state. The first is empty if there is nothing to say in it."""
        question = variant.question
        asked = _text(question.instructions) if question.instructions else ""
        asked = f" {asked}" if asked.strip() else ""
        if isinstance(question, Noul):
            criteria = question.criteria or {}
            meanings = dict(
                variant.arrange([("yes", _text(criteria.get("true"))), ("no", _text(criteria.get("false")))])
            )
            lines = [f"{word}: {meaning}" for word, meaning in meanings.items() if meaning]
            return list(meanings), [
                f"Is the following true?{asked}",
                *lines,
                f"Answer with {' or '.join(meanings)} only.",
            ]
        count, first = len(question.criteria), asked and f"Question:{asked}"
        if isinstance(question, Score):
            lines = [f"{number}: {_text(level)}" for number, level in enumerate(question.criteria)]
            return [*map(str, range(count))], [first, *lines, "Answer with the number of one level only."]
        labels = LETTERS[:count] if count <= len(LETTERS) else self._pairs.first(count)
        lines = [
            f"{label}: {name} - {_text(meaning)}" if _text(meaning) else f"{label}: {name}"
            for label, (name, meaning) in zip(labels, variant.arrange([*question.criteria.items()]), strict=True)
        ]
        return labels, [first, *lines, "Answer with the letter of one option only."]


def _text(content: object) -> str:
    if isinstance(content, str | None):
        return content or ""
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))
