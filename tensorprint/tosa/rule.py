"""TOSA's compliance modes as a rule for `tp.compare`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.block_diff import BlockDiff, as_floats
from tensorprint.comparison.comparators import BlockVerdict, Comparator
from tensorprint.comparison.rules import Rule, default_tolerance
from tensorprint.dtypes import Array
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.formatting.numbers import significant
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source
from tensorprint.tosa import allowances, settings
from tensorprint.tosa.dot_product import DotProduct


class Compliance(Rule):
    """The rule of one output: its entry in `meta.compliance.tensors`, and its bounds if it has any.

    Compare the implementation's values, as `actual`, with the reference.

    >>> rule = Compliance({"mode": "ULP", "data_type": "FP16", "ulp_info": {"ulp": 0.5}})
    >>> tp.compare(np.float16([0.1]), np.float64([0.1]), rule).ok
    True
    """

    def __init__(self, entry: Mapping[str, Any], bounds: object = None) -> None:
        self._settings = settings.parse(entry, "entry")
        self._bounds = bounds
        if self._settings.needs_bounds and bounds is None:
            raise BadValueError(
                f"mode {self._settings.mode} needs the tensor of bounds; pass bounds="
            )

    def __repr__(self) -> str:
        return f"<Compliance: {_name(self._settings)}>"

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        if actual.shape != expected.shape:  # It fails anyway, and the bounds fit only one side.
            judge = default_tolerance(actual.dtype, expected.dtype)._bind(actual, expected, True)
            judge.name = _name(self._settings)
            judge.checks_dtype = judge.is_adjustable = False
            return judge
        return _Complies(self._settings, self._operands(actual, expected))

    def _operands(self, actual: Source, expected: Source) -> Sequence[Source]:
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


def _name(own: settings.Settings) -> str:
    return f"TOSA's {own.mode} bound for {own.type_name}"


class _Complies(Comparator):
    passes_equal_values = False  # A negative or NaN bound fails them too.
    checks_dtype = False  # The reference is float64.
    is_adjustable = False

    def __init__(self, own: settings.Settings, operands: Sequence[Source]) -> None:
        super().__init__(_name(own), equal_nan=True)
        self._settings, self.operands = own, operands

    def __call__(self, pair: BlockDiff) -> BlockVerdict:
        mode, data_type = self._settings.mode, self._settings.data_type
        if data_type.format is None:
            return BlockVerdict(self._integers_fail(pair), as_floats(pair.error))
        x, r, b = _float64s(pair)
        if mode == "DOT_PRODUCT":
            bad, errors = DotProduct.of(self._settings).judge(x, r, b)
            return BlockVerdict(
                bad, np.abs(errors), (float(errors.sum()), float(np.square(errors).sum()))
            )
        if mode == "FP_SPECIAL":
            alike = (
                (np.isinf(x) == np.isinf(r))
                & (np.signbit(x) == np.signbit(r))
                & ~np.isnan(x)
                & ~np.isnan(r)
            )
            excused = np.isnan(x) & (np.isnan(r) | np.isnan(b))
            return BlockVerdict(~(alike | excused | ((x == 0) & (r == 0))), pair.error)
        if mode == "EXACT" and not data_type.flushes:
            return BlockVerdict((x != r) & ~(np.isnan(x) & np.isnan(r)), pair.error)
        towards, away = allowances.allowances(self._settings, r, b)
        # Most elements are well inside their allowance; only the others take the full check.
        excess = pair.error - (away if towards is away else np.minimum(towards, away)) * (
            1 - 2.0**-40
        )
        bad = ~(excess <= 0)
        bad[pair.nonfinite] = True
        if (doubtful := np.flatnonzero(bad)).size:
            values = (np.broadcast_to(each, x.shape)[doubtful] for each in (x, r, towards, away))
            bad[doubtful] = ~allowances.in_range(data_type, *values)
        return BlockVerdict(bad, excess)

    def _integers_fail(self, pair: BlockDiff) -> Array:
        x, r, *b = self._integers(pair)
        fails: Array = (x < r) | (x > b[0]) if b else x != r
        return fails

    def _integers(self, pair: BlockDiff) -> list[Array]:
        """Only the bits count, whatever signedness the arrays claim."""
        kind = "u" if self._settings.numbers.get("unsigned_data") else "i"
        size = np.dtype(self._settings.data_type.dtype).itemsize
        stored = map(dtypes.widen, (pair.actual, pair.expected, *pair.operands))
        return [each.view(f"{kind}{size}") if each.itemsize == size else each for each in stored]

    def breaches(self, tally: Sequence[float], size: int) -> list[str]:
        return DotProduct.of(self._settings).breaches(tally[0], tally[1], size) if tally else []

    def bound(self, pair: BlockDiff) -> str | None:
        mode, data_type = self._settings.mode, self._settings.data_type
        if mode == "RESCALE_INEXACT":
            return "allowed {1[0]} to {2[0]}".format(*self._integers(pair))
        if mode == "FP_SPECIAL":
            return "the sign, and being finite, inf or NaN, must agree"
        if mode == "EXACT":
            return "they must be equal"
        _, r, b = _float64s(pair)
        if mode == "DOT_PRODUCT":
            rule = DotProduct.of(self._settings)
            allowed = float(rule.unit(b)[0] * rule.error_limit) if b[0] else 0.0
            return f"allowed abs {significant(allowed, 4)}, from a bound of {significant(float(b[0]), 4)}"
        towards, away = (
            np.broadcast_to(each, 1) for each in allowances.allowances(self._settings, r, b)
        )
        sizes = " towards zero and ".join(
            dict.fromkeys(significant(float(each[0]), 4) for each in (towards, away))
        )
        overflows = np.isinf(allowances.limits(data_type, r, towards, away)[0][0]) and np.isfinite(
            r[0]
        )
        return (
            f"allowed abs {sizes}"
            + " away from it" * ("zero" in sizes)
            + ", and it must overflow" * bool(overflows)
        )


def _float64s(pair: BlockDiff) -> tuple[Array, Array, Any]:
    bounds = (
        dtypes.widen(pair.operands[0]).astype(np.float64, copy=False) if pair.operands else None
    )
    return pair.a.astype(np.float64, copy=False), pair.e.astype(np.float64, copy=False), bounds
