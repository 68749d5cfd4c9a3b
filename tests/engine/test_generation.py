import shutil
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch

import onelook
from onelook import Image, ModelError, RequestError
from onelook.model.qwen import Model
from support.engines import queue
from support.generations import dictate, record_logits
from support.oracle import Oracle
from support.requests import ask, image_body, largest_error, noise, text_body
from support.servers import Brake, wait_until

PROMPTS = {"text": [], "image": [noise(1, (96, 64))], "two images": [noise(2, (64, 160)), noise(3)]}


@pytest.fixture(scope="module")
def base(checkpoint):
    """Transformers on the base model, without an adapter."""
    return Oracle(checkpoint / "base")


def encode(base, text):
    return base.tokenizer.encode(text, add_special_tokens=False)


def chat_inputs(base, text, images):
    turn = [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": text}]}]
    prompt = base.tokenizer.apply_chat_template(turn, add_generation_prompt=True, enable_thinking=False, tokenize=False)
    return base.encode_prompt(prompt, images)


def continued(inputs, tokens):
    more = torch.tensor([tokens], dtype=torch.long)
    tails = {"input_ids": more, "mm_token_type_ids": torch.zeros_like(more)}
    return {name: torch.cat([x, tails[name]], dim=1) if name in tails else x for name, x in inputs.items()}


@pytest.mark.parametrize("name", PROMPTS)
def test_32_greedy_tokens_and_each_steps_logits_are_transformers(engine, base, monkeypatch, name):
    images, seen = PROMPTS[name], record_logits(monkeypatch)
    ours = engine.generate("What is shown?", images=[*map(Image, images)], max_tokens=32).result()
    inputs, model = chat_inputs(base, "What is shown?", images), base.model("multimodal" if images else "text")
    theirs = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert ours.token_ids == theirs.tolist()
    assert (ours.usage.input_tokens, ours.usage.output_tokens) == (inputs["input_ids"].shape[1], 32)
    assert (ours.text, ours.finish_reason) == (base.tokenizer.decode(theirs, skip_special_tokens=True), "length")
    uncached = model(**continued(inputs, ours.token_ids[:-1]), use_cache=False, logits_to_keep=32).logits[0]
    np.testing.assert_allclose(*seen.values(), uncached, atol=1e-4)


def test_sampled_steps_equal_the_plain_paths_fresh_forwards(engine, load, monkeypatch):
    seen, settings = record_logits(monkeypatch), {"images": [Image(noise())], "temperature": 1, "seed": 3}
    engines = engine, load(reference=True, warm_up=False)
    cached, fresh = (each.generate("Go on", max_tokens=12, **settings).result() for each in engines)
    assert cached.token_ids == fresh.token_ids
    assert len(set(cached.token_ids)) > 8
    np.testing.assert_allclose(*seen.values(), atol=1e-4)


def test_a_seed_repeats_and_no_seed_does_not(engine):
    seeds = 5, 5, 6, -(10**30), None, None
    texts = [engine.generate("Hi", max_tokens=8, temperature=1, seed=seed).result().text for seed in seeds]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 5


def test_running_generations_share_each_step_and_keep_their_own_text(engine, monkeypatch):
    prompts = ["One", "Two and more", "One", "Four"]

    def start(seed):
        return engine.generate(prompts[seed], max_tokens=16, temperature=1, seed=seed)

    alone = [start(seed).result().token_ids for seed in range(4)]
    engine.clear_cache()
    brake, before = Brake(monkeypatch), engine.stats().passes
    streams = [start(seed) for seed in range(4)]
    brake.allow()
    assert [stream.result().token_ids for stream in streams] == alone
    assert engine.stats().passes - before <= 16 + 2


def test_a_crowd_of_generations_takes_turns_in_bounded_memory(load, monkeypatch):
    monkeypatch.setattr("onelook.engine.loading.SLICE_STATE_BYTES", 0)  # leaves room for eight at a time
    dictate(monkeypatch, [1])
    engine, brake = load(cache_size=0, warm_up=False), Brake(monkeypatch)
    streams = [engine.generate(chr(ord("0") + number), raw=True, max_tokens=4) for number in range(40)]
    brake.allow()
    assert [len(stream.result().token_ids) for stream in streams] == [4] * 40
    assert engine._worker.runner.tree.pools.slots.peak <= 8 * 3


def test_long_generations_take_turns_in_a_bounded_kv_cache(load, monkeypatch):
    monkeypatch.setattr("onelook.engine.priority.GENERATION_TOKENS", 120)
    dictate(monkeypatch, [1])
    engine, brake = load(cache_size=0, warm_up=False), Brake(monkeypatch)
    streams = [engine.generate(str(number) * 50, raw=True, max_tokens=4) for number in range(8)]
    brake.allow()
    assert [len(stream.result().token_ids) for stream in streams] == [4] * 8
    assert engine._worker.runner.tree.pools.rows.peak <= 120


def test_a_decision_does_not_wait_for_a_generation(engine, oracle, monkeypatch):
    brake, body = Brake(monkeypatch), image_body(seed=77)
    stream = engine.generate("Count", max_tokens=24)
    brake.allow(3)
    brake.wait_for_pass(4)
    decision = queue(engine, body)
    brake.allow(2)  # the step under way, and the decision's own pass
    try:
        assert largest_error(decision.result(timeout=30), oracle.probabilities(body)) < 1e-4
    finally:
        brake.allow()
    assert stream.result().token_ids == engine.generate("Count", max_tokens=24).result().token_ids


def test_the_next_turn_reuses_the_conversation_and_its_image(engine, load):
    first = [{"role": "user", "content": [Image(noise(41)), "What is this?"]}]
    second = [*first, {"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Sure?"}]
    engine.generate(first, max_tokens=2).result()
    encoded, reply = engine.stats().images_encoded, engine.generate(second, max_tokens=6).result()
    assert engine.stats().images_encoded == encoded
    assert reply.usage.x_cached_tokens > 8
    assert reply.token_ids == load(cache_size=0).generate(second, max_tokens=6).result().token_ids


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_either_end_token_stops_it(engine, base, monkeypatch, end):
    dictate(monkeypatch, tokens := encode(base, f"Save it{end}"))
    completion = engine.generate("Hi").result()
    assert (completion.text, completion.token_ids, completion.finish_reason) == ("Save it", tokens, "stop")


def test_pieces_are_whole_characters_and_end_before_a_stop_string(engine, base, monkeypatch):
    dictate(monkeypatch, encode(base, "né 取消 🙂 END never"))
    stream = engine.generate("Hi", stop=" END")
    assert list(stream) == ["n", "é", " 取", "消", " 🙂"]
    assert list(stream) == []
    assert (stream.result().text, stream.result().finish_reason) == ("né 取消 🙂", "stop")
    assert stream.result().token_ids == encode(base, "né 取消 🙂 END")


def test_leaving_the_loop_ends_the_work_and_frees_its_state(load, base, monkeypatch):
    dictate(monkeypatch, encode(base, "more"))
    engine = load(cache_size=0)
    stream = engine.generate("Hi", max_tokens=30_000)
    for _ in stream:
        break
    with pytest.raises(CancelledError):
        stream.result()
    pools = engine._worker.runner.tree.pools
    wait_until(lambda: not (pools.slots.used or pools.rows.used))
    assert engine.stats().tokens_computed < 10_000


def test_a_failure_reaches_the_loop_and_spares_the_next_request(engine, monkeypatch):
    expected = engine.generate("Hi", max_tokens=4).result().token_ids
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="not finite"):
        patch.setattr(Model, "logits", lambda *_: np.full((1, 64), np.nan, dtype=np.float32))
        list(engine.generate("Hi"))
    assert engine.generate("Hi", max_tokens=4).result().token_ids == expected


