import gc
import json
import os
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from onelook.checkpoint import BrokenCheckpointError, open_checkpoint
from support.edits import (
    INDEX,
    LORA,
    SHARDS,
    edited_header,
    edited_json,
    edited_tensors,
    edited_weights,
    join_header,
    make_text_only,
    rename,
    split_header,
)

NORM = "model.language_model.norm.weight"
OTHER_NORM = "model.language_model.layers.0.input_layernorm.weight"
EMBEDDING = "model.language_model.embed_tokens.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5329398688\n"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


def test_views_hold_what_the_safetensors_library_reads(base):
    stored = load_file(base / SHARDS[0]) | load_file(base / SHARDS[1])
    views = open_checkpoint(base).weights.values()
    assert {view.name for view in views} == stored.keys() - {"mtp.norm.weight"}
    for view in views:
        torch.testing.assert_close(view.tensor(), stored[view.name], rtol=0, atol=0)


@posix_only
def test_a_tensor_is_mapped_and_outlives_its_checkpoint_and_its_file(base):
    expected = load_file(base / SHARDS[0])[EMBEDDING].clone()
    view = open_checkpoint(base).weights["embed_tokens.weight"]
    shutil.rmtree(base)
    tensor = view.tensor()
    assert tensor.data_ptr() == view.tensor().data_ptr()
    view.release()
    del view
    gc.collect()
    assert torch.equal(tensor, expected)


def test_writing_to_a_tensor_leaves_the_file_alone(base):
    before = (base / SHARDS[0]).read_bytes()
    open_checkpoint(base).weights["norm.weight"].tensor().zero_()
    assert (base / SHARDS[0]).read_bytes() == before


def test_every_faulty_tensor_of_base_and_adapter_is_in_one_report(base, adapter):
    with edited_weights(base) as tensors:
        del tensors["model.visual.merger.norm.bias"]
        tensors["model.language_model.stray.weight"] = torch.zeros(1)
        tensors[NORM] = torch.zeros(65)
        tensors[OTHER_NORM] = torch.zeros(64, dtype=torch.int8)
    with edited_tensors(adapter / "text" / LORA) as tensors:
        del tensors["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"]
    with pytest.raises(BrokenCheckpointError) as caught:
        open_checkpoint(base, adapter)
    assert len(caught.value.faults) == 5
    for cause in (
        "visual.merger.norm.bias is missing",
        "'model.language_model.stray.weight' is extra",
        "norm.weight has shape [65], expected [64]",
        "layers.0.input_layernorm.weight has dtype I8",
        "layers.0.mlp.up_proj.lora_B.weight is missing",
    ):
        assert cause in str(caught.value)


def test_a_long_report_is_cut_short_only_in_the_message(base):
    with edited_weights(base) as tensors:
        rename(tensors, lambda name: None if "visual" in name else name)
    with pytest.raises(BrokenCheckpointError, match="and 21 more, which `onelook inspect` lists") as caught:
        open_checkpoint(base)
    assert len(caught.value.faults) == 33


def test_one_tensor_under_two_prefixes_is_refused(base, refusal):
    with edited_weights(base) as tensors:
        tensors["model.norm.weight"] = tensors[NORM] + 1
    assert "two names for one tensor" in refusal(base)


def test_a_tied_head_may_be_stored_again_but_not_differ(base, refusal):
    with edited_weights(base) as tensors:
        tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
    assert "lm_head.weight" not in open_checkpoint(base).weights
    gc.collect()
    with edited_weights(base) as tensors:
        tensors["lm_head.weight"][-1, -1] += 1
    assert "lm_head.weight differs from embed_tokens.weight" in refusal(base)


def test_a_duplicate_key_in_a_header_is_refused(base, refusal):
    text, data = split_header(base / SHARDS[0])
    join_header(base / SHARDS[0], f'{{"{NORM}": {json.dumps(json.loads(text)[NORM])}, {text[1:]}', data)
    assert f"duplicate key '{NORM}'" in refusal(base)


@pytest.mark.parametrize(("file", "key"), [(INDEX, NORM), ("config.json", "head_dim")])
def test_a_duplicate_key_in_an_index_or_config_is_refused(base, refusal, file, key):
    (base / file).write_text((base / file).read_text().replace(f'"{key}":', f'"{key}": 1, "{key}":'))
    assert f"{file} has the duplicate key '{key}'" in refusal(base)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(base, refusal, length):
    (base / SHARDS[1]).write_bytes((base / SHARDS[1]).read_bytes()[:length])
    assert f"{SHARDS[1]} is truncated" in refusal(base)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data_offsets": [0, 128]}, "overlap"),
        ({"data_offsets": [2**40, 2**40 + 128]}, "an offset is out of range"),
        ({"data_offsets": [2**64, 2**64 + 128]}, "overflows"),
        ({"shape": [2**32, 2**32]}, "overflows"),
        ({"data_offsets": [-128, 0]}, "negative"),
        ({"data_offsets": [128, 0]}, "offsets span -128"),
        ({"shape": [64.0]}, "not a whole number"),
        ({"dtype": "F32"}, "takes 256 bytes as F32 [64], but its offsets span 128"),
        ({"dtype": "Q4"}, "unknown dtype 'Q4'"),
        ({"shape": None}, "needs a dtype, a shape and two data_offsets"),
    ],
)
def test_a_bad_header_entry_is_refused(base, refusal, change, cause):
    with edited_header(base / SHARDS[0]) as header:
        header[NORM] |= change
    assert cause in refusal(base)


def test_bytes_outside_every_tensor_are_refused(base, refusal):
    (base / SHARDS[0]).write_bytes((base / SHARDS[0]).read_bytes() + b"abc")
    assert "3 bytes that belong to no tensor" in refusal(base)


