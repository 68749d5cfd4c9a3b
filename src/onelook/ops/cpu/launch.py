"""Compiles Numba kernels once, and calls them with tensors."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import torch

from onelook.ops.cpu.kernel_cache import KernelCache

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
    """A parallel kernel, compiled once for each precision, whatever the sizes and strides, and cached on disk."""

    @functools.cache
    def compiled(kinds: tuple[Any, ...]) -> Any:
        signature = tuple(numba.types.Array(numba.from_dtype(k), n, "A") if n else numba.typeof(k()) for k, n in kinds)
        dispatcher = numba.njit(parallel=True, **_OPTIONS)(function)
        dispatcher._cache = KernelCache(f"{function.__module__}.{function.__name__}")
        return dispatcher.compile(signature)

    @functools.wraps(function)
    def launch(*arguments: Any) -> None:
        values = [_array(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        kinds: Any = tuple((x.dtype, x.ndim) if isinstance(x, np.ndarray) else (type(x), 0) for x in values)
        with _ONE_LAUNCH_AT_A_TIME:
            compiled(kinds)(*values)

    return cast(_Function, launch)


def workspace(floats: int) -> torch.Tensor:
    """Aligned scratch memory: a row for each thread."""
    return torch.empty((numba.get_num_threads(), -(-floats // 16) * 16))


def _array(tensor: torch.Tensor) -> Array:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
