"""Comparing a port, as it is, with its own run in float32."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tensorprint import dtypes
from tensorprint.harness.traces.activation import MIN_TELLING_SIZE, to_real_float64
from tensorprint.harness.traces.compare import judge_runs, match_runs
from tensorprint.harness.traces.difference import (
    ERROR_COUNT,
    MEDIAN_ROW,
    SCALE,
    WORST_ROW,
    Difference,
)
from tensorprint.harness.traces.inconclusive import GROSS_ERROR
from tensorprint.harness.traces.jitter import measure_changes, measure_jitter
from tensorprint.harness.traces.magnified_rounding import find_coarse_tensor, find_magnified_buffer
from tensorprint.harness.traces.near_ties import is_given_other_choices
from tensorprint.harness.traces.padding import find_padding
from tensorprint.harness.traces.resets import Resets
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.sides import PORT
from tensorprint.harness.traces.tolerance import KnownNoise
from tensorprint.harness.traces.torch_side import TorchSide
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

_MAX_OUTPUT_ERROR = 0.1  # In trained models, bfloat16 moves the output by up to half of this.
_MIN_GRADIENT_SHARE = 1e-4  # of the largest one. A smaller gradient may be a 0 with rounding error.
_FLOAT32_NOISE = 1e-7  # the same share in float32
_MAX_GRADIENT_SCALE_ERROR = 0.5  # In correct ports, it was at most half of this.
_MIN_CHOICE_RATIO = 8  # Rounding never makes a row this much worse than the median one.
_MAX_OWN_ERROR = 2  # times the tolerance, which allows for a step that is less exact than most
_MIN_ROUNDED_INTEGERS = 3  # One or two near ties may land on the rounded index by chance.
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
    if name := _find_overflow(rounding) or _find_lost_gradient(widened, rounding):
        run = run._replace(
            culprit=_blame_producer(narrow, name, rounding[name]),
            inconclusive=None,
            gradients="wrong" if _is_gradient(name) else None,
        )
    if run.culprit:
        return run._replace(experiment=experiment._replace(found_by="running as it is"))
    if run.inconclusive and run.inconclusive.kind == "padded NaN":
        return passed._replace(inconclusive=run.inconclusive)

    buffers = [name for name in port.buffer_names if name in plan.lost_digits[PORT]]
    if buffers:
        moved = find_magnified_buffer(port, plan, buffers, widened, rounding)
        if moved:
            culprit = _blame_producer(widened, *moved)
            own_buffers = [name for name in buffers if name.startswith(culprit.step.name)]
            experiment = experiment._replace(
                found_by="jittering a buffer", rounded=tuple(own_buffers or buffers)
            )
            return passed._replace(culprit=culprit, experiment=experiment)
    experiment = experiment._replace(is_narrow_run_inconclusive=not run.ok)
    return _judge_output_error(port, (narrow, widened), rounding, passed, experiment)


def _judge_output_error(
    port: TorchSide,
    runs: tuple[Trace, Trace],
    rounding: Mapping[str, Difference],
    passed: TraceRun,
    experiment: Experiment,
) -> TraceRun:
    """Pass the port only if its output is near that in float32, though no step errs by itself."""
    narrow, widened = runs
    names = narrow._steps[0].outputs
    outputs = [rounding[name] for name in names if name in rounding]
    experiment = experiment._replace(narrow_error=max((x.rel_l2 for x in outputs), default=0))
    run = passed._replace(experiment=experiment)
    for output in (name for name in names if name not in rounding):
        if share := _measure_rounded_integers(narrow, widened, output, experiment.dtype):
            difference = Difference(np.full(ERROR_COUNT, share), share)
            return run._replace(
                culprit=_blame_producer(narrow, output, difference),
                experiment=experiment._replace(found_by="rounded integers"),
            )
    # A near tie may change any index, so the last floats stand in for outputs that are indices.
    ends = outputs or list(rounding.values())[-1:]
    is_off = any(x.rel_l2 > _MAX_OUTPUT_ERROR for x in ends)
    if is_off and (name := find_coarse_tensor(port, narrow, widened, rounding)):
        return run._replace(
            culprit=_blame_producer(narrow, name, rounding[name]),
            experiment=experiment._replace(found_by="magnified rounding", rounded=(name,)),
        )
    # A router's near ties put only a few rows off.
    is_far_off = any(
        x.errors[MEDIAN_ROW] > _MAX_OUTPUT_ERROR or x.rel_l2 > GROSS_ERROR for x in ends
    )
    if is_far_off or any(_differs_widely(narrow, widened, x) for x in names if x not in rounding):
        return run._replace(inconclusive=Inconclusive("imprecise", (experiment.dtype,)))
    return run


def _measure_rounded_integers(narrow: Trace, widened: Trace, name: str, dtype: str) -> float:
    """Return the share of an output's integers that are wrong, if they have passed through `dtype`."""
    ours, wide = np.asarray(narrow[name]), np.asarray(widened.get(name))
    if ours.shape != wide.shape or ours.dtype.kind not in "iu" or np.array_equal(ours, wide):
        return 0
    differs = ours != wide
    rounded = dtypes.FLOAT_FORMATS[dtype].rounded(wide.astype(np.float64))
    is_exact = dtypes.FLOAT_FORMATS[dtype].rounded(ours.astype(np.float64)) == ours
    is_rounded = is_exact.all() and np.sum((ours == rounded)[differs]) >= _MIN_ROUNDED_INTEGERS
    return float(differs.mean()) if is_rounded else 0


