"""`released/` is what onelook 0.1.0 wrote with `--model demo --dtype float32`."""

import shutil
from pathlib import Path

import PIL.Image
import pytest

import onelook
from onelook.measure.calibration import calibrate
from onelook.measure.comparison import compare
from onelook.measure.evaluation import evaluate
from onelook.protocol.calibration import Calibration
from onelook.protocol.errors import SetupError
from support.batches import read_lines, read_rows, text_lines, write_lines
from support.servers import serving, url


@pytest.fixture(scope="module")
def demo():
    with onelook.load("demo", device="cpu", dtype="float32", warm_up=False) as engine:
        yield engine


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("released"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def answers(name):
    return [line["answers"] for line in read_lines(Path(name))]


def test_they_score_and_compare_untouched():
    assert evaluate("requests.jsonl", "answers.jsonl").accuracy.count == 12
    assert compare("requests.jsonl", "partial.jsonl", answers="answers.jsonl").compared == 6
    with pytest.raises(SetupError, match="no answer to line 4"):
        evaluate("requests.jsonl", "partial.jsonl")
    with pytest.raises(SetupError, match="once more"):
        calibrate("requests.jsonl", "answers.jsonl")


def test_they_resume_and_then_survive_edits(demo):
    before, score = answers("partial.jsonl"), evaluate("requests.jsonl", "answers.jsonl").accuracy
    assert onelook.batch(demo, "requests.jsonl", "partial.jsonl").reused == 3
    assert answers("partial.jsonl")[:3] == before
    assert evaluate("requests.jsonl", "partial.jsonl").accuracy == score
    write_lines(Path("requests.jsonl"), [line | {"expected": {}} for line in read_lines(Path("requests.jsonl"))[::-1]])
    assert onelook.batch(demo, "requests.jsonl", "partial.jsonl").reused == 6


def test_an_appended_line_and_a_changed_image_cost_only_themselves(demo):
    write_lines(Path("requests.jsonl"), [*read_lines(Path("requests.jsonl")), *text_lines(1)])
    PIL.Image.open("0.png").save("1.png", compress_level=1)
    before = answers("answers.jsonl")
    assert onelook.batch(demo, "requests.jsonl", "answers.jsonl").reused == 5
    assert answers("answers.jsonl")[1]["dialog"]["noul"] == pytest.approx(before[0]["dialog"]["noul"])
    assert answers("answers.jsonl.unused") == [before[1]]


def test_answers_to_an_input_that_was_edited_are_not_trusted(demo):
    write_lines(Path("requests.jsonl"), read_lines(Path("requests.jsonl"))[::-1])
    with pytest.raises(SetupError, match="that input as it was"):
        onelook.batch(demo, "requests.jsonl", "answers.jsonl")


def test_another_precision_is_told_the_one_that_resumes():
    engine = onelook.load("demo", device="cpu", dtype="bfloat16", warm_up=False)
    with engine, pytest.raises(SetupError, match="--dtype float32 resumes"):
        onelook.batch(engine, "requests.jsonl", "partial.jsonl")


def test_they_resume_on_a_server(demo):
    with serving(demo) as server, onelook.connect(url(server)) as client:
        assert onelook.batch(client, "requests.jsonl", "partial.jsonl").reused == 3


def test_json_lines_under_a_csv_name_become_a_sheet(demo):
    Path("answers.jsonl").rename("answers.csv")
    score = evaluate("requests.jsonl", "answers.csv").accuracy
    assert onelook.batch(demo, "requests.jsonl", "answers.csv").reused == 6
    assert [row["id"] for row in read_rows(Path("answers.csv"))] == [f"s{n}" for n in range(6)]
    assert evaluate("requests.jsonl", "answers.csv").accuracy == evaluate("answers.csv").accuracy == score


@pytest.mark.parametrize("output", ["answers.jsonl", "answers.csv"])
def test_they_are_not_rewritten_while_an_answered_image_cannot_be_read(demo, output):
    before = Path("answers.jsonl").rename(output).read_bytes()
    Path("1.png").rename("away.png")
    with pytest.raises(SetupError, match=r"line 2 of requests\.jsonl.*1\.png"):
        onelook.batch(demo, "requests.jsonl", output)
    assert Path(output).read_bytes() == before
    assert evaluate("requests.jsonl", output).accuracy.count == 10
    Path("away.png").rename("1.png")
    assert onelook.batch(demo, "requests.jsonl", output).reused == 6


def test_an_answer_whose_image_is_lost_can_be_given_up(demo):
    Path("1.png").unlink()
    write_lines(Path("answers.jsonl"), [line for line in read_lines(Path("answers.jsonl")) if line["x_index"] != 1])
    assert onelook.batch(demo, "requests.jsonl", "answers.jsonl").reused == 5


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_server_that_hides_its_calibration_does_not_erase_the_recorded_one(key):
    Path("calibration.json").write_text(Calibration(temperatures={"noul": 2.0}).model_dump_json(exclude_none=True))
    source, out = write_lines(Path("in"), text_lines(1)), Path("out")
    engine = onelook.load("demo", device="cpu", dtype="float32", warm_up=False, calibration="calibration.json")
    with engine, serving(engine, api_key="right") as server:
        with onelook.connect(url(server), api_key="right") as client:
            onelook.batch(client, source, out)
            assert onelook.batch(client, source, out).reused == 1
        before = out.read_bytes()
        with onelook.connect(url(server), api_key=key) as client, pytest.raises(SetupError, match="--api-key"):
            onelook.batch(client, source, out)
    assert out.read_bytes() == before and read_lines(out)[0]["x_model"]["calibration"]
