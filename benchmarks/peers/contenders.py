"""The engines that take turns. In a turn, an engine that has warmed up answers each of its workloads once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.models import Model
from benchmarks.peers import ik_llama_cpp, llama_cpp, openvino_env
from benchmarks.servers import Reply, Server, serve
from benchmarks.startup import command_seconds
from benchmarks.timing import Samples
from onelook.measure.workloads import Workload, warm_up_workload

LONG_TEXT = "long-text"


@dataclass
class Turn:
    """What one turn measured, under the name of each workload."""

    seconds: dict[str, float] = field(default_factory=dict)
    prompt_tokens: dict[str, int] = field(default_factory=dict)
    computed_tokens: dict[str, int] = field(default_factory=dict)
    """Only onelook tells these."""
    probabilities: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    peak_bytes: int | None = None


Play = Callable[[], Turn]


@dataclass(eq=False)
class Contender:
    """`start` loads the engine and warms it up. It can then play any number of turns, until the block ends."""

    name: str
    start: Callable[[], AbstractContextManager[Play]]
    turns: list[Turn] = field(default_factory=list)
    first_answers: Samples = field(default_factory=Samples)
    """The seconds of a whole `onelook decide`, where that is measured."""


def onelook(model: Model, dtype: str, threads: int, workloads: Sequence[Workload], *, decide: bool) -> Contender:
    """The server has its default settings, but for its cache: only the system prompt's state is kept.

    With `decide`, the command answers the first workload after each server, which leaves the files in the page cache.
    """
    flags = *model.flags, "--device", "cpu", "--dtype", dtype, "--threads", threads

    @contextmanager
    def start() -> Iterator[Play]:
        with serve(*flags, "--cache-size", 0) as server:
            for with_image in (False, True):
                server.ask(warm_up_workload(with_image).body)
            yield partial(_over_http, server, server.ask, workloads)
        if decide:
            contender.first_answers.append(command_seconds("decide", "-", *flags, given=workloads[0].body))

    contender = Contender("onelook" if dtype == "auto" else f"onelook {dtype}", start)
    return contender


def llama(model: Model, kind: str, threads: int, workloads: Sequence[Workload]) -> Contender:
    files = llama_cpp.converted(model, "decoder", kind), llama_cpp.converted(model, "vision", kind)

    @contextmanager
    def start() -> Iterator[Play]:
        with llama_cpp.serve(*files, threads) as server:
            llama_cpp.ask(server, warm_up_workload(with_image=True).body)
            yield partial(_over_http, server, partial(llama_cpp.ask, server), workloads)

    return Contender(f"llama.cpp {kind.upper()}", start)


def ik_llama(model: Model, kind: str, threads: int, ours: Contender) -> Contender:
    """Its prompt has as many tokens as onelook computed for the long text, so onelook must have the first turn."""
    ik_llama_cpp.install()
    decoder = llama_cpp.converted(model, "ik-decoder", kind)

    def play() -> Turn:
        tokens = ours.turns[0].computed_tokens[LONG_TEXT]
        return Turn({LONG_TEXT: ik_llama_cpp.prompt_seconds(decoder, tokens, threads)})

    return Contender(f"ik_llama.cpp {kind.upper()}", lambda: nullcontext(play))


def openvino(model: Model, threads: int, workloads: Sequence[Workload]) -> Contender:
    folder, precision = openvino_env.exported(model), "bf16" if cpu_has_bfloat16() else "f32"

    @contextmanager
    def start() -> Iterator[Play]:
        with openvino_env.serve(folder, precision, threads) as server:
            play = partial(_over_http, server, server.ask, workloads)
            play()  # OpenVINO prepares its kernels for each new shape, and that is not counted.
            yield play

    return Contender(f"OpenVINO {precision.upper()}", start)


def cpu_has_bfloat16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text(encoding="utf-8")


def _over_http(server: Server, ask: Callable[[bytes], Reply], workloads: Sequence[Workload]) -> Turn:
    turn = Turn()
    for workload in workloads:
        reply = ask(workload.body)
        answers, usage = reply.json()["answers"], reply.json()["usage"]
        turn.seconds[workload.name], turn.prompt_tokens[workload.name] = reply.seconds, usage["input_tokens"]
        if "x_computed_tokens" in usage:
            turn.computed_tokens[workload.name] = usage["x_computed_tokens"]
        turn.probabilities[workload.name] = {
            name: [share for _, share in sorted(own["probabilities"].items())] for name, own in answers.items()
        }
    turn.peak_bytes = server.peak_bytes()
    return turn
