"""Where a request's time goes, op by op, and how far it is from the floor of its matrix products.

    python benchmarks/breakdown.py TWIN REQUEST.json... [--dtype auto]

The floor is the products' arithmetic, attention's included, at the best rate that oneDNN reaches in this run.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import onelook
from onelook.measure import bench, machine
from onelook.model.weights import Linear
from onelook.ops.cpu import backend, int8_avx2, int8_vnni, int16, products
from onelook.protocol.wire import parse_request

seconds: Counter[str] = Counter()
flops: Counter[str] = Counter()
nested = [0.0]


def watch(owner: Any, method: str, name: str, work: Callable[..., float] | None = None) -> None:
    """Count the method's own time, less that of watched calls inside it."""
    real = getattr(owner, method)

    def timed(*arguments: Any, **options: Any) -> Any:
        nested.append(0.0)
        start = time.perf_counter()
        result = real(*arguments, **options)
        elapsed = time.perf_counter() - start
        seconds[name] += elapsed - nested.pop()
        nested[-1] += elapsed
        flops[name] += work(result, *arguments) if work else 0
        return result

    setattr(owner, method, timed)


def watch_all() -> None:
    def product(out: Any, _matrix: Any, x: Any, *_: Any) -> float:
        return 2 * out.numel() * x.shape[1]

    def causal(out: Any, _ops: Any, _queries: Any, _cache: Any, batch: Any) -> float:
        return 4 * out.shape[1:].numel() * sum(run.length * (len(run.context) - run.length / 2) for run in batch.runs)

    watch(products.PackedMatrix, "__call__", "products", product)
    watch(products.MappedMatrix, "__call__", "products", product)
    watch(int16, "_round_tokens", "quantizing")
    watch(int8_vnni.VnniMatrix, "__call__", "int8 products", product)
    watch(int8_vnni, "_quantize", "quantizing")
    watch(int8_vnni, "_scale_rows", "quantizing")
    watch(int8_avx2.Avx2Matrix, "__call__", "int8 products", product)
    watch(int8_avx2, "_round_tokens", "quantizing")
    watch(Linear, "__call__", "adapter")
    watch(backend.CpuOps, "attend", "attention", causal)
    watch(backend.CpuOps, "attend_all", "attention", lambda out, *_: 4 * out.numel() * len(out))
    watch(backend.CpuOps, "delta_net", "delta rule and convolution")
    for method in ("add_norm", "swiglu", "gelu", "gate", "rotate", "write_kv_cache"):
        watch(backend.CpuOps, method, "norms, gates and rotary")


def best_rate(precision: str) -> float:
    """oneDNN's, with packed weights. It has no int16, for which float32 is the yardstick."""
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    x, matrix = torch.randn(1024, 2560, dtype=dtype), products.PackedMatrix([torch.randn(2560, 2560)], None, dtype)
    matrix.pack()
    times = []
    for _ in range(10):
        start = time.perf_counter()
        matrix(x)
        times.append(time.perf_counter() - start)
    return 2 * x.numel() * 2560 / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("twin", type=Path)
    parser.add_argument("requests", type=Path, nargs="+")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    watch_all()
    with onelook.load(args.twin / "base", adapter=args.twin / "adapter", dtype=args.dtype, cache_size=0) as engine:
        print(engine.info)
        for path in args.requests:
            bench.warm_up(engine, with_image=bool(parse_request(path.read_bytes()).images))
            seconds.clear()
            flops.clear()
            start = time.perf_counter()
            engine.submit(parse_request(path.read_bytes())).result()
            total = time.perf_counter() - start
            seconds["everything else"] = total - seconds.total()
            outside = sum(spent for name, spent in seconds.items() if not flops[name])
            work = f"{flops.total() / 1e12:.2f} TFLOP"
            print(f"\n{path.stem}: {total:.2f} s, {outside / total:.1%} outside products, {work}")
            for name, spent in seconds.most_common():
                rate = f"{flops[name] / spent / 1e9:5.0f} GFLOP/s" if flops[name] else ""
                print(f"  {name:28}{spent:7.3f} s {spent / total:6.1%} {rate}")
        print(f"\nPeak memory: {machine.peak_memory('cpu')}")
    if engine.info.dtype != "int8":
        print(f"Best product rate: {best_rate(engine.info.dtype) / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
