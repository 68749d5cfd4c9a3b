"""From a chat to a prompt, by the checkpoint's own template."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from onelook.checkpoint import Checkpoint
from onelook.checkpoint.chat_template import render_chat
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Control, Mark, Part, Prompt, Prompter
from onelook.protocol.chat import Chat, Message
from onelook.protocol.errors import RequestError

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_TURN = Control("<|im_start|>")
_SURROGATES = 0xD800  # the first of Unicode's surrogate code points


class ChatTemplate:
    """Renders chats so that only the template's own text can hold control tokens.

    While the template runs, each character of a message that could begin a control token is replaced by a lone
    surrogate, which no checked text holds. So a control token can neither be typed nor be assembled from two parts.
    """

    def __init__(self, prompter: Prompter, checkpoint: Checkpoint) -> None:
        self._prompter, self._checkpoint = prompter, checkpoint
        names = [token.content for token in prompter.tokenizer.get_added_tokens_decoder().values()]
        self.controls = re.compile(f"({'|'.join(map(re.escape, sorted([IMAGE, *names], key=len, reverse=True)))})")
        self._hide = {ord(char): _SURROGATES + n for n, char in enumerate({name[0] for name in [IMAGE, *names]})}

    def prompt(self, chat: Chat, pictures: Sequence[Picture]) -> Prompt:
        """`pictures` are the chat's images, in order."""
        if chat.raw:
            text = "".join(part for part in chat.messages[0].parts if isinstance(part, str))
            text = text if IMAGE in text else IMAGE * len(pictures) + text
        else:
            text = self._render(chat)
        if (places := text.count(IMAGE)) != len(pictures):
            raise RequestError(f"the prompt has {IMAGE} {places} times, but the number of images is {len(pictures)}")
        parts = list(self._parts(text, iter(pictures)))
        return self._prompter.build(parts if chat.raw else _marked(parts, chat), None)

    def _render(self, chat: Chat) -> str:
        messages = [self._message(message) for message in chat.messages]
        return render_chat(self._checkpoint.chat_template(), messages, chat.think)

    def _message(self, message: Message) -> dict[str, Any]:
        name = {"name": _swap(message.name, self._hide)} if message.name else {}
        return {"role": message.role, "content": self._content(message), **name}

    def _content(self, message: Message) -> str | list[dict[str, Any]]:
        parts = [
            {"type": "text", "text": _swap(part, self._hide)} if isinstance(part, str) else {"type": "image"}
            for part in message.parts
        ]
        return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else list(parts)

    def _parts(self, text: str, pictures: Iterator[Picture]) -> Iterator[Part]:
        show = {hidden: char for char, hidden in self._hide.items()}
        for index, piece in enumerate(self.controls.split(text)):
            if index % 2:
                yield next(pictures) if piece == IMAGE else Control(piece)
            elif piece:
                yield _swap(piece, show)


def _swap(text: str, characters: dict[int, int]) -> str:
    for old, new in characters.items():  # many times quicker than `translate`
        text = text.replace(chr(old), chr(new))
    return text


def _marked(parts: list[Part], chat: Chat) -> list[Part]:
    """Have the cache keep the system turn, for other chats, and all before the reply, for this chat's next turn."""
    turns = [index for index, part in enumerate(parts) if part == _TURN][1:]
    for index in sorted({*turns[-1:], *turns[: chat.messages[0].role == "system"]}, reverse=True):
        parts.insert(index, Mark.SHARED)
    return parts
