"""What the wheel holds, and how the command behaves once it is installed."""

import email
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

import onelook

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files(folder):
    return {
        path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    }


def run_installed(site, home, *arguments, prelude="", **environment):
    """Run the command from the wheel, outside the checkout, offline and with an empty home folder."""
    program = f"""{prelude}
import onelook.cli.app
assert onelook.__file__.startswith({str(site)!r})
onelook.cli.app.app(prog_name="onelook")"""
    settings = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "HOME": str(home), "XDG_CACHE_HOME": str(home)}
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=home,
        env=os.environ | settings | environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wheel_holds_the_whole_package_and_nothing_else(site):
    assert files(site / "onelook") == files(ROOT / "src/onelook")
    assert {path.name for path in site.iterdir()} == {"onelook", f"onelook-{onelook.__version__}.dist-info"}
    assert (site / "onelook/py.typed").exists()
    assert 10**6 < sum(path.stat().st_size for path in (site / "onelook/demo/model").iterdir()) <= 6 * 10**6


def test_heavy_dependencies_are_extras(site):
    metadata = email.message_from_bytes(next(site.glob("*.dist-info/METADATA")).read_bytes())
    core = {Requirement(line).name for line in metadata.get_all("Requires-Dist") if "extra ==" not in line}
    assert "torch" in core
    assert not core & {"transformers", "peft", "ray", "triton", "fla-core", "torchvision", "matplotlib"}


def test_help_imports_nothing_heavy(site, tmp_path):
    heavy = ["torch", "numpy", "numba", "pydantic", "fastapi", "PIL", "tokenizers", "huggingface_hub"]
    output = run_installed(site, tmp_path, "--help", prelude=f"import sys; sys.modules.update(dict.fromkeys({heavy}))")
    assert all(command in output for command in ("decide", "demo", "serve"))


def test_version(site, tmp_path):
    assert run_installed(site, tmp_path, "--version") == f"onelook {onelook.__version__}\n"


def test_the_shell_completes_commands(site, tmp_path):
    asking = {"_ONELOOK_COMPLETE": "complete_bash", "COMP_WORDS": "onelook de", "COMP_CWORD": "1"}
    assert set(run_installed(site, tmp_path, **asking).split()) == {"decide", "demo"}


def test_the_demo_runs_from_a_read_only_install(site, tmp_path):
    """Permissions do not stop root, but a file where each `__pycache__` folder would go stops everyone."""
    site = shutil.copytree(site, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    for module in site.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    before = files(site)
    assert "7 of 7 right" in run_installed(site, tmp_path, "demo", "--seed", "1", "--save", "shot.png", NUMBA_OPT="0")
    assert files(site) == before
