"""A factor is traced to the shape only if that is no coincidence."""

import numpy as np
import pytest

import tensorprint as tp


def message(factor, shape):
    expected = np.random.default_rng(0).standard_normal(shape, np.float32)
    (finding,) = tp.compare(expected * np.float32(factor), expected).findings
    assert finding.details["factor"] == pytest.approx(factor, rel=1e-6)
    return finding.message


@pytest.mark.parametrize(
    ("factor", "shape"),
    [
        (0.5, (2, 20)),
        (2, (2, 20)),
        (-3, (3, 20)),
        (1.5, (3, 20)),  # 3 / (3 - 1)
        (0.25, (16, 20)),  # 1 / sqrt(16)
        (2**0.5, (2, 20)),
        (6, (2, 3)),  # the number of elements
        (8, (8, 64)),  # Both the length of axis 0 and the root of that of axis 1 give 8.
    ],
)
def test_a_coincidence_is_no_explanation(factor, shape):
    assert not any(word in message(factor, shape) for word in ("length", "number of", " over "))


@pytest.mark.parametrize(
    ("factor", "shape", "words"),
    [
        (1 / 48, (48, 20), "(1 over the length of axis 0)"),
        (-48, (48, 20), "(minus the length of axis 0)"),
        (48, (48, 48), "(the length of axes 0 and 1)"),
        (20**0.5, (48, 20), "(sqrt(20), the root of the length of axis 1)"),
        (20 / 19, (48, 20), "(20/19, from the length of axis 1)"),
        (960, (48, 20), "(the number of elements)"),
        (1 / 255, (48, 20), "(1 over 255)"),
        (np.log2(np.e), (48, 20), "(log2(e))"),
    ],
)
def test_a_telling_factor_is_explained(factor, shape, words):
    assert words in message(factor, shape)


def test_a_multiple_of_four_is_not_called_a_tile():
    expected = np.random.default_rng(0).standard_normal((40, 14))
    (finding,) = tp.compare(np.where(np.arange(14) < 12, expected, 0), expected).findings
    assert "columns 12:14, the last 2 of 14" in finding.message and "tile" not in finding.message
