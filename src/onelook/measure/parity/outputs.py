"""Runs the cases through onelook and through the reference, and collects what each side gives."""

import gc
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.engine import tree
from onelook.engine.engine import Engine
from onelook.engine.options import LoadOptions
from onelook.measure.bench import blaming
from onelook.measure.gate import probabilities_of
from onelook.measure.parity.cases import Cases
from onelook.measure.parity.loading import load_processor, load_reference
from onelook.measure.parity.reference import Continuation, Floats, Inputs, Reference
from onelook.prompt.images import ImageReader, Picture
from onelook.prompt.prompts import Ask, Prompt, Prompter
from onelook.prompt.recipes import make_recipe
from onelook.prompt.template import IMAGE, ChatTemplate
from onelook.protocol.calibration import Calibration
from onelook.protocol.chat import Chat
from onelook.protocol.decoding import decode
from onelook.protocol.request import Attachment, Request

_TURN = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>\n", re.DOTALL)


class InputsMatch(NamedTuple):
    """Whether both sides built the same inputs for a prompt. `None` means that there was nothing to compare."""

    token_ids: bool | None
    pixels: bool | None
    positions: bool


@dataclass
class Outputs:
    """What one side gave, under the name of each case."""

    probabilities: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    features: dict[str, list[Floats]] = field(default_factory=dict)
    continuations: dict[str, Continuation] = field(default_factory=dict)
    inputs: dict[tuple[str, str], list[InputsMatch]] = field(default_factory=dict)
    """Only the reference fills this in. Its keys are "decision" or "generation", and the name."""


def run_onelook(engine: Engine, cases: Cases, tell: Callable[[str], None]) -> Outputs:
    outputs = Outputs()
    for name, request in cases.decisions.items():
        tell(f"onelook: {name}")
        with blaming(name):
            outputs.probabilities[name] = probabilities_of(engine.submit(request).result())
        outputs.features[name] = [engine.image_features(attachment.image) for attachment in request.images]
    for name, chat in cases.generations.items():
        tell(f"onelook: {name}")
        completion = engine.submit_chat(chat).result()
        outputs.continuations[name] = Continuation(completion.token_ids, [], completion.tokens_per_second)
    return outputs


