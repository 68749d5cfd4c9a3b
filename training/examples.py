"""Training examples: screens as the vision tower takes them, and questions about them as token ids."""

from collections import deque
from dataclasses import dataclass
from itertools import count
from random import Random

import numpy as np
import torch
from prompts import CONTEXT, prompt
from tokenizers import Tokenizer
from torch import Tensor

from onelook.demo.questions import TOPICS, Topic
from onelook.demo.screens import Screen

HEIGHT, WIDTH = 96, 160
GRID = (1, HEIGHT // 16, WIDTH // 16)
IMAGE_TOKENS = HEIGHT * WIDTH // 32**2
FIRST_SEED = 2**32
"""Training draws its screens from here up. Tests and `onelook demo` stay below."""


class Screens:
    """The latest screens drawn. Drawing one costs more than learning from it, so each is used a few times."""

    def __init__(self, rng: Random, first_seed: int) -> None:
        self.rng = rng
        self.seeds = count(first_seed)
        self.pool: deque[tuple[Screen, Tensor]] = deque(maxlen=4000)

    def take(self, size: int, fresh: int) -> tuple[list[Screen], Tensor]:
        for _ in range(fresh if self.pool else 8 * size):
            screen = Screen.random(next(self.seeds))
            self.pool.append((screen, shrink(screen)))
        screens, pixels = zip(*self.rng.sample(self.pool, size), strict=True)
        return list(screens), patches(torch.cat(pixels))


def shrink(screen: Screen) -> Tensor:
    pixels = torch.from_numpy(np.array(screen.draw()))[None].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(pixels, (HEIGHT, WIDTH), mode="bicubic", antialias=True)


def patches(pixels: Tensor) -> Tensor:
    """One row per 16×16 patch, in 2×2 merge order, with the frame repeated."""
    cells = pixels.reshape(-1, 3, HEIGHT // 32, 2, 16, WIDTH // 32, 2, 16).permute(0, 2, 5, 3, 6, 1, 4, 7)
    frame = cells.reshape(-1, 3, 1, 256).float() / 127.5 - 1
    return frame.expand(-1, 3, 2, 256).flatten(1)


def facts(screens: list[Screen]) -> Tensor:
    return torch.tensor([[topic.right(screen) for topic in TOPICS] for screen in screens])


@dataclass
class TrainingExample:
    ids: list[int]
    options_at: int
    """Where the fixed text before the options stands. Letters and labels alternate after it."""
    options: int
    right: int

    def label_at(self, option: int) -> int:
        return self.options_at + 2 + 2 * option


def example(tokenizer: Tokenizer, screen: Screen, topic: Topic, rng: Random) -> TrainingExample:
    """A random wording, mostly with the options shuffled, and now and then with some wrong ones left out."""
    truth, labels = topic.truth(screen), list(topic.labels)
    if rng.random() < 0.3:
        wrong = [label for label in labels if label != truth]
        dropped = rng.sample(wrong, rng.randrange(len(wrong)))
        labels = [label for label in labels if label not in dropped]
    if rng.random() < 0.85:
        rng.shuffle(labels)
    ids = tokenizer.encode(prompt(rng.choice(topic.wordings), labels, IMAGE_TOKENS)).ids
    (context,) = tokenizer.encode(CONTEXT).ids
    return TrainingExample(ids, ids.index(context), len(labels), labels.index(truth))
