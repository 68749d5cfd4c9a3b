"""`POST /v1/chat/completions`: OpenAI's chat, answered by the base model."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from onelook.protocol.chat import Chat, Completion
from onelook.protocol.document import read_object
from onelook.protocol.errors import OnelookError
from onelook.server.plumbing.body import Body
from onelook.server.plumbing.errors import error_response, log_failure
from onelook.server.plumbing.openapi import documented
from onelook.server.plumbing.service import service_of, while_connected
from onelook.server.plumbing.tracing import trace_of
from onelook.server.routes.chat_request import ChatRequest

router = APIRouter(tags=["Generation"])
_PATH = "/v1/chat/completions"


class ChatCompletion(BaseModel):
    """With `stream`, the response is server-sent events of `chat.completion.chunk` instead."""

    id: str
    object: str
    created: int
    model: str
    choices: list[dict[str, Any]]
    usage: dict[str, Any]


@router.post(_PATH, summary="Generate text", response_model=ChatCompletion, **documented(ChatRequest, openai=True))
async def chat_completions(http: HttpRequest) -> Response:
    service, reply = service_of(http), _Reply(http)

    def parse(body: Body) -> tuple[ChatRequest, Chat]:
        asked = ChatRequest.read(read_object(body.document))
        return asked, asked.chat()

    asked, chat = await service.read(http, parse)
    work = service.generate(http, chat, reply.put if asked.stream else None)
    work.add_done_callback(lambda _: reply.put(None))
    try:
        # The response starts only with the first piece of text, so that an earlier failure still gets its status.
        with trace_of(http).stage("wait"):
            first = await while_connected(http, reply.pieces.get())
    except BaseException:
        work.cancel()
        raise
    if first is None:
        work.result()  # This raises the failure, if there was one.
    if not asked.stream:
        return JSONResponse(reply.whole(work.result()))
    return _Events(reply.chunks(first, work, asked.stream_options.include_usage), work)


class _Reply:
    """One generation in OpenAI's shapes. Its pieces cross from the model's thread to the event loop; None ends them."""

    def __init__(self, http: HttpRequest) -> None:
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop, self._trace = asyncio.get_running_loop(), trace_of(http)
        self._head = {
            "id": self._trace.id.replace("req_", "chatcmpl-"),
            "created": int(time.time()),
            "model": service_of(http).engine.base_model,
        }

    def put(self, piece: str | None) -> None:
        with suppress(RuntimeError):  # raised once the server has stopped and its loop is closed
            self._loop.call_soon_threadsafe(self.pieces.put_nowait, piece)

    def whole(self, completion: Completion) -> dict[str, Any]:
        choice = _choice(completion.finish_reason, message={"role": "assistant", "content": completion.text})
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._count(completion)}

    async def chunks(self, piece: str | None, work: Future[Completion], with_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})
        yield _event(head | {"choices": [_choice(delta={"role": "assistant", "content": ""})]})
        while piece is not None:
            yield _event(head | {"choices": [_choice(delta={"content": piece})]})
            piece = await self.pieces.get()
        try:
            completion = work.result()
        except OnelookError as error:
            log_failure(error)
            yield _event(json.loads(bytes(error_response(error, _PATH).body)))
            return
        usage = self._count(completion)
        yield _event(head | {"choices": [_choice(completion.finish_reason, delta={})]})
        if with_usage:
            yield _event(head | {"choices": [], "usage": usage})
        yield "data: [DONE]\n\n"

    def _count(self, completion: Completion) -> dict[str, Any]:
        """Note the tokens for the log and the metrics, and return them as OpenAI's `usage`."""
        usage = completion.usage
        self._trace.counts |= {name.removeprefix("x_"): count for name, count in usage}
        return {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.x_cached_tokens},
        }


class _Events(StreamingResponse):
    """Ends the work as soon as the client leaves, even while there is nothing to send."""

    def __init__(self, events: AsyncIterator[str], work: Future[Completion]) -> None:
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(events, headers=unbuffered, media_type="text/event-stream")
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(HttpRequest(scope, receive), self.stream_response(send))
        finally:
            self._work.cancel()


def _choice(finish_reason: str | None = None, **content: dict[str, str]) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _event(data: dict[str, Any]) -> str:
    """The JSON is ASCII, so that no client can take a character such as U+2028 for the end of the line."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
