"""Whether a failure looks like rounding, and a comparison in which the noise is the rule."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.api.paired_tree import PairedTree
from tensorprint.comparison.bounds import PerElementTolerance
from tensorprint.comparison.options import CompareOptions, prepare
from tensorprint.comparison.rules import Tolerance
from tensorprint.harness.kernels import patterns
from tensorprint.harness.kernels.scores import element_allowance, errors
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.tensors import to_float64
from tensorprint.reports.comparison.records import Record
from tensorprint.sources.base import ArraySource

NEAR_MISS = 2  # times the allowance: a correct kernel that rounds more than we model lands here
_MOST_IN_16_BITS = 20  # times the allowance: a 16-bit sum of ten thousand terms stays below
_LUMPY = 12  # times their root mean square may the largest of errors be that come from rounding
_WIDESPREAD = 0.25  # of the elements must err by more than the noise
_LISTED_FROM = 3  # standard deviations. A slight failure would else have no element to point to.


def looks_like_rounding(trial: Trial) -> bool:
    return all(
        scores.ratio <= NEAR_MISS or _is_noise(trial, name) for name, scores in trial.scores.items()
    )


def _is_noise(trial: Trial, name: str) -> bool:
    ratio = trial.scores[name].ratio
    if ratio == math.inf or (trial.noise[name].format.bits < 32 and ratio > _MOST_IN_16_BITS):
        return False
    noise = trial.noise[name]
    truth = np.nan_to_num(to_float64(trial.truth[name]).real, posinf=0, neginf=0)
    error = errors(trial.actual[name], trial.truth[name]).real
    live = (error != 0) | noise.computed
    # Rounding inside errs by a share of the terms, however small the element that they leave.
    z = np.abs(error / np.maximum(noise.typical, np.median(noise.typical[live])))[live]
    is_even = z.max() <= _LUMPY * np.sqrt(np.mean(z**2)) and np.mean(z > 1 / 2) >= _WIDESPREAD
    return bool(is_even and patterns.could_be_rounding(error, np.where(live, truth, 0)))


def compare_outputs(trial: Trial, *, diagnose: bool) -> Record:
    exact = CompareOptions(Tolerance(0, 0), equal_nan=True, check_dtype=False)
    judged = [name for name, scores in trial.scores.items() if trial.is_alike or scores.ratio]
    actuals, truths = (
        {name: side[name] for name in judged if name in side}
        for side in (trial.actual, trial.truth)
    )
    prepared = PairedTree.of(actuals, truths, exact)
    for path, name in zip(prepared.tensor_pairs, trial.actual, strict=True) if trial.noise else ():
        if name in trial.noise:
            compare_options = exact._replace(rule=_rule(trial, name))
            prepared.tensor_pairs[path] = prepare(
                trial.actual[name], trial.truth[name], compare_options
            )
    if len(trial.scores) == 1 and actuals.keys() == truths.keys():
        prepared = PairedTree({None: next(iter(prepared.tensor_pairs.values()))})
    return prepared.examined(diagnose=diagnose)


def _rule(trial: Trial, name: str) -> PerElementTolerance:
    noise, error = trial.noise[name], np.abs(errors(trial.actual[name], trial.truth[name]))
    bounds, breach = trial.slack * element_allowance(noise), ""
    if name in trial.failing:
        largest = float((error / noise.typical).max())
        listed_from = max(trial.slack * _LISTED_FROM, largest / _LISTED_FROM)
        bounds = np.minimum(bounds, noise.typical * listed_from)
        if not (error > bounds).any():
            breach = "together the errors are beyond rounding"
    return PerElementTolerance("what rounding explains", ArraySource(np.asarray(bounds)), breach)
