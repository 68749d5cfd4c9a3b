"""A driver that is too old for PyTorch is named before anything is downloaded."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from onelook.ops.cuda.driver import driver_fault


def pretend(monkeypatch, built_for, driver):
    def get_version(pointer):
        pointer._obj.value = driver
        return 0

    def load(name):
        if driver is None:
            raise OSError(f"{name}: cannot open shared object file")
        return SimpleNamespace(cuDriverGetVersion=get_version)

    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(ctypes, "CDLL", load)


@pytest.mark.parametrize(
    ("built_for", "driver"), [("13.0", 13000), ("13.2", 13000), ("12.6", 13010), ("13.0", None), (None, 12040)]
)
def test_only_an_older_major_release_is_a_fault(monkeypatch, built_for, driver):
    pretend(monkeypatch, built_for, driver)
    assert driver_fault() is None


def test_an_old_driver_is_told_both_ways_out(monkeypatch):
    pretend(monkeypatch, "13.0", 12040)
    fault = driver_fault()
    assert "only up to CUDA 12.4" in fault
    assert "driver to 580 or later" in fault
    assert f"torch=={torch.__version__.partition('+')[0]} --index-url" in fault


def test_no_other_build_is_offered_for_a_driver_older_than_any(monkeypatch):
    pretend(monkeypatch, "13.0", 11080)
    assert driver_fault().endswith("update the driver to 580 or later")
