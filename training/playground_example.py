"""Redraw the screens and questions that the playground opens with: python training/playground_example.py"""

import json
from pathlib import Path

from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen

STATIC = Path(__file__).parent.parent / "src/onelook/server/static"
SCREENS = [
    Screen(4, dark=False, banner="warning", dialog=False, switch=False, checkbox=True, progress=2),
    Screen(3, dark=True, banner="error", dialog=True, switch=True, checkbox=True, progress=1),
    Screen(8, dark=False, banner=None, dialog=False, switch=True, checkbox=False, progress=0),
    Screen(1, dark=True, banner="success", dialog=False, switch=True, checkbox=True, progress=3),
]


def main() -> None:
    names = [f"screen-{number}.png" for number in range(1, len(SCREENS) + 1)]
    for name, screen in zip(names, SCREENS, strict=True):
        screen.draw().save(STATIC / name, optimize=True)
    questions = [topic.question() for topic in TOPICS if topic.name in ("next", "dialog", "terms", "upload")]
    (STATIC / "example.json").write_text(json.dumps({"screens": names, "questions": questions}, indent=2) + "\n")


if __name__ == "__main__":
    main()
