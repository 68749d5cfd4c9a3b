"""Each form in which people really have a model gives the answers of Transformers + PEFT."""

import json
import shutil

import pytest
import torch

from support.checkpoints import write_adapter, write_checkpoint
from support.edits import (
    LORA,
    SHARDS,
    edited_tensors,
    edited_weights,
    join_header,
    make_text_only,
    rename,
    split_header,
)
from support.forms import BODIES, assert_answers
from support.oracle import Oracle


def save_again(oracle, model, folder, **options):
    """As Transformers saves a model and its processor."""
    model.save_pretrained(folder, **options)
    oracle.tokenizer.save_pretrained(folder)
    settings = json.loads((oracle.base / "preprocessor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    shutil.copy(oracle.base / "preprocessor_config.json", folder)
    return folder


def test_untied_embeddings_with_the_proportions_of_the_large_sizes(tmp_path):
    large = {"linear_num_value_heads": 6, "num_attention_heads": 12, "vision": {"hidden_size": 72, "num_heads": 1}}
    write_checkpoint(tmp_path, tie_word_embeddings=False, **large)
    assert_answers(Oracle(tmp_path / "base", tmp_path / "adapter"), tmp_path / "base", tmp_path / "adapter")


@pytest.mark.parametrize(("dtype", "shard_size"), [("float16", "1GB"), ("float32", "300KB")])
def test_saved_again_by_transformers(base, adapter, tmp_path, dtype, shard_size):
    source = Oracle(base, dtype=dtype)
    saved = save_again(source, source.model("multimodal"), tmp_path / "saved", max_shard_size=shard_size)
    assert_answers(Oracle(saved, adapter), saved, adapter)


def test_saved_again_by_transformers_as_a_text_model(base, adapter, tmp_path):
    source = Oracle(base)
    saved = save_again(source, source.model("text"), tmp_path / "saved")
    assert_answers(Oracle(saved, adapter), saved, adapter, only="text")


def test_text_only_with_plain_prefixes(base, adapter):
    make_text_only(base)
    assert_answers(Oracle(base, adapter), base, adapter, only="text")


def test_saved_without_the_outer_prefix(oracle, base, adapter):
    with edited_weights(base) as tensors:
        rename(tensors, lambda name: name.removeprefix("model."))
    assert_answers(oracle, base, adapter)


def test_unaligned_tensors(oracle, base, adapter):
    for path in base / SHARDS[0], base / SHARDS[1], adapter / "multimodal" / LORA:
        header, data = split_header(path)
        join_header(path, header + " ", data)
    assert_answers(oracle, base, adapter)


def test_a_merged_fine_tune(base, adapter, tmp_path):
    source = Oracle(base, adapter)
    saved = save_again(source, source.model("multimodal").merge_and_unload(), tmp_path / "merged")
    assert_answers(Oracle(saved), saved)


def test_a_pair_of_adapters_given_alone(oracle, checkpoint):
    assert_answers(oracle, None, checkpoint / "adapter")


@pytest.mark.parametrize("modality", ["text", "multimodal"])
def test_a_lone_adapter_saved_again_by_peft_and_given_alone(oracle, tmp_path, modality):
    oracle.model(modality).save_pretrained(tmp_path / "saved")
    assert_answers(oracle, None, tmp_path / "saved", only=modality)


def test_adapters_in_half_precision(base, adapter):
    for modality, dtype in ("text", torch.float16), ("multimodal", torch.bfloat16):
        with edited_tensors(adapter / modality / LORA) as tensors:
            tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items()}
    assert_answers(Oracle(base, adapter), base, adapter)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"rank_pattern": {"up_proj": 2, "k_proj": 7}, "alpha_pattern": {"gate_proj": 20, "down_proj": 1}},
        {"target_modules": ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]},
        {"target_modules": ["in_proj_b", "v_proj", "0.mlp.up_proj", "qkv"]},
        {"target_modules": "all-linear"},
    ],
    ids=["rslora", "patterns", "deltanet", "scattered", "all-linear"],
)
def test_other_lora_settings(base, tmp_path, settings):
    for modality in BODIES:
        write_adapter(base, tmp_path / "lora" / modality, modality, **settings)
    assert_answers(Oracle(base, tmp_path / "lora"), base, tmp_path / "lora")
