"""`onelook mcp`."""

import threading
from concurrent.futures import Future
from importlib.util import find_spec
from typing import TYPE_CHECKING

import onelook
from onelook.cli.options import AllowFolderFlag, KeyFlag, ModelOptions, UrlFlag, with_model_options
from onelook.cli.remote import refuse_model_options
from onelook.cli.terminal import say
from onelook.protocol.errors import SetupError

if TYPE_CHECKING:
    from onelook.protocol.decider import Decider


@with_model_options
def mcp(
    options: ModelOptions, allow_folder: AllowFolderFlag = None, url: UrlFlag = None, api_key: KeyFlag = None
) -> None:
    """Offer the model as a Model Context Protocol tool, over standard input and output."""
    if find_spec("mcp") is None:
        raise SetupError('this command needs the MCP SDK: in your clone of onelook, pip install ".[mcp]"')
    from onelook.mcp import create_server

    loading: Future[Decider] = Future()
    loading.set_running_or_notify_cancel()  # Otherwise one cancelled call would cancel the load for all.
    if url is None:
        threading.Thread(target=_load, args=(options, loading), name="onelook-load", daemon=True).start()
    else:
        refuse_model_options(options)
        loading.set_result(onelook.connect(url, api_key))
    create_server(loading, allow_folder or []).run("stdio")


def _load(options: ModelOptions, loading: Future[Decider]) -> None:
    """A failure becomes the answer to every call, where the user sees it. Few hosts show a server's stderr."""
    try:
        loading.set_result(options.load())
    except Exception as error:
        say(f"error: {error}")
        loading.set_exception(SetupError(f"the model did not load: {error}"))
