"""The integer products on trained weights, whose outliers random ones lack: SmolLM2 with every projection swapped.

    python benchmarks/trained_weights.py TEXT... [--precisions bfloat16 int16 int8] [--model HUB_ID]

Compares next-token distributions with float32's at every position of each file's first 1,024 tokens.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from onelook.ops.cpu.hardware import has_fast_bfloat16
from onelook.ops.cpu.int8 import fastest_int8
from onelook.ops.cpu.int16 import Int16Matrix

TOKENS = 1024
PRECISIONS = ("bfloat16", "int16", "int8")


class Swapped(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear, precision: str) -> None:
        super().__init__()
        self.matrix = fastest_int8()([linear.weight]) if precision == "int8" else Int16Matrix([linear.weight], None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def predict(name: str, texts: list[torch.Tensor], precision: str) -> torch.Tensor:
    in_bfloat16 = precision == "bfloat16" or (precision == "int8" and has_fast_bfloat16())  # as the engine would be
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if in_bfloat16 else torch.float32)
    for path, module in list(model.model.named_modules()):
        if precision.startswith("int") and isinstance(module, torch.nn.Linear):
            model.model.set_submodule(path, Swapped(module, precision))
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
