"""One run of a kernel, judged against the reference's result and its noise."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.harness.kernels import noise as noise_model
from tensorprint.harness.kernels.baseline import Baseline, establish
from tensorprint.harness.kernels.gradients import GRAD_OF
from tensorprint.harness.kernels.noise import Draws
from tensorprint.harness.kernels.scores import Scores, element_allowance, errors, score
from tensorprint.harness.kernels.ties import Ties, distance, sources_of_equal_values
from tensorprint.harness.kernels.under_test import Call, CannotRunError, KernelUnderTest
from tensorprint.harness.tensors import differing, to_float64
from tensorprint.reports.harness.kernel_findings import TiedElements

_PLAINLY = 10  # times the allowance: a better estimate of the noise would not make that pass


class Trial:
    """`truth` is the float64 result, except where the reference has another that is as right."""

    def __init__(self, baseline: Baseline, call: Call, draws: Draws, slack: float) -> None:
        self.baseline, self.under_test, self.call = baseline, baseline.under_test, call
        self.actual, self.truth, self.slack = call.outputs, dict(baseline.truth), slack
        self.ties: dict[str, TiedElements] = {}
        self.matches_only_float64: list[str] = []  # outputs for which that is another formula
        self.is_alike = {name: x.shape for name, x in self.actual.items()} == {
            name: x.shape for name, x in self.truth.items()
        }
        self.noise: dict[str, noise_model.Noise] = {}
        self.scores: dict[str, Scores] = {}
        if not self.is_alike:
            for name in self.actual | self.truth:
                sides = [side[name].shape for side in (self.actual, self.truth) if name in side]
                # The other outputs are left unjudged.
                self.scores[name] = Scores(element=0 if sides[1:] == sides[:1] else math.inf)
            return
        formats = {name: self._output_format(name) for name in self.truth}
        self.noise, self._type_gaps = noise_model.estimate(
            baseline, {name: fmt for name, fmt in formats.items() if fmt}, draws
        )
        self._ties = Ties(baseline)
        for name in self.actual:
            self._choose_truth(name)
            self.scores[name] = self.score(name, self.actual[name])
            if self.scores[name].ratio > slack and draws != noise_model.NONE:
                with suppress(CannotRunError):
                    self._settle_ties(name)
                self.scores[name] = self.score(name, self.actual[name])

    @classmethod
    def run(cls, under_test: KernelUnderTest, slack: float) -> Trial:
        """On inputs of our making: the noise is estimated only as well as the error needs."""
        baseline = establish(under_test)
        call = baseline.under_test.run_kernel()
        for draws in (noise_model.NONE, noise_model.QUICK, noise_model.FULL):
            trial = cls(baseline, call, draws, slack)
            if trial.ratio <= slack or (
                draws == noise_model.QUICK and trial.ratio > _PLAINLY * slack
            ):
                break
        return trial

    @property
    def ratio(self) -> float:
        return max((scores.ratio for scores in self.scores.values()), default=0)

    @property
    def failing(self) -> list[str]:
        return [name for name, scores in self.scores.items() if scores.ratio > self.slack]

    @property
    def worst(self) -> str:
        """The output to report. A gradient is, only if the forward pass is right."""
        forward = [name for name in self.failing if not name.startswith(GRAD_OF)]
        return max(forward or self.scores, key=lambda name: self.scores[name].ratio)

    def score(self, name: str, values: Array) -> Scores:
        """How `values` would fare as that output."""
        if name in self.noise:
            return score(values, self.truth[name], self.noise[name])
        return Scores(element=math.inf if differing(values, self.truth[name]).any() else 0)

    def _choose_truth(self, name: str) -> None:
        actual, truth, stored = self.actual[name], self.truth[name], self.baseline.stored[name]
        if name not in self.noise:
            # An integer may be that of either run: a real rounding made each.
            self.truth[name] = np.where(differing(actual, stored), truth, stored)
            return
        self.truth[name] = truth = _with_overflows(truth, actual, stored)
        noise, passes = self.noise[name], self.score(name, actual).ratio <= self.slack
        if noise.is_another_formula:
            if passes:
                self.matches_only_float64.append(name)
            elif self.baseline.with_wide_sums is None:
                self.truth[name] = stored
        if not passes and not differing(actual, stored).any():
            self.truth[name] = stored

    def _settle_ties(self, name: str) -> None:
        actual, truth, noise = self.actual[name], self.truth[name], self.noise.get(name)
        if not self.under_test.floats or (noise is None and self._settle_equal_values(name)):
            return
        allowance = 0 if noise is None else element_allowance(noise)
        is_wrong = distance(actual, truth) > allowance
        others = self._ties.other_sides(name)
        jumps = np.max([distance(other, truth) for other in others], axis=0, initial=0)
        is_tie = jumps > allowance
        if noise is None:
            is_tie &= np.any([~differing(actual, other) for other in others], axis=0)
        if not (is_tie & is_wrong).any():
            return
        jump = float(np.median(jumps[is_tie & is_wrong]))
        is_real = is_tie & self._ties.are_real(name, jump, self._type_gaps[name])
        if noise is None:
            self.truth[name] = np.where(is_real, actual, truth)
        else:
            # Several ties may add up in one element, so it gets an allowance and not a value.
            raised = np.where(is_real, jumps / 2, 0)
            self.noise[name] = noise._replace(
                typical=np.maximum(noise.typical, raised),
                unpooled=np.maximum(noise.unpooled, raised),
            )
        # The ties are worth telling of only if they are all that is wrong.
        if (is_tie & (distance(actual, truth) <= 2 * jumps))[is_wrong].all():
            count = int(np.count_nonzero(is_wrong))
            self.ties[name] = TiedElements("step", count, bool(is_real[is_wrong].all()))

    def _settle_equal_values(self, name: str) -> bool:
        """Indices may pick other equal values, unless the reference picks those by a rule."""
        actual, stored = self.actual[name], self.baseline.stored[name]
        inputs = {
            input_name: self.under_test.tensors[input_name] for input_name in self.under_test.floats
        }
        for source, axis in sources_of_equal_values(actual, stored, inputs):
            is_excused = not self._ties.breaks_equal_values_by_position(name, source, axis)
            count = int(np.count_nonzero(differing(actual, stored)))
            self.ties[name] = TiedElements("equal values", count, is_excused, source)
            if is_excused:
                self.truth[name] = actual
            return True
        return False

    def _output_format(self, name: str) -> FloatFormat | None:
        """The kernel's own, unless it is coarser than the reference or the inputs give grounds for."""
        own, wanted = (
            dtypes.info(x[name].dtype).format for x in (self.actual, self.baseline.stored)
        )
        if own is None or wanted is None:
            return None
        floats = self.under_test.floats
        given = [
            dtypes.info(self.under_test.tensors[input_name].dtype).format for input_name in floats
        ]
        stored = self.baseline.stored[name]
        is_scalar_of_floats = not stored.ndim and wanted.bits > 32 and floats
        if (
            is_scalar_of_floats
            and stored == stored.astype(np.complex64)
            and all(fmt and fmt.bits <= 32 for fmt in given)
        ):
            return noise_model.FLOAT32  # It came from `.item()`.
        coarsest = max([wanted, *filter(None, given)], key=lambda fmt: fmt.epsilon)
        # A reference that returns float64 says nothing of the type that a kernel is to store.
        is_free = wanted.bits > 32 and (own.bits >= 32 or not floats)
        return own if own.epsilon <= coarsest.epsilon or is_free else coarsest


