"""Prompts through the prefix tree, so that what they share is computed once, forwards and backwards."""

import math
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from onelook.checkpoint import AdapterKey
from onelook.engine.pools import Pools
from onelook.engine.slices import Bounds, Slice
from onelook.engine.tree import PrefixTree, nodes_above
from onelook.engine.vision_pass import VisionPass
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Prompt, common_length
from onelook.train.memory import MemoryPlan, PassSize
from onelook.train.model import TrainableModel

EXTRA_TOKENS = 2048
"""What a pass may hold beyond its longest prompt. More questions take more passes, and no more memory."""
_WHOLE_TREE = Bounds(sys.maxsize, sys.maxsize, sys.maxsize)


def micro_batches(prompts: Sequence[Prompt]) -> Iterator[tuple[slice, PassSize]]:
    """Split a step's prompts into passes. Yields which prompts each pass holds, and an upper bound on its size."""
    first, tokens, room = 0, 0, max(prompt.length for prompt in prompts) + EXTRA_TOKENS
    for number, prompt in enumerate(prompts):
        new = prompt.length - (_shared_tokens(prompt, prompts[number - 1]) if number else 0)
        if tokens + new > room:
            yield slice(first, number), _size(prompts[first:number], tokens)
            first, tokens, new = number, 0, prompt.length
        tokens += new
    yield slice(first, len(prompts)), _size(prompts[first:], tokens)


def pictures_in(prompts: Sequence[Prompt]) -> dict[bytes, Picture]:
    return {picture.digest: picture for prompt in prompts for _, picture in prompt.images}


def _shared_tokens(prompt: Prompt, other: Prompt) -> int:
    """Different images have the same placeholder ids, so only prompts with the same images count as sharing."""
    same_images = list(pictures_in([prompt])) == list(pictures_in([other]))
    return common_length(prompt.ids, other.ids) if same_images else 0


def _size(prompts: Sequence[Prompt], tokens: int) -> PassSize:
    return PassSize(tokens, len(prompts), sum(math.prod(picture.grid) for picture in pictures_in(prompts).values()))


class Passes:
    """Runs the forward passes of training and of measuring, with as much recomputation as the memory calls for."""

    def __init__(self, model: TrainableModel, memory: MemoryPlan, freeze_vision: bool) -> None:
        self.model, self._memory, self._freeze_vision = model, memory, freeze_vision
        self._frozen_features: dict[bytes, Tensor] = {}

    def logits(self, prompts: Sequence[Prompt], adapter: AdapterKey) -> Iterator[tuple[slice, list[Tensor]]]:
        """For each pass, which of the prompts it held and the logits of their labels."""
        for span, size in micro_batches(prompts):
            self.model.recompute(self._memory.recomputed_layers(size) if torch.is_grad_enabled() else 0)
            yield span, self._run(prompts[span], adapter)

    def _run(self, prompts: Sequence[Prompt], adapter: AdapterKey) -> list[Tensor]:
        tree = PrefixTree(Pools(self.model.new_state()))
        images = {digest: self._encoded(picture, adapter) for digest, picture in pictures_in(prompts).items()}
        leaves = [tree.insert(prompt, adapter, [images[x.digest] for _, x in prompt.images]) for prompt in prompts]
        nodes = nodes_above(leaves)
        Slice(nodes, _WHOLE_TREE).run(self.model, tree, adapter, lambda _: None)
        logits = []
        for prompt, leaf in zip(prompts, leaves, strict=True):
            assert leaf.hidden is not None
            logits.append(self.model.logits_on_device(leaf.hidden[None], prompt.labels, adapter)[0])
        for node in nodes:  # Nodes refer to each other, and would keep the autograd graph until garbage is collected.
            node.hidden = None
        return logits

    def _encoded(self, picture: Picture, adapter: AdapterKey) -> VisionPass:
        vision = VisionPass(self.model, picture, adapter)
        if self._freeze_vision:
            vision.features = self._frozen_features.get(picture.digest)
            self._frozen_features[picture.digest] = vision.finish()
        return vision
