"""The `onelook` command."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import onelook
from onelook.cli.batch import batch
from onelook.cli.bench import bench
from onelook.cli.calibrate import calibrate
from onelook.cli.decide import decide
from onelook.cli.demo import demo
from onelook.cli.evaluate import evaluate
from onelook.cli.generate import generate
from onelook.cli.inspect import inspect
from onelook.cli.mcp import mcp
from onelook.cli.parity import parity
from onelook.cli.pull import pull
from onelook.cli.serve import serve
from onelook.cli.terminal import say
from onelook.cli.train import train

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(decide)
app.command()(generate)
app.command()(serve)
app.command()(mcp)
app.command()(batch)
app.command("eval")(evaluate)
app.command()(calibrate)
app.command()(train)
app.command()(bench)
app.command()(parity)
app.command()(inspect)
app.command()(pull)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"onelook {onelook.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Answer every question about a screenshot in one forward pass."""


def main() -> None:
    # With huge pages, PyTorch's large tensors cost fewer page faults. It reads this variable once, and only the command
    # may set it: a program that imports onelook keeps its own environment.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Pillow warns about a huge image, which onelook then refuses with a message of its own.
    warnings.filterwarnings("ignore", ".*decompression bomb")
    try:
        app()
    except (onelook.OnelookError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)
