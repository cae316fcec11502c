"""Looking for inputs on which a kernel fails, once it has passed on those that were given."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorprint.harness.kernels import patterns, variants
from tensorprint.harness.kernels.gradients import GRAD_OF
from tensorprint.harness.kernels.scores import errors
from tensorprint.harness.kernels.sizes import SizeChoices, Sizes
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.kernels.under_test import CannotRunError, KernelUnderTest, OutOfBudgetError
from tensorprint.harness.kernels.variants import Family, Variant
from tensorprint.harness.tensors import to_float64
from tensorprint.reports.harness.kernels import Explored

# Times the allowance. Among a hundred variants, a correct kernel may well have a near miss.
_CLEARLY = 4
_FAR_OFF = 0.005  # relative error
Maker = Callable[[Sizes], KernelUnderTest]


class Failure(NamedTuple):
    variant: Variant
    trial: Trial


def explore(
    passed: Trial, make: Maker, choices: SizeChoices, families: Sequence[Family]
) -> tuple[Explored, Failure | None]:
    under_test = passed.under_test
    of_family = {
        "sizes": variants.of_sizes(under_test, choices),
        "layouts": variants.of_layouts(under_test, choices.given),
        "values": variants.of_values(under_test, choices.given),
    }
    # In turns, so that each family gets its share if the calls or the time run out.
    turns = itertools.zip_longest(*(of_family[family] for family in families))
    queue = [variant for turn in turns for variant in turn if variant is not None]
    counts: Counter[str] = Counter()
    failure = None
    for nth, variant in enumerate(queue):
        try:
            trial = Trial.run(variant.change(make(variant.sizes)), passed.slack)
        except CannotRunError as error:
            counts["refused" if error.is_from(under_test.kernel) else "unsound"] += 1
            continue
        except OutOfBudgetError:
            counts["left"] = len(queue) - nth
            break
        if not is_sound(trial, variant):
            counts["unsound"] += 1
        elif fails_clearly(trial, variant):
            failure = Failure(variant, trial)
            break
        else:
            counts[variant.family] += 1
    passes: dict[str, int] = {family: counts[family] for family in families}
    return Explored(passes, counts["refused"], counts["unsound"], counts["left"]), failure


def fails_clearly(trial: Trial, variant: Variant) -> bool:
    # At a tie any subgradient is right, so gradients are not held to the reference's there.
    names = [name for name in trial.scores if not (variant.has_ties and name.startswith(GRAD_OF))]
    failing = [name for name in names if trial.scores[name].ratio > _CLEARLY * trial.slack]
    if variant.is_small:  # Many a right formula, such as exp(x) - 1, loses digits near 0.
        failing = [name for name in failing if name not in trial.noise or _is_far_off(trial, name)]
    return bool(trial.call.problems or failing)


def _is_far_off(trial: Trial, name: str) -> bool:
    error = np.linalg.norm(errors(trial.actual[name], trial.truth[name]))
    truth = to_float64(trial.truth[name])[trial.noise[name].computed]
    return bool(error > _FAR_OFF * np.linalg.norm(truth))


def is_sound(trial: Trial, variant: Variant) -> bool:
    """Whether the reference can be trusted on these inputs."""
    baseline = trial.baseline
    if baseline.is_random or trial.matches_only_float64:
        return False
    for name, noise in trial.noise.items() if variant.family == "values" else ():
        stored, truth = to_float64(baseline.stored[name]), to_float64(baseline.truth[name])
        if np.isnan(stored).any() or (np.isfinite(stored) != np.isfinite(truth)).any():
            return False
        # Where rounding moves the result this far, a few draws do not show how far it can.
        size = np.linalg.norm(truth[noise.computed])
        is_ill_conditioned = (
            np.linalg.norm(noise.typical[noise.computed]) > patterns.COARSEST * size
        )
        if name in trial.failing and is_ill_conditioned and np.isfinite(trial.scores[name].ratio):
            return False
    return True
