"""The flags that several commands share. Those of the model are made from `LoadOptions`."""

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
from onelook.engine.options import LoadOptions

if TYPE_CHECKING:
    from onelook.engine.engine import Engine

_SET_BY_THE_COMMAND = ("cache_size", "slice_tokens", "max_waiting", "max_waiting_bytes", "warm_up")
_FIELDS = {field.name: field for field in dataclasses.fields(LoadOptions) if field.name not in _SET_BY_THE_COMMAND}
_METAVARS = {"model": "NAME|HUB_ID|FOLDER", "adapter": "HUB_ID|FOLDER|none", "calibration": "FILE"}


def flag_name(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def help_of(option: str) -> str:
    """The help of a load option, for a command that declares its flag itself."""
    return next(str(field.metadata["help"]) for field in dataclasses.fields(LoadOptions) if field.name == option)


def _model_option(name: str) -> Any:
    """The flag and the variable of a load option: `max_pixels` has `--max-pixels` and `ONELOOK_MAX_PIXELS`."""
    return typer.Option(
        flag_name(name),
        envvar=f"ONELOOK_{name.upper()}",
        help=help_of(name),
        min=_FIELDS[name].metadata["least"],
        metavar=_METAVARS.get(name),
        rich_help_panel="Model",
        show_default=False,
    )


ModelFlag = Annotated[str | None, _model_option("model")]
AdapterFlag = Annotated[str | None, _model_option("adapter")]
UrlFlag = Annotated[str | None, typer.Option(help="Ask the server there, and load no model.", show_default=False)]
KeyFlag = Annotated[str | None, typer.Option(envvar="ONELOOK_API_KEY", help="That server's key.", show_default=False)]
AllowFolderFlag = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FOLDER",
        exists=True,
        file_okay=False,
        help="Let requests name images in this folder by their paths. Repeat it for more.",
        show_default=False,
    ),
]
OrdersFlag = Annotated[
    int | None,
    typer.Option(min=1, help="Ask each question in this many orders of its options, and average.", show_default=False),
]


@dataclasses.dataclass(frozen=True)
class ModelOptions(LoadOptions):
    """The load options as flags and variables have set them."""

    given: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True, metadata={"least": None})
    """The options that were typed as flags. They conflict with `--url`, while a variable is simply not used."""

    def arguments(self) -> dict[str, Any]:
        """The arguments of `onelook.load` that differ from its defaults."""
        return {name: getattr(self, name) for name, field in _FIELDS.items() if getattr(self, name) != field.default}

    def load(self, say: Callable[[str], None] = say, **more: Any) -> Engine:
        """Load the model, and say on stderr which weights, device and precision answer."""
        import_engine()
        engine = onelook.load(**self.arguments() | more)
        say(str(engine.info))
        return engine


@functools.cache
def import_engine() -> None:
    """Import the engine, and keep the garbage collector off its libraries' objects: they would slow start and exit."""
    gc.disable()
    try:
        importlib.import_module("onelook.engine.loading")
        gc.freeze()
    finally:
        gc.enable()


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the command's `options: ModelOptions` parameter as one flag for each load option."""
    signature = inspect.signature(command)
    parameters = [
        *(parameter for parameter in signature.parameters.values() if parameter.name != "options"),
        inspect.Parameter("_context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        *map(_parameter, _FIELDS.values()),
    ]

    @functools.wraps(command)
    def run(_context: typer.Context, **arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in _FIELDS}
        sources = {name: _context.get_parameter_source(name) for name in _FIELDS}
        given = frozenset(name for name, source in sources.items() if source and source.name == "COMMANDLINE")
        command(options=ModelOptions(**values, given=given), **arguments)

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Typer takes one type for a flag, so an option that may be a name or a path is read as text."""
    kind = bool if isinstance(field.default, bool) else str if field.metadata["least"] is None else int
    annotation = Annotated[kind, _model_option(field.name)]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
