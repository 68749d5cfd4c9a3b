"""Every tensor that a config calls for, under names without a prefix, and how a file's tensors differ from that."""

import re
from collections.abc import Iterable, Mapping

from onelook.checkpoint.config import Config, TextConfig, VisionConfig
from onelook.checkpoint.tensor_file import FLOAT_TYPES, TensorView

Shapes = dict[str, tuple[int, ...]]

# Transformers' model classes hold the same modules under different prefixes, which a plain name leaves off.
_PARENTS = re.compile(r"(?:model\.|language_model\.)*")
_TABLES = ("embed_tokens", "visual.pos_embed")
HEAD = "lm_head"


def split_prefix(name: str) -> tuple[str, str]:
    """`model.language_model.norm.weight` is (`model.language_model.`, `norm.weight`)."""
    rest = _PARENTS.sub("", name, count=1)
    return name.removesuffix(rest), rest


def is_visual(name: str) -> bool:
    return name.startswith("visual.")


def model_shapes(config: Config) -> Shapes:
    text = config.text
    table = (text.vocab_size, text.hidden_size)
    shapes: Shapes = {"embed_tokens.weight": table, "norm.weight": (text.hidden_size,)}
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = table
    for number, kind in enumerate(text.layer_types):
        mixer = _attention(text) if kind == "full_attention" else _delta_net(text)
        shapes |= _under(f"layers.{number}", mixer | _mlp_and_norms(text))
    return shapes | (_under("visual", _tower(config.vision)) if config.vision else {})


def linear_modules(shapes: Shapes) -> Shapes:
    """The modules that a LoRA may adapt, with their (outputs, inputs). A tied model has an `lm_head` too."""
    matrices: Shapes = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if len(shape) == 2}
    head: Shapes = {HEAD: matrices["embed_tokens"]} if "embed_tokens" in matrices else {}
    return {name: shape for name, shape in matrices.items() if name not in _TABLES} | head


def differences(expected: Shapes, found: Mapping[str, TensorView]) -> list[str]:
    """One line for each tensor that is misshapen, wrongly typed, missing or extra."""
    faults = []
    for name, view in found.items():
        if name in expected and view.shape != expected[name]:
            faults.append(f"{name} has shape {list(view.shape)}, expected {list(expected[name])}")
        if name in expected and view.dtype not in FLOAT_TYPES:
            faults.append(f"{name} has dtype {view.dtype}, expected one of {', '.join(FLOAT_TYPES)}")
    faults += [f"{name} is missing" for name in expected if name not in found]
    return faults + [f"{view.name!r} is extra: nothing would use it" for n, view in found.items() if n not in expected]


def by_plain_name(views: Iterable[tuple[str, TensorView]]) -> tuple[dict[str, TensorView], list[str]]:
    """Collect (plain name, tensor) pairs, with a fault wherever two tensors mean the same one."""
    found: dict[str, TensorView] = {}
    faults = []
    for name, view in views:
        if found.setdefault(name, view) is not view:
            faults.append(f"{found[name].name!r} and {view.name!r} are two names for one tensor")
    return found, faults


def _under(parent: str, shapes: Shapes) -> Shapes:
    return {f"{parent}.{name}": shape for name, shape in shapes.items()}


def _mlp_and_norms(text: TextConfig) -> Shapes:
    up = (text.intermediate_size, text.hidden_size)
    norms = dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (text.hidden_size,))
    return {"mlp.gate_proj.weight": up, "mlp.up_proj.weight": up, "mlp.down_proj.weight": up[::-1], **norms}


def _attention(text: TextConfig) -> Shapes:
    queries = text.num_attention_heads * text.head_dim
    keys = (text.num_key_value_heads * text.head_dim, text.hidden_size)
    return {
        "self_attn.q_proj.weight": (2 * queries, text.hidden_size),  # holds each head's gate too
        "self_attn.k_proj.weight": keys,
        "self_attn.v_proj.weight": keys,
        "self_attn.o_proj.weight": (text.hidden_size, queries),
        "self_attn.q_norm.weight": (text.head_dim,),
        "self_attn.k_norm.weight": (text.head_dim,),
    }


def _delta_net(text: TextConfig) -> Shapes:
    heads = text.linear_num_value_heads
    values = heads * text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * text.linear_key_head_dim + values
    return {
        "linear_attn.in_proj_qkv.weight": (channels, text.hidden_size),
        "linear_attn.in_proj_z.weight": (values, text.hidden_size),
        "linear_attn.in_proj_a.weight": (heads, text.hidden_size),
        "linear_attn.in_proj_b.weight": (heads, text.hidden_size),
        "linear_attn.conv1d.weight": (channels, 1, text.linear_conv_kernel_dim),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (text.linear_value_head_dim,),
        "linear_attn.out_proj.weight": (text.hidden_size, values),
    }


def _with_bias(module: str, *shape: int) -> Shapes:
    return {f"{module}.weight": shape, f"{module}.bias": shape[:1]}


def _tower(vision: VisionConfig) -> Shapes:
    hidden, side = vision.hidden_size, vision.patch_size
    merged = hidden * vision.spatial_merge_size**2
    block = (
        _with_bias("norm1", hidden)
        | _with_bias("attn.qkv", 3 * hidden, hidden)
        | _with_bias("attn.proj", hidden, hidden)
        | _with_bias("norm2", hidden)
        | _with_bias("mlp.linear_fc1", vision.intermediate_size, hidden)
        | _with_bias("mlp.linear_fc2", hidden, vision.intermediate_size)
    )
    shapes = _with_bias("patch_embed.proj", hidden, vision.in_channels, vision.temporal_patch_size, side, side)
    shapes["pos_embed.weight"] = (vision.num_position_embeddings, hidden)
    for number in range(vision.depth):
        shapes |= _under(f"blocks.{number}", block)
    return (
        shapes
        | _with_bias("merger.norm", hidden)
        | _with_bias("merger.linear_fc1", merged, merged)
        | _with_bias("merger.linear_fc2", vision.out_hidden_size, merged)
    )
