import json
from dataclasses import asdict

import pytest

from onelook.checkpoint import Preprocessing, open_checkpoint
from onelook.checkpoint.config import read_config
from onelook.checkpoint.inventory import model_shapes
from onelook.checkpoint.preprocessing import read_preprocessing
from onelook.protocol.errors import CheckpointError
from support.checkpoints import write_json
from support.edits import edited_json, set_field


def token_ids(config):
    return config.image_token_id, config.video_token_id, config.vision_start_token_id, config.vision_end_token_id


def test_the_published_config_gives_every_vision_field(shared_data):
    config = read_config(shared_data / "qwen3.5/0.8B")
    assert asdict(config.vision) == {
        "depth": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_heads": 12,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 1024,
        "num_position_embeddings": 2304,
        "in_channels": 3,
        "deepstack_visual_indexes": (),
        "hidden_act": "gelu_pytorch_tanh",
        "rope_theta": 10_000,
    }
    assert token_ids(config) == (248056, 248057, 248053, 248054)
    text = config.text
    assert (text.mrope_section, text.mrope_interleaved) == ((11, 11, 10), True)
    assert (text.rope_theta, text.partial_rotary_factor) == (1e7, 0.25)
    published = read_preprocessing(shared_data / "qwen3.5/0.8B", config.vision)
    assert published == Preprocessing(65536, 16777216, (0.5,) * 3, (0.5,) * 3)
    assert read_preprocessing(shared_data / "qwen3.5/2B", config.vision) == published  # which has no such file


def test_the_text_only_config_has_no_vision_fields(shared_data):
    config = read_config(shared_data / "qwen3.5/4B-text-only")
    assert (config.vision, *token_ids(config)) == (None,) * 5
    assert config.text == read_config(shared_data / "qwen3.5/4B").text


@pytest.mark.parametrize("size", ["0.8B", "2B", "4B", "4B-text-only", "9B", "27B"])
def test_each_dense_size_has_the_tensors_that_transformers_builds(shared_data, size):
    import torch
    from transformers import AutoConfig

    from support.checkpoints import LOADERS

    folder = shared_data / "qwen3.5" / size
    with torch.device("meta"):
        model = LOADERS["text" if "text" in size else "multimodal"].from_config(AutoConfig.from_pretrained(folder))
    built = {n.removeprefix("model.").removeprefix("language_model."): p.shape for n, p in model.named_parameters()}
    assert model_shapes(read_config(folder)) == built
    assert ("lm_head.weight" in built) == (size in ("9B", "27B"))


def test_the_inventory_equals_the_published_tensor_list(shared_data):
    published = json.loads((shared_data / "qwen3.5/4B/tensors.json").read_text())
    assert model_shapes(read_config(shared_data / "qwen3.5/4B")) == {
        name.removeprefix("model.").removeprefix("language_model."): tuple(tensor["shape"])
        for name, tensor in published.items()
        if not name.startswith("mtp.")
    }


def test_the_published_mixture_of_experts_is_refused(shared_data):
    with pytest.raises(CheckpointError, match="mixture of experts"):
        read_config(shared_data / "qwen3.5/35B-A3B")


@pytest.mark.parametrize("removed", ["tie_word_embeddings", "text_config.tie_word_embeddings"])
def test_tied_embeddings_are_read_from_either_level(base, removed):
    set_field(base / "config.json", removed, ...)
    assert open_checkpoint(base).config.tie_word_embeddings


def test_the_older_place_for_rotary_settings_gives_the_same_config(base):
    before = read_config(base)
    with edited_json(base / "config.json") as config:
        text = config["text_config"]
        rope = text["rope_scaling"] = text.pop("rope_parameters")
        text |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor")}
        rope["type"] = rope.pop("rope_type")
    assert read_config(base) == before


