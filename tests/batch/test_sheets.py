import csv
import os
import shutil
from pathlib import Path

import pytest

import onelook
from onelook.batches.run import BatchRun
from onelook.measure.evaluation import evaluate
from onelook.measure.examples import read_examples
from onelook.protocol.errors import RequestError, SetupError
from support.batches import QUESTIONS, ScriptedEngine, read_lines, read_rows, text_lines, write_lines, write_rows
from support.batches import write_shot as shot

SHEET = Path("answers.csv")


def batch(engine=None, output=SHEET, questions=QUESTIONS):
    """Returns how many screenshots were asked about."""
    engine = engine or ScriptedEngine()
    onelook.batch(engine, "shots", output, questions=questions)
    return len(engine.asked)


def without_keys(rows):
    return [{name: text for name, text in row.items() if name != "onelook_key"} for row in rows]


def score(path=SHEET):
    found = evaluate(path)
    return found.accuracy, found.confusion, found.failures


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """A labelled sheet of six screenshots, with a column of the user's own."""
    monkeypatch.chdir(tmp_path)
    for number in range(6):
        shot(Path(f"shots/{number}.png"), number)
    batch()
    rows = [
        row | {"theme_expected": "Dark", "dialog_expected": "yes" if n % 2 else "no", "upload_expected": "Done"}
        for n, row in enumerate(read_rows(SHEET))
    ]
    rows[0] |= {"upload_expected": "Done | Over half", "notes": '=A1&"é", and\nmore'}
    write_rows(SHEET, rows)
    return read_rows(SHEET)


def test_a_folder_gives_a_row_for_each_image_and_names_what_it_skips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shade, name in enumerate(["10.png", "2.JPG", "day 2/1.webp", ".thumbnails/1.png"]):
        shot(Path("shots", name), shade)
    Path("shots/notes.txt").write_text("not an image")
    result = onelook.batch(ScriptedEngine(), "shots", SHEET, questions={"theme": QUESTIONS["theme"]})
    assert result.notes == [f"Skipped what is not an image (1): {Path('shots/notes.txt')}"]
    rows, full = read_rows(SHEET), read_lines(Path("answers.csv.jsonl"))
    assert [row["file"] for row in rows] == ["shots/2.JPG", "shots/10.png", "shots/day 2/1.webp"]
    assert list(rows[0]) == ["file", "theme", "theme_probability", "theme_expected", "onelook_key"]
    for row, line in zip(rows, full, strict=True):
        given = line["answers"]["theme"]
        assert (row["theme"], row["theme_expected"]) == (given["choice"], "")
        assert float(row["theme_probability"]) == pytest.approx(max(given["probabilities"].values()))
    listed = onelook.batch(
        ScriptedEngine(), ["shots/10.png", "shots/notes.txt"], SHEET, questions={"theme": QUESTIONS["theme"]}
    )
    assert (listed.count, listed.reused, read_rows(SHEET)) == (1, 1, rows)


def test_a_rerun_asks_only_about_new_and_changed_screenshots_and_keeps_what_was_typed(rows):
    shot(Path("shots/6.png"), 6)
    shot(Path("shots/1.png"), 100)
    Path("shots/2.png").unlink()
    Path("shots/3.png").rename("shots/three.png")
    engine = ScriptedEngine()
    result = onelook.batch(engine, "shots", SHEET, questions=QUESTIONS)
    assert len(engine.asked) == 2
    assert any("Check the labels" in note and note.endswith("shots/1.png") for note in result.notes)
    after = read_rows(SHEET)
    assert [after[n] for n in (0, 2, 4, 5)] == [rows[n] for n in (0, 2, 4, 5)]
    assert without_keys([after[3]]) == without_keys([rows[3] | {"file": "shots/three.png"}])
    assert after[1]["theme_expected"] == "Dark" and after[1]["theme_probability"] != rows[1]["theme_probability"]
    assert (after[6]["file"], after[6]["theme_expected"], len(after)) == ("shots/6.png", "", 7)
    assert evaluate(SHEET).accuracy.count == 18


