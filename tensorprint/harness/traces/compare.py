"""`compare_traces`: the order in which two traces are matched, judged and searched for a fault."""

from __future__ import annotations

import copy
import dataclasses
import math
import numbers
import os
from typing import Any

import numpy as np

from tensorprint.api.calls import ignore_caller_settings
from tensorprint.api.loading import load
from tensorprint.errors import BadValueError
from tensorprint.harness.tf32 import TF32_ERROR
from tensorprint.harness.traces import backward, inconclusive, near_ties, verdict
from tensorprint.harness.traces.activation import read_cached
from tensorprint.harness.traces.doubtful_passes import check_pass
from tensorprint.harness.traces.fault import Fault
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.localize import find_fault
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.outputs import (
    OutputCheck,
    PassedOutput,
    count_nans,
    measure_sensitivity,
)
from tensorprint.harness.traces.padding import find_paddings
from tensorprint.harness.traces.result import TraceComparison
from tensorprint.harness.traces.tolerance import KnownNoise
from tensorprint.harness.traces.trace import Trace
from tensorprint.reports.harness.trace_records import Inconclusive, TraceRun

# Gradients inherit the errors of the forward pass, so each backward step is allowed this quantile
# of those errors.
_FORWARD_ERROR_QUANTILE = 0.9
# A weight's gradient is a sum over all tokens that largely cancels, so it errs by more than a step.
_MIN_GRADIENT_ERROR = 2e-5


def compare_traces(actual: Any, expected: Any, *, noise: float = 0) -> TraceComparison:
    """Compare two runs' outputs, and name the first step that errs by more than rounding explains.

    Each run is a `Trace`, the path of a saved trace or of dumps, or any ordered collection of
    tensors. `noise` is the relative error that one correct step may add. Give it where the dtypes
    do not show that error, as with dumps of a quantised model.

    >>> x = np.linspace(1, 2, 64)
    >>> compare_traces({"a": x, "b": x**2, "c": x**3}, [x, x**2, x**4]).culprit
    'c'
    """
    if not isinstance(noise, numbers.Real) or not 0 <= noise < 1:
        raise BadValueError(f"noise={noise!r} is not allowed; use a share from 0 to below 1")
    runs = (load(x) if isinstance(x, str | os.PathLike) else x for x in (actual, expected))
    traces = tuple(map(Trace._of, runs))
    run = compare_runs(traces[0], traces[1], KnownNoise(per_step=float(noise)))
    if not run.ok and noise < TF32_ERROR and any(trace._allows_tf32 for trace in traces):
        run = _allow_for_tf32(run, *traces)
    return TraceComparison._of(run)


def _allow_for_tf32(strict: TraceRun, actual: Trace, expected: Trace) -> TraceRun:
    """Blame only an error that TF32 cannot explain. A smaller one may be a bug, so it is no pass."""
    lenient = compare_runs(actual, expected, KnownNoise(per_step=TF32_ERROR))
    if lenient.culprit:
        return lenient
    if not (lenient.ok or strict.culprit):
        return strict
    first = strict.culprit.tensor if strict.culprit else "the first tensor"
    return lenient._replace(inconclusive=Inconclusive("TF32", (first, f"{TF32_ERROR}")))


def compare_runs(
    actual: Trace, expected: Trace, noise: KnownNoise, *, with_gradients: bool = True
) -> TraceRun:
    """Match the tensors of two runs, and judge them."""
    return judge_runs(match_runs(actual, expected, noise), with_gradients=with_gradients)


@ignore_caller_settings
def match_runs(actual: Trace, expected: Trace, noise: KnownNoise) -> Matching:
    """Match the tensors of two forward passes."""
    if _count_shared(actual, expected, "half_checksums") > _count_shared(
        actual, expected, "checksums"
    ):
        actual, expected = _with_half_checksums(actual), _with_half_checksums(expected)
    paddings = find_paddings(actual, expected)
    return Matching(
        Graph(actual, paddings[0], expected), Graph(expected, paddings[1], actual), noise
    )


def _count_shared(actual: Trace, expected: Trace, field: str) -> int:
    ours, theirs = (
        {x for step in run._steps for x in getattr(step, field)} for run in (actual, expected)
    )
    return len(ours & theirs)


def _with_half_checksums(trace: Trace) -> Trace:
    """Return a copy whose checksums still identify a weight after it is rounded to float16."""
    trace = copy.copy(trace)
    trace._steps = [dataclasses.replace(x, checksums=x.half_checksums) for x in trace._steps]
    return trace


@ignore_caller_settings
def judge_runs(forward: Matching, *, with_gradients: bool = True) -> TraceRun:
    """Judge the forward passes. If they agree, and both runs have gradients, judge those too."""
    try:
        run = _judge_forward(forward)
        graphs = (forward.actual, forward.expected)
        has_gradients = [any(step.grads for step in graph.steps) for graph in graphs]
        if run.ok and with_gradients and all(has_gradients):
            return _judge_backward(run, forward)
        return run._replace(gradients="one side" if any(has_gradients) else None)
    finally:
        read_cached.cache_clear()


