"""Whether the reference, on inputs that are altered in some usual way, gives the kernel's output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.diagnosis.thresholds import NEARLY_ALL
from tensorprint.dtypes import Array
from tensorprint.harness.kernels.noise import Noise, spacing
from tensorprint.harness.kernels.probes import mutations
from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.probes.mutations import Mutation
from tensorprint.harness.kernels.probes.parts import factor_text
from tensorprint.harness.kernels.scores import errors, score
from tensorprint.harness.kernels.under_test import CannotRunError, Values
from tensorprint.harness.tensors import differing, to_float64
from tensorprint.reports.harness.kernels import Finding

_FIT_STEPS, _FIRST_STEP = 6, 0.01
# The share of the error that a fit's first step must take away, to be worth more calls.
_PROMISING = 0.5
_WIDE_ULPS = 8  # A float32 result has been through several roundings; a narrow one through its own.
_LEFT_OVER = 0.4  # of the error may remain once a mutation has explained it
_LEAST_BITS, _BITS_OF_AN_INTEGER = 16, 2  # of error that a mutation must explain
_FEWEST_TELLING = 16  # elements that truncation and rounding would store differently


def probe(output: FailingOutput) -> Finding | None:
    return _first_that_reproduces(output, mutations.usual(output.under_test))


def probe_factors(output: FailingOutput) -> Finding | None:
    """One free number can fit an error that has another cause, so this is told as a fit."""
    # A factor on the output is the same as one on any input that it is linear in, and blames none.
    if output.noise is None or _is_output_scaled(output):
        return None
    finding = _first_that_reproduces(output, _fitted(output))
    return finding and finding._replace(
        statement=finding.statement + " That factor was fitted, and may stand for another cause.",
        facts={**finding.facts, "fitted": True},
    )


def probe_rounding(output: FailingOutput) -> Finding | None:
    """The mutations that are a matter of precision. They take few calls, so the verdict uses them."""
    if output.noise is not None and (store := _store(output, output.noise)):
        return store
    finding = _first_that_reproduces(output, mutations.rounded(output.under_test))
    # A rounded index is a wrong one.
    return finding and finding._replace(
        is_rounding=set(finding.inputs) <= set(output.under_test.floats)
    )


def _is_output_scaled(output: FailingOutput) -> bool:
    before = _residual(output, output.truth)
    slope = before - _residual(output, to_float64(output.truth) * 2)
    rest = before - slope * (slope @ before) / (slope @ slope)
    beyond_noise = np.linalg.norm(np.maximum(np.abs(rest) - 1, 0))
    return bool(beyond_noise < _LEFT_OVER / 4 * _distance(output, output.truth))


def _store(output: FailingOutput, noise: Noise) -> Finding | None:
    """If the result is right until it is stored."""
    fmt, own = noise.format, dtypes.info(output.actual.dtype)
    actual, truth = (np.atleast_1d(to_float64(x).real) for x in (output.actual, output.truth))
    if output.broken.any():
        return None
    if fmt.bits < 32 and _store_truncates(
        actual, fmt.rounded(truth, truncate=True), fmt.rounded(truth)
    ):
        statement = f"its store truncates: its {output.title} is the reference's, cut toward zero."
        return Finding("altered", statement, facts={"how": "truncated store"}, is_rounding=True)
    for name in dict.fromkeys([own.name, "bfloat16", "float16"]):
        narrow = dtypes.FLOAT_FORMATS.get(name)
        if narrow and narrow.epsilon > fmt.epsilon and _is_rounded_to(narrow, actual, truth):
            statement = f"it gives the reference's {output.title}, rounded to {name}."
            return Finding("altered", statement, facts={"how": "narrow store"}, is_rounding=True)
    return None


def _is_rounded_to(fmt: dtypes.FloatFormat, actual: Array, truth: Array) -> bool:
    rounded = fmt.rounded(truth)
    telling = rounded != truth
    is_near = np.abs(actual - truth) <= spacing(truth, fmt)
    return bool(
        telling.any() and is_near.all() and np.mean((actual == rounded)[telling]) > NEARLY_ALL
    )


def _store_truncates(actual: Array, cut: Array, nearest: Array) -> bool:
    telling = cut != nearest
    return bool(
        telling.sum() >= _FEWEST_TELLING
        and np.mean(actual[telling] == cut[telling]) > NEARLY_ALL
        and np.mean(actual == cut) > NEARLY_ALL
    )


def reproduces(output: FailingOutput, changes: Values) -> bool:
    """Whether the reference then gives the kernel's output, to within rounding and far better than before.

    Only finite elements count toward that: many a mutation gives NaN.
    """
    other = _reference(output, changes)
    if other is None or _distance(output, other) >= _LEFT_OVER * _distance(output, output.truth):
        return False
    if output.noise is None:
        return not differing(output.actual, other).any()
    is_finite_alike = np.isfinite(to_float64(output.actual)) == np.isfinite(to_float64(other))
    return (
        bool(is_finite_alike.all())
        and score(output.actual, other, _widened(output.noise, output.actual)).ratio <= 1
    )


def _widened(noise: Noise, actual: Array) -> Noise:
    """It was measured on the unaltered result, whose large values lie elsewhere."""
    ulps = 1 if noise.format.bits < 32 else _WIDE_ULPS
    own = ulps * spacing(np.nan_to_num(to_float64(actual)), noise.format)
    typical = np.maximum(np.maximum(noise.typical, own / 2), np.median(noise.typical))
    return noise._replace(typical=typical, unpooled=typical)


def _reference(output: FailingOutput, changes: Values) -> Array | None:
    """With its result cut to the kernel's shape, if padding has grown it."""
    try:
        other = output.under_test.run_wide(changes).get(output.name)
    except CannotRunError:
        return None
    if other is None or other.ndim != output.actual.ndim:
        return None
    cut = nditer.part_of(other, nditer.whole(output.actual.shape))
    return cut if cut.shape == output.actual.shape else None


