"""The parity report, as Markdown or JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic_core import to_jsonable_python

from onelook.measure.parity.verdicts import DecisionVerdict, GenerationVerdict

_SAME = {True: "equal", False: "**differ**", None: "-"}


@dataclass(frozen=True)
class Report:
    model: str
    notice: str | None
    recipe: str | None
    device: str
    dtype: str
    threads: int
    versions: dict[str, str]
    decisions: list[DecisionVerdict]
    generations: list[GenerationVerdict]

    @property
    def passed(self) -> bool:
        return all(x.passed for x in self.decisions) and all(x.passed for x in self.generations)

    def json(self) -> str:
        return json.dumps({"passed": self.passed, **to_jsonable_python(self, inf_nan_mode="null")})

    def markdown(self) -> str:
        versions = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        blocks = [
            f"# Parity: {'passed' if self.passed else 'FAILED'}",
            f"{_code(self.model)} on {self.device} in {self.dtype}, with {self.threads} threads, against "
            f"Transformers + PEFT on the CPU in float32 ({versions}).",
            *([_code(self.notice)] if self.notice else []),
            *self._decisions(),
            *self._generations(),
        ]
        return "\n\n".join(blocks)

    def _decisions(self) -> Iterator[str]:
        if not self.recipe:
            yield "No decision was compared, because the model has no known recipe: pass `--recipe`."
        if not self.decisions:
            return
        yield f"## Decisions ({self.recipe} recipe)"
        head = ["Image features (allowed)", "Probabilities (allowed)", "Changed choices", "Verdict"]
        rows = [
            [
                *(_code(x.name), str(x.questions), _SAME[x.token_ids], _SAME[x.pixels], _SAME[x.positions]),
                _against(x.feature_error, x.features_allowed),
                _against(x.probability_error, x.probabilities_allowed),
                str(x.changed_choices),
                "pass" if x.passed else "**FAIL**",
            ]
            for x in self.decisions
        ]
        yield _table(["Request", "Questions", "Token ids", "Pixels", "3D positions", *head], rows)

    def _generations(self) -> Iterator[str]:
        if not self.generations:
            return
        yield "## Greedy generation"
        theirs = "float32, cpu" if self.dtype == "float32" else f"bfloat16, {self.device}"
        head = ["Margin there (near-tie)", "onelook tokens/s", f"Transformers tokens/s ({theirs})", "Verdict"]
        rows = [
            [
                *(
                    x.name,
                    _SAME[False not in (x.token_ids, x.pixels, x.positions)],
                    str(x.window),
                    f"{x.agreement:.0%}",
                ),
                "-" if x.first_difference is None else str(x.first_difference),
                _against(x.margin, x.near_tie),
                *(f"{speed:.1f}" if speed else "-" for speed in (x.tokens_per_second, x.reference_tokens_per_second)),
                "**FAIL**" if not x.passed else "pass" if x.first_difference is None else "pass (near-tie)",
            ]
            for x in self.generations
        ]
        yield _table(["Prompt", "Inputs", "Match window", "Agreement", "First difference", *head], rows)
        texts = [[x.name, _code(repr(x.text)), _code(repr(x.reference_text))] for x in self.generations]
        yield _table(["Prompt", "onelook", "Transformers (float32)"], texts)


def _against(value: float | None, limit: float | None) -> str:
    return "-" if value is None else f"{value:.2g} ({limit:.2g})"


def _code(text: str) -> str:
    """Text that stays text in Markdown, inside a table too, and in a terminal."""
    text = "".join(char if char.isprintable() else " " for char in text).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
