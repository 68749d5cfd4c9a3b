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
"""Layers are recomputed until a pass takes no more than this share of the free memory."""
_WORKING_LAYERS = 2
"""The backward pass of a layer needs about as much again as the layer saved."""
_ALLOCATOR_SLACK = 1.25
"""Freed blocks that fit no later tensor stay with the process."""


class PassSize(NamedTuple):
    tokens: int
    """The distinct tokens in the decoder."""
    prompts: int
    patches: int
    """The patches of all its images together."""


class MemoryPlan:
    """Decides how many layers each pass recomputes. Creating it refuses a run that cannot fit."""

    def __init__(
        self, checkpoint: Checkpoint, ops: Ops, settings: Settings, trained: int, largest: PassSize, image_tokens: int
    ) -> None:
        """`trained` counts the weights that learn, and `image_tokens` those of all the screenshots."""
        self._config, self._dtype, self._settings = checkpoint.config, ops.dtype, settings
        stored = sum(view.nbytes for view in checkpoint.weights.values())
        in_dtype = sum(math.prod(view.shape) for view in checkpoint.weights.values()) * ops.dtype.itemsize
        on_cpu = ops.device.type == "cpu"
        self._fixed = (stored if on_cpu else in_dtype) + _COPIES_OF_TRAINED * _FLOAT32 * trained
        if settings.freeze_vision:
            self._fixed += image_tokens * self._config.text.hidden_size * ops.dtype.itemsize
        # On a CPU, weights stored in another type are converted for each product, and autograd keeps that copy.
        converts = on_cpu and abs(in_dtype - stored) > stored // 10
        self._weight_copy = in_dtype // len(self._config.text.layer_types) if converts else 0

        self.free = _free_bytes(ops.device)
        self.recomputes = self.recomputed_layers(largest) > 0
        self.needed = self._needs(largest)[self.recomputed_layers(largest)]
        if self.needed > self.free:
            remedy = "close other programs, lower --max-pixels, or choose a smaller --model"
            raise SetupError(f"{self}: {remedy if self.recomputes else 'leave out --no-recompute'}")

    def __str__(self) -> str:
        needed, how = max(0.1, self.needed / 1e9), ", with activations recomputed" if self.recomputes else ""
        return f"Training needs about {needed:.1f} GB of memory{how}, and {self.free / 1e9:.1f} GB is free"

    def recomputed_layers(self, size: PassSize) -> int:
        """As few as will do, counting the decoder's layers first: the tower's save less memory for more time."""
        needs = self._needs(size)
        if self._settings.recompute is not None:
            return len(needs) - 1 if self._settings.recompute else 0
        return next((n for n, need in enumerate(needs) if need <= _COMFORTABLE_SHARE * self.free), len(needs) - 1)

    def _needs(self, size: PassSize) -> list[int]:
        """The peak with no layer recomputed, with one, and so on. A recomputed layer keeps only its inputs."""
        text, vision = self._config.text, self._config.vision
        saved, depth = saved_bytes(self._config, size, self._dtype), len(text.layer_types)
        saved[:depth] = [own + self._weight_copy for own in saved[:depth]]
        working = _WORKING_LAYERS * max(saved)
        inputs = [size.tokens * text.hidden_size] * depth
        if vision and not self._settings.freeze_vision:
            inputs += [size.patches * vision.hidden_size] * vision.depth
        kept = [
            sum(inputs[:count]) * (_FLOAT32 + self._dtype.itemsize) + sum(saved[count : len(inputs)])
            for count in range(len(inputs) + 1)
        ]
        return [self._fixed + round(_ALLOCATOR_SLACK * (own + working)) for own in kept]


def saved_bytes(config: Config, size: PassSize, dtype: torch.dtype) -> list[int]:
    """What each layer of the decoder, and then of the tower, keeps for the backward pass if it is not recomputed."""
    text, vision = config.text, config.vision
    layers = [_layer_bytes(text, kind, dtype.itemsize, size) for kind in text.layer_types]
    return layers + ([size.patches * _block_bytes(vision, dtype.itemsize)] * vision.depth if vision else [])


def _free_bytes(device: torch.device) -> int:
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
    """What a DeltaNet keeps, all in float32. The factors count the tensors that `ops/delta_rule.py` leaves to autograd.

    Each branch is padded to whole chunks. For each head, a chunk keeps a state and nine `[chunk, chunk]` matrices.
    """
    heads, key_size, value_size = text.linear_num_value_heads, text.linear_key_head_dim, text.linear_value_head_dim
    channels, chunk = 2 * text.linear_num_key_heads * key_size + heads * value_size, CHUNK_SIZES[0]
    per_head = 5 * key_size + 7 * value_size + 9 * chunk + key_size * value_size // chunk
    padded = size.tokens + min(size.tokens, chunk * (size.prompts + 1))
    return padded * (2 * channels + heads * per_head) * _FLOAT32


def _block_bytes(vision: VisionConfig, itemsize: int) -> int:
    """What a block of the tower keeps for one patch: two float32 residuals, seven activations, and two of the MLP's."""
    return vision.hidden_size * (2 * _FLOAT32 + 7 * itemsize) + 2 * vision.intermediate_size * itemsize