class ReferenceRunner:
    """Puts the cases to the reference.

    A recipe supplies only the words of each turn, and reads the label logits. Transformers frames the turns, tokenizes
    them, and makes the pixels and positions, and each of these is compared with what the recipe built.
    """

    def __init__(self, checkpoint: Checkpoint, recipe: str | None, options: LoadOptions) -> None:
        config, settings, max_pixels = checkpoint.config, checkpoint.preprocessing, options.max_pixels
        calibration = None if options.calibration is None else Calibration.read(Path(options.calibration))
        prompter = Prompter(checkpoint.tokenizer(), config, options.max_prompt_tokens)
        self._checkpoint, self.tokenizer, self._think = checkpoint, prompter.tokenizer, recipe == "cua"
        self._reader = ImageReader(config.vision, settings, max_pixels) if config.vision and settings else None
        self._recipe = make_recipe(recipe, prompter, checkpoint, calibration) if recipe else None
        self._template = ChatTemplate(prompter, checkpoint)
        self._for_chats = self._for_decisions = load_processor(checkpoint, max_pixels, as_cua_does=False)
        if recipe == "cua":
            self._for_decisions = load_processor(checkpoint, max_pixels, as_cua_does=True)

    def run(self, cases: Cases, dtype: str, device: str, tell: Callable[[str], None]) -> Outputs:
        """The cases are grouped by adapter, so that only one model is in memory at a time."""
        outputs = Outputs()
        keys: tuple[AdapterKey | None, ...] = (None, "text", "multimodal")
        for key in keys:
            chats = {} if key else cases.generations
            requests = {name: x for name, x in cases.decisions.items() if self._adapter(x) == key}
            if not (chats or requests):
                continue
            reference = load_reference(self._checkpoint, key, dtype, device)
            for name, request in requests.items():
                tell(f"Transformers in {dtype}: {name}")
                self._decide(reference, name, request, outputs)
            for name, chat in chats.items():
                tell(f"Transformers in {dtype}: {name}")
                self._generate(reference, name, chat, outputs)
            del reference
            free_memory()
        return outputs

    def _adapter(self, request: Request) -> AdapterKey | None:
        return ("multimodal" if request.images else "text") if self._checkpoint.adapters else None

    def _decide(self, reference: Reference, name: str, request: Request, outputs: Outputs) -> None:
        assert self._recipe is not None
        processor, images = self._for_decisions, self._read(request.images, request.max_pixels)
        typed = self._holds_controls([request.state, request.cua, request.questions])
        checks = outputs.inputs["decision", name] = []

        def logits(prompt: Prompt) -> Floats:
            shown = [images[picture] for _, picture in prompt.images]
            inputs = processor.inputs(processor.render(self._turns(prompt), self._think), shown, request.max_pixels)
            inputs, match = self._compare(reference, prompt, inputs, typed and self._kept_as_text(prompt))
            checks.append(match)
            return reference.logits(inputs)[list(prompt.labels or ())]

        plan = self._recipe.plan(request, list(images))
        try:
            step = next(plan)
            while isinstance(step, Ask):
                step = plan.send([logits(prompt) for prompt in step])
        except StopIteration as finished:
            outputs.probabilities[name] = {question: row.tolist() for question, row in finished.value.items()}
        alone = (processor.inputs(IMAGE, [pixels]) for pixels in images.values())
        outputs.features[name] = [reference.image_features(inputs)[0] for inputs in alone]

    def _generate(self, reference: Reference, name: str, chat: Chat, outputs: Outputs) -> None:
        images = self._read(chat.images)
        messages = [{"role": x.role, "content": [_part(part) for part in x.parts]} for x in chat.messages]
        text = str(chat.messages[0].parts[-1]) if chat.raw else self._for_chats.render(messages, chat.think)
        prompt = self._template.prompt(chat, list(images))
        inputs = self._for_chats.inputs(text, list(images.values()))
        inputs, match = self._compare(reference, prompt, inputs, not chat.raw and self._holds_controls(messages))
        outputs.inputs["generation", name] = [match]
        count, ends = chat.sampling.max_tokens or 1, self._checkpoint.stop_token_ids()
        outputs.continuations[name] = reference.greedy(inputs, count, ends)

    def _read(self, attachments: Sequence[Attachment], max_pixels: int | None = None) -> dict[Picture, Any]:
        """Our picture of each image, and its pixels before any scaling: upright and over white for both sides."""
        return {self._reader.read(x.image, max_pixels): decode(x.image) for x in attachments if self._reader}

    def _turns(self, prompt: Prompt) -> list[dict[str, str]]:
        """The chat that a recipe's prompt spells out, with one placeholder for each image."""
        pads = [np.arange(start + 1, start + picture.tokens) for start, picture in prompt.images]
        ids = np.delete(prompt.ids, np.concatenate(pads)) if pads else prompt.ids
        text = self.tokenizer.decode(ids.tolist(), skip_special_tokens=False)
        return [{"role": role, "content": content} for role, content in _TURN.findall(text)]

    def _holds_controls(self, content: object) -> bool:
        return bool(self._template.controls.search(json.dumps(content, default=dict)))

    def _kept_as_text(self, prompt: Prompt) -> bool:
        """Whether the prompt's ordinary tokens spell a control token."""
        controls = list(self.tokenizer.get_added_tokens_decoder())
        return self._holds_controls(self.tokenizer.decode(prompt.ids[~np.isin(prompt.ids, controls)].tolist()))

    def _compare(self, reference: Reference, prompt: Prompt, inputs: Inputs, typed: bool) -> tuple[Inputs, InputsMatch]:
        """Where a user typed a control token the ids differ on purpose, so the reference goes on with ours."""
        ids = prompt.ids.tolist()
        if typed:
            inputs = self._for_chats.with_ids(inputs, ids)
        return inputs, InputsMatch(
            token_ids=None if typed else inputs["input_ids"][0].tolist() == ids,
            pixels=_same_pixels([picture for _, picture in prompt.images], inputs) if prompt.images else None,
            positions=reference.positions(inputs).tolist() == tree.positions_of(prompt).tolist(),
        )


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _part(part: str | Attachment) -> Mapping[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _same_pixels(pictures: Sequence[Picture], inputs: Inputs) -> bool:
    """The reference repeats a still image as two frames. Normalising may round differently, far below one level."""
    if inputs["image_grid_thw"].tolist() != [[1, *picture.grid] for picture in pictures]:
        return False
    ours = torch.cat([picture.patches(torch.device("cpu")) for picture in pictures]).unflatten(1, (3, 1, -1))
    return torch.allclose(ours, inputs["pixel_values"].unflatten(1, (3, -1, ours.shape[-1])), rtol=0, atol=1e-5)
