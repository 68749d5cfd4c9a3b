"""What an adapter brings beside its LoRA is used, or refused by name."""

import json
import shutil

import pytest
import torch

import onelook
from onelook.checkpoint import open_checkpoint
from onelook.protocol.errors import CheckpointError, RequestError
from onelook.protocol.wire import parse_request
from support.checkpoints import CHAT_TEMPLATE, write_adapter, write_checkpoint, write_json
from support.edits import LORA, edited_tensors, edited_weights, set_field
from support.forms import BODIES, assert_answers
from support.oracle import Oracle

TOKENIZER = ("tokenizer.json", "tokenizer_config.json")


def copy_files(names, source, folder):
    for name in names:
        shutil.copy(source / name, folder)


@pytest.mark.parametrize("place", ["multimodal", "."])
def test_its_image_settings_answer(checkpoint, oracle, base, adapter, place):
    set_field(base / "preprocessor_config.json", "size.longest_edge", 4096.0)
    set_field(base / "preprocessor_config.json", "image_std", [0.25] * 3)
    copy_files(["preprocessor_config.json"], base, adapter / place)
    changed, body = Oracle(base, adapter), BODIES["multimodal"]
    assert changed.probabilities(body)["q"] != pytest.approx(oracle.probabilities(body)["q"], abs=1e-3)
    assert_answers(changed, checkpoint / "base", adapter)


def test_its_tokenizer_answers(checkpoint, base, adapter):
    """The reference rebuilds a tokenizer from its class, so the same model with the files in its base is compared."""
    set_field(base / "tokenizer.json", "normalizer", {"type": "Replace", "pattern": {"String": "Save"}, "content": "x"})
    shutil.copytree(adapter / "text", own := adapter / "own")
    copy_files(TOKENIZER, base, own)

    def answer(model, adapter):
        with onelook.load(model, adapter=adapter, recipe="cua", device="cpu", dtype="float32", warm_up=False) as engine:
            return engine.submit(parse_request(BODIES["text"])).result().answers["q"].probabilities

    plain = checkpoint / "base"
    assert answer(plain, own) == answer(base, adapter / "text") != answer(plain, adapter / "text")


def test_a_pair_with_two_tokenizers_is_refused_unless_they_encode_alike(base, adapter, refusal):
    copy_files(TOKENIZER, base, adapter / "text")
    set_field(adapter / "text/tokenizer.json", "truncation", None)
    assert open_checkpoint(base, adapter).tokenizer_folder == adapter / "text"
    set_field(adapter / "text/tokenizer.json", "normalizer", {"type": "Lowercase"})
    assert "differ in their normalizer" in refusal(base, adapter)


def test_a_slow_tokenizer_is_refused_if_its_tokens_are_not_the_bases(base, adapter, refusal):
    words = json.loads((base / "tokenizer.json").read_bytes())["model"]["vocab"]
    write_json(adapter / "vocab.json", words)
    assert open_checkpoint(base, adapter).tokenizer_folder == base
    write_json(adapter / "vocab.json", words | {"A": words["B"], "B": words["A"]})
    assert "vocab.json differs from the base's vocabulary" in refusal(base, adapter)


def test_its_chat_template_is_used_and_must_fit_the_recipe(base, adapter):
    never_thinks = CHAT_TEMPLATE.replace("if enable_thinking is false", "if true")
    (adapter / "multimodal/chat_template.jinja").write_text(never_thinks)
    checkpoint = open_checkpoint(base, adapter)
    assert checkpoint.chat_template() == never_thinks
    checkpoint.check_recipe("onejev")
    checkpoint.check_recipe("stock")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja writes .* where the cua recipe writes"):
        onelook.load(base, adapter=adapter, device="cpu")


@pytest.mark.parametrize("name", ["4B", "0.8B"])
def test_the_published_templates_fit_every_recipe(shared_data, base, adapter, name):
    shutil.copy(shared_data / "qwen3.5" / name / "chat_template.jinja", adapter)
    checkpoint = open_checkpoint(base, adapter)
    assert checkpoint.text_files.adapter_templates
    for recipe in "cua", "onejev", "stock":
        checkpoint.check_recipe(recipe)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("tied", [True, False])
def test_a_lora_on_the_head_as_peft_saves_it(checkpoint, tmp_path, tied):
    base = (checkpoint if tied else write_checkpoint(tmp_path, tie_word_embeddings=False)) / "base"
    for key in BODIES:
        write_adapter(base, tmp_path / "lora" / key, key, target_modules=["up_proj", "lm_head"])
    oracle = Oracle(base, tmp_path / "lora")
    for key in BODIES:
        oracle.model(key).save_pretrained(tmp_path / "saved" / key)
    assert_answers(oracle, base, tmp_path / "saved")
    with edited_tensors(tmp_path / "saved/text" / LORA) as tensors:
        tensors["base_model.model.lm_head.base_layer.weight"][5] += 1
    with pytest.raises(CheckpointError, match=r"lm_head\.base_layer\.weight' differs from the base's"):
        open_checkpoint(base, tmp_path / "saved")


def test_following_the_remedy_for_a_stale_tie_flag_opens_the_model(base, refusal):
    set_field(base / "config.json", "tie_word_embeddings", False)
    assert "set tie_word_embeddings to true in config.json" in refusal(base)
    with edited_weights(base) as tensors:
        tensors["lm_head.weight"] = torch.ones_like(tensors["model.language_model.embed_tokens.weight"])
    assert "lm_head.weight" in open_checkpoint(base).weights
    set_field(base / "config.json", "tie_word_embeddings", True)
    assert "set that to false in config.json" in refusal(base)


def test_only_an_adapter_that_could_serve_both_modalities_is_told_how(base, adapter, tmp_path):
    decoder_only = write_adapter(base, tmp_path / "lora", "multimodal", target_modules=["q_proj"])
    with pytest.raises(RequestError, match=r'add "modalities": \["text", "multimodal"\] to its onelook\.json'):
        open_checkpoint(base, decoder_only).adapter_for("text")
    with pytest.raises(RequestError, match=r"cannot answer about text$"):
        open_checkpoint(base, adapter / "multimodal").adapter_for("text")
