"""An image is seen wherever it stands, or refused by name. Text stays text."""

import json
import os
import tracemalloc

import PIL.Image
import pytest
import typesafe_sdk as sdk

from onelook import Choice, Image, Noul, RequestError
from onelook.protocol.decoding import decode
from onelook.protocol.request import build_request
from onelook.protocol.wire import parse_request, to_body
from support.bodies import CHECK, b64, body, data_url, picture
from support.requests import encoded, noise

PNG, OTHER, LARGE = picture(0), picture(1), encoded(noise())
URL, BARE = data_url(PNG), b64(PNG)
BLOCKS = {
    "data URL": URL,
    "base64": BARE,
    "AVIF": b64(picture(kind="AVIF")),
    "TIFF": b64(picture(kind="TIFF")),
    "MCP": {"type": "image", "data": BARE, "mimeType": "image/png", "annotations": {"priority": 1}, "_meta": None},
    "MCP resource": {"type": "resource", "resource": {"uri": "shot://1", "mimeType": "image/png", "blob": BARE}},
    "Anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BARE}},
    "Gemini": {"inline_data": {"mime_type": "image/png", "data": BARE}, "text": None},
    "Gemini REST": {"inlineData": {"mimeType": "image/png", "data": BARE}},
    "OpenAI chat": {"type": "image_url", "image_url": {"url": URL, "detail": "high"}},
    "OpenAI responses": {"type": "input_image", "image_url": URL, "detail": "auto"},
    "OpenAI computer use": {"type": "computer_screenshot", "image_url": URL},
    "Bedrock": {"format": "png", "source": {"bytes": BARE}},
    "LangChain": {"type": "image", "base64": BARE, "mime_type": "image/png"},
    "Vercel": {"type": "image", "image": BARE, "mediaType": "image/png"},
}


@pytest.fixture(params=["Python", "JSON"])
def read(request):
    if request.param == "Python":
        return lambda state, questions=None: build_request(state, questions or {"q": CHECK})
    return lambda state, questions=None: parse_request(json.dumps(body(state, questions)).encode())


def numbered(value, request):
    text = json.dumps(value)
    for number, each in enumerate(request.images, 1):
        text = text.replace(each.reference, f"[{number}]")
    return json.loads(text)


def files(request):
    return [each.image.source for each in request.images]


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_every_form_is_seen_at_any_depth_without_its_wrapper(read, block):
    for alone in block, {"screenshot": block}, {"images": [block]}:
        assert (read(alone).state, len(read(alone).images)) == (None, 1)
    request = read({"steps": [{"did": "click", "saw": [block]}]})
    assert numbered(request.state, request) == {"steps": [{"did": "click", "saw": ["[1]"]}]}
    assert decode(request.images[0].image).shape == (64, 96, 3)


def test_images_in_questions_are_seen_and_a_repeated_one_counts_once(read):
    like = {"type": "choice", "instructions": ["Like", URL], "criteria": {"data": data_url(OTHER)}}
    request = read("s", {f"q{number}": like for number in range(20)} | {"rate": {"type": "score", "criteria": [URL]}})
    assert files(request) == [PNG, OTHER]
    assert numbered(dict(request.questions["q19"]), request)["instructions"] == ["Like", "[1]"]
    assert numbered([request.questions[name].criteria for name in ("q0", "rate")], request) == [
        {"data": "[2]"},
        ["[1]"],
    ]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"See ![shot]({data_url(LARGE)}) now", "See ![shot]([1]) now"),
        (json.dumps({"ok": 1, "png": b64(LARGE)}), '{"ok": 1, "png": "[1]"}'),
        (f"{data_url(LARGE)} is the screen", "[1] is the screen"),
        (f"{data_url(LARGE)}\nWhat is this?", "[1]\nWhat is this?"),
        (f"{data_url(LARGE)}\nDone", "[1]\nDone"),
    ],
    ids=["Markdown", "JSON", "sentence", "lines", "word"],
)
def test_an_image_pasted_into_a_text_is_seen(read, text, left):
    request = read(text)
    assert (numbered(request.state, request), files(request)) == (left, [LARGE])


