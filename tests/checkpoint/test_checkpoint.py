import os
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from onelook.checkpoint import cgroups, open_checkpoint
from onelook.protocol.errors import CheckpointError, SetupError
from support.checkpoints import CHAT_TEMPLATE, write_json
from support.edits import LORA, SHARDS, edited_json, set_field

SETTINGS = "adapter_config.json"


def test_opening_a_folder_imports_nothing_slow(checkpoint):
    script = (
        "import sys; from onelook.checkpoint import open_checkpoint; open_checkpoint(*sys.argv[1:]);"
        "print({'torch', 'numpy', 'huggingface_hub', 'tokenizers'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, checkpoint / "base", checkpoint / "adapter"]
    assert subprocess.check_output(command, text=True).strip() == "set()"


def test_the_recipe_is_known_from_a_pair_of_adapters_or_a_marker_and_never_guessed(base, adapter):
    assert open_checkpoint(base, adapter).recipe == "cua"
    assert open_checkpoint(base).recipe is None
    assert open_checkpoint(base, adapter / "text").recipe is None
    write_json(base / "onelook.json", {"recipe": "stock"})
    assert open_checkpoint(base).recipe == "stock"
    assert open_checkpoint(base, adapter).recipe == "cua"
    write_json(adapter / "onelook.json", {"recipe": "onejev"})
    assert open_checkpoint(base, adapter).recipe == "onejev"


def test_the_name_covers_base_and_adapter_unless_a_marker_gives_one(base, adapter):
    assert open_checkpoint(base, adapter).adapters["text"].name == "base+adapter:text"
    write_json(base / "onelook.json", {"notice": "Random weights."})
    write_json(adapter / "onelook.json", {"name": "mine"})
    checkpoint = open_checkpoint(base, adapter)
    assert (checkpoint.name, checkpoint.adapters["text"].name) == ("mine", "mine:text")
    assert checkpoint.notice == "Random weights."


@pytest.mark.parametrize(("marker", "cause"), [({"recipe": "CUA"}, "recipe is 'CUA'"), ({"recipie": "cua"}, "recipie")])
def test_a_mistyped_marker_is_refused(base, refusal, marker, cause):
    write_json(base / "onelook.json", marker)
    assert cause in refusal(base)


def test_an_adapter_given_alone_names_its_base(checkpoint):
    for opened in open_checkpoint(adapter=checkpoint / "adapter"), open_checkpoint(checkpoint / "adapter"):
        assert (opened.folder, list(opened.adapters)) == (checkpoint / "base", ["text", "multimodal"])


def test_an_adapter_whose_base_is_unclear_asks_for_it(adapter, refusal):
    set_field(adapter / "text" / SETTINGS, "base_model_name_or_path", "/gone/base")
    assert "does not name one base model; name its base with --model" in refusal(adapter)
    assert "was made on '/gone/base', which is not here" in refusal(adapter / "text")


def test_an_adapter_in_the_models_own_folder_is_not_overlooked(base, adapter):
    shutil.copytree(adapter / "text", base, dirs_exist_ok=True)
    assert list(open_checkpoint(base).adapters) == ["text"]


def test_adapter_none_opens_the_base_alone(checkpoint, base, adapter, caplog):
    shutil.copytree(adapter / "text", base, dirs_exist_ok=True)
    assert open_checkpoint(base).adapters and "pass --adapter none" in caplog.text
    assert not open_checkpoint(base, "none").adapters
    alone = open_checkpoint(adapter, "none")
    assert (alone.folder, alone.adapters) == (checkpoint / "base", {})


def test_an_adapter_beside_a_config_without_weights_is_told_its_flag(base, adapter, refusal):
    shutil.copy(base / "config.json", adapter / "text")
    assert "pass it as --adapter" in refusal(adapter / "text")
    assert list(open_checkpoint(adapter=adapter / "text").adapters) == ["text"]


@pytest.mark.parametrize("file", [f"base/{SHARDS[1]}", f"adapter/text/{LORA}"])
def test_a_weight_file_that_is_written_to_is_noticed_for_good(base, adapter, file):
    path = base.parent / file
    checkpoint, before = open_checkpoint(base, adapter), path.stat()
    checkpoint.check_unchanged()
    with path.open("r+b") as handle:
        handle.seek(-2, os.SEEK_END)
        handle.write(b"\1\1")
    for _ in range(2):
        with pytest.raises(CheckpointError, match=f"{path.name} of base\\+adapter was changed while it was in use"):
            checkpoint.check_unchanged()
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file be replaced")
def test_replacing_or_deleting_a_weight_file_leaves_the_open_one_as_it_was(base):
    checkpoint = open_checkpoint(base)
    before = {name: view.sha256() for name, view in checkpoint.weights.items()}
    (base / SHARDS[0]).replace(base / SHARDS[1])
    shutil.rmtree(base)
    checkpoint.check_unchanged()
    assert {name: view.sha256() for name, view in checkpoint.weights.items()} == before


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("./nowhere", "is not a folder, a Hub id"),
        ("", "is not a folder, a Hub id"),
        ("a/b@../../c", "is not a folder, a Hub id"),
        ("base/typo", "there is no folder base/typo"),
        ("base/config.json", "is a file; give the folder"),
        (".", "is not a model"),
    ],
)
def test_what_is_no_model_says_why(base, refusal, monkeypatch, model, cause):
    monkeypatch.chdir(base.parent)
    assert cause in refusal(model)