def _residual(output: FailingOutput, other: Array) -> Array:
    """In units of the noise, where the kernel's output is finite; for an exact output, 1 or 0."""
    if output.noise is None:
        return differing(output.actual, other).reshape(-1).astype(float)
    error = np.nan_to_num(errors(output.actual, other).real, posinf=1e30)
    scaled = error / np.maximum(output.noise.typical, np.median(output.noise.typical))
    return np.asarray(
        np.clip(np.asarray(scaled)[np.isfinite(to_float64(output.actual))], -1e100, 1e100)
    )


def _distance(output: FailingOutput, other: Array) -> float:
    """How far the errors go beyond the noise."""
    residual = np.abs(_residual(output, other))
    return float(np.linalg.norm(residual if output.noise is None else np.maximum(residual - 1, 0)))


def _first_that_reproduces(output: FailingOutput, candidates: Iterable[Mutation]) -> Finding | None:
    # Of a hundred mutations, one may well hit a single number by chance.
    residual = np.abs(_residual(output, output.truth))
    bits = (
        residual.sum() * _BITS_OF_AN_INTEGER
        if output.noise is None
        else np.log2(np.maximum(residual, 1)).sum()
    )
    if bits < _LEAST_BITS:
        return None
    for words, how, changes in candidates:
        if reproduces(output, changes):
            statement = f"it gives the reference's {output.title} for {words}."
            return Finding("altered", statement, tuple(changes), facts={"how": how})
    return None


def _fitted(output: FailingOutput) -> Iterator[Mutation]:
    """A factor on each input, by the secant method."""
    under_test = output.under_test
    lengths = [length for values in under_test.tensors.values() for length in values.shape]
    inputs: Values = {name: x for name, x in under_test.given.items() if type(x) is float and x}
    inputs |= {name: to_float64(under_test.tensors[name]) for name in under_test.floats}
    for name, values in inputs.items():
        factors, residuals = [1.0, 1 + _FIRST_STEP], [_residual(output, output.truth)]
        for step in range(_FIT_STEPS):
            if (other := _reference(output, {name: values * factors[-1]})) is None:
                break
            residuals.append(_residual(output, other))
            slope = residuals[-2] - residuals[-1]
            is_hopeless = residuals[-1] @ residuals[-1] > _PROMISING * (residuals[0] @ residuals[0])
            if not slope.any() or (step == 2 and is_hopeless):
                break
            change = (factors[-1] - factors[-2]) * float(slope @ residuals[-1] / (slope @ slope))
            factors.append(factors[-1] + change)
            if step and abs(change) < _FIRST_STEP * abs(factors[-1] - 1) / 10:
                words = f"{name} times {factor_text(factors[-1], lengths, _FIRST_STEP)}"
                yield Mutation(words, "scaled", {name: values * factors[-1]})
                break
