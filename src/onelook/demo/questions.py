"""Everything that the demo model can be asked: seven topics, each with its wordings, its options and its truth."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from onelook.demo.screens import BANNERS, Screen
from onelook.protocol.answers import Answer, ChoiceAnswer, NoulAnswer

YES_NO = ("Yes", "No")


@dataclass(frozen=True)
class Topic:
    name: str
    type: Literal["choice", "score", "noul"]
    wordings: tuple[str, ...]
    labels: tuple[str, ...]
    right: Callable[[Screen], int]
    """Which of the labels is true of a screen."""

    def truth(self, screen: Screen) -> str:
        return self.labels[self.right(screen)]

    def question(self) -> dict[str, Any]:
        """The topic in its first wording, as a question of /v1/systemone."""
        criteria = {"choice": dict.fromkeys(self.labels), "score": list(self.labels)}.get(self.type)
        return {"type": self.type, "instructions": self.wordings[0]} | ({"criteria": criteria} if criteria else {})

    def likeliest(self, answer: Answer) -> tuple[str, float]:
        """The label that an answer to this topic favours, and its probability."""
        if isinstance(answer, ChoiceAnswer):
            return answer.choice, answer.probabilities[answer.choice]
        shares = [answer.noul, 1 - answer.noul] if isinstance(answer, NoulAnswer) else answer.probabilities.values()
        return max(zip(self.labels, shares, strict=True), key=lambda pair: pair[1])


def _next_step(screen: Screen) -> int:
    """The first thing that still stands between this screen and a finished upload."""
    return [screen.dialog, not screen.checkbox, not screen.switch, screen.progress < 3, True].index(True)


TOPICS = (
    Topic(
        "next",
        "choice",
        ("What is the next step?", "What should I do next?", "Finish the upload.", "Choose the next action."),
        ("Close the dialog", "Accept the terms", "Turn on sync", "Wait", "Finish"),
        _next_step,
    ),
    Topic(
        "banner",
        "choice",
        ("What kind of banner is shown?", "Which banner is on the screen?", "What does the banner report?"),
        (*(kind.capitalize() for kind in BANNERS), "No banner"),
        lambda screen: [*BANNERS, None].index(screen.banner),
    ),
    Topic(
        "theme",
        "choice",
        ("Which theme is in use?", "Is the theme light or dark?", "What is the colour scheme?"),
        ("Light", "Dark"),
        lambda screen: int(screen.dark),
    ),
    Topic(
        "dialog",
        "noul",
        ("Is a dialog open?", "Is there a dialog on the screen?", "Does a popup cover the window?"),
        YES_NO,
        lambda screen: int(not screen.dialog),
    ),
    Topic(
        "sync",
        "noul",
        ("Is sync turned on?", "Is the switch on?", "Is the sync toggle enabled?"),
        YES_NO,
        lambda screen: int(not screen.switch),
    ),
    Topic(
        "terms",
        "noul",
        ("Are the terms accepted?", "Is the checkbox ticked?", "Is the box checked?"),
        YES_NO,
        lambda screen: int(not screen.checkbox),
    ),
    Topic(
        "upload",
        "score",
        ("How far along is the upload?", "How full is the progress bar?", "Rate the progress."),
        ("Not started", "Under half", "Over half", "Done"),
        lambda screen: screen.progress,
    ),
)
