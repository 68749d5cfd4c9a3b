"""A checkpoint's Jinja chat template: where it is kept, and how it is rendered."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from onelook.checkpoint.files import read_optional_json, read_text
from onelook.protocol.errors import CheckpointError, RequestError

if TYPE_CHECKING:
    from jinja2 import Template

TEMPLATE = "chat_template.jinja"
# Transformers' {% generation %} blocks mark the tokens to train on. They print nothing of their own, as {% with %}.
_TRAINING_TAGS = re.compile(r"(?<={%)([-+]?\s*(?:end)?)generation(?=\s*[-+]?%})")
# For each recipe: whether its prompt has a system turn, and whether it leaves the reply's <think> block open.
_RECIPE_FRAMES = {"cua": (True, True), "onejev": (True, False), "stock": (False, False)}


@dataclass(frozen=True)
class TemplateFile:
    path: Path
    text: str

    def check_recipe(self, recipe: str) -> None:
        """Recipes write their turns themselves. A model trained on other turns would answer them badly."""
        has_system, think = _RECIPE_FRAMES[recipe]
        messages = [{"role": role, "content": role.upper()} for role in ["system"] * has_system + ["user"]]
        turns = "".join("<|im_start|>{role}\n{content}<|im_end|>\n".format_map(message) for message in messages)
        wanted = f"{turns}<|im_start|>assistant\n<think>\n" + ("" if think else "\n</think>\n\n")
        try:
            rendered = render_chat(self.text, messages, think)
        except (CheckpointError, RequestError) as error:
            raise CheckpointError(f"{self.path}: {error}") from None
        if rendered != wanted:
            raise CheckpointError(
                f"the adapter's chat template in {self.path} writes {rendered[:400]!r} where the {recipe} recipe "
                f"writes {wanted!r}: choose the --recipe that it was trained on, or remove the template if it was "
                "trained on this one"
            )


def read_template(folder: Path) -> TemplateFile | None:
    """The template in its own file, or in one of the two JSON files where older versions of Transformers kept it."""
    if os.path.lexists(folder / TEMPLATE):
        return TemplateFile(folder / TEMPLATE, read_text(folder, TEMPLATE))
    for name in "chat_template.json", "tokenizer_config.json":
        template = read_optional_json(folder, name).get("chat_template")
        if isinstance(template, list):
            named = [entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default"]
            template = named[0].get("template") if named else None
        if template and isinstance(template, str):
            return TemplateFile(folder / name, template)
    return None


def render_chat(template: str, messages: Sequence[Mapping[str, Any]], think: bool) -> str:
    """The prompt for the assistant's next turn, as Transformers' `apply_chat_template` writes it."""
    from jinja2 import TemplateError

    try:
        return _compiled(template).render(messages=messages, add_generation_prompt=True, enable_thinking=think)
    except RequestError:
        raise
    except (TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"the model's chat template failed: {error}") from None


@lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals["raise_exception"] = _refuse_messages
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    return sandbox.from_string(_TRAINING_TAGS.sub(r"\1with", template))


def _refuse_messages(reason: str) -> NoReturn:
    raise RequestError(f"the chat template refuses them: {reason}", ("messages",))
