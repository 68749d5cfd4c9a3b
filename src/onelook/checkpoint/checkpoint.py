"""A base model with its adapters, checked as a whole before any weight is used."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onelook.checkpoint import vocabulary
from onelook.checkpoint.adapter import MODALITIES, Adapter, AdapterKey, adapter_folders, read_loras
from onelook.checkpoint.config import Config, read_config
from onelook.checkpoint.faults import Faults, collecting
from onelook.checkpoint.inventory import Shapes, is_visual, model_shapes
from onelook.checkpoint.lora_settings import SETTINGS
from onelook.checkpoint.marker import read_marker
from onelook.checkpoint.memory import available_memory
from onelook.checkpoint.preprocessing import Preprocessing, read_preprocessing
from onelook.checkpoint.published import is_pinned
from onelook.checkpoint.sources import Source, find_sources
from onelook.checkpoint.tensor_file import TensorView
from onelook.checkpoint.weights import is_needed, read_weights
from onelook.protocol.errors import CheckpointError, RequestError, SetupError

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """The files are mapped, not copied: they must not change while this object or one of its tensors lives."""

    name: str
    folder: Path
    config: Config
    preprocessing: Preprocessing | None
    weights: Mapping[str, TensorView] = field(repr=False)
    adapters: Mapping[AdapterKey, Adapter] = field(repr=False)
    recipe: str | None
    notice: str | None
    sources: tuple[Source, ...]

    def tokenizer(self) -> "Tokenizer":
        """A fresh one, which the caller may change. It has all added tokens, and never truncates or pads."""
        return vocabulary.read_tokenizer(self.folder, self.config)

    def chat_template(self) -> str:
        return vocabulary.read_chat_template(self.folder)

    def stop_token_ids(self) -> frozenset[int]:
        return vocabulary.read_stop_token_ids(self.folder, self.config)

    def adapter_for(self, modality: AdapterKey) -> Adapter | None:
        """The adapter that answers such a request, or `None` for a model without any."""
        if modality == "multimodal" and self.config.vision is None:
            raise RequestError(f"{self.name} is a text-only model and cannot see a screenshot")
        if self.adapters and modality not in self.adapters:
            made_for, got = ("screenshots", "text") if modality == "text" else ("text states", "a screenshot")
            raise RequestError(f"the adapter of {self.name} was made for {made_for} and cannot answer about {got}")
        return self.adapters.get(modality)

    def memory_needed(self, bytes_per_weight: float = 2) -> int:
        """Bytes for the weights at that precision, and for the adapters as stored."""
        weights = sum(math.prod(view.shape) for view in self.weights.values())
        loras = {view for adapter in self.adapters.values() for view in adapter.tensors().values()}
        return round(weights * bytes_per_weight) + sum(view.nbytes for view in loras)

    def check_memory(self, bytes_per_weight: float = 2) -> None:
        needed, available = self.memory_needed(bytes_per_weight), available_memory()
        if needed > available:
            narrower = "pass --dtype bfloat16, " if bytes_per_weight > 2 and self.memory_needed() <= available else ""
            raise SetupError(
                f"{self.name} needs {needed / 1e9:.1f} GB of memory and {available / 1e9:.1f} GB is available: "
                f"{narrower}close other programs, raise the container's limit, or choose a smaller --model"
            )


def open_checkpoint(
    model: str | Path | None = None,
    adapter: str | Path | None = None,
    *,
    vision_only: bool = False,
    refresh: bool = False,
) -> Checkpoint:
    """Find a model, downloading it if need be, and check it. With no arguments it is Cua-S1.

    `vision_only` opens just the vision tower and its LoRA; language tensors and the tokenizer need not be there.
    `refresh` asks the Hub whether a cached branch has moved.
    """
    base, tuned = find_sources(model, adapter, refresh)
    config = read_config(base.folder)
    if vision_only and config.vision is None:
        raise CheckpointError(f"{base.folder} is a text-only model: it has no vision tower")
    shapes = {name: shape for name, shape in model_shapes(config).items() if is_needed(name, vision_only)}
    about = _identify(base, tuned)
    faults: list[str] = []
    with collecting(faults):
        weights = read_weights(base.folder, shapes, vision_only)
    adapters = _read_adapters(tuned.folder, about, shapes, vision_only, faults) if tuned else {}
    with collecting(faults):
        preprocessing = read_preprocessing(base.folder, config.vision) if config.vision else None
    if not vision_only:
        with collecting(faults):
            vocabulary.check_tokenizer_files(base.folder)
    if faults:
        raise Faults(faults)
    sources = (base, tuned) if tuned else (base,)
    return Checkpoint(
        about.name, base.folder, config, preprocessing, weights, adapters, about.recipe, about.notice, sources
    )


class _Identity(NamedTuple):
    name: str
    recipe: str | None
    notice: str | None
    modalities: tuple[AdapterKey, ...] | None = None


def _identify(base: Source, tuned: Source | None) -> _Identity:
    under = read_marker(base.folder)
    base_name = under.name or base.name
    if tuned is None:
        return _Identity(base_name, under.recipe or base.recipe, under.notice)
    over = read_marker(tuned.folder)
    stands_for_both = tuned.folder == base.folder or (is_pinned(base.name) and is_pinned(tuned.name))
    name = over.name or (tuned.name if stands_for_both else f"{base_name}+{tuned.name}")
    by_layout = "cua" if set(adapter_folders(tuned.folder)) == set(MODALITIES) else None
    # The base's Hub id is not consulted: an adapter on stock Qwen may have been trained on any prompt.
    recipe = over.recipe or tuned.recipe or by_layout or under.recipe
    return _Identity(name, recipe, over.notice or under.notice, over.modalities)


def _read_adapters(
    folder: Path, about: _Identity, base: Shapes, vision_only: bool, faults: list[str]
) -> dict[AdapterKey, Adapter]:
    folders = adapter_folders(folder)
    if not folders:
        faults.append(f"{folder} is not an adapter: it has no {SETTINGS}, nor has text/ or multimodal/ in it")
    has_tower = any(map(is_visual, base))
    if len(folders) > 1 and (vision_only or not has_tower):  # the other one could never be asked for
        del folders["text" if vision_only else "multimodal"]
    adapters: dict[AdapterKey, Adapter] = {}
    for stated, path in folders.items():
        with collecting(faults):
            loras, made_on = read_loras(path, base, vision_only)
            modalities = (stated,) if stated else about.modalities or (made_on if has_tower else "text",)
            if "multimodal" not in modalities and any(map(is_visual, loras)):
                raise CheckpointError(f"{path} changes the vision tower, which a text adapter would leave unused")
            adapters |= dict.fromkeys(modalities, Adapter(f"{about.name}:{stated}" if stated else about.name, loras))
    return adapters
