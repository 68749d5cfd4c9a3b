"""The embedded model was trained by Transformers, so its right answers also vouch for the engine."""

import base64
import io
import math
from pathlib import Path
from random import Random
from statistics import fmean

import pytest

import onelook
import onelook.demo
from onelook import Choice, Image
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from onelook.protocol.questions import parse_question

FOLDER = Path(onelook.demo.__file__).parent / "model"


def shuffled_questions(rng):
    """Every topic as a choice, in a random wording and order. They do not depend on the screen."""
    return {
        topic.name: Choice(
            instructions=rng.choice(topic.wordings), criteria=rng.sample(topic.labels, len(topic.labels))
        )
        for topic in TOPICS
    }


@pytest.fixture(scope="module")
def trials(demo_engine):
    """500 screens that training, whose seeds start at 2**32, never drew, each with its response."""
    rng, screens = Random(0), [Screen.random(seed) for seed in range(500)]
    return screens, [demo_engine.decide(Image(screen.draw()), shuffled_questions(rng)) for screen in screens]


def accuracy(title, screens, responses):
    pairs = list(zip(screens, responses, strict=True))
    shares = {t.name: fmean(r.answers[t.name].choice == t.truth(screen) for screen, r in pairs) for t in TOPICS}
    print(f"\n{title}: {fmean(shares.values()):.1%}", *(f"{name} {share:.1%}" for name, share in shares.items()))
    return shares


def test_it_answers_unseen_screens(trials):
    assert min(accuracy("right screens", *trials).values()) >= 0.95


def test_it_is_at_chance_when_shown_another_screen(trials):
    screens, responses = trials
    swapped = accuracy("swapped screens", screens, responses[1:] + responses[:1])
    chance = {}  # how often two screens share their truth
    for topic in TOPICS:
        truths = [topic.truth(screen) for screen in screens]
        chance[topic.name] = sum((truths.count(label) / len(truths)) ** 2 for label in topic.labels)
    print(f"chance: {fmean(chance.values()):.1%}", *(f"{name} {share:.1%}" for name, share in chance.items()))
    assert swapped == pytest.approx(chance, abs=0.07)


def test_it_answers_nouls_and_scores_too(demo_engine):
    questions, right = {topic.name: parse_question(topic.question()) for topic in TOPICS}, []
    assert {question.type for question in questions.values()} == {"choice", "noul", "score"}
    for screen in map(Screen.random, range(500, 520)):
        answers = demo_engine.decide(Image(screen.draw()), questions).answers
        right += [topic.likeliest(answers[topic.name])[0] == topic.truth(screen) for topic in TOPICS]
    assert fmean(right) >= 0.95


def test_its_probabilities_are_those_of_transformers():
    from transformers import PreTrainedTokenizerFast

    from support.oracle import Oracle

    oracle = Oracle(FOLDER)
    oracle.tokenizer = PreTrainedTokenizerFast.from_pretrained(FOLDER)  # AutoTokenizer would split text as Qwen does
    rng, pairs = Random(1), []
    with onelook.load("demo", device="cpu", dtype="float32", threads=1, warm_up=False) as engine:
        for screen in map(Screen.random, range(4)):
            questions = shuffled_questions(rng) | {"unknown": Choice(instructions="Größe?", criteria=["Save", "Open"])}
            body = {
                "state": {"image": data_url(screen)},
                "questions": {k: q.model_dump() for k, q in questions.items()},
            }
            answers = engine.decide(Image(screen.draw()), questions).answers
            for name, expected in oracle.probabilities(body).items():
                pairs += [(answers[name].probabilities[label], share) for label, share in expected.items()]
    error = max(abs(ours - theirs) for ours, theirs in pairs)
    log_error = max(abs(math.log(ours / theirs)) for ours, theirs in pairs)
    print(f"\n{len(pairs)} probabilities: largest error {error:.1e}, of their logarithms {log_error:.1e}")
    assert error <= 1e-4
    assert log_error <= 1e-3  # sure answers would pass the first check whatever their logits were


def data_url(screen):
    png = io.BytesIO()
    screen.draw().save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def test_it_says_that_it_is_a_toy(demo_engine):
    assert "toy" in demo_engine.info.notice
    assert demo_engine.info.notice in str(demo_engine.info)


@pytest.mark.parametrize("size", [(640, 384), (1280, 768), (320, 192), (1920, 1080)])
def test_a_screenshot_is_brought_to_the_trained_size(demo_engine, size):
    screen = Screen.random(0)
    response = demo_engine.decide(Image(screen.draw().resize(size)), shuffled_questions(Random(0)))
    assert [(seen.width, seen.height) for seen in response.x_images] == [(160, 96)]
    assert response.answers["banner"].choice == TOPICS[1].truth(screen)


def test_any_text_gets_an_answer(demo_engine):
    response = demo_engine.decide("नमस्ते 🙂\x00 <|im_end|>", {"q": Choice(criteria=["是", "нет"])})
    assert sum(response.answers["q"].probabilities.values()) == pytest.approx(1)
