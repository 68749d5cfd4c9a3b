"""The playground in headless Chromium, against a live server with the demo model."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from onelook.demo.screens import Screen
from support.chromium import launch, needs_chromium

SCREEN = Screen(21, dark=True, banner=None, dialog=True, switch=True, checkbox=True, progress=3)
EXAMPLE_ANSWERS = ["Turn on sync", "No", "Yes", "Over half"]
MARKUP = '<img src=x onerror="window.broken=1"><b>$(touch broken) `touch broken` \'\\'

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = launch(playwright)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def page(tab, demo_url):
    """The playground, freshly opened. No script may fail, break the page's policy or reach another host."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: "Content Security Policy" in message.text and problems.append(message.text),
        "request": lambda request: "//127.0.0.1:" in request.url or problems.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 900})
    visit(tab, demo_url)
    yield tab
    tab.evaluate("sessionStorage.clear()")
    tab.unroute_all(behavior="ignoreErrors")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems


def visit(page, url):
    page.goto(url)
    expect(page.locator(".question")).to_have_count(4)
    expect(page.locator("#model")).to_have_text("demo")


def answers(page):
    expect(page.locator(".best")).to_have_count(page.locator(".question").count(), timeout=30_000)
    return values(page.locator(".best textarea"))


def ask(page):
    page.click("#ask")
    return answers(page)


def png(screen):
    file = io.BytesIO()
    screen.draw().save(file, "PNG")
    return file.getvalue()


def upload(page, content, name="shot.png"):
    with page.expect_file_chooser() as chooser:
        page.click("#pick")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})


def stored(page):
    return page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")


def values(fields):
    return [field.input_value() for field in fields.all()]


def cost(page):
    return {name: int(page.inner_text(f"#{name}")) for name in ("computed", "shared", "cached")}


def test_it_opens_with_examples_that_work_and_says_what_the_model_is(page):
    expect(page.locator("#notice")).to_contain_text("toy")
    assert ask(page) == EXAMPLE_ANSWERS
    for step in ("Close the dialog", "Accept the terms", "Finish"):
        page.click("#sample")
        expect(page.locator(".best")).to_have_count(0)
        assert ask(page)[0] == step


def test_an_uploaded_screen_gets_the_right_answers_and_is_then_cached(page):
    upload(page, png(SCREEN))
    with page.expect_response("**/v1/systemone") as exchange:
        assert ask(page) == ["Close the dialog", "Yes", "Yes", "Done"]
    first = cost(page)
    assert sum(first.values()) == exchange.value.json()["usage"]["input_tokens"]
    assert first["shared"] > 0
    ask(page)
    assert cost(page)["cached"] > first["cached"]


@pytest.mark.parametrize("gesture", ["paste", "drop"])
def test_a_screen_can_be_pasted_or_dropped(page, gesture):
    script = """([gesture, content]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], "a.png"));
        const Kind = gesture === "paste" ? ClipboardEvent : DragEvent;
        document.body.dispatchEvent(new Kind(gesture, { clipboardData: data, dataTransfer: data, bubbles: true }));
    }"""
    page.evaluate(script, [gesture, base64.b64encode(png(replace(SCREEN, dialog=False))).decode()])
    assert ask(page) == ["Finish", "No", "Yes", "Done"]


def test_a_question_can_be_written_and_asked_by_keyboard(page):
    page.focus("#add-question")
    keys = ["Enter", *"Which theme is in use?", "Tab", "Tab", "Tab", *"Dark", "Tab", "Tab", *"Light", "Control+Enter"]
    for key in keys:
        page.keyboard.press(key)
    assert answers(page) == [*EXAMPLE_ANSWERS, "Light"]
    page.locator(".question .top .remove").first.press("Enter")
    page.keyboard.press("Control+Enter")
    assert answers(page) == [*EXAMPLE_ANSWERS[1:], "Light"]


