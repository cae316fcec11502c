"""`check_port`: the runs that it makes of two live models, and the order in which it judges them.

A widened run computes every op in float32. `jitter.py` says what a jittered run is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.harness.traces.compare import compare_runs, judge_runs, match_runs
from tensorprint.harness.traces.correction import JitteredSide, sharpen_verdict
from tensorprint.harness.traces.jitter import measure_changes, measure_jitter
from tensorprint.harness.traces.models import OnnxSide, TorchSide, open_side
from tensorprint.harness.traces.padding import find_padding
from tensorprint.harness.traces.result import TraceComparison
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

_ROLES = ("port", "reference")
_PORT, _REFERENCE = 0, 1
_JITTER_DRAWS = 3
# A buffer is to blame if its rounding moves a tensor this many times as far as all other rounding.
_MAX_BUFFER_EFFECT = 3
_ROUNDING_ERROR = 0.2  # The root mean square of one rounding's relative error, in epsilons.


def check_port(
    port: Any,
    reference: Any,
    inputs: Sequence[Any] | Mapping[str, Any],
    *,
    port_inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    backward: bool = False,
) -> TraceComparison:
    """Run a port and its reference, and name the first step of the port that goes wrong.

    Each is a torch module, or the path of an ONNX model. They run with every op in float32, and
    the port also runs as it is. `port_inputs` serves a port with another signature.
    `backward=True` also compares the gradients. Both models are left as they were.
    """
    sides = (
        open_side(port, inputs if port_inputs is None else port_inputs, "port", backward),
        open_side(reference, inputs, "reference", backward),
    )
    with np.errstate(all="ignore"):
        run = _run_experiments(sides)
    for role, side in zip(_ROLES, sides, strict=True):
        if run.culprit and isinstance(side, TorchSide) and side.state.draws_random_numbers:
            reason = Inconclusive("random", (role,))
            run = run._replace(culprit=None, leaf=None, inconclusive=reason)
    return TraceComparison._of(run)


def _run_experiments(sides: Sequence[TorchSide | OnnxSide]) -> TraceRun:
    """Compare the two models in float32. If they agree, compare the port with its float32 run."""
    port = sides[_PORT]
    traces = [side.run_first() for side in sides]
    plan = _make_weight_plan(sides)
    # The results of single ops cost time and memory. They help to locate a bug, and to see a
    # slight one where jitter loosens the tolerance.
    is_jittered = plan is not None and any(plan.make_jitter(side, 0) for side in (0, 1))
    run = _compare_widened(sides, traces, plan, with_intermediates=is_jittered)
    if run.culprit and not is_jittered and not sides[_REFERENCE].why_unwidened:
        run = _compare_widened(sides, traces, plan, with_intermediates=True)
    unwidened = tuple(
        (role, side.why_unwidened)
        for role, side in zip(_ROLES, sides, strict=True)
        if side.why_unwidened
    )
    experiment = Experiment(port.dtype, unwidened=unwidened)
    run = run._replace(experiment=experiment)
    if not run.ok or plan is None or not isinstance(port, TorchSide) or port.why_unwidened:
        return run
    widened = port.run_widened({}) if plan.rounding[_PORT] else traces[_PORT]
    return _check_in_own_dtype(port, plan, widened, run, experiment)


def _compare_widened(
    sides: Sequence[TorchSide | OnnxSide],
    traces: list[Trace],
    plan: WeightPlan | None,
    *,
    with_intermediates: bool,
) -> TraceRun:
    """Compare the models with their weights rounded alike. New runs replace those in `traces`."""
    jitter_effects: list[dict[str, Array]] = [{}, {}]
    jittered = []
    for index, side in enumerate(sides):
        if plan is None or not isinstance(side, TorchSide):
            continue
        if side.why_unwidened:
            traces[index] = side.run_unchanged()
            continue
        if index == _REFERENCE and with_intermediates:
            side.intermediate_sizes = {x.size for x in traces[_PORT]._members.values()}
        if plan.rounding[index] or side.intermediate_sizes:
            traces[index] = side.run_widened(plan.rounding[index])
        draws = [plan.make_jitter(index, seed) for seed in range(_JITTER_DRAWS)]
        jittered.append(JitteredSide(side, plan.rounding[index], list(filter(None, draws))))
        runs = map(side.run_widened, jittered[-1].draws)
        jitter_effects[index] = measure_jitter(runs, traces[index], find_padding(traces[index]))
    can_reset_port = bool(jittered) and jittered[0].side is sides[_PORT]
    noise = KnownNoise(
        is_checked_by_step=can_reset_port,
        actual_jitter=jitter_effects[_PORT],
        expected_jitter=jitter_effects[_REFERENCE],
        jitter_covers_quantisation=not any(side.why_unwidened for side in sides),
    )
    matching = match_runs(traces[_PORT], traces[_REFERENCE], noise)
    run = judge_runs(matching)
    return sharpen_verdict(run, matching, jittered) if can_reset_port else run


def _make_weight_plan(sides: Sequence[TorchSide | OnnxSide]) -> WeightPlan | None:
    """Return the plan for the two models' weights, or None if neither is a torch module."""
    if not any(isinstance(side, TorchSide) for side in sides):
        return None
    from tensorprint.harness.traces.weight_plan import WeightPlan  # This imports torch.

    return WeightPlan([side.collect_tensors() for side in sides])


