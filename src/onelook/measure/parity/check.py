"""The whole check: onelook first, then the reference in each precision that the gate needs."""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import torch

from onelook.checkpoint import Checkpoint, open_checkpoint
from onelook.checkpoint.memory import available_memory
from onelook.engine.engine import missing_recipe
from onelook.engine.loading import load
from onelook.engine.options import LoadOptions
from onelook.measure.parity import cases
from onelook.measure.parity.outputs import ReferenceRunner, free_memory, run_onelook
from onelook.measure.parity.reference import be_quiet
from onelook.measure.parity.report import Report
from onelook.measure.parity.verdicts import judge_decisions, judge_generations
from onelook.protocol.errors import SetupError
from onelook.protocol.request import Request


def check_parity(
    options: Mapping[str, Any],
    requests: Mapping[str, Request] | None = None,
    prompts: Sequence[str] = (),
    tokens: int = 32,
    tell: Callable[[str], None] = lambda _: None,
) -> Report:
    """`options` are the arguments of `onelook.load`. With no requests and no prompts, the cases are built in."""
    settings = LoadOptions(**options)
    checkpoint = open_checkpoint(settings.model, settings.adapter)
    recipe = settings.recipe or checkpoint.recipe
    if requests and not recipe:
        raise missing_recipe(checkpoint.name)
    if requests or prompts:
        chosen = cases.given(requests or {}, prompts, tokens)
    else:
        chosen = cases.built_in(checkpoint, recipe is not None, tokens)
    if not (chosen.decisions or chosen.generations):
        raise SetupError("there is nothing to compare: no decision can be made, and --tokens is 0")
    _check_memory(checkpoint)

    with load(**options) as engine:
        info = engine.info
        tell(str(info))
        ours = run_onelook(engine, chosen, tell)
    free_memory()

    be_quiet()
    torch.set_num_threads(info.threads)
    reference = ReferenceRunner(checkpoint, recipe, settings)
    exact = reference.run(chosen, "float32", "cpu", tell)
    rough = None if info.dtype == "float32" else reference.run(chosen, "bfloat16", info.device, tell)
    return Report(
        model=info.model,
        notice=info.notice,
        recipe=recipe,
        device=info.device,
        dtype=info.dtype,
        threads=info.threads,
        versions={name: version(name) for name in ("onelook", "transformers", "peft", "torch")},
        decisions=judge_decisions(ours, exact, rough),
        generations=judge_generations(
            ours, exact, rough, lambda ids: reference.tokenizer.decode(ids, skip_special_tokens=False)
        ),
    )


def _check_memory(checkpoint: Checkpoint) -> None:
    needed, available = checkpoint.memory_needed(4), available_memory()
    if needed > available:
        raise SetupError(
            f"the float32 reference needs {needed / 1e9:.1f} GB of memory for {checkpoint.name} "
            f"and {available / 1e9:.1f} GB is available: close other programs, or use a larger machine"
        )
