"""Writes a Qwen3.5's configs, weights and adapters. Transformers and PEFT supply the tensors' names and shapes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.twin.tokenizer import write_json

Draw = Callable[[str, torch.Size], torch.Tensor]
"""Makes the values of the tensor that has this name and shape."""

LOADERS = {"text": AutoModelForCausalLM, "multimodal": AutoModelForImageTextToText}
_TEXT_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS = {"text": _TEXT_TARGETS, "multimodal": [*_TEXT_TARGETS, "linear_fc1", "linear_fc2"]}
"""The modules that Cua-S1's two adapters change."""


def write_configs(
    base: Path,
    text: Mapping[str, Any],
    vision: Mapping[str, Any],
    token_ids: Mapping[str, int],
    *,
    least_pixels: int,
    tie_word_embeddings: bool = True,
) -> None:
    tied = {"tie_word_embeddings": tie_word_embeddings}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": {"model_type": "qwen3_5_text", "eos_token_id": token_ids["<|endoftext|>"], **text, **tied},
        "vision_config": {"out_hidden_size": text["hidden_size"], **vision},
        **tied,
        "image_token_id": token_ids["<|image_pad|>"],
        "video_token_id": token_ids["<|video_pad|>"],
        "vision_start_token_id": token_ids["<|vision_start|>"],
        "vision_end_token_id": token_ids["<|vision_end|>"],
    }
    preprocessor = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": least_pixels, "longest_edge": 4096**2},
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "merge_size": vision["spatial_merge_size"],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    write_json(base / "config.json", config)
    write_json(base / "preprocessor_config.json", preprocessor)


def tensor_shapes(base: Path) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in _skeleton(base, "multimodal").named_parameters()}


def write_weights(base: Path, shapes: Mapping[str, torch.Size], draw: Draw, shard_of: Callable[[str], int]) -> None:
    """In the published types. Shards count from 1, and one at a time is in memory."""
    count = max(map(shard_of, shapes))
    files = {name: f"model-{shard_of(name):05}-of-{count:05}.safetensors" for name in shapes}
    for file in set(files.values()):
        tensors = {name: draw(name, shapes[name]).to(_stored_type(name)) for name in shapes if files[name] == file}
        save_file(tensors, base / file, {"format": "pt"})
    write_json(base / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def write_lora(base: Path, folder: Path, modality: str, draw: Draw, made_on: str | None, **settings: Any) -> None:
    """One adapter for `base`, made on the class of model that `modality` uses. `settings` are PEFT's.

    `made_on` is the base's name as the adapter's config records it.
    """
    defaults = {"target_modules": TARGETS[modality], "task_type": "CAUSAL_LM"}
    model = get_peft_model(_skeleton(base, modality), LoraConfig(**defaults | settings))
    empty = get_peft_model_state_dict(model, save_embedding_layers=False)
    model.peft_config["default"].base_model_name_or_path = made_on
    model.peft_config["default"].save_pretrained(folder)
    tensors = {name: draw(name, tensor.shape) for name, tensor in empty.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _skeleton(base: Path, modality: str) -> Any:
    """The model with no memory behind its tensors."""
    config = AutoConfig.from_pretrained(base)
    with torch.device("meta"):
        return LOADERS[modality].from_config(config.get_text_config() if modality == "text" else config)


def _stored_type(name: str) -> torch.dtype:
    return torch.float32 if name.endswith(("A_log", "linear_attn.norm.weight")) else torch.bfloat16