def pick_worse(calls: list[Call], baseline: Baseline) -> Call:
    """Of several runs of a kernel, the one that is furthest from the reference."""

    def badness(call: Call) -> tuple[int, float]:
        total = 0.0
        for name, truth in baseline.truth.items():
            actual = call.outputs.get(name)
            if actual is None or actual.shape != truth.shape:
                return len(call.problems), math.inf
            is_float = dtypes.info(actual.dtype).format and dtypes.info(truth.dtype).format
            total += float(
                np.abs(errors(actual, truth) if is_float else differing(actual, truth)).sum()
            )
        return len(call.problems), total

    return max(calls, key=badness)


def _with_overflows(truth: Array, actual: Array, stored: Array) -> Array:
    """The truth, with the inf or NaN that a right result has once it is stored in its type."""
    exact, actual_values, stored_values = map(to_float64, (truth, actual, stored))
    if np.isfinite(actual_values).all() and np.isfinite(stored_values).all():
        return truth
    cast = to_float64(exact.astype(actual.dtype))
    as_cast = ~np.isfinite(cast) & ~differing(actual_values, cast)
    as_stored = ~np.isfinite(stored_values) & (
        ~differing(actual_values, stored_values) | ~np.isfinite(cast)
    )
    return np.where(as_cast, cast, np.where(as_stored, stored_values, exact))
