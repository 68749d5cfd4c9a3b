"""Which PyTorch `make` installs on each kind of machine, against a pip that has only some builds."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

install = runpy.run_path(str(Path(__file__).parent.parent / ".ci/install_torch.py"))["install"]


@pytest.fixture
def machine(monkeypatch):
    """Returns what was installed, as its requirement and its index, and the message if nothing was."""

    def machine(system, has_build, gpu=False, build="auto"):
        installed = []

        def run(command, **_):
            if command[0] == "nvidia-smi":
                return SimpleNamespace(stdout=b"GPU 0: A card" if gpu else b"No devices found.")
            asked = next(word for word in command if word.startswith("torch")), "--index-url" in command
            installed.extend([asked] * has_build(*asked))
            return SimpleNamespace(returncode=int(not installed), stderr="No matching distribution")

        with monkeypatch.context() as patched:
            patched.setattr(sys, "platform", system)
            patched.setattr(shutil, "which", lambda name: name)
            patched.setattr(subprocess, "run", run)
            patched.setattr("platform.platform", lambda **_: system)
            return install(build) or installed

    return machine


def as_published(requirement, from_cpu_index):
    return from_cpu_index or "+cpu" not in requirement


def test_linux_gets_cuda_only_with_a_gpu_or_on_request(machine):
    assert machine("linux", as_published) == [("torch==2.16.0", True)]
    assert machine("linux", as_published, gpu=True, build="cpu") == [("torch==2.16.0", True)]
    assert machine("linux", as_published, gpu=True) == [("torch==2.16.0", False)]
    assert machine("linux", as_published, build="pypi") == [("torch==2.16.0", False)]


def test_without_pytorchs_index_a_mirrors_cpu_build_will_do(machine):
    assert machine("linux", lambda _, from_cpu_index: not from_cpu_index) == [("torch==2.16.0+cpu", False)]


def test_without_any_cpu_build_cuda_is_announced_unless_it_was_refused(machine, capsys):
    def only_pypi(requirement, from_cpu_index):
        return not (from_cpu_index or "+cpu" in requirement)

    assert machine("linux", only_pypi) == [("torch==2.16.0", False)]
    assert "with CUDA (about 5 GB)" in capsys.readouterr().out
    assert "TORCH=pypi" in machine("linux", only_pypi, build="cpu")


def test_an_older_mac_gets_an_older_release_and_an_intel_mac_is_told(machine):
    assert machine("darwin", lambda name, _: ">=" in name) == [("torch>=2.9", False)]
    assert "not for Intel Macs" in machine("darwin", lambda *_: False)