def test_other_questions_keep_the_old_columns(rows):
    assert batch(questions={"sync": {"type": "noul", "instructions": "Is sync on?"}}) == 6
    assert without_keys({name: row[name] for name in rows[0]} for row in read_rows(SHEET)) == without_keys(rows)
    assert batch() == 0


def test_labels_saved_during_a_run_survive_it_even_if_it_is_cut_short(rows):
    def type_a_label_and_lose_the_server(request):
        write_rows(SHEET, [rows[0] | {"theme_expected": "Light"}, *rows[1:]])
        if len(engine.asked) == 2:
            raise SetupError("no answer")

    shot(Path("shots/6.png"), 6), shot(Path("shots/7.png"), 7)
    engine = ScriptedEngine(type_a_label_and_lose_the_server)
    with pytest.raises(SetupError, match="no answer"):
        batch(engine)
    after = read_rows(SHEET)
    assert (after[0]["theme_expected"], bool(after[6]["theme"]), after[7]["theme"]) == ("Light", True, "")


def test_a_sheet_never_shows_another_models_unused_answers(rows):
    def lose_the_server(request):
        raise SetupError("no answer")

    batch(questions={"theme": QUESTIONS["theme"]})
    Path("answers.csv.jsonl").unlink()
    with pytest.raises(SetupError, match="no answer"):
        batch(ScriptedEngine(lose_the_server, model="another"))
    assert [(row["theme"], row["theme_expected"]) for row in read_rows(SHEET)] == [("", "Dark")] * 6


def commas(rows):
    return [
        {name: text.replace(".", ",") if "probability" in name else text for name, text in row.items()} for row in rows
    ]


def cells(change):
    return lambda rows: write_rows(SHEET, [{name: change(name, text) for name, text in row.items()} for row in rows])


def text(change):
    return lambda rows: SHEET.write_bytes(change(SHEET.read_bytes()))


