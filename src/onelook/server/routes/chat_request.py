"""The body of `/v1/chat/completions`. A parameter that would not be honoured is refused, never ignored."""

from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, StrictInt

from onelook.protocol.chat import Chat, Sampling, Temperature, TokenCount, TopP, build_chat
from onelook.protocol.errors import RequestError
from onelook.protocol.schema import Schema

_WITHOUT_EFFECT: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "n": [1],
    "parallel_tool_calls": [False, True],
    "presence_penalty": [0],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}
"""Values that ask for what happens anyway. Many clients always send them."""
_LABELS = ("metadata", "prompt_cache_key", "safety_identifier", "user")
_EXAMPLE = {"messages": [{"role": "user", "content": "Name this report in three words."}], "max_tokens": 16}


class StreamOptions(Schema):
    include_usage: StrictBool = False


class TemplateOptions(Schema):
    enable_thinking: StrictBool = False


class ChatRequest(Schema, json_schema_extra={"examples": [_EXAMPLE]}):
    """A message's content is text, or `text` and `image_url` parts. An image's URL is a data URL."""

    model: str | None = Field(None, description="Any name. The response names the weights that answered.")
    messages: list[dict[str, Any]]
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = Field(None, description="The older name of `max_completion_tokens`.")
    temperature: Temperature = 1
    top_p: TopP = 1
    seed: StrictInt | None = None
    stop: Annotated[Any, Field(json_schema_extra={"type": ["string", "array"], "items": {"type": "string"}})] = ()
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        given = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
        for name, value in given.items():
            if name not in cls.model_fields and value not in _WITHOUT_EFFECT.get(name, []):
                raise RequestError("is not supported", (name,))
        return cls.parse({name: value for name, value in given.items() if name in cls.model_fields})

    def chat(self) -> Chat:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise RequestError("differs from max_completion_tokens: send one of them", ("max_tokens",))
        most = self.max_completion_tokens or self.max_tokens
        sampling = Sampling(
            max_tokens=most, temperature=self.temperature, top_p=self.top_p, seed=self.seed, stop=self.stop
        )
        return build_chat(self.messages, sampling, think=self.chat_template_kwargs.enable_thinking)
