"""Whatever is done to a header, index or config, a load succeeds or raises one of our own errors."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.inventory import model_shapes
from onelook.protocol.errors import OnelookError
from support.edits import INDEX, LORA, SHARDS, join_header, split_header

FILES = [
    *(f"base/{name}" for name in ("config.json", "preprocessor_config.json", "tokenizer_config.json", INDEX, *SHARDS)),
    *(f"adapter/multimodal/{name}" for name in ("adapter_config.json", LORA)),
]
ODD = [None, True, 0, 1, -1, 3, 2**31 - 1, 2**64, 10**400, 0.5, float("inf"), "", ".", "..", "(", "F16", "x" * 5000]
VALUES = st.recursive(
    st.sampled_from([*ODD, "\ud800", "a{99999999999}", *SHARDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["", "(", "0", "type"]), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return shutil.copytree(checkpoint, tmp_path_factory.mktemp("mutated") / "copy")


def places(value):
    """Each (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutate_json(text, random, value):
    document = json.loads(text)
    container, key = random.choice(list(places(document)))
    if random.random() < 0.2:
        del container[key]
    else:
        container[key] = value
    return json.dumps(document)


def mutate_bytes(raw, random):
    at = random.randrange(min(len(raw), 4096))
    return raw[:at] + random.choice([b"", random.randbytes(1) + raw[at + 1 :], raw[at + 1 :], b"[" * 5000])


def load_everything(folder):
    checkpoint = open_checkpoint(folder / "base", folder / "adapter")
    shapes = {name: view.tensor().shape for name, view in checkpoint.weights.items()}
    assert shapes == model_shapes(checkpoint.config)
    checkpoint.tokenizer()
    checkpoint.stop_token_ids()


@pytest.mark.parametrize("file", FILES)
@settings(max_examples=25)
@given(random=st.randoms(use_true_random=True), value=VALUES)
def test_a_mutated_file_loads_or_is_refused(folder, file, random, value):
    path = folder / file
    original = path.read_bytes()
    try:
        if random.random() < 0.25:
            path.write_bytes(mutate_bytes(original, random))
        elif path.suffix == ".json":
            path.write_text(mutate_json(original, random, value))
        else:
            header, data = split_header(path)
            join_header(path, mutate_json(header, random, value), data)
        with suppress(OnelookError):
            load_everything(folder)
    finally:
        path.write_bytes(original)
