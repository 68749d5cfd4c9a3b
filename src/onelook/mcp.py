"""A Model Context Protocol server with one tool, `decide`. It needs the `mcp` extra."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field

import onelook
from onelook.protocol.answers import Answer, Response
from onelook.protocol.decider import Decider
from onelook.protocol.errors import OnelookError, RequestError
from onelook.protocol.folders import Folders
from onelook.protocol.image import Image
from onelook.protocol.request import Attachment, Request, assemble

_REPORT_SECONDS = 1.0
_DESCRIPTION = """\
Answer closed questions about a screenshot, a text or both, with probabilities, using a small decision model.
Put all questions about one screen in one call, since they share the work. The model writes no text: it only says yes
or no, picks one of the options that you give, or rates on your scale."""


class Question(BaseModel, extra="forbid"):
    """Flatter than the HTTP API's questions, since some hosts cannot show a model unions or maps."""

    ask: str = Field(description="A question or a goal. With neither options nor levels, the answer is yes or no.")
    options: list[str] = Field([], description="The possible answers, to pick one of.")
    levels: list[str] = Field([], description="The steps of a scale, lowest first, to rate on.")


class Answers(BaseModel):
    model: str = Field(description="The weights that answered.")
    answers: list[Answer] = Field(description="In the order of the questions. A `noul` is the probability of yes.")


def create_server(loading: Future[Decider], folders: Sequence[Path] = ()) -> MCPServer:
    """Hosts give a server only seconds to start, so the model may still be `loading`, and calls then wait for it.

    Screenshots are opened only inside `folders`. A relative path starts from the first.
    """
    server = MCPServer("onelook", version=onelook.__version__, log_level="WARNING")
    places = ", ".join(str(folder.resolve()) for folder in folders)
    files = f"Screenshot files must be inside: {places}" if folders else "This server opens no files: send base64."

    @server.tool(
        description=f"{_DESCRIPTION}\n{files}",
        annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False),
    )
    async def decide(
        context: Context,
        questions: Annotated[list[Question], Field(min_length=1)],
        screenshot_path: Annotated[str, Field(description="An image file.")] = "",
        screenshot_base64: Annotated[str, Field(description="An image, in place of a file.")] = "",
        text: Annotated[str, Field(description="A text to decide about, such as an accessibility tree.")] = "",
        region: Annotated[tuple[int, ...], Field(description="Look only at [left, top, right, bottom].")] = (),
    ) -> Answers:
        def read() -> Request:
            return _request(questions, _image(screenshot_path, screenshot_base64, region, folders), text)

        try:
            response = await _answer(loading, await asyncio.to_thread(read), _Progress(context))
        except OnelookError as error:
            raise ToolError(str(error)) from None
        return Answers(model=response.model, answers=list(response.answers.values()))

    return server


def _image(path: str, base64: str, region: Sequence[int], folders: Sequence[Path]) -> Image | None:
    if path and base64:
        raise RequestError("give screenshot_path or screenshot_base64, but not both")
    if path and not folders:
        raise RequestError("this server opens no files: the user can allow a folder with `onelook mcp --allow-folder`")
    if path:
        return Image(Folders(folders[0], folders[1:]).find(path), region or None)
    if base64:
        return Image.from_base64(base64, region or None)
    if region:
        raise RequestError("a region needs a screenshot")
    return None


def _request(questions: list[Question], image: Image | None, text: str) -> Request:
    if image is None and not text.strip():
        raise RequestError("give something to decide about: screenshot_path, screenshot_base64 or text")
    asked: dict[str, dict[str, Any]] = {}
    for index, question in enumerate(questions):
        if question.options and question.levels:
            raise RequestError("give options or levels, but not both", ("questions", index))
        kind = "choice" if question.options else "score" if question.levels else "noul"
        criteria = question.options or question.levels or None
        asked[str(index)] = {"type": kind, "instructions": question.ask.strip() or None, "criteria": criteria}
    return assemble(text, asked, [Attachment(image, image.reference, ("screenshot",))] if image else [])


async def _answer(loading: Future[Decider], request: Request, progress: _Progress) -> Response:
    decider = await progress.until_done(loading, "Loading the model")
    work = decider.submit(request, progress.note)
    try:
        return await progress.until_done(work, "Deciding")
    finally:
        work.cancel()  # stops the model if the host has cancelled the call


class _Progress:
    """Reports every second, which also tells a host that a long call is alive."""

    def __init__(self, context: Context) -> None:
        self._report = context.report_progress
        self._done = self._reported = 0.0

    def note(self, fraction: float) -> None:
        """Called on the model's thread."""
        self._done = fraction

    async def until_done[T](self, future: Future[T], message: str) -> T:
        waiting = asyncio.wrap_future(future)
        while not future.done():
            self._reported = max(self._done, self._reported + 1e-6)  # the protocol requires each report to be larger
            await self._report(self._reported, 1, message)
            await asyncio.wait([waiting], timeout=_REPORT_SECONDS)
        return await waiting
