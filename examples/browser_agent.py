"""An agent that finishes an upload in a real browser, from a random starting screen.

    pip install ".[browser]"
    playwright install chromium  # unless `chromium` is on the PATH
    python examples/browser_agent.py [SEED]

For your own site, use `onelook.load()` and `page.goto`, and leave out `roles=False`.
"""

import random
import shutil
import sys

from playwright.sync_api import sync_playwright

import onelook
from onelook.browser import Look
from onelook.demo.page import VIEWPORT, page_html
from onelook.demo.screens import Screen


def finish_upload(engine, page) -> None:
    look = Look(engine, page, roles=False)  # the demo model knows its options only as bare labels
    for _ in range(20):
        step = look.choose("Finish the upload.", others=["Wait", "Finish"])
        print(f"{step.label:<18} {step.probability:.2f}")
        if step.label == "Finish":
            return
        if step.label == "Wait":
            page.wait_for_timeout(300)
        else:
            step.locator.click()
    sys.exit("Gave up after 20 steps.")


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] else random.randrange(10**6)
    print(f"Screen {seed}")
    with onelook.load("demo") as engine, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(viewport=VIEWPORT)
        page.set_content(page_html(Screen.random(seed)))
        finish_upload(engine, page)
