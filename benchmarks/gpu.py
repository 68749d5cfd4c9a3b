"""Runs the GPU tests, then measures the CUDA path against its targets and against Transformers + PEFT.

The status is 1 if a test fails, any part of the model falls back to a slower path, or a target is missed. The targets
are for the 4B on an H100.
"""

import importlib.util
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.accuracy import Answers, Bodies, as_answers, built_in_requests, oracle_answers
from benchmarks.arguments import parser_for, positive
from benchmarks.models import Model, find_model
from benchmarks.tables import print_table
from benchmarks.timing import in_own_process, repeated, timed
from benchmarks.workloads import answer, find_workloads
from onelook.checkpoint import Checkpoint, open_checkpoint
from onelook.engine.engine import Engine
from onelook.engine.info import Info
from onelook.measure import bench, machine
from onelook.measure.gate import check_gate
from onelook.measure.workloads import Workload, screenshot
from onelook.protocol.wire import parse_request

CLIENTS = 32


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""
    met: bool | None = None


def gpu_tests() -> Row:
    command = [sys.executable, "-m", "pytest", "-q", "tests/ops/cuda", "tests/model/test_graphs.py"]
    status = subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | {"TRITON_INTERPRET": "0"})
    return Row("GPU tests", f"status {status.returncode}", "pass", not status.returncode)


def fallbacks(info: Info) -> Row:
    """A figure from a slower path would pass for the kernels' own, so any fallback fails the run."""
    faults = list(info.fallbacks)
    if "Triton" not in info.kernels:
        faults.append(f"the kernels are {info.kernels}")
    if not info.graphs:
        faults.append("nothing runs as a CUDA graph")
    return Row("Fallbacks", "; ".join(faults) or "none", "none", not faults)


def transformers_milliseconds(model: Model, device: str, workload: Workload, runs: int) -> float:
    from benchmarks.oracle import Oracle
    from onelook.measure.parity.reference import be_quiet

    be_quiet()
    ask = partial(
        Oracle(model.base, model.adapter, "bfloat16", device).probabilities, json.loads(workload.body), reuse=True
    )
    ask()
    return 1000 * repeated(ask, runs).median


def gate(engine: Engine, bodies: Bodies, oracles: list[Answers]) -> Iterator[Row]:
    """The requests are answered one by one, and then all at once, so that they share passes."""
    requests = {name: parse_request(body) for name, body in bodies.items()}
    alone = {name: engine.submit(request).result() for name, request in requests.items()}
    futures = {name: engine.submit(request) for name, request in requests.items()}
    for name, responses in ("alone", alone), ("batched", {name: x.result() for name, x in futures.items()}):
        agreement = check_gate(as_answers(responses), *oracles)
        result = f"error {agreement.error:.4f}, {agreement.flips} changed choices"
        yield Row(f"Accuracy gate, {name}", result, f"≤ {agreement.allowed:.4f}", agreement.passed)


def milliseconds(engine: Engine, workload: Workload, runs: int) -> float:
    answer(engine, workload)
    return 1000 * bench.time_workload({"ours": engine}, workload, runs)["ours"].percentile(50)


def questions_of(*workloads: Workload) -> list[Any]:
    return [question for workload in workloads for question in json.loads(workload.body)["questions"].values()]


def workload_of(state: object, questions: list[Any]) -> Workload:
    named = {f"q{number}": question for number, question in enumerate(questions)}
    return Workload("", json.dumps({"state": state, "questions": named}).encode())


def latencies(engine: Engine, runs: int, peer: float) -> Iterator[Row]:
    eight, step, text = find_workloads(["eight-questions", "agent-step", "text"])
    on_gpu = engine.info.device != "cpu"
    if on_gpu:
        yield Row("Peak GPU memory while loading", f"{torch.cuda.max_memory_reserved() / 2**30:.2f} GiB")
        torch.cuda.reset_peak_memory_stats()
    ours = milliseconds(engine, eight, runs)
    yield Row("`eight-questions`", f"{ours:.1f} ms", "≤ 30 ms", ours <= 30)
    yield Row("The same in Transformers + PEFT", f"{peer:.0f} ms: {peer / ours:.1f}×", "≥ 10×", peer >= 10 * ours)
    if on_gpu:
        peak = torch.cuda.max_memory_reserved() / 2**30
        yield Row("Peak GPU memory for it, cache off", f"{peak:.2f} GiB", "≤ 9.84 GiB", peak <= 9.84)
    wide, questions = screenshot(1280, 720), questions_of(eight, step)
    for name, workload, target in [
        ("1280×720, one question", workload_of(wide, questions[:1]), 32),
        ("1280×720, ten questions", workload_of(wide, questions[:10]), 45),
        ("`text`", text, 5),
    ]:
        ours = milliseconds(engine, workload, runs)
        yield Row(name, f"{ours:.1f} ms", f"≤ {target} ms", ours <= target)


def seconds_each(work: Callable[[], object], device: str, repeats: int) -> float:
    def all_repeats() -> None:
        for _ in range(repeats):
            work()
        if device != "cpu":
            torch.cuda.synchronize()

    return min(repeated(all_repeats, runs=2)) / repeats


