"""No tenant can tell from its costs what another has asked."""

import pytest

from onelook import Image
from onelook.protocol.chat import Sampling, build_chat
from support.engines import PATIENCE, Pause, queue
from support.requests import image_body, largest_error, noise, text_body


def cached(engine, body, tenant):
    return queue(engine, body, tenant=tenant).result(PATIENCE).usage.x_cached_tokens


def test_a_right_guess_at_anothers_chat_costs_the_same_as_a_wrong_one(load):
    def chat(pin, tenant):
        asked = build_chat(f"My PIN is {pin}", Sampling(max_tokens=1), [], system=None, think=False, raw=False)
        return engine.submit_chat(asked, tenant=tenant).result(PATIENCE).usage.x_cached_tokens

    engine = load()
    chat(7310, "owner")
    assert [chat(pin, "guesser") for pin in (7309, 7310, 7311)] == [0, 0, 0]
    assert chat(7310, "") == 0
    assert chat(7310, "owner") > 0


@pytest.mark.parametrize(("recipe", "has_fixed_prefix"), [("cua", True), ("onejev", True), ("stock", False)])
def test_only_the_recipes_fixed_prefix_is_shared(load, recipe, has_fixed_prefix):
    engine = load(recipe=recipe)
    cached(engine, image_body(1), "owner")
    wrong, right = cached(engine, image_body(2), "first"), cached(engine, image_body(1), "second")
    assert wrong == right < cached(engine, image_body(1), "owner")
    assert (right > 0) == has_fixed_prefix
    assert engine.stats().images_encoded == 3


def test_image_features_are_private_wherever_the_image_stands(load):
    def chat(text, tenant):
        asked = build_chat([{"role": "user", "content": [text, Image(noise())]}], Sampling(max_tokens=1))
        engine.submit_chat(asked, tenant=tenant).result(PATIENCE)
        return engine.stats().images_encoded

    engine = load()
    assert [chat("One", "owner"), chat("Two", "owner"), chat("Three", "other")] == [1, 1, 2]


def test_running_and_abandoned_work_is_private_too(load, oracle):
    engine, pause, body = load(slice_tokens=32), Pause(0.5), text_body("7" * 200)
    cached(engine, text_body(), "")
    alone = queue(engine, body, tenant="alone").result(PATIENCE).usage
    running = pause.start(engine, body, tenant="owner")
    beside = queue(engine, body, tenant="beside")
    pause.resume.set()
    assert beside.result(PATIENCE).usage == running.result(PATIENCE).usage == alone
    assert largest_error(beside.result(), oracle.probabilities(body)) < 1e-4

    pause = Pause(0.5)
    pause.start(engine, body, tenant="owner").cancel()
    pause.resume.set()
    assert cached(engine, body, "after") == alone.x_cached_tokens < cached(engine, body, "owner")
