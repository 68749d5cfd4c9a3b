import pytest

from onelook.batch.lines import RequestFile
from onelook.batch.output import AnswerFile
from onelook.protocol.answers import NoulAnswer, Response, Usage
from onelook.protocol.errors import RequestError, SetupError
from support.batches import read_lines, screen_line, text_lines, write_lines


def complete(source, out, model="m"):
    """Fills the file with answers that depend only on their place. Returns how many it had to add."""
    answers = AnswerFile(out, RequestFile(source))
    list(answers.recorded())
    with answers.appending(model) as writer:
        rest = list(answers.rest)
        for line in rest:
            made = Response(model="m", answers={"q": NoulAnswer(noul=line.index / 9)}, usage=Usage(input_tokens=1))
            writer.write(line, line.request if isinstance(line.request, RequestError) else made)
    return len(rest)


@pytest.fixture
def files(tmp_path):
    source = write_lines(tmp_path / "in", [screen_line(tmp_path, 1, (8, 8)), b"bad", *text_lines(1)])
    complete(source, tmp_path / "out")
    return source, tmp_path / "out"


@pytest.mark.parametrize("zeros", [0, 9])
def test_a_cut_anywhere_resumes_to_the_same_file(files, zeros):
    source, out = files
    whole = out.read_bytes()
    ends = [place for place, byte in enumerate(whole) if byte == 10]
    for size in {*range(0, len(whole), 13), *(end + step for end in ends for step in (-1, 0, 1, 2))}:
        out.write_bytes(whole[:size] + bytes(zeros))
        assert complete(source, out) == 3 - whole[:size].count(b"\n")
        assert out.read_bytes() == whole


def keep(*places):
    return lambda source, out: write_lines(out, [read_lines(out)[place] for place in places])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda source, out: write_lines(source, text_lines(3)), "another input"),
        (lambda source, out: source.write_bytes(source.read_bytes() * 2), "another input"),
        (lambda source, out: screen_line(source.parent, 1, (9, 9)), "another image than line 1"),
        (lambda source, out: out.write_text("my notes"), "does not end with an answer"),
        (lambda source, out: out.write_text("my notes\n"), "not written by onelook batch"),
        (lambda source, out: out.write_bytes(source.read_bytes()), "not written by onelook batch"),
        (lambda source, out: write_lines(out, [read_lines(out)[0], b"{"]), "is damaged"),
        (keep(0, 2), "removed"),
        (keep(0, 1, 2, 2), "added"),
    ],
)
def test_any_other_file_is_left_as_it_is(files, change, cause):
    change(*files)
    before = files[1].read_bytes()
    with pytest.raises(SetupError, match=cause):
        complete(*files)
    assert files[1].read_bytes() == before


def test_another_models_file_keeps_even_its_torn_line(files):
    files[1].write_bytes(torn := files[1].read_bytes()[:-5])
    with pytest.raises(SetupError, match="another model"):
        complete(*files, model="n")
    assert files[1].read_bytes() == torn


def test_an_image_that_was_missing_and_is_now_there_does_not_stop_a_resume(tmp_path):
    source = write_lines(tmp_path / "in", [screen_line(tmp_path, 1, (8, 8))])
    (tmp_path / "1.png").unlink()
    complete(source, tmp_path / "out")
    screen_line(tmp_path, 1, (8, 8))
    assert complete(source, tmp_path / "out") == 0


def test_two_runs_cannot_write_one_file(files):
    first, second = (AnswerFile(files[1], RequestFile(files[0])) for _ in range(2))
    with first.locked(), pytest.raises(SetupError, match="another run"), second.locked():
        pass
