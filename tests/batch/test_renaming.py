"""Labels stay with their screenshots and lines, whatever happens to the names and however a run ends."""

import io
import os
import shutil
from functools import cache, partial
from pathlib import Path
from random import Random

import pytest

import onelook
from onelook.measure.examples import read_answered
from support.batches import QUESTIONS, ScriptedEngine, read_rows, write_lines, write_rows, write_shot

SHEET = Path("answers.csv")
SHADES = {"shade": {"type": "choice", "criteria": [f"shade {number}" for number in range(12)]}}
MORE_QUESTIONS = SHADES | {"theme": QUESTIONS["theme"]}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # hundreds of runs would wait for the disk


@cache
def image(shade):
    return write_shot(Path("drawn.png"), shade).read_bytes()


def lay_out(*shades):
    """The folder's screenshots become 0.png, 1.png and so on. None stands for a file that is no image."""
    shutil.rmtree("shots", ignore_errors=True)
    Path("shots").mkdir()
    for number, shade in enumerate(shades):
        Path(f"shots/{number}.png").write_bytes(b"" if shade is None else image(shade))


def always_right(request):
    """The model knows each screenshot's shade, so a label that is scored against another one shows as a mistake."""
    source = request.images[0].image.source
    return {"shade": [float(image(shade) == source) for shade in range(12)], "theme": [1, 0]}


def interrupt(request):
    raise KeyboardInterrupt


def batch(script=always_right, questions=SHADES, source="shots"):
    return onelook.batch(ScriptedEngine(script), source, SHEET, questions=questions)


def label(*shades):
    rows = zip(read_rows(SHEET), shades, strict=True)
    write_rows(SHEET, [row | {"shade_expected": f"shade {shade}", "notes": shade} for row, shade in rows])


def start_with(*shades):
    lay_out(*shades)
    batch()
    label(*shades)


def labels():
    """The shade that was typed for each name, in its label and in its note."""
    rows = [row for row in read_rows(SHEET) if row["notes"]]
    assert all(row["shade_expected"] == f"shade {row['notes']}" for row in rows)
    return sorted((row["file"].removeprefix("shots/").replace(".png", ""), int(row["notes"])) for row in rows)


def scored(path=SHEET, answers=None):
    """How many labels are scored, none of them against the answer about another screenshot."""
    examples = read_answered(path, answers).labelled()
    assert all(each.answers["shade"].choice == f"shade {each.labels['shade'][0]}" for each in examples)
    return len(examples)


def test_a_row_in_the_way_is_set_aside_and_comes_back_with_its_screenshot():
    start_with(0, 1, 2)
    lay_out(1, 2)
    assert batch().notes[0].endswith("has left (1): shots/0.png (replaced)")
    assert len(batch().notes) == 1  # that the answers are there already
    assert (labels(), scored()) == ([("0", 1), ("0 (replaced)", 0), ("1", 2)], 3)
    lay_out(1, 2, 0)
    batch()
    assert (labels(), scored()) == ([("0", 1), ("1", 2), ("2", 0)], 3)


def states_during(run):
    """The batch's files as they are before each file operation, which is what a kill at that moment would leave."""
    states = []

    def record_and_call(operation, *arguments, **keywords):
        state = {}
        for path in Path().glob("*answers.csv*"):
            if path.suffix != ".lock":
                with io.FileIO(path) as file:
                    state[path] = file.read()
        if state not in states:
            states.append(state)
        return operation(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(io, "open"), *((os, name) for name in ("fsync", "replace", "rename", "unlink", "chmod"))]:
            patch.setattr(module, name, partial(record_and_call, getattr(module, name)))
        run()
    return states


@pytest.mark.parametrize("questions", [SHADES, MORE_QUESTIONS], ids=["same questions", "more questions"])
@pytest.mark.parametrize("then", [(9, 0, 2, 3), (8, 3, 9, 0, 2)], ids=["run again", "renumbered again"])
def test_a_kill_at_any_file_operation_of_a_rerun_leaves_each_label_with_its_screenshot(questions, then):
    start_with(0, 1, 2, 3)
    lay_out(9, 0, 2, 3)
    states = states_during(lambda: batch(questions=questions))
    assert len(states) >= 9  # at least a draft and a replacement of each file, twice
    lay_out(*then)
    for state in states:
        for path in Path().glob("*answers.csv*"):
            path.unlink()
        for path, content in state.items():
            path.write_bytes(content)
        assert scored() >= (4 if questions is SHADES else 0)
        batch(questions=questions)
        assert labels() == sorted([("1 (replaced)", 1), *((str(then.index(shade)), shade) for shade in (0, 2, 3))])
        assert (scored(), list(Path().glob(".*.tmp"))) == (4, [])


def test_rows_that_have_no_answer_yet_follow_too():
    lay_out(0, 1, 2)
    with pytest.raises(KeyboardInterrupt):
        batch(interrupt)
    label(0, 1, 2)
    lay_out(9, 0, 1, 2)
    with pytest.raises(KeyboardInterrupt):
        batch(interrupt)
    lay_out(8, 9, 0, 1, 2)
    batch()
    assert (labels(), scored()) == ([("2", 0), ("3", 1), ("4", 2)], 3)


def test_the_labels_of_an_unreadable_file_do_not_pass_to_the_screenshot_that_takes_its_name():
    lay_out(None, 1)
    batch()
    label(0, 1)
    lay_out(1)
    batch()
    assert labels() == [("0", 1), ("0 (replaced)", 0)]


