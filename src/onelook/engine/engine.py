"""The Python interface."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.engine.encoding import Encoding
from onelook.engine.generation import Emit, Generation, Writer
from onelook.engine.info import Info, Stats
from onelook.engine.jobs import Job, Tally, timed
from onelook.engine.worker import Worker
from onelook.prompt.images import ImageReader, Picture
from onelook.prompt.prompts import Plan, Prompter
from onelook.prompt.recipes import NAMES, make_recipe
from onelook.protocol.answers import ImageSize, Response, Usage, answer
from onelook.protocol.chat import Chat, Completion, Sampling, build_chat
from onelook.protocol.decider import Decider
from onelook.protocol.errors import OnelookError, RequestError, SetupError
from onelook.protocol.image import Image
from onelook.protocol.request import Attachment, Request
from onelook.protocol.schema import at


class Engine(Decider):
    """A loaded model, made by `onelook.load`. It is safe to share between threads, whose requests then share passes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        info: Info,
        worker: Worker,
        prompter: Prompter,
        reader: ImageReader | None,
        max_request_tokens: int,
    ) -> None:
        self.info = info
        self._checkpoint, self._prompter, self._reader = checkpoint, prompter, reader
        self._open_worker: Worker | None = worker
        self._recipe = make_recipe(info.recipe, prompter, checkpoint) if info.recipe else None
        self._max_request_tokens = max_request_tokens
        self._writer = Writer(prompter, checkpoint)
        self.base_model = self._writer.model
        """The name of the weights that generate."""

    def submit(
        self, request: Request, progress: Callable[[float], None] | None = None, *, tenant: str = ""
    ) -> Future[Response]:
        """Check and queue a request. Cancelling the future drops its work, but what is finished stays cached.

        Images are decoded and prompts built on the calling thread. `progress` is called on the model's, from 0 to 1.
        """
        self._worker.check_room()
        adapter, tally = self._adapter(request), Tally()
        with timed("image", [tally] if request.images else []):
            pictures = self._read(request.images)
        plan = self._respond(request, pictures, adapter, tally)
        return self._worker.submit(Job(plan, adapter, tally, self._max_request_tokens, progress))

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        images: Sequence[Image] = (),
        system: str | None = None,
        raw: bool = False,
        think: bool = False,
        max_tokens: int | None = None,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | list[str] | None = None,
    ) -> Generation:
        """Start the base model on a user's turn or on OpenAI's messages. `docs/generation.md` has each argument."""
        settings = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed, "stop": stop}
        chat = build_chat(prompt, Sampling.parse(settings), images, system=system, think=think, raw=raw)
        return Generation(lambda emit: self.submit_chat(chat, emit))

    def submit_chat(self, chat: Chat, emit: Emit | None = None, *, tenant: str = "") -> Future[Completion]:
        """As `submit`, for a generation. `emit` is called on the model's thread with each piece of text."""
        self._worker.check_room()
        tally = Tally()
        plan = self._writer.plan(chat, self._read(chat.images), tally, emit or (lambda _: None))
        return self._worker.submit(Job(plan, None, tally, self._max_request_tokens))

    def image_features(self, image: Image) -> NDArray[np.float32]:
        """What a decision sees of an image: one embedding for each of its tokens."""
        adapter: AdapterKey | None = "multimodal" if self._checkpoint.adapter_for("multimodal") else None
        (picture,) = self._read([Attachment(image, image.reference, ())])
        return self._worker.call(lambda model: Encoding(model, picture, adapter).finish().float().cpu().numpy())

    def stats(self) -> Stats:
        runner = self._worker.runner
        return Stats(**asdict(runner.totals), waiting=self._worker.waiting, cache_bytes=runner.cache_bytes)

    def clear_cache(self) -> None:
        """Forget everything that came from a request. The system prompt's state stays."""
        self._worker.clear_cache()

    def close(self) -> None:
        """Free the model. Requests that still wait fail."""
        worker, self._open_worker = self._open_worker, None
        if worker:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _worker(self) -> Worker:
        if (worker := self._open_worker) is None:
            raise OnelookError("the engine is closed")
        return worker

    def _adapter(self, request: Request) -> AdapterKey | None:
        modality: AdapterKey = "multimodal" if request.images else "text"
        return modality if self._checkpoint.adapter_for(modality) else None

    def _read(self, images: Sequence[Attachment]) -> list[Picture]:
        pictures = []
        for attachment in images:
            with at(*attachment.loc):
                if self._reader is None:
                    raise RequestError(f"{self.info.model} is a text-only model and cannot see a screenshot")
                pictures.append(self._reader.read(attachment.image))
        return pictures

    def _respond(
        self, request: Request, pictures: list[Picture], adapter: AdapterKey | None, tally: Tally
    ) -> Plan[Response]:
        if self._recipe is None:
            raise missing_recipe(self.info.model)
        probabilities = yield from self._recipe.plan(request, pictures)
        return Response(
            model=self._checkpoint.adapters[adapter].name if adapter else self.info.model,
            answers={name: answer(asked, probabilities[name].tolist()) for name, asked in request.questions.items()},
            usage=Usage(
                input_tokens=tally.input_tokens,
                x_computed_tokens=tally.computed_tokens,
                x_cached_tokens=tally.cached_tokens,
            ),
            x_images=[ImageSize(width=picture.pixels.shape[1], height=len(picture.pixels)) for picture in pictures],
            x_seconds=tally.seconds,
        )


def missing_recipe(model: str) -> SetupError:
    return SetupError(f"nothing says which prompt {model} was trained on: pass --recipe ({', '.join(NAMES)})")