@pytest.mark.parametrize(
    "state",
    [
        "/9j/ is a folder",
        "/9j/",
        "iVBORw0KGgo is how a PNG begins in base64",
        f"{BARE[:60]} is how this PNG begins",
        "data:image/png;base64, is the prefix to use",
        f'<img src="{URL}"> is an icon',
        "data:text/plain;base64,aGVsbG8gd29ybGQ=",
        b64(b"only some text in base64, and no picture at all" * 40),
        "<svg xmlns='http://www.w3.org/2000/svg'/>",
        "shot.png",
        {"image": "UklGR is a name"},
        {"type": "image", "name": "Logo", "url": "https://example.com/logo.png"},
        {"type": "image"},
        {"type": ["image"], "data": "x"},
        {"tool": "read", "arguments": {"path": "notes.txt"}},
        {"files": [{"path": "a.png", "bytes": 12}]},
        {"before": "https://example.com/cart", "after": {"url": "https://example.com/paid"}},
    ],
    ids=lambda state: str(state)[:30],
)
def test_text_stays_text(read, state):
    assert (read(state).state, read(state).images) == (state, ())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"image": "a.png"}, "state.image: a file name is not an image"),
        ({"images": ["a.png"]}, "state.images.0: a file name is not an image"),
        ({"before": "a.png", "after": "b.png"}, "state.before: a file name"),
        ({"goal": "Save", "screenshot": "https://example.com/1"}, "state.screenshot: URLs are never fetched"),
        ({"before": {"path": "a.png"}}, "state.before: paths are opened only for request files"),
        ({"path": "saved.jfif"}, "state: paths are opened only for request files"),
        ([{"type": "image", "source": {"type": "url", "url": "https://example.com/a"}}], "state.0: URLs are never"),
        ([{"file_data": {"mime_type": "image/png", "file_uri": "gs://bucket/a"}}], "URLs are never fetched"),
        ([{"type": "input_image", "file_id": "file-1"}], "must hold an image"),
        ({"x": {"type": "image", "data": "not base64!"}}, "state.x: the image is not valid base64"),
        ({"x": URL + "…"}, "not valid base64"),
        ({"x": b64(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(40))}, "state.x: HEIC is not supported"),
        ({"x": b64(b"%PDF-1.7\n" + bytes(40))}, "PDF is not supported"),
        ({"x": b64(b'<?xml version="1.0"?>\n<!-- made -->\n<svg width="1"/>')}, "SVG is not supported"),
        ({"x": "data:image/svg+xml,<svg width='1'/>"}, "SVG is not supported"),
        ({"screenshot": URL, "x_region": [0, 0, 9, 9]}, "state.x_region: must stand beside"),
        ({URL: "the screen"}, "a key or an option's name cannot be an image"),
        ([URL] * 9, "state.8: the request is over the limit of 8 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_meant_as_an_image_and_cannot_be_seen_is_refused(read, state, message):
    with pytest.raises(RequestError, match=message):
        read(state)


@pytest.mark.parametrize("criteria", [[URL, "b"], {URL: None}], ids=["list", "object"])
def test_an_options_name_cannot_be_an_image(read, criteria):
    with pytest.raises(RequestError, match=r"questions\.q\.criteria.*name"):
        read("s", {"q": {"type": "choice", "criteria": criteria}})


@pytest.mark.parametrize(
    "extra",
    [{"image": URL}, {"screenshot": "a.png"}, {"image": {"path": "a.png"}}, {"context": {"a": [BLOCKS["MCP"]]}}],
    ids=range(4),
)
def test_an_image_in_an_unknown_field_is_refused_by_name(extra):
    with pytest.raises(RequestError, match=f"the field '{next(iter(extra))}' is unknown"):
        parse_request(body(**extra))
    assert parse_request(body(id="a.png", image=None, metadata={"url": "https://example.com"})).images == ()


def test_a_request_file_opens_paths_anywhere(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b.PNG").write_bytes(OTHER)
    fields = body({"before": {"path": "a.png"}, "after": {"path": "b.PNG", "x_region": [0, 0, 32, 16]}})
    request = parse_request(fields, folder=tmp_path)
    assert (numbered(request.state, request), files(request)) == ({"before": "[1]", "after": "[2]"}, [PNG, OTHER])
    assert request.images[1].image.region == (0, 0, 32, 16)
    (tmp_path / "a.png").unlink()
    with pytest.raises(RequestError, match=r"state\.before: cannot read the image .*a\.png"):
        parse_request(fields, folder=tmp_path)


def test_a_linked_folder_is_refused_with_the_reason_and_can_be_allowed(tmp_path):
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    home.mkdir()
    elsewhere.mkdir()
    (elsewhere / "a.png").write_bytes(PNG)
    (home / "shots").symlink_to(elsewhere)
    fields = body({"path": "shots/a.png"})
    with pytest.raises(RequestError, match=r"through a symbolic link .* --allow-folder .*elsewhere"):
        parse_request(fields, folder=home)
    for allowed in elsewhere, home / "shots":
        assert files(parse_request(fields, folder=home, allowed=[allowed])) == [PNG]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_never_waited_for_but_is_read_if_it_has_a_writer(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(RequestError, match="not a regular file"):
        parse_request(body({"path": "a.png"}), folder=tmp_path)
    with pytest.raises(RequestError, match="a pipe that nothing writes to"):
        Image(tmp_path / "a.png")
    reading, writing = os.pipe()
    os.write(writing, PNG)
    os.close(writing)
    assert Image(f"/dev/fd/{reading}").source == PNG
    os.close(reading)


def test_reading_a_file_takes_no_more_memory_than_its_size_needs(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    tracemalloc.start()
    try:
        assert Image(tmp_path / "a.png").source == PNG
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**20


def test_a_file_over_the_limit_is_refused_and_one_at_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("onelook.protocol.image.MAX_IMAGE_BYTES", len(PNG))
    (tmp_path / "at.png").write_bytes(PNG)
    (tmp_path / "over.png").write_bytes(PNG + b"0")
    assert Image(tmp_path / "at.png").source == PNG
    with pytest.raises(RequestError, match="over the limit"):
        Image(tmp_path / "over.png")


def test_objects_and_data_urls_are_numbered_in_reading_order():
    request = build_request([URL, {"type": "image", "image": Image(OTHER)}], {"q": CHECK})
    assert (numbered(request.state, request), files(request)) == (["[1]", "[2]"], [PNG, OTHER])


def test_a_region_in_words_is_text(read):
    request = read({"image": URL, "region": "sidebar"})
    assert numbered(request.state, request) == {"image": "[1]", "region": "sidebar"}


def test_a_mention_of_an_image_is_not_given_a_region_in_silence():
    with pytest.raises(RequestError, match="not a mention"):
        build_request({"type": "image", "image": Image(PNG), "region": [0, 0, 9, 9]}, {"q": CHECK})


def test_a_pil_image_is_taken_as_it_is_and_counts_once():
    shot = noise()
    request = build_request(shot, {"q": Choice(instructions=shot, criteria=["a"])})
    assert (request.state, files(request)) == (None, [shot])
    assert len(build_request([Image(shot, (0, 0, 9, 9)), Image(shot), shot], {"q": CHECK}).images) == 2


def test_the_sdks_images_and_questions_are_taken_as_they_are(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    first, second = sdk.Image(tmp_path / "a.png"), sdk.Image(bytearray(OTHER))
    questions = {
        "same": sdk.Noul(instructions=f"Is {first} the same?", criteria={"true": second}),
        "pick": sdk.Choice(criteria={"a": None, "b": first}),
        "rate": sdk.Score(criteria=["low", "high"]),
    }
    request = build_request({"before": first, "after": second}, questions)
    assert files(request) == [PNG, OTHER]
    expected = Noul(instructions="Is [1] the same?", criteria={"true": "[2]"})
    assert numbered(dict(request.questions["same"]), request) == dict(expected)
    assert numbered(request.questions["pick"].criteria, request) == {"a": None, "b": "[1]"}
    assert files(build_request(Image(first, region=(0, 0, 9, 9)), {"q": CHECK})) == [PNG]


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "P", "I;16", "1"])
@pytest.mark.parametrize("in_text", [False, True])
def test_regions_settings_and_pil_images_reach_a_server_unchanged(mode, in_text):
    shot = PIL.Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 50).convert(mode)
    for image in Image(shot, (1, 2, 50, 40)), Image(PNG, (0.6, 2.2, 50, 40)):
        request = build_request(["See", image] if in_text else image, {"q": CHECK}, max_pixels=4096, orders=3)
        received = parse_request(json.dumps(to_body(request)).encode())
        assert (received.max_pixels, received.orders, received.state) == (4096, 3, request.state)
        assert decode(received.images[0].image).tolist() == decode(image).tolist()
        assert decode(image).shape == (38, 49, 3)


@pytest.mark.parametrize(("name", "value"), [("orders", 0), ("orders", 256), ("orders", True), ("max_pixels", 720)])
def test_a_bad_setting_is_refused_under_the_name_that_was_used(name, value):
    with pytest.raises(RequestError, match=f"^{name}: "):
        build_request("s", {"q": CHECK}, **{name: value})
    with pytest.raises(RequestError, match=f"^x_{name}: "):
        parse_request(body(**{f"x_{name}": value}))
