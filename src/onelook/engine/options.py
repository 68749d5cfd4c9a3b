"""The options of `onelook.load`. The command line makes its flags from them, so this module imports no PyTorch."""

# ruff: noqa: RUF009 (`_option` makes a dataclass field, not a shared default)

from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path

from onelook.protocol.errors import SetupError
from onelook.protocol.limits import DEFAULT_MAX_PIXELS, MAX_PROMPT_TOKENS, MAX_REQUEST_TOKENS


def _option[T](default: T, help: str, least: int | None = None) -> T:
    """`least` is the smallest value of an option that is a whole number."""
    return field(default=default, metadata={"help": help, "least": least})


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `onelook.load`, which `docs/python.md` describes. `None` takes what suits model and machine."""

    model: str | Path | None = _option(None, "cua-s1 (the default), demo, a Hub id or a folder.")
    _: KW_ONLY
    adapter: str | Path | None = _option(None, "A LoRA adapter's Hub id or folder; none leaves out the model's own.")
    recipe: str | None = _option(None, "The prompt format: cua, stock or onejev.")
    calibration: str | Path | None = _option(None, "A file from `onelook calibrate`, in place of the model's own.")
    device: str = _option("auto", "auto (the default), cpu, cuda, cuda:N or mps.")
    dtype: str = _option("auto", "auto (the default), float32, bfloat16, int16 or int8.")
    threads: int | None = _option(None, "CPU threads. Default: the cores this process may use.", least=1)
    reference: bool = _option(False, "Take the slow, plain path: nothing shared or tuned.")
    max_pixels: int = _option(DEFAULT_MAX_PIXELS, "Scale larger images to this area; 0: the model's limit.", least=0)
    max_prompt_tokens: int = _option(MAX_PROMPT_TOKENS, "Refuse longer prompts. Default: 32768.", least=1)
    max_request_tokens: int = _option(MAX_REQUEST_TOKENS, "Refuse more distinct tokens. Default: 131072.", least=1)
    cache_size: int | None = _option(None, "Memory for cached screenshots; 0: none. Default: up to 512MiB.", least=0)
    slice_tokens: int | None = _option(None, "Most tokens in a pass. When serving on a CPU: 512.", least=1)
    max_waiting: int | None = _option(None, "Refuse a request when this many wait.", least=1)
    max_waiting_bytes: int | None = _option(None, "Memory for requests that wait. When serving: 512MiB.", least=1)
    warm_up: bool = _option(True, "Pack the weights and run each kernel once before the first request.")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, least = getattr(self, option.name), option.metadata["least"]
            if least is None or (value is None and option.default is None):
                continue
            if not isinstance(value, int) or isinstance(value, bool) or value < least:
                raise SetupError(f"{option.name} must be a whole number of at least {least}, not {value!r}")
