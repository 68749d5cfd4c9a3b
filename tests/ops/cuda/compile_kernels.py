"""Compiles every kernel for some NVIDIA architectures with no GPU, and prints what each needs as JSON lines.

python compile_kernels.py SIZES_AS_JSON 80 89 90
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from onelook.ops.check import CASES, Inputs, Sizes
from onelook.ops.cuda.backend import CudaOps
from onelook.ops.cuda.tiles import tuning_for


class AbsentGpu:
    """What Triton asks of a driver before it compiles."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps each device's kernels apart

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def main():
    sizes, run, compiled = Sizes(**json.loads(sys.argv[1])), JITFunction.run, {}

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    for architecture in map(int, sys.argv[2:]):
        triton.runtime.driver.set_active(AbsentGpu(architecture))
        ops = CudaOps(torch.device("cpu"), torch.bfloat16, tuning_for(divmod(architecture, 10)))
        for case in CASES.values():
            list(case(ops, Inputs(ops, ops.dtype, sizes), sizes))
    for kernel in compiled.values():
        facts = {"name": kernel.name, "architecture": kernel.metadata.target.arch, "shared": kernel.metadata.shared}
        print(json.dumps(facts | {"binary": len(kernel.asm["cubin"])}))


if __name__ == "__main__":
    main()
