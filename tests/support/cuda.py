"""Runs the CUDA path on a GPU or, without one, under Triton's interpreter with a stand-in for graphs."""

# ruff: noqa: E402

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

triton = pytest.importorskip("triton")

import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

from onelook.ops.cuda import attention, delta, elementwise
from onelook.ops.cuda.backend import CudaOps
from onelook.ops.cuda.tiles import tuning_for

INTERPRETED = triton.knobs.runtime.interpret
if not INTERPRETED and not torch.cuda.is_available():
    pytest.skip("needs a GPU or TRITON_INTERPRET=1", allow_module_level=True)
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
CAPABILITY = (8, 9) if INTERPRETED else torch.cuda.get_device_capability()
DTYPES = [torch.float32, torch.bfloat16] if INTERPRETED else [torch.bfloat16]
"""A GPU runs the kernels in BF16 only. The interpreter's float32 is exact enough to show any slip in the maths."""
interpreter_only = pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy's, on inf and NaN


def cuda_ops(dtype):
    return CudaOps(DEVICE, dtype, tuning_for(CAPABILITY))


def imitate_a_gpu(patch):
    """Leave NaN in fresh memory, and teach the interpreter BF16."""
    if not INTERPRETED:
        return
    builder, dot = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_dot

    def operand(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def product(self, a, b, *rest):
        return dot(self, operand(a), operand(b), *rest)

    def convert(values, source, target, _):
        if source == tl.bfloat16:
            return values.astype(np.uint32) << 16
        return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else 99) if tensor.numel() else tensor

        return wrapper

    patch.setattr(builder, "create_dot", product)
    patch.setattr(builder, "get_bf16", lambda _, x: _bfloat16(x), raising=False)
    patch.setattr(interpreter, "_convert_float", convert)
    patch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))


def _bfloat16(value):
    return interpreter.TensorHandle(torch.tensor([value]).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


class Tape(TorchDispatchMode):
    """A CUDA graph's stand-in: it repeats launches on the same memory, and runs none of the Python around them."""

    HOST = ("_local_scalar_dense", "nonzero", "lift_fresh", "lift_fresh_copy", "is_nonzero", "equal")

    def __init__(self, work):
        super().__init__()
        self.launches = []
        run = interpreter.InterpretedFunction.run

        def record(kernel, *args, **kwargs):
            self.launches.append(lambda: run(kernel, *args, **kwargs))

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(interpreter.InterpretedFunction, "run", record)
            for name in ("tolist", "numpy", "cpu"):
                patch.setattr(torch.Tensor, name, None)
            patch.setattr(torch, "from_numpy", None)
            work()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in self.HOST, f"a graph cannot hold {op}"
        result = op(*args, **kwargs or {})

        def launch():
            for recorded, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs or {})), strict=True):
                if recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)

        self.launches.append(launch)
        return result

    def __call__(self):
        for launch in self.launches:
            launch()


@contextmanager
def noting_variants(seen):
    """Add to `seen`, for each launch, the key by which Triton would look for a compiled kernel."""
    backend, binders = make_backend(GPUTarget("cuda", 90, 32)), {}

    def note(function, *args, **kwargs):
        if function not in binders:
            twin = JITFunction(function.fn, **function.kwargs) if INTERPRETED else function
            binders[function] = create_function_from_signature(twin.signature, twin.params, backend)
        _, specialization, _ = binders[function](*args, **kwargs)
        seen.add((function.fn.__name__, repr(specialization)))

    kernels = [
        x for module in (attention, delta, elementwise) for x in vars(module).values() if hasattr(x, "pre_run_hooks")
    ]
    with pytest.MonkeyPatch.context() as patch:
        for kernel in kernels:
            patch.setattr(kernel, "pre_run_hooks", [partial(note, kernel)])
        yield
