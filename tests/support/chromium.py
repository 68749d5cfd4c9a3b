"""The system's Chromium, headless and without traffic of its own."""

import shutil

import pytest

_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

needs_chromium = pytest.mark.skipif(_PATH is None, reason="no Chromium on the PATH")


def launch(playwright):
    return playwright.chromium.launch(executable_path=_PATH, args=_FLAGS)
