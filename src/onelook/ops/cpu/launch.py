"""Compiles Numba kernels once, and calls them with tensors."""

import functools
import threading
from collections.abc import Callable
from typing import Any, cast

import numba
import torch
from numpy import ndarray
from torch import Tensor

from onelook.ops.cpu import buffers
from onelook.ops.cpu.kernel_cache import KernelCache

type Array = Any
"""A tensor or NumPy array to the caller of a kernel, and a Numba array inside it."""
type Pointer = Any
type Vector = Any

_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy", "nogil": True}
_ONE_LAUNCH_AT_A_TIME = threading.Lock()  # Numba's workqueue pool aborts the process on concurrent launches


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that kernels call."""
    return cast(Function, numba.njit(**_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A routine that becomes part of its callers' loops."""
    return cast(
        Function, numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    )


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A parallel kernel, compiled once for each precision and `Static` argument, whatever the sizes and strides."""
    compiled: dict[tuple[Any, ...], Callable[..., None]] = {}

    @functools.wraps(function)
    def launch(*arguments: Any) -> None:
        # This runs hundreds of times for each decoded token, so the key is much cheaper than the Numba types are.
        values = [x if type(x) is ndarray or not issubclass(type(x), Tensor) else as_array(x) for x in arguments]
        key = tuple([(x.dtype, x.ndim) if type(x) is ndarray else getattr(x, "type_name", type(x)) for x in values])
        with _ONE_LAUNCH_AT_A_TIME:
            if (run := compiled.get(key)) is None:
                dispatcher = numba.njit(parallel=True, **_OPTIONS)(function)
                dispatcher._cache = KernelCache(f"{function.__module__}.{function.__name__}")
                run = compiled[key] = dispatcher.compile(tuple(map(_numba_type, values)))
            run(*values)

    return cast(Function, launch)


def _numba_type(value: Any) -> Any:
    """An array may have any strides."""
    if isinstance(value, ndarray):
        return numba.types.Array(numba.from_dtype(value.dtype), value.ndim, "A")
    return numba.typeof(value)


def thread_count() -> int:
    """As many as PyTorch has on this thread. Asking Numba would take two locks for every launch."""
    return torch.get_num_threads()


def workspace(floats: int) -> Array:
    """Scratch memory for one launch: a row for each thread."""
    return buffers.scratch(thread_count(), floats)


def as_array(tensor: Tensor) -> Array:
    """The same memory as a kernel takes it, with BF16 as `int16`."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
