"""Find, check and map configs, weights and adapters. Nothing here imports torch until a tensor is asked for."""

from onelook.checkpoint.adapter import Adapter, Lora, Modality
from onelook.checkpoint.checkpoint import Checkpoint, open_checkpoint
from onelook.checkpoint.config import Config, TextConfig, VisionConfig
from onelook.checkpoint.faults import Faults
from onelook.checkpoint.preprocessing import Preprocessing
from onelook.checkpoint.tensor_file import TensorView

__all__ = [
    "Adapter",
    "Checkpoint",
    "Config",
    "Faults",
    "Lora",
    "Modality",
    "Preprocessing",
    "TensorView",
    "TextConfig",
    "VisionConfig",
    "open_checkpoint",
]
