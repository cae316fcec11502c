"""Comparing a port, as it is, with its own run in float32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tensorprint import dtypes
from tensorprint.harness.quantisation_error import ROUNDING_IN_EPSILONS
from tensorprint.harness.traces.compare import judge_runs, match_runs
from tensorprint.harness.traces.difference import MEDIAN_ROW, Difference
from tensorprint.harness.traces.inconclusive import GROSS_ERROR, is_given_other_choices
from tensorprint.harness.traces.jitter import measure_changes, measure_jitter
from tensorprint.harness.traces.models import PORT, TorchSide
from tensorprint.harness.traces.padding import find_padding
from tensorprint.harness.traces.resets import Resets
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.tolerance import KnownNoise
from tensorprint.harness.traces.trace import Trace
from tensorprint.reports.harness.trace_records import (
    Culprit,
    Experiment,
    Inconclusive,
    Label,
    Pairing,
    TraceRun,
)

if TYPE_CHECKING:
    from tensorprint.harness.traces.weight_plan import WeightPlan

# A buffer is to blame if its rounding moves a tensor this many times as far as all other rounding.
_MAX_BUFFER_EFFECT = 3
# In trained models, rounding to bfloat16 moves the output by up to 5%, and one step
# magnifies it by up to 7 times.
_MAX_OUTPUT_ERROR = 0.1
_MAX_MAGNIFICATION = 20
_MAX_OWN_ERROR = 2  # times the tolerance, which allows for a step that is less exact than most
_MIN_CLAMPED_SHARE = 0.98  # Models clamp to float16's largest value, or to 1000 less.


def check_in_own_dtype(
    port: TorchSide, plan: WeightPlan, widened: Trace, passed: TraceRun, experiment: Experiment
) -> TraceRun:
    """Look for what widening hides: overflow, stray casts, compiled code and rounded buffers.

    `passed` is the verdict on the widened runs, which stands if nothing is found.
    """
    narrow = port.run_unchanged()
    run = _compare_with_widened(port, narrow, widened)
    padding = find_padding(widened)
    rounding = {} if run.culprit else measure_changes(narrow, widened, padding)
    if overflow := _find_overflow(narrow, rounding):
        run = run._replace(culprit=overflow, inconclusive=None)
    if run.culprit:
        return run._replace(experiment=experiment._replace(found_by="running as it is"))

    buffers = [name for name in port.buffer_names if name in plan.lost_digits[PORT]]
    if buffers:
        culprit = _find_magnified_buffer(port, plan, buffers, widened, rounding)
        if culprit:
            own_buffers = [name for name in buffers if name.startswith(culprit.step.name)]
            experiment = experiment._replace(
                found_by="jittering a buffer", rounded=tuple(own_buffers or buffers)
            )
            return passed._replace(culprit=culprit, experiment=experiment)
    experiment = experiment._replace(is_narrow_run_inconclusive=not run.ok)
    return _judge_output_error(narrow, rounding, passed, experiment)


def _judge_output_error(
    narrow: Trace, rounding: Mapping[str, Difference], passed: TraceRun, experiment: Experiment
) -> TraceRun:
    """Pass the port only if its output is near that in float32, though no step errs by itself."""
    names = [name for step in narrow._steps if step.is_root for name in step.outputs]
    outputs = [rounding[name] for name in names if name in rounding]
    experiment = experiment._replace(narrow_error=max((x.rel_l2 for x in outputs), default=0))
    run = passed._replace(experiment=experiment)
    # A near tie may change any index, so the last floats stand in for outputs that are indices.
    ends = outputs or list(rounding.values())[-1:]
    is_off = any(x.rel_l2 > _MAX_OUTPUT_ERROR for x in ends)
    if is_off and (name := _find_magnified_tensor(narrow, rounding, experiment.dtype)):
        return run._replace(
            culprit=_blame_producer(narrow, name, rounding[name]),
            experiment=experiment._replace(found_by="magnified rounding", rounded=(name,)),
        )
    # A router's near ties put only a few rows off.
    if any(x.errors[MEDIAN_ROW] > _MAX_OUTPUT_ERROR or x.rel_l2 > GROSS_ERROR for x in ends):
        return run._replace(inconclusive=Inconclusive("imprecise", (experiment.dtype,)))
    return run


def is_clamped(trace: Trace, name: str, dtype: str) -> bool:
    """Return whether a tensor of a widened run stops just at the largest value of `dtype`."""
    if dtype != "float16" or name not in trace or trace._members[name].dtype.kind != "f":
        return False
    largest = np.max(trace[name], initial=0) / np.finfo(np.float16).max
    return bool(_MIN_CLAMPED_SHARE < largest <= 1)


def _compare_with_widened(port: TorchSide, narrow: Trace, widened: Trace) -> TraceRun:
    """Compare the two runs, and blame no step for an error that it was handed."""
    noise = KnownNoise(infers_dtypes=False)
    matching = match_runs(narrow, widened, noise)
    # In 16 bits a ReLU's gradient flips here and there, so gradients only have to be finite.
    run = judge_runs(matching, with_gradients=False)
    pairing = run.culprit and run.culprit.pairing
    is_finite = pairing and pairing.error < np.inf
    if not is_finite and not (run.inconclusive and run.inconclusive.kind == "magnified"):
        return run
    # Each step runs in float32 on what it was given in 16 bits, which shows the error it inherits.
    targets = Trace()
    targets._members = {x.name: x.source for x in matching.actual.activations if not x.is_trivial}
    padding = matching.actual.padding
    inherited = measure_jitter([Resets(port, targets, padding).run({})], widened, padding)
    matching = match_runs(narrow, widened, noise._replace(actual_jitter=inherited))
    # Each step is now excused for what it inherits, so no later tensor will show a step's own error.
    for activation in matching.actual.activations:
        namesake = matching.expected.by_name.get(activation.name)
        if activation.name not in targets or namesake is None or namesake.shape != activation.shape:
            continue
        pair = Pair(activation, namesake)
        if matching.compute_error_ratio(pair) > _MAX_OWN_ERROR:
            if matching.tolerance_model.fits_quantised_input(activation, pair.difference):
                continue  # The least change of such an input moves some codes by a whole step.
            if is_given_other_choices(matching, activation.producer):
                return run._replace(culprit=None, inconclusive=Inconclusive("near tie"))
            if run.culprit and run.culprit.tensor == activation.name:
                return run
            culprit = _blame_producer(narrow, activation.name, pair.difference)
            return run._replace(culprit=culprit, inconclusive=None, leaf=None)
    run = judge_runs(matching, with_gradients=False)
    if run.culprit:  # Its own error is within the margin.
        return run._replace(culprit=None, inconclusive=Inconclusive("magnified"))
    return run


def _find_overflow(narrow: Trace, rounding: Mapping[str, Difference]) -> Culprit | None:
    """Return the first step that has NaN or inf where the widened run has none."""
    for name, difference in rounding.items():
        if difference.rel_l2 == np.inf:
            return _blame_producer(narrow, name, difference)
    return None


def _find_magnified_tensor(
    narrow: Trace, rounding: Mapping[str, Difference], dtype: str
) -> str | None:
    """Return a tensor that is too coarse in `dtype`, as an angle is for the sine that takes it."""
    largest = _get_one_rounding(dtype)
    for name, difference in rounding.items():
        if difference.errors[MEDIAN_ROW] > _MAX_MAGNIFICATION * largest:
            steps = [step for step in narrow._steps if name in step.outputs][-1:]
            inputs = [x for step in steps for x in step.inputs if x in rounding]
            coarsest = narrow._members[max(inputs, key=lambda x: rounding[x].rel_l2, default=name)]
            # Under its first name, it belongs to the step that made it.
            return next(x for x in rounding if narrow._members[x] is coarsest)
        largest = max(largest, difference.errors[MEDIAN_ROW])
    return None


def _get_one_rounding(dtype: str) -> float:
    return ROUNDING_IN_EPSILONS * dtypes.FLOAT_FORMATS[dtype].epsilon


def _find_magnified_buffer(
    port: TorchSide,
    plan: WeightPlan,
    buffers: list[str],
    widened: Trace,
    rounding: Mapping[str, Difference],
) -> Culprit | None:
    """Return the first step that jittering `buffers` moves far more than the port's other rounding.

    The error of a rounded `inv_freq` grows with the position; that of a batch norm's statistics
    does not.
    """

    def measure_effects(names: list[str]) -> dict[str, Difference]:
        jittered = port.run_widened(plan.make_jitter(PORT, 0, names))
        return measure_changes(jittered, widened, find_padding(widened))

    one_rounding = _get_one_rounding(port.dtype)
    forward = {name for step in widened._steps for name in (*step.inputs, *step.outputs)}
    moved = {
        name: effect
        for name, effect in measure_effects(buffers).items()
        if name in forward and name in rounding
        if effect.rel_l2 > _MAX_BUFFER_EFFECT * max(rounding[name].rel_l2, one_rounding)
    }
    # Pooling averages out the rounding of activations, but not that of weights or buffers.
    of_weights = measure_effects(sorted(plan.lost_digits[PORT] - set(buffers))) if moved else {}
    for name, effect in moved.items():
        if name in of_weights and effect.rel_l2 > _MAX_BUFFER_EFFECT * of_weights[name].rel_l2:
            return _blame_producer(widened, name, effect)
    return None


def _blame_producer(trace: Trace, name: str, difference: Difference) -> Culprit:
    """Return the step that produced the tensor `name` as the culprit."""
    steps = trace._steps
    index = max(
        index
        for index, step in enumerate(steps)
        if name in (*step.inputs, *step.outputs, *step.grads.values(), *step.weight_grads)
    )
    if name in steps[index].inputs:
        index = steps[index].parent or 0
    return Culprit(
        Label(steps[index].path, steps[index].kind),
        number=index + 1,
        tensor=name,
        is_output=name in steps[index].outputs,
        pairing=Pairing(name, name, difference.rel_l2, ok=False),
        counterpart=Label(name),
        median_row_error=difference.errors[MEDIAN_ROW],
    )
