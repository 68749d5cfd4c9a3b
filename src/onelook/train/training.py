"""A whole run of training: check everything, then train and measure epoch by epoch, keeping the best."""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import torch

from onelook.checkpoint import Checkpoint, open_checkpoint
from onelook.checkpoint.fingerprint import fingerprints
from onelook.engine.options import LoadOptions
from onelook.measure.dataset import Examples
from onelook.model.sizes import op_sizes
from onelook.ops.selection import check_choices, select_ops
from onelook.prompt import recipes
from onelook.protocol.errors import SetupError
from onelook.train.adapters import parameters, starting_adapters
from onelook.train.dataset import Dataset, check_dataset, group_by_state, refuse_faults
from onelook.train.folder import OutFolder
from onelook.train.memory import MemoryPlan
from onelook.train.model import DifferentiableOps, TrainableModel
from onelook.train.passes import Passes
from onelook.train.peft_files import adapter_files
from onelook.train.samples import SampleReader
from onelook.train.settings import Settings
from onelook.train.steps import HeldOutScore, measure, train_step

SAVE_SECONDS = 30
"""A kill loses at most this much work, besides the step that was under way."""


class Reporter(Protocol):
    """Where training says what it is doing."""

    def note(self, text: str) -> None: ...

    def progress(self, title: str, done: int, total: int) -> AbstractContextManager[Callable[[], None]]:
        """Show a progress bar. Yields a function that advances it by one."""

    def score(self, epoch: int, score: HeldOutScore) -> None:
        """Epoch 0 is the model before training."""


def train(
    labelled: Examples, out: Path, options: LoadOptions, settings: Settings, report: Reporter
) -> list[HeldOutScore]:
    """Returns the held-out scores, from before training on. `out` holds an adapter only if `best_epoch` is not 0."""
    if options.dtype not in ("auto", "float32", "bfloat16"):
        raise SetupError("training runs in auto, float32 or bfloat16; the adapter then serves in any --dtype")
    check_choices(options.device, options.dtype)
    if options.recipe is not None:
        recipes.check_name(options.recipe)
    refuse_faults([*map(str, labelled.failures)])
    with OutFolder(out) as folder:
        checkpoint = open_checkpoint(options.model, options.adapter)
        reader, groups = SampleReader(checkpoint, options), group_by_state(labelled.examples)
        with report.progress("Checking", 0, len(groups)) as advance:
            dataset = check_dataset(groups, reader, settings, advance)
        try:
            passes = _load(checkpoint, options, settings, dataset, report)
            return _Run(checkpoint, passes, reader, dataset, settings, folder, report).finish()
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise SetupError("training ran out of memory: pass --recompute, or free some and run it again") from error


def best_epoch(scores: Sequence[HeldOutScore]) -> int:
    best = 0
    for epoch, score in enumerate(scores):
        best = epoch if score.beats(scores[best]) else best
    return best


def training_ops(checkpoint: Checkpoint, options: LoadOptions) -> DifferentiableOps:
    """The plain ops, on the device and in the precision that the engine would choose for them."""
    count = sum(math.prod(view.shape) for view in checkpoint.weights.values())
    sizes = op_sizes(checkpoint.config)
    plain = select_ops(
        options.device, options.dtype, threads=options.threads, reference=True, parameters=count, sizes=sizes
    )
    return DifferentiableOps(plain.device, plain.dtype)


def _load(
    checkpoint: Checkpoint, options: LoadOptions, settings: Settings, dataset: Dataset, report: Reporter
) -> Passes:
    ops = training_ops(checkpoint, options)
    adapters = starting_adapters(checkpoint, {group.adapter for group in dataset.training}, settings, ops.device)
    trained = sum(matrix.numel() for matrix in parameters(adapters))
    memory = MemoryPlan(checkpoint, ops, settings, trained, dataset.largest_pass, dataset.image_tokens)
    report.note(f"{checkpoint.name} on {ops.device}, in {ops.precision}, with {trained:,} weights to train")
    if checkpoint.notice:
        report.note(checkpoint.notice)
    report.note(str(memory))
    report.note(f"{len(dataset.training):,} screens to train on, and {len(dataset.held_out):,} held out")
    return Passes(TrainableModel(checkpoint, ops, adapters), memory, settings.freeze_vision)


