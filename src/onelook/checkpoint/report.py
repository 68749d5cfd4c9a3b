"""What `onelook inspect` and `onelook pull` find out about a checkpoint, as JSON values."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from onelook.checkpoint.checkpoint import Checkpoint
from onelook.checkpoint.faults import BrokenCheckpointError
from onelook.checkpoint.inventory import is_visual
from onelook.checkpoint.memory import BYTES_PER_WEIGHT, available_memory
from onelook.checkpoint.tensor_file import TensorView


def describe(checkpoint: Checkpoint, hashes: bool = False) -> dict[str, Any]:
    """The architecture, the tensors and the memory they need. No tensor is read unless `hashes` are asked for."""
    needed = {dtype: checkpoint.memory_needed(size) for dtype, size in BYTES_PER_WEIGHT.items()}
    return {
        "name": checkpoint.name,
        "folders": [str(source.folder) for source in checkpoint.sources],
        "recipe": checkpoint.recipe,
        "notice": checkpoint.notice,
        "config": asdict(checkpoint.config),
        "inventories": {part: _inventory(views, hashes) for part, views in _parts(checkpoint).items()},
        "memory": needed | {"available": available_memory()},
    }


def verify_files(checkpoint: Checkpoint) -> list[str]:
    """Read every file that has a published hash, and return their paths; raise if any differs."""
    sources = {source.folder: source for source in checkpoint.sources}.values()
    results = {source.folder / name: intact for source in sources for name, intact in source.verify().items()}
    if wrong := [path for path, intact in results.items() if not intact]:
        advice = "does not match its published hash; delete {} and run `onelook pull`"
        raise BrokenCheckpointError([f"{path} {advice.format(path.resolve())}" for path in wrong])
    return list(map(str, results))


def _parts(checkpoint: Checkpoint) -> dict[str, dict[str, TensorView]]:
    owners = {"": checkpoint.weights} | {f"{m} adapter, ": a.tensors() for m, a in checkpoint.adapters.items()}
    parts: dict[str, dict[str, TensorView]] = {}
    for owner, tensors in owners.items():
        for name in sorted(tensors):
            parts.setdefault(owner + ("vision" if is_visual(name) else "decoder"), {})[name] = tensors[name]
    return parts


def _inventory(views: Mapping[str, TensorView], hashes: bool) -> dict[str, Any]:
    inventory = {
        "count": len(views),
        "dtypes": dict(Counter(view.dtype for view in views.values()).most_common()),
        "bytes": sum(view.nbytes for view in views.values()),
    }
    return inventory | ({"sha256": {view.name: view.sha256() for view in views.values()}} if hashes else {})
