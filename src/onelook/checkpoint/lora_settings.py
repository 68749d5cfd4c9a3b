"""`adapter_config.json`: which modules a PEFT adapter changes, and with what rank and scale."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StrictBool

from onelook.checkpoint.config import Index, Size
from onelook.checkpoint.faults import refuse
from onelook.checkpoint.files import read_json, typed
from onelook.checkpoint.inventory import HEAD

SETTINGS = "adapter_config.json"
MERGE = "merge the adapter into its base with PEFT, and load the result"
UNTIE_AND_MERGE = f"give a tied base its own copy of lm_head (tie_word_embeddings false), {MERGE}"
_CHANGE_TABLES = ("modules_to_save", "trainable_token_indices")
_Alpha = Annotated[float, Field(strict=True, allow_inf_nan=False)]

# These settings describe the adapter or matter only in training. Any setting that is not here, is not computed and is
# switched on gets refused, so that a newer PEFT's variants cannot pass for plain LoRA.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode",
    "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "ensure_weight_tying",
    "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config",
    "fan_in_fan_out",  # PEFT switches it off for linear layers
}  # fmt: skip
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_REASONS = {
    "peft_type": "only LoRA adapters are supported",
    "bias": "trained biases are not supported",
    "lora_bias": "trained biases are not supported",
    "use_dora": "DoRA is not supported",
    "init_lora_weights": "such a start (PiSSA, OLoRA, LoftQ and the like) changes the base weights too",
    "modules_to_save": "replacing whole modules is not supported",
}


@dataclasses.dataclass(frozen=True)
class LoraSettings:
    """Methods take a module's full name in the model that the adapter was made on, as PEFT's patterns do."""

    r: Size
    lora_alpha: _Alpha
    target_modules: str | list[str]
    exclude_modules: str | list[str] | None = None
    layers_to_transform: Index | list[Index] | None = None
    layers_pattern: str | list[str] | None = None
    rank_pattern: dict[str, Size] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    use_rslora: StrictBool = False

    def adapts(self, module: str) -> bool:
        if self.exclude_modules and _selects(self.exclude_modules, module):
            return False
        if self.target_modules == "all-linear":
            return module != HEAD
        if isinstance(self.target_modules, str):
            return _selects(self.target_modules, module)
        return module in self.target_modules or (_selects(self.target_modules, module) and self._in_layers(module))

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern or {}, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _first_match(self.alpha_pattern or {}, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _in_layers(self, module: str) -> bool:
        if not (layers := _listed(self.layers_to_transform)):
            return True
        parents = _listed(self.layers_pattern or r"[^.]+")
        matches = (re.search(rf"(?:^|\.)(?:{parent})\.(?P<number>\d+)\.", module) for parent in parents)
        return next((int(match["number"]) in layers for match in matches if match), False)


def read_settings(folder: Path) -> LoraSettings:
    raw = read_json(folder, SETTINGS)
    refuse(folder / SETTINGS, list(_unsupported(raw)))
    return typed(LoraSettings, raw, folder / SETTINGS)


def _unsupported(raw: dict[str, Any]) -> Iterator[str]:
    known = _HARMLESS | {field.name for field in dataclasses.fields(LoraSettings)}
    for name, value in raw.items():
        if name not in known and value not in _ALLOWED.get(name, (None, False, [], {})):
            reason = _REASONS.get(name, "this setting is not supported")
            yield f"{name} is {value!r}: {reason}; {UNTIE_AND_MERGE if name in _CHANGE_TABLES else MERGE}"


def _listed[T](value: T | list[T] | None) -> list[T]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _selects(choice: str | list[str], module: str) -> bool:
    """A string is a regular expression for the whole name; a list holds its possible endings."""
    if isinstance(choice, str):
        return re.fullmatch(choice, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in choice)


def _first_match[T](patterns: Mapping[str, T], module: str, default: T) -> T:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(?:.*\.)?(?:{key})", module)), default)
