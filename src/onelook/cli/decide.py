"""`onelook decide`."""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onelook.cli import remote
from onelook.cli.options import KeyFlag, ModelOptions, UrlFlag, import_engine, with_model_options
from onelook.cli.request_files import naming as naming
from onelook.cli.request_files import questions_from_flags
from onelook.cli.request_files import read_body as read_body
from onelook.cli.request_files import read_requests as read_requests
from onelook.cli.terminal import say
from onelook.protocol.errors import SetupError

if TYPE_CHECKING:
    from onelook.cli.client import Client
    from onelook.protocol.answers import Response
    from onelook.protocol.request import Request


def _flag(text: str, metavar: str = "TEXT") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="A request without JSON", show_default=False)


@with_model_options
def decide(
    options: ModelOptions,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[REQUEST.json | -]...", help="Bodies of /v1/systemone.", show_default=False),
    ] = None,
    image: Annotated[list[Path] | None, _flag("A screenshot. Repeat it for more.", "FILE")] = None,
    state: Annotated[str | None, _flag("Text to decide about, alone or beside the image.")] = None,
    ask: Annotated[list[str] | None, _flag("A goal or question. Repeat it for more. Alone: yes or no.")] = None,
    option: Annotated[list[str] | None, _flag("An option to choose among. Repeat it.")] = None,
    level: Annotated[list[str] | None, _flag("A level of a score, lowest first. Repeat it.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON response a line.")] = False,
    url: UrlFlag = None,
    api_key: KeyFlag = None,
) -> None:
    """Answer questions about a screenshot or a text."""
    from onelook.cli.bars import show_response

    if image or state is not None or ask or option or level:
        if files:
            raise SetupError("give request files, or --image, --state and --ask, but not both")
        requests = [("", _from_flags(image or [], state, ask or [], option or [], level or []))]
    elif not files and sys.stdin.isatty():
        raise SetupError("give a request file, or try: shot.png --ask 'Save it' --option Save --option Cancel")
    else:
        requests = read_requests(files or ["-"])
    if url is None:
        import_engine()
        _check_images(requests)
    with _answerer(options, url, api_key) as answer:
        for name, request in requests:
            with naming(name):
                response = answer(request)
            if as_json:
                print(json.dumps(response.model_dump(mode="json"), separators=(",", ":")), flush=True)
            else:
                show_response(response, request.questions, heading=name if len(requests) > 1 else "")


def _from_flags(
    paths: list[Path], state: str | None, asks: list[str], options: list[str], levels: list[str]
) -> "Request":
    from onelook.protocol.content import to_json_values
    from onelook.protocol.image import Image
    from onelook.protocol.request import Attachment, assemble

    if not paths and state is None:
        raise SetupError("give something to decide about: --image FILE or --state TEXT")
    questions = questions_from_flags(asks, options, levels)
    body = to_json_values({"state": state, "questions": questions}, {})
    images = {str(path): Image(path) for path in paths}
    attachments = [Attachment(image, image.reference, (name,)) for name, image in images.items()]
    return assemble(body["state"], body["questions"], attachments)


def _check_images(requests: list[tuple[str, "Request"]]) -> None:
    """A damaged image should not be found only after gigabytes of weights have been fetched."""
    from onelook.prompt.images import decode
    from onelook.protocol.schema import at

    for name, request in requests:
        for attachment in request.images:
            with naming(name), at(*attachment.loc):
                decode(attachment.image)


@contextmanager
def _answerer(
    options: ModelOptions, url: str | None, api_key: str | None
) -> Iterator[Callable[["Request"], "Response"]]:
    if url is None:
        from onelook.cli.progress import decide_with_progress

        with options.load(warm_up=False) as engine:
            yield functools.partial(decide_with_progress, engine)
        return
    with remote.connect(options, url, api_key) as (client, _):
        yield lambda request: client.submit(request).result()


@contextmanager
def connect(options: ModelOptions, url: str, api_key: str | None) -> Iterator[tuple["Client", dict[str, Any]]]:
    """A client and its server's health. It says on stderr which model answers."""
    from onelook.cli.client import Client

    if options.given:
        raise SetupError("with --url the server's own model answers, so the model options cannot apply")
    with Client(url, api_key) as client:
        health = client.health()
        say(f"{health.get('model')} at {client.url}" + (f"\n{health['x_notice']}" if "x_notice" in health else ""))
        yield client, health
