"""Rules once they are bound to two tensors. Nothing else asks what kind of rule it has."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.block_diff import BlockDiff, as_floats
from tensorprint.comparison.tolerance import ToleranceFormula, as_float
from tensorprint.dtypes import Array
from tensorprint.sources.base import Source, split_mask

if TYPE_CHECKING:
    from tensorprint.comparison.on_device import DevicePair

_EXACT_BELOW = 2**53  # float64 holds every integer up to here.
_ROUNDING = 2.0**-48  # a few float64 roundings


class BlockVerdict(NamedTuple):
    bad: Array
    excess: Array  # how far each finite pair is beyond its allowance
    tally: tuple[float, ...] = ()  # sums for the rule's tests of the whole tensor


class Comparator:
    """A subclass sets the attributes that differ, and defines `excess` or `__call__`."""

    name: str  # what failing elements are outside of
    strictness: Literal["close", "equal", "bitwise"] = "close"
    sure: ToleranceFormula | None = None  # within which every pair passes, for the quick screens
    is_just_sure = False  # whether nothing beyond `sure` passes
    passes_equal_values = True  # so that they need not be judged
    checks_dtype = True
    runs_on_device = False
    is_adjustable = True  # For a standard, suggesting a looser check is no help.
    norm_limit: float | None = None  # of the relative L2 error, if that is what it judges
    is_over_norm_limit = False
    operands: Sequence[Source] = ()  # more tensors of the same shape that it reads, such as bounds

    def __init__(self, name: str, equal_nan: bool) -> None:
        self.name, self.equal_nan = name, equal_nan

    def __call__(self, pair: BlockDiff) -> BlockVerdict:
        excess = pair.error if pair.is_text else self.excess(pair)
        bad = excess > 0
        if pair.nonfinite.size:
            a, e = pair.a[pair.nonfinite], pair.e[pair.nonfinite]
            bad[pair.nonfinite] = (a != e) & ~self.accepts_nan(np.isnan(a), np.isnan(e))
        return BlockVerdict(bad, excess)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "operands": ()}  # Dask's workers are sent their blocks alone.

    def excess(self, pair: BlockDiff) -> Array:
        raise NotImplementedError

    def excess_on_device(self, pair: DevicePair) -> Any:
        """`excess` in the device's float64, for a judge that `runs_on_device`."""
        raise NotImplementedError

    def accepts_nan(self, actual: Array, expected: Array) -> Array:
        accepted: Array = actual & expected & self.equal_nan
        return accepted

    def breaches(self, tally: Sequence[float], size: int) -> list[str]:
        """The tests of the whole tensor that failed."""
        return []

    def bound(self, pair: BlockDiff) -> str | None:
        """What one element was allowed, where the name does not tell."""
        return None

    def for_predictions(self) -> Comparator:
        """What says whether actual is close to a value that diagnosis has worked out."""
        lenient = object.__new__(type(self))
        vars(lenient).update(vars(self), equal_nan=True)
        return lenient

    def mismatches(self, arrays: Sequence[Array]) -> Array:
        """For arrays of any one shape, which may be masked: actual, expected and the operands."""
        (actual, hides_actual), (expected, hides_expected), *operands = map(split_mask, arrays)
        with np.errstate(all="ignore"):
            pair = BlockDiff(
                actual.ravel(), expected.ravel(), [each.ravel() for each, _ in operands]
            )
            bad = self(pair).bad.reshape(actual.shape)
        if hides_actual is None and hides_expected is None:
            return bad
        left, right = (np.False_ if m is None else m for m in (hides_actual, hides_expected))
        return np.where(left | right, left ^ right, bad)


