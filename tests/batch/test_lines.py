import json

import pytest

from onelook.batch.lines import RequestFile
from onelook.protocol.errors import RequestError, SetupError
from support.batches import text_lines, write_lines

LINES = [json.dumps(line | {"state": "é\u2028\x85 中"}, ensure_ascii=False) for line in text_lines(3)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\n".join(LINES) + "\n",
        "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n \t\n" + "\n\n".join(LINES) + "\n\r\n\n",
        "\n".join(LINES),
        "".join(f"\ufeff{line}  \r\n" for line in LINES),
    ],
    ids=["mark", "crlf", "cr", "blank lines", "no last newline", "joined files"],
)
def test_a_file_as_people_save_it_is_the_same_input(tmp_path, text):
    clean = RequestFile(write_lines(tmp_path / "clean", [line.encode() for line in LINES]))
    (tmp_path / "saved").write_bytes(text.encode())
    saved = RequestFile(tmp_path / "saved")
    assert (saved.count, saved.digest) == (3, clean.digest)
    assert [(x.index, x.id, x.request) for x in saved] == [(x.index, x.id, x.request) for x in clean]
    assert next(iter(saved)).request.state == "é\u2028\x85 中"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"state": ', "invalid JSON at column"),
        (b'{"state": "caf\xe9"}', "not UTF-8"),
        (b"7", "must be a JSON object"),
        ({"id": "x", "state": "a"}, "questions: must be an object"),
        (text_lines(1)[0] | {"state": {"image": {"path": "../a.png"}}}, "outside the request's folder"),
        (text_lines(1)[0] | {"state": "a" * 5000}, "over the limit"),
        (b" " * 2000 + json.dumps(text_lines(1)[0]).encode(), "over the limit"),
    ],
)
def test_a_bad_line_costs_only_itself(tmp_path, monkeypatch, bad, cause):
    monkeypatch.setattr("onelook.batch.lines.MAX_BODY_BYTES", 1000)
    first, last = text_lines(2)
    lines = list(RequestFile(write_lines(tmp_path / "in", [first, b"", bad, last])))
    assert [(x.number, isinstance(x.request, RequestError)) for x in lines] == [(1, False), (3, True), (4, False)]
    assert cause in str(lines[1].request)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES[0].encode("utf-16"), "UTF-16"),
        (json.dumps(text_lines(2)).encode(), "one whole request a line"),
        (json.dumps(text_lines(1)[0], indent=2).encode(), "one whole request a line"),
        (b"\xef\xbb\xbf\r\n", "holds no requests"),
    ],
)
def test_a_file_of_the_wrong_kind_is_refused_whole(tmp_path, content, cause):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(SetupError, match=cause):
        RequestFile(tmp_path / "in")
