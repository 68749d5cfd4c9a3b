"""The requests and prompts that both onelook and the reference are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onelook.checkpoint import Checkpoint
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from onelook.protocol.chat import Chat, Sampling, build_chat
from onelook.protocol.errors import RequestError
from onelook.protocol.image import Image
from onelook.protocol.questions import Choice, Noul
from onelook.protocol.request import Request, build_request

_CODE = "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if"
_LOG = "".join(
    f"09:{minute:02} copied folder {minute * 7 % 31}, {minute * 37 % 90 + 3} files\n" for minute in range(32)
)


@dataclass(frozen=True)
class Cases:
    decisions: Mapping[str, Request]
    generations: Mapping[str, Chat]


def built_in(checkpoint: Checkpoint, can_decide: bool, tokens: int) -> Cases:
    """The built-in cases that this model can take. They are small, since the float32 reference runs on the CPU."""
    screen, greedy = Screen.random(7).draw(), Sampling(max_tokens=tokens or None)
    decisions = {
        "text": build_request(
            "Dialog: „Änderungen speichern?“ (report.txt, 12 KB). Buttons: Save, Discard, 取消",
            {
                "next": Choice(instructions="Keep the changes", criteria=dict.fromkeys(["Save", "Discard", "取消"])),
                "blocked": Noul(instructions="Is a dialog open?"),
            },
        ),
        "screenshot": build_request(
            Image(screen), {x.name: x.question() for x in {t.type: t for t in TOPICS}.values()}
        ),
    }
    generations = {
        "short": build_chat("The largest planet is", greedy, raw=True),
        "code": build_chat(_CODE, greedy, raw=True),
        "long": build_chat(f"{_LOG}\nSum up this log.", greedy, system="You read backup logs."),
    }
    if checkpoint.config.vision:  # This size is no multiple of 32, so the image has to be resampled.
        generations["image"] = build_chat("Describe this screen.", greedy, [Image(screen.resize((500, 300)))])
    return Cases(
        {name: request for name, request in decisions.items() if can_decide and _takes(checkpoint, request)},
        generations if tokens else {},
    )


def given(requests: Mapping[str, Request], prompts: Sequence[str], tokens: int) -> Cases:
    greedy = Sampling(max_tokens=tokens or None)
    return Cases(requests, {f"prompt {n}": build_chat(text, greedy) for n, text in enumerate(prompts, 1) if tokens})


def _takes(checkpoint: Checkpoint, request: Request) -> bool:
    try:
        checkpoint.adapter_for("multimodal" if request.images else "text")
    except RequestError:
        return False
    return True
