import shutil

import pytest
import torch

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.lora_settings import read_settings
from onelook.protocol.errors import RequestError
from support.checkpoints import write_adapter, write_checkpoint, write_json
from support.edits import LORA, edited_tensors, make_text_only, rename, set_field
from support.oracle import Oracle

SETTINGS = "adapter_config.json"


@pytest.mark.parametrize("modality", ["text", "multimodal"])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"up_proj": 2}},
        {"rank_pattern": {r"layers\.1\.mlp\..*": 8, "^model.*0.mlp.up_proj": 1}, "alpha_pattern": {"o_proj": 3}},
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.[03]\.(mlp|linear_attn|attn)\.(up_proj|in_proj_.*|qkv)"},
        {"target_modules": ["up_proj", "linear_fc1"], "layers_to_transform": [0, 2]},
        {"target_modules": ["up_proj", "linear_fc1"], "layers_to_transform": 0, "layers_pattern": "layers"},
        {"exclude_modules": ["1.mlp.up_proj", "q_proj"]},
        {"exclude_modules": r".*\.2\..*"},
    ],
    ids=str,
)
def test_modules_and_scales_are_those_that_peft_loads(checkpoint, tmp_path, modality, settings):
    folder = write_adapter(checkpoint / "base", tmp_path / "lora", modality, **settings)
    layers = Oracle(checkpoint / "base", folder).model(modality).base_model.model.model.named_modules()
    expected = {n.removeprefix("language_model."): m.scaling["default"] for n, m in layers if hasattr(m, "lora_A")}
    modules = open_checkpoint(checkpoint / "base", folder).adapters[modality].modules
    assert {name: lora.scale for name, lora in modules.items()} == pytest.approx(expected)


@pytest.mark.parametrize("modality", ["text", "multimodal"])
def test_the_published_settings_are_understood(shared_data, modality):
    settings = read_settings(shared_data / "cua-s1" / modality)
    assert (settings.rank("model.layers.0.mlp.up_proj"), settings.scale("model.layers.0.mlp.up_proj")) == (16, 2)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("peft_type", "IA3", "only LoRA"),
        ("use_dora", True, "DoRA"),
        ("bias", "all", "trained biases"),
        ("lora_bias", True, "trained biases"),
        ("modules_to_save", ["lm_head"], "replacing whole modules"),
        *(("init_lora_weights", start, "changes the base") for start in ("pissa_niter_4", "olora", "loftq", "corda")),
        ("layer_replication", [[0, 2], [1, 4]], "not supported"),
        ("alora_invocation_tokens", [1], "not supported"),
        ("trainable_token_indices", [1], "not supported"),
        ("target_parameters", ["mlp.up_proj.weight"], "not supported"),
        ("use_qalora", True, "not supported"),
        ("a_future_variant", {"strength": 2}, "not supported"),
        ("r", 0, "greater than 0"),
        ("lora_alpha", ..., "is missing"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused(base, adapter, refusal, field, value, cause):
    set_field(adapter / "text" / SETTINGS, field, value)
    report = refusal(base, adapter)
    assert f"{field} is" in report
    assert cause in report


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("r", 8, "has shape [4, 64], expected [8, 64]"),
        ("target_modules", ["q_proj"], "mlp.up_proj.lora_A.weight' is extra"),
        ("target_modules", "all-linear", "linear_attn.in_proj_qkv.lora_A.weight is missing"),
        ("target_modules", "a{99999999999}", "is not a regular expression"),
        ("target_modules", "(", "'(' is not a regular expression"),
    ],
)
def test_settings_and_tensors_must_agree(base, adapter, refusal, field, value, cause):
    set_field(adapter / "text" / SETTINGS, field, value)
    assert cause in refusal(base, adapter)


def test_an_adapter_that_adapts_nothing_is_refused(base, adapter, refusal):
    set_field(adapter / "text" / SETTINGS, "target_modules", ["c_attn"])
    with edited_tensors(adapter / "text" / LORA) as tensors:
        tensors.clear()
    assert "matches no module" in refusal(base, adapter)


@pytest.mark.parametrize("name", ["layers.9.mlp.up_proj.lora_A.weight", "layers.0.mlp.up_proj.lora_magnitude_vector"])
def test_no_tensor_is_left_unused(base, adapter, refusal, name):
    with edited_tensors(adapter / "text" / LORA) as tensors:
        tensors[f"base_model.model.model.{name}"] = torch.ones(4, 64)
    assert f"{name}' is extra" in refusal(base, adapter)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("module", ["embed_tokens", "patch_embed.proj"])
def test_lora_outside_the_linear_layers_is_refused(base, tmp_path, refusal, module):
    write_adapter(base, tmp_path / "lora", "multimodal", target_modules=["q_proj", module])
    assert f"{module} is not supported" in refusal(base, tmp_path / "lora")


def test_an_adapter_for_another_size_is_refused(base, tmp_path, refusal):
    other = write_checkpoint(tmp_path / "other", hidden_size=32)
    assert "made for another size" in refusal(base, other / "adapter")


def test_swapped_adapters_are_refused(base, adapter, refusal):
    for old, new in ("text", "swap"), ("multimodal", "text"), ("swap", "multimodal"):
        (adapter / old).rename(adapter / new)
    assert "changes the vision tower, which a text adapter would leave unused" in refusal(base, adapter)


def test_a_vision_adapter_needs_a_base_with_a_tower(base, adapter, refusal):
    make_text_only(base)
    assert "the base model is text-only" in refusal(base, adapter / "multimodal")
    checkpoint = open_checkpoint(base, adapter)
    assert list(checkpoint.adapters) == ["text"]
    with pytest.raises(RequestError, match="text-only model and cannot see a screenshot"):
        checkpoint.adapter_for("multimodal")


def test_a_folder_without_an_adapter_is_refused(base, refusal):
    assert "is not an adapter" in refusal(base, base)


def test_half_of_a_pair_is_not_passed_over(base, adapter, refusal):
    (adapter / "multimodal" / SETTINGS).unlink()
    assert f"{SETTINGS} is missing" in refusal(base, adapter)


def test_a_lone_adapter_beside_a_pair_is_ambiguous(base, adapter, refusal):
    shutil.copy(adapter / "text" / SETTINGS, adapter)
    assert "keep one or the other" in refusal(base, adapter)


@pytest.mark.parametrize(("made_for", "other"), [("text", "multimodal"), ("multimodal", "text")])
def test_a_lone_adapter_refuses_the_other_modality_whatever_its_folder_is_called(base, adapter, made_for, other):
    checkpoint = open_checkpoint(base, (adapter / made_for).rename(adapter / "lora"))
    assert checkpoint.adapter_for(made_for).modules
    with pytest.raises(RequestError, match="was made for"):
        checkpoint.adapter_for(other)


def test_a_marker_can_state_a_lone_adapters_modalities(base, adapter):
    write_json(adapter / "multimodal/onelook.json", {"modalities": ["text", "multimodal"]})
    checkpoint = open_checkpoint(base, adapter / "multimodal")
    assert checkpoint.adapter_for("text") is checkpoint.adapter_for("multimodal")


def test_a_raw_state_dictionarys_keys_are_understood(checkpoint, base, adapter):
    with edited_tensors(adapter / "text" / LORA) as tensors:
        rename(tensors, lambda name: name.replace(".weight", ".default.weight"))
    ours, plain = (open_checkpoint(base, a).adapters["text"].tensors() for a in (adapter, checkpoint / "adapter"))
    assert {name: view.sha256() for name, view in ours.items()} == {name: view.sha256() for name, view in plain.items()}
