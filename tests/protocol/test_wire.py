import base64
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onelook import RequestError
from onelook.protocol.answers import answer
from onelook.protocol.wire import parse_request, to_body
from support.bodies import CHECK, PICK, b64, body, data_url, picture

PNG, OTHER = picture(0), picture(1)
URL = data_url(PNG)
SDK_REFERENCE = f"<image:{'0' * 32}>"


def asset(data=PNG):
    return {"type": "image", "format": "png", "data_base64": b64(data)}


def summary(request):
    """A request without its random references."""
    text = json.dumps([request.state, {name: question.model_dump() for name, question in request.questions.items()}])
    for number, each in enumerate(request.images, 1):
        text = text.replace(each.reference, f"[{number}]")
    return *json.loads(text), [each.image.source for each in request.images], request.cua


@pytest.mark.parametrize(
    "fields",
    [
        body({"image": URL}),
        body({"image": {"url": URL}}),
        body(URL),
        body(SDK_REFERENCE, assets={SDK_REFERENCE: asset()}),
        body({"screen": "shot.png"}, assets={"shot.png": asset()}),
        body({"image": "shot.png"}, assets={"shot.png": asset()}),
        body("", images=[URL]),
        body(None, images=[{"url": URL}]),
        body("<image:1>", media=[{"type": "image", "data": URL}]),
        body([{"type": "image_url", "image_url": {"url": URL}}]),
    ],
)
def test_one_screenshot_is_the_same_request_however_it_arrives(fields):
    state, _, images, _ = summary(parse_request(json.dumps(fields).encode()))
    assert (state, images) == (None, [PNG])


def test_a_multipart_part_beats_base64():
    fields = body("@", assets={"@": asset(OTHER) | {"part": "asset-0"}})
    assert summary(parse_request(fields, {"asset-0": PNG}))[2] == [PNG]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
@pytest.mark.parametrize(
    "spell",
    [
        b64,
        lambda data: b64(data).rstrip("="),
        lambda data: base64.urlsafe_b64encode(data).decode(),
        lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
        lambda data: f" DATA:application/octet-stream;charset=utf-8;base64,{b64(data)}\n",
    ],
)
def test_base64_as_people_bring_it(kind, spell):
    data = picture(kind=kind)
    assert summary(parse_request(body({"image": spell(data)})))[2] == [data]


def test_text_beside_an_image_is_kept():
    assert summary(parse_request(body({"tab": "Inbox", "image": URL})))[0] == {"tab": "Inbox", "image": "[1]"}
    assert summary(parse_request(body("Inbox", images=[URL])))[::2] == ("Inbox", [PNG])


def test_chat_messages_keep_their_text_around_their_images():
    content = [{"type": "text", "text": "Here"}, {"type": "image_url", "image_url": {"url": URL}}]
    lifted = [{"role": "user", "content": [content[0], "[1]"]}]
    assert summary(parse_request(body([{"role": "user", "content": content}])))[0] == lifted
    assert summary(parse_request(body({"messages": [{"role": "user", "content": content}]})))[0] == {"messages": lifted}


def test_aliases_are_replaced_in_values_only_and_the_longest_first():
    question = {"type": "choice", "instructions": "o or oo?", "criteria": {"o": "oo", "n": None}}
    fields = body({"o": ["(o)"]}, {"o": question}, assets={"o": asset(), "oo": asset(OTHER)})
    state, questions, images, _ = summary(parse_request(fields))
    assert (state, images) == ({"o": ["([1])"]}, [PNG, OTHER])
    assert questions == {"o": {"type": "choice", "instructions": "[1] [1]r [2]?", "criteria": {"o": "[2]", "n": None}}}


def test_a_legend_repeats_the_clients_own_name_for_an_image():
    request = parse_request(
        body("s", {"q": {"type": "score", "criteria": ["no", "like REF"]}}, assets={"REF": asset()})
    )
    assert request.questions["q"].criteria[1] == f"like {request.images[0].reference}"
    assert answer(request.questions["q"], [0.5, 0.5]).legend == {0: "no", 1: "like REF"}


