"""Find, check and map configs, weights and adapters. Nothing here imports torch until a tensor is asked for."""

from onelook.checkpoint.adapter import Adapter, AdapterKey, StoredLora
from onelook.checkpoint.checkpoint import Checkpoint
from onelook.checkpoint.config import Config, TextConfig, VisionConfig
from onelook.checkpoint.faults import BrokenCheckpointError
from onelook.checkpoint.opening import open_checkpoint
from onelook.checkpoint.preprocessing import Preprocessing
from onelook.checkpoint.tensor_file import TensorView

__all__ = [
    "Adapter",
    "AdapterKey",
    "BrokenCheckpointError",
    "Checkpoint",
    "Config",
    "Preprocessing",
    "StoredLora",
    "TensorView",
    "TextConfig",
    "VisionConfig",
    "open_checkpoint",
]
