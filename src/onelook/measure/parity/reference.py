"""Transformers + PEFT, used as Cua uses them: the adapter unmerged, and one whole forward for each prompt.

It takes folders and reads them with those libraries alone, so none of onelook's own logic shapes its answers. Besides
`onelook parity`, the oracle of the tests and benchmarks is built on it.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from peft import PeftModel
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

Inputs = dict[str, Tensor]
Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]
_PAD = "<|image_pad|>"


class Continuation(NamedTuple):
    token_ids: list[int]
    logits: list[Floats]
    """For each token, the logits that it was chosen from."""
    tokens_per_second: float | None


class Processor:
    """Transformers' chat template, tokenizer and image processor. `max_pixels` is as in `onelook.load`."""

    def __init__(self, tokenizer: Any, image_settings: Path, template: str | None = None, max_pixels: int = 0) -> None:
        self.tokenizer = tokenizer
        self._image_settings, self._template, self._max_pixels = image_settings, template, max_pixels

    def render(self, messages: Sequence[Mapping[str, Any]], think: bool) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages, chat_template=self._template, add_generation_prompt=True, enable_thinking=think, tokenize=False
        )
        return text

    def inputs(self, text: str, images: Sequence[Pixels], max_pixels: int | None = None) -> Inputs:
        """`text` holds one placeholder for each image. `max_pixels` is a request's own, lower limit."""
        visual, counts = self._patches(images, max_pixels) if images else ({}, [])
        *before, last = text.split(_PAD, len(counts))
        text = "".join(piece + _PAD * count for piece, count in zip(before, counts, strict=True)) + last
        return self.with_ids(visual, self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def with_ids(self, inputs: Inputs, ids: Sequence[int]) -> Inputs:
        """The images of `inputs`, in a prompt of these tokens."""
        row = torch.tensor([ids])
        if "pixel_values" not in inputs:
            return {"input_ids": row}
        is_image = row == self.tokenizer.convert_tokens_to_ids(_PAD)
        return inputs | {"input_ids": row, "mm_token_type_ids": is_image.long()}

    def _patches(self, images: Sequence[Pixels], max_pixels: int | None) -> tuple[Inputs, list[int]]:
        """The default processor needs torchvision, whose resizing is PyTorch's antialiased bicubic on uint8."""
        processor = Qwen2VLImageProcessorPil.from_pretrained(self._image_settings)
        most = min(filter(None, [processor.size["longest_edge"], self._max_pixels, max_pixels]))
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
        visual = processor(
            images=resized,
            input_data_format="channels_first",
            do_resize=False,
            do_rescale=False,  # The default processor folds the rescaling into the mean and deviation, and rounds once.
            image_mean=[255 * mean for mean in processor.image_mean],
            image_std=[255 * deviation for deviation in processor.image_std],
            return_tensors="pt",
        )
        return dict(visual), (visual["image_grid_thw"].prod(1) // processor.merge_size**2).tolist()


class Reference:
    """One model in memory. PEFT skips keys that match no module, so `with_tower` must be as the adapter was made."""

    def __init__(self, base: Path, adapter: Path | None, with_tower: bool, dtype: str, device: str) -> None:
        loader = transformers.AutoModelForImageTextToText if with_tower else transformers.AutoModelForCausalLM
        model = loader.from_pretrained(base, dtype=getattr(torch, dtype)).to(device)
        model.generation_config = transformers.GenerationConfig()  # A checkpoint's own may ask for sampling.
        self._core, self._device = model.model, device
        model = PeftModel.from_pretrained(model, adapter, torch_device=device) if adapter else model
        self.model = model.eval().requires_grad_(False)

    def logits(self, inputs: Inputs, features: Sequence[Floats] = ()) -> Floats:
        """The whole vocabulary's logits at the last position. Given the images' `features`, vision does not run."""
        moved = self._moved(inputs)
        if features:
            embeddings = self._core.get_input_embeddings()(moved["input_ids"])
            embeddings[moved["mm_token_type_ids"].bool()] = torch.from_numpy(np.concatenate(features)).to(embeddings)
            moved = {"inputs_embeds": embeddings, "position_ids": self.positions(moved)[:, None]}
        return _floats(self.model(**moved, use_cache=False, logits_to_keep=1).logits[0, -1])

    def image_features(self, inputs: Inputs) -> list[Floats]:
        moved = self._moved(inputs)
        encoded = self._core.get_image_features(moved["pixel_values"], moved["image_grid_thw"], return_dict=True)
        return [_floats(features) for features in encoded.pooler_output]

    def positions(self, inputs: Inputs) -> Tensor:
        """The 3D position of each token, as `[3, tokens]`."""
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
        ids = self.model.generate(**inputs, **settings, logits_processor=[note])[0, inputs["input_ids"].shape[1] :]
        return Continuation(ids.tolist(), steps, (len(times) - 1) / (times[-1] - times[0]) if times[1:] else None)

    def _moved(self, inputs: Inputs) -> Inputs:
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}


def be_quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _floats(tensor: Tensor) -> Floats:
    return tensor.float().cpu().numpy().copy()
