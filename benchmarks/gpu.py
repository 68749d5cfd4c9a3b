"""Runs the GPU tests, then measures the CUDA path against its targets and against Transformers + PEFT.

    python benchmarks/gpu.py TWIN REQUESTS --oracle oracle.py

REQUESTS holds `headline/` and `correctness/`. The status is 1 if a test fails, a part of the model fell back to its
plain form, or a target is missed. The targets are for the 4B on an H100.
"""

import argparse
import base64
import importlib.util
import io
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import onelook
from onelook.checkpoint import Checkpoint, open_checkpoint
from onelook.engine.engine import Engine
from onelook.measure import bench, machine
from onelook.measure.gate import check_gate
from onelook.measure.workloads import Workload
from onelook.protocol.wire import parse_request

CLIENTS = 32
Answers = dict[tuple[str, str], list[float]]


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""
    met: bool | None = None


def gpu_tests() -> Row:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "triton"]
    status = subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | {"TRITON_INTERPRET": "0"})
    return Row("GPU tests", f"status {status.returncode}", "pass", not status.returncode)


def ask_oracle(args: argparse.Namespace, requests: list[Path], *flags: str) -> list[dict[str, Any]]:
    """In a process of its own, so that its memory is given back, and with no TF32 in place of float32."""
    command = [sys.executable, args.oracle, args.twin, *requests, "--device", args.device, *flags]
    output = subprocess.check_output(command, text=True, env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"})
    return [json.loads(line) for line in output.splitlines()]


def listed(requests: list[Path], answers: list[dict[str, dict[str, float]]]) -> Answers:
    pairs = zip(requests, answers, strict=True)
    return {(str(path), name): list(options.values()) for path, own in pairs for name, options in own.items()}


def gate(engine: Engine, requests: list[Path], oracles: list[Answers]) -> Iterator[Row]:
    """Each request alone, then all at once, so that they share passes."""
    parsed = [parse_request(path.read_bytes()) for path in requests]
    alone = [engine.submit(request).result() for request in parsed]
    together = [future.result() for future in [engine.submit(request) for request in parsed]]
    for name, responses in ("alone", alone), ("batched", together):
        ours = [{key: answer.probabilities for key, answer in response.answers.items()} for response in responses]
        verdict = check_gate(listed(requests, ours), *oracles)
        result = f"error {verdict.error:.4f}, {verdict.flips} changed choices"
        yield Row(f"Accuracy gate, {name}", result, f"≤ {verdict.allowed:.4f}", verdict.passed)


def milliseconds(engine: Engine, body: bytes, runs: int) -> float:
    workload = Workload("", body)
    engine.submit(workload.request()).result()
    return 1000 * bench.time_workload({"ours": engine}, workload, runs)["ours"].percentile(50)


def screenshot(body: dict[str, Any]) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(body["state"]["image"].partition(",")[2]))).convert("RGB")


