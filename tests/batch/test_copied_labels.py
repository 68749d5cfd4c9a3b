import pytest

import onelook
from support.batches import QUESTIONS, ScriptedEngine, read_rows, text_lines, write_lines, write_rows, write_shot


class Typed(str):
    """A step in which the user types this into the cell. Any other step is a run with that label in the line."""

    __slots__ = ()


@pytest.mark.parametrize(
    ("steps", "cell"),
    [
        ([None, "Done"], "Done"),
        (["Dnoe", "Done"], "Done"),
        (["Done", "Over half"], "Over half"),
        (["Done", "Dnoe", ["Over half", "Done"]], "Over half | Done"),
        (["Done", Typed("DONE"), "Over half"], "Over half"),
        (["Done", None], "Done"),
        (["Done", Typed("Over half"), "Done"], "Over half"),
        (["Done", Typed(""), "Done", "Done"], ""),
        (["Done", Typed(""), "Over half"], "Over half"),
    ],
    ids=["added", "mended", "corrected", "mistyped first", "respelt", "removed", "overruled", "cleared", "refilled"],
)
def test_a_cell_follows_its_line_until_the_user_types_in_it(tmp_path, steps, cell):
    assert play(tmp_path, steps) == (cell, [])


@pytest.mark.parametrize(
    "steps",
    [
        [None, Typed("done"), "Over half"],
        [0, Typed("done"), "Over half"],
        [None, Typed("done"), "Done", "Over half"],
    ],
    ids=["typed first", "both corrected", "agreed at first"],
)
def test_a_typed_label_wins_over_a_new_one_and_its_cell_is_named(tmp_path, steps):
    cell, (note,) = play(tmp_path, steps)
    assert (cell, note.endswith("other labels (1): D2")) == ("done", True)


def play(folder, steps):
    """Returns the cell, and the last run's notes about labels."""
    sheet = folder / "out.csv"
    for step in steps:
        if isinstance(step, Typed):
            write_rows(sheet, [row | {"q_expected": step} for row in read_rows(sheet)])
        else:
            line = {"id": "a", "state": "a window", "questions": {"q": QUESTIONS["upload"]}, "expected": {"q": step}}
            notes = onelook.batch(ScriptedEngine(), write_lines(folder / "in", [line]), sheet).notes
    (row,) = read_rows(sheet)
    return row["q_expected"], [note for note in notes if "already has" not in note]


def test_a_lines_labels_reach_the_sheet_once_its_image_can_be_read(tmp_path):
    line = text_lines(1)[0] | {"state": {"image": {"path": "late.png"}}, "expected": {"q": "Dark"}}
    source, sheet = write_lines(tmp_path / "in", [line]), tmp_path / "out.csv"
    assert len(onelook.batch(ScriptedEngine(), source, sheet).failures) == 1
    write_shot(tmp_path / "late.png", 0)
    onelook.batch(ScriptedEngine(), source, sheet)
    assert [row["q_expected"] for row in read_rows(sheet)] == ["Dark"]


def test_a_faulty_label_costs_only_itself(tmp_path):
    expected = {"theme": "Blue", "unknown": 1, "dialog": True}
    line = {"state": "a window", "questions": QUESTIONS, "expected": expected}
    onelook.batch(ScriptedEngine(), write_lines(tmp_path / "in", [line]), sheet := tmp_path / "out.csv")
    assert [(row["theme_expected"], row["dialog_expected"]) for row in read_rows(sheet)] == [("", "yes")]