def test_it_needs_no_recipe_and_names_the_base(engine, load):
    bare = load(adapter=None, warm_up=False)
    assert bare.info.recipe is None
    ours, with_adapters = (each.generate("Hi", max_tokens=4).result() for each in (bare, engine))
    assert (ours.model, ours.token_ids) == (with_adapters.model, with_adapters.token_ids)
    assert ours.model == "base"


def test_the_prompt_limit_covers_the_reply(load, base, monkeypatch):
    dictate(monkeypatch, encode(base, "A"))
    engine = load(max_prompt_tokens=8, warm_up=False)
    assert engine.generate("1234", raw=True).result().usage.output_tokens == 5
    cut_short = engine.generate("1234", raw=True, max_tokens=6).result()
    assert (cut_short.usage.output_tokens, cut_short.finish_reason) == (5, "length")
    with pytest.raises(RequestError, match="over the limit of 8"):
        engine.generate("123456789", raw=True)


def test_a_model_without_a_template_still_decides_and_takes_raw_prompts(checkpoint, tmp_path):
    shutil.copytree(checkpoint / "base", tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with onelook.load(tmp_path / "base", recipe="stock", device="cpu", dtype="float32", warm_up=False) as engine:
        assert len(ask(engine, text_body()).answers) == 2
        assert engine.generate("Hi", raw=True, max_tokens=1).result().tokens_per_second is None
        with pytest.raises(onelook.CheckpointError, match="no chat template"):
            engine.generate("Hi")


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "prompt is empty"),
        ("a\ud800", {}, "prompt: .*lone surrogate"),
        (None, {}, "messages: must be an array"),
        ("Hi", {"max_tokens": 0}, "max_tokens"),
        ("Hi", {"max_tokens": True}, "max_tokens"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"top_p": 1.5}, "top_p"),
        ("Hi", {"stop": [""]}, "stop: .*1 to 256"),
        ("Hi", {"images": ["shot.png"]}, "images: .*onelook.Image"),
        ("Hi", {"images": [Image(b"text")]}, "images.0: not a PNG"),
        ("Hi", {"images": [Image(noise())] * 9}, "limit of 8 images"),
        ("Hi", {"raw": True, "system": "Be brief"}, "no chat template"),
        ([{"role": "user", "content": "Hi"}], {"raw": True}, "not with messages"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(engine, prompt, settings, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(prompt, **settings)
