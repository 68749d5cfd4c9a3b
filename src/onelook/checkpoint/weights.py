"""A base model's tensors, from one file or from shards."""

import os
from pathlib import Path

from onelook.checkpoint.faults import refuse
from onelook.checkpoint.files import file_in, read_json, typed
from onelook.checkpoint.inventory import Shapes, by_plain_name, differences, is_visual, split_prefix
from onelook.checkpoint.tensor_file import GGUF, MLX, TensorView, read_tensor_file
from onelook.protocol.errors import CheckpointError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_weights(folder: Path, expected: Shapes, vision_only: bool) -> dict[str, TensorView]:
    """Return exactly the tensors in `expected`, or raise one error that lists every difference."""
    stored = _read_files(folder, vision_only)
    found, faults = by_plain_name((split_prefix(view.name)[1], view) for view in stored)
    if _is_mlx(found, expected):
        raise CheckpointError(f"{folder} {MLX}")
    found = {name: view for name, view in found.items() if is_needed(name, vision_only)}
    if "lm_head.weight" in found and "lm_head.weight" not in expected and "embed_tokens.weight" in found:
        head = found.pop("lm_head.weight")  # some tools save a tied head a second time
        if not head.is_copy_of(found["embed_tokens.weight"]):
            faults.append(
                "lm_head.weight differs from embed_tokens.weight, but tie_word_embeddings is true; "
                "if the head was trained on its own, set that to false in config.json"
            )
    elif "lm_head.weight" in expected and "lm_head.weight" not in found:
        faults.append("the model has no head of its own; if it is tied, set tie_word_embeddings to true in config.json")
    refuse(folder, faults + differences(expected, found))
    return found


def is_needed(stored_name: str, vision_only: bool) -> bool:
    """`mtp` is a head for speculative decoding, which no answer depends on."""
    name = split_prefix(stored_name)[1]
    return is_visual(name) if vision_only else not name.startswith("mtp.")


def has_weights(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (SINGLE, INDEX))


def read_routes(folder: Path, vision_only: bool) -> dict[str, str]:
    """The shard that the index gives for each needed tensor."""
    routes = typed(dict[str, str], read_json(folder, INDEX).get("weight_map"), folder / INDEX, "weight_map")
    return {name: shard for name, shard in routes.items() if is_needed(name, vision_only)}


def refuse_other_formats(where: object, file_names: list[str]) -> None:
    """Say why a model without safetensors weights cannot be used, if its other files show that."""
    for name in sorted(file_names):
        if name.endswith(".gguf"):
            raise CheckpointError(f"{where}: {name} {GGUF}")
        if name.startswith(("pytorch_model", "adapter_model")) and name.endswith((".bin", ".pt")):
            raise CheckpointError(f"{where}: {name} is a pickle, which is never opened; save it as safetensors")


def _read_files(folder: Path, vision_only: bool) -> list[TensorView]:
    # A single file wins over an index, as in Transformers, whose saving can leave a stale index behind.
    if os.path.lexists(folder / SINGLE):
        return list(read_tensor_file(file_in(folder, SINGLE)).values())
    if os.path.lexists(folder / INDEX):
        return _read_shards(folder, vision_only)
    refuse_other_formats(folder, [path.name for path in folder.iterdir()])
    raise CheckpointError(f"{folder} has no weights: neither {SINGLE} nor {INDEX}")


def _read_shards(folder: Path, vision_only: bool) -> list[TensorView]:
    routes = read_routes(folder, vision_only)
    shards = {shard: read_tensor_file(file_in(folder, shard)) for shard in sorted(set(routes.values()))}
    faults = [f"{n!r} is routed to {shard}, which lacks it" for n, shard in routes.items() if n not in shards[shard]]
    homes: dict[str, str] = {}
    for shard, views in shards.items():
        for name in views:
            if homes.setdefault(name, shard) != shard:
                faults.append(f"{name!r} is present in both {homes[name]} and {shard}")
            elif name not in routes and is_needed(name, vision_only):
                faults.append(f"{name!r} is in {shard}, but not in the index")
    refuse(folder / INDEX, faults)
    return [view for views in shards.values() for view in views.values()]


def _is_mlx(found: dict[str, TensorView], expected: Shapes) -> bool:
    """MLX renames the tower and puts a convolution's channels last, which shows even without its metadata."""
    convolutions = [(expected[n], view.shape) for n, view in found.items() if n in expected and "conv1d" in n]
    turned = any(shape != wanted and shape == (wanted[0], wanted[2], 1) for wanted, shape in convolutions)
    return turned or any(name.startswith("vision_tower.") for name in found)
