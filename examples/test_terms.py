"""A Playwright test that waits for what a person would see, here on a page that is only a picture.

pip install ".[browser]" pytest
playwright install chromium  # unless `chromium` is on the PATH
pytest examples/test_terms.py
"""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import onelook
from onelook.browser import Look
from onelook.demo.page import VIEWPORT, page_html
from onelook.demo.screens import Screen


@pytest.fixture(scope="session")
def engine():
    with onelook.load("demo") as engine:  # or onelook.connect(url), so that all test processes share one model
        yield engine


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(viewport=VIEWPORT)


def test_accepting_the_terms_shows_a_tick(engine, page):
    screen = Screen(seed=7, dark=False, banner=None, dialog=False, switch=False, checkbox=False, progress=0)
    page.set_content(page_html(screen))
    look = Look(engine, page)
    assert look.ask("Are the terms accepted?") < 0.2

    page.get_by_label("Accept the terms").check()
    look.wait_until("Are the terms accepted?", timeout=30)
