"""The body of `/v1/chat/completions`. A parameter that would change the reply is honoured or refused, never ignored."""

from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, WithJsonSchema

from onelook.protocol.chat import Chat, Sampling, Temperature, TokenCount, build_chat
from onelook.protocol.errors import RequestError
from onelook.protocol.lifting import refuse_unknown_images
from onelook.protocol.schema import Schema

_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "continue_final_message": [False],
    "echo": [False],
    "enable_search": [False],
    "functions": [[]],
    "ignore_eos": [False],
    "include_stop_str_in_output": [False],
    "incremental_output": [True],
    "length_penalty": [1],
    "logit_bias": [{}],
    "logprobs": [False],
    "min_tokens": [0],
    "modalities": [["text"]],
    "n": [1],
    "reasoning_effort": ["none", "minimal"],
    "response_format": [{"type": "text"}],
    "result_format": ["message"],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "store": [False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "typical_p": [1],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}
"""Parameters that are not implemented, with the values that ask for what happens anyway. Clients often send them."""
_HINTS = (
    "cache_prompt",
    "keep_alive",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "provider",
    "safety_identifier",
    "service_tier",
    "user",
    "vl_high_resolution_images",
)
"""Labels, and advice to other vendors' servers. No value of these changes anything here."""
_EXAMPLE = {"messages": [{"role": "user", "content": "Name this report in three words."}], "max_tokens": 16}


class StreamOptions(Schema):
    include_usage: StrictBool = False
    include_obfuscation: StrictBool = Field(default=False, description="Accepted, but events are never padded.")


class TemplateOptions(Schema):
    enable_thinking: StrictBool | None = None


class ChatRequest(Sampling, json_schema_extra={"examples": [_EXAMPLE]}):
    """A message's content is text, or `text` and `image_url` parts. An image's URL is a data URL."""

    model: str | None = Field(None, description="Any name. The response names the weights that answered.")
    messages: Annotated[list[Any], WithJsonSchema({"type": "array", "items": {"type": "object"}})]
    max_completion_tokens: TokenCount | None = Field(None, description="The newer name of `max_tokens`.")
    temperature: Temperature = 1
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()
    enable_thinking: StrictBool | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        refuse_unknown_images(body, cls.model_fields)
        given = {name: value for name, value in body.items() if value is not None and name not in _HINTS}
        for name, value in given.items():
            if name not in cls.model_fields and value not in _NEUTRAL_VALUES.get(name, []):
                raise RequestError("is not supported", (name,))
        return cls.parse({name: value for name, value in given.items() if name in cls.model_fields})

    def chat(self) -> Chat:
        most = _either(self.max_tokens, self.max_completion_tokens, "max_tokens", "max_completion_tokens")
        in_template = self.chat_template_kwargs.enable_thinking
        think = _either(self.enable_thinking, in_template, "enable_thinking", "chat_template_kwargs.enable_thinking")
        sampling = Sampling.parse(self.model_dump(include=set(Sampling.model_fields)) | {"max_tokens": most})
        return build_chat(self.messages, sampling, think=bool(think))


def _either(value: int | None, other: int | None, name: str, other_name: str) -> int | None:
    """The value of a parameter that clients know by two names."""
    if None not in (value, other) and value != other:
        raise RequestError(f"differs from {other_name}: send one of them", (name,))
    return other if value is None else value
