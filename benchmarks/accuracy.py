"""Holds onelook's answers against Transformers + PEFT, in each precision, and prints a Markdown table.

    python benchmarks/accuracy.py TWIN REQUEST.json... --oracle oracle.py --saved FOLDER

A file holds one request, or an object of named requests. The oracle's answers are kept in FOLDER, since they are slow.
Questions that type a control token are left out: there onelook differs from the reference on purpose.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

Answers = dict[tuple[str, str], list[float]]
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {"dtype": "float32", "reference": True},
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int16": {"dtype": "int16"},
    "int8": {"dtype": "int8"},
}


def read_requests(paths: list[Path], without: list[str]) -> dict[str, dict[str, Any]]:
    bodies = {}
    for path in paths:
        content = json.loads(path.read_bytes())
        for name, body in ({path.stem: content} if "questions" in content else content).items():
            questions = {key: q for key, q in body["questions"].items() if "<|" not in json.dumps([q, body["state"]])}
            if questions and name not in without:
                bodies[name] = body | {"questions": questions}
    return bodies


def oracle_answers(args: argparse.Namespace, bodies: dict[str, dict[str, Any]], dtype: str) -> Answers:
    saved = args.saved / f"{dtype}.jsonl"
    if not saved.exists():
        args.saved.mkdir(parents=True, exist_ok=True)
        files = [args.saved / f"{name}.json" for name in bodies]
        for file, body in zip(files, bodies.values(), strict=True):
            file.write_text(json.dumps(body))
        command = [sys.executable, args.oracle, args.twin, *files, "--dtype", dtype, "--reuse"]
        saved.write_bytes(subprocess.check_output(command))
    return {
        (line["request"].removesuffix(".json"), question): list(options.values())
        for line in map(json.loads, saved.read_text().splitlines())
        for question, options in line["probabilities"].items()
    }


def our_answers(twin: Path, bodies: dict[str, dict[str, Any]], setting: str) -> Answers:
    import onelook
    from onelook.protocol.wire import parse_request

    with onelook.load(twin / "base", adapter=twin / "adapter", **SETTINGS[setting]) as engine:
        return {
            (name, question): list(answer.probabilities.values())
            for name, body in bodies.items()
            for question, answer in engine.submit(parse_request(body)).result().choices.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("twin", type=Path)
    parser.add_argument("requests", type=Path, nargs="+")
    parser.add_argument("--oracle", type=Path, required=True)
    parser.add_argument("--saved", type=Path, required=True)
    parser.add_argument("--without", nargs="*", default=[], help="names of requests to leave out")
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--strict", action="store_true", help="skip Transformers in BF16, and take its error as 0")
    args = parser.parse_args()
    bodies = read_requests(args.requests, args.without)
    exact = oracle_answers(args, bodies, "float32")
    rough = exact if args.strict else oracle_answers(args, bodies, "bfloat16")

    from onelook.measure.gate import check_gate

    print(f"{len(bodies)} requests, {len(exact)} questions\n")
    print("| Setting | Largest error | Allowed | Changed choices | Passes |\n|---|---|---|---|---|")
    for setting in ["Transformers in BF16"] * (not args.strict) + args.settings:
        ours = our_answers(args.twin, bodies, setting) if setting in SETTINGS else rough
        verdict = check_gate(ours, exact, None if setting in ("plain", "float32") else rough)
        print(
            f"| {setting} | {verdict.error:.2g} | {verdict.allowed:.2g} | {verdict.flips} | {verdict.passed} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
