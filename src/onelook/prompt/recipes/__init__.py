"""A recipe puts questions to a model in the words that it was trained on, and reads probabilities from its logits."""

import os
from collections.abc import Callable

from onelook.checkpoint import Checkpoint
from onelook.checkpoint.files import file_in
from onelook.prompt.prompts import Prompter
from onelook.prompt.recipes.common import Wording
from onelook.prompt.recipes.cua import Cua
from onelook.prompt.recipes.onejev import OneJev
from onelook.prompt.recipes.recipe import Recipe
from onelook.prompt.recipes.stock import Stock
from onelook.protocol.calibration import Calibration
from onelook.protocol.errors import CheckpointError, SetupError

_WORDINGS: dict[str, Callable[[Prompter], Wording]] = {"cua": Cua, "stock": Stock, "onejev": OneJev}
NAMES = tuple(_WORDINGS)
_CALIBRATION = "calibration.json"


def check_name(name: str) -> None:
    if name not in NAMES:
        raise SetupError(f"unknown recipe {name!r}: choose among {', '.join(NAMES)}")


def make_recipe(
    name: str, prompter: Prompter, checkpoint: Checkpoint, calibration: Calibration | None = None
) -> Recipe:
    """A `calibration` replaces the checkpoint's own."""
    check_name(name)
    return Recipe(_WORDINGS[name](prompter), own_calibration(checkpoint) if calibration is None else calibration)


def own_calibration(checkpoint: Checkpoint) -> Calibration:
    """The one in the model's folder, or else an empty one. An adapter voids its base's, and may bring its own."""
    folder = checkpoint.sources[-1].folder
    if not os.path.lexists(folder / _CALIBRATION):
        return Calibration()
    try:
        return Calibration.read(file_in(folder, _CALIBRATION))
    except SetupError as error:
        raise CheckpointError(str(error)) from None
