from dataclasses import replace

import pytest
from PIL import ImageChops

from onelook.demo.questions import TOPICS
from onelook.demo.screens import SIZE, Screen

CHANGES = {"dark": True, "banner": "error", "dialog": True, "switch": True, "checkbox": True, "progress": 3}


def plain(seed):
    return Screen(seed, dark=False, banner=None, dialog=False, switch=False, checkbox=False, progress=0)


def changed_area(first, second):
    return ImageChops.difference(first.draw(), second.draw()).getbbox()


def test_a_seed_decides_the_screen():
    assert Screen.random(5).draw().size == SIZE
    assert Screen.random(5).draw().tobytes() == Screen.random(5).draw().tobytes()
    assert changed_area(plain(5), plain(6))


@pytest.mark.parametrize("fact", CHANGES)
def test_every_fact_shows(fact):
    assert changed_area(plain(0), replace(plain(0), **{fact: CHANGES[fact]}))


@pytest.mark.parametrize("fact", ["switch", "checkbox", "progress", "banner"])
def test_a_fact_changes_only_its_own_part_and_no_dialog_covers_it(fact):
    for seed in range(20):
        screen, covered = plain(seed), replace(plain(seed), dialog=True)
        left, top, right, bottom = changed_area(screen, replace(screen, **{fact: CHANGES[fact]}))
        assert bottom - top < 60
        behind = changed_area(covered, replace(covered, **{fact: CHANGES[fact]}))
        assert behind == pytest.approx((left, top, right, bottom), abs=1)


def test_every_label_is_true_of_some_screens():
    screens = [Screen.random(seed) for seed in range(200)]
    for topic in TOPICS:
        assert {topic.truth(screen) for screen in screens} == set(topic.labels)