def _differs_widely(narrow: Trace, widened: Trace, name: str) -> bool:
    """Return whether more of an output's integers differ than a few near ties would explain."""
    ours, wide = np.asarray(narrow[name]), np.asarray(widened.get(name))
    return ours.shape != wide.shape or int(np.sum(ours != wide)) > GROSS_ERROR * ours.size


def is_clamped(trace: Trace, name: str, dtype: str) -> bool:
    """Return whether a tensor of a widened run stops just at the largest value of `dtype`."""
    if dtype != "float16" or name not in trace or trace._members[name].dtype.kind != "f":
        return False
    largest = np.max(trace[name], initial=0) / np.finfo(np.float16).max
    return bool(_MIN_CLAMPED_SHARE < largest <= 1)


def _compare_with_widened(port: TorchSide, narrow: Trace, widened: Trace) -> TraceRun:
    """Compare the two runs, and blame no step for an error that it was handed."""
    noise = KnownNoise(infers_dtypes=False)
    cancelled = _list_cancelled_gradients(widened) if port.dtype == "float32" else set()
    matching = match_runs(_leave_out(narrow, cancelled), _leave_out(widened, cancelled), noise)
    # In 16 bits a ReLU's gradient flips here and there, so gradients are judged only coarsely.
    run = judge_runs(matching, with_gradients=port.dtype == "float32")
    if run.has_wrong_gradients:
        return run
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
            if _may_be_chance(port, narrow, pair):
                continue
            if run.culprit and run.culprit.tensor == activation.name:
                return run
            culprit = _blame_producer(narrow, activation.name, pair.difference)
            return run._replace(culprit=culprit, inconclusive=None, leaf=None)
    run = judge_runs(matching, with_gradients=False)
    if run.culprit:  # Its own error is within the margin.
        return run._replace(culprit=None, inconclusive=Inconclusive("magnified"))
    return run


def _list_cancelled_gradients(trace: Trace) -> set[str]:
    """Return the gradients that are 0 but for rounding, which differs with the order of a sum."""
    norms = {name: _compute_norm(trace, name) for name in filter(_is_gradient, trace)}
    floor = _FLOAT32_NOISE * max(filter(np.isfinite, norms.values()), default=0)
    return {name for name, norm in norms.items() if 0 < norm < floor}


def _leave_out(trace: Trace, names: set[str]) -> Trace:
    rest = copy.copy(trace)
    rest._members = {name: x for name, x in trace._members.items() if name not in names}
    return rest


def _may_be_chance(port: TorchSide, narrow: Trace, pair: Pair) -> bool:
    """Return whether a step's error looks like a sum that cancels, or a tie in its own ranking."""
    step, errors = pair.actual.producer, pair.difference.errors
    if pair.size == 1:
        return pair.difference.rel_l2 > 1
    # Another choice leaves some rows right, or else none of them near.
    is_choice = (
        errors[WORST_ROW] > _MIN_CHOICE_RATIO * errors[MEDIAN_ROW]
        or errors[MEDIAN_ROW] > GROSS_ERROR
    )
    return bool(is_choice) and step is not None and narrow._steps[step].path in port.ranking_paths


def _find_overflow(rounding: Mapping[str, Difference]) -> str | None:
    """Return the first tensor that has NaN or inf where the widened run has none."""
    return next((name for name, error in rounding.items() if error.rel_l2 == np.inf), None)


def _find_lost_gradient(widened: Trace, rounding: Mapping[str, Difference]) -> str | None:
    """Return the first gradient that has lost its scale, as through an overflow inside a step."""
    largest = 0.0
    for name in filter(_is_gradient, rounding):
        largest = max(largest, norm := _compute_norm(widened, name))
        size = widened._members[name].size
        is_telling = size >= MIN_TELLING_SIZE and norm > _MIN_GRADIENT_SHARE * largest
        if is_telling and rounding[name].errors[SCALE] > _MAX_GRADIENT_SCALE_ERROR:
            return name
    return None


def _compute_norm(trace: Trace, name: str) -> float:
    return float(np.linalg.norm(to_real_float64(np.asarray(trace[name]))))


def _is_gradient(name: str) -> bool:
    return name.startswith("grad of ")


def _blame_producer(trace: Trace, name: str, difference: Difference) -> Culprit:
    """Return the step that produced the tensor `name` as the culprit."""
    steps = [x.to_backward() if _is_gradient(name) else x for x in trace._steps]
    index = max(index for index, step in enumerate(steps) if name in (*step.inputs, *step.outputs))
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
