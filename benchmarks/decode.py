"""Times decoding from BF16 weights by llama.cpp, Transformers and onelook, and the stock recipe on a long text state.

    python benchmarks/decode.py BASE [--llama-bench PROGRAM --gguf FILE] [--tokens 32] [--state-tokens 4000]

Each part runs in a process of its own, one after the other. All three decode as llama-bench does: from a prompt of one
token, so that every step is a step of decoding, timed by the wall clock after a warm-up. Figures are medians.
"""

import argparse
import json
import math
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch

import onelook
from onelook.checkpoint import open_checkpoint
from onelook.ops.cpu.backend import CpuOps
from onelook.ops.cpu.hardware import usable_cores

Options = argparse.Namespace
PARTS = ("llama.cpp", "transformers", "onelook", "questions")
STREAMS = 4
WARM_UP_TOKENS = 3


def rate(decode: Callable[[int], int], args: Options) -> float:
    """`decode` is asked for a number of tokens in each stream, and returns how many it made in all."""
    decode(WARM_UP_TOKENS)
    rates = []
    for _ in range(args.runs):
        start = time.perf_counter()
        rates.append(decode(args.tokens) / (time.perf_counter() - start))
    return median(rates)


def bandwidth(args: Options) -> float:
    """Bytes a second: the best of several ways to read a buffer that no cache can hold."""
    torch.set_num_threads(args.threads)
    ops = CpuOps(torch.float32)
    buffer, vector, seconds = torch.ones(2**16, 2**12), torch.ones(2**12), []
    for read in [buffer.sum, lambda: buffer @ vector, lambda: ops.logits(vector[None], buffer)] * 4:
        start = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - start)
    return buffer.nbytes / min(seconds)


def bytes_a_step(base: Path) -> int:
    """Every weight of the decoder and the output rows. The recurrent state, about 1% more, is left out."""
    weights = open_checkpoint(base).weights
    unread = ("visual.", "embed_tokens.") if "lm_head.weight" in weights else "visual."
    return sum(2 * math.prod(view.shape) for name, view in weights.items() if not name.startswith(unread))


def time_llama(args: Options) -> float:
    """With its weights in huge pages, which is faster than its default of mapping them."""
    flags = {"-m": args.gguf, "-p": 0, "-n": args.tokens, "-t": args.threads, "-r": args.runs, "-lm": "none"}
    command = [args.llama_bench, "-o", "json", *(str(word) for flag in flags.items() for word in flag)]
    (result,) = json.loads(
        subprocess.check_output(command, env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
    )
    return median(result["samples_ts"])


def time_transformers(args: Options) -> float:
    import transformers

    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.base, dtype=torch.bfloat16)
    prompt = torch.tensor([[32]])
    return rate(lambda count: model.generate(prompt, max_new_tokens=count, do_sample=False).shape[1] - 1, args)


def load(args: Options) -> "onelook.Engine":
    return onelook.load(args.base, recipe="stock", device="cpu", threads=args.threads)


def time_onelook(args: Options, *stream_counts: int) -> list[float]:
    def decode(streams: int, count: int) -> int:
        engine.clear_cache()
        running = [engine.generate(chr(ord("A") + number), raw=True, max_tokens=count) for number in range(streams)]
        return sum(generation.result().usage.output_tokens for generation in running)

    with load(args) as engine:
        return [rate(lambda count, streams=streams: decode(streams, count), args) for streams in stream_counts]


def time_questions(args: Options) -> dict[int, tuple[float, int]]:
    """Seconds and computed tokens for one question and for eight, in turns, each on an empty cache."""
    tokenizer = open_checkpoint(args.base).tokenizer()
    tree = "".join(f'- Button "Row {row}" @ [{row * 7 % 640}, {row * 13 % 480}]\n' for row in range(args.state_tokens))
    state = tokenizer.decode(tokenizer.encode(tree).ids[: args.state_tokens])
    goals = ["Open", "Rename", "Delete", "Copy", "Share", "Print", "Archive", "Select"]
    questions = [
        onelook.Choice(instructions=f"{goal} row {row}", criteria=[f"Row {row}", f"Row {row + 9}", "Scroll", "Give up"])
        for row, goal in enumerate(goals)
    ]
    samples: dict[int, list[tuple[float, int]]] = {1: [], len(questions): []}
    with load(args) as engine:
        engine.decide(state[:200], {"warm-up": questions[0]})
        for count in list(samples) * args.question_runs:
            engine.clear_cache()
            start = time.perf_counter()
            usage = engine.decide(state, dict(zip(goals[:count], questions, strict=False))).usage
            samples[count].append((time.perf_counter() - start, usage.x_computed_tokens))
    return {count: (median(seconds for seconds, _ in own), own[0][1]) for count, own in samples.items()}


def apart(part: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(part, *arguments).result()


def report_decoding(args: Options) -> None:
    reading, step = apart(bandwidth, args), bytes_a_step(args.base)
    print(f"{args.threads} threads read memory at {reading / 1e9:.1f} GB/s. A step reads {step / 1e9:.2f} GB.\n")
    print("| Engine | Streams | Tokens/s | Share of bandwidth |\n|---|---|---|---|")

    def row(name: str, streams: int, speed: float) -> None:
        print(f"| {name} | {streams} | {speed:.2f} | {speed / streams * step / reading:.0%} |", flush=True)

    if "llama.cpp" in args.parts:
        row("llama.cpp", 1, time_llama(args))
    if "transformers" in args.parts:
        row("Transformers", 1, apart(time_transformers, args))
    if "onelook" in args.parts:
        one, several = apart(time_onelook, args, 1, STREAMS)
        row("onelook", 1, one)
        row("onelook", STREAMS, several)
        print(f"\n{STREAMS} streams give {several / one:.2f}× the tokens a second of one.")


def report_questions(args: Options) -> None:
    results = apart(time_questions, args)
    print(f"\nThe stock recipe on a state of {args.state_tokens:,} tokens:\n")
    print("| Questions | Tokens computed | Seconds | Against one |\n|---|---|---|---|")
    for count, (seconds, tokens) in results.items():
        print(f"| {count} | {tokens:,} | {seconds:.2f} | {seconds / results[1][0]:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", type=Path, help="the base model's folder")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program")
    parser.add_argument("--gguf", type=Path, help="the same model as a BF16 GGUF")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tokens", type=int, default=32, help="to decode in each run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--state-tokens", type=int, default=4000)
    parser.add_argument("--question-runs", type=int, default=1)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    if "llama.cpp" in args.parts and not (args.llama_bench and args.gguf):
        parser.error("pass --llama-bench and --gguf, or leave llama.cpp out of --parts")
    if set(args.parts) != {"questions"}:
        report_decoding(args)
    if "questions" in args.parts:
        report_questions(args)


if __name__ == "__main__":
    main()
