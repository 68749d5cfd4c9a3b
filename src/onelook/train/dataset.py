"""The labelled examples: checked to the last one, grouped by screenshot, and divided into training and held-out."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onelook.checkpoint import AdapterKey
from onelook.measure.dataset import Example
from onelook.protocol.errors import RequestError, SetupError
from onelook.train.memory import PassSize
from onelook.train.passes import micro_batches, pictures_in
from onelook.train.samples import SampleReader, adapter_for
from onelook.train.settings import Settings

_FAULTS_SHOWN = 10


class ExampleGroup(NamedTuple):
    """All the examples about one screenshot or text. They make one step of training, or are held out together."""

    examples: list[Example]
    adapter: AdapterKey


@dataclass(frozen=True)
class Dataset:
    training: list[ExampleGroup]
    held_out: list[ExampleGroup]
    largest_pass: PassSize
    image_tokens: int
    """The tokens of all the distinct screenshots together."""
    digest: str
    """A hash that changes with any prompt, pixel or label."""


def group_by_state(examples: Sequence[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.subject].append(example)
    return list(groups.values())


def check_dataset(
    by_state: Sequence[list[Example]], reader: SampleReader, settings: Settings, advance: Callable[[], None]
) -> Dataset:
    """Build every prompt once, so that nothing can fail hours into training. No pixels are kept."""
    groups, faults, digest = [], [], hashlib.sha256()
    largest = PassSize(0, 0, 0)
    image_tokens: dict[bytes, int] = {}
    for examples in by_state:
        samples = []
        for example in examples:
            try:
                samples += reader.samples(example)
            except RequestError as error:
                faults.append(f"{example.place}: {error}")
        if prompts := [sample.prompt for sample in samples]:
            groups.append(ExampleGroup(examples, adapter_for(prompts[0].images)))
            largest = PassSize(*map(max, largest, *(size for _, size in micro_batches(prompts)), strict=True))
            image_tokens |= {key: picture.tokens for key, picture in pictures_in(prompts).items()}
        for prompt, right in samples:
            digest.update(prompt.ids.tobytes() + repr((len(groups), list(pictures_in([prompt])), right)).encode())
        advance()
    refuse_faults(faults)
    return Dataset(*_split(groups, settings), largest, sum(image_tokens.values()), digest.hexdigest())


def refuse_faults(faults: Sequence[str]) -> None:
    if faults:
        more = [f"and {len(faults) - _FAULTS_SHOWN:,} more"] if len(faults) > _FAULTS_SHOWN else []
        raise SetupError("\n  ".join(["nothing was trained; correct or remove these:", *faults[:_FAULTS_SHOWN], *more]))


def _split(groups: list[ExampleGroup], settings: Settings) -> tuple[list[ExampleGroup], list[ExampleGroup]]:
    """Screenshots and texts train different adapters, so each kind is divided by itself."""
    training, held_out = [], []
    for adapter in sorted({group.adapter for group in groups}):
        own = [group for group in groups if group.adapter == adapter]
        if len(own) < 2:
            kind = "screenshot" if adapter == "multimodal" else "text state"
            raise SetupError(f"only one {kind} is labelled: training needs at least one more to hold out")
        random.Random(settings.seed).shuffle(own)
        count = min(max(1, round(settings.hold_out * len(own))), len(own) - 1)
        held_out += own[:count]
        training += own[count:]
    return training, held_out
