"""The scheduler and the cache, as clients meet them. A brake on the model orders events, so no test reads a clock."""

import random

import pytest
import typesafe_sdk as sdk
from pytest import approx

from onelook.model.qwen import Model
from onelook.protocol.wire import parse_request
from support.bodies import CHECK, PICK, RATE, b64, body, picture, probabilities, screenshot_body
from support.servers import load, serving, start_request, url, wait_until

SLICE, QUEUE = 256, 8
LONG = body(" ".join(f"row {index}" for index in range(250)))


@pytest.fixture(scope="module")
def small(checkpoint):
    """An engine with short slices and a short queue, which has computed its system prompts."""
    with load(checkpoint, slice_tokens=SLICE, max_waiting=QUEUE) as engine:
        for fields in (body("a"), screenshot_body()):
            engine.submit(parse_request(fields)).result()
        yield engine


@pytest.fixture(scope="module")
def live(small):
    with serving(small) as client:
        yield client


@pytest.fixture(autouse=True)
def empty_cache(small):
    small.clear_cache()


@pytest.fixture
def post(live, threads):
    return lambda fields: threads.submit(live.post, "/v1/systemone", json=fields)


@pytest.fixture(scope="module")
def long_alone(small):
    small.clear_cache()
    return small.submit(parse_request(LONG)).result()


def numbers(reply):
    assert reply.status_code == 200, reply.text
    return probabilities(reply.json()["answers"])


def expected(response):
    return approx(probabilities(response.model_dump()["answers"]), abs=1e-4)


def waiting(engine, count):
    wait_until(lambda: ((stats := engine.stats()).waiting, stats.preparing) == (count, 0))


def test_requests_that_wait_share_the_next_pass(small, brake, post):
    first = post(body("first"))
    brake.wait_for_pass()
    others = [post(body(f"s{index}")) for index in range(3)]
    waiting(small, 4)
    brake.allow()
    assert len({tuple(numbers(reply.result())) for reply in [first, *others]}) == 4
    assert brake.reached == 2


def test_a_short_request_waits_for_one_slice_of_a_long_one(small, brake, post):
    long = post(LONG)
    brake.wait_for_pass()
    short = post(body("short"))
    waiting(small, 2)
    brake.allow(2)
    assert short.result().status_code == 200
    assert not long.done()
    brake.allow()
    assert long.result().status_code == 200


def test_identical_requests_in_flight_are_computed_once(small, long_alone, brake, post):
    before = small.stats().tokens_computed
    replies = [post(LONG) for _ in range(4)]
    waiting(small, 4)
    brake.allow()
    assert [numbers(reply.result()) for reply in replies] == [expected(long_alone)] * 4
    assert small.stats().tokens_computed - before == long_alone.usage.x_computed_tokens


def test_abandoned_work_stops_and_a_retry_resumes_it(small, live, long_alone, brake, post):
    before = small.stats().tokens_computed
    with start_request(live, LONG):
        brake.wait_for_pass()
    waiting(small, 0)
    brake.allow()
    other = post(body("other")).result().json()["usage"]["x_computed_tokens"]
    assert small.stats().tokens_computed - before == SLICE + other
    assert numbers(post(LONG).result()) == expected(long_alone)
    assert small.stats().tokens_computed - before == long_alone.usage.x_computed_tokens + other


def test_a_client_that_leaves_does_not_take_the_work_from_one_that_stays(small, live, long_alone, brake, post):
    with start_request(live, LONG):
        brake.wait_for_pass()
        stays = post(LONG)
        waiting(small, 2)
    waiting(small, 1)
    brake.allow()
    assert numbers(stays.result()) == expected(long_alone)


def test_the_sdks_third_attempt_gets_work_that_outlasted_two(small, live, long_alone, brake, threads, monkeypatch):
    before, attempts, submit = small.stats().tokens_computed, [], small.submit

    def one_pass_an_attempt(request, tenant):
        attempts.append(submit(request, tenant=tenant))
        brake.allow(1 if len(attempts) < 3 else 100)
        return attempts[-1]

    monkeypatch.setattr(small, "submit", one_pass_an_attempt)
    retry = sdk.RetryPolicy(backoff_initial=0.05)
    with sdk.TypeSafeClient(base_url=url(live), api_key="k", timeout=1, retry=retry) as client:
        response = client.system_one(state=LONG["state"], questions=LONG["questions"])
    assert [attempt.cancelled() for attempt in attempts] == [True, True, False]
    assert probabilities(response.model_dump()["answers"]) == expected(long_alone)
    assert small.stats().tokens_computed - before == long_alone.usage.x_computed_tokens


