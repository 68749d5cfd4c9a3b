import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, brier_score_loss, confusion_matrix

from onelook.measure.comparison import compare_examples
from onelook.measure.evaluation import score
from onelook.measure.metrics import accuracy
from onelook.protocol.errors import SetupError
from onelook.protocol.questions import Choice, Noul, Score
from support.answered import answered

QUESTIONS = {
    "pick": Choice(criteria=["a", "b", "3"]),
    "open": Noul(instructions="Open?"),
    "rate": Score(criteria=["low", "mid", "high"]),
}
ROWS = [
    (
        {"pick": "a", "open": True, "rate": 2},
        {"pick": [0.94, 0.03, 0.03], "open": [0.04, 0.96], "rate": [0, 0.25, 0.75]},
    ),
    ({"pick": "a", "open": True, "rate": None}, {"pick": [0.3, 0.45, 0.25], "open": [0.73, 0.27]}),
]


def test_a_small_case_worked_out_on_paper():
    found = score(answered(QUESTIONS, ROWS))
    assert (found.accuracy.right, found.accuracy.count) == (3, 5)
    # Bins: {0.94 right, 0.96 wrong}, {0.75 right, 0.73 right}, {0.45 wrong}.
    assert found.calibration_error == pytest.approx((2 * 0.45 + 2 * 0.26 + 0.45) / 5)
    assert [(m.line, m.question, m.answer) for m in found.mistakes] == [(1, "open", False), (2, "pick", "b")]
    # Confidences: 0.91, 0.92, 0.625, 0.175, 0.46.
    cuts = {cut.threshold: (cut.coverage, cut.accuracy and cut.accuracy.value) for cut in found.by_confidence}
    assert [cuts[t] for t in (0, 0.3, 0.6, 0.9, 0.95)] == [(1, 0.6), (0.8, 0.75), (0.6, 2 / 3), (0.4, 0.5), (0, None)]
    assert {name: own.value for name, own in found.by_question.items()} == {"pick": 0.5, "open": 0.5, "rate": 1}
    assert found.confusion["open"] == {"yes": {"yes": 1, "no": 1}, "no": {}}
    assert found.confusion["rate"] == {"high": {"high": 1}}


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    shares = np.append(random.dirichlet([0.5] * 3, 300), [[1, 0, 0], [0.5, 0.5, 0], [0, 0.2, 0.8]], axis=0)
    truth = np.array([random.choice(3, p=row**0.5 / (row**0.5).sum()) for row in shares])
    names = list(QUESTIONS["pick"].criteria)
    found = score(
        answered(QUESTIONS, [({"pick": names[t]}, {"pick": row}) for row, t in zip(shares, truth, strict=True)])
    )
    chosen, top = shares.argmax(1), shares.max(1)
    observed, claimed = calibration_curve(chosen == truth, top, n_bins=10)
    counts = np.array([each.accuracy.count for each in found.reliability])
    assert found.accuracy.value == pytest.approx(accuracy_score(truth, chosen))
    assert found.brier_score == pytest.approx(brier_score_loss(chosen == truth, top))
    assert [each.accuracy.value for each in found.reliability] == pytest.approx(observed)
    assert [each.probability for each in found.reliability] == pytest.approx(claimed)
    assert found.calibration_error == pytest.approx(np.average(abs(observed - claimed), weights=counts))
    assert [list(row.values()) for row in found.confusion["pick"].values()] == confusion_matrix(truth, chosen).tolist()
    for cut in found.by_probability:
        kept = top >= cut.threshold
        assert (cut.coverage, cut.accuracy.value) == pytest.approx(
            (kept.mean(), accuracy_score(truth[kept], chosen[kept]))
        )


@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 1), (3, 5), (40, 40), (0, 40), (871, 1000)])
def test_the_interval_equals_scipys(right, count):
    found = accuracy(right, count)
    assert (found.low, found.high) == pytest.approx(tuple(binomtest(right, count).proportion_ci(method="wilson")))


def test_each_question_gets_its_own_threshold_and_a_repeated_request_counts_once():
    rows = [({"open": True, "pick": "b"}, {"open": [0.9, 0.1], "pick": [1, 0, 0]})] * 30
    found = answered(QUESTIONS, rows)
    assert {name: own.threshold for name, own in score(found, 0.9).thresholds.items()} == {"open": 0.9, "pick": None}
    found.examples[:] = found.examples[:3] * 10
    assert (score(found, 0.9).thresholds["open"].labels, score(found, 0.9).thresholds["open"].threshold) == (3, None)


def test_a_comparison_lists_the_changed_answers_with_or_without_labels():
    other = answered(QUESTIONS, [({}, ROWS[0][1] | {"open": [0.54, 0.46]}), ({}, {"pick": [0.4, 0.35, 0.25]})])
    other.examples.reverse()
    found = compare_examples(answered(QUESTIONS, ROWS), other)
    changes = [(each.line, each.question, each.answer, each.other_answer, each.expected) for each in found.changes]
    assert changes == [(1, "open", False, True, (True,)), (2, "pick", "b", "a", ("a",))]
    assert (found.compared, found.unmatched, found.accuracy.right, found.other_accuracy.right) == (4, 1, 2, 4)
    assert (found.largest_shift, found.mean_shift) == pytest.approx((0.5, 0.6 / 4))
    unlabelled = compare_examples(other, answered(QUESTIONS, ROWS))
    assert (len(unlabelled.changes), unlabelled.accuracy) == (2, None)


def test_runs_about_other_screenshots_are_not_compared_although_their_ids_agree():
    with pytest.raises(SetupError, match="same screenshot"):
        compare_examples(answered(QUESTIONS, ROWS), answered(QUESTIONS, ROWS, subject=lambda number: -number))
