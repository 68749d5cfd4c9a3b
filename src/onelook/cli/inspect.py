"""`onelook inspect`: check a checkpoint and describe it, without running it."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from onelook.cli.options import AdapterFlag, ModelFlag
from onelook.cli.terminal import printable, say
from onelook.protocol.errors import CheckpointError


def inspect(
    model: ModelFlag = None,
    adapter: AdapterFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    hashes: Annotated[bool, typer.Option("--hashes", help="Hash each tensor, and verify files from the Hub.")] = False,
    vision_only: Annotated[bool, typer.Option("--vision-only", help="Only the vision tower and its LoRA.")] = False,
) -> None:
    """Show a model's architecture, tensors and memory, or everything that is wrong with it."""
    from onelook.checkpoint import open_checkpoint
    from onelook.checkpoint.faults import faults_of
    from onelook.checkpoint.report import describe, verify_files

    try:
        checkpoint = open_checkpoint(model, adapter, vision_only=vision_only)
        verified = {"verified_files": verify_files(checkpoint)} if hashes else {}
        report = describe(checkpoint, hashes) | verified
    except CheckpointError as error:
        if as_json:
            print(json.dumps({"faults": faults_of(error)}))
        else:
            say("\n".join(f"error: {printable(fault)}" for fault in faults_of(error)))
        raise typer.Exit(1) from None
    print(json.dumps(report | {"faults": []}) if as_json else "\n".join(map(printable, _lines(report))))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield from (f"{label:<9}{value}" for label, value in _summary(report))
    yield ""
    yield f"{'':<28}{'tensors':>8}{'bytes':>17}  types"
    for part, inventory in report["inventories"].items():
        types = ", ".join(f"{count} {dtype}" for dtype, count in inventory["dtypes"].items())
        yield f"{part:<28}{inventory['count']:>8}{inventory['bytes']:>17,}  {types}"
    if "verified_files" in report:
        for part, inventory in report["inventories"].items():
            yield from ("", f"SHA-256, {part}:", *(f"{value}  {name}" for name, value in inventory["sha256"].items()))
        yield ""
        yield from (f"matches its published hash: {path}" for path in report["verified_files"])
        if not report["verified_files"]:
            yield "No published hashes are known for these files."


def _summary(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    config, memory = report["config"], {name: f"{size / 1e9:.2f} GB" for name, size in report["memory"].items()}
    yield "model", report["name"]
    if report["notice"]:
        yield "notice", report["notice"]
    yield from (("folder", folder) for folder in report["folders"])
    yield "recipe", report["recipe"] or "not known: pass --recipe to use this model"
    text, vision = config["text"], config["vision"]
    kinds = f"{text['layer_types'].count('linear_attention')} DeltaNet, {text['layer_types'].count('full_attention')}"
    yield "decoder", f"{text['num_hidden_layers']} layers ({kinds} attention), width {text['hidden_size']}"
    tied = "tied" if config["tie_word_embeddings"] else "untied"
    yield "", f"MLP {text['intermediate_size']}, vocabulary {text['vocab_size']}, {tied} embeddings"
    tower = "{depth} blocks, width {hidden_size}, {num_heads} heads, patches of {patch_size} pixels"
    yield "vision", tower.format_map(vision) if vision else "none: a text-only model"
    sizes = "weights take {int8} in int8, {bfloat16} at 16 bits, {float32} at 32 bits; {available} available"
    yield "memory", sizes.format_map(memory)
