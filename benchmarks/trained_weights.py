"""onelook's CPU kernels on trained weights, which have the outliers and attention sinks that random weights lack.

Transformers runs a small language model and a small vision tower in float32, with every projection and every attention
handed to the kernels of one precision. Each result is compared with plain float32's. The yardstick is the error of
Transformers' own BF16, and the status is 1 if int16 has more than twice that error.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from benchmarks.arguments import parser_for, positive
from benchmarks.tables import print_table
from onelook.demo.screens import Screen
from onelook.measure.gate import CLEAR_MARGIN
from onelook.measure.parity.reference import be_quiet
from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.interface import KeyValues, Ops
from onelook.ops.selection import cpu_ops

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
YARDSTICK = "Transformers in BF16"
ROOT = Path(__file__).parents[1]
Results = dict[str, Tensor]
"""A model's output vectors under each precision. Those of plain float32 are under "exact"."""


class KernelLinear(torch.nn.Module):
    def __init__(self, plain: torch.nn.Linear, ops: Ops, sensitive: bool) -> None:
        super().__init__()
        self.dtype = ops.dtype
        # Both checkpoints are stored in BF16, as Qwen3.5 is, so the conversion only gives the stored values back.
        self.linear = ops.linear([plain.weight.bfloat16()], plain.bias, sensitive=sensitive)
        self.linear.pack()

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.flatten(0, -2).to(self.dtype)).float().reshape(*x.shape[:-1], -1)


def kernel_attention(ops: Ops, module: Any, *heads: Tensor, **_: object) -> tuple[Tensor, None]:
    queries, keys, values = (x[0].transpose(0, 1).to(ops.dtype).contiguous() for x in heads[:3])
    if not module.is_causal:
        return ops.attend_all(queries, keys, values).float()[None], None
    batch = Batch((Run(len(keys), NO_SLOT, NO_SLOT, np.arange(len(keys)), output=False),))
    return ops.attend(queries, KeyValues(keys, values), batch).float()[None], None


def load(loader: Any, name: str, precision: str, *, sensitive: bool = False) -> Any:
    """onelook marks a vision tower's projections as `sensitive`, which keeps them at 16 bits in int8."""
    if precision in ("exact", YARDSTICK):
        return loader.from_pretrained(name, dtype=torch.float32 if precision == "exact" else torch.bfloat16)
    ops = cpu_ops(precision, reference=False)
    transformers.AttentionInterface.register("onelook", functools.partial(kernel_attention, ops))
    model = loader.from_pretrained(name, dtype=torch.float32, attn_implementation="onelook")
    for path, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear) and not path.startswith(("lm_head", "text_model")):
            model.set_submodule(path, KernelLinear(module, ops, sensitive))
    return model


def hidden_states(texts: Sequence[Tensor], precision: str) -> Tensor:
    model = load(transformers.AutoModel, LANGUAGE_MODEL, precision)
    return torch.cat([model(ids, use_cache=False).last_hidden_state[0, :-1].float() for ids in texts])


def image_features(images: Sequence[Image.Image], precision: str) -> Tensor:
    model = load(transformers.AutoModel, VISION_MODEL, precision, sensitive=True)
    side, features = model.config.vision_config.image_size, []
    for image in images:
        pixels = torch.from_numpy(np.array(image.convert("RGB").resize((side, side)))).permute(2, 0, 1) / 127.5 - 1
        features.append(model.connector(model.vision_model(pixels[None].to(model.dtype)).last_hidden_state)[0].float())
    return torch.cat(features)


def relative_error(results: Results, precision: str) -> float:
    return float((results[precision] - results["exact"]).norm() / results["exact"].norm())


def error_cells(results: Results, precision: str) -> list[str]:
    error = relative_error(results, precision)
    worst = ((results[precision] - results["exact"]).norm(dim=1) / results["exact"].norm(dim=1)).max()
    name = precision if precision == YARDSTICK else f"`{precision}`"
    return [name, f"{error:.2%}", f"{error / relative_error(results, YARDSTICK):.2f}×", f"{worst:.2%}"]


def next_token_cells(ours: Tensor, exact: Tensor, head: Tensor) -> list[str]:
    def blocks() -> Iterator[Tensor]:  # All positions' distributions at once would take gigabytes.
        for pair in zip(ours.split(256), exact.split(256), strict=True):
            mine, theirs = ((hidden @ head.T).log_softmax(-1) for hidden in pair)
            first, second = theirs.topk(2).values.exp().T
            divergence = (theirs.exp() * (theirs - mine)).sum(1)
            yield torch.stack([mine.argmax(1) == theirs.argmax(1), first - second >= CLEAR_MARGIN, divergence])

    same, clear, divergence = torch.cat(list(blocks()), dim=1)
    return [f"{same.mean():.1%}", f"{same[clear.bool()].mean():.1%}", f"{divergence.mean():.5f}"]


def run_all(compute: Callable[[str], Tensor], precisions: Sequence[str]) -> Results:
    return {precision: compute(precision) for precision in ("exact", *precisions)}


def report_language_model(files: Sequence[Path], tokens: int, precisions: Sequence[str]) -> Results:
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    texts = [torch.tensor([tokenizer.encode(file.read_text(encoding="utf-8"))[:tokens]]) for file in files]
    results = run_all(functools.partial(hidden_states, texts), precisions)
    head = load(transformers.AutoModelForCausalLM, LANGUAGE_MODEL, "exact").lm_head.weight
    columns = (
        "Error",
        "Against BF16's",
        "Worst token",
        "Same next token",
        "Where it leads by 0.05",
        "Mean KL divergence",
    )
    print_table(
        [f"SmolLM2, {len(results['exact']):,} positions", *columns],
        (error_cells(results, x) + next_token_cells(results[x], results["exact"], head) for x in precisions),
    )
    return results


def report_vision_tower(files: Sequence[Path], precisions: Sequence[str]) -> Results:
    images = [*map(Image.open, files), Screen.random(0).draw(), Screen.random(1).draw()]
    results = run_all(functools.partial(image_features, images), precisions)
    head = f"SmolVLM's vision tower, {len(images)} screenshots", "Error", "Against BF16's", "Worst token"
    print_table(head, (error_cells(results, precision) for precision in precisions))
    return results


def main() -> None:
    parser = parser_for(__doc__)
    kernels = ["bfloat16", "int16", "int8"]
    parser.add_argument("--parts", nargs="+", choices=["text", "vision"], default=["text", "vision"])
    parser.add_argument("--precisions", nargs="+", choices=["float32", *kernels], default=kernels)
    parser.add_argument("--texts", nargs="+", type=Path, default=[ROOT / "LICENSE", ROOT / "README.md", Path(__file__)])
    parser.add_argument("--tokens", type=positive, default=1024, help="to read from each text")
    parser.add_argument("--images", nargs="+", type=Path, default=[ROOT / "docs/playground.png"], help="and two drawn")
    args = parser.parse_args()
    be_quiet()
    torch.set_grad_enabled(False)
    precisions, reports = [YARDSTICK, *args.precisions], []
    if "text" in args.parts:
        reports.append(report_language_model(args.texts, args.tokens, precisions))
    if "vision" in args.parts:
        reports.append(report_vision_tower(args.images, precisions))
    if not all(relative_error(x, "int16") <= 2 * relative_error(x, YARDSTICK) for x in reports if "int16" in x):
        sys.exit("int16 has more than twice the error of BF16")


if __name__ == "__main__":
    main()
