"""From a model's name to a running `Engine`."""

import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from onelook.checkpoint import Checkpoint, open_checkpoint
from onelook.checkpoint.fingerprint import fingerprints
from onelook.checkpoint.memory import INT8_BYTES
from onelook.engine.admission import Admission
from onelook.engine.engine import Engine
from onelook.engine.generation import TextGenerator
from onelook.engine.info import Info
from onelook.engine.options import LoadOptions
from onelook.engine.plain import PlainRunner
from onelook.engine.pools import Pools
from onelook.engine.scheduler import Scheduler, is_out_of_memory
from onelook.engine.slices import Bounds
from onelook.engine.threads import check_not_forked
from onelook.engine.warm_up import touch_memory, warm
from onelook.engine.worker import Runner, Worker
from onelook.model.graphs import GraphedModel
from onelook.model.qwen import Model
from onelook.model.sizes import op_sizes
from onelook.ops.cuda.recorder import Recordable
from onelook.ops.selection import check_choices, select_ops
from onelook.prompt import recipes
from onelook.prompt.images import ImageReader
from onelook.prompt.prompts import Prompter
from onelook.protocol.calibration import Calibration
from onelook.protocol.errors import SetupError
from onelook.protocol.limits import MAX_PROMPT_TOKENS

Loader = Callable[[LoadOptions], Engine]

CACHE_SIZE = 512 * 2**20
SMALLEST_CACHE_SIZE = 16 * 2**20
"""The upper and lower bounds of the default `cache_size`."""
MAX_WAITING_BYTES = 512 * 2**20
SLICE_TOKENS = 2048
SHARED_CPU_SLICE_TOKENS = 512
"""Where requests queue, short slices let a short one in sooner. A GPU is fast enough without them."""
SLICE_DEPTH = 8
"""The longest chain of runs in one pass, where each run starts from the state of the one before."""
SLICE_STATE_BYTES = 600 * 2**20
"""The memory for the recurrent states that one pass may add. It holds a dozen of the 4B's."""
_FEWEST_SLICE_SLOTS, _MOST_SLICE_SLOTS = 8, 256
"""However large or small a model's state is, the number that one pass may add stays between these."""
_MOST_RESERVED_BYTES, _MOST_RESERVED_SLOTS, _MOST_RESERVED_ROWS = 2**31, 2**16, 2**20
"""Bounds on the room that the pools set aside for the cache at the start. A larger cache makes them grow later."""


def _taking_options[**P](options: Callable[P, LoadOptions]) -> Callable[[Loader], Callable[P, Engine]]:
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
    check_not_forked()
    check_choices(options.device, options.dtype)
    if options.recipe is not None:
        recipes.check_name(options.recipe)
    calibration = None if options.calibration is None else Calibration.read(Path(options.calibration))
    checkpoint = open_checkpoint(options.model, options.adapter)
    admission = Admission(options.max_waiting, options.max_waiting_bytes or (options.max_waiting and MAX_WAITING_BYTES))
    build = functools.partial(_build_runner, checkpoint, options, abandoned=lambda: admission.closed)
    worker = Worker(build, checkpoint, admission, options.max_request_tokens)
    try:
        return _make_engine(checkpoint, options, calibration, worker)
    except BaseException as error:
        worker.close()
        if isinstance(error, Exception) and is_out_of_memory(error):
            raise _does_not_fit(checkpoint, options) from error
        raise