def test_a_full_queue_answers_429_and_loses_nothing_it_accepted(small, brake, post):
    accepted = [post(body(f"s{index}")) for index in range(QUEUE)]
    waiting(small, QUEUE)
    refused = post(body("one more")).result()
    assert (refused.status_code, refused.json()["detail"]["error_type"]) == (429, "rate_limit_error")
    assert int(refused.headers["retry-after"]) >= 1
    brake.allow()
    assert [reply.result().status_code for reply in accepted] == [200] * QUEUE
    assert post(body("one more")).result().status_code == 200


def test_a_follow_up_question_computes_only_itself(small, engine, post):
    first = post(screenshot_body(1, size=(640, 400))).result().json()["usage"]
    encoded = small.stats().images_encoded
    follow_up = screenshot_body(1, {"q": CHECK}, size=(640, 400))
    reply = post(follow_up).result()
    usage = reply.json()["usage"]
    assert small.stats().images_encoded == encoded
    assert usage["x_cached_tokens"] - first["x_cached_tokens"] >= 20 * 12
    assert usage["x_cached_tokens"] + usage["x_computed_tokens"] == usage["input_tokens"]
    engine.clear_cache()
    assert numbers(reply) == expected(engine.submit(parse_request(follow_up)).result())


def test_a_cache_size_of_zero_keeps_no_screenshot(checkpoint):
    with load(checkpoint, cache_size=0) as engine, serving(engine) as server:
        for _ in range(2):
            server.post("/v1/systemone", json=screenshot_body())
        assert (engine.stats().images_encoded, engine.stats().cache_bytes) == (2, 0)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("a kernel failed")], ids=["memory", "other"])
def test_a_failure_in_a_shared_pass_costs_only_the_request_that_caused_it(
    small, engine, brake, post, monkeypatch, error
):
    embed, poison = Model.embed, small._checkpoint.tokenizer().token_to_id("~")

    def fail_on_poison(model, ids, images):
        if poison in ids:
            raise error
        return embed(model, ids, images)

    monkeypatch.setattr(Model, "embed", fail_on_poison)
    post(body("first"))
    brake.wait_for_pass()
    good, bad = post(body("good")), post(body("~"))
    waiting(small, 3)
    brake.allow()
    assert (bad.result().status_code, bad.result().json()["detail"]["error_type"]) == (500, "api_error")
    assert numbers(good.result()) == expected(engine.submit(parse_request(body("good"))).result())


def test_32_clients_under_a_cache_that_evicts_each_get_the_answer_of_their_request_alone(checkpoint, small, threads):
    questions = [{"pick": PICK}, {"check": CHECK, "rate": RATE}]
    good = [screenshot_body(seed, asked) for seed in range(10) for asked in questions]
    good += [body(f"Window {seed}", asked) for seed in range(4) for asked in questions]
    bad = [body(images=[b64(picture()[:80])]), body(questions={"pick": PICK, "bad": {"type": "box"}}), body(None)]
    with load(checkpoint, reference=True) as plain:
        alone = [expected(plain.submit(parse_request(fields)).result()) for fields in good]
    small.submit(parse_request(good[0])).result()
    capacity = 3 * small.stats().cache_bytes
    picks = random.Random(0).choices(range(len(good) + len(bad)), k=32 * 5)

    with load(checkpoint, cache_size=capacity, slice_tokens=SLICE) as engine, serving(engine) as server:
        replies = list(threads.map(lambda pick: server.post("/v1/systemone", json=(good + bad)[pick]), picks))
        stats = engine.stats()

    for pick, reply in zip(picks, replies, strict=True):
        assert numbers(reply) == alone[pick] if pick < len(good) else reply.status_code == 422
    assert 0 < stats.cache_bytes <= capacity
    assert 10 < stats.images_encoded < sum(pick < 20 for pick in picks), "some screenshots were evicted, some reused"
    assert alone[0].expected != alone[2], "different screenshots must give different answers"
