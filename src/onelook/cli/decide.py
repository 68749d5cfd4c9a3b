"""`onelook decide`."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onelook.cli.options import (
    AllowFolderFlag,
    KeyFlag,
    ModelOptions,
    OrdersFlag,
    UrlFlag,
    with_model_options,
)
from onelook.cli.remote import connect
from onelook.cli.request_files import is_image_name, naming, questions_from_flags, read_requests
from onelook.protocol.errors import SetupError

if TYPE_CHECKING:
    from onelook.protocol.decider import Decider
    from onelook.protocol.request import Request


def _flag(text: str, metavar: str = "TEXT") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="A request without JSON", show_default=False)


@with_model_options
def decide(
    options: ModelOptions,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SCREENSHOT|REQUEST.json|-",
            help="Screenshots to --ask about, or bodies of /v1/systemone.",
            show_default=False,
        ),
    ] = None,
    image: Annotated[list[Path] | None, _flag("Another way to name a screenshot. Repeat it for more.", "FILE")] = None,
    region: Annotated[str | None, _flag("Look only at this part of each screenshot.", "LEFT,TOP,RIGHT,BOTTOM")] = None,
    state: Annotated[str | None, _flag("Text to decide about, alone or beside the image.")] = None,
    ask: Annotated[list[str] | None, _flag("A goal or question. Repeat it for more. Alone: yes or no.")] = None,
    option: Annotated[list[str] | None, _flag("An option to choose among. Repeat it.")] = None,
    level: Annotated[list[str] | None, _flag("A level of a score, lowest first. Repeat it.")] = None,
    orders: OrdersFlag = None,
    allow_folder: AllowFolderFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON response a line.")] = False,
    url: UrlFlag = None,
    api_key: KeyFlag = None,
) -> None:
    """Answer questions about a screenshot or a text."""
    from onelook.cli.bars import show_response
    from onelook.cli.progress import decide_with_progress

    files = files or []
    if image or region or state is not None or ask or option or level or any(map(is_image_name, files)):
        if any(file.lower().endswith(".json") for file in files):
            raise SetupError("give request files, or screenshots and flags such as --ask, but not both")
        questions = questions_from_flags(ask or [], option or [], level or [])
        requests = [("", _from_flags([*files, *map(str, image or [])], region, state, questions))]
    elif not files and sys.stdin.isatty():
        raise SetupError("give a request file, or try: shot.png --ask 'Save it' --option Save --option Cancel")
    else:
        requests = read_requests(files or ["-"], allow_folder or [])

    # A server has its own limit on an image's area, which each request can lower.
    max_pixels = None
    if url is not None and "max_pixels" in options.given:
        max_pixels = options.max_pixels or None
        options = dataclasses.replace(options, given=options.given - {"max_pixels"})
    requests = [(name, request.with_settings(max_pixels=max_pixels, orders=orders)) for name, request in requests]
    if url is None:
        _check_images(requests)
    with _decider(options, url, api_key) as decider:
        for name, request in requests:
            with naming(name):
                response = decide_with_progress(decider, request)
            if as_json:
                print(json.dumps(response.model_dump(mode="json"), separators=(",", ":")), flush=True)
            else:
                show_response(response, request.questions, heading=name if len(requests) > 1 else "")


def _from_flags(paths: list[str], region: str | None, state: str | None, questions: dict[str, Any]) -> Request:
    from onelook.protocol.content import to_json_values
    from onelook.protocol.image import Image
    from onelook.protocol.request import Attachment, assemble

    if not paths and state is None:
        raise SetupError("give something to decide about: a screenshot's file, or --state TEXT")
    if region is not None and not paths:
        raise SetupError("--region needs a screenshot")
    edges, attachments = None if region is None else _parse_region(region), []
    for path in dict.fromkeys(paths):
        name = "standard input" if path == "-" else path
        with naming(name):
            image = Image(sys.stdin.buffer.read() if path == "-" else path, edges)
        attachments.append(Attachment(image, image.reference, (name,)))
    body = to_json_values({"state": state, "questions": questions}, {})
    return assemble(body["state"], body["questions"], attachments)


def _parse_region(text: str) -> list[float]:
    """Brackets and spaces are allowed, so that a region can be pasted from Python or JSON."""
    try:
        return [float(edge) for edge in text.strip("()[] ").replace(",", " ").split()]
    except ValueError:
        raise SetupError(f"--region takes left,top,right,bottom in pixels, such as 0,0,640,400, not {text!r}") from None


def _check_images(requests: list[tuple[str, Request]]) -> None:
    """A damaged image should not be found only after gigabytes of weights have been fetched."""
    from onelook.protocol.decoding import decode
    from onelook.protocol.schema import at

    for name, request in requests:
        for attachment in request.images:
            with naming(name), at(*attachment.loc):
                decode(attachment.image)


@contextmanager
def _decider(options: ModelOptions, url: str | None, api_key: str | None) -> Iterator[Decider]:
    if url is None:
        with options.load(warm_up=False) as engine:
            yield engine
    else:
        with connect(options, url, api_key) as (client, _):
            yield client