def _check_in_own_dtype(
    port: TorchSide, plan: WeightPlan, widened: Trace, passed: TraceRun, experiment: Experiment
) -> TraceRun:
    """Look for what widening hides: overflow, stray casts, compiled code and rounded buffers.

    `passed` is the verdict on the widened runs, which stands if nothing is found.
    """
    narrow = port.run_unchanged()
    # In 16 bits a ReLU's gradient flips here and there, so gradients only have to be finite.
    run = compare_runs(narrow, widened, KnownNoise(infers_dtypes=False), with_gradients=False)
    if run.culprit is None and (overflow := _find_overflow(narrow, widened)):
        run = run._replace(culprit=overflow, inconclusive=None)
    if run.culprit:
        return run._replace(experiment=experiment._replace(found_by="running as it is"))

    buffers = [name for name in port.buffer_names if name in plan.lost_digits[_PORT]]
    if buffers:
        jittered = port.run_widened(plan.make_jitter(_PORT, 0, buffers))
        if culprit := _find_magnified_rounding(jittered, narrow, widened, port.dtype):
            own_buffers = [name for name in buffers if name.startswith(culprit.step.name)]
            experiment = experiment._replace(
                found_by="jittering a buffer", buffers=tuple(own_buffers or buffers)
            )
            return passed._replace(culprit=culprit, experiment=experiment)
    return passed._replace(experiment=experiment._replace(is_narrow_run_inconclusive=not run.ok))


def _find_overflow(narrow: Trace, widened: Trace) -> Culprit | None:
    """Return the first step that has NaN or inf where the widened run has none."""
    for name, difference in measure_changes(narrow, widened, find_padding(widened)).items():
        if difference.rel_l2 == np.inf:
            return _blame_producer(narrow, name, np.inf)
    return None


def _find_magnified_rounding(
    jittered: Trace, narrow: Trace, widened: Trace, dtype: str
) -> Culprit | None:
    """Return the first step that jittering the buffers moves far more than the port's rounding.

    The error of a rounded `inv_freq` grows with the position; that of a batch norm's statistics
    does not.
    """
    padding = find_padding(widened)
    rounding = measure_changes(narrow, widened, padding)
    one_rounding = _ROUNDING_ERROR * dtypes.FLOAT_FORMATS[dtype].epsilon
    for name, effect in measure_changes(jittered, widened, padding).items():
        if name not in rounding:
            continue
        if effect.rel_l2 > _MAX_BUFFER_EFFECT * max(rounding[name].rel_l2, one_rounding):
            return _blame_producer(widened, name, effect.rel_l2)
    return None


def _blame_producer(trace: Trace, name: str, error: float) -> Culprit:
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
        pairing=Pairing(name, name, error, ok=False),
        counterpart=Label(name),
    )