SAVED = {
    "sorted": lambda rows: write_rows(SHEET, rows[::-1]),
    "columns moved": lambda rows: write_rows(SHEET, [dict(reversed(row.items())) for row in rows]),
    "semicolons": lambda rows: write_rows(SHEET, commas(rows), delimiter=";"),
    "percentages": cells(lambda name, text: f"{float(text):.0%}".replace("%", "\xa0%") if "prob" in name else text),
    "exponents": cells(lambda name, text: f"{float(text):.2E}" if "prob" in name else text),
    "tabs": lambda rows: write_rows(SHEET, rows, delimiter="\t", quoting=csv.QUOTE_ALL),
    "headers": lambda rows: write_rows(SHEET, [{k.replace("_", " ").title(): v for k, v in r.items()} for r in rows]),
    "key column deleted": lambda rows: write_rows(SHEET, without_keys(rows)),
    "repeated row": lambda rows: write_rows(SHEET, [*rows, rows[0]]),
    "totals": lambda rows: write_rows(SHEET, [*rows, {}, {"file": "Total", "theme": "6"}]),
    "TRUE": cells(lambda name, text: {"yes": "TRUE", "no": "FALSCH"}.get(text, text)),
    "letter case": cells(lambda name, text: text if name in ("file", "notes") else f" {text.upper()}\xa0"),
    "backslashes": cells(lambda name, text: text.replace("shots/", "shots\\")),
    "mark and title": text(lambda data: b"\xef\xbb\xbfFile,checked in May\r\n,,\r\n" + data),
    "old line ends": text(lambda data: data.replace(b"\r\n", b"\r")),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_sheet_as_people_save_it_scores_the_same_before_and_after_a_rerun(rows, save):
    clean = score()
    assert (clean[0].count, clean[2]) == (18, [])
    save(rows)
    assert score() == clean
    shot(Path("shots/6.png"), 6)
    assert batch() == 1
    assert score() == clean
    assert '=A1&""é"", and\nmore' in SHEET.read_text("utf-8")


def test_a_rerun_keeps_the_title_the_delimiter_and_decimal_commas(rows):
    write_rows(SHEET, commas(rows), delimiter=";")
    SHEET.write_bytes(saved := b"\xef\xbb\xbfMy screens\r\n" + SHEET.read_bytes())
    batch()
    assert SHEET.read_bytes() == saved


def test_a_filtered_sheet_scores_its_own_rows_and_a_renamed_one_finds_its_answers(rows):
    write_rows(Path("dark (1).csv"), rows[:2])
    assert evaluate("dark (1).csv").accuracy.count == 6
    assert batch(output="dark (1).csv") == 0
    write_rows(Path("third.csv"), rows)
    with pytest.raises(SetupError, match="--answers"):
        evaluate("third.csv")
    assert evaluate("third.csv", answers=SHEET).accuracy == evaluate(SHEET).accuracy


def test_a_copy_for_another_precision_keeps_the_labels_and_gets_its_own_answers(rows):
    shutil.copyfile(SHEET, "int8.csv")
    light = {"theme": [0.9, 0.1], "dialog": [1, 0], "upload": [0, 0, 0, 1]}
    assert batch(ScriptedEngine(lambda request: light, dtype="int8"), "int8.csv") == 6
    assert evaluate("int8.csv").by_question["theme"].right == 0
    assert evaluate(SHEET, answers="int8.csv").accuracy == evaluate("int8.csv").accuracy


@pytest.mark.parametrize(
    ("edit", "message", "left"),
    [
        (lambda rows: rows[1].update(theme_expected="Blue"), "cell D3: 'Blue' is not one of", 17),
        (lambda rows: rows[1].update(file="shots/nine.png"), "cell A3: there is no answer about", 15),
        (lambda rows: rows.append(rows[1] | {"theme_expected": "Light"}), "cell D8: 'shots/1.png' has another", 17),
    ],
)
def test_a_faulty_cell_is_named_and_left_out(rows, edit, message, left):
    edit(rows)
    found = evaluate(write_rows(SHEET, rows))
    assert [message in str(failure) for failure in found.failures] == [True]
    assert found.accuracy.count == left


def test_a_renamed_column_of_labels_is_not_dropped_in_silence(rows):
    SHEET.write_bytes(SHEET.read_bytes().replace(b"theme_expected", b"colour_expected"))
    missing, unknown = evaluate(SHEET).notes
    assert "no column named theme_expected" in missing and "cell D1" in unknown


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (cells(lambda name, text: {"Light": "Dark", "Dark": "Light"}[text] if name == "theme" else text), "cell B2"),
        (cells(lambda name, text: "Light" if name == "theme_probability" else text), "cell C2"),
        (text(lambda data: data.decode().encode("cp1252")), r"not UTF-8 text \(line 2\)"),
        (text(lambda data: data.replace(b"shots/4", b'"shots/4')), "row 6"),
        (text(lambda data: data.replace(b"notes", b"Theme expected").replace(b"theme_e", b"THEME_E")), "D1 and L1"),
        (text(lambda data: b"name,price\r\nnail,1\r\n"), "no column named `file`"),
    ],
    ids=["over an answer", "over a probability", "legacy encoding", "open quote", "column twice", "another table"],
)
def test_a_sheet_that_cannot_be_read_for_sure_is_refused_and_left_as_it_is(rows, spoil, cause):
    spoil(rows)
    before = SHEET.read_bytes()
    for command in (BatchRun("shots", SHEET, QUESTIONS).__enter__, score):  # before any model is loaded
        with pytest.raises(SetupError, match=cause):
            command()
    assert SHEET.read_bytes() == before


def test_a_note_in_the_key_column_is_not_overwritten(rows):
    before = write_rows(SHEET, [rows[0] | {"onelook_key": "ask about this one"}, *rows[1:]]).read_bytes()
    with pytest.raises(SetupError, match="cell K2"):
        batch()
    assert SHEET.read_bytes() == before


def test_a_sheet_that_is_saved_while_the_run_is_writing_it_stays_as_saved(rows, monkeypatch):
    typed = [rows[0] | {"theme_expected": "Light"}, *rows[1:]]
    shot(Path("shots/6.png"), 6)
    monkeypatch.setattr("onelook.batches.sheet_output.write_answers", lambda *_: write_rows(SHEET, typed))
    with pytest.raises(SetupError, match="run again"):
        batch()
    assert read_rows(SHEET) == typed


