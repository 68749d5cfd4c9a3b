"""Times text generation from BF16 weights by llama.cpp, Transformers and onelook, each in a process of its own.

All three decode as llama-bench does: from a prompt of one token, timed by the wall clock after a warm-up. A step reads
every weight of the decoder once, so the share of bandwidth sets those bytes against the fastest read of memory.
"""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks.arguments import parser_for, positive
from benchmarks.models import Model, find_model
from benchmarks.peers import llama_cpp
from benchmarks.tables import print_table
from benchmarks.timing import Samples, in_own_process, repeated, timed
from onelook.checkpoint import open_checkpoint
from onelook.ops.selection import cpu_ops
from onelook.ops.threads import usable_cores

ENGINES = ("llama.cpp", "transformers", "onelook")
STREAMS = 4
WARM_UP_TOKENS = 3


def rates(decode: Callable[[int], int], args: Namespace) -> Samples:
    """`decode` is asked for a number of tokens in each stream, and returns how many it made in all."""
    decode(WARM_UP_TOKENS)
    runs = [timed(decode, args.tokens) for _ in range(args.runs)]
    return Samples(tokens / seconds for seconds, tokens in runs)


def bandwidth(threads: int) -> float:
    """Bytes a second, by the best of three ways to read a buffer of 1 GiB, which no cache can hold."""
    torch.set_num_threads(threads)
    ops, buffer, vector = cpu_ops("float32", reference=False), torch.ones(2**16, 2**12), torch.ones(2**12)
    reads = buffer.sum, lambda: buffer @ vector, lambda: ops.logits(vector[None], buffer)
    return buffer.nbytes / min(min(repeated(read, runs=4)) for read in reads)


def bytes_a_step(model: Model) -> int:
    """The decoder's weights and the output embedding. The recurrent state, about 1% more, is left out."""
    weights = open_checkpoint(model.base).weights
    unread = ("visual.", "embed_tokens.") if "lm_head.weight" in weights else "visual."
    return sum(2 * math.prod(view.shape) for name, view in weights.items() if not name.startswith(unread))


def time_llama(model: Model, args: Namespace) -> Samples:
    weights = llama_cpp.converted(model, "decoder", "bf16")
    flags = "-p", 0, "-n", args.tokens, "-r", args.runs, "-lm", "none"
    return Samples(
        llama_cpp.llama_bench(llama_cpp.BUILD / "bin/llama-bench", weights, args.threads, flags)["samples_ts"]
    )


def time_transformers(model: Model, args: Namespace) -> Samples:
    from onelook.measure.parity.reference import Reference, be_quiet

    be_quiet()
    torch.set_num_threads(args.threads)
    reference, prompt = Reference(model.base, None, False, "bfloat16", "cpu"), torch.tensor([[32]])
    return rates(lambda count: reference.model.generate(prompt, max_new_tokens=count).shape[1] - 1, args)


def time_onelook(model: Model, args: Namespace) -> dict[int, Samples]:
    def decode(streams: int, count: int) -> int:
        engine.clear_cache()
        running = [engine.generate(chr(ord("A") + number), raw=True, max_tokens=count) for number in range(streams)]
        return sum(generation.result().usage.output_tokens for generation in running)

    with replace(model, adapter=None).load(device="cpu", dtype=args.dtype, threads=args.threads) as engine:
        return {streams: rates(partial(decode, streams), args) for streams in (1, STREAMS)}


def rows(model: Model, args: Namespace, bytes_a_second: float) -> Iterator[Sequence[object]]:
    def row(name: str, speeds: Samples, streams: int = 1) -> Sequence[object]:
        return name, speeds, f"{speeds.median / streams * bytes_a_step(model) / bytes_a_second:.0%}"

    if "llama.cpp" in args.engines:
        yield row("llama.cpp", time_llama(model, args))
    if "transformers" in args.engines:
        yield row("Transformers", in_own_process(time_transformers, model, args))
    if "onelook" in args.engines:
        ours = in_own_process(time_onelook, model, args)
        yield row("onelook", ours[1])
        yield row(f"onelook, {STREAMS} streams together", ours[STREAMS], STREAMS)


def main() -> None:
    parser = parser_for(__doc__, model="0.8b")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--tokens", type=positive, default=32, help="to decode in each run")
    parser.add_argument("--runs", type=positive, default=3)
    parser.add_argument("--threads", type=positive, default=usable_cores())
    args = parser.parse_args()
    model, reading = find_model(args.model), in_own_process(bandwidth, args.threads)
    head = f"Generation, {model.name}", "Tokens a second", f"Share of {reading / 1e9:.0f} GB/s"
    print_table(head, rows(model, args, reading))


if __name__ == "__main__":
    main()
