"""A base model with its adapters, checked as a whole before any weight is used."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from onelook.checkpoint.adapter import Adapter, AdapterKey
from onelook.checkpoint.chat_template import TEMPLATE
from onelook.checkpoint.config import Config
from onelook.checkpoint.inventory import is_visual
from onelook.checkpoint.marker import MARKER
from onelook.checkpoint.memory import BYTES_PER_WEIGHT, available_memory
from onelook.checkpoint.preprocessing import Preprocessing
from onelook.checkpoint.sources import Source
from onelook.checkpoint.tensor_file import MappedFile, TensorView
from onelook.checkpoint.text_files import TextFiles
from onelook.protocol.errors import CheckpointError, RequestError, SetupError

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """The small files have been read. The weight files are mapped, and `check_unchanged` watches over them.

    Where the adapter has its own tokenizer, chat template or image settings, they stand in place of the base's.
    """

    name: str
    folder: Path
    config: Config
    preprocessing: Preprocessing | None
    preprocessing_folder: Path
    weights: Mapping[str, TensorView] = field(repr=False)
    adapters: Mapping[AdapterKey, Adapter] = field(repr=False)
    recipe: str | None
    notice: str | None
    sources: tuple[Source, ...]
    text_files: TextFiles | None = field(repr=False)
    """`None` if only the vision tower was opened."""

    @property
    def tokenizer_folder(self) -> Path:
        return self._text.vocabulary.folder

    def tokenizer(self) -> Tokenizer:
        """A fresh tokenizer, which the caller may change. It has all added tokens, and never truncates or pads."""
        return self._text.vocabulary.tokenizer()

    def chat_template(self) -> str:
        if self._text.template is None:
            raise CheckpointError(f"{self.folder} has no chat template; copy {TEMPLATE} from the original model")
        return self._text.template.text

    def stop_token_ids(self) -> frozenset[int]:
        """The tokens that end a generation: a document's end, which the configs name, and a turn's end."""
        return self._text.end_of_document_ids | self._text.vocabulary.end_of_turn_ids()

    def adapter_for(self, key: AdapterKey) -> Adapter | None:
        """The adapter that answers such a request, or `None` for a model without any."""
        if key == "multimodal" and self.config.vision is None:
            raise RequestError(f"{self.name} is a text-only model and cannot see a screenshot")
        if self.adapters and key not in self.adapters:
            [only] = self.adapters.values()
            made_for, got = ("screenshots", "text") if key == "text" else ("text states", "a screenshot")
            could_serve_both = only.name == self.name and not any(map(is_visual, only.modules))
            remedy = f'; if it was trained on both, add "modalities": ["text", "multimodal"] to its {MARKER}'
            raise RequestError(
                f"the adapter of {self.name} was made for {made_for} and cannot answer about {got}"
                + (remedy if could_serve_both else "")
            )
        return self.adapters.get(key)

    def check_recipe(self, recipe: str) -> None:
        """Refuse an adapter whose own chat template shows that it was trained on other prompts than the recipe's."""
        for template in self._text.adapter_templates:
            template.check_recipe(recipe)

    def check_unchanged(self) -> None:
        """Raise from the moment that a weight file has been written to. It is cheap enough to call for each pass."""
        for file in self._files:
            if file.has_changed():
                raise CheckpointError(
                    f"{file.path.name} of {self.name} was changed while it was in use, so no answer can be trusted: "
                    "load the model again, and save new weights to a new folder"
                )

    def memory_needed(self, bytes_per_weight: float = 2) -> int:
        """Bytes for the weights at that precision, and for the adapters as stored."""
        weights = sum(math.prod(view.shape) for view in self.weights.values())
        return round(weights * bytes_per_weight) + sum(view.nbytes for view in self._lora_tensors())

    def check_memory(self, bytes_per_weight: float = 2) -> None:
        needed, available = self.memory_needed(bytes_per_weight), available_memory()
        if needed > available:
            sizes = {dtype: self.memory_needed(size) for dtype, size in reversed(BYTES_PER_WEIGHT.items())}
            fitting = [f"--dtype {dtype} ({size / 1e9:.1f} GB)" for dtype, size in sizes.items() if size <= available]
            narrower = f"pass {' or '.join(fitting)}, " if fitting else ""
            raise SetupError(
                f"{self.name} needs {needed / 1e9:.1f} GB of memory and {available / 1e9:.1f} GB is available: "
                f"{narrower}close other programs, raise the container's or service's limit, or choose a smaller --model"
            )

    @property
    def _text(self) -> TextFiles:
        if self.text_files is None:
            raise CheckpointError(f"only the vision tower of {self.name} was opened, so it has no tokenizer")
        return self.text_files

    @cached_property
    def _files(self) -> set[MappedFile]:
        return {view.file for view in (*self.weights.values(), *self._lora_tensors())}

    def _lora_tensors(self) -> set[TensorView]:
        return {view for adapter in self.adapters.values() for view in adapter.tensors().values()}
