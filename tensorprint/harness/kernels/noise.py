"""How far rounding alone moves each element of a reference's result."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.harness.kernels import patterns
from tensorprint.harness.kernels.baseline import Baseline
from tensorprint.harness.kernels.under_test import CannotRunError, Values
from tensorprint.harness.tensors import differing, to_float64

FLOAT32 = dtypes.FLOAT_FORMATS["float32"]  # what kernels compute and sum in
_BFLOAT16 = dtypes.FLOAT_FORMATS["bfloat16"]
_UNIFORM = 12**-0.5  # the standard deviation of a rounding, in ulp
_MOST_GROWTH = 64  # No kernel sums more than about 2^14 terms serially.
# An element may be what is left of terms as large as the others: these quantiles stand for a small
# and a large one, and count for no more than this far apart.
_QUANTILES, _MOST_SPREAD = (0.25, 0.9), 256
_SAMPLE = 4096
_LEAST_POOL = 16  # elements, for their median to mean anything
_LEAST_OF_A_SIGN = 0.1  # of the elements, for an output to count as having both signs
_BELOW_THE_LARGE = 4  # times. The noise of evenly sized elements spreads less, and is left alone.
_UNEVEN = 16  # times smaller than the others is a row or a column that is small by design
# A float32 input is moved this many times further, and the effect is scaled back. A reference that
# casts to float32 would round a smaller move away.
_FINE_MAGNIFICATION = 32
# An error of the reference is one of its formula if it is this many times the rest of the noise,
# and this many times its own spread from draw to draw.
_BEYOND_NOISE, _PERSISTENT = 8, 3

Kind = Literal["own", "inputs", "ops"]


class Draws(NamedTuple):
    """How many of each kind of noise. Those of `own` after the first, and `inputs`, take two calls."""

    own: int
    inputs: int
    ops: int


FULL, QUICK, NONE = Draws(4, 5, 4), Draws(2, 3, 2), Draws(0, 0, 0)


class Noise(NamedTuple):
    """Of one output, as standard deviations."""

    typical: Array
    unpooled: Array  # `typical` before it was raised to that of the other elements
    format: FloatFormat
    computed: Array  # False for a masked zero, a NaN, or what a write left as it was
    # Whether the reference's own run and its float64 run are too far apart to be one formula.
    is_another_formula: bool = False


class Estimate(NamedTuple):
    noise: dict[str, Noise]
    # For every output, the most that the reference's result changed with the type that it ran in,
    # beyond the rounding of that result.
    type_gaps: dict[str, float]


def estimate(baseline: Baseline, formats: Mapping[str, FloatFormat], draws: Draws) -> Estimate:
    """For the outputs in `formats`."""
    under_test, truth = baseline.under_test, baseline.truth
    inputs = {name: under_test.tensors[name] for name in under_test.floats}
    longest = max((n for x in under_test.tensors.values() for n in x.shape), default=1)
    tallies = {
        name: _Tally(to_float64(truth[name]), fmt, longest, under_test.tensors.get(name))
        for name, fmt in formats.items()
    }
    finest = min(
        formats.values(), key=lambda f: f.epsilon if f.bits >= 16 else 1, default=_BFLOAT16
    )
    input_formats = {name: _rounding_format(x, finest) for name, x in inputs.items()}
    coarsest = max(input_formats.values(), key=lambda fmt: fmt.epsilon, default=finest)
    random = np.random.default_rng([under_test.seed, 1])
    type_gaps = dict.fromkeys(truth, 0.0)

    def tally(kind: Kind, moved: Values, origin: Values, scale: float = 1) -> None:
        for name in truth:
            if (
                name in moved
                and name in origin
                and moved[name].shape == origin[name].shape == truth[name].shape
            ):
                if name in tallies:
                    tallies[name].add(
                        kind, (to_float64(moved[name]) - to_float64(origin[name])) * scale
                    )
                if kind == "own":
                    type_gaps[name] = max(type_gaps[name], _gap(moved[name], origin[name]))

    # A reference may raise on moved inputs, if it checks that they are sorted or sum to 1.
    has_wide_sums = baseline.with_wide_sums is not None
    for nth in range(draws.own):
        with suppress(CannotRunError):
            if nth:
                near = {name: _neighbours(x, random) for name, x in inputs.items()}
                stored = under_test.run_reference(near, wide_sums=has_wide_sums)
                tally("own", stored, under_test.run_wide(near))
            else:
                tally("own", baseline.with_wide_sums or baseline.stored, truth)
    magnification = _FINE_MAGNIFICATION if coarsest.bits >= 32 else 1
    for _ in range(draws.inputs if tallies and inputs else 0):
        with suppress(CannotRunError):
            moves = {
                n: random_moves(x, input_formats[n], random) * magnification
                for n, x in inputs.items()
            }
            # From halfway, so as not to cross a step that an input lies exactly on.
            half, whole = (
                under_test.run_wide(moved_by(inputs, moves, share)) for share in (0.5, 1)
            )
            tally("inputs", whole, half, 2 / magnification)
    for _ in range(draws.ops if tallies and under_test.has_twins else 0):
        with suppress(CannotRunError):
            tally("ops", under_test.run_wide({}, int(random.integers(2**31))), truth)
    is_even = all(map(_has_even_rows, inputs.values()))
    return Estimate({n: t.noise(coarsest, is_even) for n, t in tallies.items()}, type_gaps)


def random_moves(values: Array, fmt: FloatFormat, random: np.random.Generator) -> Array:
    """Of up to half an ulp, as if each value had just been rounded. Zeros and infinities stay."""
    exact = to_float64(values)
    ulps = np.where((exact != 0) & np.isfinite(exact), spacing(exact, fmt), 0)
    return np.asarray((random.random(exact.shape) - 0.5) * ulps)


def moved_by(inputs: Values, moves: Values, factor: float) -> Values:
    return {name: np.asarray(to_float64(x) + factor * moves[name]) for name, x in inputs.items()}


def spacing(values: Array, fmt: FloatFormat) -> Array:
    sizes = np.atleast_1d(np.abs(values)).astype(np.float64, copy=False)
    return fmt.spacing(sizes).reshape(np.shape(values))


def _gap(stored: Array, wide: Array) -> float:
    fmt = dtypes.info(stored.dtype).format
    if fmt is None:
        return math.inf if differing(stored, wide).any() else 0
    gaps = np.abs(to_float64(stored) - to_float64(wide)) - spacing(to_float64(wide), fmt)
    return float(np.max(gaps, initial=0, where=np.isfinite(gaps)))


def _has_even_rows(values: Array) -> bool:
    sizes = np.abs(np.nan_to_num(to_float64(values), posinf=0, neginf=0))
    if sizes.ndim < 2 or min(sizes.shape[-1], sizes.size // sizes.shape[-1]) < _LEAST_POOL // 2:
        return True
    rows = sizes.reshape(-1, sizes.shape[-1])
    means = [mean[mean > 0] for mean in (rows.mean(0), rows.mean(1))]
    return all(not mean.size or np.median(mean) <= _UNEVEN * mean.min() for mean in means)


def _rounding_format(values: Array, finest_output: FloatFormat) -> FloatFormat:
    """An 8-bit input is an exact code: no kernel rounds that coarsely inside."""
    fmt = dtypes.info(values.dtype).format
    if fmt and fmt.bits >= 16:
        return fmt
    return finest_output if finest_output.bits >= 16 else _BFLOAT16


def _neighbours(values: Array, random: np.random.Generator) -> Array:
    """Nearby values of the same type, on which the reference's roundings fall anew."""
    fmt = dtypes.info(values.dtype).format
    if fmt is None or fmt.bits < 16:
        return values
    moved = np.asarray(to_float64(values) + 2 * random_moves(values, fmt, random)).astype(
        values.dtype
    )
    return np.where(np.isfinite(dtypes.widen(moved)), moved, values)


