"""The answers of Transformers + PEFT to Cua-S1's prompt, for the tests and the benchmarks.

It is `onelook parity`'s reference with a prompt of its own, and nothing of the engine is in it. Unlike onelook, it lets
typed control tokens through, and it ignores EXIF rotation and transparency.
"""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Qwen2Tokenizer

from benchmarks.cua_prompt import LETTERS, is_screenshot, messages, screenshot_file, user_turn
from onelook.measure.parity.reference import Floats, Inputs, Processor, Reference

Body = Mapping[str, Any]
"""A request to /v1/systemone, whose questions are all choices."""


class Oracle:
    """`adapter` is a folder with `text/` and `multimodal/`, a lone adapter, or `None`."""

    def __init__(self, base: Path, adapter: Path | None = None, dtype: str = "float32", device: str = "cpu") -> None:
        self.base, self.adapter, self.dtype, self.device = Path(base), adapter and Path(adapter), dtype, device
        self.tokenizer = Qwen2Tokenizer.from_pretrained(base)  # Cua's pinned Transformers picks this class.
        self._references: dict[str, Reference] = {}

    def probabilities(self, body: Body, *, reuse: bool = False) -> dict[str, dict[str, float]]:
        """Each question takes one whole forward. With `reuse`, the screenshot is encoded only once."""
        answers: dict[str, dict[str, float]] = {}
        features: list[Floats] = []
        for name, question in body["questions"].items():
            inputs, options = self.inputs(body, name), list(question["criteria"])
            if reuse and "pixel_values" in inputs and not features:
                features = self._reference("multimodal").image_features(inputs)
            answers[name] = dict(zip(options, self._letters(inputs, len(options), features), strict=True))
        return answers

    def ask(self, user_text: str, images: Sequence[Image.Image], n_options: int) -> list[float]:
        """The probabilities of the first `n_options` letters, after a user's turn of images followed by text."""
        return self._letters(self.encode(user_text, images), n_options)

    def inputs(self, body: Body, question_id: str) -> Inputs:
        """The tensors that the model is given for one question."""
        state = body["state"]
        images = [Image.open(io.BytesIO(screenshot_file(state)))] if is_screenshot(state) else []
        return self.encode(user_turn(state, body["questions"][question_id]), images)

    def encode(self, user_text: str, images: Sequence[Image.Image]) -> Inputs:
        return self.encode_prompt(self._processor.render(messages(user_text, len(images)), think=True), images)

    def encode_prompt(self, prompt: str, images: Sequence[Image.Image]) -> Inputs:
        """The tensors for a whole prompt, which holds one placeholder for each image."""
        return self._processor.inputs(prompt, [np.array(image.convert("RGB")) for image in images])

    def logits(self, inputs: Inputs, features: Sequence[Floats] = ()) -> torch.Tensor:
        """The whole vocabulary's logits at the last position."""
        reference = self._reference("multimodal" if "pixel_values" in inputs else "text")
        return torch.from_numpy(reference.logits(inputs, features))

    def model(self, modality: str) -> Any:
        """Transformers' model for "text" or "multimodal"."""
        return self._reference(modality).model

    @property
    def _processor(self) -> Processor:
        return Processor(self.tokenizer, self.base)

    def _reference(self, modality: str) -> Reference:
        if modality not in self._references:
            adapter = self.adapter / modality if self.adapter and (self.adapter / modality).is_dir() else self.adapter
            self._references[modality] = Reference(self.base, adapter, modality != "text", self.dtype, self.device)
        return self._references[modality]

    def _letters(self, inputs: Inputs, count: int, features: Sequence[Floats] = ()) -> list[float]:
        letters = self.tokenizer.convert_tokens_to_ids(list(LETTERS[:count]))
        return torch.softmax(self.logits(inputs, features)[letters], dim=0).tolist()
