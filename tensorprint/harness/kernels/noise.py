"""How far rounding alone moves each element of a reference's result."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.harness.kernels.subject import CannotRunError, Subject, Values, wide

ROUNDS = 6  # of four calls each. Twelve draws give an element's noise to within a fifth.
_UNIFORM = 12**-0.5  # the standard deviation of a rounding, in ulp
_STEP = 0.5**0.5  # and that of a move by one ulp, half of the time
_WORKING = dtypes.FLOAT_FORMATS["float32"]  # what kernels compute and sum in
_BFLOAT16 = dtypes.FLOAT_FORMATS["bfloat16"]
_MOST_GROWTH = 64  # No kernel sums more than about 2^14 terms serially.
# An element may be what is left of terms as large as the others: these quantiles stand for a small and
# a large one, and count for no more than this far apart.
_QUANTILES, _MOST_SPREAD = (0.25, 0.9), 256
_JUMP = 1000  # times the move the other way, and the least noise: a step, and no slope
_MOST_TIES = 0.02  # of the elements. Inputs that are drawn at random, even in 16 bits, have fewer.
_SAMPLE = 4096
_LEAST_POOL = 16  # elements, for their median to mean anything
_UNEVEN = 16  # times smaller than the others is a row or a column that is small by design


class Noise(NamedTuple):
    """Of one output. `typical` is a standard deviation; `peak` holds the jumps of ties and thresholds."""

    typical: Array
    peak: Array
    format: FloatFormat
    own: Array  # `typical` before it was raised to that of the other elements


def estimate(
    subject: Subject,
    truth: Values,
    formats: Mapping[str, FloatFormat],
    base: Values,
    seed: int,
    rounds: int = ROUNDS,
) -> dict[str, Noise]:
    """For the outputs in `formats`, where `base` holds the inputs that are not the subject's own."""
    inputs = {name: base.get(name, subject.tensors[name]) for name in subject.floats}
    longest = max((n for x in subject.tensors.values() for n in x.shape), default=1)
    tallies = {name: _Tally(wide(truth[name]), fmt, longest) for name, fmt in formats.items()}
    finest = min(
        formats.values(), key=lambda fmt: fmt.epsilon if fmt.bits >= 16 else 1, default=_BFLOAT16
    )
    random = np.random.default_rng([seed, 1])

    def tally(kind: str, moved: Values, origin: Values, scale: float = 1) -> None:
        for name, each in tallies.items():
            if name in moved and moved[name].shape == each.truth.shape:
                each.add(kind, wide(moved[name]) - wide(origin[name]), scale)

    for nth in range(rounds):
        with suppress(CannotRunError):  # It may check that its inputs are sorted, or sum to 1.
            stepped = base | {name: _stepped(x, random) for name, x in inputs.items() if nth}
            exact = subject.reference(stepped) if nth else truth
            tally("own", subject.reference(stepped, "stored"), exact)
            if nth:
                tally("step", exact, truth, _UNIFORM / _STEP)
        draw = random.integers(2**63)
        both = []
        for sign in (1, -1):  # Of the two, one crosses any tie.
            with suppress(CannotRunError):
                again = np.random.default_rng(draw)
                nudged = {name: jittered(x, sign, again, finest) for name, x in inputs.items()}
                both.append(subject.reference(base | nudged, "rounding"))
                tally("jitter", both[-1], truth)
        for name, each in tallies.items():
            each.mark_jumps([side[name] for side in both if name in side])
    is_even = all(map(_has_even_rows, inputs.values()))
    stored = (dtypes.info(x.dtype).format for x in inputs.values())
    coarsest = max(
        (fmt.epsilon for fmt in stored if fmt and fmt.bits >= 16), default=finest.epsilon
    )
    return {name: each.noise(coarsest, is_even) for name, each in tallies.items()}


def are_rare(ties: Array) -> bool:
    return bool(np.count_nonzero(ties) <= max(_MOST_TIES * ties.size, 1))


