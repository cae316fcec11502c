"""Taking the rounding of folded or quantised weights out of a run, so that it hides no bug.

That rounding builds up with depth. So the port runs again with each matched tensor reset to the
reference's values, which shows each step's own error. A corrected run then subtracts the errors that
rounding explains. The others spread to the output, as they would if the weights were exact.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces import verdict
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.compare import judge_runs, match_runs
from tensorprint.harness.traces.difference import ERROR_COUNT, MEDIAN_ROW, SCALE, Difference
from tensorprint.harness.traces.fault import Fault
from tensorprint.harness.traces.gains import MIN_BFLOAT16_GAIN, measure_gain
from tensorprint.harness.traces.inconclusive import GROSS_ERROR
from tensorprint.harness.traces.jitter import measure_changes, measure_jitter
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.outputs import measure_sensitivity
from tensorprint.harness.traces.resets import Resets, can_be_reset, collect_targets
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.harness.traces.tolerance import KnownNoise, ToleranceModel
from tensorprint.harness.traces.torch_side import Edits, TorchSide
from tensorprint.harness.traces.trace import Trace
from tensorprint.reports.harness.trace_records import Inconclusive, TraceRun

# An observed error holds all of a predicted one, or none of it. This share is halfway.
_MIN_SHARE = 0.5
_MAX_NARROW_MISS = 2  # times the tolerance
_MAX_USUAL_SHARE = 0.7  # Rounding takes up no more than this share of what is allowed for it.
_MAX_UNDONE_ERROR = 1e-5  # A port in float32 passes with this error.
_MAX_LAYER_SPREAD = 5  # Layers that quantise their inputs alike err alike, to within this factor.
_MIN_SIGMAS = 3  # The share also has to be this many standard errors above 0.


class JitteredSide(NamedTuple):
    """A model, with the edits for its plain run and for each of its jittered runs."""

    side: TorchSide
    edits: Edits
    draws: Sequence[Edits]


def sharpen_verdict(run: TraceRun, matching: Matching, sides: Sequence[JitteredSide]) -> TraceRun:
    """Judge the port step by step. Return `run`, the verdict on `matching`, if that adds nothing.

    `sides` holds the port, and then the reference if that is a torch module.
    """
    # Gradients are compared only after a pass, so no pass may be given in their place.
    is_insensitive = run.inconclusive == Inconclusive("insensitive") and not run.gradients
    if run.inconclusive and not is_insensitive:
        return run
    model = matching.tolerance_model
    # After a fault, a reset would subtract the fault's own effect.
    wrong = matching.actual.by_name.get(run.culprit.tensor) if run.culprit else None
    noisy = {
        activation.name: pairs
        for activation in matching.actual.activations[: wrong.index if wrong else None]
        if can_be_reset(activation) and (pairs := _get_close_pairs(matching, activation))
        if any(model.get_jitter_allowance(pair).any() for pair in pairs)
    }
    return _StepCheck(matching, sides, noisy).judge(run) if noisy else run


def _get_close_pairs(matching: Matching, activation: Activation) -> list[Pair]:
    """Return its match, or a miss that is too narrow to fail the run."""
    return matching.matches.get(activation) or [
        pair
        for pair in matching.near_misses[activation][:1]
        if pair.size == activation.size and pair.expected not in matching.partners
        if matching.compute_error_ratio(pair) <= _MAX_NARROW_MISS
    ]


class _StepCheck:
    """Each step's own error, for the matches in `noisy`, which the jitter affects."""

    def __init__(
        self, matching: Matching, sides: Sequence[JitteredSide], noisy: Mapping[str, list[Pair]]
    ) -> None:
        self._matching = matching
        self._sides = sides
        self._noisy = noisy
        self._resets = Resets(sides[0].side, collect_targets(noisy), matching.actual.padding)
        self._before = self._resets.run(sides[0].edits)
        errors = measure_changes(self._before, self._resets.targets, matching.actual.padding)
        # The jitter misses a quantised weight whose original is tied to one that both models have.
        self._own_noise = self._measure_noise()._replace(jitter_covers_quantisation=False)
        model = ToleranceModel(matching.actual, matching.expected, self._own_noise)
        self._tolerances = {
            name: np.max([model.compute_tolerance(x, np.zeros(ERROR_COUNT)) for x in pairs], axis=0)
            for name, pairs in noisy.items()
        }
        self._scaled = {name for name in noisy if self._is_scaled(name, errors.get(name))}
        self._gross = {name for name, error in errors.items() if error.rel_l2 > GROSS_ERROR}
        # These err by more than the rounding of their own weights explains.
        self._suspects = [
            name
            for name in noisy
            if name in self._scaled
            or (name in errors and not (errors[name].errors <= self._tolerances[name]).all())
        ]
        self._may_quantise_input = [
            source.name
            for name in self._suspects
            for source in self._list_sources(name)
            if name not in self._scaled or source.name != name
            if model.fits_quantised_input(source, errors[name])
            if self._is_like_earlier_layers(source, errors[name], errors)
        ]

    def _is_like_earlier_layers(
        self, output: Activation, error: Difference, errors: Mapping[str, Difference]
    ) -> bool:
        """Return False if the same layer in earlier blocks errs far less, for the input that it has."""
        predict = self._matching.tolerance_model.estimate_input_quantisation
        usual = [
            errors[x.name].rel_l2 / predict(x)
            for x in self._matching.actual.get_earlier_with_same_role(output)
            if x.name in errors and predict(x)
        ]
        return not usual or error.rel_l2 <= _MAX_LAYER_SPREAD * max(usual) * predict(output)

    def _list_sources(self, name: str) -> list[Activation]:
        """Return a reset tensor, and those just before it that are not reset: its error is theirs."""
        graph = self._matching.actual
        tensor = graph.by_name[name]
        earlier = reversed(graph.activations[: tensor.index])
        return [tensor, *itertools.takewhile(lambda x: x.name not in self._noisy, earlier)]

    def _is_scaled(self, name: str, difference: Difference | None) -> bool:
        """Return whether a step scales its output by more than a rounded constant could."""
        if difference is None or difference.errors[SCALE] < MIN_BFLOAT16_GAIN:
            return False
        padding, traces = self._resets.padding, (self._before, self._resets.targets)
        actual, expected = (Activation(name, trace._members[name], padding) for trace in traces)
        gain, chance = measure_gain(Pair(actual, expected))
        # A quantiser that clips, or whose codes are uneven, shrinks the weights by about this much.
        step = self._matching.actual.steps[self._noisy[name][0].actual.first_step]
        shrinkage = 2 * step.weight_noise**2
        return gain > max(MIN_BFLOAT16_GAIN + shrinkage, chance)

    def judge(self, run: TraceRun) -> TraceRun:
        """Return the fault of the corrected run, or a more sensitive pass, or else `run`."""
        if self._may_quantise_input:  # No jitter has measured that, so no step's error is known.
            reason = Inconclusive("quantised input", (self._may_quantise_input[0],))
            return run if run.culprit else run._replace(inconclusive=reason)
        # An error that passes in any one step may reach the output, so the loosest step counts.
        loosest = max(self._tolerances, key=lambda name: self._tolerances[name][MEDIAN_ROW])
        sensitivity = measure_sensitivity(self._noisy[loosest][0], self._tolerances[loosest])
        wrong = self._suspects if run.culprit else self._confirm_suspects()
        corrected = self._match_corrected(wrong) if wrong or run.culprit else None
        if corrected and (run.culprit or not self._is_undone(corrected, wrong)):
            judged = judge_runs(corrected, with_gradients=False)
            if not (judged.culprit or run.culprit):  # Later steps have only diluted the error.
                judged = self._blame_own_error(corrected, wrong[0])
            if judged.culprit:
                return judged._replace(is_corrected=True, gradients=None)
        # No later step can make up for an output's error, and no earlier one has caused it.
        if run.ok and self._has_output(self._suspects[:1]):
            return run._replace(inconclusive=Inconclusive("magnified", (self._suspects[0],)))
        if run.culprit or self._suspects or sensitivity > min(GROSS_ERROR, run.sensitivity or 0):
            return run
        return run._replace(sensitivity=sensitivity, inconclusive=None)

    def _has_output(self, names: list[str]) -> bool:
        """Return whether the model returns any of these tensors."""
        graph = self._matching.actual
        return any(x.name in names for root in graph.roots for x in graph.get_outputs(root))

    def _confirm_suspects(self) -> list[str]:
        """Return the suspects whose errors are real, and which the rest of the port does not want.

        A port may make up for a slight difference later, as by adding a bias there. A reset then
        applies that bias twice, and both tensors seem wrong.
        """
        if not self._suspects:
            return []
        # Tensors that are much alike, such as a recurrence's states, may have been paired wrongly.
        # A reset to a wrong partner adds errors to all that follows, but a gain only if it is far off.
        again = match_runs(self._before, self._matching.expected.trace, self._own_noise)
        suspects, is_spoilt = [], False
        for suspect in self._suspects:
            if self._has_other_partner(suspect, again):
                if suspect in self._gross:
                    break
                is_spoilt = True
            elif suspect in self._scaled or not is_spoilt:
                suspects.append(suspect)
        unreset = self._resets.run(self._sides[0].edits, kept=suspects)
        return [x for x in suspects if self._is_real(x) and self._is_unwanted(x, unreset)]

    def _has_other_partner(self, suspect: str, again: Matching) -> bool:
        """Return whether the suspect matches another tensor of the reference once its input is right."""
        pairs = again.matches.get(again.actual.by_name[suspect], [])
        new, old = (
            [(x.expected.name, x.expected_view.run) for x in side]
            for side in (pairs, self._noisy[suspect])
        )
        return bool(new) and new != old

    def _is_real(self, suspect: str) -> bool:
        """Return whether the plain run has the suspect's error too, so that no reset caused it."""
        # An inherited gain may cancel it there, and a reset that changed a gain would be a suspect.
        if suspect in self._scaled:
            return True
        plain, error_of = self._matching.actual.trace, self._resets.compute_error
        return _holds(error_of(suspect, plain), error_of(suspect, self._before))

    def _is_unwanted(self, suspect: str, unreset: Trace) -> bool:
        """Return False if the next tensor that the suspect affects is clearly the worse for a reset."""
        names, error_of = list(self._noisy), self._resets.compute_error
        for name in names[names.index(suspect) + 1 :]:
            error = error_of(name, self._before)
            effect = error - error_of(name, unreset)
            if effect.any():
                return not _holds(error, effect)
        return True

    def _is_undone(self, corrected: Matching, wrong: list[str]) -> bool:
        """Return whether later tensors show only the rounding of the `wrong` steps, as after a norm."""
        graph, model = corrected.actual, corrected.tolerance_model
        if self._has_output(wrong) or not self._scaled.isdisjoint(wrong):
            return False
        errors = measure_changes(graph.trace, self._resets.targets, graph.padding)
        excess = [
            errors[name].errors - _MAX_USUAL_SHARE * model.get_jitter_allowance(pair)
            for name in errors.keys() - set(wrong)
            for pair in self._noisy[name]
        ]
        return not np.max(excess, initial=0) > _MAX_UNDONE_ERROR

    def _blame_own_error(self, corrected: Matching, suspect: str) -> TraceRun:
        """Blame the step that produced a confirmed suspect. Its unmatched children may share that."""
        graph = corrected.actual
        wrong = graph.by_name[suspect]
        pairs = [dataclasses.replace(pair, actual=wrong) for pair in self._noisy[suspect]]
        # The error arose earlier if the tensors just before it differ from their namesakes.
        for source in self._list_sources(suspect)[1:] if corrected.shares_names else ():
            given, namesake = (x.by_name.get(source.name) for x in (graph, corrected.expected))
            if (
                not given
                or not namesake
                or given in corrected.matches
                or given.size != namesake.size
            ):
                break
            wrong, pairs = given, [align_axes(given, namesake)]
        unchecked = [
            child
            for child in graph.children.get(wrong.producer, ())
            for output in graph.get_outputs(child)[:1]
            if output.index < wrong.index and output not in corrected.matches
        ]
        fault = Fault(wrong.producer, wrong, pairs, unchecked=tuple(unchecked))
        if not wrong.is_output:
            fault = fault._replace(next_child=wrong.first_step)
        return verdict.add_fault(verdict.summarize_matches(corrected), corrected, fault)

    def _match_corrected(self, wrong: list[str]) -> Matching:
        """Match the run in which only the `wrong` tensors keep their errors."""
        corrected = self._resets.run_corrected(self._sides[0].edits, self._before, wrong)
        partners = [pair.expected.name for name in wrong for pair in self._noisy[name]]
        noise = self._measure_noise(kept=(wrong, partners))
        return match_runs(corrected, self._matching.expected.trace, noise)

    def _measure_noise(self, kept: Sequence[list[str]] = ()) -> KnownNoise:
        """Measure each step's own jitter, by resetting each model to its own plain run.

        With `kept`, which names tensors of each side, measure what is left in a corrected run.
        """
        pairs = [pair for pairs in self._noisy.values() for pair in pairs]
        partners = [pair.expected.name for pair in pairs if pair.expected_view.run is None]
        runs = ((self._matching.actual, self._noisy), (self._matching.expected, partners))
        effects: list[dict[str, Array]] = [{}, {}]
        for index, jittered in enumerate(self._sides):
            graph, names = runs[index]
            targets = Trace()
            targets._members = {name: graph.trace._members[name] for name in names}
            own = Resets(jittered.side, targets, graph.padding)
            traces = (
                own.run_corrected(edits, own.run(edits), kept[index]) if kept else own.run(edits)
                for edits in jittered.draws
            )
            effects[index] = measure_jitter(traces, graph.trace, graph.padding)
        return self._matching.tolerance_model.noise._replace(
            actual_jitter=effects[0],
            expected_jitter=effects[1],
            is_checked_by_step=False,
            is_own_jitter=True,
        )


def _holds(observed: Array, predicted: Array) -> bool:
    """Return whether the `observed` error clearly holds the `predicted` one, among its noise."""
    observed, predicted = np.atleast_2d(observed.astype(np.float64), predicted.astype(np.float64))
    whole = np.vdot(predicted, predicted)
    share = np.vdot(observed, predicted) / whole
    # Rounding errors repeat along an axis, so the noise is summed along each in turn.
    noise = (observed - share * predicted) * predicted / whole
    sigma = max(np.linalg.norm(noise.sum(axis)) for axis in range(noise.ndim))
    return bool(share >= max(_MIN_SHARE, _MIN_SIGMAS * sigma))
