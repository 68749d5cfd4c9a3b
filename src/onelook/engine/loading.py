"""From a model's name to a running `Engine`."""

import functools
import inspect
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec

import torch

from onelook.checkpoint import Checkpoint, open_checkpoint
from onelook.checkpoint.fingerprint import fingerprint
from onelook.engine.engine import Engine
from onelook.engine.info import Info
from onelook.engine.options import LoadOptions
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
from onelook.protocol.limits import MAX_PROMPT_TOKENS

P = ParamSpec("P")
Loader = Callable[[LoadOptions], Engine]

CACHE_SIZE = 512 * 2**20
SMALLEST_CACHE_SIZE = 16 * 2**20
SLICE_TOKENS = 2048
SHARED_CPU_SLICE_TOKENS = 512
"""Where requests queue, short slices let a short one in sooner. A GPU is fast enough without them."""
SLICE_DEPTH = 8
SLICE_STATE_BYTES = 600 * 2**20
"""For the states that one pass may add: a dozen of the 4B's."""


def _taking_options(options: Callable[P, LoadOptions]) -> Callable[[Loader], Callable[P, Engine]]:
    """Gives a function of `LoadOptions` their fields as its arguments, for editors and type checkers too."""

    def decorate(loader: Loader) -> Callable[P, Engine]:
        @functools.wraps(loader)
        def call(*arguments: P.args, **named: P.kwargs) -> Engine:
            return loader(options(*arguments, **named))

        call.__signature__ = inspect.signature(options).replace(return_annotation=Engine)  # type: ignore[attr-defined]
        return call

    return decorate


@_taking_options(LoadOptions)
def load(options: LoadOptions) -> Engine:
    """Load a model by name, Hub id or folder: Cua-S1 by default. `docs/python.md` describes each argument."""
    check_choices(options.device, options.dtype)
    if options.recipe is not None:
        recipes.check_name(options.recipe)
    checkpoint = open_checkpoint(options.model, options.adapter)
    config, preprocessing = checkpoint.config, checkpoint.preprocessing
    reader = ImageReader(config.vision, preprocessing, options.max_pixels) if config.vision and preprocessing else None

    def start() -> tuple[Runner, Info]:
        parameters = sum(math.prod(view.shape) for view in checkpoint.weights.values())
        stored = sum(view.nbytes for view in checkpoint.weights.values())
        sizes = op_sizes(config)
        ops = select_ops(
            options.device,
            options.dtype,
            threads=options.threads,
            reference=options.reference,
            parameters=parameters,
            sizes=sizes,
        )
        if ops.device.type == "cpu":
            checkpoint.check_memory(1.2 if options.dtype == "int8" else min(ops.dtype.itemsize, stored / parameters))
        built = GraphedModel(checkpoint, ops) if isinstance(ops, Recordable) else Model(checkpoint, ops)
        if options.warm_up:
            built.pack()
            warm(built, max(checkpoint.adapters, key=len, default=None))
        tokens = options.slice_tokens or (
            SHARED_CPU_SLICE_TOKENS if options.max_waiting and ops.device.type == "cpu" else SLICE_TOKENS
        )
        capacity = _usual_cache_size(checkpoint) if options.cache_size is None else options.cache_size
        runner = PlainRunner(built, tokens) if options.reference else _scheduler(built, tokens, capacity)
        return runner, Info(
            model=checkpoint.name,
            names=tuple(adapter.name for adapter in checkpoint.adapters.values()) or (checkpoint.name,),
            notice=checkpoint.notice,
            recipe=options.recipe or checkpoint.recipe,
            device=str(ops.device),
            dtype=ops.precision,
            threads=torch.get_num_threads(),
            sees_images=reader is not None and list(checkpoint.adapters) != ["text"],
            reference=options.reference,
            fingerprint=fingerprint(
                checkpoint, options.recipe or checkpoint.recipe, ops.precision, reader and reader.most
            ),
        )

    # The model is built on the thread that will run it: a second team of OpenMP options.threads would slow the first.
    thread = ThreadPoolExecutor(1, thread_name_prefix="onelook", initializer=torch.set_grad_enabled, initargs=(False,))
    starting = thread.submit(start)
    prompter = Prompter(checkpoint.tokenizer(), config, options.max_prompt_tokens)
    try:
        runner, info = starting.result()
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise SetupError(f"{checkpoint.name} does not fit in the memory that is free on this device") from error
    return Engine(
        checkpoint, info, Worker(thread, runner, options.max_waiting), prompter, reader, options.max_request_tokens
    )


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


def _usual_cache_size(checkpoint: Checkpoint) -> int:
    """Only recent screenshots come back. A small model's are small, and would pile up in a large cache for hours."""
    return min(CACHE_SIZE, max(SMALLEST_CACHE_SIZE, checkpoint.memory_needed() // 4))
