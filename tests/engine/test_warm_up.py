"""In a process of its own, since a kernel is compiled, or read from disk, once in each."""

import subprocess
import sys

import pytest

AFTER_LOADING = """
import sys

import numba
import onelook
from onelook.demo.screens import Screen

with onelook.load("demo", device="cpu", dtype=sys.argv[1]) as engine:
    njit = numba.njit
    numba.njit = lambda *a, **k: lambda kernel: print(kernel.__name__) or njit(*a, **k)(kernel)
    question = {"open": onelook.Noul(instructions="Is a dialog open?")}
    for state in onelook.Image(Screen.random(0).draw()), "word", "word " * 300:
        engine.decide(state, question)
"""


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_no_request_waits_for_a_kernel(dtype):
    assert subprocess.check_output([sys.executable, "-c", AFTER_LOADING, dtype], text=True).split() == []
