"""The slow path that takes any block: complex numbers, longdouble, huge integers, text and dates,
values whose squares leave float64's range, masked arrays, and rules that are written in Python.

Its blocks are flattened in row-major order. Use it under `np.errstate(all="ignore")`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.reduce.block_diff import BlockDiff, as_floats
from tensorprint.reduce.blocks import Block
from tensorprint.reduce.exact_sums import inner_product, sum_moments
from tensorprint.reduce.flatten import flat_arrays
from tensorprint.reduce.results import DiffStats, Norms, PartialStats, Worst
from tensorprint.reduce.rule import EXACT_INTEGER_LIMIT, NONFINITE_MISMATCH, ElementRule, as_float
from tensorprint.sources.base import split_mask

_FLOAT64_DOUBT = 2.0**-48  # a few float64 roundings, as a share of the value


class BlockVerdict(NamedTuple):
    """What a rule says of each pair of a `BlockDiff`."""

    is_mismatch: Array
    excess: Array  # how far each finite pair is beyond what the rule allows
    rule_sums: tuple[float, ...] = ()  # for a rule that also tests the tensor as a whole


# A rule that is written in Python. It always takes this path.
CustomRule = Callable[[BlockDiff], BlockVerdict]


def apply_rule(rule: ElementRule | CustomRule, pair: BlockDiff) -> BlockVerdict:
    """Test each pair of elements by a built-in or a custom rule."""
    if not isinstance(rule, ElementRule):
        return rule(pair)
    if rule.kind == "bits":
        differs = _have_different_bits(pair)
        return BlockVerdict(differs, differs.astype(np.float64))
    if pair.is_text:
        excess = pair.error
    elif rule.kind == "ulps":
        ulps = pair.ulps()
        beyond = as_floats(ulps) - as_float(rule.max_ulps)  # It may round to 0 for a mismatch.
        excess = np.where(ulps > rule.max_ulps, np.maximum(beyond, 1), 0)
    else:
        excess = _excess_over_tolerance(rule, pair)
    return verdict_from_excess(pair, excess, rule)


def verdict_from_excess(pair: BlockDiff, excess: Array, nan_rule: ElementRule) -> BlockVerdict:
    """Fail each finite pair whose `excess`, its error minus what is allowed, is positive.

    A pair with a NaN or an inf passes only if it is equal, or if `nan_rule` accepts its NaN.
    """
    is_mismatch = excess > 0
    if pair.nonfinite.size:
        a, e = pair.a[pair.nonfinite], pair.e[pair.nonfinite]
        is_mismatch[pair.nonfinite] = (a != e) & ~nan_rule.accepts_nans(np.isnan(a), np.isnan(e))
    return BlockVerdict(is_mismatch, excess)


def compare(block: Block, rule: ElementRule | CustomRule, marks: Array) -> DiffStats:
    """Return the statistics of the difference, leaving out those of each side alone.

    For each element, the vector `marks` is set to 0 if it passes, 1 for a finite mismatch, and
    `NONFINITE_MISMATCH` for any other. A pair with one masked element is a mismatch, and one with
    two is not.
    """
    arrays, masks = flat_arrays(block), flat_masks(block)
    tested = None  # the offsets of the pairs that have no mask, unless that is all of them
    if masks is not None:
        marks[...] = (masks[0] != masks[1]) * NONFINITE_MISMATCH
        tested = np.flatnonzero(~(masks[0] | masks[1]))
        arrays = [array[tested] for array in arrays]

    fields: dict[str, Any] = {}
    if arrays[0].size:
        pair = BlockDiff(arrays[0], arrays[1], arrays[2:], transient=True)
        verdict = apply_rule(rule, pair)
        tested_marks = verdict.is_mismatch.astype(np.uint8)
        tested_marks[pair.nonfinite] *= NONFINITE_MISMATCH
        marks[slice(None) if tested is None else tested] = tested_marks
        fields = {"norms": norms(pair), "rule_sums": verdict.rule_sums, **_largest_errors(pair)}
        if worst := _find_worst(pair, verdict):
            excess, error, offset = worst
            offset = offset if tested is None else int(tested[offset])
            fields["worst_finite"] = Worst(excess, error, -block.position(offset))

    nonfinite = np.flatnonzero(marks == NONFINITE_MISMATCH)
    return DiffStats(
        mismatches=int(np.count_nonzero(marks)),
        nonfinite_mismatches=nonfinite.size,
        first_nonfinite_mismatch=block.position(int(nonfinite[0])) if nonfinite.size else None,
        **fields,
    )


def norms(pair: BlockDiff) -> Norms:
    """Return the sums of squares and the inner product over the finite pairs."""
    if pair.is_text:
        return Norms()
    a, e, error = pair.a, pair.e, pair.error
    if pair.overflowed.size:
        error = np.delete(error, pair.overflowed)
    difference = inner_product(error, error)
    if pair.overflowed.size:
        quarter_error, _ = pair.quarters_of_overflowed()
        difference += 16 * inner_product(quarter_error, quarter_error)
    if pair.nonfinite.size:
        a, e = np.delete(a, pair.nonfinite), np.delete(e, pair.nonfinite)
    return Norms(a.size, inner_product(a, a), inner_product(e, e), difference, inner_product(a, e))


def stats(block: Block, *, exact_total: bool = False) -> PartialStats:
    """Return the statistics of a block of one array."""
    values, mask = dtypes.widen(flat_arrays(block)[0]), split_mask(block.arrays[0])[1]
    masked = 0 if mask is None else int(np.count_nonzero(mask))
    if values.dtype.kind not in "biufc":
        return PartialStats(masked=masked)
    is_counted = np.isfinite(values)
    is_nonfinite = ~is_counted
    if mask is not None:
        is_counted &= ~mask.ravel()
        is_nonfinite &= ~mask.ravel()
    nonfinite = np.flatnonzero(is_nonfinite)
    nans = int(np.count_nonzero(np.isnan(values[nonfinite])))
    counts = PartialStats(
        nans=nans,
        infs=nonfinite.size - nans,
        masked=masked,
        first_nonfinite=block.position(int(nonfinite[0])) if nonfinite.size else None,
    )
    if masked or nonfinite.size:
        values = values[is_counted]
    if not values.size:
        return counts

    if values.dtype.kind == "b":
        values = values.astype(np.uint8)
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    low, high = _range_of(magnitudes_if_complex(values))
    return counts._replace(
        finite=values.size,
        zeros=int(np.count_nonzero(values == 0)),
        low=low,
        high=high,
        sums=tuple(sum_moments(part, *_range_of(part), exact_total=exact_total) for part in parts),
    )


def magnitudes_if_complex(values: Array) -> Array:
    """Return the magnitudes of finite complex values. Real values are returned as they are."""
    if values.dtype.kind != "c":
        return values
    magnitudes: Array = np.abs(values.astype(np.result_type(values.dtype, np.complex128)))
    if np.isinf(magnitudes).any():  # Finite parts can have a magnitude beyond float64.
        magnitudes = np.abs(values.astype(np.clongdouble))
    return magnitudes


def flat_masks(block: Block) -> list[Array] | None:
    """Return the masks of actual and expected as vectors, or None if nothing is masked."""
    masks = [split_mask(array)[1] for array in block.arrays[:2]]
    if masks[0] is None and masks[1] is None:
        return None
    return [np.zeros(block.size, bool) if mask is None else mask.ravel() for mask in masks]


def _range_of(values: Array) -> tuple[Any, Any]:
    # Adding 0 turns -0.0 into 0.0, as on the other paths.
    return values.min().item() + 0, values.max().item() + 0


def _excess_over_tolerance(rule: ElementRule, pair: BlockDiff) -> Array:
    """Return each error minus its tolerance. The sign is right despite overflow or rounding."""
    float_rule = rule.with_float_tolerances()
    error = as_floats(pair.error)
    # With no rtol, an infinite magnitude must not give a NaN.
    allowed = float_rule.allowed_error(pair.magnitude) if rule.rtol else float_rule.atol
    excess: Array = error - allowed
    if pair.overflowed.size:
        quarter_error, quarter_magnitude = pair.quarters_of_overflowed()
        quarter_atol = rule.atol // 4 if isinstance(rule.atol, int) else rule.atol / 4
        quarter_rule = float_rule._replace(atol=quarter_error.dtype.type(quarter_atol))
        quarter_allowed = quarter_rule.allowed_error(quarter_magnitude)
        excess[pair.overflowed] = 4 * (quarter_error - quarter_allowed)
    if pair.error.dtype.kind != "f" and rule.atol != math.inf:
        # For long integers, redo in fractions each pair whose verdict rounding may have changed.
        exact_rule = rule._replace(rtol=Fraction(rule.rtol), atol=Fraction(rule.atol))
        is_rounded = error >= EXACT_INTEGER_LIMIT
        if rule.rtol:
            is_rounded |= pair.magnitude >= EXACT_INTEGER_LIMIT
        is_clear = np.abs(excess) > error * _FLOAT64_DOUBT
        for offset in np.flatnonzero(is_rounded & ~is_clear).tolist():
            beyond = int(pair.error[offset]) - exact_rule.allowed_error(abs(int(pair.e[offset])))
            excess[offset] = min(max(beyond, -1), 2**1000)  # within float64's range
    return excess


def _have_different_bits(pair: BlockDiff) -> Array:
    dtype = pair.actual.dtype
    if dtype == pair.expected.dtype and dtype.itemsize in (1, 2, 4, 8) and not dtype.hasobject:
        return np.asarray(dtypes.codes(pair.actual) != dtypes.codes(pair.expected))
    if pair.is_text or pair.is_integer:
        return np.asarray(pair.error != 0)
    differs = _floats_have_different_bits(pair.a.real, pair.e.real)
    if pair.a.dtype.kind == "c":
        differs |= _floats_have_different_bits(pair.a.imag, pair.e.imag)
    return differs


def _floats_have_different_bits(left: Array, right: Array) -> Array:
    if left.itemsize == 8:
        return np.asarray(dtypes.codes(left) != dtypes.codes(right))
    # A longdouble is padded with bytes that may hold anything, so compare its value and its sign.
    differs = (left != right) & ~(np.isnan(left) & np.isnan(right))
    return np.asarray(differs | (np.signbit(left) != np.signbit(right)))


def _find_worst(pair: BlockDiff, verdict: BlockVerdict) -> tuple[Any, Any, int] | None:
    """Return the excess, the error and the offset of the worst finite mismatch, if there is one."""
    is_candidate = verdict.is_mismatch.copy()
    is_candidate[pair.nonfinite] = False
    offsets = np.flatnonzero(is_candidate)
    if not offsets.size:
        return None
    excess = np.fmax(verdict.excess[offsets], 0)  # A custom rule may fail a pair with no excess.
    offsets = offsets[excess == excess.max()]
    errors = pair.error[offsets]  # These are exact, where a huge integer's excess is rounded.
    worst = int(errors.argmax())
    return excess.max(), errors[worst], int(offsets[worst])


def _largest_errors(pair: BlockDiff) -> dict[str, Any]:
    if pair.is_text or not (largest := pair.largest_error()):
        return {}
    return {
        "max_abs_error": largest,
        "max_rel_error": pair.largest_relative_error(),
        "max_ulp_error": int(pair.ulps().max()),
    }
