"""Finds and makes requests to time. The four headline requests are in `onelook.measure.workloads`."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import onelook
from benchmarks.models import Model
from onelook.checkpoint import open_checkpoint
from onelook.measure.workloads import Workload, headline_workloads
from onelook.protocol.answers import Response

_ROLES = ("button", "link", "cell", "checkbox", "tab")
_NAMES = ("Open", "Save", "Order", "Share", "Print", "Delete", "Copy")
_LEAST_TOKENS_IN_A_ROW = 10


def find_workloads(names: Sequence[str]) -> list[Workload]:
    """Each name is that of a headline workload or of a file. With no names, it is all the headline workloads."""
    headline = {workload.name: workload for workload in headline_workloads()}
    if unknown := [name for name in names if name not in headline and not Path(name).is_file()]:
        sys.exit(f"{unknown[0]} is not a file, nor one of {', '.join(headline)}")
    paths = [Path(name) for name in names or headline]
    return [headline.get(str(path)) or Workload(path.stem, path.read_bytes(), path.parent) for path in paths]


def answer(engine: onelook.Engine, workload: Workload) -> Response:
    return engine.submit(workload.request()).result()


def accessibility_tree(rows: int) -> str:
    controls = zip(range(rows), itertools.cycle(_ROLES), itertools.cycle(_NAMES))
    return "".join(f'row {n}: {role} "{name} item" at ({n * 7 % 640},{n * 13 % 480})\n' for n, role, name in controls)


def text_state(model: Model, tokens: int) -> str:
    """An accessibility tree that has this many tokens in the model's vocabulary."""
    tokenizer = open_checkpoint(model.base).tokenizer()
    tree = accessibility_tree(tokens // _LEAST_TOKENS_IN_A_ROW + 1)
    text: str = tokenizer.decode(tokenizer.encode(tree).ids[:tokens])
    return text