@pytest.mark.parametrize(
    "state",
    [{"image": "nginx:latest"}, {"image": "a.png", "alt": "A cat"}, "<image:1>", {"path": "a.txt"}, ""],
)
def test_other_states_stay_text(state):
    request = parse_request(body(state, unknown_field=1))
    assert (request.state, request.images) == (state, ())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (body(model=3), "model: must be a string"),
        ({"questions": {"q": CHECK}}, "state: a state is required"),
        ({"state": "s"}, "questions: must be an object"),
        (body(assets={}), "assets: must be an object with at least one asset"),
        (body(assets={"unused": asset()}), "assets.unused: the asset's name appears in no"),
        (body({"key": 1}, assets={"key": asset()}), "appears in no"),
        (body(assets={" ": asset()}), "assets: a name must"),
        (body("@", assets={"@": URL}), "assets.@: must be an object"),
        (body("@", assets={"@": {"type": "image"}}), "must hold an image"),
        (body("@", assets={"@": asset() | {"type": "audio"}}), "only images"),
        (body("@", assets={"@": {"part": "asset-0"}}), "assets.@.part: must name a multipart part"),
        (body("@" * 10_001, assets={"@": asset()}), "limit of 10,000 times"),
        (body(images=URL), "images: must be an array"),
        (body(images=[URL] * 9), "limit of 8 images"),
        (body(images=["not base64!"]), "images.0: the image is not valid base64"),
        (body(images=["data:image/png;base64,"]), "the image is empty"),
        (body({"image": "data:image/png;base64,é"}), "state.image: the image is not valid base64"),
        (body(images=["https://example.com/a.png"]), "never fetched"),
        (body({"image": "file:///a.png"}), "never fetched"),
        (body({"image": "shot.png"}), "a file name is not an image"),
        (body({"image": {"path": "shot.png"}}), "paths are opened only for request files"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(fields, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        parse_request(fields)


def test_every_multipart_part_belongs_to_exactly_one_asset():
    with pytest.raises(RequestError, match="no asset uses the multipart part 'extra'"):
        parse_request(body(), {"extra": PNG})
    with pytest.raises(RequestError, match="no other asset uses"):
        parse_request(body("@ #", assets={"@": {"part": "p"}, "#": {"part": "p"}}), {"p": PNG})


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b" \n", "the request is empty"),
        (b'{"state":\n}', "invalid JSON at line 2, column 1"),
        (b"{}\n{}", "a request is one object"),
        (b"[]", "must be a JSON object"),
        (b'{"state": "caf\xe9"}', "not UTF-8"),
        (b'{"questions": {"q": 1, "q": 2}}', "the key 'q' appears twice"),
        (b'{"state": [NaN]}', "state.0: nan is not a JSON number"),
        (b'{"state": [1e999]}', "inf is not a JSON number"),
        (b'{"state": [' + b"9" * 5000 + b"]}", "too large"),
        (b'{"state": "\\ud83d"}', "lone surrogate"),
        (b'{"state": ' + b"[" * 65 + b"]" * 65 + b"}", "64 levels"),
        (b"[" * 200_000, "64 levels"),
        (b"[" + b"0," * 500_000 + b"0]", "500,000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_that_is_broken_or_ambiguous_is_refused(document, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        parse_request(document)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_file_saved_by_windows_tools_reads_the_same(encoding):
    text = json.dumps(body("保存 café"), ensure_ascii=False, indent=1).replace("\n", "\r\n")
    assert parse_request(text.encode(encoding)) == parse_request(body("保存 café"))


def test_a_path_is_read_only_inside_the_folder(tmp_path):
    folder = tmp_path / "requests"
    (folder / "shots").mkdir(parents=True)
    (folder / "shots/a.png").write_bytes(PNG)
    (tmp_path / "outside.png").write_bytes(OTHER)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    for path in ("shots/a.png", "shots\\a.png", str(folder / "shots/a.png")):
        assert summary(parse_request(body({"image": {"path": path}}), folder=folder))[::2] == (None, [PNG])
    assert summary(parse_request(body(images=[{"path": "shots/a.png"}]), folder=folder))[2] == [PNG]
    for path in ("../outside.png", str(tmp_path / "outside.png"), "link.png"):
        with pytest.raises(RequestError, match="outside the request's folder"):
            parse_request(body({"image": {"path": path}}), folder=folder)
    with pytest.raises(RequestError, match=r"state\.image: cannot read the image"):
        parse_request(body({"image": {"path": "missing.png"}}), folder=folder)


@pytest.mark.parametrize(
    "fields",
    [
        body(x_cua={"app": "Mail", "options": {"pick": {"save": {"role": "button"}}}}),
        body({"image": URL}),
        body({"image": URL}, {"q": CHECK | {"instructions": "Is @ the same?"}}, assets={"@": asset(OTHER)}),
        body("See <image:1>", media=[{"data": URL}, {"data": data_url(OTHER)}]),
    ],
)
def test_a_request_written_out_reads_back_the_same(fields):
    request = parse_request(fields)
    assert summary(parse_request(json.dumps(to_body(request)).encode())) == summary(request)


WORDS = ["type", "image", "image_url", "url", "path", "part", "data", "data_base64", "content", "messages", "criteria"]
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "", "choice", "score", "noul", "<image:1>", URL, PICK, CHECK, *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(
    st.dictionaries(st.sampled_from(["state", "questions", "assets", "images", "media", "x_cua"]), VALUES, max_size=2)
)
def test_any_body_is_a_request_or_a_request_error(changes):
    try:
        request = parse_request(body() | changes)
    except RequestError as error:
        assert error.message
    else:
        assert summary(parse_request(to_body(request))) == summary(request)
