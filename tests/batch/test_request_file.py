import json

import pytest

from onelook import Image, Noul
from onelook.batches.items import request_key
from onelook.batches.request_file import RequestFile
from onelook.batches.screenshots import Screenshots
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.request import build_request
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
    entries = [(item.id, item.key, request) for item, request in saved]
    assert entries == [(item.id, item.key, request) for item, request in clean]
    assert [request.state for _, _, request in entries] == ["é\u2028\x85 中"] * 3
    assert [saved.read_at(line.position)[0].id for line in saved.lines()] == ["r0", "r1", "r2"]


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
    monkeypatch.setattr("onelook.batches.request_file.MAX_BODY_BYTES", 1000)
    first, last = text_lines(2)
    lines = list(RequestFile(write_lines(tmp_path / "in", [first, b"", bad, last])))
    assert [item.line for item, _ in lines] == [1, 3, 4]
    assert [isinstance(request, RequestError) for _, request in lines] == [False, True, False]
    assert cause in str(lines[1][1])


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


def test_keys_stay_what_users_have_stored(tmp_path):
    (tmp_path / "a.png").write_bytes(b"the key does not decode it")
    questions = {"q": {"type": "noul", "instructions": "Open?"}}
    lines = [{"state": "é", "questions": questions}, {"questions": questions, "state": {"image": {"path": "a.png"}}}]
    keys = [item.key for item, _ in RequestFile(write_lines(tmp_path / "in", lines))]
    assert keys == ["25a2869137b5f9d4.abc3932c9ec58f04", "4895c17ec8666923.7e22895fcfab2ead"]
    assert [item.key for item, _ in Screenshots([tmp_path], questions, tmp_path / "out")] == keys[1:]


def test_a_key_follows_where_each_image_stands_and_which_part_of_it_is_seen():
    def key(first=b"a", second=b"b", region=None):
        state = {"before": Image(first, region=region), "after": Image(second)}
        return request_key(build_request(state, {"q": Noul(instructions="Changed?")}))

    assert key() == key()
    assert len({key(), key(b"b", b"a"), key(b"ab", b"b"), key(b"a", b"bb"), key(region=(0, 0, 5, 5))}) == 5
