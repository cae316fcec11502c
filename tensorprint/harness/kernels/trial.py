"""One run of a kernel, judged against the reference's result and its noise."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.allowance import Allowance
from tensorprint.comparison.judges import WithinAllowance
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.harness.kernels.noise import ROUNDS, Noise, are_rare, estimate, jittered, spacing
from tensorprint.harness.kernels.scores import Scores, element_allowance, scored
from tensorprint.harness.kernels.subject import CannotRunError, Subject, Values, wide

_TIE_DRAWS = 2  # pairs of calls that look for the ties of integer outputs


class KernelTrial:
    """`changes` are the inputs that are not the subject's own."""

    def __init__(
        self,
        subject: Subject,
        actual: Values,
        truth: Values,
        stored: Values,
        changes: Values,
        seed: int,
        rounds: int = ROUNDS,
    ) -> None:
        self.subject, self.actual, self.seed = subject, actual, seed
        self.truth = truth = dict(truth)
        self.is_alike = truth.keys() == actual.keys() and all(
            x.shape == truth[n].shape for n, x in actual.items()
        )
        self.noise: dict[str, Noise] = {}
        self.ties = 0  # integers that are right only by taking the other side of a tie
        if self.is_alike:
            formats = {
                name: _output_format(subject, actual[name], (truth | stored)[name])
                for name in truth
            }
            self.noise = estimate(
                subject, truth, {n: fmt for n, fmt in formats.items() if fmt}, changes, seed, rounds
            )
            self._settle_ties(stored, changes)
        self.scores = self.scores_against(self.truth)

    @classmethod
    def of(cls, subject: Subject, changes: Values, seed: int) -> KernelTrial:
        """A quicker one, for a probe."""
        actual, truth = subject.kernel(changes), subject.reference(changes)
        return cls(
            subject, actual, truth, subject.reference(changes, "stored"), changes, seed, ROUNDS // 2
        )

    @property
    def ratio(self) -> float:
        return max((each.ratio for each in self.scores.values()), default=0)

    @functools.cached_property
    def is_repeatable(self) -> bool:
        """Whether another run gives the very same values."""
        again = self.subject.kernel({})
        return not any(differing(values, again[name]).any() for name, values in self.actual.items())

    @property
    def worst(self) -> str:
        """The name of the output that fares worst."""
        return max(self.scores, key=lambda name: self.scores[name].ratio)

    def scores_against(self, truth: Values) -> dict[str, Scores]:
        found = {}
        for name in dict.fromkeys([*self.actual, *truth]):
            actual, wanted = self.actual.get(name), truth.get(name)
            if actual is None or wanted is None or actual.shape != wanted.shape:
                found[name] = Scores(element=math.inf)
            elif not self.is_alike:
                found[name] = Scores()  # Unjudged, beside an output that is missing or misshapen.
            elif name in self.noise:
                found[name] = scored(actual, wanted, self.noise[name])
            else:
                found[name] = Scores(element=math.inf if differing(actual, wanted).any() else 0)
        return found

    def moved(self, name: str, before: Values, after: Values) -> Array:
        """Where two results differ by more than rounding could make them."""
        if name not in after or after[name].shape != before[name].shape:
            raise CannotRunError("the shape of its result changed")
        changed = differing(before[name], after[name])
        if name not in self.noise:
            return changed
        distance = np.abs(wide(before[name]) - wide(after[name]))
        own = spacing(np.nan_to_num(wide(before[name])), self.noise[name].format)
        return np.asarray(
            changed & ~(distance <= np.maximum(element_allowance(self.noise[name]), 2 * own))
        )

    def _settle_ties(self, stored: Values, changes: Values) -> None:
        """An integer that comes from floats may take the side of a tie that float32 would."""
        exact = [name for name in self.truth if name not in self.noise]
        if not self.subject.floats or not any(
            differing(self.actual[n], self.truth[n]).any() for n in exact
        ):
            return
        inputs, working = self.subject.tensors | changes, dtypes.FLOAT_FORMATS["float32"]
        self._accept(stored, exact)
        unmoved = dict(self.truth)
        for draw, sign in itertools.product(range(_TIE_DRAWS), (4, -4)):
            random = np.random.default_rng([self.seed, draw])
            nudged = {
                name: jittered(inputs[name], sign, random, working, own=False)
                for name in self.subject.floats
            }
            with suppress(CannotRunError):
                self._accept(self.subject.reference(changes | nudged), exact)
        for name in exact:
            if are_rare(excused := differing(self.truth[name], unmoved[name])):
                self.ties += int(np.count_nonzero(excused))
            else:
                self.truth[name] = unmoved[name]

    def _accept(self, other: Values, names: Sequence[str]) -> None:
        for name in (n for n in names if n in other and other[n].shape == self.truth[n].shape):
            self.truth[name] = np.where(
                differing(self.actual[name], other[name]), self.truth[name], other[name]
            )


def differing(left: Array, right: Array) -> Array:
    return WithinAllowance("", True, Allowance(0, 0)).mismatches([left, right])


def _output_format(subject: Subject, actual: Array, stored: Array) -> FloatFormat | None:
    """The kernel's own, unless it is coarser than any that the reference or the inputs give grounds for."""
    own, wanted = dtypes.info(actual.dtype).format, dtypes.info(stored.dtype).format
    if own is None or wanted is None:
        return None
    given = (dtypes.info(subject.tensors[name].dtype).format for name in subject.floats)
    coarsest = max([wanted, *filter(None, given)], key=lambda fmt: fmt.epsilon)
    # A reference that returns float64 says nothing of the type that a kernel is to store.
    is_free = wanted.bits > 32 and (own.bits >= 32 or not subject.floats)
    return own if own.epsilon <= coarsest.epsilon or is_free else coarsest
