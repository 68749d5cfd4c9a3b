"""The engines that take turns. In its turn an engine starts, warms up, answers each of its workloads once, and ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.models import Model
from benchmarks.peers import ik_llama_cpp, llama_cpp, openvino_env
from benchmarks.servers import Reply, Server, serve
from benchmarks.startup import command_seconds
from onelook.measure.workloads import Workload, warm_up_workload

FIRST_ANSWER = "first-answer"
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


@dataclass
class Contender:
    name: str
    play: Callable[[], Turn]
    turns: list[Turn] = field(default_factory=list)


def onelook(model: Model, dtype: str, threads: int, workloads: Sequence[Workload]) -> Contender:
    """With the server's default settings, but for its cache: only the system prompt's state is kept."""
    flags = *model.flags, "--device", "cpu", "--dtype", dtype, "--threads", threads

    def play() -> Turn:
        with serve(*flags, "--cache-size", 0) as server:
            server.ask(warm_up_workload(with_image=False).body)
            turn = _over_http(server, server.ask, workloads)
        turn.seconds[FIRST_ANSWER] = command_seconds("decide", "-", *flags, given=workloads[0].body)
        return turn

    return Contender("onelook" if dtype == "auto" else f"onelook {dtype}", play)


def llama(model: Model, kind: str, threads: int, workloads: Sequence[Workload]) -> Contender:
    files = llama_cpp.converted(model, "decoder", kind), llama_cpp.converted(model, "vision", kind)

    def play() -> Turn:
        with llama_cpp.serve(*files, threads) as server:
            return _over_http(server, partial(llama_cpp.ask, server), workloads)

    return Contender(f"llama.cpp {kind.upper()}", play)


def ik_llama(model: Model, kind: str, threads: int, ours: Contender) -> Contender:
    """Its prompt has as many tokens as onelook computed for the long text, so onelook must have the first turn."""
    ik_llama_cpp.install()
    decoder = llama_cpp.converted(model, "ik-decoder", kind)

    def play() -> Turn:
        return Turn(
            {LONG_TEXT: ik_llama_cpp.prompt_seconds(decoder, ours.turns[0].computed_tokens[LONG_TEXT], threads)}
        )

    return Contender(f"ik_llama.cpp {kind.upper()}", play)


def openvino(model: Model, threads: int, workloads: Sequence[Workload]) -> Contender:
    folder, precision = openvino_env.exported(model), "bf16" if cpu_has_bfloat16() else "f32"

    def play() -> Turn:
        with openvino_env.serve(folder, precision, threads) as server:
            for workload in workloads:  # It prepares its kernels for each new shape, which is not counted.
                server.ask(workload.body)
            return _over_http(server, server.ask, workloads)

    return Contender(f"OpenVINO {precision.upper()}", play)


def cpu_has_bfloat16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text(encoding="utf-8")


def _over_http(server: Server, ask: Callable[[bytes], Reply], workloads: Sequence[Workload]) -> Turn:
    ask(warm_up_workload(with_image=True).body)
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
