"""Training: a step beside Transformers + PEFT, and the demo model learning a question that it gets wrong.

python -m benchmarks.train step --model 0.8b
python -m benchmarks.train step --model 4b --questions 8 --recompute --no-peer
python -m benchmarks.train learn
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

import onelook
from benchmarks.arguments import parser_for, positive
from benchmarks.cua_prompt import LETTERS, is_screenshot
from benchmarks.models import Model, find_model
from benchmarks.servers import ONELOOK
from benchmarks.tables import table
from benchmarks.timing import figure, in_own_process, timed
from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.inventory import split_prefix
from onelook.demo.screens import Screen
from onelook.engine.options import LoadOptions
from onelook.measure.examples import read_examples
from onelook.measure.machine import peak_memory
from onelook.measure.workloads import headline_workloads, screenshot
from onelook.train.adapters import parameters, starting_adapters
from onelook.train.memory import MemoryPlan
from onelook.train.model import TrainableModel
from onelook.train.passes import Passes, micro_batches
from onelook.train.samples import Sample, SampleReader, adapter_for
from onelook.train.settings import Settings
from onelook.train.steps import add_gradients
from onelook.train.training import training_ops

if TYPE_CHECKING:
    from benchmarks.oracle import Oracle

Line = Mapping[str, Any]
"""A labelled request whose questions are all choices, and whose labels are all lists."""
Gradients = dict[str, torch.Tensor]
"""By the matrix's name without its prefix, such as `layers.0.mlp.up_proj.lora_A.weight`."""
OPPOSITE = {"type": "noul", "instructions": "Is the window free of dialogs?"}
"""The demo model was taught "Is a dialog open?", and takes this for the same question."""


class OurTrainer:
    def __init__(self, model: Model, dtype: str, recompute: bool | None, largest: Line) -> None:
        checkpoint, options = open_checkpoint(model.base, model.adapter), LoadOptions(dtype=dtype)
        self.reader, self.ops = SampleReader(checkpoint, options), training_ops(checkpoint, options)
        prompts, settings = [prompt for prompt, _ in self.samples(largest)], Settings(recompute=recompute)
        self.adapters = starting_adapters(checkpoint, checkpoint.adapters, settings, self.ops.device)
        trained = sum(matrix.numel() for matrix in parameters(self.adapters))
        self.memory = MemoryPlan(checkpoint, self.ops, settings, trained, max(x for _, x in micro_batches(prompts)), 0)
        self.passes = Passes(TrainableModel(checkpoint, self.ops, self.adapters), self.memory, freeze_vision=False)
        self.optimizer = torch.optim.Adam(parameters(self.adapters), 1e-4, fused=True)

    def samples(self, line: Line) -> list[Sample]:
        with tempfile.TemporaryDirectory() as folder:
            [example] = read_examples(_write_lines(Path(folder), [line])).examples
            return self.reader.samples(example)

    def gradients(self, line: Line) -> tuple[float, Gradients]:
        self.optimizer.zero_grad()
        samples = self.samples(line)
        adapter = adapter_for(samples[0].prompt.images)
        loss = add_gradients(self.passes, samples, adapter)
        return loss, {
            f"{module}.lora_{letter}.weight": matrix.grad
            for module, lora in self.adapters[adapter].items()
            for letter, matrix in (("A", lora.a), ("B", lora.b))
            if matrix.grad is not None
        }


class PeftTrainer:
    """One whole forward and backward pass for each question, with no dropout and no recomputation."""

    def __init__(self, oracle: Oracle, adapter: str) -> None:
        self.oracle, self.model = oracle, oracle.model(adapter)
        self.matrices = {name: matrix for name, matrix in self.model.named_parameters() if ".lora_" in name}
        for matrix in self.matrices.values():  # PEFT's float32 adapters would slow it down in BF16.
            matrix.data = matrix.data.to(self.model.dtype)
            matrix.requires_grad_()
        self.optimizer = torch.optim.Adam(self.matrices.values(), 1e-4, fused=True)

    def gradients(self, line: Line) -> tuple[float, Gradients]:
        self.optimizer.zero_grad()
        total = 0.0
        for name, question in line["questions"].items():
            options, inputs = list(question["criteria"]), self.oracle.inputs(line, name)
            inputs = {key: tensor.to(self.model.device) for key, tensor in inputs.items()}
            letters = self.oracle.tokenizer.convert_tokens_to_ids(list(LETTERS[: len(options)]))
            shares = self.model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1, letters].float().softmax(0)
            loss = -shares[[options.index(right) for right in line["expected"][name]]].sum().log()
            loss.backward()
            total += loss.item()
        return total, {_plain_name(name): matrix.grad for name, matrix in self.matrices.items()}


def _plain_name(name: str) -> str:
    return split_prefix(name.removeprefix("base_model.model.").replace(".default.", "."))[1]


def largest_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> float:
    """Of any one matrix's gradient, relative to its length."""
    assert ours.keys() == theirs.keys()
    return max(float(np.linalg.norm(ours[name] - x) / np.linalg.norm(x)) for name, x in theirs.items())


class Step(NamedTuple):
    seconds: float
    peak_bytes: int
    loss: float
    gradients: dict[str, Any]


def _labelled(state: Any, questions: int) -> Line:
    """The first questions of the `eight-questions` workload, each with its first option as the right one."""
    [body] = [json.loads(workload.body) for workload in headline_workloads() if workload.name == "eight-questions"]
    asked = dict(list(body["questions"].items())[:questions])
    return {"state": state, "questions": asked, "expected": {name: [*x["criteria"]][:1] for name, x in asked.items()}}


