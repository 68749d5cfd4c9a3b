"""The flags shared by every command that loads a model."""

import dataclasses
import functools
import gc
import importlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onelook
from onelook.cli.terminal import say

if TYPE_CHECKING:
    from onelook.engine.engine import Engine


def _flag(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Model", show_default=False, **settings)


ModelFlag = Annotated[
    str | None, _flag("cua-s1 (the default), demo, a Hub id or a folder.", metavar="NAME|HUB_ID[@REVISION]|FOLDER")
]
AdapterFlag = Annotated[str | None, _flag("A LoRA adapter's Hub id or folder.")]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """Arguments of `onelook.load`. `None` leaves one at its default."""

    model: ModelFlag = None
    adapter: AdapterFlag = None
    recipe: Annotated[str | None, _flag("The prompt format: cua, stock or onejev.")] = None
    device: Annotated[str | None, _flag("auto (the default), cpu, cuda, cuda:N or mps.")] = None
    dtype: Annotated[str | None, _flag("auto (the default), float32, bfloat16, int16 or int8.")] = None
    threads: Annotated[int | None, _flag("CPU threads. Default: the cores this process may use.", min=1)] = None
    reference: Annotated[bool, _flag("Take the slow, plain path: nothing shared or tuned.", "--reference")] = False
    max_pixels: Annotated[int | None, _flag("Scale larger images to this area; 0: the model's limit.", min=0)] = None
    max_prompt_tokens: Annotated[int | None, _flag("Refuse longer prompts. Default: 32768.", min=1)] = None
    max_request_tokens: Annotated[int | None, _flag("Refuse more distinct tokens. Default: 131072.", min=1)] = None

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def load(self, **more: Any) -> "Engine":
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
    shared = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(ModelOptions).parameters.values()]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = ModelOptions(**{parameter.name: arguments.pop(parameter.name) for parameter in shared})
        command(options=options, **arguments)

    run.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
    return run
