"""TOSA's compliance modes as a rule for `tp.compare`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.rules import Rule, default_tolerance
from tensorprint.dtypes import Array
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.formatting.numbers import format_significant
from tensorprint.reduce.block_diff import BlockDiff, as_floats
from tensorprint.reduce.exact import BlockVerdict
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source
from tensorprint.tosa import tolerances
from tensorprint.tosa.dot_product import DotProduct
from tensorprint.tosa.settings import Settings, parse

# A pair within this share of its tolerance passes without the full range check, which rounds
# differently by a few float64 roundings.
_WELL_INSIDE = 1 - 2.0**-40


class Compliance(Rule):
    """The rule of one output: its entry in `meta.compliance.tensors`, and its bounds if it has any.

    Compare the implementation's values, as `actual`, with the reference.

    >>> rule = Compliance({"mode": "ULP", "data_type": "FP16", "ulp_info": {"ulp": 0.5}})
    >>> tp.compare(np.float16([0.1]), np.float64([0.1]), rule).ok
    True
    """

    def __init__(self, entry: Mapping[str, Any], bounds: object = None) -> None:
        self._settings = parse(entry, "entry")
        self._bounds = bounds
        if self._settings.needs_bounds and bounds is None:
            raise BadValueError(
                f"mode {self._settings.mode} needs the tensor of bounds; pass bounds="
            )

    def __repr__(self) -> str:
        return f"<Compliance: {_name(self._settings)}>"

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        name = _name(self._settings)
        # The dtypes are not checked, since the reference is float64.
        if actual.shape != expected.shape:  # It fails anyway, and the bounds fit only one side.
            rule = default_tolerance(actual.dtype, expected.dtype)._element_rule(equal_nan=True)
            return Comparator(name, rule, checks_dtype=False, is_adjustable=False)
        return _ComplianceComparator(
            name,
            functools.partial(_test_compliance, self._settings),
            checks_dtype=False,
            is_adjustable=False,
            operands=self._operands(actual, expected),
            settings=self._settings,
        )

    def _operands(self, actual: Source, expected: Source) -> Sequence[Source]:
        """Check both dtypes, and return the bounds as an extra input if the mode needs them."""
        kinds = ("int", "bool") if self._settings.data_type.format is None else ("float",)
        for side in (actual, expected):
            if dtypes.info(side.dtype).kind not in kinds:
                raise BadTypeError(
                    f"{side.dtype_name} does not hold {self._settings.type_name} values; decode them first"
                )
        if not self._settings.needs_bounds:
            return ()
        bounds = as_source(self._bounds).with_values("bounds")
        if bounds.shape != actual.shape:
            raise BadValueError(
                f"the bounds have shape {list(bounds.shape)}, and the result {list(actual.shape)}"
            )
        return (bounds,)


def _name(settings: Settings) -> str:
    return f"TOSA's {settings.mode} bound for {settings.type_name}"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _ComplianceComparator(Comparator):
    """A comparator that adds DOT_PRODUCT's limits on all errors, and describes TOSA's bounds."""

    settings: Settings

    def global_failures(self, rule_sums: Sequence[float], size: int) -> list[str]:
        if not rule_sums:
            return []
        total, squares = rule_sums
        return DotProduct.of(self.settings).global_failures(total, squares, size)

    def describe_bound(self, pair: BlockDiff) -> str | None:
        mode = self.settings.mode
        if mode == "RESCALE_INEXACT":
            _, lowest, highest = _as_integers(self.settings, pair)
            return f"allowed {lowest[0]} to {highest[0]}"
        if mode == "FP_SPECIAL":
            return "the sign, and being finite, inf or NaN, must agree"
        if mode == "EXACT":
            return "they must be equal"
        _, reference, bounds = _as_float64(pair)
        if mode == "DOT_PRODUCT":
            rule, bound = DotProduct.of(self.settings), float(bounds[0])
            allowed = float(rule.error_unit(bounds)[0] * rule.error_limit) if bound else 0.0
            allowed_text, bound_text = format_significant(allowed, 4), format_significant(bound, 4)
            return f"allowed abs {allowed_text}, from a bound of {bound_text}"
        return _describe_range(self.settings, reference, bounds)


def _describe_range(settings: Settings, reference: Array, bounds: Any) -> str:
    """Describe the tolerance of one element, towards zero and away from it."""
    towards, away = (
        np.broadcast_to(error, 1)
        for error in tolerances.allowed_errors(settings, reference, bounds)
    )
    towards_text, away_text = (format_significant(float(error[0]), 4) for error in (towards, away))
    text = f"allowed abs {towards_text}"
    if away_text != towards_text:
        text += f" towards zero and {away_text} away from it"
    lowest, _ = tolerances.allowed_range(settings.data_type, reference, towards, away)
    if np.isinf(lowest[0]) and np.isfinite(reference[0]):
        text += ", and it must overflow"
    return text


def _test_compliance(settings: Settings, pair: BlockDiff) -> BlockVerdict:
    """Judge one block of elements by the output's mode.

    The verdict holds a mask of the failures and a measure of each element's error. For DOT_PRODUCT
    it also holds the sums of the scaled errors and of their squares.
    """
    if settings.data_type.format is None:
        result, reference, *highest = _as_integers(settings, pair)
        fails = (result < reference) | (result > highest[0]) if highest else result != reference
        return BlockVerdict(fails, as_floats(pair.error))
    result, reference, bounds = _as_float64(pair)
    if settings.mode == "DOT_PRODUCT":
        fails, errors = DotProduct.of(settings).test_elements(result, reference, bounds)
        sums = (float(errors.sum()), float(np.square(errors).sum()))
        return BlockVerdict(fails, np.abs(errors), sums)
    if settings.mode == "FP_SPECIAL":
        return BlockVerdict(~_have_same_class(result, reference, bounds), pair.error)
    if settings.mode == "EXACT" and not settings.data_type.flushes:
        both_nan = np.isnan(result) & np.isnan(reference)
        return BlockVerdict((result != reference) & ~both_nan, pair.error)

    towards, away = tolerances.allowed_errors(settings, reference, bounds)
    excess = pair.error - (away if towards is away else np.minimum(towards, away)) * _WELL_INSIDE
    fails = ~(excess <= 0)
    fails[pair.nonfinite] = True
    if (doubtful := np.flatnonzero(fails)).size:
        arrays = (result, reference, towards, away)
        values = (np.broadcast_to(array, result.shape)[doubtful] for array in arrays)
        fails[doubtful] = ~tolerances.is_in_range(settings.data_type, *values)
    return BlockVerdict(fails, excess)


def _have_same_class(result: Array, reference: Array, bounds: Array) -> Array:
    """Return a mask of the pairs that agree in sign, and in being finite, infinite or NaN."""
    are_numbers = ~np.isnan(result) & ~np.isnan(reference)
    same_sign = np.signbit(result) == np.signbit(reference)
    are_alike = are_numbers & same_sign & (np.isinf(result) == np.isinf(reference))
    is_allowed_nan = np.isnan(result) & (np.isnan(reference) | np.isnan(bounds))
    return np.asarray(are_alike | is_allowed_nan | ((result == 0) & (reference == 0)))


def _as_integers(settings: Settings, pair: BlockDiff) -> list[Array]:
    """Return the result, the reference and any bounds, with the signedness that the settings give."""
    kind = "u" if settings.numbers.get("unsigned_data") else "i"
    size = np.dtype(settings.data_type.dtype).itemsize
    arrays = map(dtypes.widen, (pair.actual, pair.expected, *pair.operands))
    return [array.view(f"{kind}{size}") if array.itemsize == size else array for array in arrays]


def _as_float64(pair: BlockDiff) -> tuple[Array, Array, Any]:
    """Return the result, the reference, and the bounds or None."""
    bounds = None
    if pair.operands:
        bounds = dtypes.widen(pair.operands[0]).astype(np.float64, copy=False)
    return pair.a.astype(np.float64, copy=False), pair.e.astype(np.float64, copy=False), bounds
