"""The reduction of a tensor to a picture, against plain loops."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16

from tensorprint import nditer
from tensorprint.sources.base import ArraySource
from tensorprint.summary.color_scale import ColorScale
from tensorprint.summary.downsample import compute_block_means, downsample

LENGTHS_AND_STEPS = st.lists(
    st.tuples(st.integers(1, 9), st.integers(1, 5)), min_size=1, max_size=3
)


class SparseArraySource(ArraySource):
    def entries(self):
        positions = np.flatnonzero(self.array)
        return positions, self.array.reshape(-1)[positions]


def summarize_blocks(values, shape, block, positions):
    """Return the set of special values in each block, with its minimum and maximum."""
    members = {}
    for position in positions:
        index = np.unravel_index(position, shape)
        block_index = tuple(entry // step for entry, step in zip(index, block, strict=True))
        members.setdefault(block_index, []).append(values[position])
    summaries = {}
    for block_index, block_values in members.items():
        finite = [x for x in block_values if x is not None and math.isfinite(x)]
        special = {str(x) for x in block_values if x is None or not math.isfinite(x)}
        summaries[block_index] = (special, min(finite, default=None), max(finite, default=None))
    return summaries


def make_tensor(rng, shape, kind):
    if kind == "int64":
        return 2**62 + rng.integers(0, 9, shape)
    if kind == "bool":
        return rng.random(shape) < 0.8
    values = rng.standard_normal(shape)
    if kind == "sparse":
        return np.where(rng.random(shape) < 0.8, np.abs(values), 0)
    values = np.where(rng.random(shape) < 0.2, rng.choice([np.nan, np.inf, -np.inf], shape), values)
    if kind == "masked":
        return np.ma.masked_array(values, rng.random(shape) < 0.3)
    return np.asfortranarray(values.astype(BF16))


@given(
    LENGTHS_AND_STEPS,
    st.sampled_from(["int64", "bool", "sparse", "masked", "bfloat16"]),
    st.integers(0, 99),
)
def test_each_block_keeps_its_extremes_and_special_values(axes, kind, seed):
    shape, block = zip(*axes, strict=True)
    tensor = make_tensor(np.random.default_rng(seed), shape, kind)
    source = SparseArraySource(tensor) if kind == "sparse" else ArraySource(tensor)
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr("tensorprint.sources.map_reduce.TASK_SIZE", 14)
        elements = downsample([source], block)
    values, positions = tensor.ravel().tolist(), elements.positions.tolist()
    assert positions == sorted(set(positions))
    mask = False if elements.masks[0] is None else elements.masks[0]
    kept = np.ma.masked_array(elements.values[0].astype(object), mask).tolist()
    assert list(map(str, kept)) == [str(values[position]) for position in positions]
    assert summarize_blocks(values, shape, block, positions) == summarize_blocks(
        values, shape, block, range(tensor.size)
    )


@given(LENGTHS_AND_STEPS, st.integers(0, 99))
def test_each_block_of_a_pair_keeps_its_largest_mismatch(axes, seed):
    shape, block = zip(*axes, strict=True)
    actual, expected = np.random.default_rng(seed).standard_normal((2, *shape))
    is_mismatch = np.abs(actual - expected) > 2 * np.abs(expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorprint.sources.map_reduce.TASK_SIZE", 14)
        sources = [ArraySource(actual), ArraySource(expected)]
        elements = downsample(sources, block, lambda region, _: is_mismatch[region])
    assert (elements.mismatches == is_mismatch.ravel()[elements.positions]).all()
    errors = np.where(is_mismatch, np.abs(actual - expected), 0)
    kept_errors = np.zeros(shape)
    kept_errors.flat[elements.positions] = errors.flat[elements.positions]
    for region in nditer.blocks(shape, block):
        assert kept_errors[region].max() == errors[region].max()


@given(LENGTHS_AND_STEPS)
def test_block_means(axes):
    shape, block = zip(*axes, strict=True)
    values = np.random.default_rng(0).standard_normal(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorprint.sources.map_reduce.TASK_SIZE", 14)
        means = compute_block_means(ArraySource(values), block)
    wanted = [values[region].mean() for region in nditer.blocks(shape, block)]
    assert means.ravel().tolist() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("values", "ends"),
    [
        ([1000, 1000.5, 1001], (1000, 1001)),
        ([-1e9, -1e9, -2, 1, 3], (-2, 3)),
        ([-2, 1, 3, 1e6, np.nan, np.inf], (-2, 3)),
        ([1e-5, 2e-5, -3, 1, 4], (-3, 4)),
        ([0, 0, 0, 100], (0, 100)),
        ([0, -1e9], (-1e9, 0)),
        ([np.nan], (0, 0)),
    ],
)
def test_a_scale_sets_aside_only_values_that_would_flatten_the_rest(values, ends):
    assert ColorScale.fit(np.array(values, float))[:2] == ends
