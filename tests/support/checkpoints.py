"""Write a very small random Qwen3.5 with two adapters, in the layout of the published Cua-S1.

Tensor names and shapes come from Transformers and PEFT, so they check our inventory. The answers mean nothing.
"""

import functools
import itertools
import string
import zlib

import torch

from benchmarks.cua_prompt import SYSTEM_PROMPT
from benchmarks.twin.files import LOADERS, TARGETS, tensor_shapes, write_configs, write_lora, write_weights
from benchmarks.twin.tokenizer import CHAT_TEMPLATE, write_json, write_tokenizer

__all__ = ["CHAT_TEMPLATE", "LOADERS", "TARGETS", "write_adapter", "write_checkpoint", "write_json"]

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [],
}
SPLIT_PAIRS = {"BQ", "CJ"}  # as in Qwen's vocabulary, not every pair of letters is one token
CORPUS = [
    SYSTEM_PROMPT,
    "Goal: Save the file\n\nApp: Cua Driver\nTask family: closed-candidate decision\n\n",
    "The current screenshot is attached.\n\nAccessibility tree:\n",
    'Options:\nA. Decision "Save" -> select\nB. Decision "Cancel" -> select\n\nAnswer with a single letter.',
    "Question: Is the following true? Answer with the letter or number of one option or level only, yes or no.",
    *["system", "user", "assistant", "yes", "no", "\n\n", "नमस्ते दुनिया"],
    *sorted({a + b for a, b in itertools.product(string.ascii_uppercase, repeat=2)} - SPLIT_PAIRS),
]


def write_checkpoint(folder, *, tie_word_embeddings=True, vision=None, lora=None, seed=0, **text):
    """Write `base/`, `adapter/text/` and `adapter/multimodal/`, and return `folder`.

    `vision` overrides fields of the vision config, `lora` PEFT's settings, and other keywords the decoder's config.
    """
    base = folder / "base"
    base.mkdir(parents=True)
    ids = write_tokenizer(base, CORPUS)
    text, vision = TEXT | {"vocab_size": (max(ids.values()) // 64 + 1) * 64} | text, VISION | (vision or {})
    write_configs(base, text, vision, ids, least_pixels=64**2, tie_word_embeddings=tie_word_embeddings)
    # As in the published model, there is an unused `mtp` tensor, and each layer is split between two shards.
    shapes = tensor_shapes(base)
    shapes["mtp.norm.weight"] = shapes["model.language_model.norm.weight"]
    write_weights(base, shapes, functools.partial(_draw, seed=seed), lambda name: 1 + (".mlp." in name))
    for modality in TARGETS:
        write_adapter(base, folder / "adapter" / modality, modality, seed=seed, **(lora or {}))
    return folder


def write_adapter(base, folder, modality, *, seed=0, **settings):
    """Write one adapter for `base`, made on the class of model that `modality` uses; `settings` are PEFT's."""
    write_lora(
        base, folder, modality, functools.partial(_draw, seed=seed), str(base), **{"r": 4, "lora_alpha": 8} | settings
    )
    return folder


def _draw(name, shape, seed):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))
    if name.endswith(("A_log", "dt_bias")):  # heads that forget within a few tokens, and heads that hardly do
        return torch.linspace(-3.0, 0.0, len(noise)) + 0.2 * noise
    if len(shape) == 1:
        scales_directly = name.endswith("weight") and ("visual" in name or "linear_attn" in name)
        return 0.2 * noise + float(scales_directly)
    gain = 0.15 if "lora_B" in name else 2.0 if "pos_embed" in name else 1.0
    return gain * noise / noise[0].numel() ** 0.5
