"""Text from the base model, a token at a time, as a plan that the scheduler runs beside decisions."""

import time
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Self

from onelook.checkpoint import Checkpoint
from onelook.engine.jobs import JobStats
from onelook.engine.threads import EngineFuture
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Decode, Plan, Prefill, Prompter
from onelook.prompt.sampling import Sampler
from onelook.prompt.template import ChatTemplate
from onelook.prompt.transcript import Transcript
from onelook.protocol.answers import Usage
from onelook.protocol.chat import Chat, Completion
from onelook.protocol.limits import DEFAULT_MAX_TOKENS

Emit = Callable[[str], object]


class TextGenerator:
    """Makes the plans of one model's generations."""

    def __init__(self, prompter: Prompter, checkpoint: Checkpoint) -> None:
        self._prompter, self._end_tokens = prompter, checkpoint.stop_token_ids()
        self._template = ChatTemplate(prompter, checkpoint)
        self.model = checkpoint.sources[0].name if checkpoint.adapters else checkpoint.name

    def plan(self, chat: Chat, pictures: Sequence[Picture], stats: JobStats, emit: Emit) -> Plan[Completion]:
        prompt, ends = self._template.prompt(chat, pictures), self._end_tokens
        room = self._prompter.max_tokens - prompt.length + 1  # the last token is never fed back, so it needs no room
        most = min(chat.sampling.max_tokens or DEFAULT_MAX_TOKENS, room)
        sample = Sampler(chat.sampling, prompt.ids)
        transcript = Transcript(self._prompter.tokenizer, chat.sampling.stop)
        (logits,) = yield Prefill(prompt)
        tokens, first_at = [sample(logits)], time.perf_counter()
        while tokens[-1] not in ends:
            if piece := transcript.add(tokens[-1]):
                emit(piece)
            if transcript.stopped or len(tokens) == most:
                break
            (logits,) = yield Decode(tokens[-1])
            tokens.append(sample(logits))
        seconds = time.perf_counter() - first_at
        if piece := transcript.finish():
            emit(piece)
        return Completion(
            model=self.model,
            text=transcript.text,
            token_ids=tokens,
            finish_reason="stop" if transcript.stopped or tokens[-1] in ends else "length",
            usage=Usage(
                input_tokens=prompt.length,
                output_tokens=len(tokens),
                x_computed_tokens=stats.computed_tokens,
                x_cached_tokens=stats.cached_tokens,
            ),
            tokens_per_second=(len(tokens) - 1) / seconds if len(tokens) > 1 else None,
        )


class Generation:
    """Text on its way. Iterate for its pieces, or call `result`. Leaving the loop or a `with` block cancels it."""

    def __init__(self, start: Callable[[Emit], EngineFuture[Completion]]) -> None:
        pieces: SimpleQueue[str | None] = SimpleQueue()
        self._pieces, self._future = pieces, start(pieces.put)
        self._future.add_done_callback(lambda _: pieces.put(None))
        try:
            self._future.accepted.result()  # a request that is refused raises here, not in the middle of a loop
        except BaseException:
            self.cancel()
            raise

    def __iter__(self) -> Iterator[str]:
        with self:
            yield from iter(self._pieces.get, None)
            self._pieces.put(None)  # for whoever iterates next
            if not self._future.cancelled():
                self._future.result()

    def result(self) -> Completion:
        """Wait for the end. After `cancel`, this raises `concurrent.futures.CancelledError`."""
        with self:
            return self._future.result()

    def cancel(self) -> None:
        self._future.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
