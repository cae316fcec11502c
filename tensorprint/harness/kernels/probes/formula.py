"""Errors that follow from the values: a smooth function of one input, or all to one side."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.formatting import numbers, text
from tensorprint.harness.kernels.scores import errors
from tensorprint.harness.kernels.subject import wide
from tensorprint.harness.kernels.trial import KernelTrial
from tensorprint.reports.kernels import Probed

_FEWEST = 64  # wrong elements, for a pattern among them to be no chance
_ONE_WAY = 0.99
# The correlation of neighbours' errors, in the order of an input's values; 0 for noise.
_SMOOTH = 0.8


def probe(trial: KernelTrial) -> Probed | None:
    output = trial.worst
    if output not in trial.noise or trial.ratio == math.inf:
        return None
    noise, truth = trial.noise[output], wide(trial.truth[output]).real
    error = errors(trial.actual[output], trial.truth[output], noise.format).real
    is_wrong = np.abs(error) > 2 * noise.own
    if is_wrong.sum() < _FEWEST:
        return None
    for name in (
        name for name in trial.subject.floats if trial.subject.tensors[name].shape == error.shape
    ):
        values = wide(trial.subject.tensors[name]).real[is_wrong]
        # Another input may multiply it, as a gradient does; that divides out of the relative error.
        for shown, kind in (
            (error[is_wrong], "error"),
            (np.nan_to_num(error / truth)[is_wrong], "relative error"),
        ):
            ranks = np.argsort(np.argsort(shown))[np.argsort(values)]
            if (
                np.unique(values).size >= _FEWEST
                and np.corrcoef(ranks[1:], ranks[:-1])[0, 1] > _SMOOTH
            ):
                peak = np.abs(error[is_wrong]).argmax()
                size, place = (
                    numbers.significant(float(each[peak]), 2) for each in (error[is_wrong], values)
                )
                return Probed(
                    "formula",
                    f"the {kind} is a function of {name}'s value, and the error reaches"
                    f" {size} near {name} = {place}."
                    " It computes another function than the reference, or an approximation of it.",
                    (name,),
                    facts={"output": output},
                )
    sides = {
        "toward zero": error * truth < 0,
        "away from zero": error * truth > 0,
        "too low": error < 0,
        "too high": error > 0,
    }
    for side, holds in (
        sides.items() if (truth[is_wrong] < 0).any() and (truth[is_wrong] > 0).any() else ()
    ):
        if holds[is_wrong].mean() > _ONE_WAY:
            count = text.counted(int(holds[is_wrong].sum()), "error")
            return Probed(
                "biased",
                f"the errors go one way: {count} of {text.count(int(is_wrong.sum()))} are {side}.",
                facts={"side": side},
            )
    return None
