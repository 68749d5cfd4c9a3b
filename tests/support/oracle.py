"""The answers of Transformers + PEFT: one whole uncached forward for each question, with the adapter unmerged.

It shares no code with the product. Unlike the product, it lets typed control tokens through and ignores EXIF and alpha.
"""

import base64
import io
import json
import string
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Qwen2Tokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

# The prompt that Cua-S1 was trained with (trycua/cua, MIT).
SYSTEM_PROMPT = (
    "You are a one-pass computer-use decision model. You are shown the current state of a screen and a fixed, closed "
    "list of candidate (element, action) options, each given a single letter. Choose exactly one option: the single "
    "best next action to take. Answer with ONLY that option's letter -- no words, no punctuation, no explanation."
)
PLACEHOLDER = "<|image_pad|>"


class Oracle:
    """`adapter` is a folder with `text/` and `multimodal/`, a lone adapter, or `None`."""

    def __init__(self, base, adapter=None, dtype="float32"):
        self.base, self.adapter, self.dtype = Path(base), adapter and Path(adapter), getattr(torch, dtype)
        self.tokenizer = Qwen2Tokenizer.from_pretrained(base)  # with Qwen2's pre-tokenizer, as in Cua's reference
        self._models = {}

    def model(self, modality):
        """The model for "text" or "multimodal", loaded on first use."""
        if modality not in self._models:
            loader = AutoModelForCausalLM if modality == "text" else AutoModelForImageTextToText
            model = loader.from_pretrained(self.base, dtype=self.dtype)
            if self.adapter:
                nested = self.adapter / modality
                model = PeftModel.from_pretrained(model, nested if nested.is_dir() else self.adapter)
            self._models[modality] = model.eval().requires_grad_(False)
        return self._models[modality]

    def probabilities(self, body):
        """{question: {option: probability}} for a /v1/systemone body of choice questions."""
        answers = {}
        for name, question in body["questions"].items():
            options = list(question["criteria"])
            answers[name] = dict(zip(options, self._letters(self.inputs(body, name), len(options)), strict=True))
        return answers

    def inputs(self, body, question_id):
        """The tensors that the model is given for one question."""
        state = body["state"]
        if isinstance(state, dict) and list(state) == ["image"]:
            image = Image.open(io.BytesIO(base64.b64decode(state["image"].split(",")[-1])))
            return self.encode(
                _user_turn(body["questions"][question_id], "The current screenshot is attached."), [image]
            )
        return self.encode(_user_turn(body["questions"][question_id], f"Accessibility tree:\n{_text(state)}"), [])

    def ask(self, user_text, images, n_options):
        """The first `n_options` letters' probabilities after a user turn of PIL images followed by text."""
        return self._letters(self.encode(user_text, images), n_options)

    def encode(self, user_text, images):
        turn = [*({"type": "image"} for _ in images), {"type": "text", "text": user_text}]
        chat = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": turn}]
        prompt = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, enable_thinking=True, tokenize=False
        )
        return self.encode_prompt(prompt, images)

    def encode_prompt(self, prompt, images):
        """The tensors for a whole prompt, which holds one placeholder for each image."""
        if not images:
            return {"input_ids": self._ids(prompt)}
        processor = Qwen2VLImageProcessorPil.from_pretrained(self.base)
        pixels = processor(
            images=[_resized(image, processor) for image in images],
            do_resize=False,
            do_rescale=False,  # the reference folds the rescaling into the mean and deviation
            image_mean=[255 * mean for mean in processor.image_mean],
            image_std=[255 * std for std in processor.image_std],
            return_tensors="pt",
        )
        counts = (pixels["image_grid_thw"].prod(dim=1) // processor.merge_size**2).tolist()
        first, *rest = prompt.split(PLACEHOLDER, len(images))
        ids = self._ids(first + "".join(PLACEHOLDER * n + text for n, text in zip(counts, rest, strict=True)))
        kinds = (ids == self.tokenizer.convert_tokens_to_ids(PLACEHOLDER)).long()
        return {"input_ids": ids, "mm_token_type_ids": kinds, **pixels}

    def logits(self, inputs):
        """The whole vocabulary's logits at the last position."""
        model = self.model("multimodal" if "pixel_values" in inputs else "text")
        return model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1].float()

    def _letters(self, inputs, count):
        letters = self.tokenizer.convert_tokens_to_ids(list(string.ascii_uppercase[:count]))
        return torch.softmax(self.logits(inputs)[letters], dim=0).tolist()

    def _ids(self, prompt):
        return torch.tensor([self.tokenizer.encode(prompt, add_special_tokens=False)])


def _text(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _user_turn(question, screen):
    turn = f"Goal: {_text(question['instructions'])}\n\n" if question.get("instructions") else ""
    turn += f"App: Cua Driver\nTask family: closed-candidate decision\n\n{screen}\n\nOptions:\n"
    criteria = question["criteria"]
    labels = (
        [key if criteria[key] is None else criteria[key] for key in criteria] if type(criteria) is dict else criteria
    )
    for letter, label in zip(string.ascii_uppercase, labels, strict=False):
        turn += f"{letter}. Decision {json.dumps(_text(label), ensure_ascii=False)} -> select\n"
    return turn + "\nAnswer with a single letter."


def _resized(image, processor):
    """The reference resizes with torchvision, which is PyTorch's antialiased bicubic on uint8."""
    multiple, area = processor.patch_size * processor.merge_size, processor.size
    size = smart_resize(image.height, image.width, multiple, area["shortest_edge"], area["longest_edge"])
    planes = torch.from_numpy(np.array(image.convert("RGB"))).movedim(2, 0).contiguous()
    planes = torch.nn.functional.interpolate(planes[None], size=size, mode="bicubic", antialias=True)[0]
    return Image.fromarray(planes.movedim(0, 2).numpy())