def body_of(image: Image.Image, questions: list[Any]) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    state = {"image": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    return json.dumps({"state": state, "questions": {f"q{i}": asked for i, asked in enumerate(questions)}}).encode()


def latencies(engine: Engine, headline: Path, runs: int, peer: float) -> Iterator[Row]:
    eight, step, text = ((headline / f"{name}.json").read_bytes() for name in ("eight-questions", "agent-step", "text"))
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
    questions = [asked for body in (eight, step) for asked in json.loads(body)["questions"].values()]
    wide = screenshot(json.loads(step)).resize((1280, 720))
    for name, body, target in [
        ("1280×720, one question", body_of(wide, questions[:1]), 32),
        ("1280×720, ten questions", body_of(wide, questions[:10]), 45),
        ("`text`", text, 5),
    ]:
        ours = milliseconds(engine, body, runs)
        yield Row(name, f"{ours:.1f} ms", f"≤ {target} ms", ours <= target)


def seconds_each(work: Callable[[], object], device: str, repeats: int) -> float:
    def timed() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device != "cpu":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    return min(timed(), timed())


def throughput(engine: Engine, checkpoint: Checkpoint, body: dict[str, Any], each: int) -> Row:
    """Every request has a screenshot of its own. Only products with base weights count, less the last layer's."""

    def weights(prefix: str) -> int:
        views = (view for name, view in checkpoint.weights.items() if name.startswith(prefix))
        return sum(math.prod(view.shape) for view in views if len(view.shape) == 2)

    image, bodies = screenshot(body), []
    for number in range(CLIENTS * each):
        image.putpixel((0, 0), (number % 256, number // 256, 1))
        bodies.append(body_of(image, list(body["questions"].values())))
    before, start = engine.stats(), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        responses = list(clients.map(lambda body: engine.submit(parse_request(body)).result(), bodies))
    seconds, after, config = time.perf_counter() - start, engine.stats(), checkpoint.config
    size = responses[0].x_images[0]
    patches = (after.images_encoded - before.images_encoded) * size.width * size.height // config.vision.patch_size**2
    decoder = weights("layers.") - weights(f"layers.{len(config.text.layer_types) - 1}.")
    rate = 2 * ((after.tokens_computed - before.tokens_computed) * decoder + patches * weights("visual.blocks."))
    rate, best = rate / seconds, product_rate(engine.info.device)
    result = f"{len(bodies) / seconds:.1f} requests/s, {rate / best:.0%} of {best / 1e12:.0f} TFLOP/s"
    return Row(f"{CLIENTS} clients", result, "≥ 55%", rate >= 0.55 * best)


def product_rate(device: str) -> float:
    side = 512 if device == "cpu" else 8192
    x, weight = torch.randn((2, side, side), device=device, dtype=torch.bfloat16)
    return 2 * side**3 / seconds_each(lambda: x @ weight.T, device, 100)


def beside_fla(checkpoint: Checkpoint, tokens: int = 1152) -> Row:
    """One layer on one run, each in a graph. Ours includes the convolution and the gated norm."""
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
    works = (
        lambda: ops.delta_net(qkvz, ba, weights, state, batch),
        lambda: chunk_gated_delta_rule(*qkv, **gates, initial_state=state.recurrent, use_qk_l2norm_in_kernel=True),
    )
    ours, theirs = (1e6 * seconds_each(ops.recorder()(work), "cuda", 50) for work in works)
    return Row(f"DeltaNet on {tokens} tokens", f"{ours:.0f} µs; fla-core's delta rule alone {theirs:.0f} µs")


def measure(args: argparse.Namespace) -> Iterator[Row]:
    if args.device == "cuda":
        yield gpu_tests()
    headline, folders = args.requests / "headline", (args.twin / "base", args.twin / "adapter")
    eight = headline / "eight-questions.json"
    # A typed control token differs from the oracle on purpose. The oracle loads again when the adapter changes.
    paths = [path for path in (args.requests / "correctness").glob("*.json") if path.stem != "special-token"]
    requests = [*sorted(paths), eight, headline / "agent-step.json", headline / "text.json"]
    oracles = [
        listed(requests, [line["probabilities"] for line in ask_oracle(args, requests, "--dtype", dtype)])
        for dtype in ("float32", "bfloat16")
    ]
    timed = ask_oracle(args, [eight] * (1 + min(args.runs, 5)), "--dtype", "bfloat16", "--reuse")
    peer = 1000 * statistics.median(line["seconds"] for line in timed[1:])

    logging.getLogger("onelook").addHandler(warnings := BufferingHandler(1000))
    start = time.perf_counter()
    with onelook.load(folders[0], adapter=folders[1], device=args.device, cache_size=0) as engine:
        yield Row("Loading, checks and captures", f"{time.perf_counter() - start:.0f} s")
        fallbacks = "; ".join(record.getMessage() for record in warnings.buffer)
        yield Row("Fallbacks", fallbacks or "none", "none", not fallbacks)
        yield from latencies(engine, headline, args.runs, peer)
        yield from gate(engine, requests, oracles)
        yield throughput(engine, open_checkpoint(*folders), json.loads(eight.read_bytes()), max(1, args.runs // 4))
    if args.device == "cuda" and importlib.util.find_spec("fla"):
        yield beside_fla(open_checkpoint(*folders))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("twin", type=Path, help="a folder with base/ and adapter/")
    parser.add_argument("requests", type=Path)
    parser.add_argument("--oracle", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("this PyTorch sees no CUDA GPU")
    print(machine.environment(args.device), flush=True)
    missed = False
    for number, row in enumerate(measure(args)):
        if not number:
            print("\n| Measure | Result | Target | |\n|---|---|---|---|")
        print("|", " | ".join([*row[:3], {None: "", True: "met", False: "MISSED"}[row.met]]), "|", flush=True)
        missed |= row.met is False
    sys.exit(missed)


if __name__ == "__main__":
    main()
