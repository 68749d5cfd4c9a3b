"""`onelook generate`."""

import io
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from onelook.cli.options import ModelOptions, with_model_options
from onelook.cli.terminal import printable, say
from onelook.protocol.errors import RequestError
from onelook.protocol.limits import DEFAULT_MAX_TOKENS

# Control characters other than tab and newline, and the marks that reverse the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _flag(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, show_default=False, **settings)


def _sampling(text: str, **settings: Any) -> Any:
    return _flag(text, rich_help_panel="Sampling", **settings)


@with_model_options
def generate(
    options: ModelOptions,
    prompt: Annotated[str, typer.Argument(help="The user's turn. With -, standard input.", show_default=False)],
    image: Annotated[list[Path] | None, _flag("A screenshot. Repeat it for more.", metavar="FILE")] = None,
    system: Annotated[str | None, _flag("A system turn.")] = None,
    raw: Annotated[bool, _flag("Skip the chat template. Control tokens in the prompt count.", "--raw")] = False,
    think: Annotated[bool, _flag("Let the model reason before it answers.", "--think")] = False,
    max_tokens: Annotated[int | None, _flag(f"End after this many. Default: {DEFAULT_MAX_TOKENS}.", min=1)] = None,
    temperature: Annotated[float, _sampling("0 (the default) takes the likeliest token.", min=0, max=2)] = 0,
    top_k: Annotated[int, _sampling("Sample among this many tokens. Default: all.", min=0)] = 0,
    top_p: Annotated[float, _sampling("Sample among the tokens that hold this share. Default: 1.", min=0, max=1)] = 1,
    min_p: Annotated[float, _sampling("Drop tokens under this share of the likeliest's chance.", min=0, max=1)] = 0,
    presence_penalty: Annotated[float, _sampling("Lower the logit of a token once written.", min=-2, max=2)] = 0,
    frequency_penalty: Annotated[float, _sampling("Lower it each time that it is written.", min=-2, max=2)] = 0,
    repetition_penalty: Annotated[
        float, _sampling("Over 1 discourages the tokens of the prompt and the reply.", min=0.1, max=10)
    ] = 1,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _flag("End before this text. Repeat it for more.")] = None,
    as_json: Annotated[bool, _flag("Print one JSON object, with text and token_ids.", "--json")] = False,
) -> None:
    """Write text with the base model, about a prompt and screenshots."""
    from onelook.protocol.chat import Sampling, build_chat
    from onelook.protocol.image import Image

    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or [],
    )
    images = [Image(path) for path in image or []]
    chat = build_chat(_read_input() if prompt == "-" else prompt, sampling, images, system=system, think=think, raw=raw)

    from onelook.engine.generation import Generation

    with options.load() as engine, Generation(lambda emit: engine.submit_chat(chat, emit)) as generation:
        if as_json:
            print(json.dumps(generation.result().model_dump(), separators=(",", ":")))
            return
        _show(generation)
        completion = generation.result()
    speed = f", {completion.tokens_per_second:.1f} a second" if completion.tokens_per_second else ""
    cut = "; cut short by --max-tokens or --max-prompt-tokens" if completion.finish_reason == "length" else ""
    say(f"{completion.usage.output_tokens} tokens from {completion.model}{speed}{cut}")


def _read_input() -> str:
    try:
        return io.StringIO(sys.stdin.buffer.read().decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        raise RequestError(f"standard input is not UTF-8 text (byte {error.start})") from None


def _show(pieces: Iterable[str]) -> None:
    """A pipe gets the exact text, in UTF-8. A terminal gets control characters spelt out."""
    terminal = sys.stdout.isatty()
    for piece in pieces:
        text = _CONTROLS.sub(lambda found: printable(found[0]), piece) if terminal else piece
        typer.echo(text.encode(sys.stdout.encoding if terminal else "utf-8", "backslashreplace"), nl=False)
    typer.echo(b"")
