"""The figures choose which detectors run, and a detector that did not run refutes nothing."""

import numpy as np
import pytest

import tensorprint as tp

MOVES = {"repeated_slice", "flip", "shift", "transpose", "reordering"}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def kinds(actual, expected):
    return [finding.kind for finding in tp.compare(actual, expected).findings]


@pytest.mark.parametrize("shape", [(48, 64), (600, 700)])
def test_skipped_detectors_are_untested_and_not_ruled_out(shape):
    expected = normal(*shape)
    diagnosis = tp.compare(expected + np.sin(3 * expected) / 1000, expected)._record.diagnosis
    assert not diagnosis.causes
    assert set(diagnosis.untested) >= MOVES and not MOVES & set(diagnosis.ruled_out)


def test_noise_is_named_without_looking_for_moves(monkeypatch):
    def fail(*arguments):
        pytest.fail("a detector of moved values ran")

    monkeypatch.setattr("tensorprint.diagnosis.fitting.moves.apply_maps", fail)
    monkeypatch.setattr("tensorprint.diagnosis.detectors.same_multiset._sort_and_compare", fail)
    expected = normal(600, 700)
    assert kinds(expected + normal(600, 700, seed=1) / 10_000, expected) == ["noise"]


def test_a_shift_of_slowly_varying_values_is_not_taken_for_noise():
    walk = 1000 + normal(4, 50_000).cumsum(axis=1)
    assert kinds(np.hstack([walk[:, :1], walk[:, :-1]]), walk) == ["shifted"]


@pytest.mark.parametrize("side", [64, 600])
def test_the_transpose_of_a_nearly_symmetric_matrix_is_not_taken_for_noise(side):
    half = normal(side, side)
    expected = half + half.T + normal(side, side, seed=1) / 500
    assert kinds(expected.T.copy(), expected) == ["permuted"]


@pytest.mark.parametrize("shape", [(600, 700), (1500, 1700)])
def test_a_long_roll_is_found_under_noise(shape):
    expected = normal(*shape)
    actual = np.roll(expected, 99_999) * (1 + normal(*shape, seed=1) / 1000)
    assert kinds(actual, expected) == ["shifted"]
