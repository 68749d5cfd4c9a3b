import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from onelook.checkpoint import open_checkpoint
from onelook.prompt.sampling import Sampler, _least_in_nucleus
from onelook.prompt.transcript import Transcript
from onelook.protocol.chat import Sampling

TOKENS = [0, 511, 512, 1299]  # at the edges of the blocks in which weights are summed


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.2, 0.3, 0.4]),
        (0.5, 1, [1 / 30, 4 / 30, 9 / 30, 16 / 30]),
        (1, 0.65, [0, 0, 3 / 7, 4 / 7]),
        (2, 0, [0, 0, 0, 1]),
        (1e-40, 1, [0, 0, 0, 1]),
    ],
)
def test_tokens_come_as_often_as_their_probability(temperature, top_p, expected):
    logits = np.full(1300, -np.inf, dtype=np.float32)
    logits[TOKENS] = np.log([1, 2, 3, 4]) + 200
    sample = Sampler(Sampling(temperature=temperature, top_p=top_p, seed=0))
    counts = np.bincount([sample(logits) for _ in range(3000)], minlength=1300)
    assert np.flatnonzero(counts).tolist() == [token for token, p in zip(TOKENS, expected, strict=True) if p]
    np.testing.assert_allclose(counts[TOKENS] / 3000, expected, atol=0.03)


@pytest.mark.parametrize("spread", [0.1, 1, 4, 12])
@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95])
def test_the_nucleus_is_transformers(spread, top_p):
    logits = np.random.default_rng(0).normal(0, spread, 5000).astype(np.float32)
    theirs = TopPLogitsWarper(top_p)(None, torch.from_numpy(logits).double()[None])[0].isfinite().numpy()
    weights = np.exp(logits - logits.max())
    assert np.array_equal(weights >= _least_in_nucleus(weights, top_p), theirs)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "repetition"),
    [(1, 5, 1, 0, 1), (1, 10**6, 1, 0.2, 1), (1, 0, 1, 0, 1.8), (0.7, 20, 0.8, 0, 0.6), (1.6, 12, 0.9, 0.3, 1.3)],
)
def test_each_draw_has_the_probabilities_of_transformers(temperature, top_k, top_p, min_p, repetition, monkeypatch):
    steps = [RepetitionPenaltyLogitsProcessor(float(repetition)), TemperatureLogitsWarper(float(temperature))]
    steps += [TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]
    chosen = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    ids, random, drawn_from, weigh = [3, 7, 7, 40], np.random.default_rng(1), [], Sampler._weights
    monkeypatch.setattr(Sampler, "_weights", lambda *arguments: drawn_from.append(weigh(*arguments)) or drawn_from[-1])
    sample = Sampler(Sampling(**chosen, repetition_penalty=repetition, seed=0), np.array(ids))
    for _ in range(30):
        logits = random.normal(0, 2, 60).astype(np.float32)
        logits.flags.writeable = False
        scores = torch.tensor(logits)[None]
        for step in steps:
            scores = step(torch.tensor([ids]), scores)
        ids.append(sample(logits))
        np.testing.assert_allclose(drawn_from[-1] / drawn_from[-1].sum(), scores[0].softmax(0), rtol=1e-4)
        assert scores[0, ids[-1]].isfinite()


@pytest.mark.parametrize(
    ("penalties", "expected"),
    [
        ({"presence_penalty": 1.2}, [0, 1, 0, 0, 0, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 0, 1, 0, 1]),
        ({"presence_penalty": 2, "frequency_penalty": 0.6}, [0, 1, 2, 0, 0, 1]),
        ({"presence_penalty": -2}, [0] * 6),
        ({"repetition_penalty": 2}, [1, 0, 0, 0, 0, 0]),
    ],
)
def test_penalties_apply_at_temperature_zero_and_only_repetition_counts_the_prompt(penalties, expected):
    sample = Sampler(Sampling(**penalties), [0, 0])
    assert [sample(np.array([3, 2, 0.9], np.float32)) for _ in expected] == expected


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return open_checkpoint(checkpoint / "base").tokenizer()


def stream(tokenizer, tokens, stops):
    transcript, pieces = Transcript(tokenizer, stops), []
    for token in tokens:
        if not transcript.stopped:
            pieces.append(transcript.add(token))
    return [*pieces, transcript.finish()], transcript


@settings(max_examples=300)
@given(data=st.data())
def test_pieces_add_up_to_the_decoded_text_whatever_the_bytes(tokenizer, data):
    size = tokenizer.get_vocab_size()
    single = st.one_of(st.integers(0, 255), st.integers(size - 20, size + 3)).map(lambda token: [token])
    runs = data.draw(st.lists(single | st.text("é取🙂\ufffd a").map(lambda text: tokenizer.encode(text).ids)))
    tokens = [token for run in runs for token in run]
    pieces, transcript = stream(tokenizer, tokens, [])
    assert "".join(pieces) == transcript.text == tokenizer.decode(tokens)


@settings(max_examples=200)
@given(st.text("ab🙂"), st.text("ab🙂", min_size=1, max_size=4))
def test_the_text_ends_before_a_stop_string_and_none_of_it_gets_out(tokenizer, text, stop):
    pieces, transcript = stream(tokenizer, tokenizer.encode(text).ids, [stop, "never"])
    assert ("".join(pieces), transcript.stopped) == (text.partition(stop)[0], stop in text)


def test_the_earliest_stop_string_in_a_token_counts(tokenizer):
    assert stream(tokenizer, tokenizer.encode("Accessibility").ids, ["ty", "ss"])[0] == ["Acce", ""]
