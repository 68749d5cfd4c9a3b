"""`config.json`, typed. Field names are Transformers'."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from onelook.checkpoint.faults import refuse
from onelook.checkpoint.files import read_json, typed

Size = Annotated[int, Field(strict=True, gt=0, lt=2**31)]
Depth = Annotated[int, Field(strict=True, gt=0, le=1024)]
Index = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
LayerType = Literal["linear_attention", "full_attention"]

_TOKEN_IDS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")

# Settings for which the model code has one behaviour: the values that mean it, and what any other asks for.
_Only = dict[str, tuple[tuple[object, ...], str]]
_MODEL_ONLY: _Only = {
    "quantization_config": ((), "quantized weights are not supported; use the original checkpoint"),
    "quantization": ((), "quantized MLX conversions are not supported; use the original checkpoint"),
}
_TEXT_ONLY: _Only = {
    "num_experts": ((0,), "mixture of experts is not supported; use a dense size"),
    "hidden_act": (("silu", "swish"), "only silu is supported"),
    "attention_bias": ((False,), "biases in attention are not supported"),
    "attn_output_gate": ((True,), "attention without its output gate is not supported"),
    "mlp_only_layers": (([],), "layers without a mixer are not supported"),
    "use_sliding_window": ((False,), "sliding windows are not supported"),
    "rope_type": (("default",), "only the default rope type is supported"),
    "mrope_interleaved": ((True,), "only interleaved M-RoPE is supported"),
}
_VISION_ONLY: _Only = {
    "deepstack_visual_indexes": (([],), "deepstack layers are not supported"),
    "hidden_act": (("gelu_pytorch_tanh",), "only gelu_pytorch_tanh is supported"),
    "in_channels": ((3,), "only RGB is supported"),
    "rope_type": (("axial", "default"), "only the axial rope type is supported"),
}


@dataclass(frozen=True)
class TextConfig:
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    linear_conv_kernel_dim: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    rope_theta: Positive
    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 0.25
    mrope_section: tuple[Index, Index, Index] = (11, 11, 10)
    mrope_interleaved: StrictBool = True
    layer_types: tuple[LayerType, ...] = ()
    full_attention_interval: Size = 4
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Size = 32768
    hidden_act: str = "silu"
    eos_token_id: Index | tuple[Index, ...] | None = None

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)


@dataclass(frozen=True)
class VisionConfig:
    depth: Depth
    hidden_size: Size
    intermediate_size: Size
    num_heads: Size
    patch_size: Size
    spatial_merge_size: Size
    temporal_patch_size: Size
    out_hidden_size: Size
    num_position_embeddings: Size
    in_channels: Size = 3
    deepstack_visual_indexes: tuple[Index, ...] = ()
    hidden_act: str = "gelu_pytorch_tanh"
    rope_theta: Positive = 10_000.0


@dataclass(frozen=True)
class Config:
    """For a text-only checkpoint, `vision` and the four token ids are `None`."""

    text: TextConfig
    vision: VisionConfig | None = None
    image_token_id: Index | None = None
    video_token_id: Index | None = None
    vision_start_token_id: Index | None = None
    vision_end_token_id: Index | None = None
    tie_word_embeddings: StrictBool = False


def read_config(folder: Path) -> Config:
    raw, where = read_json(folder, "config.json"), folder / "config.json"
    refuse(where, [*_other_architecture(raw), *_unsupported(raw, _MODEL_ONLY)])
    section = ("text_config",) if "text_config" in raw else ()
    text = _flatten(raw.get("text_config", raw), where, *section)
    refuse(where, list(_unsupported(text, _TEXT_ONLY, *section)))
    # Where both levels have the tie flag, the outer one wins, as in Transformers.
    fields = {
        "text": _with_layer_types(typed(TextConfig, text, where, *section)),
        "tie_word_embeddings": raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
    }
    if raw.get("vision_config") is not None:
        vision = _flatten(raw["vision_config"], where, "vision_config")
        refuse(where, list(_unsupported(vision, _VISION_ONLY, "vision_config")))
        fields["vision"] = typed(VisionConfig, vision, where, "vision_config")
        fields |= {name: raw.get(name) for name in _TOKEN_IDS}
    config = typed(Config, fields, where)
    refuse(where, [*_text_contradictions(config.text), *_vision_contradictions(config)])
    return config


def _other_architecture(raw: dict[str, Any]) -> Iterator[str]:
    kind = raw.get("model_type")
    if kind in ("qwen3_5_moe", "qwen3_5_moe_text"):
        yield f"model_type is {kind!r}: {_TEXT_ONLY['num_experts'][1]}"
    elif kind not in ("qwen3_5", "qwen3_5_text"):
        yield f"model_type is {kind!r}: only Qwen3.5 (qwen3_5 or qwen3_5_text) is supported"


def _unsupported(fields: dict[str, Any], only: _Only, *section: str) -> Iterator[str]:
    for name, (allowed, reason) in only.items():
        if fields.get(name) not in (None, *allowed):
            value = "set" if isinstance(fields[name], dict) else repr(fields[name])
            yield f"{'.'.join((*section, name))} is {value}: {reason}"


def _flatten(section: object, where: Path, *inside: str) -> dict[str, Any]:
    """Bring the rotary settings up beside the others: versions of Transformers keep them in three places."""
    fields = {name: value for name, value in typed(dict, section, where, *inside).items() if value is not None}
    for group in ("rope_parameters", "rope_scaling"):
        for key, value in typed(dict, fields.get(group, {}), where, *inside, group).items():
            name = "rope_type" if key == "type" else key
            if name in fields and fields[name] != value:
                refuse(where, [f"{name} is given as both {fields[name]!r} and, in {group}, {value!r}"])
            fields[name] = value
    return fields


def _with_layer_types(text: TextConfig) -> TextConfig:
    layers = range(1, text.num_hidden_layers + 1)
    regular: list[LayerType] = [
        "linear_attention" if n % text.full_attention_interval else "full_attention" for n in layers
    ]
    return replace(text, layer_types=text.layer_types or tuple(regular))


def _text_contradictions(text: TextConfig) -> Iterator[str]:
    if len(text.layer_types) != text.num_hidden_layers:
        yield f"layer_types lists {len(text.layer_types)} layers, but num_hidden_layers is {text.num_hidden_layers}"
    for many, few in ("num_attention_heads", "num_key_value_heads"), ("linear_num_value_heads", "linear_num_key_heads"):
        if getattr(text, many) % getattr(text, few):
            yield f"{many} ({getattr(text, many)}) is not a multiple of {few} ({getattr(text, few)})"
    if 2 * sum(text.mrope_section) != text.rotary_dim or not text.rotary_dim:
        yield (
            f"mrope_section {list(text.mrope_section)} must add up to half of "
            f"head_dim × partial_rotary_factor ({text.rotary_dim})"
        )


def _vision_contradictions(config: Config) -> Iterator[str]:
    if (vision := config.vision) is None:
        return
    if vision.out_hidden_size != config.text.hidden_size:
        yield (
            f"vision_config.out_hidden_size ({vision.out_hidden_size}) differs from "
            f"the decoder's hidden_size ({config.text.hidden_size})"
        )
    if vision.hidden_size % (4 * vision.num_heads):  # RoPE turns pairs: half by row, half by column
        yield f"vision_config.hidden_size ({vision.hidden_size}) is not a multiple of 4 × num_heads"
    if round(vision.num_position_embeddings**0.5) ** 2 != vision.num_position_embeddings:
        yield f"vision_config.num_position_embeddings ({vision.num_position_embeddings}) is not a square"
    seen: dict[int, str] = {}
    for name in _TOKEN_IDS:
        if (token := getattr(config, name)) is None:
            yield f"{name} is missing"
        elif token >= config.text.vocab_size:
            yield f"{name} ({token}) is outside vocab_size ({config.text.vocab_size})"
        elif seen.setdefault(token, name) != name:
            yield f"{name} and {seen[token]} are both {token}"
