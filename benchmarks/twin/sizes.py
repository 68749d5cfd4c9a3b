"""The three twins. `4b` and `0.8b` have the sizes in Qwen3.5's published configs.

`tiny` keeps every structural trait at a small width: grouped heads, partial rotary angles and both kinds of layer.
"""

import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.cua_prompt import SYSTEM_PROMPT, user_turn
from benchmarks.twin import files
from benchmarks.twin.tokenizer import write_tokenizer
from benchmarks.workloads import accessibility_tree
from onelook.measure.workloads import headline_workloads

ORDINARY_TOKENS = 248_044
SHARD_BYTES = 2**30
_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_interleaved": True}
_TEXT = {
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": _ROPE | {"rope_theta": 10_000_000, "mrope_section": [11, 11, 10]},
}
_VISION = {
    "model_type": "qwen3_5",
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [],
}


def _decoder(layers: int, width: int, mlp: int, heads: int, kv_heads: int, value_heads: int) -> dict[str, Any]:
    return _TEXT | {
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
    }


def _tower(depth: int, width: int, mlp: int, heads: int) -> dict[str, Any]:
    return _VISION | {"depth": depth, "hidden_size": width, "intermediate_size": mlp, "num_heads": heads}


_NARROW_HEADS = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": _ROPE | {"rope_theta": 1000, "mrope_section": [3, 3, 2]},
}
SIZES = {
    "4b": (
        _decoder(layers=32, width=2560, mlp=9216, heads=16, kv_heads=4, value_heads=32),
        _tower(depth=24, width=1024, mlp=4096, heads=16),
    ),
    "0.8b": (
        _decoder(layers=24, width=1024, mlp=3584, heads=8, kv_heads=2, value_heads=16),
        _tower(depth=12, width=768, mlp=3072, heads=12),
    ),
    "tiny": (
        _decoder(layers=8, width=128, mlp=384, heads=4, kv_heads=2, value_heads=4) | _NARROW_HEADS,
        _tower(depth=2, width=64, mlp=128, heads=2),
    ),
}


def write_twin(size: str, folder: Path) -> None:
    """Write `base/`, `adapter/text/` and `adapter/multimodal/`."""
    base = folder / "base"
    base.mkdir(parents=True, exist_ok=True)
    files.write_configs(base, *SIZES[size], write_tokenizer(base, _corpus(), ORDINARY_TOKENS), least_pixels=256**2)
    shapes = files.tensor_shapes(base)
    shards, written = {}, 0
    for name, shape in shapes.items():
        shards[name] = 1 + written // SHARD_BYTES
        written += 2 * shape.numel()
    files.write_weights(base, shapes, _draw, shards.__getitem__)
    for modality in files.TARGETS:
        files.write_lora(base, folder / "adapter" / modality, modality, _draw, made_on=None, r=16, lora_alpha=32)


def _corpus() -> Iterator[str]:
    """The words that the benchmarks send, so that a prompt has about as many tokens as with Qwen's vocabulary."""
    yield from (SYSTEM_PROMPT, "system", "user", "assistant", "yes", "no", "\n\n", accessibility_tree(rows=100))
    for workload in headline_workloads():
        body = json.loads(workload.body)
        yield from (user_turn(body["state"], question) for question in body["questions"].values())


def _draw(name: str, shape: torch.Size) -> torch.Tensor:
    """No bias, norm weight or LoRA matrix is neutral, so leaving any one out changes the answers."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if name.endswith("A_log"):  # Together with dt_bias, this gives memories from a few tokens to thousands.
        return torch.empty(shape).uniform_(-4.0, 1.5, generator=generator)
    if name.endswith("dt_bias"):
        return torch.empty(shape).uniform_(-5.0, -1.0, generator=generator)
    if len(shape) == 1:  # The decoder's plain RMS norms store their weights as offsets from one.
        centred_on_one = name.endswith("linear_attn.norm.weight") or ("visual" in name and name.endswith("weight"))
        return torch.empty(shape).normal_(float(centred_on_one), 0.1, generator=generator)
    gains = {"embed_tokens": 2.0, "pos_embed": 4.0, "lora_B": 0.05, "down_proj": 0.3, "out_proj": 0.3}
    deviation = gains.get(name.split(".")[-2], 1.0) / math.sqrt(math.prod(shape[1:]))
    return torch.empty(shape).normal_(0.0, deviation, generator=generator)
