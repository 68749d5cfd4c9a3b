"""Gives the reference the same files that onelook uses for a checkpoint."""

from pathlib import Path

import transformers
from safetensors import safe_open

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.checkpoint.adapter import WEIGHTS, adapter_folders
from onelook.checkpoint.files import read_optional_json
from onelook.measure.parity.reference import Processor, Reference
from onelook.protocol.errors import SetupError


def load_processor(checkpoint: Checkpoint, max_pixels: int, *, as_cua_does: bool) -> Processor:
    """Cua's Transformers takes the tokenizer class that the settings name, which splits words in its own way."""
    folder = checkpoint.tokenizer_folder
    is_qwen = (read_optional_json(folder, "tokenizer_config.json").get("tokenizer_class") or "").startswith("Qwen")
    kind = transformers.Qwen2Tokenizer if as_cua_does and is_qwen else transformers.PreTrainedTokenizerFast
    return Processor(
        kind.from_pretrained(folder), checkpoint.preprocessing_folder, checkpoint.chat_template(), max_pixels
    )


def load_reference(checkpoint: Checkpoint, key: AdapterKey | None, dtype: str, device: str) -> Reference:
    """The base model, with the adapter for `key` if there is one."""
    folders = adapter_folders(checkpoint.sources[-1].folder)
    adapter = (folders.get(key) or folders[None]) if key in checkpoint.adapters else None
    with_tower = _was_made_with_tower(adapter) if adapter else checkpoint.config.vision is not None
    if key == "multimodal" and not with_tower:
        raise SetupError(f"{adapter} was made on the language model alone, so PEFT cannot show it a screenshot")
    return Reference(checkpoint.folder, adapter, with_tower, dtype, device)


def _was_made_with_tower(adapter: Path) -> bool:
    with safe_open(adapter / WEIGHTS, "pt") as file:
        names = file.keys()
    return any(".language_model." in name or ".visual." in name for name in names)