class _Run:
    """The random choices of a step follow from the seed and its number, so resuming needs no generator's state."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        passes: Passes,
        reader: SampleReader,
        dataset: Dataset,
        settings: Settings,
        folder: OutFolder,
        report: Reporter,
    ) -> None:
        self.checkpoint, self.reader, self.dataset = checkpoint, reader, dataset
        self.settings, self.folder, self.report = settings, folder, report
        self.passes, self.parameters = passes, parameters(passes.model.adapters)
        self.optimizer = torch.optim.Adam(self.parameters, settings.learning_rate, fused=True)
        self.steps_done = 0
        self.scores: list[HeldOutScore] = []
        self._saved_at = time.monotonic()
        known = fingerprints(checkpoint, precision="float32", recipe=reader.recipe_name, max_pixels=None)
        self._identity = {"the model": known.model, "the labelled data": dataset.digest} | {
            f"--{name.replace('_', '-')}": value for name, value in asdict(settings).items() if name != "recompute"
        }

    def finish(self) -> list[HeldOutScore]:
        if state := self.folder.read_state():
            self._resume(state)
        else:
            with self.report.progress("Measuring", 0, len(self.dataset.held_out)) as advance:
                self._measure(advance)
        with self.report.progress("Training", self.steps_done, self._total_steps) as advance:
            while len(self.scores) <= self.settings.epochs and self._train_epoch(len(self.scores), advance):
                self._measure(lambda: None)
        self.folder.finish()
        return self.scores

    @property
    def _total_steps(self) -> int:
        return self.settings.epochs * len(self.dataset.training)

    def _train_epoch(self, epoch: int, advance: Callable[[], None]) -> bool:
        """Take the steps that remain in this epoch. Returns False if training cannot go on."""
        groups, seed = self.dataset.training, self.settings.seed
        order = random.Random(f"{seed} epoch {epoch}").sample(groups, len(groups))
        for group in order[self.steps_done - (epoch - 1) * len(order) :]:
            shuffler = random.Random(f"{seed} step {self.steps_done}")
            if not train_step(group, self.reader, self.passes, self.optimizer, shuffler):
                self.report.note(f"Training stops in epoch {epoch}: the gradient is not finite.")
                return False
            self.steps_done += 1
            advance()
            if time.monotonic() - self._saved_at >= SAVE_SECONDS:
                self._save()
        return True

    def _measure(self, advance: Callable[[], None]) -> None:
        """The adapter is written before the state that knows of it, so that a kill in between only repeats work."""
        self.scores.append(measure(self.dataset.held_out, self.reader, self.passes, advance))
        epoch = len(self.scores) - 1
        self.checkpoint.check_unchanged()
        if epoch and best_epoch(self.scores) == epoch:
            self.folder.write_files(adapter_files(self.passes.model.adapters, self.checkpoint, self.reader.recipe_name))
        self._save()
        self.report.score(epoch, self.scores[-1])

    def _save(self) -> None:
        self.checkpoint.check_unchanged()
        self.folder.write_state(
            {
                "identity": self._identity,
                "steps_done": self.steps_done,
                "scores": [tuple(score) for score in self.scores],
                "parameters": [matrix.detach() for matrix in self.parameters],
                "optimizer": self.optimizer.state_dict(),
            }
        )
        self._saved_at = time.monotonic()

    def _resume(self, state: dict[str, Any]) -> None:
        if changed := [name for name, value in self._identity.items() if state["identity"].get(name) != value]:
            raise SetupError(
                f"{self.folder.path} holds an unfinished run that differs in {' and '.join(changed)}: "
                "repeat its command to resume it, delete it, or choose another --out"
            )
        for matrix, saved in zip(self.parameters, state["parameters"], strict=True):
            matrix.detach().copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps_done, self.scores = state["steps_done"], [HeldOutScore(*score) for score in state["scores"]]
        self.report.note(f"Resuming after step {self.steps_done:,} of {self._total_steps:,}")
        for epoch, score in enumerate(self.scores):
            self.report.score(epoch, score)