RISKY = [
    "=1+1",
    "+A1",
    "-2+3",
    "@SUM(A1)",
    " =1",
    "'quoted",
    "007",
    "1/2",
    "1e5",
    "50%",
    "a;=1",
    "1" * 18,
    "March 1",
    "9:30 AM",
]


def test_text_that_a_spreadsheet_would_run_or_rewrite_stays_text(tmp_path):
    questions = {"=q": {"type": "choice", "criteria": RISKY[:4] + RISKY[5:]}}
    lines = [{"id": name, "state": name, "questions": questions, "expected": {"=q": name}} for name in RISKY]
    del lines[4]["expected"]
    onelook.batch(ScriptedEngine(), write_lines(tmp_path / "in", lines), sheet := tmp_path / "out.csv")
    rows = read_rows(sheet)
    assert list(rows[0]) == ["id", "'=q", "'=q_probability", "'=q_expected", "onelook_key"]
    assert [row["id"] for row in rows] == [name if name == "a;=1" else f"'{name.strip()}" for name in RISKY]
    assert '"a;=1"' in sheet.read_text()
    found, direct = evaluate(sheet), evaluate(tmp_path / "in", sheet)
    assert (found.accuracy.count, found.confusion, found.failures) == (13, direct.confusion, [])


def test_the_labels_of_lines_without_ids_stay_with_their_requests(tmp_path):
    lines = [{"state": line["state"], "questions": line["questions"]} for line in text_lines(3)]
    onelook.batch(ScriptedEngine(), write_lines(tmp_path / "in", lines[1:]), sheet := tmp_path / "out.csv")
    first, second = read_rows(sheet)
    write_rows(sheet, [first | {"q_expected": "Dark"}, second])
    onelook.batch(ScriptedEngine(), write_lines(tmp_path / "in", lines), sheet)
    assert [(each.request().state, each.labels) for each in read_examples(sheet).examples] == [
        ("window 1", {"q": (1,)})
    ]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([line | {"id": 1} for line in text_lines(2)], "line 1 and line 2 have the same id"),
        ([text_lines(1)[0] | {"questions": dict.fromkeys(["a", "A expected"], QUESTIONS["theme"])}], "a_expected"),
        ([{"state": "a", "questions": {f"q{n}": QUESTIONS["theme"]}} for n in range(401)], "400 question ids"),
    ],
)
def test_rows_and_columns_that_would_share_a_name_or_be_too_many_are_refused(tmp_path, lines, cause):
    with pytest.raises(SetupError, match=cause):
        onelook.batch(ScriptedEngine(), write_lines(tmp_path / "in", lines), tmp_path / "out.csv")


def test_examples_read_their_screenshots_only_if_those_are_the_labelled_ones(rows, monkeypatch):
    sheet = SHEET.absolute()
    shot(Path("shots/1.png"), 100)
    monkeypatch.chdir("shots")
    first, second, *_ = read_examples(sheet).examples
    assert first.labels == {"theme": (1,), "dialog": (1,), "upload": (3, 2)}
    assert first.request().images[0].image.source == Path("0.png").read_bytes()
    with pytest.raises(RequestError, match="has changed"):
        second.request()


@pytest.mark.skipif(os.name == "nt", reason="needs links and modes")
def test_a_linked_folder_works_and_a_private_sheet_stays_private(rows):
    Path("shots").rename("elsewhere")
    Path("shots").symlink_to("elsewhere")
    Path("shots/secret.png").symlink_to(shot(Path("private/a.png"), 50).absolute())
    SHEET.chmod(0o600)
    result = onelook.batch(ScriptedEngine(), "shots", SHEET, questions=QUESTIONS)
    assert (result.reused, [failure.place for failure in result.failures]) == (6, ["shots/secret.png"])
    assert SHEET.stat().st_mode & 0o777 == 0o600
