"""What every recipe does around its wording: asking in several orders, averaging, and calibrating."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onelook.model.qwen import Logits
from onelook.prompt.images import Picture
from onelook.prompt.prompts import Plan
from onelook.prompt.recipes.common import Variant, Wording, check_prompt_count
from onelook.protocol.calibration import Calibration, option_keys
from onelook.protocol.questions import Question, Score
from onelook.protocol.request import Request

Probabilities = NDArray[np.float64]


@dataclass(frozen=True)
class Recipe:
    wording: Wording
    calibration: Calibration

    def plan(self, request: Request, pictures: Sequence[Picture]) -> Plan[dict[str, Probabilities]]:
        """For each question, a probability for each option or level. A noul's are yes, then no.

        `pictures` are the request's images, in order. Only their sizes are used, so they need not be decoded yet.
        """
        shifts = {name: _shifts(question, request.orders) for name, question in request.questions.items()}
        check_prompt_count(sum(map(len, shifts.values())))
        variants = [Variant(name, request.questions[name], shift) for name, own in shifts.items() for shift in own]
        rows = iter((yield from self.wording.ask(request, pictures, variants)))
        return {
            name: self._probabilities(request.questions[name], {shift: next(rows) for shift in own})
            for name, own in shifts.items()
        }

    def _probabilities(self, question: Question, logits_by_shift: dict[int, Logits]) -> Probabilities:
        """Average over the orders and calibrate, in log space: a high temperature brings tiny probabilities back."""
        with np.errstate(invalid="ignore"):  # logits that are not finite give NaN, which `answer` reports
            unrotated = [np.roll(_log_softmax(logits), shift) for shift, logits in logits_by_shift.items()]
            summed = np.logaddexp.reduce(unrotated)
            calibrated = summed / self.calibration.temperature(question) + self.calibration.bias(question)
            return np.exp(_log_softmax(calibrated))


def _shifts(question: Question, orders: int) -> list[int]:
    """Evenly spaced rotations of the options. A score's levels have an order that means something, and keep it."""
    count = 1 if isinstance(question, Score) else len(option_keys(question))
    orders = min(orders, count)
    return [number * count // orders for number in range(orders)]


def _log_softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return result
