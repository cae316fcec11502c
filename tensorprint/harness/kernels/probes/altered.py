"""Whether the reference, on inputs that are altered in some usual way, gives the kernel's output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.diagnosis.evidence import NEARLY_ALL
from tensorprint.dtypes import Array
from tensorprint.harness.kernels.noise import Noise, spacing
from tensorprint.harness.kernels.probes.alterations import Alteration, rounded, usual
from tensorprint.harness.kernels.probes.parts import factor_text
from tensorprint.harness.kernels.scores import errors, scored
from tensorprint.harness.kernels.subject import CannotRunError, Values, wide
from tensorprint.harness.kernels.trial import KernelTrial, differing
from tensorprint.reports.kernels import Probed

_FIT_STEPS, _FIRST_STEP = 6, 0.01
# The share of the error that a fit's first step must take away, to be worth more calls.
_PROMISING = 0.5
_WIDE_ULPS = 8  # A float32 result has been through several roundings; a narrow one through its own.
_LEFT_OVER = 0.4  # of the error may remain once an alteration has explained it
_FEWEST_TELLING = 16  # elements that truncation and rounding would store differently


def probe(trial: KernelTrial) -> Probed | None:
    found = _first_that_reproduces(trial, usual(trial.subject))
    # A factor on the output is the same as one on any input that it is linear in, and blames none.
    return found or (
        None if _is_output_scaled(trial) else _first_that_reproduces(trial, _fitted(trial))
    )


def _is_output_scaled(trial: KernelTrial) -> bool:
    before = _residual(trial, trial.truth)
    slope = before - _residual(trial, {name: wide(x) * 2 for name, x in trial.truth.items()})
    rest = before - slope * (slope @ before) / (slope @ slope)
    return bool(
        np.linalg.norm(np.maximum(np.abs(rest) - 1, 0))
        < _LEFT_OVER / 4 * _distance(trial, trial.truth)
    )


def rounding(trial: KernelTrial) -> Probed | None:
    """The alterations that are a matter of precision. They take few calls, so the verdict uses them."""
    if trial.worst in trial.noise and (store := _store(trial, trial.worst)):
        return store
    found = _first_that_reproduces(trial, rounded(trial.subject))
    # A rounded index is a wrong one.
    return found and found._replace(is_rounding=set(found.inputs) <= set(trial.subject.floats))


def _store(trial: KernelTrial, name: str) -> Probed | None:
    """If the result is right until it is stored."""
    fmt, own = trial.noise[name].format, dtypes.info(trial.actual[name].dtype)
    actual, truth = (np.atleast_1d(wide(side[name]).real) for side in (trial.actual, trial.truth))
    if fmt.bits < 32 and _store_truncates(
        actual, fmt.rounded(truth, truncate=True), fmt.rounded(truth)
    ):
        statement = "its store truncates: its output is the reference's result, cut toward zero."
        return Probed("altered", statement, facts={"how": "truncated store"}, is_rounding=True)
    if (
        own.format
        and own.format.epsilon > fmt.epsilon
        and np.mean(actual == own.format.rounded(truth)) > NEARLY_ALL
    ):
        statement = f"it gives the reference's result, rounded to {own.name}."
        return Probed("altered", statement, facts={"how": "narrow store"}, is_rounding=True)
    return None


def _store_truncates(actual: Array, cut: Array, nearest: Array) -> bool:
    telling = cut != nearest
    return bool(
        telling.sum() >= _FEWEST_TELLING
        and np.mean(actual[telling] == cut[telling]) > NEARLY_ALL
        and np.mean(actual == cut) > NEARLY_ALL
    )


def reproduces(trial: KernelTrial, changes: Values) -> bool:
    """Whether the reference then gives the kernel's output, to within rounding and far better than before."""
    other = _reference(trial, changes)
    if other is None or _distance(trial, other) >= _LEFT_OVER * _distance(trial, trial.truth):
        return False
    noise = {name: _widened(each, trial.actual[name]) for name, each in trial.noise.items()}
    are_exact = (
        not differing(x, other[name]).any() for name, x in trial.actual.items() if name not in noise
    )
    are_finite_alike = (
        (np.isfinite(wide(trial.actual[n])) == np.isfinite(wide(other[n]))).all() for n in noise
    )
    scores = (scored(trial.actual[name], other[name], each).ratio for name, each in noise.items())
    return all(are_exact) and all(are_finite_alike) and max(scores, default=0) <= 1


