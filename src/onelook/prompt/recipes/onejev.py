"""OneJev's prompt: a tagged state with its images in place, then one question with lettered options."""

import json
from collections.abc import Sequence
from itertools import groupby
from string import ascii_uppercase as LETTERS

from onelook.model.qwen import Logits
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Mark, Part, Plan, Prompt, Prompter
from onelook.prompt.recipes.common import END, REPLY_AT_ONCE, START, LetterPairs, Variant, ask_each, numbering_images
from onelook.protocol.questions import Noul, Question, Score
from onelook.protocol.request import Request

# The words that the models were trained on (OmniJev/OneJev).
SYSTEM = (
    "Apply the question to the state. Choose exactly one of the listed options. "
    "Respond with only its uppercase letter, with no explanation or reasoning."
)
_UNASKED = {
    "choice": "Which option applies to the state?",
    "score": "Which level describes the state?",
    "noul": "Is the statement true, or is the answer to the question yes?",
}
_TRUE, _FALSE = "the statement is true / the answer is yes", "the statement is false / the answer is no"
_OPENING = START, f"system\n{SYSTEM}", END, "\n", START, "user\n", Mark.FIXED


class OneJev:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter, self._pairs = prompter, LetterPairs(prompter)
        prompter.add_constants([*_OPENING, *REPLY_AT_ONCE])

    def ask(self, request: Request, pictures: Sequence[Picture], variants: Sequence[Variant]) -> Plan[list[Logits]]:
        prompter = self.prompter.for_request()
        head: list[Part] = [*_OPENING, *_state(request, pictures), "</state>\n\n", Mark.SHARED]
        prompter.build(head, [])  # a state that is too long is no question's fault

        def prompt(variant: Variant) -> Prompt:
            options = variant.arrange(_options(variant.question))
            labels = [*LETTERS[: len(options)], *self._pairs.first(len(options) - len(LETTERS))]
            texts = [numbering_images(text, request) for text in _ask(variant.question, labels, options)]
            return prompter.build([*head, *texts, *REPLY_AT_ONCE], [*map(prompter.token, labels)])

        return ask_each(variants, prompt)


def _state(request: Request, pictures: Sequence[Picture]) -> list[Part]:
    """Each image stands where the state first mentions it, or else at the start."""
    rest = request.state if isinstance(request.state, str) else _text(request.state)
    unplaced = {attachment.reference: picture for attachment, picture in zip(request.images, pictures, strict=True)}
    parts: list[Part] = []
    for reference in sorted((reference for reference in unplaced if reference in rest), key=rest.index):
        before, _, rest = rest.partition(reference)
        parts += [numbering_images(before, request), unplaced.pop(reference)]
    parts = ["<state>\n", *unplaced.values(), *parts, numbering_images(rest, request), "\n"]
    # Joined once here, the text is the same object in every prompt, which makes finding its tokens free.
    runs = [(is_text, [*run]) for is_text, run in groupby(parts, key=lambda part: isinstance(part, str))]
    return [part for is_text, run in runs for part in (["".join(map(str, run))] if is_text else run)]


def _options(question: Question) -> list[str]:
    if isinstance(question, Noul):
        given = {key: meaning for key, meaning in (question.criteria or {}).items() if meaning is not None}
        meanings = {"yes": given.get("true", _TRUE), "no": given.get("false", _FALSE)}
    elif isinstance(question, Score):
        meanings = {f"level {number}": level for number, level in enumerate(question.criteria)}
    else:
        meanings = question.criteria
    return [f"{name}: {_text(meaning)}" if _text(meaning) else name for name, meaning in meanings.items()]


def _ask(question: Question, labels: list[str], options: list[str]) -> tuple[str, str]:
    """The question, which all its orders share, and then its options."""
    heading = "Rate the state" if isinstance(question, Score) else "Question"
    lines = "".join(f"{label}. {option}\n" for label, option in zip(labels, options, strict=True))
    ending = f"Answer with one {'label' if len(labels) > len(LETTERS) else 'letter'}: {', '.join(labels)}."
    return f"{heading}: {_text(question.instructions) or _UNASKED[question.type]}\n\n", f"Options:\n{lines}\n{ending}"


def _text(content: object) -> str:
    if isinstance(content, str | None):
        return (content or "").strip()
    return json.dumps(content, ensure_ascii=False, indent=2)
