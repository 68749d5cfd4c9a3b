"""Cua-S1's prompt, written apart from onelook's recipe so that each checks the other.

It imports only the standard library, because the peers' environments use it too.
"""

import base64
import json
import string
from collections.abc import Mapping
from typing import Any

# The prompt that Cua-S1 was trained with (trycua/cua, MIT).
SYSTEM_PROMPT = (
    "You are a one-pass computer-use decision model. You are shown the current state of a screen and a fixed, closed "
    "list of candidate (element, action) options, each given a single letter. Choose exactly one option: the single "
    "best next action to take. Answer with ONLY that option's letter -- no words, no punctuation, no explanation."
)
LETTERS = string.ascii_uppercase

# `user_turn` again, as the Jinja template that llama.cpp's server fills in.
USER_TURN_TEMPLATE = r"""
{%- macro text(value) %}{{ value if value is string else value | tojson }}{% endmacro %}
{%- for image in images %}{{ image }}{% endfor %}
{%- if instructions %}{{ 'Goal: ' + text(instructions) + '\n\n' }}{% endif %}
{{- 'App: Cua Driver\nTask family: closed-candidate decision\n\n' }}
{{- 'The current screenshot is attached.' if images else 'Accessibility tree:\n' + text(state) }}
{{- '\n\nOptions:\n' }}
{%- for option in options %}
    {%- set label = text(option.key if option.description is none else option.description) %}
    {{- 'ABCDEFGHIJKLMNOPQRSTUVWXYZ'[loop.index0] + '. Decision ' + (label | tojson) + ' -> select\n' }}
{%- endfor %}
{{- '\nAnswer with a single letter.' }}"""


def user_turn(state: Any, question: Mapping[str, Any]) -> str:
    """The user's words for one choice question of a /v1/systemone body."""
    screen = "The current screenshot is attached." if is_screenshot(state) else f"Accessibility tree:\n{_text(state)}"
    turn = f"Goal: {_text(question['instructions'])}\n\n" if question.get("instructions") else ""
    turn += f"App: Cua Driver\nTask family: closed-candidate decision\n\n{screen}\n\nOptions:\n"
    labels = question["criteria"]
    if isinstance(labels, dict):
        labels = [key if description is None else description for key, description in labels.items()]
    for letter, label in zip(LETTERS, labels, strict=False):
        turn += f"{letter}. Decision {json.dumps(_text(label), ensure_ascii=False)} -> select\n"
    return turn + "\nAnswer with a single letter."


def messages(user_text: str, images: int) -> list[dict[str, Any]]:
    """The chat for a chat template: the system prompt, then a turn of images followed by text."""
    turn = [{"type": "image"}] * images + [{"type": "text", "text": user_text}]
    return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": turn}]


def is_screenshot(state: Any) -> bool:
    return isinstance(state, dict) and list(state) == ["image"]


def screenshot_file(state: Mapping[str, str]) -> bytes:
    return base64.b64decode(state["image"].rpartition(",")[2])


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
