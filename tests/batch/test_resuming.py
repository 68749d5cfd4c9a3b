import json
import os
from random import Random

import pytest

import onelook
from onelook.batches.run import BatchRun
from onelook.protocol.calibration import Calibration
from onelook.protocol.errors import ModelError, SetupError
from support.batches import ScriptedEngine, read_lines, text_lines, write_lines, write_shot


def asked(source, out, engine=None, **options):
    """Runs the batch, and returns the states that the model was asked about."""
    engine = engine or ScriptedEngine()
    onelook.batch(engine, source, out, **options)
    return [request.state for request in engine.asked]


def image_line(name):
    return text_lines(1)[0] | {"id": name, "state": {"image": {"path": name}}}


@pytest.fixture
def files(tmp_path):
    write_shot(tmp_path / "1.png", 1)
    source = write_lines(tmp_path / "in", [image_line("1.png"), b"bad", *text_lines(2)])
    asked(source, tmp_path / "out")
    return source, tmp_path / "out"


@pytest.mark.parametrize("zeros", [0, 9])
def test_a_cut_anywhere_resumes_to_the_same_file(files, zeros):
    source, out = files
    whole = out.read_bytes()
    ends = [place for place, byte in enumerate(whole) if byte == 10]
    for size in {5, 50, *(end + step for end in ends for step in (-1, 1, 2))}:
        out.write_bytes(whole[:size] + bytes(zeros))
        assert len(asked(source, out)) == 3 - sum(b'"answers"' in line for line in whole[:size].split(b"\n")[:-1])
        assert out.read_bytes() == whole


def test_after_any_edits_the_output_is_a_fresh_runs_and_no_request_is_asked_twice(tmp_path):
    random, source, out, seen = Random(0), tmp_path / "in", tmp_path / "out", set()
    for attempt in range(15):
        lines = [
            line | {"id": random.random(), "expected": {"q": random.choice(["Light", "Dark"])}}
            for line in random.choices(text_lines(30), k=random.randint(1, 8))
        ]
        write_lines(source, lines)
        assert set(asked(source, out)) == {line["state"] for line in lines} - seen
        seen |= {line["state"] for line in lines}
        asked(source, tmp_path / f"fresh{attempt}")
        assert out.read_bytes() == (tmp_path / f"fresh{attempt}").read_bytes()


@pytest.mark.parametrize(
    "edit",
    [
        lambda line: line | {"questions": {"q": line["questions"]["q"] | {"criteria": {"Dark": None, "Light": None}}}},
        lambda line: line | {"x_max_pixels": 4096},
        lambda line: line | {"x_orders": 2},
        lambda line: line | {"x_cua": {"app": "Mail"}},
    ],
    ids=["order of options", "pixels", "orders", "form"],
)
def test_a_changed_request_is_asked_again(tmp_path, edit):
    first, second = text_lines(2)
    asked(write_lines(tmp_path / "in", [first, second]), tmp_path / "out")
    assert asked(write_lines(tmp_path / "in", [first, edit(second)]), tmp_path / "out") == ["window 1"]


def test_what_the_model_never_sees_may_change(files):
    source, out = files
    source.with_name("1.png").rename(source.with_name("moved.png"))
    question = {"criteria": ["Light", "Dark"], "instructions": "Which theme is in use?", "type": "choice"}
    lines = [
        line | {"note": "checked", "questions": {"q": question}} for line in [image_line("moved.png"), *text_lines(2)]
    ]
    assert asked(write_lines(source, lines), out) == []


def test_a_changed_image_is_asked_again_and_its_old_answer_comes_back_with_it(files):
    source, out = files
    before = out.read_bytes()
    write_shot(source.with_name("1.png"), 2)
    assert asked(source, out) == [None]
    assert out.read_bytes() != before
    write_shot(source.with_name("1.png"), 1)
    with source.with_name("out.unused").open("ab") as unused:
        unused.write(b'{"x_origin":"v2:torn')
    assert asked(source, out) == []
    assert out.read_bytes() == before
    write_shot(source.with_name("1.png"), 2)
    assert asked(source, out) == []


def test_what_failed_is_asked_again(tmp_path):
    def out_of_memory(request):
        if request.state == "window 1":
            raise ModelError("out of memory")

    source, out = write_lines(tmp_path / "in", [*text_lines(3), image_line("late.png")]), tmp_path / "out"
    result = onelook.batch(ScriptedEngine(out_of_memory), source, out)
    assert [failure.place for failure in result.failures] == ["line 2", "line 4"]
    write_shot(tmp_path / "late.png", 0)
    assert asked(source, out) == ["window 1", None]
    assert [(line["x_index"], "answers" in line) for line in read_lines(out)] == [(n, True) for n in range(4)]


