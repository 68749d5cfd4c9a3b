"""From labelled examples to prompts with their right answers, in the words of the model's own recipe."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.engine.engine import missing_recipe
from onelook.engine.options import LoadOptions
from onelook.measure.dataset import Example
from onelook.prompt.images import ImageReader, Picture
from onelook.prompt.prompts import Ask, Prompt, Prompter
from onelook.prompt.recipes import make_recipe
from onelook.protocol.calibration import Calibration
from onelook.protocol.errors import RequestError
from onelook.protocol.outcomes import outcomes
from onelook.protocol.questions import Choice
from onelook.protocol.request import Request
from onelook.protocol.schema import at


class Sample(NamedTuple):
    """One prompt to train on, with its right answers."""

    prompt: Prompt
    right: list[int]
    """The places, among the prompt's labels, of the answers that count as right."""

    def loss(self, logits: Tensor) -> Tensor:
        """The cross-entropy over the labels: minus the log of the right answers' total probability."""
        return logits.logsumexp(0) - logits[self.right].logsumexp(0)


class SampleReader:
    """Reads an example as the engine would read its request. No calibration applies: it would not fit the result."""

    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        config, preprocessing, name = checkpoint.config, checkpoint.preprocessing, options.recipe or checkpoint.recipe
        if name is None:
            raise missing_recipe(checkpoint.name)
        checkpoint.check_recipe(name)
        self.recipe_name, self._model_name = name, checkpoint.name
        prompter = Prompter(checkpoint.tokenizer(), config, options.max_prompt_tokens)
        self.recipe = make_recipe(name, prompter, checkpoint, Calibration())
        self._images = None
        if config.vision and preprocessing:
            self._images = ImageReader(config.vision, preprocessing, options.max_pixels)

    def read(self, example: Example) -> tuple[Request, list[Picture]]:
        """The request with only its labelled questions, each to be asked in one order, and its decoded images."""
        request = example.request()
        pictures = []
        for attachment in request.images:
            with at(*attachment.loc):
                if self._images is None:
                    raise RequestError(f"{self._model_name} is a text-only model and cannot see a screenshot")
                pictures.append(self._images.read(attachment.image, request.max_pixels))
        return replace(
            request, questions={name: request.questions[name] for name in example.labels}, orders=1
        ), pictures

    def samples(self, example: Example, shuffler: random.Random | None = None) -> list[Sample]:
        """`shuffler` reorders each choice's options. A score's levels, and yes and no, always keep their order."""
        request, pictures = self.read(example)
        questions, rights = dict(request.questions), []
        for name, question in request.questions.items():
            order = list(range(len(outcomes(question))))
            if shuffler and isinstance(question, Choice):
                shuffler.shuffle(order)
                options = list(question.criteria.items())
                questions[name] = question.model_copy(update={"criteria": dict(options[place] for place in order)})
            rights += [place in example.labels[name] for place in order]
        first_round = next(self.recipe.plan(replace(request, questions=questions), pictures))
        assert isinstance(first_round, Ask)
        return list(_with_answers(list(first_round), rights))


def adapter_for(pictures: Sequence[object]) -> AdapterKey:
    return "multimodal" if pictures else "text"


def _with_answers(prompts: list[Prompt], rights: list[bool]) -> Iterator[Sample]:
    """The prompts' labels, end to end, stand for the options of all the questions.

    A recipe may spread one question over several prompts. Those that show no right answer have nothing to teach.
    """
    remaining = iter(rights)
    for prompt in prompts:
        assert prompt.labels is not None
        if right := [place for place in range(len(prompt.labels)) if next(remaining)]:
            yield Sample(prompt, right)
