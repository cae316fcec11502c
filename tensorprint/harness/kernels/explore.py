"""Looking for inputs on which a kernel fails, once it has passed on the given ones.

A variant is a copy of the inputs with one change. Its family says what was changed: "sizes",
"layouts" or "values". An error ratio is an error divided by its tolerance.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import to_float64
from tensorprint.harness.kernels import variants
from tensorprint.harness.kernels.baseline import Baseline
from tensorprint.harness.kernels.budget import OutOfBudgetError
from tensorprint.harness.kernels.evaluation import Evaluation, evaluate_cheaply
from tensorprint.harness.kernels.patterns import MAX_ROUNDING_ERROR
from tensorprint.harness.kernels.scores import compute_errors
from tensorprint.harness.kernels.sizes import SizeChoices, Sizes
from tensorprint.harness.kernels.under_test import CannotRunError, KernelUnderTest
from tensorprint.harness.kernels.variants import Variant
from tensorprint.reports.harness.kernels.run import ExploreCounts
from tensorprint.reports.harness.kernels.variants import Family, ValuePattern

# A variant fails only above this error ratio. Among a hundred, a correct kernel may have a near miss.
_MIN_FAILING_RATIO = 4
# Many correct formulas, such as exp(x) - 1, lose digits where the result is near 0. So on these
# patterns a variant fails only above this relative error.
_PATTERNS_NEAR_ZERO = (
    ValuePattern.SMALL,
    ValuePattern.CONSTANT_ROWS,
    ValuePattern.ALL_ZEROS,
    ValuePattern.EQUAL_ROWS,
)
_MIN_ERROR_NEAR_ZERO = 0.005
# At a tie any subgradient is right, so on these patterns a gradient fails only by a NaN or an inf.
_PATTERNS_WITH_TIES = (
    ValuePattern.TIES,
    ValuePattern.HALVES,
    ValuePattern.ROUND_NUMBERS,
    ValuePattern.CONSTANT_ROWS,
    ValuePattern.ALL_ZEROS,
    ValuePattern.ZEROS_AND_ONES,
    ValuePattern.EQUAL_ROWS,
    ValuePattern.LOWEST_ROWS,
)


class FailingVariant(NamedTuple):
    variant: Variant
    evaluation: Evaluation


def explore_variants(
    passed: Evaluation,
    build: Callable[[Sizes], KernelUnderTest],
    choices: SizeChoices,
    families: Sequence[Family],
) -> tuple[ExploreCounts, FailingVariant | None]:
    """Try variants of the inputs of `passed` until one fails, or until the budget runs out."""
    passes = dict.fromkeys(families, 0)
    try:
        queue = _list_variants(passed.baseline, choices, families)
    except OutOfBudgetError:  # Finding the inputs' roles calls the reference, which may be slow.
        return ExploreCounts(passes, refused=0, unsound=0, untried=len(families)), None
    refused = unsound = untried = 0
    failure = None
    for position, (family, variant) in enumerate(queue):
        try:
            evaluation = evaluate_cheaply(variant.apply(build(variant.sizes)), passed.slack)
        except CannotRunError as error:
            if error.was_raised_by(passed.under_test.kernel):
                refused += 1
            else:
                unsound += 1
            continue
        except OutOfBudgetError:
            untried = len(queue) - position
            break
        if not _is_reference_sound(evaluation, family):
            unsound += 1
        elif _fails_clearly(evaluation, variant):
            failure = FailingVariant(variant, evaluation)
            break
        else:
            passes[family] += 1
    return ExploreCounts(passes, refused, unsound, untried), failure


def _list_variants(
    baseline: Baseline, choices: SizeChoices, families: Sequence[Family]
) -> list[tuple[Family, Variant]]:
    """Return the variants with the families taking turns, so that each gets a share of the budget."""
    under_test = baseline.under_test
    generators = {
        "sizes": variants.generate_size_variants(under_test, choices),
        "layouts": variants.generate_layout_variants(under_test, choices.given),
        "values": variants.generate_value_variants(baseline, choices.given),
    }
    rounds = itertools.zip_longest(*(generators[family] for family in families))
    return [
        (family, variant)
        for one_round in rounds
        for family, variant in zip(families, one_round, strict=True)
        if variant is not None
    ]


def _fails_clearly(evaluation: Evaluation, variant: Variant) -> bool:
    """Return whether the kernel wrote where it must not, or has an error that is no near miss."""
    if evaluation.problems:
        return True
    return any(_output_fails_clearly(evaluation, name, variant) for name in evaluation.scores)


def _output_fails_clearly(evaluation: Evaluation, name: str, variant: Variant) -> bool:
    """Return whether an output is far over its tolerance, and the edge values do not excuse it."""
    if evaluation.scores[name].ratio <= _MIN_FAILING_RATIO * evaluation.slack:
        return False
    if variant.pattern in _PATTERNS_WITH_TIES and name in evaluation.under_test.gradient_outputs:
        return evaluation.scores[name].ratio == math.inf
    if variant.pattern in _PATTERNS_NEAR_ZERO and name in evaluation.noise:
        expected = evaluation.expected[name]
        error_norm = np.linalg.norm(compute_errors(evaluation.actual[name], expected))
        expected_norm = np.linalg.norm(to_float64(expected)[evaluation.noise[name].is_computed])
        return bool(error_norm > _MIN_ERROR_NEAR_ZERO * expected_norm)
    return True


def _is_reference_sound(evaluation: Evaluation, family: Family) -> bool:
    """Return whether the reference can be trusted on a variant's inputs."""
    if evaluation.baseline.is_random or evaluation.matching_only_wide:
        return False
    if family != "values":
        return True
    return all(_is_output_sound(evaluation, name) for name in evaluation.noise)


def _is_output_sound(evaluation: Evaluation, name: str) -> bool:
    """Return whether the reference's float output is defined and well conditioned on edge values."""
    native = to_float64(evaluation.baseline.native[name])
    wide = to_float64(evaluation.baseline.wide[name])
    if np.isnan(native).any() or (np.isfinite(native) != np.isfinite(wide)).any():
        return False
    if name not in evaluation.failing_outputs or evaluation.scores[name].ratio == math.inf:
        return True
    # Where rounding moves the result this far, a few samples do not show how far it can go.
    noise = evaluation.noise[name]
    noise_norm = np.linalg.norm(noise.std[noise.is_computed])
    return not noise_norm > MAX_ROUNDING_ERROR * np.linalg.norm(wide[noise.is_computed])
