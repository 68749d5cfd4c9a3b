"""A recipe puts questions to a model in the words that it was trained on, and reads probabilities from its logits."""

from onelook.checkpoint import Checkpoint
from onelook.prompt.prompts import Prompter
from onelook.prompt.recipes.common import Recipe
from onelook.prompt.recipes.cua import Cua
from onelook.prompt.recipes.onejev import OneJev
from onelook.prompt.recipes.stock import Stock
from onelook.protocol.errors import SetupError

NAMES = ("cua", "stock", "onejev")


def check_name(name: str) -> None:
    if name not in NAMES:
        raise SetupError(f"unknown recipe {name!r}: choose among {', '.join(NAMES)}")


def make_recipe(name: str, prompter: Prompter, checkpoint: Checkpoint) -> Recipe:
    check_name(name)
    if name == "onejev":
        return OneJev(prompter, checkpoint)
    return Stock(prompter) if name == "stock" else Cua(prompter)