def _steps(trainer: OurTrainer | PeftTrainer, lines: Sequence[Line]) -> list[Step]:
    """Each from the request's bytes to the end of the update. A learning rate of zero keeps the steps comparable."""

    def step(line: Line) -> tuple[float, Gradients]:
        result = trainer.gradients(line)
        torch.nn.utils.clip_grad_norm_(trainer.optimizer.param_groups[0]["params"], torch.inf)
        trainer.optimizer.step()
        return result

    trainer.optimizer.param_groups[0]["lr"] = 0.0
    step(_labelled(screenshot(64, 64), 1))
    steps = []
    for line in lines:
        seconds, (loss, gradients) = timed(step, line)
        peak = peak_memory("cpu")["resident"]
        print(f"{type(trainer).__name__}: {seconds:.1f} s, {peak / 1e9:.1f} GB", file=sys.stderr, flush=True)
        steps.append(Step(seconds, peak, loss, {name: x.float().cpu().numpy() for name, x in gradients.items()}))
    return steps


def _our_steps(model: Model, dtype: str, recompute: bool | None, lines: Sequence[Line]) -> tuple[str, str, list[Step]]:
    trainer = OurTrainer(model, dtype, recompute, max(lines, key=lambda line: len(line["questions"])))
    print(f"{model.name} on {trainer.ops.device}, in {trainer.ops.precision}. {trainer.memory}.", flush=True)
    return trainer.ops.precision, str(trainer.ops.device), _steps(trainer, lines)


def _peft_steps(model: Model, dtype: str, device: str, lines: Sequence[Line]) -> list[Step]:
    from benchmarks.oracle import Oracle

    adapter = "multimodal" if is_screenshot(lines[0]["state"]) else "text"
    return _steps(PeftTrainer(Oracle(model.base, model.adapter, dtype, device), adapter), lines)


def compare_steps(model: Model, dtype: str, recompute: bool | None, counts: Sequence[int], peer: bool) -> None:
    lines = [_labelled(screenshot(1280, 800), count) for count in counts]
    precision, device, ours = in_own_process(_our_steps, model, dtype, recompute, lines)
    head = [f"Questions, {model.name} in {precision}", "onelook, s", "Peak so far, GB"]
    rows = [[count, figure(x.seconds), figure(x.peak_bytes / 1e9)] for count, x in zip(counts, ours, strict=True)]
    if peer:
        head += ["Transformers + PEFT, s", "Peak so far, GB", "Ratio", "Loss differs by", "Gradients differ by"]
        for row, mine, other in zip(
            rows, ours, in_own_process(_peft_steps, model, precision, device, lines), strict=True
        ):
            row += [figure(other.seconds), figure(other.peak_bytes / 1e9), f"{other.seconds / mine.seconds:.1f}×"]
            row += [
                f"{abs(mine.loss / other.loss - 1):.1e}",
                f"{largest_difference(mine.gradients, other.gradients):.1e}",
            ]
    print(table(head, rows))


def write_screens(folder: Path, seeds: range) -> Path:
    """The demo's screens, labelled with their true answers to `OPPOSITE`."""
    lines = []
    for seed in seeds:
        Screen.random(seed).draw().save(folder / f"{seed}.png")
        state, truth = {"image": {"path": f"{seed}.png"}}, not Screen.random(seed).dialog
        lines.append({"state": state, "questions": {"free": OPPOSITE}, "expected": {"free": truth}})
    return _write_lines(folder, lines)


def accuracy_on(seeds: range, adapter: Path | None) -> float:
    with onelook.load("demo", adapter=adapter, warm_up=False) as engine:
        screens = [Screen.random(seed) for seed in seeds]
        answers = [engine.decide(onelook.Image(x.draw()), {"free": OPPOSITE}).nouls["free"] for x in screens]
    return sum((answer.noul > 0.5) != x.dialog for answer, x in zip(answers, screens, strict=True)) / len(screens)


def learn(flags: Sequence[str]) -> None:
    unseen = range(10_000, 10_300)
    with tempfile.TemporaryDirectory() as folder:
        labels, out = write_screens(Path(folder), range(150)), Path(folder, "adapter")
        command = [*ONELOOK, "train", str(labels), "--out", str(out), "--model", "demo", *flags]
        seconds, _ = timed(lambda: subprocess.run(command, check=True))
        row = [figure(seconds), *(f"{accuracy_on(unseen, adapter):.1%}" for adapter in (None, out))]
    print(table(["Whole command, s", f"Right on {len(unseen)} unseen screens, before", "After"], [row]))


def _write_lines(folder: Path, lines: Sequence[Line]) -> Path:
    (folder / "labels.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return folder / "labels.jsonl"


def main() -> None:
    parser = parser_for(__doc__, model="tiny")
    parser.add_argument("what", choices=["step", "learn"])
    parser.add_argument("--questions", type=positive, nargs="+", default=[8, 1], help="for step: up to 8")
    parser.add_argument(
        "--recompute", action="store_true", default=None, help="for step: every layer, not only as needed"
    )
    parser.add_argument("--no-peer", action="store_true", help="for step: leave out Transformers + PEFT")
    parser.add_argument("--freeze-vision", action="store_true", help="for learn")
    args = parser.parse_args()
    if args.what == "learn":
        learn(["--learning-rate", "1e-3", "--dtype", args.dtype, *["--freeze-vision"] * args.freeze_vision])
    else:
        compare_steps(find_model(args.model), args.dtype, args.recompute, args.questions, not args.no_peer)


if __name__ == "__main__":
    main()
