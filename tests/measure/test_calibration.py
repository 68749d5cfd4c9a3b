import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from onelook.measure.calibration import fit_calibration
from onelook.measure.recalibration import recalibrated
from onelook.protocol.calibration import Calibration, FittedModel
from onelook.protocol.errors import SetupError
from onelook.protocol.outcomes import distribution, outcomes
from onelook.protocol.questions import Choice, Noul
from support.answered import answered, simulate

QUESTIONS = {"pick": Choice(criteria=["a", "b", "c"]), "open": Noul(instructions="Open?")}


def rows(count, pick=(1, 0), open=(1, 0), seed=0):
    """`pick` and `open` are each question's true temperature and biases."""
    random = np.random.default_rng(seed)
    drawn = {"pick": simulate(random, count, 3, *pick), "open": simulate(random, count, 2, *open)}
    return [
        (
            {name: outcomes(QUESTIONS[name])[truth[n]] for name, (_, truth) in drawn.items()},
            {name: shares[n] for name, (shares, _) in drawn.items()},
        )
        for n in range(count)
    ]


def test_it_recovers_known_temperatures_and_biases_and_adds_no_others():
    data = rows(3000, pick=(3, np.array([1, 0, -1])), open=(0.5, 0))
    fit = fit_calibration(answered(QUESTIONS, data))
    assert fit.calibration.temperatures == pytest.approx({"choice": 3, "noul": 0.5}, rel=0.08)
    assert fit.calibration.bias(QUESTIONS["pick"]) == pytest.approx([1, 0, -1], abs=0.15)
    assert fit.calibration.bias(QUESTIONS["open"]) == [0, 0]
    assert fit.after.log_loss < 0.7 * fit.before.log_loss
    assert fit.after.calibration_error < 0.02 < fit.before.calibration_error


def test_the_loss_before_is_scikit_learns():
    data = [({"pick": expected["pick"]}, shares) for expected, shares in rows(100, pick=(2, 0))]
    reference = log_loss([expected["pick"] for expected, _ in data], [shares["pick"] for _, shares in data])
    assert fit_calibration(answered(QUESTIONS, data)).before.log_loss == pytest.approx(reference)


def test_a_calibrated_model_and_one_that_is_always_right_are_left_alone():
    certain = [({"open": n % 2 == 0}, {"open": [1 - n % 2, n % 2]}) for n in range(100)]
    for data in (rows(1000), certain):
        fit = fit_calibration(answered(QUESTIONS, data))
        assert (fit.calibration.temperatures, fit.calibration.biases, fit.after) == ({}, [], fit.before)


def test_copies_of_a_screenshot_never_vouch_for_each_other():
    """Twelve coin flips, each repeated 40 times, lean one way by chance. Only a split by row would believe it."""
    data = [({"open": n % 12 < 7}, {"open": [0.5, 0.5]}) for n in range(1, 481)]
    assert fit_calibration(answered(QUESTIONS, data)).calibration.biases
    assert not fit_calibration(answered(QUESTIONS, data, subject=lambda number: number % 12)).calibration.biases


def test_each_fold_is_scored_by_a_fit_to_the_other_screenshots():
    found = answered(QUESTIONS, rows(200, pick=(4, 0), open=(4, 0)), subject=lambda number: (number - 1) // 2)
    fit = fit_calibration(found)
    assert (sorted(fit.calibration.temperatures), fit.calibration.biases) == (["choice", "noul"], [])
    subjects, losses = sorted({each.subject for each in found.examples}), []
    for fold in range(5):
        held_out = [each for each in found.examples if each.subject in subjects[fold::5]]
        others = replace(found, examples=[each for each in found.examples if each not in held_out])
        scored = recalibrated(replace(found, examples=held_out), fit_calibration(others).calibration)
        losses += [
            -np.log(list(distribution(each.answers[name]).values())[label])
            for each in scored.examples
            for name, (label,) in each.labels.items()
        ]
    assert fit.after.log_loss == pytest.approx(np.mean(losses), abs=1e-4)


def test_few_labels_get_a_temperature_only_and_fewer_are_refused():
    fit = fit_calibration(answered(QUESTIONS, rows(29, pick=(8, np.array([2, 0, -2])))))
    assert (list(fit.calibration.temperatures), fit.calibration.biases) == (["choice"], [])
    assert [(each.name, each.labels_needed) for each in fit.biases] == [("pick", 45), ("open", 30)]
    with pytest.raises(SetupError, match="at least 10"):
        fit_calibration(answered(QUESTIONS, rows(9)))


def test_answers_that_were_already_calibrated_lead_to_the_same_calibration():
    raw = answered(QUESTIONS, rows(1000, pick=(3, np.array([1, 0, -1])), open=(2, 0)))
    pick = QUESTIONS["pick"].model_dump(exclude_none=True)
    earlier = {"temperatures": {"choice:3": 1.5, "score": 7.0}, "biases": [{"question": pick, "biases": {"b": 2.0}}]}
    direct = fit_calibration(raw).calibration
    composed = fit_calibration(recalibrated(raw, Calibration.model_validate(earlier))).calibration
    assert composed.temperatures["score"] == 7

    def shares(found):
        return [p for each in found.examples for p in distribution(each.answers["pick"]).values()]

    assert shares(recalibrated(raw, composed)) == pytest.approx(shares(recalibrated(raw, direct)), abs=0.01)
    assert shares(recalibrated(recalibrated(raw, composed), Calibration())) == pytest.approx(shares(raw))


def test_another_models_calibration_is_refused():
    with pytest.raises(SetupError, match="fitted to other"):
        recalibrated(answered(QUESTIONS, rows(1)), Calibration(model=FittedModel(name="other", fingerprint="x")))


def test_saving_replaces_only_a_calibration(tmp_path):
    fit, path = fit_calibration(answered(QUESTIONS, rows(50, pick=(5, 0)))), tmp_path / "calibration.json"
    fit.save(path), fit.save(path)
    assert Calibration.read(path) == fit.calibration
    assert json.loads(path.read_bytes())["version"] == 1
    for other in ("file,q_expected\n", '{"q": {"type": "noul"}}', "[1]"):
        path.write_text(other)
        with pytest.raises(SetupError, match="left as it is"):
            fit.save(path)
        assert path.read_text() == other
