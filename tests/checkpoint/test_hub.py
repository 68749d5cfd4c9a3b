import gc
import hashlib
import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, hf_hub_download, scan_cache_dir
from typer.testing import CliRunner

from onelook.checkpoint import open_checkpoint, published
from onelook.checkpoint.published import CUA_ADAPTER, CUA_BASE, Listing, PublishedFile
from onelook.cli.app import app
from onelook.protocol.errors import SetupError
from support.checkpoints import write_json
from support.edits import INDEX, LORA, SHARDS, set_field
from support.hub import Hub

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(cache, monkeypatch):
    with Hub() as server:
        server.serve(monkeypatch)
        yield server


@pytest.fixture
def cua(hub, base, adapter, monkeypatch):
    """The small checkpoint, published and pinned as Cua-S1, with a newer commit on each main branch."""
    pins = {}
    for repository, folder in (CUA_BASE, base), (CUA_ADAPTER, adapter):
        commit = published.pinned(repository).commit
        files = hub.publish(repository, folder, commit)
        hub.publish(repository, folder, NEW)
        hashed = {name: PublishedFile(len(raw), hashlib.sha256(raw).hexdigest()) for name, raw in files.items()}
        pins[repository] = Listing(commit, hashed)
    monkeypatch.setattr(published, "pinned", pins.get)
    return pins


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_pins_are_the_published_ones(shared_data):
    for artifact in json.loads((shared_data / "cua-s1/weights.lock.json").read_text())["artifacts"]:
        pin = published.pinned(artifact["repo_id"])
        assert pin.commit == artifact["revision"]
        assert {name for name in artifact["files"] if "safetensors" in name} < pin.files.keys()
        for name, file in pin.files.items():
            assert {"size": file.size, "sha256": file.digest} == artifact["files"][name]


def test_the_default_is_cua_at_its_pinned_revisions_and_is_fetched_once(hub, cua, caplog):
    checkpoint = open_checkpoint()
    assert checkpoint.folder.name == "851bf6e806efd8d0a36b00ddf55e13ccb7b8cd0a"
    assert checkpoint.adapters["text"].name == "cua-ai/cua-s1-4b-0.2@16818868b0cc7813808aae4e87b417657046ab79:text"
    assert checkpoint.recipe == "cua"
    assert f"Downloading {CUA_BASE}/{SHARDS[0]}" in caplog.text
    assert not [path for _, path, _ in hub.requests if path.startswith("/api/")]
    hub.requests.clear()
    assert open_checkpoint("cua-s1").name == checkpoint.name
    assert open_checkpoint(*(source.folder for source in checkpoint.sources)).name == checkpoint.name
    assert hub.requests == []


def test_cuas_adapter_on_another_base_is_not_called_cua_s1(cua, base):
    assert open_checkpoint(base, CUA_ADAPTER).name.startswith(f"base+{CUA_ADAPTER}@")


def test_a_terminal_gets_a_progress_bar(hub, base, capsys, monkeypatch):
    hub.publish("me/model", base)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    open_checkpoint("me/model")
    shown = capsys.readouterr()
    assert (f"{SHARDS[0]}: 100%|" in shown.err, shown.out) == (True, "")


def test_only_the_needed_files_are_fetched_once_each_into_the_usual_cache(hub, base, cache):
    needed = sorted(path.name for path in base.iterdir())
    for name in "README.md", "pytorch_model.bin", "other.safetensors", "modeling.py", "vocab.json":
        (base / name).write_text(name)
    hub.publish("me/model", base)
    open_checkpoint("me/model")
    assert sorted(name for name, _ in hub.downloads()) == needed
    assert hub.tokens == {"Bearer hf_test"}
    scan = scan_cache_dir(cache)
    assert [(repo.repo_id, repo.nb_files, list(repo.refs)) for repo in scan.repos] == [("me/model", 8, ["main"])]
    assert scan.warnings == []


