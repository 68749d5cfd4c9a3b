"""OneJev's prompt: a tagged state with its images in place, then one question with lettered options."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase as LETTERS
from typing import Annotated

from pydantic import Field

from onelook.checkpoint import Checkpoint
from onelook.checkpoint.files import read_optional_json, typed
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Mark, Part, Plan, Prompt, Prompter
from onelook.prompt.recipes.common import (
    END,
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
_CALIBRATION = "calibration.json"


@dataclass(frozen=True)
class _Calibration:
    temperatures: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = field(default_factory=dict)


class OneJev:
    def __init__(self, prompter: Prompter, checkpoint: Checkpoint) -> None:
        self.prompter = prompter
        folder = checkpoint.sources[-1].folder  # an adapter would void its base's calibration
        calibration = typed(_Calibration, read_optional_json(folder, _CALIBRATION), folder / _CALIBRATION)
        self.temperatures = calibration.temperatures

    def plan(self, request: Request, pictures: Sequence[Picture]) -> Plan[dict[str, Probabilities]]:
        opening = START, f"system\n{SYSTEM}", END, "\n", START, "user\n", Mark.FIXED
        head = self.prompter.build(
            [*opening, "<state>\n", *_state(request, pictures), "\n</state>\n\n", Mark.SHARED], []
        )

        def prompt(question: Question) -> Prompt:
            options = _options(question)
            labels = [*LETTERS[: len(options)], *letter_pairs(self.prompter, max(0, len(options) - len(LETTERS)))]
            text = numbering_images(_ask(question, labels, options), request)
            return self.prompter.build([text, *REPLY_AT_ONCE], [*map(self.prompter.token, labels)], after=head)

        logits = yield from ask_each(request, prompt)
        return {
            name: softmax(row / self._temperature(request.questions[name], len(row))) for name, row in logits.items()
        }

    def _temperature(self, question: Question, options: int) -> float:
        return self.temperatures.get(f"{question.type}:{options}", self.temperatures.get(question.type, 1))


def _state(request: Request, pictures: Sequence[Picture]) -> list[Part]:
    """Each image stands where the state first mentions it, or else at the start."""
    rest = request.state if isinstance(request.state, str) else _text(request.state)
    unplaced = {attachment.reference: picture for attachment, picture in zip(request.images, pictures, strict=True)}
    parts: list[Part] = []
    for reference in sorted((reference for reference in unplaced if reference in rest), key=rest.index):
        before, _, rest = rest.partition(reference)
        parts += [numbering_images(before, request), unplaced.pop(reference)]
    return [*unplaced.values(), *parts, numbering_images(rest, request)]


def _options(question: Question) -> list[str]:
    if isinstance(question, Noul):
        given = {key: meaning for key, meaning in (question.criteria or {}).items() if meaning is not None}
        meanings = {"yes": given.get("true", _TRUE), "no": given.get("false", _FALSE)}
    elif isinstance(question, Score):
        meanings = {f"level {number}": level for number, level in enumerate(question.criteria)}
    else:
        meanings = question.criteria
    return [f"{name}: {_text(meaning)}" if _text(meaning) else name for name, meaning in meanings.items()]


def _ask(question: Question, labels: list[str], options: list[str]) -> str:
    heading = "Rate the state" if isinstance(question, Score) else "Question"
    lines = "".join(f"{label}. {option}\n" for label, option in zip(labels, options, strict=True))
    ending = f"Answer with one {'label' if len(labels) > len(LETTERS) else 'letter'}: {', '.join(labels)}."
    return f"{heading}: {_text(question.instructions) or _UNASKED[question.type]}\n\nOptions:\n{lines}\n{ending}"


def _text(content: object) -> str:
    if isinstance(content, str | None):
        return (content or "").strip()
    return json.dumps(content, ensure_ascii=False, indent=2)
