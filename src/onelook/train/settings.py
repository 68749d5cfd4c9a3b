"""What a user can choose about training. Nothing here imports torch."""

import math
from dataclasses import dataclass

from onelook.protocol.errors import SetupError

RANK, ALPHA = 16, 32.0
"""The default rank and alpha, which are those of Cua-S1's adapters."""


@dataclass(frozen=True)
class Settings:
    """The flags of `onelook train`. `docs/train.md` says more about each."""

    epochs: int = 4
    learning_rate: float = 1e-4
    hold_out: float = 0.2
    """The share of the screenshots that is never trained on, and measures each epoch."""
    freeze_vision: bool = False
    rank: int | None = None
    """`rank` and `alpha` apply to a new adapter. An adapter that is continued keeps its own."""
    alpha: float | None = None
    seed: int = 0
    recompute: bool | None = None
    """Whether all layers run again in the backward pass to save memory, or none. `None` takes as few as will do."""

    def __post_init__(self) -> None:
        for name in ("epochs", "learning_rate", "rank", "alpha"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise SetupError(f"--{name.replace('_', '-')} must be a number above 0, not {value}")
        if not 0 < self.hold_out < 1:
            raise SetupError(f"--hold-out must be a share between 0 and 1, such as 0.2, not {self.hold_out:g}")
        if not 0 <= self.seed < 2**63:
            raise SetupError(f"--seed must be from 0 to {2**63 - 1}, not {self.seed}")
