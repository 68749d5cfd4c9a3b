"""The command-line arguments that the benchmarks have in common."""

import argparse


def parser_for(description: str | None, *, model: str | None = None, dtype: bool = True) -> argparse.ArgumentParser:
    """With a default `model`, the parser takes `--model` and, unless `dtype` is false, `--dtype`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if model:
        names = "demo, tiny, 0.8b, 4b, or a folder with base/ and adapter/"
        parser.add_argument("--model", default=model, help=f"{names} (default: {model})")
    if model and dtype:
        parser.add_argument("--dtype", default="auto", help="as in onelook's own commands")
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number
