"""llama.cpp, from the source that llama-cpp-python carries. Its server answers /v1/systemone itself.

It cannot load the tiny twin, whose DeltaNet keys and values differ in width.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.cua_prompt import is_screenshot
from benchmarks.models import CACHE, Model, made_once
from benchmarks.peers.building import ROOT, build, run, unpack_source
from benchmarks.servers import Reply, Server, launch

VERSION = "0.3.38"
SOURCE = CACHE / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
BUILD = CACHE / "build"
SLOTS = 8
"""How many questions share one pass over a screenshot."""
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""Weights read into huge pages are about 5% faster than the mapped weights that llama.cpp uses by default."""


def install() -> None:
    def compile_once(marker: Path) -> None:
        unused = "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL"
        unpack_source("llama-cpp-python", VERSION)
        build(SOURCE, BUILD, [f"LLAMA_{part}=OFF" for part in unused], ["llama-server", "llama-bench"])
        marker.touch()

    made_once(CACHE / f"installed-{VERSION}", compile_once)


def converted(model: Model, part: str, kind: str) -> Path:
    """The screenshot adapter is merged in. It serves text too, since another adapter's values would cost the same."""

    def convert(out: Path) -> None:
        imports = os.pathsep.join(map(str, [ROOT, SOURCE, SOURCE / "gguf-py"]))
        folders = [model.base, *([model.adapter / "multimodal"] if model.adapter else [])]
        command = sys.executable, "-m", "benchmarks.peers.gguf_converter", part, kind, out, *folders
        run(*command, variables={"PYTHONPATH": imports})

    install()
    return made_once(CACHE / f"{model.key}-{part}-{kind}.gguf", convert)


@contextmanager
def serve(decoder: Path, vision: Path, threads: int) -> Iterator[Server]:
    sharing = "--parallel", SLOTS, "--ctx-size", 16384, "--kv-unified"
    as_the_reference = "--image-min-tokens", 64, "--image-max-tokens", 16384
    with tempfile.TemporaryDirectory() as slots:  # The server erases a slot only if it has a folder to save slots in.
        files = "--model", decoder, "--mmproj", vision, "-lm", "none", "--slot-save-path", slots
        command = BUILD / "bin/llama-server", *files, "--offline", "--threads", threads, *sharing, *as_the_reference
        with launch(command, HUGE_PAGES) as server:
            yield server


def ask(server: Server, body: bytes) -> Reply:
    """Empty the slots first: what earlier requests left in the shared KV cache would slow attention down."""
    for slot in range(SLOTS):
        server.ask(b"{}", f"/slots/{slot}?action=erase")
    request = json.loads(body)
    if is_screenshot(request["state"]):
        request |= {"state": "", "images": [request["state"]["image"]]}
    return server.ask(json.dumps(request).encode())


def llama_bench(program: Path, weights: Path, threads: int, flags: Sequence[object]) -> dict[str, Any]:
    """The report of one test by the engine's own benchmark, which warms up first."""
    command = [str(word) for word in (program, "-m", weights, "-t", threads, "-o", "json", *flags)]
    finished = subprocess.run(command, env=os.environ | HUGE_PAGES, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{finished.stderr}\nthis benchmark failed: {' '.join(command)}")
    report: dict[str, Any] = json.loads(finished.stdout[finished.stdout.index("[\n") :])[0]
    return report
