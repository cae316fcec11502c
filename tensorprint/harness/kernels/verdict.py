"""From a trial to its verdict, and to a comparison in which the noise is the rule."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.api.examining import Prepared
from tensorprint.comparison.bounds import WithinBounds
from tensorprint.comparison.criteria import Criteria, prepare
from tensorprint.comparison.rules import Tolerance
from tensorprint.dtypes import Array
from tensorprint.harness.kernels.scores import element_allowance, errors
from tensorprint.harness.kernels.subject import wide
from tensorprint.harness.kernels.trial import KernelTrial
from tensorprint.reports.records import Record
from tensorprint.sources.base import ArraySource

NEAR_MISS = 2  # times the allowance: a correct kernel that rounds more than we model lands here
_COARSEST = 0.03  # relative error. No step in 16 bits leaves more, nor a long 16-bit sum.
_MOST_IN_16_BITS = 20  # times the allowance: a 16-bit sum of ten thousand terms stays below
_LUMPY = 12  # times their root mean square may the largest of errors be that come from rounding
_WIDESPREAD = 0.25  # of the elements must err by more than the noise
_SYSTEMATIC = 0.7  # of the error's energy is more than rounding puts into a factor or an offset
_LEAST_ROW = 16  # elements, for a fit to each row to mean anything
_LISTED_FROM = 3  # standard deviations. A slight failure would else have no element to point to.


def looks_like_rounding(trial: KernelTrial) -> bool:
    return all(
        scores.ratio <= NEAR_MISS or _is_noise(trial, name) for name, scores in trial.scores.items()
    )


def _is_noise(trial: KernelTrial, name: str) -> bool:
    if trial.scores[name].ratio == math.inf or (
        trial.noise[name].format.bits < 32 and trial.scores[name].ratio > _MOST_IN_16_BITS
    ):
        return False
    noise, truth = (
        trial.noise[name],
        np.nan_to_num(wide(trial.truth[name]).real, posinf=0, neginf=0),
    )
    error = errors(trial.actual[name], trial.truth[name], noise.format).real
    live = (error != 0) | (truth != 0)
    # Rounding inside errs by a share of the terms, however small the element that they leave.
    z = np.abs(error / np.maximum(noise.typical, np.median(noise.typical[live])))[live]
    is_even = z.max() <= _LUMPY * np.sqrt(np.mean(z**2)) and np.mean(z > 1 / 2) >= _WIDESPREAD
    is_small = np.linalg.norm(error) <= _COARSEST * np.linalg.norm(truth)
    return bool(
        is_even
        and is_small
        and not _is_systematic(error, truth)
        and not _follows_the_value(error, truth)
    )


def _is_systematic(error: Array, truth: Array) -> bool:
    """Whether one factor and offset, or one for each row, account for most of it."""
    width = error.shape[-1] if error.ndim > 1 and error.shape[-1] >= _LEAST_ROW else error.size
    error, truth = error.reshape(-1, width), truth.reshape(-1, width)
    centred = truth - truth.mean(1, keepdims=True)
    along = (
        np.nan_to_num((error * centred).sum(1) ** 2 / (centred**2).sum(1))
        + error.sum(1) ** 2 / width
    )
    return bool(width >= _LEAST_ROW / 2 and along.sum() > _SYSTEMATIC * (error**2).sum())


def _follows_the_value(error: Array, truth: Array) -> bool:
    """As that of another formula does: elements of like value err alike."""
    ordered = error.reshape(-1)[np.argsort(truth, axis=None)]
    return bool(
        ordered.size >= _LEAST_ROW**2
        and ordered[1:] @ ordered[:-1] > _SYSTEMATIC * (ordered @ ordered)
    )


def compared(trial: KernelTrial, slack: float, *, diagnose: bool) -> Record:
    exact = Criteria(Tolerance(0, 0), equal_nan=True, check_dtype=False)
    judged = [name for name, scores in trial.scores.items() if trial.is_alike or scores.ratio]
    actuals, truths = (
        {name: side[name] for name in judged if name in side}
        for side in (trial.actual, trial.truth)
    )
    prepared = Prepared.of(actuals, truths, exact)
    for path, name in zip(prepared.matchups, trial.actual, strict=True) if trial.noise else ():
        if (noise := trial.noise.get(name)) is None:
            continue
        actual, truth, scores = trial.actual[name], trial.truth[name], trial.scores[name]
        error, bounds = (
            np.abs(errors(actual, truth, noise.format)),
            slack * element_allowance(noise),
        )
        if scores.ratio > slack:
            bounds = np.minimum(
                bounds,
                noise.typical
                * max(slack * _LISTED_FROM, float((error / noise.typical).max()) / _LISTED_FROM),
            )
        is_hidden = scores.ratio > slack and not (error > bounds).any()
        rule = WithinBounds(
            "what rounding explains",
            ArraySource(np.asarray(bounds)),
            "together the errors are beyond rounding" * is_hidden,
        )
        if not np.isfinite(wide(actual)).all():  # An overflow that is right is no mismatch.
            truth = np.where(
                (error == 0) & np.isfinite(wide(truth)) & ~np.isfinite(wide(actual)),
                wide(actual),
                wide(truth),
            )
        prepared.matchups[path] = prepare(actual, truth, exact._replace(rule=rule))
    if list(trial.actual) == list(trial.truth) == ["out"]:
        prepared = Prepared({None: prepared.matchups["out"]})
    return prepared.examined(diagnose=diagnose)
