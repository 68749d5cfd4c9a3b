"""Write a very small random Qwen3.5 with two adapters, in the layout of the published Cua-S1.

Tensor names and shapes come from Transformers and PEFT, so they check our inventory. The answers mean nothing.
"""

import itertools
import json
import string
import zlib

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.oracle import SYSTEM_PROMPT

TEXT = {
    "model_type": "qwen3_5_text",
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
TEXT_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS = {"text": TEXT_TARGETS, "multimodal": [*TEXT_TARGETS, "linear_fc1", "linear_fc2"]}
LOADERS = {"text": AutoModelForCausalLM, "multimodal": AutoModelForImageTextToText}

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"]
NOT_SPECIAL = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
ONLY_IN_CONFIG = ["<|audio_start|>", "<tts_pad>"]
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

CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {%- if message.role not in ['system', 'user', 'assistant'] %}
        {{- raise_exception('Unknown role.') }}
    {%- elif message.role == 'system' and not loop.first %}
        {{- raise_exception('The system message must come first.') }}
    {%- endif %}
    {%- set body %}
        {%- if message.content is string %}
            {{- message.content }}
        {%- else %}
            {%- for part in message.content or [] %}
                {{- part.text if 'text' in part else '<|vision_start|><|image_pad|><|vision_end|>' }}
            {%- endfor %}
        {%- endif %}
    {%- endset %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ body | trim ~ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}
""".strip()


def write_checkpoint(folder, *, tie_word_embeddings=True, vision=None, lora=None, seed=0, **text):
    """Write `base/`, `adapter/text/` and `adapter/multimodal/`, and return `folder`.

    `vision` overrides fields of the vision config, `lora` PEFT's settings, and other keywords the decoder's config.
    """
    base = folder / "base"
    base.mkdir(parents=True)
    ids = _write_tokenizer(base)
    text = TEXT | {"vocab_size": (max(ids.values()) // 64 + 1) * 64, "eos_token_id": ids["<|endoftext|>"]} | text
    vision = VISION | {"out_hidden_size": text["hidden_size"]} | (vision or {})
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text | {"tie_word_embeddings": tie_word_embeddings},
        "vision_config": vision,
        "tie_word_embeddings": tie_word_embeddings,
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
    }
    preprocessor = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 4096, "longest_edge": 16777216},
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "merge_size": vision["spatial_merge_size"],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    write_json(base / "config.json", config)
    write_json(base / "preprocessor_config.json", preprocessor)
    _write_weights(base, seed)
    for modality in TARGETS:
        write_adapter(base, folder / "adapter" / modality, modality, seed=seed, **(lora or {}))
    return folder


def write_adapter(base, folder, modality, *, seed=0, **settings):
    """Write one adapter for `base`, made on the class of model that `modality` uses; `settings` are PEFT's."""
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": TARGETS[modality], "task_type": "CAUSAL_LM"}
    model = get_peft_model(_skeleton(base, modality), LoraConfig(**defaults | settings))
    shapes = get_peft_model_state_dict(model, save_embedding_layers=False)
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.peft_config["default"].save_pretrained(folder)
    tensors = {name: _draw(name, tensor.shape, seed) for name, tensor in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def _skeleton(base, modality):
    config = AutoConfig.from_pretrained(base)
    with torch.random.fork_rng():
        return LOADERS[modality].from_config(config.get_text_config() if modality == "text" else config)


def _draw(name, shape, seed):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))
    if name.endswith(("A_log", "dt_bias")):  # heads that forget within a few tokens, and heads that hardly do
        return torch.linspace(-3.0, 0.0, len(noise)) + 0.2 * noise
    if len(shape) == 1:
        scales_directly = name.endswith("weight") and ("visual" in name or "linear_attn" in name)
        return 0.2 * noise + float(scales_directly)
    gain = 0.15 if "lora_B" in name else 2.0 if "pos_embed" in name else 1.0
    return gain * noise / noise[0].numel() ** 0.5


def _write_weights(base, seed):
    """Two shards that split each layer, in the published types, with an unused `mtp` tensor."""
    shapes = {name: tensor.shape for name, tensor in _skeleton(base, "multimodal").named_parameters()}
    shapes["mtp.norm.weight"] = shapes["model.language_model.norm.weight"]
    routes = {name: f"model-0000{1 + ('.mlp.' in name)}-of-00002.safetensors" for name in shapes}
    types = {n: torch.float32 if n.endswith(("A_log", "linear_attn.norm.weight")) else torch.bfloat16 for n in shapes}
    for shard in set(routes.values()):
        tensors = {name: _draw(name, shapes[name], seed).to(types[name]) for name in shapes if routes[name] == shard}
        save_file(tensors, base / shard, {"format": "pt"})
    write_json(base / "model.safetensors.index.json", {"metadata": {}, "weight_map": routes})


def _write_tokenizer(base):
    """Train byte-level BPE until each word of the corpus is one token. Returns the added tokens' ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=4096, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens([AddedToken(f"<|{name}|>", special=True, normalized=False) for name in SPECIAL])
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in NOT_SPECIAL])
    tokenizer.save(str(base / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in ONLY_IN_CONFIG])
    added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {number: token.__getstate__() for number, token in added.items()},
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
    }
    write_json(base / "tokenizer_config.json", settings)
    (base / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
    return {token.content: number for number, token in added.items()}
