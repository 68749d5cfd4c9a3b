import pytest

from onelook.batches.labels import read_cell, read_expected
from onelook.protocol.errors import RequestError
from onelook.protocol.questions import Choice, Noul, Score

QUESTIONS = {
    "pick": Choice(criteria=["a", "Don't save", "3", "0.50", "b|c", "Yes"]),
    "twins": Choice(criteria=["ok", "OK", "1"]),
    "open": Noul(instructions="Open?"),
    "rate": Score(criteria=["low", "mid", "high"]),
    "stars": Score(criteria=["1", "2", "3"]),
}


@pytest.mark.parametrize(
    ("name", "label", "positions"),
    [
        ("pick", 3, (2,)),
        ("pick", 3.0, (2,)),
        ("pick", ["a", "3", "A"], (0, 2)),
        ("pick", " don’t  SAVE", (1,)),
        ("pick", "0,5", (3,)),
        ("pick", True, (5,)),
        ("twins", "OK", (1,)),
        ("open", "Yes", (0,)),
        ("open", "FALSE", (1,)),
        ("open", 0, (1,)),
        ("rate", "high", (2,)),
        ("rate", "1", (1,)),
        ("rate", 1.0, (1,)),
        ("stars", 1, (1,)),
        ("stars", "1", (0,)),
    ],
)
def test_labels_as_people_write_them(name, label, positions):
    assert read_expected({name: label}, QUESTIONS) == {name: positions}


def test_a_bar_separates_labels_unless_an_option_holds_it():
    assert read_cell("a | yes", QUESTIONS["pick"]) == (0, 5)
    assert read_cell("b|c", QUESTIONS["pick"]) == (4,)


@pytest.mark.parametrize(
    "expected",
    [
        "a",
        {"other": "a"},
        {"pick": "d"},
        {"pick": []},
        {"twins": "Ok"},
        {"twins": "1,000"},
        {"open": 0.7},
        {"rate": 3},
        {"rate": True},
        {"rate": 1.5},
    ],
)
def test_a_label_that_is_not_exactly_one_answer_is_an_error_not_a_mistake(expected):
    with pytest.raises(RequestError, match=r"^expected"):
        read_expected(expected, QUESTIONS)