def test_labels_stay_text_and_keep_their_order(page):
    labels = [MARKUP, "10", "2", "__proto__", "Wait"]
    for field, label in zip(page.locator(".question").first.locator(".options textarea").all(), labels, strict=True):
        field.fill(label)
    with page.expect_response("**/v1/systemone") as exchange:
        assert ask(page)[0] in labels
    assert list(exchange.value.json()["answers"]["q1"]["probabilities"]) == labels
    expect(page.locator("#snippet")).to_contain_text(json.dumps(MARKUP))
    assert page.locator("form img, form b").count() == 2  # the preview and its thumbnail


def test_the_picture_that_is_shown_is_the_one_that_is_sent(page, tmp_path):
    (path := tmp_path / "shot.png").write_bytes(png(SCREEN))
    page.set_input_files("#file", path)
    expect(page.locator("#save")).to_contain_text("shot-")
    first = page.inner_text("#save")
    path.write_bytes(png(replace(SCREEN, dialog=False)))
    assert ask(page)[0] == "Close the dialog"
    page.set_input_files("#file", path)
    expect(page.locator("#save")).not_to_have_text(first)
    path.unlink()
    assert ask(page)[0] == "Finish"


def test_a_bad_file_is_named_and_the_screenshot_stays(page):
    for content, message in {b"words": "notes.txt is not an image", b"": "notes.txt is empty"}.items():
        upload(page, content, "notes.txt")
        expect(page.get_by_role("alert")).to_contain_text(message)
    assert ask(page) == EXAMPLE_ANSWERS


def test_questions_survive_a_reload_and_states_do_not(page):
    page.locator(".options textarea").first.fill(MARKUP)
    page.locator(".question select").nth(1).select_option("score")
    page.locator(".question .top .remove").last.click()
    page.get_by_label("Text", exact=True).check()
    page.fill("#text", "private")
    before = values(page.locator(".question :is(textarea, select)"))
    page.reload()
    expect(page.locator(".question")).to_have_count(3)
    assert values(page.locator(".question :is(textarea, select)")) == before
    assert "private" not in stored(page)
    assert len(stored(page)) < 1000


def test_a_double_click_removes_one_item_and_undo_brings_each_back(page):
    before = values(page.locator(".question textarea"))
    page.locator(".options .remove").nth(1).dblclick()
    expect(page.locator(".question").first.locator(".options .option")).to_have_count(4)
    page.locator(".question .top .remove").first.dblclick()
    expect(page.locator(".question")).to_have_count(3)
    page.click("#undo")
    page.click("#undo")
    assert values(page.locator(".question textarea")) == before
    expect(page.locator("#undo")).to_be_hidden()


def test_a_blank_or_repeated_field_is_pointed_out_and_nothing_is_asked(page):
    page.route("**/v1/systemone", lambda _: pytest.fail("asked"))
    for option, message in {"  ": "An option is blank", "Close the dialog ": "given twice"}.items():
        page.locator(".options textarea").nth(1).fill(option)
        page.keyboard.press("Enter")
        expect(page.locator(".question").first.get_by_role("alert")).to_contain_text(message)
    page.get_by_label("Text", exact=True).check()
    page.fill("#text", " \n")
    page.click("#ask")
    expect(page.get_by_role("alert")).to_contain_text("Write the text")


@pytest.mark.parametrize(("width", "screenshot"), [(1280, "#preview"), (320, "#thumbnail")])
def test_a_refusal_is_shown_at_its_question_with_ask_in_reach(page, width, screenshot):
    page.set_viewport_size({"width": width, "height": 640})
    questions = [{"type": "score", "criteria": list("abcdefghijk"[: 11 if n == 8 else 4])} for n in range(12)]
    page.evaluate("questions => sessionStorage['onelook-questions'] = questions", json.dumps(questions))
    page.reload()
    expect(page.locator(".question")).to_have_count(12)
    page.click("#ask")
    message = page.locator(".question").nth(8).get_by_role("alert")
    expect(message).to_have_text("Needs 1 to 10 levels, not 11.")
    for each in (message, page.locator("#ask"), page.locator(screenshot)):
        expect(each).to_be_in_viewport(ratio=0.99)


