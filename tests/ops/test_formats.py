"""Which formats each kind of CPU gets."""

import subprocess
import sys

import pytest
import torch

from onelook.ops.cpu import formats, hardware


@pytest.mark.parametrize(
    ("is_x86", "features", "default", "int8_activations", "int8_attention"),
    [
        (True, set(), "int16", torch.float32, formats.INT16_ATTENTION),
        (True, {"bf16"}, "int16", torch.float32, formats.INT16_ATTENTION),
        (True, {"bf16", "amx-bf16"}, "bfloat16", torch.bfloat16, formats.PYTORCH_ATTENTION),
        (False, {"bf16"}, "bfloat16", torch.float32, formats.FLOAT32_ATTENTION),
        (False, set(), "float32", torch.float32, formats.FLOAT32_ATTENTION),
    ],
)
def test_the_table(monkeypatch, is_x86, features, default, int8_activations, int8_attention):
    monkeypatch.setattr(hardware, "IS_X86", is_x86)
    monkeypatch.setattr(hardware, "has", features.__contains__)
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda: "bf16" in features)
    monkeypatch.setattr(formats.OneDnnInt8Linear, "is_exact", lambda: True)
    assert formats.formats("auto").precision == default
    assert (formats.formats("int8").activations, formats.formats("int8").attention) == (
        int8_activations,
        int8_attention,
    )


def test_on_arm_pytorch_alone_says_whether_there_is_bfloat16(monkeypatch):
    monkeypatch.setattr(hardware, "has", lambda feature: False)
    monkeypatch.setattr(hardware, "has_onednn", lambda *operators: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(hardware, "IS_X86", False)
    assert hardware.has_fast_bfloat16()
    monkeypatch.setattr(hardware, "IS_X86", True)
    assert not hardware.has_fast_bfloat16()


def test_the_engine_imports_no_numba_until_the_cpu_is_chosen():
    code = "import sys, onelook.engine.loading; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False"]
