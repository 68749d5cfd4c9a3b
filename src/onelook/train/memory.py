"""How much memory training needs, worked out from the model's sizes before anything is allocated."""

import math
from typing import NamedTuple

import torch

from onelook.checkpoint import Checkpoint, Config, TextConfig, VisionConfig
from onelook.checkpoint.memory import available_memory
from onelook.ops.interface import Ops
from onelook.ops.layouts import CHUNK_SIZES, QUERY_BLOCK
from onelook.protocol.errors import SetupError
from onelook.train.settings import Settings

_FLOAT32 = 4
_COPIES_OF_TRAINED = 8
"""The weight, its gradient and Adam's two averages, and as much again while they are saved."""
_COMFORTABLE_SHARE = 0.8
"""Layers are recomputed if the run would otherwise take more than this share of the free memory."""
_WORKING_LAYERS = 2
"""The backward pass of a layer needs about as much again as the layer saved."""
_ALLOCATOR_SLACK = 1.25
"""Freed blocks that fit no later tensor stay with the process."""


class PassSize(NamedTuple):
    tokens: int
    """Distinct tokens in the decoder."""
    prompts: int
    patches: int
    """Of all images that go through the vision tower."""


class MemoryPlan(NamedTuple):
    needed: int
    free: int
    recompute: bool

    def __str__(self) -> str:
        how = ", with activations recomputed" if self.recompute else ""
        return f"Training needs about {max(0.1, self.needed / 1e9):.1f} GB of memory{how}, and {self.free / 1e9:.1f} GB is free"


def plan_memory(
    checkpoint: Checkpoint, ops: Ops, settings: Settings, trained: int, largest: PassSize, image_tokens: int
) -> MemoryPlan:
    """Decide whether to recompute, and refuse a run that cannot fit. `trained` counts the weights that learn."""
    config, views, free = checkpoint.config, checkpoint.weights.values(), free_bytes(ops.device)
    stored = sum(view.nbytes for view in views)
    in_dtype = sum(math.prod(view.shape) for view in views) * ops.dtype.itemsize
    on_cpu = ops.device.type == "cpu"
    fixed = (stored if on_cpu else in_dtype) + _COPIES_OF_TRAINED * _FLOAT32 * trained
    if settings.freeze_vision:
        fixed += image_tokens * config.text.hidden_size * ops.dtype.itemsize
    # On a CPU, weights stored in another type are converted for each product, and the backward pass keeps the copy.
    converted = in_dtype if on_cpu and abs(in_dtype - stored) > stored // 10 else 0

    def needed(recompute: bool) -> int:
        copies = _WORKING_LAYERS * converted // len(config.text.layer_types) if recompute else converted
        return fixed + copies + _activation_bytes(config, largest, ops.dtype, not settings.freeze_vision, recompute)

    recompute = needed(False) > _COMFORTABLE_SHARE * free if settings.recompute is None else settings.recompute
    plan = MemoryPlan(needed(recompute), free, recompute)
    if plan.needed > free:
        remedy = "close other programs, lower --max-pixels, or choose a smaller --model"
        raise SetupError(f"{plan}: {remedy if recompute else 'leave out --no-recompute'}")
    return plan


def saved_bytes(config: Config, size: PassSize, dtype: torch.dtype, train_vision: bool) -> list[int]:
    """What each layer keeps from the forward pass for the backward pass, if it is not recomputed."""
    text, vision = config.text, config.vision
    layers = [_layer_bytes(text, kind, dtype.itemsize, size) for kind in text.layer_types]
    if vision and train_vision:
        layers += [size.patches * _block_bytes(vision, dtype.itemsize)] * vision.depth
    return layers


def _activation_bytes(config: Config, size: PassSize, dtype: torch.dtype, train_vision: bool, recompute: bool) -> int:
    """The most that one pass holds at a time. A layer that is recomputed keeps only its inputs."""
    saved, vision = saved_bytes(config, size, dtype, train_vision), config.vision
    inputs = size.tokens * config.text.hidden_size * len(config.text.layer_types)
    inputs += size.patches * vision.hidden_size * vision.depth if vision and train_vision else 0
    kept = inputs * (_FLOAT32 + dtype.itemsize) if recompute else sum(saved)
    largest = max(saved_bytes(config, size, dtype, train_vision=True))  # a frozen tower needs room to run too
    return round(_ALLOCATOR_SLACK * (kept + _WORKING_LAYERS * largest))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return torch.mps.recommended_max_memory() if device.type == "mps" else available_memory()


def _layer_bytes(text: TextConfig, kind: str, itemsize: int, size: PassSize) -> int:
    """The two norms keep the float32 residual. The MLP keeps its input, and four tensors of its inner width."""
    norms_and_mlp = text.hidden_size * (2 * _FLOAT32 + 2 * itemsize) + 4 * text.intermediate_size * itemsize
    mixer = _attention_bytes(text, itemsize, size) if kind == "full_attention" else _delta_net_bytes(text, size)
    return size.tokens * norms_and_mlp + mixer


def _attention_bytes(text: TextConfig, itemsize: int, size: PassSize) -> int:
    """Besides what each token keeps, each block of queries keeps its mask and the keys and values that it sees."""
    queries, keys = text.num_attention_heads * text.head_dim, text.num_key_value_heads * text.head_dim
    blocks = size.tokens // QUERY_BLOCK + size.prompts
    per_token = (queries + keys) * _FLOAT32 + (5 * queries + size.tokens + blocks * 2 * keys) * itemsize
    return size.tokens * per_token


def _delta_net_bytes(text: TextConfig, size: PassSize) -> int:
    """All of it is float32. Each branch is padded to whole chunks, and each chunk keeps a state and nine squares."""
    heads, key_size, value_size = text.linear_num_value_heads, text.linear_key_head_dim, text.linear_value_head_dim
    channels, chunk = 2 * text.linear_num_key_heads * key_size + heads * value_size, CHUNK_SIZES[0]
    per_head = 5 * key_size + 7 * value_size + 9 * chunk + key_size * value_size // chunk
    padded = size.tokens + min(size.tokens, chunk * (size.prompts + 1))
    return padded * (2 * channels + heads * per_head) * _FLOAT32


def _block_bytes(vision: VisionConfig, itemsize: int) -> int:
    """For one patch."""
    return vision.hidden_size * (2 * _FLOAT32 + 7 * itemsize) + 2 * vision.intermediate_size * itemsize
