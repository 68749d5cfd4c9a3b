"""Stored answers as they would have been under another calibration. No model is needed for that."""

import math
from dataclasses import replace
from pathlib import Path

from onelook.batches.run import PathName
from onelook.measure.dataset import Examples
from onelook.protocol.answers import Answer, answer
from onelook.protocol.calibration import Calibration
from onelook.protocol.errors import SetupError
from onelook.protocol.outcomes import distribution
from onelook.protocol.questions import Question

_SMALLEST = 2.0**-54
"""What a stored probability of 0 stands for. A noul stores only its yes, which rounds to 1 when no is below this."""


def recalibrated(found: Examples, calibration: PathName | Calibration) -> Examples:
    """The calibration that the answers went through, if any, is undone first."""
    new = calibration if isinstance(calibration, Calibration) else Calibration.read(Path(calibration))
    name, fingerprint, old = fitted_model(found)
    new.check_model(name, fingerprint)
    if any(example.answers.keys() - example.questions.keys() for example in found.examples):
        raise SetupError(f"{found.path} does not hold its questions: give the requests, and name it with --answers")
    maps: dict[int, tuple[float, list[float]]] = {}  # by question object, which the rows of a sheet share

    def convert(question: Question, given: Answer) -> Answer:
        if id(question) not in maps:
            ratio = old.temperature(question) / new.temperature(question)
            biases = zip(new.bias(question), old.bias(question), strict=True)
            maps[id(question)] = ratio, [added - removed * ratio for added, removed in biases]
        ratio, shifts = maps[id(question)]
        logits = [math.log(p) * ratio + shift for p, shift in zip(probabilities(given), shifts, strict=True)]
        top = max(logits)
        total = sum(math.exp(logit - top) for logit in logits)
        return answer(question, [math.exp(logit - top) / total for logit in logits])

    examples = [
        replace(each, answers={name: convert(each.questions[name], given) for name, given in each.answers.items()})
        for each in found.examples
    ]
    model = found.model and found.model.model_copy(update={"calibration": new.model_dump(mode="json")})
    notes = [] if isinstance(calibration, Calibration) else [f"The answers of {found.path} go through {calibration}."]
    return replace(found, examples=examples, model=model, notes=found.notes + notes)


def fitted_model(found: Examples) -> tuple[str, str, Calibration]:
    """The name and fingerprint of the model that answered, and the calibration that its answers went through."""
    model = found.model
    if model is None or model.model_fingerprint is None:
        raise SetupError(
            "these answers do not say which model gave them, since onelook 0.1.0 wrote or served them. Run "
            "`onelook batch` on them once more: it records the model, and asks nothing again"
        )
    return model.name, model.model_fingerprint, Calibration.model_validate(model.calibration or {})


def probabilities(given: Answer) -> list[float]:
    """An answer's probabilities in the order of its outcomes, all above zero so that each has a logarithm."""
    return [probability or _SMALLEST for probability in distribution(given).values()]