def test_the_tokenizer_has_all_added_tokens_and_never_truncates_or_pads(base, oracle):
    saved = Tokenizer.from_file(str(base / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    saved.save(str(base / "tokenizer.json"))
    text = "Save the file <think> now<tts_pad><|im_end|>"
    assert open_checkpoint(base).tokenizer().encode(text).ids == oracle.tokenizer.encode(text)


@pytest.mark.parametrize(
    ("file", "field", "value", "cause"),
    [
        ("config.json", "image_token_id", 5, "but config.json says 5"),
        ("tokenizer_config.json", "added_tokens_decoder.7", {"content": "<new>"}, "but tokenizer_config.json says 7"),
        ("tokenizer.json", "model", None, "is not a tokenizer"),
    ],
)
def test_a_tokenizer_that_does_not_fit_is_refused(base, file, field, value, cause):
    set_field(base / file, field, value)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(base).tokenizer()


def test_a_tokenizer_larger_than_the_embedding_is_refused(base):
    saved = open_checkpoint(base).tokenizer()
    saved.add_tokens([f"<extra {n}>" for n in range(64)])
    saved.save(str(base / "tokenizer.json"))
    with pytest.raises(CheckpointError, match="but the model's vocab_size is"):
        open_checkpoint(base).tokenizer()


def test_the_chat_template_is_read_at_once_and_found_where_older_versions_kept_it(base):
    checkpoint = open_checkpoint(base)
    (base / "chat_template.jinja").unlink()
    assert checkpoint.chat_template() == CHAT_TEMPLATE
    with pytest.raises(CheckpointError, match="has no chat template"):
        open_checkpoint(base).chat_template()
    set_field(base / "tokenizer_config.json", "chat_template", "inline")
    assert open_checkpoint(base).chat_template() == "inline"


def test_no_small_file_is_read_after_opening(base):
    write_json(base / "generation_config.json", {"eos_token_id": 3})
    checkpoint = open_checkpoint(base)
    before = checkpoint.tokenizer().to_str(), checkpoint.stop_token_ids()
    for path in base.glob("*.json"):
        path.write_text("overwritten")
    assert (checkpoint.tokenizer().to_str(), checkpoint.stop_token_ids()) == before


def test_generation_stops_on_the_end_of_a_document_and_of_a_turn(base, oracle):
    ends = set(oracle.tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]))
    assert open_checkpoint(base).stop_token_ids() == ends
    write_json(base / "generation_config.json", {"eos_token_id": [3, 4]})
    with edited_json(base / "tokenizer_config.json") as settings:
        del settings["added_tokens_decoder"]
    assert open_checkpoint(base).stop_token_ids() == ends | {3, 4}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such limits")
def test_too_little_memory_says_what_to_do(base, oracle, monkeypatch):
    checkpoint, limits = open_checkpoint(base), []
    weights = sum(p.numel() for name, p in oracle.model("multimodal").named_parameters() if "lora" not in name)
    monkeypatch.setattr(cgroups, "memory_limits", lambda: limits)
    checkpoint.check_memory(4)
    limits.append(2 * weights)
    checkpoint.check_memory(2)
    with pytest.raises(SetupError, match=r"pass --dtype bfloat16 .* or --dtype int8"):
        checkpoint.check_memory(4)
    limits.append(2 * weights - 1)
    with pytest.raises(SetupError, match="available: pass --dtype int8"):
        checkpoint.check_memory(2)
    limits.append(weights)
    with pytest.raises(SetupError, match="available: close other programs"):
        checkpoint.check_memory(2)