def _judge_forward(matching: Matching) -> TraceRun:
    """Look for a faulty step. If there is none, check that a wrong output would have failed."""
    run = verdict.summarize_matches(matching)
    if reason := inconclusive.check_recordings(matching):
        return run._replace(inconclusive=reason)
    outputs = OutputCheck(matching)
    run = run._replace(output_faults=tuple(outputs.faults))
    if fault := find_fault(matching, outputs.failed, {x.activation for x in outputs.passed}):
        if not outputs.faults and inconclusive.may_be_magnified_rounding(matching, fault):
            return _judge_leniently(run, matching, fault)
        return _report_fault(run, matching, fault)
    if outputs.faults:  # An output is missing or surplus, or a side result is wrong.
        steps, name = matching.actual.steps, outputs.faults[0].actual.removeprefix("buffer ")
        owners = [i for i, step in enumerate(steps) if step.contains(name) or name in step.outputs]
        step = max(owners or matching.actual.roots[-1:], key=lambda x: (len(steps[x].path), x))
        return run._replace(culprit=verdict.blame_step(matching.actual, step))
    # A constant 0 beside other outputs, such as an unused loss, has no sensitivity.
    ends = [x for x in outputs.passed if x.activation.size > 1 or x.activation.array.any()]
    ends = ends or outputs.passed
    if not ends and matching.matches:
        # Where a run stops early, its last match stands in for its output.
        last = next(reversed(matching.matches))
        ends = [PassedOutput(matching.matches[last][0], last)]
    sensitivities = (
        measure_sensitivity(end.pair, matching.tolerances[end.activation]) for end in ends
    )
    sensitivity = max(sensitivities, default=math.inf)
    return run._replace(
        inconclusive=check_pass(matching, outputs, sensitivity),
        sensitivity=sensitivity,
        remarks=tuple(outputs.remarks),
        nans=sum(map(count_nans, outputs.passed)),
    )


def _judge_leniently(run: TraceRun, matching: Matching, fault: Fault) -> TraceRun:
    """Allow as much as a correct step may magnify rounding. If that clears the port, give no verdict."""
    noise = matching.tolerance_model.noise._replace(allows_rare_gains=True)
    lenient = Matching(matching.actual, matching.expected, noise)
    if fault.activation not in lenient.matches:
        return _report_fault(run, matching, fault)
    rest = _judge_forward(lenient)
    reason = inconclusive.explain_slight_error(matching, fault.activation)
    return rest if rest.culprit else run._replace(inconclusive=reason)


def _judge_backward(forward_run: TraceRun, forward: Matching) -> TraceRun:
    """Compare the gradients of two runs whose forward passes agree, and return the verdict."""
    errors = [pair.difference.rel_l2 for pairs in forward.matches.values() for pair in pairs]
    forward_error = float(np.quantile(errors, _FORWARD_ERROR_QUANTILE))
    noise = forward.tolerance_model.noise
    matching = Matching(
        Graph(forward.actual.trace, forward.actual.paddings, forward.expected.trace, backward=True),
        Graph(
            forward.expected.trace, forward.expected.paddings, forward.actual.trace, backward=True
        ),
        noise._replace(per_step=max(noise.per_step, forward_error, _MIN_GRADIENT_ERROR)),
    )
    run = verdict.summarize_matches(matching)._replace(gradients="wrong")
    gradients = backward.GradientCheck(forward, matching)
    if fault := find_fault(matching, gradients.wrong):
        # A ReLU or a maximum may flip at a near tie, which changes its gradient.
        error = max((pair.difference.rel_l2 for pair in fault.pairs), default=1)
        if error < inconclusive.GROSS_ERROR and (
            matching.has_coarse_tolerance(fault.activation)
            or near_ties.may_have_flipped(forward, fault.step)
        ):
            return run._replace(inconclusive=Inconclusive("near tie", (fault.activation.name,)))
        return _report_fault(run, matching, fault)
    if gap := backward.find_one_sided_gradient(forward, matching):
        return run._replace(
            culprit=verdict.blame_step(matching.actual, gap.step), gradients=gap.kind
        )
    return forward_run._replace(
        pairs=forward_run.pairs + run.pairs,
        tensors=forward_run.tensors + run.tensors,
        gradients="agree",
        unchecked_gradients=tuple(gradients.unchecked),
    )


def _report_fault(run: TraceRun, matching: Matching, fault: Fault) -> TraceRun:
    """Add `fault` to the record, unless there is a reason not to blame the port for it."""
    if reason := inconclusive.check_fault(matching, fault):
        return run._replace(inconclusive=reason, output_faults=())
    return verdict.add_fault(run, matching, fault)
