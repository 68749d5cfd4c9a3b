import shutil

import pytest
import torch

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.fingerprint import fingerprints
from support.checkpoints import write_json
from support.edits import LORA, edited_json, edited_tensors, edited_weights, set_field

SETTINGS = {"precision": "float32", "recipe": "cua", "max_pixels": 4096}


def of(*folders, **settings):
    return fingerprints(open_checkpoint(*folders), **SETTINGS | settings)


def test_what_users_have_stored_stays_the_same():
    demo = of("demo", max_pixels=open_checkpoint("demo").preprocessing.max_pixels)
    assert (demo.model, demo.current) == ("3c3036bc5afc68c3", "6f7e9fc23a50b627")
    assert demo.known["9b0e6132921553a1"] == "float32"  # as release 0.1.0 wrote it


def test_it_follows_the_contents_and_not_the_folder_or_its_line_ends(checkpoint, base, adapter):
    for name in "tokenizer.json", "chat_template.jinja", "config.json":
        (base / name).write_bytes(
            b"\xef\xbb\xbf" + (base / name).read_bytes().replace(b"\r", b"").replace(b"\n", b"\r\n")
        )
    assert of(base, adapter) == of(checkpoint / "base", checkpoint / "adapter")


@pytest.mark.parametrize("setting", [{"precision": "int8"}, {"max_pixels": 8192}, {"calibration": {"a": 1}}], ids=str)
def test_a_setting_changes_the_answers_fingerprint_but_not_the_models(checkpoint, setting):
    plain, other = of(checkpoint / "base"), of(checkpoint / "base", **setting)
    assert plain.model == other.model != of(checkpoint / "base", recipe="stock").model
    assert plain.current != other.current
    assert other.known.get(plain.current) == ("float32" if "precision" in setting else None)


@pytest.mark.parametrize(
    ("file", "field", "value"),
    [
        ("base/tokenizer.json", "normalizer", {"type": "Lowercase"}),
        ("base/tokenizer_config.json", "eos_token", "<|endoftext|>"),
        ("base/preprocessor_config.json", "image_mean", [0.4] * 3),
        ("base/config.json", "text_config.rms_norm_eps", 1e-5),
        ("adapter/text/adapter_config.json", "lora_alpha", 9),
    ],
)
def test_it_follows_each_small_file(base, adapter, file, field, value):
    before = of(base, adapter).model
    set_field(base.parent / file, field, value)
    assert of(base, adapter).model != before


@pytest.mark.parametrize(("name", "rows"), [("0.mlp.up_proj", slice(-1, None)), ("embed_tokens", slice(32, 33))])
def test_it_follows_the_weights_down_to_one_labels_row(base, name, rows):
    before = of(base).model
    with edited_weights(base) as tensors:
        tensors[next(stored for stored in tensors if name in stored)][rows] += 1
    assert of(base).model != before


@pytest.mark.parametrize("key", ["text", "multimodal"])
def test_it_follows_each_adapter(base, adapter, key):
    before = of(base, adapter).model
    with edited_tensors(adapter / key / LORA) as tensors:
        name = max(tensors)
        tensors[name] = torch.ones_like(tensors[name])
    assert of(base, adapter).model != before


def test_answers_of_release_0_1_0_resume_unless_it_would_have_answered_differently(base, adapter):
    def knows_both_forms(**settings):
        return len(of(base, adapter, **settings).known) == 8

    calibration = {"temperatures": {"choice": 2.0}}
    write_json(adapter / "calibration.json", calibration)
    assert knows_both_forms(recipe="onejev", calibration=calibration)
    assert not knows_both_forms(recipe="onejev", calibration={"temperatures": {"choice": 3.0}})
    assert not knows_both_forms(calibration=calibration)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(base / name, adapter)
    with edited_json(adapter / "tokenizer.json"):
        pass  # saved again, with other bytes
    assert knows_both_forms()
    set_field(adapter / "tokenizer.json", "normalizer", {"type": "Lowercase"})
    assert not knows_both_forms()