def test_a_cached_branch_moves_only_when_pulled(hub, base, cache):
    hub.publish("me/model", base, OLD)
    open_checkpoint("me/model")
    write_json(base / "onelook.json", {"recipe": "cua"})
    hub.publish("me/model", base, NEW)
    hub.requests.clear()
    assert (open_checkpoint("me/model").name, hub.requests) == (f"me/model@{OLD}", [])
    result = run("pull", "--model", "me/model")
    assert "9 files match their published hashes" in result.stderr
    if file_download.are_symlinks_supported(cache):  # Without them, revisions cannot share a file.
        assert hub.downloads() == [("onelook.json", 0)]
    assert result.stdout.strip() == str(open_checkpoint("me/model").folder)
    assert (open_checkpoint("me/model").recipe, open_checkpoint(f"me/model@{OLD}").recipe) == ("cua", None)


def test_a_revision_may_be_a_branch_with_slashes(hub, base):
    hub.publish("me/model", base, NEW, branch="refs/pr/1")
    assert open_checkpoint("me/model@refs/pr/1").name == f"me/model@{NEW}"


@pytest.mark.parametrize(
    ("repository", "recipe"),
    [("Qwen/Qwen3.5-0.8B", "stock"), ("OmniJev/OneJev1.6-4B", "onejev"), ("me/Qwen3.5-4B", None)],
)
def test_only_a_known_hub_id_implies_a_recipe(hub, base, adapter, repository, recipe):
    hub.publish(repository, base)
    assert open_checkpoint(repository).recipe == recipe
    assert open_checkpoint(repository, adapter / "text").recipe is None


def test_an_adapter_on_the_hub_brings_the_base_revision_that_it_names(hub, base, adapter):
    hub.publish("me/model", base, OLD, branch="v1")
    hub.publish("me/model", base, NEW)
    set_field(adapter / "text/adapter_config.json", "base_model_name_or_path", "me/model")
    set_field(adapter / "text/adapter_config.json", "revision", "v1")
    hub.publish("me/lora", adapter / "text", NEW)
    assert open_checkpoint(adapter="me/lora").name == f"me/model@{OLD}+me/lora@{NEW}"


def test_an_adapters_own_files_are_fetched_with_it(hub, base, adapter):
    set_field(base / "preprocessor_config.json", "size.longest_edge", 8192)
    shutil.copy(base / "preprocessor_config.json", adapter / "multimodal")
    set_field(base / "preprocessor_config.json", "size.longest_edge", 16384)
    shutil.copy(base / "config.json", adapter)
    hub.publish("me/lora", adapter)
    assert open_checkpoint(base, "me/lora").preprocessing.max_pixels == 8192


def refuse_symlink(*_, **__):
    raise OSError(1314, "A required privilege is not held by the client")


@pytest.mark.filterwarnings("ignore:.*symlinks")
def test_without_symlinks_each_file_is_stored_once(hub, base, cache, monkeypatch):
    monkeypatch.setattr(os, "symlink", refuse_symlink)
    files = hub.publish("me/model", base)
    assert "norm.weight" in open_checkpoint("me/model").weights
    stored = [path for path in cache.rglob("*") if path.is_file() and {"blobs", "snapshots"} & set(path.parts)]
    assert sorted(path.name for path in stored) == sorted(files)


