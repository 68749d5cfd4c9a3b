"""`Engine`, which turns requests into jobs. It inherits `decide` and `decide_async` from `protocol/decider.py`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.engine.generation import Emit, Generation, TextGenerator
from onelook.engine.info import Info, Stats
from onelook.engine.jobs import Job, JobStats, Opened
from onelook.engine.threads import EngineFuture, check_not_forked
from onelook.engine.vision_pass import VisionPass
from onelook.engine.worker import Worker
from onelook.prompt.images import ImageReader, Picture
from onelook.prompt.prompts import Plan
from onelook.prompt.recipes import NAMES
from onelook.prompt.recipes.recipe import Recipe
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
        reader: ImageReader | None,
        recipe: Recipe | None,
        generator: TextGenerator,
    ) -> None:
        self.info = info
        self._checkpoint, self._reader, self._recipe, self._generator = checkpoint, reader, recipe, generator
        self._open_worker: Worker | None = worker
        self._stop_when_dropped = weakref.finalize(self, worker.stop_soon)  # each job keeps the engine alive
        self.base_model = generator.model
        """The name of the weights that generate."""

    def submit(
        self, request: Request, progress: Callable[[float], None] | None = None, *, tenant: str = ""
    ) -> EngineFuture[Response]:
        """Queue a request and return at once. A fault in the request arrives through the future.

        Cancelling the future stops the work, but what is finished stays cached. `progress` is called on one of the
        engine's threads, from 0 to 1. Only requests of the same `tenant` share cached or running work.
        """

        def open_request(stats: JobStats) -> Opened[Response]:
            adapter = self._adapter("multimodal" if request.images else "text")
            pictures = self._open(request.images, request.max_pixels)
            return Opened(adapter, pictures, self._respond(request, pictures, adapter, stats))

        return self._worker.submit(Job(request, open_request, tenant, progress))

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
        top_k: int = 0,
        min_p: float = 0,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        repetition_penalty: float = 1,
        seed: int | None = None,
        stop: str | list[str] | None = None,
    ) -> Generation:
        """Start the base model on a user's turn or on OpenAI's messages. `docs/generation.md` has each argument."""
        sampling = Sampling.parse(
            {
                "max_tokens": max_tokens,
                "temperature": temperature,
                "top_p": top_p,
                "top_k": top_k,
                "min_p": min_p,
                "presence_penalty": presence_penalty,
                "frequency_penalty": frequency_penalty,
                "repetition_penalty": repetition_penalty,
                "seed": seed,
                "stop": stop,
            }
        )
        chat = build_chat(prompt, sampling, images, system=system, think=think, raw=raw)
        return Generation(lambda emit: self.submit_chat(chat, emit))

    def submit_chat(self, chat: Chat, emit: Emit | None = None, *, tenant: str = "") -> EngineFuture[Completion]:
        """As `submit`, for a generation. `emit` is called on the model's thread with each piece of text."""

        def open_chat(stats: JobStats) -> Opened[Completion]:
            pictures = self._open(chat.images)
            return Opened(None, pictures, self._generator.plan(chat, pictures, stats, emit or (lambda _: None)))

        return self._worker.submit(Job(chat, open_chat, tenant))

    def image_features(self, image: Image) -> NDArray[np.float32]:
        """What a decision sees of an image: one embedding for each of its tokens."""
        worker, adapter = self._worker, self._adapter("multimodal")
        (picture,) = self._open([Attachment(image, image.reference, ())])
        picture.decode()

        def encode() -> NDArray[np.float32]:
            self._checkpoint.check_unchanged()
            features = VisionPass(worker.runner.model, picture, adapter).finish().float().cpu().numpy()
            self._checkpoint.check_unchanged()
            return features

        return worker.call(encode).result()

    def stats(self) -> Stats:
        runner, admission = self._worker.runner, self._worker.admission
        jobs = admission.jobs()
        return Stats(
            **asdict(runner.stats),
            waiting=len(jobs),
            preparing=sum(not job.future.accepted.done() for job in jobs),
            waiting_bytes=admission.nbytes,
            cache_bytes=runner.cache_bytes,
        )

    @property
    def failure(self) -> str | None:
        """Why this engine can answer no more, as when its checkpoint was overwritten. None while it can."""
        try:
            self._checkpoint.check_unchanged()
        except OnelookError as error:
            return str(error)
        return "the engine is closed" if self._open_worker is None else None

    def clear_cache(self) -> None:
        """Forget everything that came from a request. The system prompt's state stays."""
        worker = self._worker
        worker.call(worker.runner.clear_cache).result()

    def close(self) -> None:
        """Free the model. Requests that still wait fail."""
        worker, self._open_worker = self._open_worker, None
        self._stop_when_dropped.detach()
        if worker:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _worker(self) -> Worker:
        check_not_forked()
        if (worker := self._open_worker) is None:
            raise OnelookError("the engine is closed")
        return worker

    def _adapter(self, key: AdapterKey) -> AdapterKey | None:
        return key if self._checkpoint.adapter_for(key) else None

    def _open(self, images: Sequence[Attachment], max_pixels: int | None = None) -> list[Picture]:
        """Read the images' headers. Their pixels are decoded later."""
        pictures = []
        for attachment in images:
            with at(*attachment.loc):
                if self._reader is None:
                    raise RequestError(f"{self.info.model} is a text-only model and cannot see a screenshot")
                pictures.append(self._reader.open(attachment.image, max_pixels))
        return pictures

    def _respond(
        self, request: Request, pictures: list[Picture], adapter: AdapterKey | None, stats: JobStats
    ) -> Plan[Response]:
        if self._recipe is None:
            raise missing_recipe(self.info.model)
        probabilities = yield from self._recipe.plan(request, pictures)
        return Response(
            model=self._checkpoint.adapters[adapter].name if adapter else self.info.model,
            answers={name: answer(asked, probabilities[name].tolist()) for name, asked in request.questions.items()},
            usage=Usage(
                input_tokens=stats.input_tokens,
                x_computed_tokens=stats.computed_tokens,
                x_cached_tokens=stats.cached_tokens,
            ),
            x_images=[ImageSize(width=picture.size[1], height=picture.size[0]) for picture in pictures],
            x_seconds=stats.seconds,
        )


def missing_recipe(model: str) -> SetupError:
    return SetupError(f"nothing says which prompt {model} was trained on: pass --recipe ({', '.join(NAMES)})")
