"""Telling models apart where names cannot: a folder keeps its name when it is trained again."""

import hashlib

from onelook.checkpoint.checkpoint import Checkpoint

_SAMPLE_BYTES = 1024


def fingerprint(checkpoint: Checkpoint, *settings: object) -> str:
    """A hash of the configuration, the settings and the start of every tensor, since training changes all of one."""
    digest = hashlib.sha256(repr((checkpoint.config, checkpoint.preprocessing, settings)).encode())
    tensors = dict(checkpoint.weights)
    for modality, adapter in sorted(checkpoint.adapters.items()):
        digest.update(repr(sorted((name, lora.scale) for name, lora in adapter.modules.items())).encode())
        tensors |= {f"{modality}/{name}": view for name, view in adapter.tensors().items()}
    for name, view in sorted(tensors.items()):
        digest.update(name.encode() + view.head(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
