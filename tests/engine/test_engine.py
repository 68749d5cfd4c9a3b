"""What a request costs, what it is refused for, and what a failure leaves."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import onelook
from onelook import Image, Noul
from onelook.engine import loading
from onelook.model import decoder, vision
from onelook.protocol.wire import parse_request
from support.engines import Pause, held, queue
from support.requests import ask, choice, image_body, largest_error, noise, probabilities, text_body


def counts(engine):
    stats = engine.stats()
    return stats.images_encoded, stats.passes, stats.rows_projected


def test_eight_questions_cost_one_encoding_one_pass_and_eight_rows(load):
    engine = load()
    usage = ask(engine, image_body(questions=8)).usage
    assert counts(engine) == (1, 1, 8)
    assert usage.x_computed_tokens == engine.stats().tokens_computed < usage.input_tokens / 2


def test_the_plain_path_shares_nothing(load):
    engine = load(reference=True)
    usage = ask(engine, image_body(questions=3)).usage
    assert counts(engine) == (3, 3, 3)
    assert usage.x_computed_tokens == usage.input_tokens


@pytest.mark.parametrize("eighth", [{"type": "choice", "criteria": {}}, choice("long " * 2000)])
def test_an_invalid_eighth_question_costs_no_pass(load, eighth):
    engine, body = load(max_prompt_tokens=1000), image_body(questions=7)
    body["questions"]["last"] = eighth
    with pytest.raises(onelook.RequestError, match=r"questions\.last"):
        ask(engine, body)
    assert counts(engine)[1:] == (0, 0)


def test_distinct_tokens_are_limited_exactly(load):
    body = image_body(questions=5)
    distinct = ask(load(), body).usage.x_computed_tokens
    assert ask(load(max_request_tokens=distinct), body).answers
    with pytest.raises(onelook.RequestError, match=f"limit of {distinct - 1:,} distinct tokens"):
        ask(load(max_request_tokens=distinct - 1), body)


def test_many_questions_in_two_rounds_hold_few_states(load, monkeypatch):
    body = {"state": "Menu", "questions": {f"q{i}": choice(f"Step {i}", *map(str, range(27))) for i in range(30)}}
    expected = probabilities(ask(load(), body))
    monkeypatch.setattr(loading, "SLICE_STATE_BYTES", 0)  # leaves room for eight at a time
    engine = load(cache_size=0)
    assert largest_error(ask(engine, body), expected) < 1e-4
    assert engine._worker.runner.tree.pools.slots.peak <= 8 * 3


def test_a_huge_text_is_refused(engine):
    with pytest.raises(onelook.RequestError, match="32,768 tokens"):
        ask(engine, text_body("word " * 4_000_000))


def test_the_system_prompt_is_kept_even_without_a_cache(load):
    engine = load(cache_size=0)
    first, second = (ask(engine, image_body()).usage for _ in range(2))
    assert first.x_cached_tokens == 0
    assert held(engine) == (1, second.x_cached_tokens)
    assert engine.stats().images_encoded == 2


def test_a_follow_up_reuses_the_screenshot_and_another_of_equal_size_does_not(load, oracle):
    engine = load()
    ask(engine, image_body(1, questions=1))
    for seed, encoded in [(1, 1), (2, 2), (1, 2)]:
        body = image_body(seed, questions=3)
        assert largest_error(ask(engine, body), oracle.probabilities(body)) < 1e-4
        assert engine.stats().images_encoded == encoded


def test_before_and_after_pays_for_one_new_screenshot(load):
    def compare(engine, *seeds):
        state = {"before": Image(noise(seeds[0])), "after": Image(noise(seeds[1]))}
        return engine.decide(state, {"q": Noul(instructions="Did it change?")}).answers["q"].noul

    engine, uncached = load(), load(cache_size=0)
    for step in range(3):
        assert compare(engine, step, step + 1) == pytest.approx(compare(uncached, step, step + 1), abs=1e-5)
        assert (engine.stats().images_encoded, uncached.stats().images_encoded) == (step + 2, 2 * step + 2)
    engine.clear_cache()
    compare(engine, 3, 4)
    assert engine.stats().images_encoded == 6


def test_the_least_recently_used_screenshot_is_evicted(load):
    probe = load()
    ask(probe, image_body())
    engine = load(cache_size=2 * probe.stats().cache_bytes)
    for seed, encoded in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        ask(engine, image_body(seed))
        assert engine.stats().images_encoded == encoded
    engine.clear_cache()
    assert engine.stats().cache_bytes == 0
    assert held(engine)[0] == 1


@pytest.mark.parametrize(("options", "tokens"), [({}, 2048), ({"max_waiting": 64}, 512)])
def test_a_queue_on_a_cpu_shortens_the_slices(load, monkeypatch, options, tokens):
    real, bounds = loading.Bounds, []
    monkeypatch.setattr(loading, "Bounds", lambda *given: bounds.append(given[0]) or real(*given))
    load(**options)
    assert bounds == [tokens]


@pytest.mark.parametrize(("part", "calls"), [(vision.Block, 1), (decoder.Layer, 2), (decoder.Layer, 9)])
def test_a_fault_leaves_nothing_behind(load, oracle, monkeypatch, part, calls):
    engine, body = load(slice_tokens=16), image_body(5)
    ask(engine, image_body(4))
    before, real, remaining = held(engine), part.__call__, iter(range(calls))

    def faulty(*arguments):
        result = real(*arguments)
        if next(remaining, None) is None:
            raise RuntimeError("injected")
        return result

    with monkeypatch.context() as patch:
        patch.setattr(part, "__call__", faulty)
        with pytest.raises(onelook.ModelError, match="injected"):
            ask(engine, body)
    assert held(engine) == before
    assert largest_error(ask(engine, body), oracle.probabilities(body)) < 1e-4


def test_a_failure_in_a_shared_pass_costs_only_its_own_request(load, oracle, monkeypatch):
    engine, pause, real = load(), Pause(), decoder.Decoder.__call__

    def faulty(self, embeddings, positions, *rest):
        if positions.max() > 400:
            raise RuntimeError("injected")
        return real(self, embeddings, positions, *rest)

    monkeypatch.setattr(decoder.Decoder, "__call__", faulty)
    pause.start(engine, image_body())
    good, bad = (queue(engine, text_body(state, 1)) for state in ("short", "7" * 400))
    pause.resume.set()
    assert isinstance(bad.exception(60), onelook.ModelError)
    assert largest_error(good.result(60), oracle.probabilities(text_body("short", 1))) < 1e-4


def test_out_of_memory_empties_the_cache_and_halves_the_slice(load, oracle, monkeypatch):
    engine, body, real = load(), text_body("7" * 400), decoder.Decoder.__call__
    ask(engine, image_body())

    def cramped(self, embeddings, *rest):
        if len(embeddings) > 200:
            raise torch.OutOfMemoryError
        return real(self, embeddings, *rest)

    monkeypatch.setattr(decoder.Decoder, "__call__", cramped)
    assert largest_error(ask(engine, body), oracle.probabilities(body)) < 1e-4
    assert engine.stats().cache_bytes == 0


def test_waiting_requests_share_a_pass_and_identical_ones_are_computed_once(load, oracle):
    engine, pause = load(), Pause()
    pause.start(engine, text_body())
    bodies = [image_body(1), image_body(2), image_body(1)]
    futures = [queue(engine, body) for body in bodies]
    pause.resume.set()
    for body, future in zip(bodies, futures, strict=True):
        assert largest_error(future.result(60), oracle.probabilities(body)) < 1e-4
    assert counts(engine)[:2] == (2, 2)


@pytest.mark.parametrize("after", [0.0, 0.5, 0.8])
def test_abandoned_work_stops_and_a_retry_resumes_it(load, oracle, after):
    engine, pause, body = load(slice_tokens=32), Pause(after), image_body(questions=8)
    whole = ask(load(), body).usage.x_computed_tokens
    pause.start(engine, body).cancel()
    pause.resume.set()
    other = ask(engine, text_body()).usage.x_computed_tokens
    assert engine.stats().tokens_computed < whole + other
    assert largest_error(ask(engine, body), oracle.probabilities(body)) < 1e-4
    assert (engine.stats().tokens_computed, engine.stats().images_encoded) == (whole + other, 1)
    engine.clear_cache()
    assert held(engine)[0] == 2


def test_a_full_queue_is_refused_and_closing_fails_what_waits(load):
    engine, pause = load(max_waiting=1), Pause()
    future = pause.start(engine, text_body())
    with pytest.raises(onelook.OverloadedError):
        ask(engine, text_body())
    future.add_done_callback(lambda _: pause.resume.set())
    engine.close()
    assert "closed" in str(future.exception())
    with pytest.raises(onelook.OnelookError, match="closed"):
        ask(engine, text_body())


def test_progress_rises_to_one(load):
    fractions = []
    load(slice_tokens=64).submit(parse_request(image_body()), fractions.append).result(60)
    assert fractions == sorted(fractions)
    assert len(fractions) > 8
    assert fractions[-1] == 1


def test_threads_share_an_engine_whose_cache_evicts(load, oracle):
    engine = load(cache_size=60_000, slice_tokens=128)
    bodies = [image_body(i) if i % 3 else text_body(f"state {i}") for i in range(6)]
    expected = [oracle.probabilities(body) for body in bodies]
    with ThreadPoolExecutor(8) as threads:
        responses = list(threads.map(lambda body: ask(engine, body), bodies * 5))
    assert max(map(largest_error, responses, expected * 5, strict=True)) < 1e-4
    assert engine.stats().cache_bytes <= 60_000


def test_a_recipe_is_never_guessed(load, checkpoint):
    with pytest.raises(onelook.SetupError, match="--recipe"):
        ask(load(adapter=None), text_body())


@pytest.mark.parametrize(
    ("modality", "good", "bad"), [("text", text_body, image_body), ("multimodal", image_body, text_body)]
)
def test_a_lone_adapter_refuses_the_other_modality(load, checkpoint, oracle, modality, good, bad):
    engine = load(adapter=checkpoint / "adapter" / modality, recipe="cua")
    assert largest_error(ask(engine, good()), oracle.probabilities(good())) < 1e-4
    with pytest.raises(onelook.RequestError, match="was made for"):
        ask(engine, bad())


@pytest.mark.parametrize(
    "options",
    [{"dtype": "half"}, {"device": "tpu"}, {"device": "cuda:99"}, {"recipe": "x"}, {"threads": 0}, {"cache_size": -1}],
)
def test_bad_options_are_named_before_anything_is_opened(options):
    with pytest.raises(onelook.SetupError, match=next(iter(options))):
        onelook.load("no/such-model", **options)
