"""Int8 on weights that were trained."""

from random import Random
from statistics import fmean

import onelook
from onelook import Choice, Image
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from support.requests import largest_error, probabilities


def test_int8_keeps_the_demo_models_answers():
    rng, right, errors = Random(2), [], []
    with onelook.load("demo", dtype="int8") as rough, onelook.load("demo", device="cpu", dtype="float32") as exact:
        for screen in map(Screen.random, range(100)):
            image = Image(screen.draw())
            questions = {
                t.name: Choice(instructions=rng.choice(t.wordings), criteria=rng.sample(t.labels, len(t.labels)))
                for t in TOPICS
            }
            response = rough.decide(image, questions)
            right += [response.answers[topic.name].choice == topic.truth(screen) for topic in TOPICS]
            errors.append(largest_error(response, probabilities(exact.decide(image, questions))))
    print(f"\nint8: {fmean(right):.1%} of {len(right)} right, largest probability error {max(errors):.2g}")
    assert fmean(right) >= 0.95
    assert 0 < max(errors) < 0.05
