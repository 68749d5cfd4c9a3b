"""LoRA adapters, kept apart from the base so that one base serves several."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from onelook.checkpoint.faults import refuse
from onelook.checkpoint.files import file_in
from onelook.checkpoint.inventory import (
    HEAD,
    Shapes,
    by_plain_name,
    differences,
    is_visual,
    linear_modules,
    split_prefix,
)
from onelook.checkpoint.lora_settings import MERGE, SETTINGS, UNTIE_AND_MERGE, LoraSettings, read_settings
from onelook.checkpoint.tensor_file import TensorView, read_tensor_file
from onelook.checkpoint.weights import is_needed, refuse_other_formats
from onelook.protocol.errors import CheckpointError

AdapterKey = Literal["text", "multimodal"]
"""Which of a checkpoint's adapters answers: the one for text states, or the one for screenshots."""
ADAPTER_KEYS: tuple[AdapterKey, ...] = ("text", "multimodal")
WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class StoredLora:
    """One module's LoRA as it lies in the adapter's file. It adds `scale · x Aᵀ Bᵀ` to a linear layer's output."""

    a: TensorView
    b: TensorView
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    modules: Mapping[str, StoredLora]

    def tensors(self) -> dict[str, TensorView]:
        pairs = ((_matrix_names(module), (lora.a, lora.b)) for module, lora in self.modules.items())
        return {name: view for names, views in pairs for name, view in zip(names, views, strict=True)}


def adapter_folders(folder: Path) -> dict[AdapterKey | None, Path]:
    """The adapters in a folder: `text/` and `multimodal/` under their keys, or the folder itself under `None`."""
    nested: dict[AdapterKey | None, Path] = {m: folder / m for m in ADAPTER_KEYS if (folder / m).is_dir()}
    if not (folder / SETTINGS).exists():
        return nested if any((path / SETTINGS).exists() for path in nested.values()) else {}
    if any((path / SETTINGS).exists() for path in nested.values()):
        raise CheckpointError(f"{folder} holds an adapter and also text/ or multimodal/; keep one or the other")
    return {None: folder}


def read_loras(
    folder: Path, base: Shapes, weights: Mapping[str, TensorView], vision_only: bool
) -> tuple[dict[str, StoredLora], AdapterKey]:
    """The adapter's modules, and whether its names show that it was made on the text model or on the whole one."""
    settings = read_settings(folder)
    if not (folder / WEIGHTS).exists():
        refuse_other_formats(folder, [path.name for path in folder.iterdir()])
    stored = {_unwrapped(name): view for name, view in read_tensor_file(file_in(folder, WEIGHTS)).items()}
    decoder, tower = _prefixes(list(stored))
    found, faults = by_plain_name((split_prefix(n)[1], view) for n, view in stored.items() if is_needed(n, vision_only))
    faults += _take_out_tables(found, weights)
    linears = linear_modules(base)
    parents = {module: "" if module == HEAD else tower if is_visual(module) else decoder for module in linears}
    full_names = {module: parent + module for module, parent in parents.items() if parent is not None}
    try:
        adapted = {module: name for module, name in full_names.items() if settings.adapts(name)}
        expected = _shapes(settings, adapted, linears)
        scales = {module: settings.scale(name) for module, name in adapted.items()}
    except (re.error, OverflowError, RecursionError) as error:
        pattern = repr(error.pattern) if isinstance(error, re.error) else "a pattern"
        raise CheckpointError(f"{folder / SETTINGS}: {pattern} is not a regular expression: {error}") from None
    refuse(folder, [*_diagnosis(found, expected, base), *faults, *differences(expected, found)])
    if not adapted and not vision_only:
        raise CheckpointError(f"{folder / SETTINGS}: target_modules matches no module of this model")
    loras = {}
    for module, scale in scales.items():
        a, b = _matrix_names(module)
        loras[module] = StoredLora(found[a], found[b], scale)
    return loras, "text" if tower is None else "multimodal"


def _unwrapped(name: str) -> str:
    """Strip the prefix of PEFT's wrapper, and the adapter's name that a raw state dictionary still has."""
    return name.removeprefix("base_model.model.").replace(".default.weight", ".weight")


def _take_out_tables(found: dict[str, TensorView], weights: Mapping[str, TensorView]) -> list[str]:
    """PEFT saves the embeddings and the head beside a LoRA on either. They can go unused if they are the base's."""
    faults = []
    for table in "embed_tokens", HEAD:
        original = weights.get(f"{table}.weight") or weights.get("embed_tokens.weight")
        for name in f"{table}.weight", f"{table}.base_layer.weight":
            if (copy := found.pop(name, None)) and original and not copy.is_copy_of(original):
                faults.append(f"{copy.name!r} differs from the base's, and cannot replace it; {UNTIE_AND_MERGE}")
    return faults


def _matrix_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _prefixes(names: list[str]) -> tuple[str, str | None]:
    """How the names of the decoder and the vision tower begin in the model that the adapter was made on.

    The tower's prefix is `None` if that model had none.
    """
    parts = [split_prefix(name) for name in names]
    decoder = next((prefix for prefix, rest in parts if rest.startswith("layers.")), None)
    tower = next((prefix for prefix, rest in parts if is_visual(rest)), None)
    if decoder is None:
        return ("model.", None) if tower is None else (f"{tower}language_model.", tower)
    if tower is None and "language_model." in decoder:
        tower = decoder.partition("language_model.")[0]
    return decoder, tower


def _shapes(settings: LoraSettings, adapted: dict[str, str], linears: Shapes) -> Shapes:
    shapes: Shapes = {}
    for module, full_name in adapted.items():
        (a, b), (outputs, inputs), rank = _matrix_names(module), linears[module], settings.rank(full_name)
        shapes |= {a: (rank, inputs), b: (outputs, rank)}
    return shapes


def _diagnosis(found: dict[str, TensorView], expected: Shapes, base: Shapes) -> list[str]:
    """Name the likely cause of a mismatch, to be shown before the long list of tensors that differ."""
    modules = {name.partition(".lora_")[0] for name in found if ".lora_" in name}
    not_linear = {name.removesuffix(".weight") for name in base} - linear_modules(base).keys()
    if others := sorted(modules & not_linear):
        return [f"LoRA on {others[0]} is not supported; {UNTIE_AND_MERGE if 'embed_tokens' in others else MERGE}"]
    if any(map(is_visual, modules)) and not any(map(is_visual, base)):
        return ["the adapter changes a vision tower, but the base model is text-only"]
    inputs = ((view.shape[1:], expected[n][1:]) for n, view in found.items() if n in expected and ".lora_A." in n)
    if any(stored != wanted for stored, wanted in inputs):
        return ["the adapter was made for another size of model"]
    return []
