"""How fast the engine is on this machine, measured at start-up, and what that means for a client's timeout."""

import math
import random
import time
from typing import TYPE_CHECKING

import PIL.Image

from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.image import Image
from onelook.protocol.questions import Choice

if TYPE_CHECKING:
    from onelook.engine.engine import Engine

_TYPICAL_TOKENS = 1500  # 1,000 for a screenshot of 1280 by 800, and the rest for eight short questions
_SDK_TIMEOUT = 10  # the official SDK's default, in seconds
_PROBE_SIZE = (448, 288)
_PROBES, _PROBE_SECONDS = 3, 1.0


def report_speed(engine: Engine) -> str:
    """Measure the engine, and say what was found or why nothing could be."""
    try:
        return describe_speed(measure_speed(engine))
    except RequestError as error:
        return f"The speed is not measured, since the limits refuse even a small request: {error.message}"
    except SetupError as error:
        return f"warning: decisions will be refused, since {error}"


def measure_speed(engine: Engine) -> float:
    """Tokens a second on a request about a sixth of the typical size. A fast machine reports its best of three."""
    started, speeds = time.perf_counter(), list[float]()
    while len(speeds) < _PROBES and time.perf_counter() - started < _PROBE_SECONDS:
        speeds.append(_probe(engine, len(speeds)))
    engine.clear_cache()
    return max(speeds)


def _probe(engine: Engine, seed: int) -> float:
    noise = random.Random(seed).randbytes(math.prod(_PROBE_SIZE))
    state = Image(PIL.Image.frombytes("L", _PROBE_SIZE, noise)) if engine.info.sees_images else noise[:64].hex()
    question = Choice(instructions="Close the dialog", criteria={"Save": None, "Cancel": None})
    started = time.perf_counter()
    response = engine.decide(state, {"probe": question})
    return max(1, response.usage.x_computed_tokens) / (time.perf_counter() - started)


def describe_speed(tokens_a_second: float) -> str:
    seconds = _TYPICAL_TOKENS / tokens_a_second
    text = (
        f"Measured {tokens_a_second:,.0f} tokens a second: about {seconds:.{2 if seconds < 1 else 1}f} s for "
        f"{_TYPICAL_TOKENS:,} tokens, such as a new 1280×800 screenshot with eight questions."
    )
    if seconds < _SDK_TIMEOUT / 2:
        return text
    timeout = 30 * math.ceil(4 * seconds / 30)  # room for a larger screen, or a few requests ahead in the queue
    return f"{text}\nThe official SDK waits {_SDK_TIMEOUT} s by default. Here, use TypeSafeClient(timeout={timeout})."
