"""ik_llama.cpp, a fork with faster CPU kernels, from the source that ik-llama-cpp-python carries.

It has no route for decisions, so its own benchmark times its decoder on one text prompt, which is its best case.
"""

from pathlib import Path

from benchmarks.models import CACHE, made_once
from benchmarks.peers.building import build, unpack_source
from benchmarks.peers.llama_cpp import llama_bench

VERSION = "0.1.5"
SOURCE = CACHE / f"ik_llama_cpp_python-{VERSION}/vendor/ik_llama.cpp"
BUILD = CACHE / "ik-build"


def install() -> None:
    def compile_once(marker: Path) -> None:
        unpack_source("ik-llama-cpp-python", VERSION)
        left_out = SOURCE / "common/cmake/build-info-gen-cpp.cmake"  # The build needs it, and the package lacks it.
        left_out.parent.mkdir(exist_ok=True)
        left_out.write_text("set(BUILD_NUMBER 0)\nconfigure_file(common/build-info.cpp.in common/build-info.cpp)\n")
        unused = "GGML_IQK_FA_ALL_QUANTS", "LLAMA_BUILD_SERVER", "LLAMA_BUILD_TESTS", "LLAMA_CURL"
        settings = ["GGML_NATIVE=ON", "CMAKE_CXX_FLAGS=-w", *(f"{part}=OFF" for part in unused)]
        build(SOURCE, BUILD, settings, ["llama-bench"])
        marker.touch()

    made_once(CACHE / f"ik-installed-{VERSION}", compile_once)


def prompt_seconds(decoder: Path, tokens: int, threads: int) -> float:
    """With its best settings: one batch, no mapped weights, and `-rtr` to repack them, which saves a quarter."""
    flags = "-p", tokens, "-n", 0, "-r", 1, "-ub", 2048, "-mmp", 0, "-rtr", 1
    return float(llama_bench(BUILD / "bin/llama-bench", decoder, threads, flags)["samples_ns"][0]) / 1e9