class WithinTolerance(Comparator):
    """With `relaxed_nans`, an expected NaN accepts anything."""

    runs_on_device = True

    def __init__(
        self, name: str, equal_nan: bool, allowance: ToleranceFormula, relaxed_nans: bool = False
    ) -> None:
        super().__init__(name, equal_nan)
        self._allowance, self._relaxed_nans = allowance, relaxed_nans
        self.sure, self.is_just_sure = allowance, not allowance.either
        if allowance == (0, 0, False):
            self.strictness = "equal"

    def excess(self, pair: BlockDiff) -> Array:
        """It has the right sign even where floats give out."""
        rtol, atol, either = self._allowance
        error = pair.error if pair.error.dtype.kind == "f" else as_floats(pair.error)
        excess = pair.buffer("excess", error.dtype)
        if rtol:
            excess[...] = pair.magnitude
        allowed = (
            ToleranceFormula(rtol, as_float(atol), either).at(excess) if rtol else as_float(atol)
        )
        np.subtract(error, allowed, out=excess)
        if pair.overflowed.size:
            quarter_error, quarter_size = pair.quartered()
            quarter = quarter_error.dtype.type(atol // 4 if isinstance(atol, int) else atol / 4)
            allowed = ToleranceFormula(rtol, quarter, either).at(quarter_size)
            excess[pair.overflowed] = 4 * (quarter_error - allowed)
        if pair.error.dtype.kind != "f" and atol != np.inf:
            exact = ToleranceFormula(Fraction(rtol), Fraction(atol), either)
            rounded = (error >= _EXACT_BELOW) | ((pair.magnitude >= _EXACT_BELOW) & (rtol > 0))
            for nth in np.flatnonzero(rounded & ~(np.abs(excess) > error * _ROUNDING)).tolist():
                beyond = int(pair.error[nth]) - exact.at(abs(int(pair.e[nth])))
                excess[nth] = min(max(beyond, -1), 2**1000)
        return excess

    def excess_on_device(self, pair: DevicePair) -> Any:
        rtol, atol, either = self._allowance
        return pair.error - ToleranceFormula(float(rtol), as_float(atol), either).at(abs(pair.e))

    def accepts_nan(self, actual: Array, expected: Array) -> Array:
        return expected if self._relaxed_nans else super().accepts_nan(actual, expected)


class WithinUlps(Comparator):
    sure, runs_on_device = ToleranceFormula(0, 0), True

    def __init__(self, count: int, equal_nan: bool) -> None:
        super().__init__(f"{count} ulp", equal_nan)
        self._count = count

    def excess(self, pair: BlockDiff) -> Array:
        ulps, count = pair.ulps(), self._count
        return np.where(ulps > count, np.maximum(as_floats(ulps) - as_float(count), 1), 0)

    def excess_on_device(self, pair: DevicePair) -> Any:
        return pair.xp.astype(pair.ulps, pair.xp.float64) - as_float(self._count)


class SameBits(Comparator):
    runs_on_device = True
    strictness = "bitwise"
    passes_equal_values = False

    def __call__(self, pair: BlockDiff) -> BlockVerdict:
        dtype = pair.actual.dtype
        if dtype == pair.expected.dtype and dtype.itemsize in (1, 2, 4, 8) and not dtype.hasobject:
            bad = dtypes.codes(pair.actual) != dtypes.codes(pair.expected)
        elif pair.is_text or pair.is_integer:
            bad = pair.error != 0
        else:
            bad = _floats_differ(pair.a.real, pair.e.real)
            if pair.a.dtype.kind == "c":
                bad |= _floats_differ(pair.a.imag, pair.e.imag)
        return BlockVerdict(bad, as_floats(pair.error))

    def excess_on_device(self, pair: DevicePair) -> Any:
        return pair.error

    def for_predictions(self) -> Comparator:
        # A prediction is worked out in float64, so its bits mean nothing.
        return WithinTolerance(self.name, True, ToleranceFormula(0, 0))


def _floats_differ(left: Array, right: Array) -> Array:
    if left.itemsize == 8:
        differ = dtypes.codes(left) != dtypes.codes(right)
    else:  # A longdouble is padded with bytes that hold anything, so go by its value and sign.
        differ = (left != right) & ~(np.isnan(left) & np.isnan(right))
        differ |= np.signbit(left) != np.signbit(right)
    return np.asarray(differ)
