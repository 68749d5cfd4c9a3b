import numpy as np
import pytest

from onelook.measure.threshold import find_threshold

# Probabilities are uniform from 0 to 1. Each world gives the chance of being right at a probability, and the true
# accuracy of all answers above a threshold. Just below the target everywhere, any threshold is a miss.
WORLDS = {
    "just below the target": (lambda p: 0.899 + 0 * p, lambda t: 0.899),
    "better when surer": (lambda p: 0.6 + 0.4 * p, lambda t: 0.6 + 0.2 * (1 + t)),
}


@pytest.mark.parametrize(("world", "least_found"), [("just below the target", 0), ("better when surer", 500)])
def test_over_1000_data_sets_the_threshold_misses_its_target_in_at_most_5_percent(world, least_found):
    (chance, accuracy_above), random, found = WORLDS[world], np.random.default_rng(0), []
    for _ in range(1000):
        probabilities = random.random(500)
        found.append(find_threshold(probabilities, random.random(500) < chance(probabilities), 0.9).threshold)
    thresholds = [each for each in found if each is not None]
    assert sum(accuracy_above(each) < 0.9 for each in thresholds) <= 50
    assert len(thresholds) >= least_found


def test_it_says_how_many_labels_would_do():
    def search(count, one_wrong_in=10**6):
        return find_threshold(np.ones(count), np.arange(1, count + 1) % one_wrong_in > 0, 0.98)

    assert 0.98**149 < 0.05 < 0.98**148
    assert (search(20).threshold, search(20).labels_needed, search(148).labels_needed) == (None, 149, 149)
    assert (search(149).threshold, search(149).coverage) == (1, 1)
    needed = search(200, one_wrong_in=100).labels_needed
    assert search(needed // 2, 100).threshold is None and search(needed + 100, 100).threshold == 1
    assert search(200, one_wrong_in=20).labels_needed is None


def test_an_overconfident_models_threshold_has_the_digits_that_separate_its_answers():
    probabilities = np.append(1 - np.linspace(0, 1e-9, 100), np.full(100, 1 - 1e-7))
    found = find_threshold(probabilities, np.arange(200) < 100, 0.9)
    assert (found.threshold, found.coverage, found.accuracy.right) == (0.99999999, 0.5, 100)
