"""Telling models apart where names cannot: a folder keeps its name when it is trained again."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from onelook.checkpoint.checkpoint import Checkpoint
from onelook.checkpoint.files import read_optional_json
from onelook.checkpoint.tensor_file import TensorView
from onelook.checkpoint.text_files import TextFiles
from onelook.checkpoint.vocabulary import read_vocabulary
from onelook.protocol.errors import CheckpointError

_PRECISIONS = ("float32", "bfloat16", "int16", "int8")
_DIGITS = 16
_SAMPLE_BYTES = 1024
_BYTE_TOKENS = 256  # a byte-level vocabulary starts with one token for each byte


@dataclass(frozen=True)
class Fingerprints:
    model: str
    """A hash of the model and its recipe alone, whatever the precision, the pixel limit and the calibration."""
    current: str
    known: Mapping[str, str]
    """Each fingerprint that answers of this model and these settings may be stored under, with its precision."""


def fingerprints(
    checkpoint: Checkpoint, *, precision: str, recipe: str | None, max_pixels: int | None, calibration: object = None
) -> Fingerprints:
    """A hash of what decides an answer. `calibration` is a JSON value, or `None` where none applies."""
    model = _hash(_hash_of_files(checkpoint), _json(recipe))
    by_precision = {name: _hash(_json([model, name, max_pixels, calibration])) for name in {precision, *_PRECISIONS}}
    known = {value: name for name, value in sorted(by_precision.items())}
    if _version_1_answered_alike(checkpoint, recipe, calibration):
        known |= _version_1(checkpoint, recipe, max_pixels)
    return Fingerprints(model, by_precision[precision], known)


def _hash_of_files(checkpoint: Checkpoint) -> bytes:
    description = {
        "config": asdict(checkpoint.config),
        "preprocessing": checkpoint.preprocessing and asdict(checkpoint.preprocessing),
        "text": checkpoint.text_files and _describe_text(checkpoint.text_files),
        "scales": {key: {n: lora.scale for n, lora in a.modules.items()} for key, a in checkpoint.adapters.items()},
    }
    digest = hashlib.sha256(_json(description))
    for name, view in _tensors(checkpoint):
        digest.update(_json([name, view.dtype, view.shape]) + _samples(name, view))
    return digest.digest()


def _describe_text(files: TextFiles) -> dict[str, object]:
    return {
        "tokenizer": hashlib.sha256(files.vocabulary.content.replace(b"\r\n", b"\n")).hexdigest(),
        "tokenizer_settings": asdict(files.vocabulary.settings),
        "template": files.template and files.template.text,
        "end_of_document": sorted(files.end_of_document_ids),
    }


def _samples(name: str, view: TensorView) -> bytes:
    """Hashing gigabytes would slow every start. Training changes a whole tensor, so three samples of it tell.

    The exception is a table of tokens, whose rows can be trained singly. Its first rows are the one-character tokens
    that label the options, so those are taken whole.
    """
    is_table = name.endswith(("embed_tokens.weight", "lm_head.weight", "lm_head.lora_B.weight"))
    first = _BYTE_TOKENS * view.nbytes // view.shape[0] if is_table else _SAMPLE_BYTES
    later = (view.nbytes // 2, max(0, view.nbytes - _SAMPLE_BYTES))
    return view.read(0, first) + b"".join(view.read(offset, _SAMPLE_BYTES) for offset in later)


def _tensors(checkpoint: Checkpoint) -> list[tuple[str, TensorView]]:
    tensors = dict(checkpoint.weights)
    for key, adapter in checkpoint.adapters.items():
        tensors |= {f"{key}/{name}": view for name, view in adapter.tensors().items()}
    return sorted(tensors.items())


def _version_1(checkpoint: Checkpoint, recipe: str | None, max_pixels: int | None) -> dict[str, str]:
    """The fingerprints that release 0.1.0 stored with batch answers, by which those files still resume.

    They hash the `repr` of `Config` and `Preprocessing`. A test fails if a change to those classes alters them.
    """
    adapters = [adapter for _, adapter in sorted(checkpoint.adapters.items())]
    scales = [repr(sorted((name, lora.scale) for name, lora in a.modules.items())).encode() for a in adapters]
    starts = [name.encode() + view.read(0, _SAMPLE_BYTES) for name, view in _tensors(checkpoint)]
    described = {p: (checkpoint.config, checkpoint.preprocessing, (recipe, p, max_pixels)) for p in _PRECISIONS}
    return {_hash(repr(value).encode(), *scales, *starts): precision for precision, value in described.items()}


def _version_1_answered_alike(checkpoint: Checkpoint, recipe: str | None, calibration: object) -> bool:
    """Release 0.1.0 applied only OneJev's own calibration, and always took the base's tokenizer."""
    if calibration is not None and not (recipe == "onejev" and _is_own_calibration(checkpoint, calibration)):
        return False
    if checkpoint.text_files is None or not checkpoint.adapters:
        return True
    try:
        of_base = read_vocabulary([checkpoint.folder], checkpoint.config)
        differences = checkpoint.text_files.vocabulary.differences(of_base)
    except CheckpointError:  # without a sound tokenizer in the base, that release gave no answers
        return False
    return differences <= ({"pre_tokenizer"} if recipe == "cua" else set())  # the cua recipe brings its own


def _is_own_calibration(checkpoint: Checkpoint, calibration: object) -> bool:
    """Whether it holds just the temperatures of the checkpoint's `calibration.json`, and so no option biases."""
    try:
        stored = read_optional_json(checkpoint.sources[-1].folder, "calibration.json").get("temperatures")
    except CheckpointError:
        return False
    in_use = {name: part for name, part in calibration.items() if part} if isinstance(calibration, dict) else None
    return in_use == ({"temperatures": stored} if stored else {})


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _hash(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:_DIGITS]
