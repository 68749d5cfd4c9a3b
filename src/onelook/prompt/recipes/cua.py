"""Cua-S1's prompt: a screen, a goal and up to 26 lettered options."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from string import ascii_uppercase as LETTERS

import numpy as np

from onelook.model.qwen import Logits
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Ask, Mark, Part, Plan, Prompt, Prompter
from onelook.prompt.recipes.common import END, START, THINK, Variant, as_text, check_prompt_count, numbering_images
from onelook.prompt.text import QWEN2_WORDS, QWEN35_WORDS
from onelook.protocol.calibration import option_keys
from onelook.protocol.questions import CuaForm, CuaOption, Noul, Question, Score
from onelook.protocol.request import Request
from onelook.protocol.schema import at

# The words that the adapters were trained on (trycua/cua, MIT licence).
SYSTEM = (
    "You are a one-pass computer-use decision model. You are shown the current state of a screen and a fixed, closed "
    "list of candidate (element, action) options, each given a single letter. Choose exactly one option: the single "
    "best next action to take. Answer with ONLY that option's letter -- no words, no punctuation, no explanation."
)
_OPENING = START, f"system\n{SYSTEM}", END, "\n", START, "user\n", Mark.FIXED
_CLOSING = "Answer with a single letter.", END, "\n", START, "assistant\n", THINK, "\n"


class Cua:
    def __init__(self, prompter: Prompter) -> None:
        if prompter.text.words == QWEN35_WORDS:  # Cua's training split text into words as Qwen2 does
            prompter = Prompter(prompter.tokenizer, prompter.config, prompter.max_tokens, QWEN2_WORDS)
        self.prompter = prompter
        prompter.add_constants([*_OPENING, *_CLOSING])
        self.letters = [prompter.token(letter) for letter in LETTERS]

    def ask(self, request: Request, pictures: Sequence[Picture], variants: Sequence[Variant]) -> Plan[list[Logits]]:
        """Over 26 options are asked in even groups, the heats. Their winners meet in a second round, the final."""
        groups = {name: _even_groups(len(option_keys(question))) for name, question in request.questions.items()}
        check_prompt_count(sum(len(groups[variant.name]) for variant in variants))
        prompts = _Prompts(self, request, pictures)

        def grouped(variant: Variant) -> list[list[str]]:
            lines = variant.arrange(prompts.option_lines(variant.name))
            return [lines[group] for group in groups[variant.name]]

        def first_round() -> Iterator[Prompt]:
            for variant in variants:
                own = grouped(variant)
                yield from (prompts.build(variant.name, lines) for lines in own)
                if len(own) > 1:  # a final that would be too long is refused now, before the model has done any work
                    prompts.build(variant.name, [max(lines, key=len) for lines in own])

        replies = iter((yield Ask(first_round())))
        heats = [[next(replies) for _ in groups[variant.name]] for variant in variants]

        def second_round() -> Iterator[Prompt]:
            for variant, own in zip(variants, heats, strict=True):
                if len(own) > 1:
                    winners = [lines[logits.argmax()] for lines, logits in zip(grouped(variant), own, strict=True)]
                    yield prompts.build(variant.name, winners)

        finals = iter((yield Ask(second_round())) if any(len(own) > 1 for own in heats) else [])
        return [_merge(own, next(finals)) if len(own) > 1 else own[0] for own in heats]


class _Prompts:
    """Builds the prompts of one request. Each text is written and tokenized once, and so is each whole prompt."""

    def __init__(self, cua: Cua, request: Request, pictures: Sequence[Picture]) -> None:
        self._prompter, self._letters = cua.prompter.for_request(), cua.letters
        self._request, self._pictures, self._form = request, pictures, request.cua or CuaForm()
        self._screen = numbering_images(_screen(request, self._form), request)
        self._goals: dict[str, str] = {}
        self._lines: dict[str, list[str]] = {}
        self._built: dict[tuple[str, bool, tuple[str, ...]], Prompt] = {}

    def option_lines(self, name: str) -> list[str]:
        if name not in self._lines:
            lines = _option_lines(self._request.questions[name], self._form.options.get(name, {}))
            self._lines[name] = [numbering_images(line, self._request) for line in lines]
        return self._lines[name]

    def build(self, name: str, lines: Sequence[str]) -> Prompt:
        goal, in_rounds = self._goal(name), len(self.option_lines(name)) > len(LETTERS)
        key = goal, in_rounds, tuple(lines)
        if key not in self._built:
            options = "".join(f"{letter}. {line}\n" for letter, line in zip(LETTERS, lines, strict=False))
            head: list[Part] = [*_OPENING, *self._pictures, goal, self._screen, *[Mark.SHARED] * in_rounds]
            with at("questions", name):
                self._built[key] = self._prompter.build([*head, f"{options}\n", *_CLOSING], self._letters[: len(lines)])
        return self._built[key]

    def _goal(self, name: str) -> str:
        if name not in self._goals:
            instructions = self._request.questions[name].instructions
            goal = f"Goal: {as_text(instructions)}\n\n" if instructions else ""
            self._goals[name] = numbering_images(goal, self._request)
        return self._goals[name]


def _screen(request: Request, form: CuaForm) -> str:
    """All that stands between the goal and the first option."""
    blocks = [f"App: {form.app}\nTask family: {form.task_family}"]
    if request.images:
        blocks.append("The current screenshot is attached.")
    if request.state is not None:
        blocks.append(f"Accessibility tree:\n{as_text(request.state)}")
    return "\n\n".join([*blocks, "Options:\n"])


def _option_lines(question: Question, native: dict[str, CuaOption]) -> list[str]:
    if isinstance(question, Noul):
        criteria = question.criteria or {}
        meanings = {"Yes": criteria.get("true"), "No": criteria.get("false")}
        return [_line(f"{word}: {as_text(meaning)}" if meaning else word) for word, meaning in meanings.items()]
    if isinstance(question, Score):
        return [_line(as_text(level)) for level in question.criteria]
    return [_line(as_text(key if text is None else text), native.get(key)) for key, text in question.criteria.items()]


def _line(description: str, native: CuaOption | None = None) -> str:
    if native is None:
        return f"Decision {json.dumps(description, ensure_ascii=False)} -> select"
    line = f'{native.role} "{description if native.label is None else native.label}" -> {native.action}'
    return f"{line} (with entity '{native.entity_id}')" if native.action == "fill" and native.entity_id else line


def _even_groups(options: int) -> list[slice]:
    """As few groups as the letters allow. Where they cannot be equal, the first ones have one option more."""
    count = -(-options // len(LETTERS))
    sizes = (options // count + (number < options % count) for number in range(count))
    return [slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def _merge(heats: list[Logits], final: Logits) -> Logits:
    """Each option keeps its distance from its group's winner, and the winners stand as they did in the final."""
    return np.concatenate([logits - logits.max() + won for logits, won in zip(heats, final, strict=True)])