def _make_engine(checkpoint: Checkpoint, options: LoadOptions, given: Calibration | None, worker: Worker) -> Engine:
    """Load the tokenizer and the recipe on the caller's thread, while the worker builds the model on its own."""
    config, preprocessing = checkpoint.config, checkpoint.preprocessing
    recipe_name = options.recipe or checkpoint.recipe
    reader = ImageReader(config.vision, preprocessing, options.max_pixels) if config.vision and preprocessing else None
    prompter = Prompter(checkpoint.tokenizer(), config, options.max_prompt_tokens)
    generator, recipe, calibration = TextGenerator(prompter, checkpoint), None, given
    if recipe_name:
        checkpoint.check_recipe(recipe_name)
        recipe = recipes.make_recipe(recipe_name, prompter, checkpoint, given)
        calibration = recipe.calibration
    corrections = calibration.model_dump(mode="json", include={"temperatures", "biases"}) if calibration else {}
    calibrates = any(corrections.values())
    fingerprints_in = functools.partial(
        fingerprints,
        checkpoint,
        recipe=recipe_name,
        max_pixels=reader.most if reader else None,
        calibration=corrections if calibrates else None,
    )
    if calibration and calibration.model:  # it is tied to no precision, so the check need not wait for the model
        calibration.check_model(checkpoint.name, fingerprints_in(precision="float32").model)

    worker.built.result()
    model = worker.runner.model
    checkpoint.check_unchanged()
    prints, backend = fingerprints_in(precision=model.ops.precision), model.ops.describe()
    info = Info(
        model=checkpoint.name,
        names=tuple(adapter.name for adapter in checkpoint.adapters.values()) or (checkpoint.name,),
        notice=checkpoint.notice,
        recipe=recipe_name,
        device=str(model.ops.device),
        dtype=model.ops.precision,
        threads=worker.call(torch.get_num_threads).result(),
        sees_images=reader is not None and list(checkpoint.adapters) != ["text"],
        reference=options.reference,
        kernels=backend.kernels,
        graphs=model.graphs if isinstance(model, GraphedModel) else (),
        fallbacks=backend.fallbacks + (model.fallbacks if isinstance(model, GraphedModel) else ()),
        fingerprint=prints.current,
        model_fingerprint=prints.model,
        calibration=calibration if calibrates else None,
        known_fingerprints=prints.known,
    )
    return Engine(checkpoint, info, worker, reader, recipe, generator)


def _build_runner(checkpoint: Checkpoint, options: LoadOptions, abandoned: Callable[[], bool]) -> Runner[Any]:
    """The slow stages are skipped once loading has failed or been interrupted on the caller's thread."""
    parameters = sum(math.prod(view.shape) for view in checkpoint.weights.values())
    ops = select_ops(
        options.device,
        options.dtype,
        threads=options.threads,
        reference=options.reference,
        parameters=parameters,
        sizes=op_sizes(checkpoint.config),
    )
    on_cpu = ops.device.type == "cpu"
    if on_cpu:
        stored = sum(view.nbytes for view in checkpoint.weights.values()) / parameters
        checkpoint.check_memory(INT8_BYTES if options.dtype == "int8" else min(ops.dtype.itemsize, stored))
    model = GraphedModel(checkpoint, ops) if isinstance(ops, Recordable) else Model(checkpoint, ops)
    if options.warm_up and not abandoned():
        model.pack()
    if options.warm_up and not abandoned():
        warm(model, max(checkpoint.adapters, key=len, default=None))
    tokens = options.slice_tokens or (SHARED_CPU_SLICE_TOKENS if options.max_waiting and on_cpu else SLICE_TOKENS)
    cache_size = _usual_cache_size(checkpoint) if options.cache_size is None else options.cache_size
    if options.reference:
        return PlainRunner(model, tokens)
    return _scheduler(model, tokens, cache_size, warm_up=options.warm_up and not abandoned())


def _does_not_fit(checkpoint: Checkpoint, options: LoadOptions) -> SetupError:
    message = f"{checkpoint.name} does not fit in the memory that is free on this device"
    if options.dtype == "int8":
        return SetupError(message)
    size = checkpoint.memory_needed(INT8_BYTES) / 1e9
    return SetupError(f"{message}: on a CPU, --dtype int8 needs {size:.1f} GB")


def _scheduler(model: Model, slice_tokens: int, cache_size: int, *, warm_up: bool) -> Scheduler:
    pools = Pools(model.new_state())
    slot_bytes, row_bytes = max(1, pools.state.slot_bytes), max(1, pools.state.row_bytes)
    slots = min(_MOST_SLICE_SLOTS, max(_FEWEST_SLICE_SLOTS, SLICE_STATE_BYTES // slot_bytes))
    bounds = Bounds(slice_tokens, slots, SLICE_DEPTH)
    if model.ops.device.type == "cpu":  # pages cost nothing until they are touched, and growing would copy
        spare = min(cache_size, _MOST_RESERVED_BYTES)
        pools.reserve(
            2 * bounds.slots + min(_MOST_RESERVED_SLOTS, spare // slot_bytes),
            MAX_PROMPT_TOKENS + min(_MOST_RESERVED_ROWS, spare // row_bytes),
        )
        if warm_up:
            touch_memory(model, pools.state)
    return Scheduler(model, pools, bounds, cache_size)


def _usual_cache_size(checkpoint: Checkpoint) -> int:
    """A quarter of the weights, within bounds.

    Only recent screenshots are asked about again. A small model's states are small, so a cache of a fixed size would
    go on filling with stale ones for hours.
    """
    return min(CACHE_SIZE, max(SMALLEST_CACHE_SIZE, checkpoint.memory_needed() // 4))
