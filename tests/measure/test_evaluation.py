import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, brier_score_loss

from onelook.measure.evaluation import accuracy, evaluate
from onelook.measure.labels import Verdict, judge, read_labels
from onelook.protocol.answers import Response, Usage, answer
from onelook.protocol.errors import RequestError
from onelook.protocol.questions import Choice, Noul, Score

QUESTIONS = {
    "pick": Choice(criteria=["a", "b", "3"]),
    "open": Noul(instructions="Open?"),
    "rate": Score(criteria=["low", "mid", "high"]),
    "stars": Score(criteria=["1", "2", "3"]),
}


def verdicts_of(expected, line=1, **probabilities):
    answers = {name: answer(QUESTIONS[name], shares) for name, shares in probabilities.items()}
    response = Response(model="m", answers=answers, usage=Usage(input_tokens=1))
    return judge(line, None, read_labels(expected, QUESTIONS), response)


def test_a_small_case_worked_out_on_paper():
    found = evaluate(
        verdicts_of(
            {"pick": "a", "open": True, "rate": 2}, 1, pick=[0.94, 0.03, 0.03], open=[0.04, 0.96], rate=[0, 0.25, 0.75]
        )
        + verdicts_of({"pick": "a", "open": True, "rate": None}, 2, pick=[0.3, 0.45, 0.25], open=[0.73, 0.27]),
        mistakes=5,
    )
    assert (found.accuracy.right, found.accuracy.count) == (3, 5)
    # Bins: {0.94 right, 0.96 wrong}, {0.75 right, 0.73 right}, {0.45 wrong}.
    assert found.calibration_error == pytest.approx((2 * 0.45 + 2 * 0.26 + 0.45) / 5)
    assert [(m.line, m.question, m.answer) for m in found.mistakes] == [(1, "open", False), (2, "pick", "b")]
    # Confidences: 0.91, 0.92, 0.625, 0.175, 0.46.
    cuts = {cut.threshold: (cut.coverage, cut.accuracy and cut.accuracy.value) for cut in found.by_confidence}
    assert [cuts[t] for t in (0, 0.3, 0.6, 0.9, 0.95)] == [(1, 0.6), (0.8, 0.75), (0.6, 2 / 3), (0.4, 0.5), (0, None)]
    assert {name: own.value for name, own in found.by_question.items()} == {"pick": 0.5, "open": 0.5, "rate": 1}


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    shares = np.append(random.dirichlet([0.5] * 3, 300), [[1, 0, 0], [0.5, 0.5, 0], [0, 0.2, 0.8]], axis=0)
    truth = np.array([random.choice(3, p=row**0.5 / (row**0.5).sum()) for row in shares])
    names = list(QUESTIONS["pick"].criteria)
    found = evaluate(
        [v for row, t in zip(shares, truth, strict=True) for v in verdicts_of({"pick": names[t]}, pick=row.tolist())], 0
    )
    chosen, top = shares.argmax(1), shares.max(1)
    observed, claimed = calibration_curve(chosen == truth, top, n_bins=10)
    counts = np.array([each.accuracy.count for each in found.reliability])
    assert found.accuracy.value == pytest.approx(accuracy_score(truth, chosen))
    assert found.brier_score == pytest.approx(brier_score_loss(chosen == truth, top))
    assert [each.accuracy.value for each in found.reliability] == pytest.approx(observed)
    assert [each.probability for each in found.reliability] == pytest.approx(claimed)
    assert found.calibration_error == pytest.approx(np.average(abs(observed - claimed), weights=counts))
    for cut in found.by_probability:
        kept = top >= cut.threshold
        assert (cut.coverage, cut.accuracy.value) == pytest.approx(
            (kept.mean(), accuracy_score(truth[kept], chosen[kept]))
        )


@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 1), (3, 5), (40, 40), (0, 40), (871, 1000)])
def test_the_interval_equals_scipys(right, count):
    found = accuracy([Verdict(1, None, "q", True, (n < right,), 1, 1) for n in range(count)])
    assert (found.low, found.high) == pytest.approx(tuple(binomtest(right, count).proportion_ci(method="wilson")))


@pytest.mark.parametrize(
    ("name", "label", "outcomes"),
    [
        ("pick", 3, ("3",)),
        ("pick", ["a", "b"], ("a", "b")),
        ("open", "Yes", (True,)),
        ("open", "FALSE", (False,)),
        ("open", 0, (False,)),
        ("rate", "high", (2,)),
        ("rate", "1", (1,)),
        ("rate", 1.0, (1,)),
        ("stars", 1, (1,)),
        ("stars", "1", (0,)),
    ],
)
def test_labels_as_people_write_them(name, label, outcomes):
    assert read_labels({name: label}, QUESTIONS) == {name: outcomes}


@pytest.mark.parametrize(
    "expected",
    [None, "a", {"other": "a"}, {"pick": "A"}, {"pick": []}, {"open": 0.7}, {"rate": 3}, {"rate": True}, {"rate": 1.5}],
)
def test_a_label_that_no_answer_could_match_is_an_error_not_a_mistake(expected):
    with pytest.raises(RequestError, match=r"^expected"):
        read_labels(expected, QUESTIONS)
