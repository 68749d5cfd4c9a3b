"""Questions about a Playwright page. It needs the `browser` extra."""

from importlib.util import find_spec

from onelook.protocol.errors import SetupError

if find_spec("playwright") is None:
    raise SetupError('onelook.browser needs Playwright: in your clone of onelook, pip install ".[browser]"')

from onelook.browser.look import AsyncLook, Look, Step

__all__ = ["AsyncLook", "Look", "Step"]
