"""Whole models in integers: with a trained model's outliers, and in any company."""

import shutil

import pytest
import torch

import onelook
from onelook.checkpoint import open_checkpoint
from onelook.model.qwen import Model
from onelook.ops.cpu import buffers
from onelook.ops.selection import cpu_ops
from support.checkpoints import TEXT
from support.edits import LORA, edited_tensors, edited_weights
from support.oracle import Oracle
from support.requests import ask, image_body, largest_error, probabilities, text_body

BODIES = [text_body("Dialog: keep the changes? " * 12), image_body(questions=3, size=(224, 160))]
LARGE = 4096
"""A power of two, so that the rescaled weights are exact in BF16."""


def load(checkpoint, dtype, **options):
    return onelook.load(checkpoint / "base", adapter=checkpoint / "adapter", device="cpu", dtype=dtype, **options)


def rescale(name, tensor):
    """Make channel 3 of nearly every product's input `LARGE` times the others, and the weights behind it that small."""
    module, _, lora = name.removesuffix(".weight").removesuffix(".bias").partition(".lora_")
    kind = module.rpartition(".")[2]
    # Behind attention and the DeltaNet, it is channel 3 of every head.
    head_sizes = dict.fromkeys(["v_proj", "o_proj"], TEXT["head_dim"]) | {"out_proj": TEXT["linear_value_head_dim"]}
    if kind.endswith("layernorm"):  # These are stored as an offset from one.
        tensor[3] = LARGE * (1 + tensor[3].float()) - 1
    elif kind in ("norm1", "norm2") or module.endswith("linear_attn.norm"):
        tensor[3] *= LARGE
    elif tensor.dim() == 2 and ("_proj" in kind or kind == "qkv" or module.endswith("mlp.linear_fc1")):
        if lora != "A" and kind in ("up_proj", "v_proj"):
            tensor[3 :: head_sizes.get(kind, len(tensor))] *= LARGE
        if lora != "B":
            tensor[:, 3 :: head_sizes[kind] if kind in ("o_proj", "out_proj") else tensor.shape[1]] /= LARGE


def test_int16_stays_closer_than_bfloat16_when_channels_are_huge(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    adapters = (edited_tensors(tmp_path / "adapter" / key / LORA) for key in ("text", "multimodal"))
    for editing in edited_weights(tmp_path / "base"), *adapters:
        with editing as tensors:
            for name, tensor in tensors.items():
                rescale(name, tensor)
    exact, rough = (Oracle(tmp_path / "base", tmp_path / "adapter", dtype) for dtype in ("float32", "bfloat16"))
    with load(tmp_path, "int16") as engine:
        ours = max(largest_error(ask(engine, body), exact.probabilities(body)) for body in BODIES)
    theirs = max(
        abs(p - answers[name][option])
        for body in BODIES
        for answers in [exact.probabilities(body)]
        for name, options in rough.probabilities(body).items()
        for option, p in options.items()
    )
    assert ours < theirs < 0.1


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_an_answer_is_the_same_to_the_bit_in_any_slices_and_any_company(checkpoint, dtype):
    with (
        load(checkpoint, dtype, slice_tokens=37, warm_up=False, cache_size=0) as sliced,
        load(checkpoint, dtype) as whole,
    ):
        for body in BODIES:
            together = probabilities(ask(whole, body))
            for name, question in body["questions"].items():
                assert probabilities(ask(sliced, body | {"questions": {name: question}}))[name] == together[name]


def test_image_features_do_not_hold_on_to_a_larger_buffer(checkpoint, monkeypatch):
    """The cache counts only their own size."""
    tower = Model(open_checkpoint(checkpoint / "base"), cpu_ops("int16")).vision
    monkeypatch.setattr(buffers, "LARGE_FLOATS", 1)
    with pytest.raises(StopIteration) as finished:
        steps = tower.encode(torch.randn(64, 3 * tower.config.patch_size**2), (8, 8), None)
        while True:
            next(steps)
    features = finished.value.value.fill_(1)
    assert features.untyped_storage().resizable()  # Memory that is on loan from NumPy is not.