def test_a_tensor_routed_to_a_shard_that_lacks_it_is_refused(base, refusal):
    with edited_json(base / INDEX) as index:
        index["weight_map"][NORM] = SHARDS[1]
    assert f"'{NORM}' is routed to {SHARDS[1]}, which lacks it" in refusal(base)


def test_a_tensor_in_two_shards_is_refused(base, refusal):
    with edited_tensors(base / SHARDS[1]) as tensors:
        tensors[NORM] = torch.zeros(64)
    assert f"'{NORM}' is present in both" in refusal(base)


def test_a_tensor_that_the_index_omits_is_refused(base, refusal):
    with edited_json(base / INDEX) as index:
        del index["weight_map"][NORM]
    assert "not in the index" in refusal(base)


def test_a_missing_shard_is_named(base, refusal):
    (base / SHARDS[1]).unlink()
    assert f"{SHARDS[1]} is missing" in refusal(base)


@pytest.mark.parametrize("name", ["{absolute}", "../base/{name}", "..\\base\\{name}", "C:{name}", "a\0b"])
def test_a_shard_name_that_leaves_the_folder_is_refused(base, refusal, name):
    with edited_json(base / INDEX) as index:
        index["weight_map"][NORM] = name.format(absolute=base / SHARDS[0], name=SHARDS[0])
    assert "must be a plain relative path without '..'" in refusal(base)


@posix_only
def test_symlinks_may_stay_inside_the_checkpoint_but_not_lead_out(base, tmp_path, refusal):
    shard = base / SHARDS[0]
    shard.symlink_to(shard.rename(base / "inside"))
    (tmp_path / "link").symlink_to(base)
    assert "norm.weight" in open_checkpoint(tmp_path / "link").weights
    (base / "inside").symlink_to((base / "inside").rename(tmp_path / "outside"))
    assert "a symlink that leads out of the checkpoint" in refusal(base)


@posix_only
def test_a_pipe_is_refused_instead_of_waited_on(base, refusal):
    (base / SHARDS[0]).unlink()
    os.mkfifo(base / SHARDS[0])
    assert "not a regular file" in refusal(base)


@pytest.mark.parametrize("file", [f"base/{SHARDS[0]}", "base/tokenizer.json", f"adapter/text/{LORA}"])
def test_a_git_lfs_pointer_says_so(base, adapter, refusal, file):
    (base.parent / file).write_text(LFS_POINTER)
    assert "is a Git LFS pointer" in refusal(base, adapter)


def test_gguf_says_so_as_a_file_a_folder_or_a_renamed_shard(base, tmp_path, refusal):
    (tmp_path / "converted").mkdir()
    for path in tmp_path / "converted/model-Q8_0.gguf", base / SHARDS[0]:
        path.write_bytes(b"GGUF\x03" + bytes(100))
    for given in tmp_path / "converted/model-Q8_0.gguf", tmp_path / "converted", base:
        assert "is a GGUF conversion" in refusal(given)


@pytest.mark.parametrize("sign", ["metadata", "convolution", "tower"])
def test_an_mlx_conversion_says_so(base, refusal, sign):
    with edited_weights(base, "mlx" if sign == "metadata" else "pt") as tensors:
        if sign == "convolution":
            tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if "conv1d" in name}
        if sign == "tower":
            rename(tensors, lambda name: name.replace("model.visual", "vision_tower"))
    assert "is an MLX conversion, whose norms are already shifted by one" in refusal(base)


def test_pickles_are_refused_unopened(base, adapter, refusal):
    (base / INDEX).rename(base / "pytorch_model.bin")
    (adapter / "text" / LORA).rename(adapter / "text/adapter_model.bin")
    report = refusal(base, adapter)
    assert "pytorch_model.bin is a pickle" in report
    assert "adapter_model.bin is a pickle" in report


def test_a_checkpoints_code_is_not_run(base):
    (base / "custom.py").write_text("raise SystemExit")
    with edited_json(base / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    assert open_checkpoint(base).tokenizer().token_to_id("A") is not None


@pytest.mark.parametrize("stripped", [False, True])
def test_the_vision_tower_and_its_lora_open_alone(checkpoint, base, adapter, stripped):
    if stripped:
        (base / "tokenizer.json").unlink()
        with edited_weights(base) as tensors:
            rename(tensors, lambda name: name.removeprefix("model.") if "visual" in name else None)
        with edited_tensors(adapter / "multimodal" / LORA) as tensors:
            rename(tensors, lambda name: name if "visual" in name else None)
    else:
        (base / SHARDS[1]).rename(base / "kept")
        with edited_tensors(base / "kept") as tensors, edited_json(base / INDEX) as index:
            rename(tensors, lambda name: name if "visual" in name else None)
            index["weight_map"] |= dict.fromkeys(tensors, "kept")  # the decoder's MLPs are now in a missing shard
    whole = open_checkpoint(checkpoint / "base", checkpoint / "adapter")
    alone = open_checkpoint(base, adapter, vision_only=True)
    assert list(alone.adapters) == ["multimodal"]
    for ours, all_of_them in (
        (alone.weights, whole.weights),
        (alone.adapters["multimodal"].tensors(), whole.adapters["multimodal"].tensors()),
    ):
        expected = {name: view.sha256() for name, view in all_of_them.items() if name.startswith("visual.")}
        assert {name: view.sha256() for name, view in ours.items()} == expected != {}


def test_a_text_only_model_has_no_tower_to_open(base, refusal):
    make_text_only(base)
    assert "no vision tower" in refusal(base, vision_only=True)
