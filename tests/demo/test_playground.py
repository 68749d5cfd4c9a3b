"""The playground in headless Chromium, against a live server with the demo model."""

import base64
import io
import json
import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from onelook.demo.screens import Screen

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SCREEN = Screen(21, dark=True, banner=None, dialog=True, switch=True, checkbox=True, progress=3)
EXAMPLE_ANSWERS = ["Turn on sync", "No", "Yes", "Over half"]
MARKUP = '<img src=x onerror="window.broken=1"><b>$(touch broken) `touch broken` \'\\'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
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
    return [field.input_value() for field in page.locator(".best input").all()]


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
    for field, label in zip(page.locator(".question").first.locator(".options input").all(), labels, strict=True):
        field.fill(label)
    with page.expect_response("**/v1/systemone") as exchange:
        assert ask(page)[0] in labels
    assert list(exchange.value.json()["answers"]["q1"]["probabilities"]) == labels
    expect(page.locator("#snippet")).to_contain_text(json.dumps(MARKUP))
    assert page.locator("form img, form b").count() == 1  # the preview


def test_an_option_given_twice_is_pointed_out(page):
    field = page.locator(".options input").nth(1)
    field.fill("Close the dialog")
    assert "twice" in field.evaluate("field => field.validationMessage")


def test_the_servers_refusal_is_shown_until_the_next_edit(page):
    upload(page, b"not a picture")
    page.click("#ask")
    expect(page.get_by_role("alert")).to_contain_text("Error 422")
    expect(page.get_by_role("alert")).to_contain_text("image")
    upload(page, png(SCREEN))
    expect(page.locator("#error")).to_be_hidden()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"status": 500, "json": {"detail": {"message": MARKUP}}}, f"Error 500: {MARKUP}"),
        ({"status": 502, "body": "<h1>A proxy's page</h1>"}, "Error 502: Bad Gateway"),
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
    page.fill("#key", "wrong")
    page.click("#ask")
    expect(page.get_by_role("alert")).to_contain_text("Error 401")
    page.fill("#key", "sesame")
    assert ask(page) == EXAMPLE_ANSWERS
    assert "sesame" not in page.inner_text("#snippet")


@pytest.mark.parametrize("kind", ["Screenshot", "Text"])
def test_the_copied_code_gets_the_pages_answers(page, locked_url, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONELOOK_API_KEY", "sesame")
    visit(page, locked_url)
    page.fill("#key", "sesame")
    upload(page, png(SCREEN), name="my screen; rm.png")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    page.get_by_label(kind, exact=True).check()
    if kind == "Text":
        page.fill("#text", f"Größe\nJSON\n{MARKUP}")
    page.locator(".options input").nth(3).fill(MARKUP)
    with page.expect_response("**/v1/systemone") as exchange:
        ask(page)
    expected = exchange.value.json()

    def check(response):
        assert response["usage"]["input_tokens"] == expected["usage"]["input_tokens"]
        wanted = expected["answers"]["q1"]["probabilities"]
        assert response["answers"]["q1"]["probabilities"] == pytest.approx(wanted, abs=0.05)

    exec(copied(page, "Python"), namespace := {})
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
    page.set_viewport_size({"width": 360, "height": 740})
    ask(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("#ask")).to_be_in_viewport()
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 17, 22)")
    page.emulate_media(color_scheme="light")
