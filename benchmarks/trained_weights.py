"""The integer kernels on trained weights, whose outliers random ones lack: SmolLM2 with its products swapped.

    python benchmarks/trained_weights.py TEXT... [--precisions bfloat16 int16 int8] [--model HUB_ID]

Compares next-token distributions with float32's at every position of each file's first 1,024 tokens.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.interface import KeyValues, Ops
from onelook.ops.selection import INTEGERS, cpu_ops

TOKENS = 1024
PRECISIONS = ("bfloat16", "int16", "int8")


class Swapped(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear, ops: Ops) -> None:
        super().__init__()
        self.matrix = ops.matrix([linear.weight])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def attend(ops: Ops, _module: object, *arguments: torch.Tensor, **_: object) -> tuple[torch.Tensor, None]:
    queries, keys, values = (x[0].transpose(0, 1).contiguous() for x in arguments[:3])
    batch = Batch((Run(len(keys), NO_SLOT, NO_SLOT, np.arange(len(keys)), output=False),))
    return ops.attend(queries, KeyValues(keys, values), batch)[None], None


def predict(name: str, texts: list[torch.Tensor], precision: str) -> torch.Tensor:
    if precision in INTEGERS:
        ops = cpu_ops(precision, reference=False)
        AttentionInterface.register("onelook", functools.partial(attend, ops))
        model = AutoModelForCausalLM.from_pretrained(name, dtype=ops.dtype, attn_implementation="onelook")
        for path, module in list(model.model.named_modules()):
            if isinstance(module, torch.nn.Linear):
                model.model.set_submodule(path, Swapped(module, ops))
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, precision))
    hidden = torch.cat([model.model(ids).last_hidden_state[0, :-1] for ids in texts])
    return (hidden.float() @ model.lm_head.weight.float().T).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [torch.tensor([tokenizer.encode(path.read_text(encoding="utf-8"))[:TOKENS]]) for path in args.texts]
    following = torch.cat([ids[0, 1:] for ids in texts])
    exact = predict(args.model, texts, "float32")
    first, second = exact.topk(2).values.exp().T
    clear = first - second >= 0.05
    print(f"{len(exact)} positions, {clear.sum()} with a margin of 0.05 or more\n")
    print("| Precision | Same next token | Where the margin is clear | Mean KL | Perplexity |\n|---|---|---|---|---|")
    for precision in ("float32", *args.precisions):
        ours = exact if precision == "float32" else predict(args.model, texts, precision)
        same = (ours.argmax(1) == exact.argmax(1)).float()
        divergence = (exact.exp() * (exact - ours)).sum(1).mean()
        perplexity = torch.nn.functional.nll_loss(ours, following).exp()
        print(f"| {precision} | {same.mean():.1%} | {same[clear].mean():.1%} | {divergence:.4f} | {perplexity:.2f} |")


if __name__ == "__main__":
    main()