def _widened(noise: Noise, actual: Array) -> Noise:
    """It was measured on the unaltered result, whose large values lie elsewhere."""
    own = spacing(np.nan_to_num(wide(actual)), noise.format) * (
        1 if noise.format.bits < 32 else _WIDE_ULPS
    )
    noise = noise._replace(
        typical=np.maximum(np.maximum(noise.typical, own / 2), np.median(noise.typical))
    )
    return noise._replace(own=noise.typical)


def _reference(trial: KernelTrial, changes: Values) -> Values | None:
    """With its results cut to the kernel's shapes, if padding has grown them."""
    try:
        other = trial.subject.reference(changes)
    except CannotRunError:
        return None
    if other.keys() != trial.actual.keys() or any(
        other[n].ndim != x.ndim for n, x in trial.actual.items()
    ):
        return None
    cut = {
        name: nditer.part_of(other[name], nditer.whole(x.shape)) for name, x in trial.actual.items()
    }
    return cut if all(cut[name].shape == x.shape for name, x in trial.actual.items()) else None


def _residual(trial: KernelTrial, other: Values) -> Array:
    """In units of the noise; for an exact output, 1 where it differs."""
    parts = []
    for name, actual in trial.actual.items():
        if noise := trial.noise.get(name):
            error = np.nan_to_num(errors(actual, other[name], noise.format).real, posinf=1e30)
            parts.append(error / np.maximum(noise.typical, np.median(noise.typical)))
        else:
            parts.append(differing(actual, other[name]))
    return np.clip(np.concatenate(parts, axis=None, dtype=float), -1e100, 1e100)


def _distance(trial: KernelTrial, other: Values) -> float:
    """How far the errors go beyond the noise."""
    return float(np.linalg.norm(np.maximum(np.abs(_residual(trial, other)) - 1, 0)))


def _first_that_reproduces(trial: KernelTrial, alterations: Iterable[Alteration]) -> Probed | None:
    for words, how, changes in alterations:
        if reproduces(trial, changes):
            return Probed(
                "altered",
                f"it gives the reference's output for {words}.",
                tuple(changes),
                facts={"how": how},
            )
    return None


def _fitted(trial: KernelTrial) -> Iterator[Alteration]:
    """A factor on each input, by the secant method."""
    subject = trial.subject
    lengths = [length for values in subject.tensors.values() for length in values.shape]
    scalars: Values = {
        name: value for name, value in subject.given.items() if type(value) is float and value
    }
    for name, values in {
        **scalars,
        **{name: wide(subject.tensors[name]) for name in subject.floats},
    }.items():
        factors, residuals = [1.0, 1 + _FIRST_STEP], [_residual(trial, trial.truth)]
        for step in range(_FIT_STEPS):
            if (other := _reference(trial, {name: values * factors[-1]})) is None:
                break
            residuals.append(_residual(trial, other))
            slope = residuals[-2] - residuals[-1]
            if not slope.any() or (
                step == 2
                and residuals[-1] @ residuals[-1] > _PROMISING * (residuals[0] @ residuals[0])
            ):
                break
            factors.append(
                factors[-1]
                + (factors[-1] - factors[-2]) * float(slope @ residuals[-1] / (slope @ slope))
            )
            if step and abs(factors[-1] - factors[-2]) < _FIRST_STEP * abs(factors[-1] - 1) / 10:
                words = f"{name} times {factor_text(factors[-1], lengths, _FIRST_STEP)}"
                yield Alteration(words, "scaled", {name: values * factors[-1]})
                break
