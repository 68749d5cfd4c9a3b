"""From a model's name to a `Checkpoint`: every file is checked, and all faults are reported at once."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from onelook.checkpoint.adapter import ADAPTER_KEYS, Adapter, AdapterKey, adapter_folders, read_loras
from onelook.checkpoint.checkpoint import Checkpoint
from onelook.checkpoint.config import read_config
from onelook.checkpoint.faults import BrokenCheckpointError, collecting
from onelook.checkpoint.inventory import Shapes, is_visual, model_shapes
from onelook.checkpoint.lora_settings import SETTINGS
from onelook.checkpoint.marker import read_marker
from onelook.checkpoint.preprocessing import find_preprocessing, read_preprocessing
from onelook.checkpoint.published import is_pinned
from onelook.checkpoint.sources import Source, find_sources
from onelook.checkpoint.tensor_file import TensorView
from onelook.checkpoint.text_files import read_text_files
from onelook.checkpoint.weights import is_needed, read_weights
from onelook.protocol.errors import CheckpointError


def open_checkpoint(
    model: str | Path | None = None,
    adapter: str | Path | None = None,
    *,
    vision_only: bool = False,
    refresh: bool = False,
) -> Checkpoint:
    """Find a model, downloading it if need be, and check it. With no arguments it is Cua-S1.

    `adapter="none"` opens the base alone. `vision_only` opens just the vision tower and its LoRA; language tensors and
    the tokenizer need not be there. `refresh` asks the Hub whether a cached branch has moved.
    """
    base, tuned = find_sources(model, adapter, refresh)
    config = read_config(base.folder)
    if vision_only and config.vision is None:
        raise CheckpointError(f"{base.folder} is a text-only model: it has no vision tower")
    shapes = {name: shape for name, shape in model_shapes(config).items() if is_needed(name, vision_only)}
    about = _identify(base, tuned)
    faults: list[str] = []
    weights: dict[str, TensorView] = {}
    with collecting(faults):
        weights = read_weights(base.folder, shapes, vision_only)
    folders = _folders_in_use(tuned.folder, shapes, vision_only, faults) if tuned else {}
    adapters = _read_adapters(folders, about, shapes, weights, vision_only, faults)
    # A small file is looked for in an adapter's folder, then in the folder that holds a pair, then in the base's.
    shared = [tuned.folder, base.folder] if tuned else [base.folder]
    with collecting(faults):
        for_images = find_preprocessing([*(path for key, path in folders.items() if key != "text"), *shared])
        preprocessing = read_preprocessing(for_images, config.vision) if config.vision else None
    with collecting(faults):
        text = None if vision_only else read_text_files(list(folders.values()), shared, config)
    if faults:
        raise BrokenCheckpointError(faults)
    return Checkpoint(
        name=about.name,
        folder=base.folder,
        config=config,
        preprocessing=preprocessing,
        preprocessing_folder=for_images,
        weights=weights,
        adapters=adapters,
        recipe=about.recipe,
        notice=about.notice,
        sources=(base, tuned) if tuned else (base,),
        text_files=text,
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
    by_layout = "cua" if set(adapter_folders(tuned.folder)) == set(ADAPTER_KEYS) else None
    # The base's Hub id is not consulted: an adapter on stock Qwen may have been trained on any prompt.
    recipe = over.recipe or tuned.recipe or by_layout or under.recipe
    return _Identity(name, recipe, over.notice or under.notice, over.modalities)


def _folders_in_use(folder: Path, base: Shapes, vision_only: bool, faults: list[str]) -> dict[AdapterKey | None, Path]:
    folders = adapter_folders(folder)
    if not folders:
        faults.append(f"{folder} is not an adapter: it has no {SETTINGS}, nor has text/ or multimodal/ in it")
    if len(folders) > 1 and (vision_only or not any(map(is_visual, base))):  # no request could reach the other one
        del folders["text" if vision_only else "multimodal"]
    return folders


def _read_adapters(
    folders: Mapping[AdapterKey | None, Path],
    about: _Identity,
    base: Shapes,
    weights: Mapping[str, TensorView],
    vision_only: bool,
    faults: list[str],
) -> dict[AdapterKey, Adapter]:
    has_tower = any(map(is_visual, base))
    adapters: dict[AdapterKey, Adapter] = {}
    for stated, path in folders.items():
        with collecting(faults):
            loras, made_on = read_loras(path, base, weights, vision_only)
            keys = (stated,) if stated else about.modalities or (made_on if has_tower else "text",)
            if "multimodal" not in keys and any(map(is_visual, loras)):
                raise CheckpointError(f"{path} changes the vision tower, which a text adapter would leave unused")
            adapters |= dict.fromkeys(keys, Adapter(f"{about.name}:{stated}" if stated else about.name, loras))
    return adapters
