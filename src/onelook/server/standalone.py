"""One server in this process. It listens at once, says that it is loading, and answers when the model is warm."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from onelook.protocol.errors import SetupError
from onelook.server.app import attach_engine, create_app
from onelook.server.listen import open_port, ready_message, running, url_of
from onelook.server.settings import ServerSettings
from onelook.server.speed import report_speed

if TYPE_CHECKING:
    from onelook.engine.engine import Engine


def serve(
    load: Callable[[], Engine], host: str, port: int, settings: ServerSettings, say: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests that were accepted. A second signal ends it at once."""
    app = create_app(None, settings)
    # A container's first process ignores a signal that it has no handler for, and loading cannot be interrupted.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with open_port(host, port, settings) as listener, ExitStack() as loaded, running(app, listener, settings) as wait:
        engine = loaded.enter_context(load())  # It is closed only after the server has finished its requests.
        say(report_speed(engine))
        tune_interpreter()
        attach_engine(app, engine)
        signal.signal(signal.SIGTERM, _exit_when_drained)
        say(ready_message(url_of(listener)))
        wait()
        raise SetupError("the HTTP server stopped unexpectedly")


def tune_interpreter() -> None:
    """Keep Python itself from stalling requests. Call it once the model has loaded, in a process that only serves."""
    # The model's thread needs the GIL back after every kernel. While another thread parses or tokenizes, it would
    # wait the default 5 ms each time, hundreds of times a pass.
    sys.setswitchinterval(0.0005)
    # A full collection would scan all of PyTorch's objects, so exempt everything that is loaded by now.
    gc.collect()
    gc.freeze()


def _exit_when_drained(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.exit(0)
