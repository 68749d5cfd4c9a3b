"""Change a checkpoint's files in place, as tools and accidents do."""

import json
from contextlib import contextmanager

from safetensors.torch import load, save_file

from support.checkpoints import write_json

INDEX = "model.safetensors.index.json"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
LORA = "adapter_model.safetensors"


@contextmanager
def edited_json(path):
    value = json.loads(path.read_bytes())
    yield value
    write_json(path, value)


def set_field(path, dotted, value):
    """Set a nested field of a JSON file; `...` removes it."""
    *parents, last = dotted.split(".")
    with edited_json(path) as section:
        for parent in parents:
            section = section[parent]
        section[last] = value
        if value is ...:
            del section[last]


def split_header(path):
    """A safetensors file as (header text, data)."""
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    return raw[8:end].decode(), raw[end:]


def join_header(path, header, data):
    path.write_bytes(len(header.encode()).to_bytes(8, "little") + header.encode() + data)


@contextmanager
def edited_header(path):
    text, data = split_header(path)
    header = json.loads(text)
    yield header
    join_header(path, json.dumps(header), data)


@contextmanager
def edited_tensors(path, format="pt"):
    tensors = load(path.read_bytes())
    yield tensors
    save_file(tensors, path, {"format": format})


@contextmanager
def edited_weights(base, format="pt"):
    """All of a base's tensors, which are saved back as one file."""
    tensors = {}
    for path in base.glob("*.safetensors"):
        tensors |= load(path.read_bytes())
        path.unlink()
    (base / INDEX).unlink(missing_ok=True)
    yield tensors
    save_file(tensors, base / "model.safetensors", {"format": format})


def rename(tensors, change):
    """Give each tensor the name `change(name)`, dropping it where that is `None`."""
    renamed = {change(name): tensor for name, tensor in tensors.items() if change(name)}
    tensors.clear()
    tensors.update(renamed)


def make_text_only(base):
    config = json.loads((base / "config.json").read_text())
    write_json(base / "config.json", config["text_config"])
    with edited_weights(base) as tensors:
        rename(tensors, lambda name: None if "visual" in name else name.replace("language_model.", ""))
