"""From a model's name to a running `Engine`."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.fingerprint import fingerprint
from onelook.engine.engine import Engine, Info
from onelook.engine.plain import PlainRunner
from onelook.engine.pools import Pools
from onelook.engine.scheduler import Scheduler
from onelook.engine.slices import Bounds
from onelook.engine.warm_up import warm
from onelook.engine.worker import Runner, Worker
from onelook.model.graphs import GraphedModel
from onelook.model.qwen import Model
from onelook.model.sizes import op_sizes
from onelook.ops.cuda.recorder import Recordable
from onelook.ops.selection import check_choices, select_ops
from onelook.prompt import recipes
from onelook.prompt.images import ImageReader
from onelook.prompt.prompts import Prompter
from onelook.protocol.errors import SetupError
from onelook.protocol.limits import DEFAULT_MAX_PIXELS, MAX_PROMPT_TOKENS, MAX_REQUEST_TOKENS

CACHE_SIZE = 512 * 2**20
SLICE_TOKENS = 2048
SHARED_CPU_SLICE_TOKENS = 512
"""Where requests queue, short slices let a short one in sooner. A GPU is fast enough without them."""
SLICE_DEPTH = 8
SLICE_STATE_BYTES = 600 * 2**20
"""For the states that one pass may add: a dozen of the 4B's."""


def load(
    model: str | Path | None = None,
    *,
    adapter: str | Path | None = None,
    recipe: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    threads: int | None = None,
    reference: bool = False,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    max_prompt_tokens: int = MAX_PROMPT_TOKENS,
    max_request_tokens: int = MAX_REQUEST_TOKENS,
    cache_size: int | None = None,
    slice_tokens: int | None = None,
    max_waiting: int | None = None,
    warm_up: bool = True,
) -> Engine:
    """Load a model by name, Hub id or folder: Cua-S1 by default. `docs/python.md` describes each argument."""
    check_choices(device, dtype)
    _check_at_least(0, max_pixels=max_pixels, cache_size=cache_size)
    _check_at_least(1, threads=threads, slice_tokens=slice_tokens, max_waiting=max_waiting)
    _check_at_least(1, max_prompt_tokens=max_prompt_tokens, max_request_tokens=max_request_tokens)
    if recipe is not None:
        recipes.check_name(recipe)
    checkpoint = open_checkpoint(model, adapter)
    config, preprocessing = checkpoint.config, checkpoint.preprocessing
    reader = ImageReader(config.vision, preprocessing, max_pixels) if config.vision and preprocessing else None

    def start() -> tuple[Runner, Info]:
        parameters = sum(math.prod(view.shape) for view in checkpoint.weights.values())
        stored = sum(view.nbytes for view in checkpoint.weights.values())
        sizes = op_sizes(config)
        ops = select_ops(device, dtype, threads=threads, reference=reference, parameters=parameters, sizes=sizes)
        if ops.device.type == "cpu":
            checkpoint.check_memory(1.2 if dtype == "int8" else min(ops.dtype.itemsize, stored / parameters))
        built = GraphedModel(checkpoint, ops) if isinstance(ops, Recordable) else Model(checkpoint, ops)
        if warm_up:
            built.pack()
            warm(built, max(checkpoint.adapters, key=len, default=None))
        tokens = slice_tokens or (SHARED_CPU_SLICE_TOKENS if max_waiting and ops.device.type == "cpu" else SLICE_TOKENS)
        capacity = CACHE_SIZE if cache_size is None else cache_size
        runner = PlainRunner(built, tokens) if reference else _scheduler(built, tokens, capacity)
        return runner, Info(
            model=checkpoint.name,
            names=tuple(adapter.name for adapter in checkpoint.adapters.values()) or (checkpoint.name,),
            notice=checkpoint.notice,
            recipe=recipe or checkpoint.recipe,
            device=str(ops.device),
            dtype=ops.precision,
            threads=torch.get_num_threads(),
            sees_images=reader is not None and list(checkpoint.adapters) != ["text"],
            reference=reference,
            fingerprint=fingerprint(checkpoint, recipe or checkpoint.recipe, ops.precision, reader and reader.most),
        )

    # The model is built on the thread that will run it: a second team of OpenMP threads would slow the first.
    thread = ThreadPoolExecutor(1, thread_name_prefix="onelook", initializer=torch.set_grad_enabled, initargs=(False,))
    starting = thread.submit(start)
    prompter = Prompter(checkpoint.tokenizer(), config, max_prompt_tokens)
    try:
        runner, info = starting.result()
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise SetupError(f"{checkpoint.name} does not fit in the memory that is free on this device") from error
    return Engine(checkpoint, info, Worker(thread, runner, max_waiting), prompter, reader, max_request_tokens)


def _scheduler(model: Model, slice_tokens: int, cache_size: int) -> Scheduler:
    pools = Pools(model.new_state())
    slot_bytes, row_bytes = max(1, pools.state.slot_bytes), max(1, pools.state.row_bytes)
    bounds = Bounds(slice_tokens, min(256, max(8, SLICE_STATE_BYTES // slot_bytes)), SLICE_DEPTH)
    if model.ops.device.type == "cpu":  # pages cost nothing until they are touched, and growing would copy
        spare = min(cache_size, 2**31)
        pools.reserve(
            2 * bounds.slots + min(2**16, spare // slot_bytes), MAX_PROMPT_TOKENS + min(2**20, spare // row_bytes)
        )
    return Scheduler(model, pools, bounds, cache_size)


def _check_at_least(least: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and (not isinstance(value, int) or value < least):
            raise SetupError(f"{name} must be a whole number of at least {least}, not {value!r}")
