"""Errors that follow from the values: a smooth function of one input, or all to one side."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.formatting import numbers, text
from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.scores import errors
from tensorprint.harness.tensors import to_float64
from tensorprint.reports.harness.kernels import Finding

_FEWEST = 64  # wrong elements, for a pattern among them to be no chance
_ONE_WAY = 0.99
# The correlation of neighbours' errors, in the order of an input's values; 0 for noise.
_SMOOTH = 0.8


def probe(output: FailingOutput) -> Finding | None:
    noise, under_test = output.noise, output.under_test
    if noise is None or output.ratio == math.inf:
        return None
    truth, error = to_float64(output.truth).real, errors(output.actual, output.truth).real
    is_wrong = np.abs(error) > 2 * noise.unpooled
    if is_wrong.sum() < _FEWEST:
        return None
    for name in (
        name for name in under_test.floats if under_test.tensors[name].shape == error.shape
    ):
        values = to_float64(under_test.tensors[name]).real[is_wrong]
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
                return Finding(
                    "formula",
                    f"the {kind} is a function of {name}'s value, and the error reaches"
                    f" {size} near {name} = {place}."
                    f" So it computes another function of {name} than the reference does.",
                    (name,),
                    facts={"output": output.name},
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
            return Finding(
                "biased",
                f"the errors go one way: {count} of {text.count(int(is_wrong.sum()))} are {side}.",
                facts={"side": side},
            )
    return None
