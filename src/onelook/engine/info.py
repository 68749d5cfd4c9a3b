"""What an engine tells of itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onelook.protocol.calibration import Calibration


@dataclass(frozen=True)
class Info:
    """Which weights answer, where and how. `names` are the models that a response can name."""

    model: str
    names: tuple[str, ...]
    notice: str | None
    recipe: str | None
    device: str
    dtype: str
    threads: int
    sees_images: bool
    reference: bool = False
    kernels: str = ""
    """A short name for the kernels in use."""
    graphs: tuple[str, ...] = ()
    """The parts of the model that run as CUDA graphs."""
    fallbacks: tuple[str, ...] = ()
    """Each thing that runs on a slower path than this device should allow, with the reason."""
    fingerprint: str = ""
    """A hash of all that decides an answer."""
    model_fingerprint: str = ""
    """A hash of the model and its recipe alone, to which a calibration is tied."""
    calibration: Calibration | None = field(default=None, repr=False)
    """The calibration in force: the user's file, or else the model's own."""
    known_fingerprints: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Each fingerprint under which this model and its settings may have stored answers, with its precision."""

    def __str__(self) -> str:
        adapters = " and ".join(name.rpartition(":")[2] for name in self.names)
        adapters = f" ({adapters})" if len(self.names) > 1 else ""
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.device == "cpu" else ""
        line = f"{self.model}{adapters} on {self.device}{threads}, in {self.dtype}" + ", plain path" * self.reference
        return f"{line}\n{self.notice}" if self.notice else line


@dataclass(frozen=True)
class Stats:
    """Totals since the model was loaded, and the present state of the queue and the cache."""

    passes: int
    tokens_computed: int
    images_encoded: int
    rows_projected: int
    waiting: int
    """Requests in any stage, from `submit` to their answer."""
    cache_bytes: int
    preparing: int = 0
    """Of those that wait, the ones whose images or first prompts are not ready yet."""
    waiting_bytes: int = 0