def throughput(engine: Engine, checkpoint: Checkpoint, each: int) -> Row:
    """Every request has a screenshot of its own. Only matmuls with base weights count, and the last layer's do not."""

    def weights(prefix: str) -> int:
        views = (view for name, view in checkpoint.weights.items() if name.startswith(prefix))
        return sum(math.prod(view.shape) for view in views if len(view.shape) == 2)

    questions = questions_of(*find_workloads(["eight-questions"]))
    workloads = [workload_of(screenshot(640, 480, seed), questions) for seed in range(CLIENTS * each)]
    before = engine.stats()
    with ThreadPoolExecutor(CLIENTS) as clients:
        seconds, responses = timed(lambda: list(clients.map(partial(answer, engine), workloads)))
    after, config = engine.stats(), checkpoint.config
    assert config.vision
    size = responses[0].x_images[0]
    patches = (after.images_encoded - before.images_encoded) * size.width * size.height // config.vision.patch_size**2
    decoder = weights("layers.") - weights(f"layers.{len(config.text.layer_types) - 1}.")
    flops = 2 * ((after.tokens_computed - before.tokens_computed) * decoder + patches * weights("visual.blocks."))
    rate, best = flops / seconds, matmul_rate(engine.info.device)
    result = f"{len(workloads) / seconds:.1f} requests/s, {rate / best:.0%} of {best / 1e12:.0f} TFLOP/s"
    return Row(f"{CLIENTS} clients", result, "≥ 55%", rate >= 0.55 * best)


def matmul_rate(device: str) -> float:
    side = 512 if device == "cpu" else 8192
    x, weight = torch.randn((2, side, side), device=device, dtype=torch.bfloat16)
    return 2 * side**3 / seconds_each(lambda: x @ weight.T, device, 100)


def beside_fla(checkpoint: Checkpoint, tokens: int = 1152) -> Row:
    """Times one layer's delta rule in each library, as a CUDA graph. Ours includes the convolution and the norm."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    from onelook.ops.batch import NO_SLOT, Batch, Run
    from onelook.ops.check import Inputs
    from onelook.ops.cuda.backend import CudaOps
    from onelook.ops.cuda.tables import addresses, place
    from onelook.ops.cuda.tiles import tuning_for
    from onelook.ops.interface import DeltaState, DeltaWeights

    ops = CudaOps(torch.device("cuda"), torch.bfloat16, tuning_for(torch.cuda.get_device_capability()))
    x, text = Inputs(ops, ops.dtype), checkpoint.config.text
    keys = text.linear_num_key_heads, text.linear_key_head_dim
    heads, size = text.linear_num_value_heads, text.linear_value_head_dim
    channels, taps = 2 * math.prod(keys) + heads * size, text.linear_conv_kernel_dim
    weights = DeltaWeights(x.floats(taps, channels), -x.floats(heads).abs(), x.floats(heads), x.norm(size))
    state = DeltaState(x.floats(1, heads, keys[1], size), x.floats(1, taps - 1, channels))
    run = Run(tokens, 0, NO_SLOT, np.arange(tokens), output=True)
    batch = place(Batch((run,)), addresses(*(pool[None] for pool in state)), ops.device)
    qkvz, ba = x.values(tokens, channels + heads * size), x.values(tokens, 2 * heads)
    qkv = x.values(1, tokens, *keys), x.values(1, tokens, *keys), x.values(1, tokens, heads, size)
    gates = {"g": -x.floats(1, tokens, heads).abs(), "beta": x.values(1, tokens, heads).sigmoid()}
    works: tuple[Callable[[], Any], ...] = (
        lambda: ops.delta_net(qkvz, ba, weights, state, batch),
        lambda: chunk_gated_delta_rule(*qkv, **gates, initial_state=state.recurrent, use_qk_l2norm_in_kernel=True),
    )
    ours, theirs = (1e6 * seconds_each(ops.recorder()(work), "cuda", 50) for work in works)
    return Row(f"DeltaNet on {tokens} tokens", f"{ours:.0f} µs; fla-core's delta rule alone {theirs:.0f} µs")


def measure(model: Model, device: str, runs: int) -> Iterator[Row]:
    if device == "cuda":
        yield gpu_tests()
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # The oracle's processes must not use TF32 in place of float32.
    bodies = built_in_requests()
    oracles = [oracle_answers(model, bodies, dtype, device) for dtype in ("float32", "bfloat16")]
    del os.environ["NVIDIA_TF32_OVERRIDE"]
    (eight,) = find_workloads(["eight-questions"])
    peer = in_own_process(transformers_milliseconds, model, device, eight, min(runs, 5))
    checkpoint = open_checkpoint(model.base, model.adapter)
    seconds, engine = timed(model.load, device=device, cache_size=0)
    with engine:
        yield Row("Loading, checks and captures", f"{seconds:.0f} s")
        yield from latencies(engine, runs, peer)
        yield from gate(engine, bodies, oracles)
        yield throughput(engine, checkpoint, max(1, runs // 4))
        yield fallbacks(engine.info)  # It comes last, so that a fallback during the run counts too.
    if device == "cuda" and importlib.util.find_spec("fla"):
        yield beside_fla(checkpoint)


def main() -> None:
    parser = parser_for(__doc__, model="4b", dtype=False)
    parser.add_argument("--runs", type=positive, default=30)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("this PyTorch sees no CUDA GPU")
    print(machine.environment(args.device), end="\n\n", flush=True)
    missed = []

    def cells(row: Row) -> list[str]:
        if row.met is False:
            missed.append(row.measure)
        return [row.measure, row.result, row.target, {None: "", True: "met", False: "MISSED"}[row.met]]

    print_table(
        ["Measure", "Result", "Target", ""], map(cells, measure(find_model(args.model), args.device, args.runs))
    )
    if missed:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