def test_a_broken_download_resumes_in_the_next_run(hub, base, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
    hub.publish("me/model", base)
    hub.cut_after = 50_000
    with pytest.raises(SetupError, match="run again to resume"):
        open_checkpoint("me/model")
    hub.cut_after = None
    hub.requests.clear()
    assert (open_checkpoint("me/model").folder / SHARDS[0]).read_bytes() == (base / SHARDS[0]).read_bytes()
    assert hub.downloads() == [(SHARDS[0], 50_000), (SHARDS[1], 0)]


@pytest.mark.parametrize("name", [SHARDS[0], "chat_template.jinja"])
def test_a_damaged_download_is_discarded(hub, base, refusal, name):
    hub.publish("me/model", base)
    hub.damaged.add(name)
    assert f"{name} does not match its published hash" in refusal("me/model")
    hub.damaged.clear()
    assert (open_checkpoint("me/model").folder / name).read_bytes() == (base / name).read_bytes()


def test_a_mirror_cannot_replace_a_pinned_file(hub, cua, base, refusal):
    (base / "chat_template.jinja").write_text("other")
    hub.publish(CUA_BASE, base, cua[CUA_BASE].commit)
    assert "chat_template.jinja does not match its published hash" in refusal()


def test_hashes_find_a_cached_file_that_has_changed(cua):
    assert len(json.loads(run("inspect", "--hashes", "--json").stdout)["verified_files"]) == 12
    path = open_checkpoint().sources[1].folder / "text" / LORA
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    result = run("inspect", "--hashes")
    assert result.exit_code == 1
    assert f"{path} does not match its published hash; delete {path.resolve()}" in result.stderr
    del result
    gc.collect()  # Its traceback keeps the file mapped, and Windows deletes no such file.
    path.resolve().unlink()
    assert "12 files match" in run("pull").stderr


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, base, refusal):
    set_field(base / "config.json", "model_type", "qwen3_5_moe")
    hub.publish("me/model", base)
    assert "mixture of experts" in refusal("me/model")
    assert hub.downloads() == [("config.json", 0)]


@pytest.mark.parametrize(("name", "cause"), [("pytorch_model.bin", "pickle"), ("q8.gguf", "GGUF"), ("x", "no file")])
def test_a_repository_without_safetensors_says_what_it_has(hub, base, refusal, name, cause):
    (base / INDEX).rename(base / name)
    hub.publish("me/model", base)
    assert cause in refusal("me/model")


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("me/absent", "neither a folder nor a model on the Hub"),
        ("me/model@v9", "has no revision 'v9'"),
        ("me/gated", "accept its terms"),
        ("me/blocked", "refuses to send me/blocked"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, base, model, advice):
    hub.publish("me/model", base)
    hub.gated.add("me/gated")
    hub.blocked.add("me/blocked")
    with pytest.raises(SetupError, match=advice):
        open_checkpoint(model)


def test_with_no_network_the_error_says_what_to_do(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SetupError, match=r"could not be fetched.*`onelook pull` on a connected machine.*--model demo"):
        open_checkpoint()


def test_offline_mode_asks_nothing_and_uses_what_another_program_cached(hub, base, monkeypatch):
    for name in hub.publish("me/model", base):
        hf_hub_download("me/model", name)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = open_checkpoint("me/model").folder
    (folder / SHARDS[1]).unlink()
    with pytest.raises(SetupError, match="HF_HUB_OFFLINE is set: unset it"):
        open_checkpoint("me/model")
    assert hub.requests == []


def test_a_snapshot_that_another_program_left_partial_is_completed(hub, base):
    write_json(base / "onelook.json", {"recipe": "cua"})
    for name in hub.publish("me/model", base).keys() - {"onelook.json"}:
        hf_hub_download("me/model", name)
    assert open_checkpoint("me/model").recipe == "cua"


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
def test_a_blob_may_link_into_the_caches_shared_store(hub, base, cache):
    hub.publish("me/model", base)
    blob = (open_checkpoint("me/model").folder / SHARDS[0]).resolve()
    (cache / "blobs/ab").mkdir(parents=True)
    blob.symlink_to(blob.rename(cache / "blobs/ab/abcd"))
    assert "norm.weight" in open_checkpoint("me/model").weights


def test_a_full_disk_is_found_before_the_download(hub, base, monkeypatch):
    hub.publish("me/model", base)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200_000))
    with pytest.raises(SetupError, match="make room, or set HF_HOME"):
        open_checkpoint("me/model")
    assert (SHARDS[0], 0) not in hub.downloads()