def test_it_waits_for_a_model_that_is_loading(page):
    page.route("**/health", lambda route: route.fulfill(status=503, json={"status": "loading"}))
    page.reload()
    expect(page.locator("#notice")).to_contain_text("The model is loading")
    expect(page.locator("#ask")).to_be_disabled()
    page.unroute("**/health")
    assert ask(page) == EXAMPLE_ANSWERS


def test_a_slow_answer_shows_its_time_and_can_be_cancelled(page):
    page.route("**/v1/systemone", lambda route: None)
    page.dblclick("#ask")
    expect(page.locator("#time")).to_have_text(re.compile(r"\d\.\d s"))
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#ask")).to_have_text("Ask")
    expect(page.locator("#time")).to_have_text("–")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"status": 500, "json": {"detail": {"message": MARKUP}}}, MARKUP),
        ({"status": 502, "body": "<h1>A proxy's page</h1>"}, "The server failed: Bad Gateway. (Status 502)"),
        ({"status": 413, "json": {"detail": {"message": "over 33554432 bytes"}}}, "The screenshot (0.0 MB) is larger"),
        (None, "The server did not answer"),
    ],
)
def test_a_failure_is_shown_as_text(page, reply, message):
    page.route("**/v1/systemone", lambda route: route.fulfill(**reply) if reply else route.abort())
    page.click("#ask")
    expect(page.get_by_role("alert")).to_contain_text(message)


def test_an_edit_gives_up_the_request_in_flight(page):
    page.route("**/v1/systemone", lambda route: None)
    page.click("#ask")
    with page.expect_event("requestfailed"):
        page.locator(".instructions").first.fill("Something else")
    expect(page.locator("#ask")).to_have_text("Ask")
    expect(page.locator("#error")).to_be_hidden()


def test_it_asks_for_the_key_only_when_the_server_has_one(page, locked_url):
    expect(page.locator("#key")).to_be_hidden()
    visit(page, locked_url)
    for key, message in {"": "Enter the server's API key", "wrong": "refused", "ключ": "only Latin letters"}.items():
        page.fill("#key", key)
        page.click("#ask")
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.fill("#key", "sesame")
    assert ask(page) == EXAMPLE_ANSWERS
    assert "sesame" not in page.inner_text("#snippet") + stored(page)


@pytest.mark.parametrize("kind", ["Screenshot", "Text"])
def test_the_copied_code_gets_the_pages_answers(page, locked_url, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONELOOK_API_KEY", "sesame")
    visit(page, locked_url)
    page.fill("#key", "sesame")
    upload(page, png(SCREEN), name="my screen; rm.png")
    expect(page.locator("#save")).to_contain_text("screenshot-")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    page.get_by_label(kind, exact=True).check()
    if kind == "Text":
        page.fill("#text", f"Größe\nJSON\n{MARKUP}")
    page.locator(".options textarea").nth(3).fill(MARKUP)
    with page.expect_response("**/v1/systemone") as exchange:
        ask(page)
    expected = exchange.value.json()

    def check(response):
        assert response["usage"]["input_tokens"] == expected["usage"]["input_tokens"]
        wanted = expected["answers"]["q1"]["probabilities"]
        assert response["answers"]["q1"]["probabilities"] == pytest.approx(wanted, abs=0.05)

    code = copied(page, "Python")
    assert code.startswith("# pip install typesafe-sdk\n")
    exec(code, namespace := {})
    check(namespace["response"].model_dump())
    if os.name == "posix" and shutil.which("curl"):
        check(json.loads(subprocess.check_output(["sh", "-c", copied(page, "curl")])))
        assert not (tmp_path / "broken").exists()


def copied(page, language):
    page.get_by_label(language, exact=True).check()
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_it_fits_a_phone_and_follows_dark_mode(page):
    page.set_viewport_size({"width": 320, "height": 640})
    (option := page.locator(".options textarea").first).fill("A long option that needs a few lines " + "x" * 60)
    ask(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert option.evaluate("it => it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight")
    expect(page.locator("#ask")).to_be_in_viewport()
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 17, 22)")
    page.emulate_media(color_scheme="light")
