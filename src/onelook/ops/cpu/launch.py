"""Compiles Numba kernels once, and calls them with tensors."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import torch

from onelook.ops.cpu import buffers
from onelook.ops.cpu.kernel_cache import KernelCache
from onelook.ops.cpu.static import Static

Array: TypeAlias = Any
"""A tensor or NumPy array to the caller of a kernel, and a Numba array inside it."""
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy", "nogil": True}
_ONE_LAUNCH_AT_A_TIME = threading.Lock()  # Numba's workqueue pool aborts the process on concurrent launches


def routine(function: _Function) -> _Function:
    """A function that kernels call."""
    return cast(_Function, numba.njit(**_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))


def inlined(function: _Function) -> _Function:
    """A routine that becomes part of its callers' loops."""
    return cast(
        _Function, numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    )


def kernel(function: _Function) -> _Function:
    """A parallel kernel, compiled once for each precision and `Static` argument, whatever the sizes and strides."""

    @functools.cache
    def compiled(kinds: tuple[Any, ...]) -> Any:
        dispatcher = numba.njit(parallel=True, **_OPTIONS)(function)
        dispatcher._cache = KernelCache(f"{function.__module__}.{function.__name__}")
        return dispatcher.compile(tuple(map(_numba_type, kinds)))

    @functools.wraps(function)
    def launch(*arguments: Any) -> None:
        values = [as_array(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        with _ONE_LAUNCH_AT_A_TIME:
            compiled(tuple(map(_kind, values)))(*values)

    return cast(_Function, launch)


def _kind(value: Any) -> Any:
    """What decides an argument's Numba type, and is much quicker to find than that type."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim
    return value if isinstance(value, Static) else type(value)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return numba.types.Array(numba.from_dtype(kind[0]), kind[1], "A")
    if isinstance(kind, Static):
        return numba.typeof(kind)
    return numba.typeof(kind(*[0] * len(getattr(kind, "_fields", ()))))  # A number, or a named tuple of integers.


def thread_count() -> int:
    return int(numba.get_num_threads())


def workspace(floats: int) -> Array:
    """Aligned scratch memory: a row for each thread."""
    return buffers.array(thread_count(), -(-floats // 16) * 16)


def as_array(tensor: torch.Tensor) -> Array:
    """The same memory as a kernel takes it, with BF16 as `int16`."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
