"""The accuracy gate: holds onelook's answers against Transformers + PEFT, in each precision.

The requests are the headline workloads and twelve smaller ones, or those in the given files. A file holds one request,
or an object of named requests. The oracle is slow, so its answers are kept for later runs. The status is 1 if any
setting but int8 fails.
"""

import hashlib
import json
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.arguments import parser_for
from benchmarks.cua_prompt import is_screenshot
from benchmarks.models import CACHE, Model, find_model, made_once
from benchmarks.tables import print_table
from benchmarks.timing import in_own_process
from benchmarks.workloads import accessibility_tree
from onelook.measure.gate import check_gate, probabilities_of
from onelook.measure.workloads import headline_workloads, make_workload, screenshot
from onelook.protocol.answers import Response
from onelook.protocol.wire import parse_request

Bodies = Mapping[str, dict[str, Any]]
Answers = dict[tuple[str, str], list[float]]
"""Probabilities under the names of the request and of the question."""

SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {"dtype": "float32", "reference": True},
    **{dtype: {"dtype": dtype} for dtype in ("float32", "int16", "bfloat16", "int8")},
}


def built_in_requests() -> Bodies:
    """Beside the headline workloads, there are screenshots that must be resampled, and texts in several scripts."""
    sizes = (96, 64), (320, 240), (333, 517), (500, 300), (720, 130), (640, 384)
    texts = "Save changes?", "„Änderungen speichern?“ 保存 取消", "नमस्ते दुनिया", {"dialog": ["Save", None, 2.5]}
    states = [screenshot(*size, seed=10 + seed) for seed, size in enumerate(sizes)]
    workloads, chance = headline_workloads(), random.Random(0)
    for number, state in enumerate([*states, *texts, accessibility_tree(4), accessibility_tree(12)]):
        options = [[f"Open item {chance.random():.3f} {n}" for n in range(count)] for count in (2, 3, 6)]
        workloads.append(make_workload(f"small-{number}", state, {f"Open row {n}.": x for n, x in enumerate(options)}))
    return {workload.name: json.loads(workload.body) for workload in workloads}


def read_requests(paths: Sequence[Path]) -> Bodies:
    """Questions that type a control token are left out, since onelook keeps those as text on purpose."""
    bodies = {}
    for path in paths:
        content = json.loads(path.read_bytes())
        for name, body in ({"": content} if "questions" in content else content).items():
            kept = {key: q for key, q in body["questions"].items() if "<|" not in json.dumps([q, body["state"]])}
            if kept:
                bodies[f"{path}:{name}"] = body | {"questions": kept}
    return bodies


def oracle_answers(model: Model, bodies: Bodies, dtype: str, device: str = "cpu") -> Answers:
    folder = CACHE / f"{model.key}-oracle" / f"transformers-{version('transformers')}-{device}-{dtype}"
    files = {name: folder / hashlib.sha256(json.dumps(body).encode()).hexdigest() for name, body in bodies.items()}
    for with_image in (False, True):  # Each adapter has a model of its own, and one at a time is in memory.
        own = {files[name]: body for name, body in bodies.items() if is_screenshot(body["state"]) == with_image}
        if missing := {file: body for file, body in own.items() if not file.exists()}:
            in_own_process(_save_oracle_answers, model, missing, dtype, device)
    return {
        (name, question): list(options.values())
        for name, file in files.items()
        for question, options in json.loads(file.read_bytes()).items()
    }


def _save_oracle_answers(model: Model, bodies: Mapping[Path, dict[str, Any]], dtype: str, device: str) -> None:
    sys.modules["fla"] = None  # type: ignore[assignment]  # Transformers would use it on a GPU, where it rounds float32.
    from benchmarks.oracle import Oracle
    from onelook.measure.parity.reference import be_quiet

    be_quiet()
    oracle = Oracle(model.base, model.adapter, dtype, device)
    for file, body in bodies.items():
        answers = json.dumps(oracle.probabilities(body, reuse=True))
        made_once(file, lambda path: path.write_text(answers, encoding="utf-8"))  # noqa: B023, as it is called at once


def as_answers(responses: Mapping[str, Response]) -> Answers:
    return {(name, key): own for name, response in responses.items() for key, own in probabilities_of(response).items()}


def our_answers(model: Model, bodies: Bodies, setting: str) -> Answers:
    with model.load(device="cpu", **SETTINGS[setting]) as engine:
        return as_answers({name: engine.submit(parse_request(body)).result() for name, body in bodies.items()})


def main() -> None:
    parser = parser_for(__doc__, model="tiny", dtype=False)
    parser.add_argument("requests", type=Path, nargs="*", help="files of choice questions")
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()
    model, bodies = find_model(args.model), read_requests(args.requests) if args.requests else built_in_requests()
    exact, rough = (oracle_answers(model, bodies, dtype) for dtype in ("float32", "bfloat16"))
    failed = []

    def rows() -> Iterator[Sequence[object]]:
        own = check_gate(rough, exact, rough)
        yield "Transformers in BF16", f"{own.error:.2g}", "", own.flips, ""
        for setting in args.settings:
            ours = in_own_process(our_answers, model, bodies, setting)
            gate = check_gate(ours, exact, None if SETTINGS[setting]["dtype"] == "float32" else rough)
            if not gate.passed and setting != "int8":
                failed.append(setting)
            name = "The plain path in float32" if setting == "plain" else f"`{setting}`"
            yield name, f"{gate.error:.2g}", f"{gate.allowed:.2g}", gate.flips, "yes" if gate.passed else "**no**"

    title = f"{model.name}, {len(bodies)} requests, {len(exact)} questions"
    print_table([title, "Largest error", "Allowed", "Clear choices changed", "Passes"], rows())
    if failed:
        sys.exit(f"outside the gate: {', '.join(failed)}")


if __name__ == "__main__":
    main()
