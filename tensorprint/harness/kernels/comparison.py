"""Turning the judgement of a kernel's call into an ordinary comparison of tensors.

Each element's tolerance comes from its estimated rounding error, the noise. The comparison gives
the report its table and its map of wrong elements, and looks for causes as `compare` does.
"""

from __future__ import annotations

import numpy as np

from tensorprint.api.paired_tree import PairedTree
from tensorprint.comparison.bounds import PerElementTolerance
from tensorprint.comparison.options import CompareOptions, prepare
from tensorprint.comparison.rules import Tolerance
from tensorprint.harness.kernels.evaluation import Evaluation
from tensorprint.harness.kernels.scores import compute_element_tolerance, compute_errors
from tensorprint.reports.comparison.records import Record
from tensorprint.reports.harness.kernels.report import AGGREGATE_FAILURE, TOLERANCE_DESCRIPTION
from tensorprint.sources.base import ArraySource

_EXACT = CompareOptions(Tolerance(0, 0), equal_nan=True, check_dtype=False)
# An output can fail by its mean or its root mean square while every element passes. So that the
# report can still point at elements, a failing output lists those that are this many standard
# deviations off, and within this factor of the worst.
_MIN_LISTED_SIGMAS = 3
_LISTED_RANGE = 3


def compare_outputs(evaluation: Evaluation, *, diagnose: bool) -> Record:
    """Compare the kernel's outputs with the expected ones. If any shapes differ, show only those."""
    names = list(evaluation.scores) if evaluation.shapes_match else evaluation.failing_outputs
    actual = {name: evaluation.actual[name] for name in names if name in evaluation.actual}
    expected = {name: evaluation.expected[name] for name in names if name in evaluation.expected}
    tree = PairedTree.of(actual, expected, _EXACT)
    if evaluation.noise:
        for path, name in zip(tree.tensor_pairs, actual, strict=True):
            if name in evaluation.noise:
                options = _EXACT._replace(rule=_make_rule(evaluation, name))
                tree.tensor_pairs[path] = prepare(actual[name], expected[name], options)
    if len(evaluation.scores) == 1 and actual.keys() == expected.keys():
        # A single output is reported as a tensor, not as a tree with one leaf.
        (only_pair,) = tree.tensor_pairs.values()
        tree = PairedTree({None: only_pair})
    return tree.examine(diagnose=diagnose)


def _make_rule(evaluation: Evaluation, name: str) -> PerElementTolerance:
    """Return a rule that fails exactly when the evaluation of this float output does."""
    noise = evaluation.noise[name]
    tolerance = evaluation.slack * compute_element_tolerance(noise)
    global_failure = ""
    if name in evaluation.failing_outputs:
        error = np.abs(compute_errors(evaluation.actual[name], evaluation.expected[name]))
        worst_sigmas = float((error / noise.std).max())
        listed_sigmas = max(evaluation.slack * _MIN_LISTED_SIGMAS, worst_sigmas / _LISTED_RANGE)
        tolerance = np.minimum(tolerance, noise.std * listed_sigmas)
        if not (error > tolerance).any():
            global_failure = AGGREGATE_FAILURE
    bounds = ArraySource(np.asarray(tolerance))
    return PerElementTolerance(TOLERANCE_DESCRIPTION, bounds, global_failure)