def test_a_config_saved_by_notepad_is_the_same(base):
    before, path = read_config(base), base / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_config(base) == before


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("model_type", "llama", "model_type is 'llama': only Qwen3.5"),
        ("model_type", "qwen3_5_moe", "mixture of experts"),
        ("text_config.num_experts", 8, "mixture of experts"),
        ("quantization_config", {"quant_method": "fp8"}, "quantized weights"),
        ("quantization", {"bits": 4}, "MLX"),
        ("vision_config.deepstack_visual_indexes", [1], "deepstack layers"),
        ("text_config.rope_parameters.rope_type", "yarn", "rope_type is 'yarn'"),
        ("text_config.rope_scaling", {"type": "yarn"}, "rope_type is given as both 'default' and"),
        ("text_config.rope_theta", 5, "rope_theta is given as both 5 and"),
        ("text_config.rope_parameters.mrope_interleaved", False, "only interleaved M-RoPE"),
        ("text_config.rope_parameters.mrope_section", [3, 3, 3], "mrope_section [3, 3, 3] must add up"),
        ("text_config.hidden_act", "gelu", "text_config.hidden_act is 'gelu'"),
        ("vision_config.hidden_act", "gelu", "vision_config.hidden_act is 'gelu'"),
        ("text_config.attention_bias", True, "biases in attention"),
        ("text_config.attn_output_gate", False, "output gate"),
        ("text_config.layer_types", ["full_attention"], "lists 1 layers, but num_hidden_layers is 4"),
        ("text_config.layer_types", ["sliding_attention"] * 4, "layer_types.0 is 'sliding_attention'"),
        ("text_config.num_key_value_heads", 3, "not a multiple of num_key_value_heads"),
        ("text_config.linear_num_key_heads", 3, "not a multiple of linear_num_key_heads"),
        ("text_config.num_hidden_layers", 10**9, "num_hidden_layers is 1000000000"),
        ("text_config.hidden_size", ..., "text_config.hidden_size is missing"),
        ("text_config.hidden_size", "64", "text_config.hidden_size is '64'"),
        ("text_config.head_dim", True, "text_config.head_dim is True"),
        ("text_config.rms_norm_eps", float("nan"), "rms_norm_eps is nan"),
        ("vision_config.out_hidden_size", 32, "differs from the decoder's hidden_size"),
        ("vision_config.num_heads", 3, "not a multiple of 4 × num_heads"),
        ("vision_config.num_position_embeddings", 60, "not a square"),
        ("image_token_id", ..., "image_token_id is missing"),
        ("image_token_id", 10**6, "outside vocab_size"),
        ("tie_word_embeddings", False, "lm_head.weight is missing"),
    ],
)
def test_a_bad_field_is_refused_by_name(base, refusal, field, value, cause):
    set_field(base / "config.json", field, value)
    assert cause in refusal(base)


def test_two_marks_cannot_share_a_token(base, refusal):
    with edited_json(base / "config.json") as config:
        config["video_token_id"] = config["image_token_id"]
    assert "video_token_id and image_token_id are both" in refusal(base)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("patch_size", 14, "patch_size is 14, but this model needs 16"),
        ("resample", 2, "resample is 2"),
        ("do_normalize", False, "do_normalize is False"),
        ("image_std", [0.5, 0, 0.5], "image_std.1 is 0"),
        ("size.shortest_edge", 2**30, "the least area"),
    ],
)
def test_preprocessing_that_the_model_cannot_follow_is_refused(base, refusal, field, value, cause):
    set_field(base / "preprocessor_config.json", field, value)
    assert cause in refusal(base)


def test_preprocessing_follows_the_same_precedence_as_transformers(base):
    set_field(base / "preprocessor_config.json", "max_pixels", 50_000)
    assert open_checkpoint(base).preprocessing == Preprocessing(4096, 50_000, (0.5,) * 3, (0.5,) * 3)
    nested = json.loads((base / "preprocessor_config.json").read_text()) | {"image_mean": [0.1, 0.2, 0.3]}
    write_json(base / "processor_config.json", {"image_processor": nested})
    assert open_checkpoint(base).preprocessing.mean == (0.1, 0.2, 0.3)
