"""Finding out what an input is for, so that `explore` gives it only values that it could really hold.

Logits may hold a mask's -1e9, and positions may be large, but an activation and an index may not.
The role is read from how the reference responds to a change. The kernel is never called here.
"""

from __future__ import annotations

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels import edge_values
from tensorprint.harness.kernels.baseline import Baseline
from tensorprint.harness.kernels.floats import get_format
from tensorprint.harness.kernels.under_test import Arrays, CannotRunError

_LOGIT_SHIFT = 4  # enough to take most elements across the bend of a ReLU or a sigmoid
_MASKED_LOGIT_RANGE = (-(2**14), -(2**13))  # exp of these is 0, and float16 holds them
# The reference may compute in float32 even in its wide run.
_RTOL, _ATOL = 1e-5, 1e-6
# Some elements may follow a masked logit, as those of a log-softmax or of a loss on that class do.
_MIN_UNCHANGED_FRACTION = 0.6
# At a large position, the next one must change the output by this much. A length that is used as a
# divisor changes it by far less, and one that is used to slice changes nothing.
_MIN_POSITION_EFFECT = 0.01
_MIN_MASK_SIZE = 16  # A smaller tensor may hold only 0 and 1 by chance.


def is_logits(baseline: Baseline, name: str) -> bool:
    """Return whether the reference treats a float input as it would the input of a softmax.

    Adding a constant to a row must not change the result, and neither may the exact size of a very
    negative element. The input of a maximum or a logsumexp, which follows the constant, also counts.
    """
    values = to_float64(baseline.under_test.arrays[name])
    if values.ndim == 0 or values.shape[-1] < 2:
        return False
    rng = np.random.default_rng(0)
    original = to_float64(baseline.wide[_get_first_output_name(baseline)])
    # Each row gets another constant, because attention would not notice the same one in all keys.
    row_shifts = _LOGIT_SHIFT * rng.uniform(1, 2, (*values.shape[:-1], 1))
    if _measure_agreement(_run_first_output(baseline, {name: values + row_shifts}), original) == 1:
        min_agreement = _MIN_UNCHANGED_FRACTION
    else:
        shifted = _run_first_output(baseline, {name: values + _LOGIT_SHIFT})
        if _measure_agreement(shifted, original + _LOGIT_SHIFT) < 1:
            return False
        # A weighted mean follows a shift too, as attention does for its values. But it passes some
        # masked elements on, and a maximum passes on none.
        min_agreement = 1

    def run_with_masked_columns() -> Array | None:
        fills = rng.uniform(*_MASKED_LOGIT_RANGE, values.shape)
        masked = np.where(edge_values.mask_some_columns(values), fills, values)
        return _run_first_output(baseline, {name: masked})

    return _measure_agreement(run_with_masked_columns(), run_with_masked_columns()) >= min_agreement


def is_positions(baseline: Baseline, name: str) -> bool:
    """Return whether an integer input holds positions that may be large, as for a rotary embedding.

    A large index or length would make the kernel read out of bounds. So the input must have "pos" in
    its name, and the reference must accept large values and tell neighbouring ones apart.
    """
    under_test = baseline.under_test
    values = under_test.arrays[name]
    is_wide_integer = values.dtype.kind in "iu" and values.itemsize >= 4 and values.size > 0
    # On an accelerator, even the reference may not survive an index that is out of range.
    if not is_wide_integer or "pos" not in name.lower() or not under_test.is_on_host:
        return False
    large = edge_values.make_long_positions(values)
    first, second = (_run_first_output(baseline, {name: large + step}) for step in (0, 1))
    if first is None or second is None:
        return False
    return bool(np.linalg.norm(second - first) > _MIN_POSITION_EFFECT * np.linalg.norm(first))


def is_keep_mask(values: Array) -> bool:
    """Return whether an input is boolean, or is a matrix of the integers 0 and 1."""
    if values.dtype == np.bool_:
        return values.size > 0
    if values.dtype.kind not in "iu" or values.ndim < 2 or values.size < _MIN_MASK_SIZE:
        return False
    return bool(values.min() >= 0 and values.max() == 1)


def is_probabilities(values: Array) -> bool:
    """Return whether all values of a float input lie strictly between 0 and 1."""
    exact = to_float64(values)
    return bool(((exact > 0) & (exact < 1)).all())


def _measure_agreement(first: Array | None, second: Array | None) -> float:
    """Return the fraction of the elements that are close in two results, or 0 if one is missing."""
    if first is None or second is None:
        return 0
    return float(np.isclose(first, second, _RTOL, _ATOL).mean())


def _get_first_output_name(baseline: Baseline) -> str:
    """Return the name of the first float output, or of the first output if none is a float."""
    floats = [name for name, values in baseline.wide.items() if get_format(values)]
    return next(iter(floats or baseline.wide))


def _run_first_output(baseline: Baseline, changes: Arrays) -> Array | None:
    """Run the reference in float64 on changed inputs, and return its first float output.

    Without a float output, the first of all is taken. Return None if the reference raises, or if
    that output is missing, empty or of another shape than before.
    """
    name = _get_first_output_name(baseline)
    try:
        result = baseline.under_test.run_wide(changes).get(name)
    except CannotRunError:
        return None
    if result is None or result.shape != baseline.wide[name].shape or not result.size:
        return None
    return to_float64(result)