def _has_even_rows(values: Array) -> bool:
    sizes = np.abs(np.nan_to_num(wide(values), posinf=0, neginf=0))
    if sizes.ndim < 2 or min(sizes.shape[-1], sizes.size // sizes.shape[-1]) < _LEAST_POOL // 2:
        return True
    rows = sizes.reshape(-1, sizes.shape[-1])
    means = [each[each > 0] for each in (rows.mean(0), rows.mean(1))]
    return all(not each.size or np.median(each) <= _UNEVEN * each.min() for each in means)


def _format_of(values: Array, in_place_of_8_bits: FloatFormat) -> FloatFormat:
    """An 8-bit input is an exact code: no kernel rounds that coarsely inside."""
    fmt = dtypes.info(values.dtype).format
    return (
        fmt
        if fmt and fmt.bits >= 16
        else in_place_of_8_bits
        if in_place_of_8_bits.bits >= 16
        else _BFLOAT16
    )


def jittered(
    values: Array, sign: int, random: np.random.Generator, fmt: FloatFormat, *, own: bool = True
) -> Array:
    """Moved by up to half an ulp, as if each had just been rounded. Zeros and infinities stay."""
    return _moved(values, sign / 2, random, _format_of(values, fmt) if own else fmt)


def _stepped(values: Array, random: np.random.Generator) -> Array:
    """Neighbours in their own type, on which the reference's roundings fall anew."""
    fmt = dtypes.info(values.dtype).format
    if fmt is None or fmt.bits < 16:
        return values
    moved = _moved(values, 1, random, fmt).astype(values.dtype)
    return np.where(np.isfinite(dtypes.widen(moved)), moved, values)


def _moved(values: Array, ulps: float, random: np.random.Generator, fmt: FloatFormat) -> Array:
    exact = wide(values)
    moves: Any = random.random(exact.shape)
    moves -= 0.5
    moves *= np.where((exact != 0) & np.isfinite(exact), spacing(exact, fmt), 0)
    return np.asarray(exact + 2 * ulps * moves)


def spacing(values: Array, fmt: FloatFormat) -> Array:
    return fmt.spacing(np.atleast_1d(np.abs(values)).astype(np.float64, copy=False)).reshape(
        values.shape
    )


class _Tally:
    """The draws of one output, in units of its least noise, so that no square overflows."""

    def __init__(self, truth: Array, fmt: FloatFormat, longest: int) -> None:
        self.truth, self._format = truth, fmt
        self._working = min(fmt, _WORKING, key=lambda each: each.epsilon)
        # A serial sum of n terms errs about sqrt(n) / 2 times as much as rounding its terms or its result.
        self._growth = min(max(math.sqrt(longest) / 2, 4), _MOST_GROWTH)
        sizes = np.where(np.isfinite(truth), np.abs(truth), 0)
        sample = sizes.reshape(-1)[nditer.scattered(sizes.size, _SAMPLE)]
        # Told apart coarsely, so that a mask's -1e9 counts once.
        sample = np.unique(_BFLOAT16.rounded(sample[sample > 0]))
        small, large = np.quantile(sample, _QUANTILES, method="lower") if sample.size else (0, 0)
        cancelled = max(small, min(large, small * _MOST_SPREAD) / self._growth)
        summed = self._growth * spacing(np.maximum(sizes, cancelled), self._working)
        self._unit: Any = np.maximum(_UNIFORM * np.maximum(spacing(sizes, fmt), summed), 5e-324)
        self._large_ulp = float(spacing(np.array(cancelled * self._growth), fmt))
        self._squares: dict[str, Array] = {}
        self._counts: Counter[str] = Counter()
        self._peak = np.zeros(truth.shape)
        self._jumps = np.zeros(truth.shape, bool)

    def add(self, kind: str, move: Array, scale: float) -> None:
        size = np.nan_to_num(np.abs(move) / self._unit, nan=0, posinf=0)
        self._peak = np.maximum(self._peak, size)
        square: Any = np.minimum(size * scale, 1e100) ** 2
        self._squares[kind] = self._squares.get(kind, 0) + square
        self._counts[kind] += 1

    def mark_jumps(self, opposite: Sequence[Array]) -> None:
        """A smooth function moves about as far for a nudge one way as for the other."""
        if [each.shape for each in opposite] == [self.truth.shape] * 2:
            up, down = (np.abs(wide(each) - self.truth) for each in opposite)
            self._jumps |= np.maximum(up, down) > _JUMP * np.maximum(
                np.minimum(up, down), self._unit
            )

    def noise(self, input_epsilon: float, is_even: bool) -> Noise:
        typical: Any = np.ones(self.truth.shape)
        # The inputs' jitter stands for the rounding of the terms of a sum, which is in the working type.
        summed = max(self._growth * self._working.epsilon / input_epsilon, 1)
        # A jump does not grow with a sum. And where many inputs lie right on a step, they were put there.
        is_designed = summed > 1 and not are_rare(self._jumps)
        growth = np.where(self._jumps, 0 if is_designed else 1, summed)
        for kind, squares in self._squares.items():
            spread = np.sqrt(squares / self._counts[kind])
            typical = np.maximum(typical, spread * (1 if kind == "own" else growth))
        if self._format.bits >= 32 and "own" in self._squares and typical.size:
            # A rounded constant errs alike in every draw, and by luck spares some elements.
            own = np.quantile(self._squares["own"], _QUANTILES[1]) / self._counts["own"]
            typical = np.maximum(typical, math.sqrt(own))
        own = np.asarray(typical * self._unit)
        # Terms that cancel exactly in the reference's formula need not in the kernel's. What is left then
        # errs as much as the other elements do, unless it is small because its inputs are.
        live = own[np.isfinite(self.truth) & (self.truth != 0)]
        live = live[nditer.scattered(live.size, _SAMPLE)]
        usual = (
            min(np.median(live), self._large_ulp * (self._growth if self._format.bits >= 32 else 1))
            if live.size >= _LEAST_POOL
            else 0
        )
        pooled = np.where(is_even | (self.truth == 0), np.maximum(own, usual), own)
        return Noise(pooled, self._peak * self._unit * (growth > 0), self._format, own)
