"""Cua-S1's prompt: a screen, a goal and up to 26 lettered options."""

import json
from collections.abc import Iterator, Sequence
from string import ascii_uppercase as LETTERS

import numpy as np
from tokenizers import Regex, pre_tokenizers

from onelook.model.qwen import Logits
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Mark, Part, Plan, Prompt, Prompter
from onelook.prompt.recipes.common import END, START, THINK, Probabilities, as_text, numbering_images, softmax
from onelook.protocol.questions import CuaForm, CuaOption, Noul, Question, Score
from onelook.protocol.request import Request
from onelook.protocol.schema import at

# The words that the adapters were trained on (trycua/cua, MIT licence).
SYSTEM = (
    "You are a one-pass computer-use decision model. You are shown the current state of a screen and a fixed, closed "
    "list of candidate (element, action) options, each given a single letter. Choose exactly one option: the single "
    "best next action to take. Answer with ONLY that option's letter -- no words, no punctuation, no explanation."
)
# Cua splits text as Qwen2 does. Qwen3.5's own pattern differs in keeping combining marks with their letters.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35_LETTERS = rb"[\\p{L}\\p{M}]+"


class Cua:
    def __init__(self, prompter: Prompter) -> None:
        own = prompter.tokenizer.pre_tokenizer
        if own is not None and _QWEN35_LETTERS in own.__getstate__():
            words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), behavior="isolated")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            prompter = prompter.splitting_by(pre_tokenizers.Sequence([words, to_bytes]))
        self.prompter = prompter
        self.letters = [prompter.token(letter) for letter in LETTERS]

    def plan(self, request: Request, pictures: Sequence[Picture]) -> Plan[dict[str, Probabilities]]:
        """More options than letters go in even groups, whose winners meet in a final."""
        form = request.cua or CuaForm()
        groups = {
            name: _even_groups(_option_lines(question, form.options.get(name, {})))
            for name, question in request.questions.items()
        }
        screen = _screen(request, form)

        def prompt(name: str, lines: Sequence[str]) -> Prompt:
            with at("questions", name):
                parts = _parts(request, name, screen, lines, pictures, in_rounds=len(groups[name]) > 1)
                return self.prompter.build(parts, self.letters[: len(lines)])

        def first_round() -> Iterator[Prompt]:
            for name, own in groups.items():
                if len(own) > 1:
                    prompt(name, [max(lines, key=len) for lines in own])  # refuses a final that would be too long
                yield from (prompt(name, lines) for lines in own)

        replies = iter((yield first_round()))
        heats = {name: [next(replies) for _ in own] for name, own in groups.items()}
        winners = {
            name: [lines[logits.argmax()] for lines, logits in zip(own, heats[name], strict=True)]
            for name, own in groups.items()
            if len(own) > 1
        }
        finals = (yield [prompt(name, lines) for name, lines in winners.items()]) if winners else []
        merged = {name: _merge(heats[name], final) for name, final in zip(winners, finals, strict=True)}
        return {name: softmax(merged.get(name, heats[name][0])) for name in groups}


def _screen(request: Request, form: CuaForm) -> str:
    blocks = [f"App: {form.app}\nTask family: {form.task_family}"]
    if request.images:
        blocks.append("The current screenshot is attached.")
    if request.state is not None:
        blocks.append(f"Accessibility tree:\n{as_text(request.state)}")
    return "\n\n".join(blocks)


def _parts(
    request: Request, name: str, screen: str, lines: Sequence[str], pictures: Sequence[Picture], in_rounds: bool
) -> list[Part]:
    instructions = request.questions[name].instructions
    head = (f"Goal: {as_text(instructions)}\n\n" if instructions else "") + f"{screen}\n\nOptions:\n"
    options = "".join(f"{letter}. {line}\n" for letter, line in zip(LETTERS, lines, strict=False))
    head, options = numbering_images(head, request), numbering_images(options, request)
    return [
        *(START, f"system\n{SYSTEM}", END, "\n", START, "user\n", Mark.FIXED),
        *pictures,
        *([head, Mark.SHARED] if in_rounds else [head]),
        *(f"{options}\nAnswer with a single letter.", END, "\n", START, "assistant\n", THINK, "\n"),
    ]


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


def _even_groups(lines: list[str]) -> list[list[str]]:
    count = -(-len(lines) // len(LETTERS))
    return [[lines[i] for i in group] for group in np.array_split(range(len(lines)), count)]


def _merge(heats: list[Logits], final: Logits) -> Logits:
    """Each option keeps its distance from its group's winner, and the winners stand as they did in the final."""
    return np.concatenate([logits - logits.max() + won for logits, won in zip(heats, final, strict=True)])