PADDED = [line | {"note": "x" * 3000} for line in text_lines(20)]  # longer than a file's buffer


@pytest.mark.parametrize(
    "edited",
    [PADDED[:10], [line | {"state": line["state"].upper()} for line in PADDED], PADDED[::-1], PADDED * 2],
    ids=["cut", "rewritten", "reordered", "appended to"],
)
def test_an_input_that_changes_during_the_run_is_noticed_and_the_next_run_is_right(tmp_path, edited):
    source, out = write_lines(tmp_path / "in", PADDED), tmp_path / "out"

    def edit(request):
        if len(engine.asked) == 4:
            write_lines(source, edited)

    engine = ScriptedEngine(edit)
    with pytest.raises(SetupError, match="changed during the run"):
        onelook.batch(engine, source, out)
    assert not set(asked(source, out)) & {request.state for request in engine.asked}
    asked(source, tmp_path / "fresh")
    assert out.read_bytes() == (tmp_path / "fresh").read_bytes()


@pytest.mark.skipif(os.name == "nt", reason="Windows does not replace a file that is open")
def test_labels_may_be_saved_during_the_run(tmp_path):
    source = write_lines(tmp_path / "in", PADDED)

    def save_as_an_editor_does(request):
        write_lines(tmp_path / "draft", [line | {"expected": {"q": "Dark"}} for line in PADDED]).replace(source)

    assert len(asked(source, tmp_path / "out", ScriptedEngine(save_as_an_editor_does))) == 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda source, out: out.write_text("my notes"), "not written by onelook batch"),
        (lambda source, out: out.write_text("my notes\n"), "not written by onelook batch"),
        (lambda source, out: out.write_bytes(source.read_bytes()), "not written by onelook batch"),
        (lambda source, out: out.write_bytes(out.read_bytes() + b"my notes"), "damaged at line 5"),
        (lambda source, out: write_lines(out, [read_lines(out)[0], b"{"]), "damaged at line 2"),
        (lambda source, out: out.write_bytes(out.read_bytes().replace(b"v2:", b"v3:")), "newer onelook"),
    ],
)
def test_any_other_file_is_left_as_it_is(files, change, cause):
    change(*files)
    before = files[1].read_bytes()
    with pytest.raises(SetupError, match=cause):
        asked(*files)
    assert files[1].read_bytes() == before


@pytest.mark.parametrize(
    ("engine", "orders", "cause"),
    [
        (ScriptedEngine(model="n"), None, "another model"),
        (ScriptedEngine(dtype="int8"), None, "--dtype float32 resumes"),
        (ScriptedEngine(calibration=Calibration(temperatures={"noul": 2.0})), None, "another calibration"),
        (ScriptedEngine(), 2, "--orders 1 resumes"),
    ],
)
def test_another_model_or_setting_is_refused_by_name_and_keeps_even_a_torn_line(files, engine, orders, cause):
    files[1].write_bytes(torn := files[1].read_bytes()[:-5])
    with pytest.raises(SetupError, match=cause):
        asked(*files, engine, orders=orders)
    assert files[1].read_bytes() == torn


def test_another_models_unused_answers_are_not_taken_up(files):
    source, out = files
    asked(write_lines(source, text_lines(1)), out)
    out.unlink()
    assert len(asked(write_lines(source, text_lines(2)), out, ScriptedEngine(model="n"))) == 2


def test_the_runs_orders_apply_where_a_line_has_none(tmp_path):
    first, second = text_lines(2)
    engine = ScriptedEngine()
    onelook.batch(engine, write_lines(tmp_path / "in", [first, second | {"x_orders": 3}]), tmp_path / "out", orders=2)
    assert [request.orders for request in engine.asked] == [2, 3]


def test_two_runs_cannot_write_one_file(files):
    with BatchRun(*files), pytest.raises(SetupError, match="another run"), BatchRun(*files):
        pass


@pytest.mark.skipif(os.name == "nt", reason="needs FIFOs and links")
def test_a_fifo_is_refused_and_a_linked_folder_can_be_allowed(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    os.mkfifo(home / "pipe.png")
    (home / "shots").symlink_to(write_shot(tmp_path / "data/1.png", 1).parent)
    source = write_lines(home / "in", [image_line("pipe.png"), image_line("shots/1.png")])
    pipe, link = onelook.batch(ScriptedEngine(), source, home / "out").failures
    assert "regular file" in pipe.message
    assert "link" in link.message and "--allow-folder" in link.message
    assert onelook.batch(ScriptedEngine(), source, home / "out", allowed=[tmp_path / "data"]).failures == [pipe]
    assert json.loads((home / "out").read_bytes().splitlines()[1])["answers"]
