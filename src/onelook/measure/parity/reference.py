"""Transformers + PEFT, used as Cua uses them: the adapter unmerged, and one whole forward for each prompt."""

import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.checkpoint.adapter import WEIGHTS, adapter_folders
from onelook.checkpoint.files import read_optional_json
from onelook.protocol.errors import SetupError

Inputs = dict[str, Tensor]
Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]
_PAD = "<|image_pad|>"


class Continuation(NamedTuple):
    token_ids: list[int]
    logits: list[Floats]
    """Those that each token was chosen from."""
    tokens_per_second: float | None


class Processor:
    """Transformers' chat template, tokenizer and image processor. `max_pixels` is as in `onelook.load`."""

    def __init__(self, checkpoint: Checkpoint, max_pixels: int) -> None:
        self._folder, self._max_pixels, self._pad = checkpoint.folder, max_pixels, checkpoint.config.image_token_id
        self._template = checkpoint.chat_template()
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(self._folder)

    def as_cua_does(self) -> None:
        """Cua's Transformers takes the class that the settings name, which overrides the file's way to split words."""
        named = read_optional_json(self._folder, "tokenizer_config.json").get("tokenizer_class") or ""
        if named.startswith("Qwen"):
            self.tokenizer = transformers.Qwen2Tokenizer.from_pretrained(self._folder)

    def render(self, messages: Sequence[Mapping[str, Any]], think: bool) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages, chat_template=self._template, add_generation_prompt=True, enable_thinking=think, tokenize=False
        )
        return text

    def inputs(self, text: str, images: Sequence[Pixels]) -> Inputs:
        """`text` holds one placeholder for each image."""
        visual, counts = self._patches(images) if images else ({}, [])
        *before, last = text.split(_PAD, len(counts))
        text = "".join(piece + _PAD * count for piece, count in zip(before, counts, strict=True)) + last
        return self.with_ids(visual, self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def with_ids(self, inputs: Inputs, ids: Sequence[int]) -> Inputs:
        row = torch.tensor([ids])
        kinds = (
            {"mm_token_type_ids": torch.tensor([[int(x == self._pad) for x in ids]])}
            if "pixel_values" in inputs
            else {}
        )
        return inputs | {"input_ids": row} | kinds

    def _patches(self, images: Sequence[Pixels]) -> tuple[Inputs, list[int]]:
        """Transformers' default processor needs torchvision. These are its two steps, without it."""
        processor = Qwen2VLImageProcessorPil.from_pretrained(self._folder)
        most = min(filter(None, [processor.size["longest_edge"], self._max_pixels]))
        limits = processor.patch_size * processor.merge_size, min(processor.size["shortest_edge"], most), most
        resized = [
            torch.nn.functional.interpolate(
                torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous(),
                smart_resize(*pixels.shape[:2], *limits),
                mode="bicubic",
                antialias=True,
            )[0].numpy()
            for pixels in images
        ]
        visual = processor(images=resized, do_resize=False, input_data_format="channels_first", return_tensors="pt")
        return dict(visual), (visual["image_grid_thw"].prod(1) // processor.merge_size**2).tolist()


class Reference:
    """One model in memory: the base, with the adapter for `modality` if there is one."""

    def __init__(self, checkpoint: Checkpoint, modality: AdapterKey | None, dtype: str, device: str) -> None:
        folders = adapter_folders(checkpoint.sources[-1].folder)
        adapter = (folders.get(modality) or folders[None]) if modality in checkpoint.adapters else None
        has_tower = _fits_whole_model(adapter) if adapter else checkpoint.config.vision is not None
        if modality == "multimodal" and not has_tower:
            raise SetupError(f"{adapter} was made on the language model alone, so PEFT cannot show it a screenshot")
        loader = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
        model = loader.from_pretrained(checkpoint.folder, dtype=getattr(torch, dtype)).to(device)
        model.generation_config = transformers.GenerationConfig()  # a checkpoint's may ask for sampling or penalties
        self._core, self._device = model.model, device
        self._model = (PeftModel.from_pretrained(model, adapter, torch_device=device) if adapter else model).eval()

    @torch.no_grad()
    def logits(self, inputs: Inputs) -> Floats:
        """The whole vocabulary's, at the last position."""
        return _floats(self._model(**self._moved(inputs), use_cache=False, logits_to_keep=1).logits[0, -1])

    @torch.no_grad()
    def image_features(self, inputs: Inputs) -> list[Floats]:
        moved = self._moved(inputs)
        encoded = self._core.get_image_features(moved["pixel_values"], moved["image_grid_thw"], return_dict=True)
        return [_floats(features) for features in encoded.pooler_output]

    def positions(self, inputs: Inputs) -> Tensor:
        """`[3, tokens]`"""
        ids = inputs["input_ids"]
        if "pixel_values" not in inputs:
            return torch.arange(ids.shape[1]).expand(3, -1)
        positions: Tensor = self._core.get_rope_index(ids, inputs["mm_token_type_ids"], inputs["image_grid_thw"])[0]
        return positions[:, 0]

    def greedy(self, inputs: Inputs, count: int, ends: Collection[int]) -> Continuation:
        steps: list[Floats] = []
        times: list[float] = []

        def note(_: Tensor, scores: Tensor) -> Tensor:
            steps.append(_floats(scores[0]))
            times.append(time.perf_counter())
            return scores

        inputs = self._moved(inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])})
        settings = {
            "max_new_tokens": count,
            "do_sample": False,
            "eos_token_id": sorted(ends) or None,
            "pad_token_id": 0,
        }
        ids = self._model.generate(**inputs, **settings, logits_processor=[note])[0, inputs["input_ids"].shape[1] :]
        return Continuation(ids.tolist(), steps, (len(times) - 1) / (times[-1] - times[0]) if times[1:] else None)

    def _moved(self, inputs: Inputs) -> Inputs:
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}


def be_quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _fits_whole_model(adapter: Path) -> bool:
    """PEFT skips keys that match no module, so the adapter decides which class of model is loaded."""
    with safe_open(adapter / WEIGHTS, "pt") as file:
        names = file.keys()
    return any(".language_model." in name or ".visual." in name for name in names)


def _floats(tensor: Tensor) -> Floats:
    return tensor.float().cpu().numpy().copy()