def test_a_sheet_that_was_open_during_the_renumbering_can_still_be_saved():
    start_with(0, 1, 2)
    open_in_a_spreadsheet = SHEET.read_bytes()
    lay_out(9, 0, 1, 2)
    batch()
    SHEET.write_bytes(open_in_a_spreadsheet)
    assert scored() == 3
    batch()
    assert (labels(), scored()) == ([("1", 0), ("2", 1), ("3", 2)], 3)


def test_another_runs_answers_are_matched_by_screenshot_and_never_by_a_reused_name():
    start_with(0, 1, 2)
    lay_out(1, 2)
    onelook.batch(ScriptedEngine(always_right), "shots", "other.csv", questions=MORE_QUESTIONS)
    assert scored(SHEET, Path("other.csv")) == 2
    (failure,) = onelook.evaluate(SHEET, "other.csv").failures
    assert "cell A2: the answer about 'shots/0.png' is about another screenshot" in str(failure)


def delete_the_key_column():
    write_rows(SHEET, [{name: row[name] for name in row if name != "onelook_key"} for row in read_rows(SHEET)])


def renumber_the_rows_too():
    write_rows(SHEET, [row | {"file": f"shots/{number}.png"} for number, row in enumerate(read_rows(SHEET), 1)])


@pytest.mark.parametrize(
    "meddle",
    [
        Path("answers.csv.jsonl").unlink,
        delete_the_key_column,
        renumber_the_rows_too,
        lambda: batch(source=["shots/1.png"]),
        lambda: (lay_out(None, 0, 1, 2), batch()),
    ],
    ids=["answers deleted", "keys deleted", "renamed by the user", "one file first", "an unreadable file"],
)
def test_rows_move_exactly_once(meddle):
    start_with(0, 1, 2)
    lay_out(9, 0, 1, 2)
    meddle()
    batch()
    assert labels() == [("1", 0), ("2", 1), ("3", 2)]


def test_a_sheet_that_was_sorted_without_its_keys_is_not_scored_until_a_run_has_mended_it():
    start_with(0, 1, 2)
    rows = read_rows(SHEET)
    write_rows(SHEET, [row | {"onelook_key": old["onelook_key"]} for row, old in zip(rows[::-1], rows, strict=True)])
    assert [failure.place for failure in onelook.evaluate(SHEET).failures] == [f"{SHEET}, cell A{n}" for n in (2, 4)]
    batch()
    assert (read_rows(SHEET), scored()) == (rows[::-1], 3)


def test_a_copy_of_a_screenshot_that_is_not_listed_does_not_take_its_row():
    start_with(0, 1)
    shutil.copyfile("shots/0.png", "shots/copy.png")
    batch(source=["shots/copy.png"])
    assert (labels(), len(read_rows(SHEET))) == ([("0", 0), ("1", 1)], 3)


def test_after_any_shuffles_interruptions_and_late_saves_each_label_is_with_its_screenshot():
    random = Random(0)
    start_with(*range(6))
    versions = [SHEET.read_bytes()]
    for _ in range(25):
        shades = random.sample(range(9), 9)
        lay_out(*shades)
        SHEET.write_bytes(random.choice(versions[-3:]))
        try:
            batch(random.choice([always_right, interrupt]), random.choice([SHADES, MORE_QUESTIONS]))
        except KeyboardInterrupt:
            scored()
        assert labels() == sorted((str(shades.index(shade)), shade) for shade in range(6))
        versions.append(SHEET.read_bytes())


def batch_lines(ids, states, wordings):
    """Labels every row after the run. Returns the ids of the rows, which keep their order, and what the run says."""
    lines = [
        {"id": id, "state": state, "questions": {"q": QUESTIONS["theme"] | {"instructions": f"Pane {wording}?"}}}
        for id, state, wording in zip(ids, states, wordings, strict=True)
    ]
    notes = onelook.batch(ScriptedEngine(), write_lines(Path("in"), lines), SHEET).notes
    rows = [row | {"q_expected": "Dark"} for row in read_rows(SHEET)]
    found = onelook.evaluate(write_rows(SHEET, rows))
    assert (found.accuracy.count, found.failures) == (len(rows), [])
    return [None if row["id"].startswith("request-") else row["id"] for row in rows], " ".join(notes)


@pytest.mark.parametrize(
    ("old", "new"),
    [("abc", "xbc"), ("abc", "bcd"), ("abc", "bac"), ([None, "b", "c"], "abc"), ("abc", [None, "b", "c"])],
    ids=["renamed", "renumbered", "swapped", "given an id", "id removed"],
)
def test_a_row_follows_its_line_to_another_id(old, new):
    for ids in (old, new, new, old):
        assert batch_lines(ids, "sss", "123")[0] == list(ids)


@pytest.mark.parametrize(
    ("before", "after", "rows", "note"),
    [
        (("ab", "st", "11"), ("ab", "st", "21"), ["a", "b"], "since it was labelled (1): a"),
        (("ab", "st", "11"), ("ab", "ut", "11"), ["a", "b"], "since it was labelled (1): a"),
        (("ab", "st", "11"), ("abc", "ust", "222"), ["b", "c", "a"], "since it was labelled (2): b, c"),
        (("ab", "st", "11"), ("xb", "st", "21"), ["a", "b", "x"], "has left (1): a"),
        (("ab", "ss", "12"), ("abc", "uss", "345"), ["a (replaced)", "b", "a", "c"], "has left (1): a (replaced)"),
    ],
    ids=["reworded", "other text", "renumbered and reworded", "new id and reworded", "ambiguous"],
)
def test_an_edited_line_keeps_its_row_unless_it_may_be_another_line(before, after, rows, note):
    batch_lines(*before)
    found, notes = batch_lines(*after)
    assert (found, note in notes) == (rows, True)
    found, notes = batch_lines(*after)
    assert (found, "label" in notes) == (rows, False)
