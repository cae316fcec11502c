"""Python's integers past 2^64 against floats."""

import numpy as np
import pytest

import tensorprint as tp


@pytest.mark.parametrize("rule", [tp.Tolerance(0, 0), tp.Bitwise(), tp.RelativeL2(0)])
@pytest.mark.parametrize("power", [64, 70, 200])
@pytest.mark.parametrize("beside", [1, 0.5])
def test_they_are_compared_by_their_own_values(rule, power, beside):
    floats = np.array([2.0**power, beside])
    for off in (0, 1, -1):
        integers = np.array([2**power + off, beside], object)
        for sides in ((integers, floats), (floats, integers), (integers.tolist(), floats)):
            result = tp.compare(*sides, rule, check_dtype=False)
            assert (result.ok, result.max_abs_error) == (not off, abs(off))


def test_a_tolerance_applies_to_them():
    assert tp.compare([2**70 + 3, 0.5], np.array([2.0**70, 0.5]), atol=3).ok
    assert not tp.compare([2**70 + 3, 0.5], np.array([2.0**70, 0.5]), atol=2).ok
    assert not tp.compare([2**70 + 3], np.array([2.0**70 + 0j]), atol=2).ok


@pytest.mark.parametrize("other", [np.inf, np.nan, 1e308])
def test_one_past_every_float_equals_none(other):
    assert not tp.compare([2**2000], np.array([other]), equal_nan=True).ok
    with pytest.raises(tp.MismatchError):
        tp.assert_equal([2**2000], np.array([other]))
