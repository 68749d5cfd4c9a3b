"""`onelook parity`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from onelook.cli.options import AllowFolderFlag, ModelOptions, with_model_options
from onelook.cli.request_files import read_requests
from onelook.cli.terminal import say
from onelook.protocol.errors import SetupError


@with_model_options
def parity(
    options: ModelOptions,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[REQUEST.json]...", help="Bodies of /v1/systemone to compare.", show_default=False),
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="A prompt to compare generation on. Repeat it.", show_default=False)
    ] = None,
    tokens: Annotated[int, typer.Option(min=0, help="Greedy tokens to compare for each prompt.")] = 32,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    allow_folder: AllowFolderFlag = None,
) -> None:
    """Check the answers against Transformers + PEFT, on built-in cases or yours. Fails if they disagree."""
    if not (find_spec("transformers") and find_spec("peft")):
        raise SetupError('this command needs Transformers and PEFT: in your clone of onelook, pip install ".[parity]"')
    requests = dict(read_requests(files, allow_folder or ())) if files else {}

    from onelook.measure.parity.check import check_parity

    report = check_parity(options.arguments(), requests, prompt or [], tokens, say)
    typer.echo((report.json() if as_json else report.markdown()).encode())
    if not report.passed:
        raise typer.Exit(1)
