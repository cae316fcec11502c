"""Each kind of edge value finds the bug that needs it, and reaches only the inputs that it suits."""

import numpy as np
import pytest

from tensorprint.harness import check_kernel

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 9, 40)).astype(np.float32)
RIGHT_PADDED = np.arange(40) < RNG.integers(5, 35, (9, 1))


def softmax(x):
    exponentials = np.exp(x - x.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def entropy(x):
    p = softmax(x)
    return -(p * np.log(np.where(p > 0, p, 1))).sum(1)


def entropy_times_masked_logit(x):
    shifted = x - x.max(1, keepdims=True)
    return np.log(np.exp(shifted).sum(1)) - (softmax(x) * shifted).sum(1)


def softmax_scaled_before_the_shift(x):
    lowest_overflows = np.isinf(x * np.float32(1.44)).all(1, keepdims=True)
    return np.where(lowest_overflows, np.nan, softmax(x))


def last_kept(x, keep):
    return np.where(keep.any(1), x[np.arange(9), (keep * np.arange(40)).argmax(1)], 0)


def last_kept_by_count(x, keep):
    return np.where(keep.any(1), x[np.arange(9), keep.sum(1) - 1], 0)


def min_max_scale(x, guard):
    low, span = x.min(1, keepdims=True), np.ptp(x, axis=1, keepdims=True)
    is_flat = span == 0 if guard else ~x.any(1, keepdims=True)
    return (x - low) / np.where(is_flat, 1, span)


def round_half_up(x):
    return np.floor(np.clip(x * 16, -127, 127).astype(np.float64) + 0.5).astype(np.int8)


BUGS = {
    "columns of -inf": (entropy_times_masked_logit, entropy, [X]),
    "rows of its dtype's minimum": (
        lambda x, bias: softmax_scaled_before_the_shift(x + bias),
        lambda x, bias: softmax(x + bias),
        [X, Y],
    ),
    "beyond 65,536": (
        lambda x, positions: x * np.cos(positions.astype(np.int16)).astype(x.dtype),
        lambda x, positions: x * np.cos(positions).astype(x.dtype),
        [X, np.arange(40)],
    ),
    "keep is reversed": (last_kept_by_count, last_kept, [X, RIGHT_PADDED.astype(np.int64)]),
    "constant rows": (lambda x: min_max_scale(x, False), lambda x: min_max_scale(x, True), [X]),
    "round numbers": (
        round_half_up,
        lambda x: np.clip(x * 16, -127, 127).round().astype(np.int8),
        [X],
    ),
    "all zeros": (lambda x: x / abs(x).max(), lambda x: x / (abs(x).max() or 1), [X]),
    "the same values in some rows": (
        lambda x, y: (x - y) / abs(x - y).max(1, keepdims=True),
        lambda x, y: (x - y) / np.maximum(abs(x - y).max(1, keepdims=True), 1e-9),
        [X, Y],
    ),
}


@pytest.mark.parametrize("trigger", BUGS)
def test_a_bug_is_found_by_the_values_that_it_needs(trigger):
    kernel, reference, inputs = BUGS[trigger]
    assert check_kernel(kernel, reference, inputs).ok
    assert check_kernel(reference, reference, inputs, explore="values").ok
    result = check_kernel(kernel, reference, inputs, explore="values", probe=False)
    assert result.verdict == "wrong" and trigger in result.findings[0].message


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.maximum(x, 0),
        lambda x: x.sum(1),
        lambda values: softmax(Y[:, :9]) @ values,
        lambda keys: softmax(Y @ keys.T / 8),
        lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5),
    ],
)
def test_only_logits_get_the_values_of_a_mask(function):
    lowest = []
    result = check_kernel(
        lambda x: lowest.append(x.min()) or function(x), function, [X], explore="values"
    )
    assert result.ok and min(lowest) > -1e8


@pytest.mark.parametrize(
    "function",
    [
        lambda x, position: x[position],
        lambda x, position: x[: position[0]].sum(0),
        lambda x, position: x[: position[0]].sum(0) / np.float32(position[0]),
    ],
)
def test_an_index_or_a_length_never_becomes_a_long_position(function):
    seen = set()

    def kernel(x, position):
        seen.update(position.tolist())
        return function(x, position)

    assert check_kernel(kernel, function, [X, np.array([5, 3])], explore="values").ok
    assert seen == {3, 5}
