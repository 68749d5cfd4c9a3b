"""Requests of a chosen size. The four headline requests are in `onelook.measure.workloads`."""

import itertools

from benchmarks.models import Model
from onelook.checkpoint import open_checkpoint

_ROLES = ("button", "link", "cell", "checkbox", "tab")
_NAMES = ("Open", "Save", "Order", "Share", "Print", "Delete", "Copy")
_LEAST_TOKENS_IN_A_ROW = 10


def accessibility_tree(rows: int) -> str:
    controls = zip(range(rows), itertools.cycle(_ROLES), itertools.cycle(_NAMES))
    return "".join(f'row {n}: {role} "{name} item" at ({n * 7 % 640},{n * 13 % 480})\n' for n, role, name in controls)


def text_state(model: Model, tokens: int) -> str:
    """An accessibility tree that has this many tokens in the model's vocabulary."""
    tokenizer = open_checkpoint(model.base).tokenizer()
    tree = accessibility_tree(tokens // _LEAST_TOKENS_IN_A_ROW + 1)
    text: str = tokenizer.decode(tokenizer.encode(tree).ids[:tokens])
    return text
