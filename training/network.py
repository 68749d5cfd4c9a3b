"""The demo model's architecture, and its Hugging Face folder."""

import copy
import json
from pathlib import Path

import torch
from prompts import CHAT_TEMPLATE
from tokenizers import Tokenizer
from torch.nn.functional import linear
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration
from transformers.models.qwen3_5 import modeling_qwen3_5

from examples import HEIGHT, WIDTH

NOTICE = (
    "The demo model is a toy: it knows only the screens that onelook draws and seven questions about them. "
    "Its answers to anything else mean nothing."
)


def build(tokenizer: Tokenizer) -> Qwen3_5ForConditionalGeneration:
    text = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "head_dim": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "max_position_embeddings": 262144,
        "eos_token_id": tokenizer.token_to_id("<|endoftext|>"),
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
    }
    vision = {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "num_position_embeddings": 100,
        "out_hidden_size": 128,
    }
    config = Qwen3_5Config(
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=True,
        image_token_id=tokenizer.token_to_id("<|image_pad|>"),
        video_token_id=tokenizer.token_to_id("<|video_pad|>"),
        vision_start_token_id=tokenizer.token_to_id("<|vision_start|>"),
        vision_end_token_id=tokenizer.token_to_id("<|vision_end|>"),
    )
    return Qwen3_5ForConditionalGeneration(config)


def make_steps_cheap(model: Qwen3_5ForConditionalGeneration) -> None:
    """The same maths, without padding short prompts to 64 tokens and without Conv3d's slow backward pass."""
    rule = modeling_qwen3_5.torch_chunk_gated_delta_rule
    modeling_qwen3_5.torch_chunk_gated_delta_rule = lambda query, *rest, **named: rule(
        query, *rest, chunk_size=query.shape[1], **named
    )
    embed = model.model.visual.patch_embed
    embed.forward = lambda rows: linear(rows, see_colour(embed.proj.weight).flatten(1), embed.proj.bias)


def see_colour(weight: torch.Tensor) -> torch.Tensor:
    """The patch weights in effect, from those that are trained.

    Light against dark is nearly all of a screen's variance, and drowns a small coloured switch. Weighting colour
    above brightness makes such things quick to learn. It is a linear map, so saving folds it into the weights.
    """
    brightness = weight.mean(1, keepdim=True)
    return 0.25 * brightness + 4 * (weight - brightness)


def save(model: Qwen3_5ForConditionalGeneration, tokenizer: Tokenizer, folder: Path) -> None:
    saved = copy.deepcopy(model)
    patch_weight = saved.model.visual.patch_embed.proj.weight
    patch_weight.data = see_colour(patch_weight.data)
    saved.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
        },
        "preprocessor_config.json": {
            "image_processor_type": "Qwen2VLImageProcessor",
            # Sides are rounded down to multiples of 32, so the upper limit leaves a little room.
            "size": {"shortest_edge": HEIGHT * WIDTH, "longest_edge": HEIGHT * WIDTH + 2048},
            "patch_size": 16,
            "temporal_patch_size": 2,
            "merge_size": 2,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
        "onelook.json": {"recipe": "cua", "name": "demo", "notice": NOTICE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
