import pytest
from pytest import approx

from onelook import Choice, ModelError, Noul, Response, Score
from onelook.protocol.answers import Usage, answer


@pytest.mark.parametrize(
    ("probabilities", "choice", "confidence"),
    [
        ([0.1, 0.7, 0.2], "b", 0.55),
        ([0.4, 0.2, 0.4], "a", 0.1),
        ([1 / 3] * 3, "a", 0),
        ([0, 0, 1], "c", 1),
        ([1], "a", 1),
    ],
)
def test_a_choice_is_the_first_most_probable_option(probabilities, choice, confidence):
    names = list("abc"[: len(probabilities)])
    result = answer(Choice(criteria=names), probabilities)
    assert (result.choice, result.confidence) == (choice, approx(confidence))
    assert result.probabilities == dict(zip(names, probabilities, strict=True))


@pytest.mark.parametrize(
    ("probabilities", "score", "confidence"),
    [([0.1, 0.1, 0.8], 1.7, 0.55), ([0.5, 0, 0.5], 1, 0), ([0, 0.9, 0.1, 0], 1.1, 0.9), ([1], 0, 1)],
)
def test_a_score_is_the_expected_level(probabilities, score, confidence):
    levels = ["low", {"a": 1}, ["b"], "top"][: len(probabilities)]
    result = answer(Score(criteria=levels), probabilities)
    assert (result.score, result.confidence) == (approx(score), approx(confidence))
    assert result.legend == dict(enumerate(levels))


def test_a_noul_is_the_probability_of_yes_and_never_over_one():
    assert answer(Noul(instructions="?"), [0.25, 0.75]).noul == 0.25
    assert answer(Noul(instructions="?"), [1.0000001, 0]).noul == 1


def test_nan_is_a_failure_of_the_model_and_not_an_answer():
    with pytest.raises(ModelError, match="not finite"):
        answer(Choice(criteria=["a", "b"]), [float("nan"), 0.5])


def test_a_response_groups_its_answers_and_survives_json():
    questions = {"c": Choice(criteria=["a", "b"]), "s": Score(criteria=["a", "b"]), "n": Noul(instructions="?")}
    answers = {name: answer(question, [0.123456789012345, 0.876543210987655]) for name, question in questions.items()}
    response = Response(model="m", answers=answers, usage=Usage(input_tokens=3))
    assert (list(response.choices), list(response.scores), list(response.nouls)) == (["c"], ["s"], ["n"])
    assert Response.model_validate_json(response.model_dump_json()) == response
