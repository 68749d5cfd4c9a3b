"""A look, decide, act loop through the official SDK. Only the base URL says that onelook answers.

    pip install typesafe-sdk
    onelook serve --model demo
    python examples/agent_loop.py [http://127.0.0.1:8000]

The "application" is one of the demo's drawn screens. A real agent captures the display and clicks instead.
"""

import os
import sys
from dataclasses import replace

from typesafe_sdk import Choice, Image, Noul, TypeSafeClient

from onelook.demo.screens import Screen

ACTIONS = {
    "Close the dialog": lambda screen: replace(screen, dialog=False),
    "Accept the terms": lambda screen: replace(screen, checkbox=True),
    "Turn on sync": lambda screen: replace(screen, switch=True),
    "Wait": lambda screen: replace(screen, progress=min(screen.progress + 1, 3)),
}
QUESTIONS = {
    "next": Choice(instructions="Finish the upload.", criteria=dict.fromkeys([*ACTIONS, "Finish"])),
    "blocked": Noul(instructions="Is a dialog open?"),
}


def main(url: str = "http://127.0.0.1:8000") -> None:
    screen = Screen(seed=7, dark=False, banner=None, dialog=True, switch=False, checkbox=False, progress=1)
    key = os.environ.get("ONELOOK_API_KEY", "unused")
    # The SDK gives up after 10 s by default, and a large model on a CPU can take longer.
    with TypeSafeClient(base_url=url, api_key=key, timeout=120) as client:
        for _ in range(10):
            response = client.system_one(state=Image.from_pil(screen.draw(), "png"), questions=QUESTIONS)
            step, blocked = response.choices["next"], response.nouls["blocked"].noul
            print(f"{step.choice:<18} confidence {step.confidence:.2f}  dialog open {blocked:.2f}")
            if step.choice == "Finish":
                return
            screen = ACTIONS[step.choice](screen)
    sys.exit("Gave up after 10 steps.")


if __name__ == "__main__":
    main(*sys.argv[1:])
