"""onelook beside Flide on a GPU, from a request's bytes to its response, with nothing cached.

Flide does not run Cua-S1, so both engines ask the base model with no adapter, in their stock prompts. Each runs in a
process of its own, and they take turns. `pip install flide torchvision` brings the peer.
"""

import gc
import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from benchmarks.arguments import parser_for, positive
from benchmarks.cua_prompt import is_screenshot
from benchmarks.models import Model, find_model
from benchmarks.tables import print_table
from benchmarks.timing import Samples, figure, timed
from benchmarks.workloads import accessibility_tree, find_workloads
from onelook.measure import machine
from onelook.measure.workloads import screenshot

ENGINES = "onelook", "Flide"
CLIENTS, ROUNDS = 32, 3
Ask = Callable[[bytes], object]


class Onelook:
    def __init__(self, model: Model) -> None:
        import onelook

        self._engine = onelook.load(model.base, recipe="stock", device="cuda", cache_size=0)
        assert not self._engine.info.fallbacks, self._engine.info.fallbacks
        self.alone: Ask = self.among_others

    def among_others(self, body: bytes) -> object:
        from onelook.protocol.wire import parse_request

        return self._engine.submit(parse_request(body)).result()


class Flide:
    """As `flide serve` sets it up. A lone request skips the server's batcher, which is quicker."""

    def __init__(self, model: Model) -> None:
        from flide import Engine
        from flide.api.schema import SystemOneRequest
        from flide.runtime.online import Batcher

        self._engine, self._parse = Engine(str(model.base)), SystemOneRequest.model_validate_json
        self._batcher = Batcher(self._engine)

    def alone(self, body: bytes) -> object:
        return self._engine.decide(self._parse(body))

    def among_others(self, body: bytes) -> object:
        request = self._parse(body)
        plan = self._batcher.plan(request).result()
        branches, _ = self._batcher.forward(plan).result()
        return self._batcher.finish(request, plan, branches).result()


_engine: Onelook | Flide
"""The one engine of a worker process."""


def _load(name: str, model: Model) -> None:
    global _engine
    _engine = Flide(model) if name == "Flide" else Onelook(model)
    gc.collect()
    gc.freeze()  # Both engines' servers do this.


def _milliseconds(bodies: list[bytes]) -> float:
    return 1000 * Samples(timed(_engine.alone, body)[0] for body in bodies).median


def _requests_a_second(bodies: list[bytes]) -> float:
    with ThreadPoolExecutor(CLIENTS) as clients:
        return len(bodies) / timed(lambda: list(clients.map(_engine.among_others, bodies)))[0]


def _body(state: Any, questions: object) -> bytes:
    """Flide takes a screenshot only beside the state."""
    shown = {"state": "The screen.", "images": [state["image"]]} if is_screenshot(state) else {"state": state}
    return json.dumps(shown | {"questions": questions}).encode()


def _cases(runs: int) -> Iterator[tuple[str, Callable[[list[bytes]], float], list[bytes]]]:
    headline = {workload.name: json.loads(workload.body) for workload in find_workloads([])}
    for name, body in headline.items():
        yield f"`{name}`, ms", _milliseconds, [_body(body["state"], body["questions"])] * runs
    eight = headline["eight-questions"]["questions"]
    texts = [_body(f"Window {number}\n{accessibility_tree(12)}", eight) for number in range(4 * CLIENTS)]
    yield "Eight questions about a text, ms", _milliseconds, texts[:runs]
    yield f"The same from {CLIENTS} clients, requests/s", _requests_a_second, texts
    screens = [_body(screenshot(640, 480, seed), eight) for seed in range(2 * CLIENTS)]
    yield f"`eight-questions` from {CLIENTS} clients, requests/s", _requests_a_second, screens


def main() -> None:
    parser = parser_for(__doc__, model="0.8b", dtype=False)
    parser.add_argument("--runs", type=positive, default=15, help="requests in each of three rounds")
    args = parser.parse_args()
    model = find_model(args.model)
    print(machine.environment("cuda"), end="\n\n", flush=True)
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in ENGINES]
        for worker, name in zip(workers, ENGINES, strict=True):
            worker.submit(_load, name, model).result()

        def row(name: str, measure: Callable[[list[bytes]], float], bodies: list[bytes]) -> list[object]:
            _, *rounds = ([worker.submit(measure, bodies).result() for worker in workers] for _ in range(1 + ROUNDS))
            ours, theirs = map(Samples, zip(*rounds, strict=True))
            lead = theirs.median / ours.median if measure is _milliseconds else ours.median / theirs.median
            return [name, ours, theirs, f"{figure(lead)}×"]

        print_table([model.name, *ENGINES, "onelook's lead"], (row(*case) for case in _cases(args.runs)))


if __name__ == "__main__":
    main()
