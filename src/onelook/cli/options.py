"""The flags shared by every command that loads a model."""

import dataclasses
import functools
import gc
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onelook
from onelook.cli.terminal import say

if TYPE_CHECKING:
    from onelook.engine.engine import Engine


def _flag(name: str, text: str, **settings: Any) -> Any:
    """`--max-pixels`, with its variable `ONELOOK_MAX_PIXELS`."""
    flag, variable = f"--{name.replace('_', '-')}", f"ONELOOK_{name.upper()}"
    return typer.Option(flag, envvar=variable, help=text, rich_help_panel="Model", show_default=False, **settings)


ModelFlag = Annotated[
    str | None, _flag("model", "cua-s1 (the default), demo, a Hub id or a folder.", metavar="NAME|HUB_ID|FOLDER")
]
AdapterFlag = Annotated[str | None, _flag("adapter", "A LoRA adapter's Hub id or folder, or none.")]
UrlFlag = Annotated[str | None, typer.Option(help="Ask the server there, and load no model.", show_default=False)]
KeyFlag = Annotated[str | None, typer.Option(envvar="ONELOOK_API_KEY", help="That server's key.", show_default=False)]
AllowFolderFlag = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FOLDER",
        exists=True,
        file_okay=False,
        help="Another folder whose images a request may name by path. Repeat it for more.",
        show_default=False,
    ),
]
OrdersFlag = Annotated[
    int | None,
    typer.Option(min=1, help="Ask each choice in this many orders of its options, and average.", show_default=False),
]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """Arguments of `onelook.load`. `None` leaves one at its default."""

    model: ModelFlag = None
    adapter: AdapterFlag = None
    recipe: Annotated[str | None, _flag("recipe", "The prompt format: cua, stock or onejev.")] = None
    device: Annotated[str | None, _flag("device", "auto (the default), cpu, cuda, cuda:N or mps.")] = None
    dtype: Annotated[str | None, _flag("dtype", "auto (the default), float32, bfloat16, int16 or int8.")] = None
    threads: Annotated[int | None, _flag("threads", "CPU threads. Default: the usable cores.", min=1)] = None
    reference: Annotated[bool, _flag("reference", "Take the slow, plain path: nothing shared or tuned.")] = False
    max_pixels: Annotated[int | None, _flag("max_pixels", "Scale larger images to this area.", min=0)] = None
    max_prompt_tokens: Annotated[int | None, _flag("max_prompt_tokens", "Refuse longer prompts.", min=1)] = None
    max_request_tokens: Annotated[int | None, _flag("max_request_tokens", "Refuse more tokens.", min=1)] = None
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    """The options that were typed on the command line, as opposed to set by a variable."""

    def arguments(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {name: value for name, value in values.items() if value is not None and name != "given"}

    def load(self, say: Callable[[str], None] = say, **more: Any) -> "Engine":
        """Load the model, and say on stderr which weights, device and precision answer."""
        import_engine()
        engine = onelook.load(**self.arguments() | more)
        say(str(engine.info))
        return engine


@functools.cache
def import_engine() -> None:
    """PyTorch's and Numba's objects live for good. Looking for garbage among them slows both start and exit."""
    gc.disable()
    try:
        importlib.import_module("onelook.engine.loading")
        gc.freeze()
    finally:
        gc.enable()


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the command's `options: ModelOptions` parameter as one flag for each field."""
    signature = inspect.signature(command)
    own = [parameter for parameter in signature.parameters.values() if parameter.name != "options"]
    fields = inspect.signature(ModelOptions).parameters.values()
    shared = [p.replace(kind=p.KEYWORD_ONLY) for p in fields if p.name != "given"]
    added = [inspect.Parameter("_context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context), *shared]

    @functools.wraps(command)
    def run(_context: typer.Context, **arguments: Any) -> None:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in shared}
        sources = {name: _context.get_parameter_source(name) for name in values}
        given = frozenset(name for name, source in sources.items() if source and source.name == "COMMANDLINE")
        command(options=ModelOptions(**values, given=given), **arguments)

    run.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return run
