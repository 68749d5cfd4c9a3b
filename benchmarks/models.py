"""From a `--model` argument to folders on disk, and the folder in which the benchmarks keep what is slow to make."""

import os
import shutil
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onelook
from benchmarks.timing import in_own_process
from onelook.checkpoint import open_checkpoint, published
from onelook.checkpoint.hub_cache import CachedRepository

CACHE = Path(os.environ.get("ONELOOK_BENCH_CACHE") or Path.home() / ".cache/onelook-peer").resolve()
"""Holds the twins, the peers' builds and converted weights, and the oracle's answers. It is safe to delete."""
TWINS = ("tiny", "0.8b", "4b")


@dataclass(frozen=True)
class Model:
    name: str
    base: Path
    adapter: Path | None = None

    @property
    def flags(self) -> list[str]:
        """The flags that choose this model in onelook's commands."""
        return ["--model", str(self.base), *(["--adapter", str(self.adapter)] if self.adapter else [])]

    @property
    def key(self) -> str:
        """A name for files made from this model, which changes whenever the model's own files do."""
        folders = filter(None, [self.base, self.adapter])
        files = sorted((str(file), file.stat().st_mtime_ns) for folder in folders for file in folder.rglob("*.*"))
        return f"{self.name.split()[0].lower()}-{zlib.crc32(repr(files).encode()):08x}"

    def load(self, **options: Any) -> onelook.Engine:
        return onelook.load(self.base, adapter=self.adapter, **options)


def find_model(name: str) -> Model:
    """`4b` is Cua-S1 itself where `onelook pull` has fetched it. A twin is written on its first use."""
    if name == "demo":
        return Model("demo model", open_checkpoint("demo").folder)
    if name == "4b" and (base := _pulled(published.CUA_BASE)) and (adapter := _pulled(published.CUA_ADAPTER)):
        return Model("Cua-S1", base, adapter)
    if name in TWINS:
        twin = made_once(CACHE / "twins" / name, lambda folder: in_own_process(_write_twin, name, folder))
        return Model(f"{name.replace('4b', '4B')} twin", twin / "base", twin / "adapter")
    if not (folder := Path(name).resolve()).joinpath("base").is_dir():
        sys.exit(f"{name} is not demo, {', '.join(TWINS)}, or a folder with base/ and adapter/")
    return Model(folder.name, folder / "base", folder / "adapter" if (folder / "adapter").is_dir() else None)


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """`make` writes the file or folder under another name, so an interrupted run leaves nothing that looks whole."""
    if not path.exists():
        print(f"Making {path}", file=sys.stderr, flush=True)
        partial = path.with_name(f"partial-{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(path)
    return path


def _pulled(repository: str) -> Path | None:
    cached, release = CachedRepository.named(repository), published.pinned(repository)
    return cached.snapshot(release.commit) if release and cached.is_whole(release.commit) else None


def _write_twin(size: str, folder: Path) -> None:
    from benchmarks.twin.sizes import write_twin  # Only the process that writes a twin imports Transformers.

    write_twin(size, folder)
