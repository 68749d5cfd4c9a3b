"""Every kernel compiles at the 4B's sizes, within each card's shared memory. Triton's disk cache keeps the results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.triton

QWEN_4B = {
    "hidden": 2560,
    "mlp": 9216,
    "heads": 16,
    "key_heads": 4,
    "head_size": 256,
    "rotary_pairs": 32,
    "delta_heads": 32,
    "delta_key_heads": 16,
    "delta_key_size": 128,
    "delta_value_size": 128,
    "taps": 4,
    "vision_heads": 16,
    "vision_head_size": 64,
    "vision_mlp": 4096,
}
SHARED_KIB = {80: 163, 89: 99, 90: 227}
KERNELS = "add_norm attend_patches attend_runs convolve gate gelu logits rotate scan scatter solve"


def test_every_kernel_compiles_for_a100_rtx_4090_and_h100():
    """In a process of its own, since one that interprets cannot compile."""
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, json.dumps(QWEN_4B), *map(str, SHARED_KIB)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    compiled = [json.loads(line) for line in result.stdout.splitlines()]
    for architecture, room in SHARED_KIB.items():
        own = [kernel for kernel in compiled if kernel["architecture"] == architecture]
        assert {kernel["name"] for kernel in own} == {f"_{name}" for name in KERNELS.split()}
        assert all(kernel["binary"] and kernel["shared"] <= room * 1024 for kernel in own), own