class _Tally:
    """The draws of one output, in units of its least noise, so that no square overflows."""

    def __init__(self, truth: Array, fmt: FloatFormat, longest: int, before: Array | None) -> None:
        self._truth, self._format = truth, fmt
        self._computed = np.asarray(np.isfinite(truth) & (truth != 0))
        if before is not None and before.shape == truth.shape:
            self._computed &= differing(truth, before)
        self._working = min(fmt, FLOAT32, key=lambda f: f.epsilon)
        # A serial sum of n terms errs about sqrt(n) / 2 times as much as rounding its terms does.
        self._growth = min(max(math.sqrt(longest) / 2, 4), _MOST_GROWTH)
        sizes = np.where(np.isfinite(truth), np.abs(truth), 0)
        # Told apart coarsely, so that a mask's -1e9 counts once.
        sample = np.unique(_BFLOAT16.rounded(self._sample(sizes)))
        small, large = np.quantile(sample, _QUANTILES, method="lower") if sample.size else (0, 0)
        cancelled = max(small, min(large, small * _MOST_SPREAD) / self._growth)
        summed = self._growth * spacing(np.maximum(sizes, cancelled), self._working)
        self._unit: Any = np.maximum(
            _UNIFORM * np.maximum(spacing(sizes, fmt), summed), math.ulp(0.0)
        )
        self._large_ulp = float(spacing(np.array(cancelled * self._growth), fmt))
        self._squares: dict[Kind, Any] = defaultdict(lambda: np.zeros(truth.shape))
        self._counts: dict[Kind, int] = defaultdict(int)
        self._own_sum: Any = np.zeros(truth.shape)

    def add(self, kind: Kind, move: Array) -> None:
        scaled = move / self._unit
        scaled = np.where(np.abs(scaled) < 1e100, scaled, 0)
        self._squares[kind] = self._squares[kind] + np.abs(scaled) ** 2
        self._counts[kind] += 1
        if kind == "own":
            self._own_sum = self._own_sum + scaled

    def noise(self, input_format: FloatFormat, has_even_inputs: bool) -> Noise:
        own, inputs, ops = map(self._root_mean_square, get_args(Kind))
        # Moving the inputs stands for the rounding of the terms of a sum, in the working type.
        fine = self._growth * self._working.epsilon / input_format.epsilon
        modelled = np.maximum(np.maximum(inputs * max(fine, 1), ops), 1)
        persistent = self._own_sum / max(self._counts["own"], 1)
        is_another_formula = self._is_another_formula(persistent, own, modelled)
        if is_another_formula:
            own = np.sqrt(np.maximum(own**2 - np.abs(persistent) ** 2, 0))
        if self._format.bits >= 32:
            # A float32 result is allowed 16-bit noise only as far as the reference has it too.
            inputs = inputs * max(fine, self._share(own, inputs))
            ops = ops * max(min(fine, 1), self._share(own, ops))
            modelled = np.maximum(np.maximum(inputs, ops), 1)
            # A rounded constant errs alike in every draw, and by luck spares some elements.
            own = np.maximum(own, np.quantile(own, _QUANTILES[1]) if own.size else 0)
        unpooled = np.asarray(np.maximum(modelled, own) * self._unit)
        # Terms that cancel exactly in the reference's formula need not in the kernel's. What is left
        # then errs as much as other elements do, unless it is small because its inputs are.
        may_cancel = has_even_inputs | (self._truth == 0)
        pooled = np.where(may_cancel, np.maximum(unpooled, self._usual(unpooled)), unpooled)
        return Noise(pooled, unpooled, self._format, self._computed, is_another_formula)

    def _usual(self, noise: Array) -> float:
        others, values = self._sample(noise), self._sample(self._truth.real)
        if others.size < _LEAST_POOL:
            return 0
        ulps = self._growth if self._format.bits >= 32 else 1
        usual = min(float(np.median(others)), self._large_ulp * ulps)
        # Most of a gradient may have cancelled, as in peaked attention. Its signs show that it can:
        # the tiny elements of a softmax are all positive.
        if _LEAST_OF_A_SIGN < np.mean(values < 0) < 1 - _LEAST_OF_A_SIGN:
            large = np.quantile(
                np.unique(_BFLOAT16.rounded(np.abs(values))), _QUANTILES[1], method="lower"
            )
            of_large = np.quantile(others, _QUANTILES[1]) / _BELOW_THE_LARGE
            usual = max(usual, float(min(of_large, spacing(large, self._format) * ulps)))
        return usual

    def _sample(self, values: Array) -> Array:
        computed = np.asarray(values)[self._computed]
        return np.asarray(computed[nditer.scattered(computed.size, _SAMPLE)])

    def _root_mean_square(self, kind: Kind) -> Array:
        return np.asarray(np.sqrt(self._squares[kind] / max(self._counts[kind], 1)))

    def _share(self, own: Array, other: Array) -> float:
        """How large the reference's own error is beside another noise, up to 1."""
        own, other = self._sample(own), self._sample(other)
        return min(float(np.median(own[other > 0] / other[other > 0])), 1) if other.any() else 0

    def _is_another_formula(self, persistent: Array, own: Array, modelled: Array) -> bool:
        """Rounding falls anew on neighbouring inputs, or is slight and has no pattern."""
        spread = np.sqrt(np.maximum(own**2 - np.abs(persistent) ** 2, 0))
        error = np.asarray(persistent * self._unit)
        size, noise, scatter = (
            np.linalg.norm(x * self._unit) for x in (persistent, modelled, spread)
        )
        if self._counts["own"] < 2 or size <= max(_BEYOND_NOISE * noise, _PERSISTENT * scatter):
            return False
        truth = np.nan_to_num(self._truth.real, posinf=0, neginf=0)
        return not patterns.could_be_rounding(error.real, truth)
