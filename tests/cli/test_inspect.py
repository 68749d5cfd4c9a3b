import hashlib
import json
import shutil

import pytest
from typer.testing import CliRunner

from onelook.checkpoint import tensor_file
from onelook.cli.app import app
from support.edits import LORA, SHARDS, edited_weights, rename, split_header


def inspect(folder, *flags):
    arguments = ["inspect", "--model", str(folder / "base"), "--adapter", str(folder / "adapter"), *flags]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def stored_bytes(*paths):
    tensors = {}
    for header, data in map(split_header, paths):
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        tensors |= {name: data[slice(*entry["data_offsets"])] for name, entry in entries.items()}
    return tensors


def test_counts_bytes_and_hashes_equal_those_of_the_files(checkpoint, monkeypatch):
    monkeypatch.setattr(tensor_file, "_CHUNK_BYTES", 5000)
    report = json.loads(inspect(checkpoint, "--json", "--hashes").stdout)
    base = stored_bytes(*(checkpoint / "base" / shard for shard in SHARDS))
    text, multimodal = (stored_bytes(checkpoint / "adapter" / name / LORA) for name in ("text", "multimodal"))
    parts = {
        "decoder": (base, "language_model"),
        "vision": (base, "visual"),
        "text adapter, decoder": (text, "layers"),
        "multimodal adapter, decoder": (multimodal, "layers"),
        "multimodal adapter, vision": (multimodal, "visual"),
    }
    assert list(report["inventories"]) == list(parts)
    for part, (stored, word) in parts.items():
        tensors, inventory = {name: raw for name, raw in stored.items() if word in name}, report["inventories"][part]
        assert inventory["sha256"] == {name: hashlib.sha256(raw).hexdigest() for name, raw in tensors.items()}
        assert (inventory["count"], inventory["bytes"]) == (len(tensors), sum(map(len, tensors.values())))
    assert report["inventories"]["decoder"]["dtypes"] == {"BF16": 49, "F32": 6}
    assert report["faults"] == []


def test_the_summary_shows_architecture_inventories_and_memory(checkpoint):
    result = inspect(checkpoint)
    assert result.exit_code == 0
    for shown in "4 layers (3 DeltaNet, 1 attention)", "2 blocks, width 32", "49 BF16, 6 F32", "GB at 32 bits", "cua":
        assert shown in result.stdout


def test_vision_only_leaves_out_the_decoder(checkpoint):
    report = json.loads(inspect(checkpoint, "--vision-only", "--json").stdout)
    assert list(report["inventories"]) == ["vision", "multimodal adapter, vision"]


@pytest.fixture
def broken(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "broken")
    with edited_weights(folder / "base") as tensors:
        rename(tensors, lambda name: name.replace("visual", "\x1b[2J\n"))
    return folder


def test_every_fault_is_listed_on_its_own_harmless_line(broken):
    result = inspect(broken)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 66)
    assert "\x1b" not in result.stderr


def test_faults_are_json_too(broken):
    result = inspect(broken, "--json")
    assert (result.exit_code, len(json.loads(result.stdout)["faults"])) == (1, 66)
