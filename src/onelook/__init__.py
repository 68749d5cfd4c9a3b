"""One forward pass answers every question about a screenshot."""

from importlib import import_module
from typing import TYPE_CHECKING

from onelook.protocol.errors import (
    CheckpointError,
    ModelError,
    OnelookError,
    OverloadedError,
    RequestError,
    SetupError,
)

if TYPE_CHECKING:
    from onelook.batches.run import batch
    from onelook.client import Client, connect
    from onelook.engine.engine import Engine
    from onelook.engine.generation import Generation
    from onelook.engine.loading import load
    from onelook.measure.calibration import calibrate
    from onelook.measure.comparison import compare
    from onelook.measure.evaluation import evaluate
    from onelook.protocol.answers import Response
    from onelook.protocol.chat import Completion
    from onelook.protocol.image import Image
    from onelook.protocol.questions import Choice, CuaForm, CuaOption, Noul, Score

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "Choice",
    "Client",
    "Completion",
    "CuaForm",
    "CuaOption",
    "Engine",
    "Generation",
    "Image",
    "ModelError",
    "Noul",
    "OnelookError",
    "OverloadedError",
    "RequestError",
    "Response",
    "Score",
    "SetupError",
    "batch",
    "calibrate",
    "compare",
    "connect",
    "evaluate",
    "load",
]

# Imported on first use, so that `import onelook` costs neither PyTorch nor pydantic.
_HOMES = {
    "Choice": "protocol.questions",
    "Client": "client",
    "Completion": "protocol.chat",
    "CuaForm": "protocol.questions",
    "CuaOption": "protocol.questions",
    "Engine": "engine.engine",
    "Generation": "engine.generation",
    "Image": "protocol.image",
    "Noul": "protocol.questions",
    "Response": "protocol.answers",
    "Score": "protocol.questions",
    "batch": "batches.run",
    "calibrate": "measure.calibration",
    "compare": "measure.comparison",
    "connect": "client",
    "evaluate": "measure.evaluation",
    "load": "engine.loading",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'onelook' has no attribute {name!r}")
    return getattr(import_module(f"onelook.{_HOMES[name]}"), name)
