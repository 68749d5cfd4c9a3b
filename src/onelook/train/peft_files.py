"""Trained adapters as the files of an ordinary PEFT folder."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.checkpoint.adapter import WEIGHTS
from onelook.checkpoint.inventory import is_visual
from onelook.checkpoint.lora_settings import SETTINGS
from onelook.checkpoint.marker import MARKER
from onelook.train.adapters import Adapters, LoraWeights

_INPUT_SETTINGS = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json"),
)


def adapter_files(adapters: Adapters, checkpoint: Checkpoint, recipe: str) -> dict[str, bytes]:
    """Each file of the result, by its path. Two adapters go in `text/` and `multimodal/`, as Cua-S1's do."""
    marker: dict[str, object] = {"recipe": recipe}
    if notice := checkpoint.notice:
        marker["notice"] = notice
    if len(adapters) == 1:
        marker["modalities"] = list(adapters)
    files = {MARKER: _json(marker)}
    source = checkpoint.sources[-1].folder
    if source != checkpoint.folder:
        files |= _input_settings(source, "")
    for key, loras in adapters.items():
        folder = f"{key}/" if len(adapters) > 1 else ""
        files |= _input_settings(source / key, folder) if key in checkpoint.adapters else {}
        named = {_transformers_name(module, key): lora for module, lora in loras.items()}
        files[folder + WEIGHTS] = _weights(named)
        files[folder + SETTINGS] = _json(_origin(checkpoint) | _lora_config(named))
    return files


def _input_settings(source: Path, folder: str) -> dict[str, bytes]:
    """The continued adapter's own tokenizer and image settings, without which the result would see other inputs."""
    return {folder + name: (source / name).read_bytes() for name in _INPUT_SETTINGS if (source / name).is_file()}


def _transformers_name(module: str, key: AdapterKey) -> str:
    """Its name in `AutoModelForCausalLM` for a text adapter, and in `AutoModelForImageTextToText` for the other."""
    if module == "lm_head":
        return module
    return f"model.{module}" if key == "text" or is_visual(module) else f"model.language_model.{module}"


def _weights(loras: Mapping[str, LoraWeights]) -> bytes:
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": matrix.detach().cpu()
        for module, lora in loras.items()
        for letter, matrix in (("A", lora.a), ("B", lora.b))
    }
    return safetensors.torch.save(tensors, {"format": "pt"})


def _origin(checkpoint: Checkpoint) -> dict[str, object]:
    """The base model, so that the adapter can be loaded without naming it again."""
    base = checkpoint.sources[0]
    if base.listing is None:
        return {"base_model_name_or_path": str(base.folder.resolve()), "revision": None}
    hub_id, _, commit = base.name.rpartition("@")
    return {"base_model_name_or_path": hub_id, "revision": commit}


def _lora_config(loras: Mapping[str, LoraWeights]) -> dict[str, object]:
    """The commonest rank and alpha, with a pattern for each module that has others."""
    shapes = {module: (len(lora.a), lora.scale * len(lora.a)) for module, lora in loras.items()}
    [((rank, alpha), _)] = Counter(shapes.values()).most_common(1)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "rank_pattern": {module: own for module, (own, _) in shapes.items() if own != rank},
        "alpha_pattern": {module: own for module, (_, own) in shapes.items() if own != alpha},
        "target_modules": sorted(loras),
    }


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
