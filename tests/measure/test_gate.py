import math

import pytest

from onelook.measure.gate import check_gate

EXACT = {"clear": [0.53, 0.47], "close": [0.51, 0.49], "only": [1.0]}


def test_float32_allows_next_to_nothing():
    assert check_gate(EXACT | {"close": [0.51005, 0.48995]}, EXACT).passed
    assert check_gate(EXACT | {"close": [0.511, 0.489]}, EXACT) == (pytest.approx(0.001), 1e-4, 0, False)


def test_other_precisions_get_twice_the_references_error_but_no_clear_choice_may_change():
    rough = EXACT | {"clear": [0.55, 0.45]}
    assert check_gate(EXACT | {"close": [0.47, 0.53]}, EXACT, rough) == pytest.approx((0.04, 0.05, 0, True))
    assert check_gate(EXACT | {"clear": [0.49, 0.51]}, EXACT, rough) == pytest.approx((0.04, 0.05, 1, False))
    assert not check_gate(EXACT | {"clear": [0.59, 0.41]}, EXACT, rough).passed


def test_nan_or_a_missing_answer_never_passes():
    broken = EXACT | {"only": [math.nan]}
    assert not check_gate(broken, EXACT).passed
    assert not check_gate(EXACT, EXACT, broken).passed
    with pytest.raises(ValueError, match="same questions"):
        check_gate({"only": [1.0]}, EXACT)
