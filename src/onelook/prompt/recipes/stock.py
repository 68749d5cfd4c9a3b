"""Qwen3.5 as it was published, asked in SGLang's words. The state comes first, so all questions share it."""

import json
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from onelook.prompt.images import Picture
from onelook.prompt.prompts import Mark, Plan, Prompt, Prompter
from onelook.prompt.recipes.common import (
    REPLY_AT_ONCE,
    START,
    Probabilities,
    ask_each,
    letter_pairs,
    numbering_images,
    softmax,
)
from onelook.protocol.questions import Noul, Question, Score
from onelook.protocol.request import Request


class Stock:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter

    def plan(self, request: Request, pictures: Sequence[Picture]) -> Plan[dict[str, Probabilities]]:
        state = numbering_images(f"{_text(request.state)}\n\n", request)
        head = self.prompter.build([START, "user\n", *pictures, state if pictures else state.lstrip(), Mark.SHARED], [])

        def prompt(question: Question) -> Prompt:
            labels, lines = self._ask(question)
            text = numbering_images("\n".join(filter(None, lines)), request)
            return self.prompter.build([text, *REPLY_AT_ONCE], [*map(self.prompter.token, labels)], after=head)

        logits = yield from ask_each(request, prompt)
        return {name: softmax(row) for name, row in logits.items()}

    def _ask(self, question: Question) -> tuple[Sequence[str], list[str]]:
        """The answers' labels, and the lines after the state. An empty line is left out."""
        asked = _text(question.instructions) if question.instructions else ""
        asked = f" {asked}" if asked.strip() else ""
        if isinstance(question, Noul):
            criteria = question.criteria or {}
            meanings = {"yes": _text(criteria.get("true")), "no": _text(criteria.get("false"))}
            lines = [f"{word}: {meaning}" for word, meaning in meanings.items() if meaning]
            return list(meanings), [f"Is the following true?{asked}", *lines, "Answer with yes or no only."]
        count, first = len(question.criteria), asked and f"Question:{asked}"
        if isinstance(question, Score):
            lines = [f"{number}: {_text(level)}" for number, level in enumerate(question.criteria)]
            return [*map(str, range(count))], [first, *lines, "Answer with the number of one level only."]
        labels = LETTERS[:count] if count <= len(LETTERS) else letter_pairs(self.prompter, count)
        lines = [
            f"{label}: {name} - {_text(meaning)}" if _text(meaning) else f"{label}: {name}"
            for label, (name, meaning) in zip(labels, question.criteria.items(), strict=True)
        ]
        return labels, [first, *lines, "Answer with the letter of one option only."]


def _text(content: object) -> str:
    if isinstance(content, str | None):
        return content or ""
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))
