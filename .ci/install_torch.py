"""Install the PyTorch that suits this machine into the Python that runs this file.

On Linux, PyPI's PyTorch brings about 5 GB of CUDA libraries, which are of use only with an NVIDIA GPU.
"""

import argparse
import importlib.util
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).stdout.startswith(b"GPU")


def attempts(cpu_index: bool) -> list[list[str]]:
    """Arguments for pip, best first: the release that the tests use, then any that onelook supports."""
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))
    [tested] = project["dependency-groups"]["torch"]
    [supported] = (name for name in project["project"]["dependencies"] if name.startswith("torch"))
    if not cpu_index:
        return [[tested], [supported]]
    # pip's own settings come first, since they may name a mirror or a folder that has the CPU build.
    from_pytorch = ["--retries", "1", "--index-url", CPU_INDEX]
    return [[f"{tested}+cpu"], [tested, *from_pytorch], [supported, *from_pytorch]]


def pip_error(cpu_index: bool) -> str | None:
    """Installs the best release that can be had. Returns pip's last error if there is none."""
    kind = "with CUDA (about 5 GB)" if sys.platform == "linux" and not cpu_index else "without CUDA"
    print(f"Installing PyTorch {kind}", flush=True)
    for arguments in attempts(cpu_index):
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:", *arguments]
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
        if result.returncode == 0:
            return None
    return result.stderr.strip()


def install(build: str) -> str | None:
    """Returns what to tell the user if there is no PyTorch to be had."""
    cpu_index = sys.platform == "linux" and (build == "cpu" or (build == "auto" and not has_nvidia_gpu()))
    error = pip_error(cpu_index)
    if error is not None and cpu_index and build == "auto":
        print(f"{CPU_INDEX} gave no CPU build. PyPI's runs on a CPU too; TORCH=cpu refuses it.", flush=True)
        cpu_index, error = False, pip_error(cpu_index=False)
    if error is None:
        return None
    machine = f"Python {platform.python_version()} on {platform.platform(terse=True)} ({platform.machine()})"
    problem = (
        f"{error}\n\nerror: no PyTorch could be installed for {machine}. It is built for 64-bit "
        "Linux with glibc 2.28 or later, 64-bit Windows, and Macs with Apple silicon, but not for Intel Macs."
    )
    if cpu_index:
        problem += f" If {CPU_INDEX} cannot be reached, use TORCH=pypi for PyPI's CUDA build."
    return problem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", choices=["auto", "cpu", "pypi"], help="auto is cpu unless there is an NVIDIA GPU")
    build = parser.parse_args().build
    if importlib.util.find_spec("torch") is None:
        sys.exit(install(build))


if __name__ == "__main__":
    main()
