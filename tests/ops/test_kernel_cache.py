"""Compiled kernels on disk: used when they are right, and never needed."""

import importlib.util
import shutil
from pathlib import Path

import numba
import numpy as np
import pytest
from numba import prange

from onelook.ops.cpu import kernel_cache, launch


def double(x):
    for i in prange(len(x)):
        x[i] *= 2


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs a kernel as a new process would, checks its result, and says whether it had to be compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    saves, save = [], kernel_cache.KernelCache.save_overload
    monkeypatch.setattr(kernel_cache.KernelCache, "save_overload", lambda *given: saves.append(save(*given)))

    def run():
        x, before = np.arange(4.0), len(saves)
        launch.kernel(double)(x)
        assert x.tolist() == [0, 2, 4, 6]
        return len(saves) > before

    return run


def test_a_kernel_is_compiled_again_only_when_it_is_damaged_or_its_sources_change(compiles, tmp_path, monkeypatch):
    assert compiles()
    assert not compiles()
    (stored,) = (tmp_path / "cache").rglob("*.kernel")
    for damaged in b"", stored.read_bytes()[:-100] + bytes(100):
        stored.write_bytes(damaged)
        assert compiles()
        assert not compiles()
    monkeypatch.setattr(kernel_cache, "_SOURCES", "after an edit")
    assert compiles()


def test_an_edit_to_any_helper_changes_the_sources(tmp_path):
    def sources():
        spec = importlib.util.spec_from_file_location("copy_of_kernel_cache", tmp_path / "cpu" / "kernel_cache.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module._SOURCES

    shutil.copytree(Path(kernel_cache.__file__).parent, tmp_path / "cpu", ignore=shutil.ignore_patterns("__pycache__"))
    assert sources() == kernel_cache._SOURCES
    with (tmp_path / "cpu" / "simd.py").open("a") as file:
        file.write("LINE = 8\n")
    assert sources() != kernel_cache._SOURCES


def test_a_folder_that_cannot_be_written_is_passed_over(compiles, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    folders = [tmp_path / "file" / "cannot-exist"]
    monkeypatch.setattr(kernel_cache, "_folders", lambda: folders)
    assert compiles()
    folders.append(tmp_path / "home")
    assert compiles()
    assert not compiles()
