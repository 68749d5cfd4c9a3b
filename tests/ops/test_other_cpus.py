"""The kernels as a CPU with AVX-512 and BF16 gets them, on whatever CPU runs the tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from onelook.ops.cpu.hardware import has

EMULATED = """
import sys

import pytest

from onelook.ops.cpu import hardware

hardware.LANES = 32

from onelook.ops.cpu import words
from onelook.ops.cpu.codegen import FLOATS, bits_of, constant

def add_pairs(builder, total, *factors):
    a, b = (bits_of(builder, x) for x in factors)
    for half in (lambda x: builder.and_(x, constant(x, -0x10000)), lambda x: builder.shl(x, constant(x, 16))):
        total = builder.fadd(total, builder.fmul(*(builder.bitcast(half(x), FLOATS) for x in (a, b))))
    emulated.append(True)
    return total

emulated, words.has, words._add_bfloat16_products = [], lambda feature: True, add_pairs
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "test_cpu.py", "-k", "bfloat16 and attend"]) or not emulated)
"""


@pytest.mark.skipif(has("avx512bf16"), reason="the other tests run the real instruction")
def test_attention_in_pairs_of_bfloat16(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", EMULATED],
        cwd=Path(__file__).parent,
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
