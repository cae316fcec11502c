"""`check_port`: the runs that it makes of two live models, and the order in which it judges them.

A widened run computes every op in float32. `jitter.py` says what a jittered run is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.compare import compare_runs, judge_runs, match_runs
from tensorprint.harness.traces.correction import JitteredSide, sharpen_verdict
from tensorprint.harness.traces.differentiation import pair_outputs
from tensorprint.harness.traces.jitter import measure_jitter
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.onnx_side import OnnxSide
from tensorprint.harness.traces.own_dtype import check_in_own_dtype, is_clamped
from tensorprint.harness.traces.padding import find_padding
from tensorprint.harness.traces.repair import blame_by_repair
from tensorprint.harness.traces.resets import Resets, can_be_reset, collect_targets
from tensorprint.harness.traces.result import TraceComparison
from tensorprint.harness.traces.sides import PORT, REFERENCE, open_side
from tensorprint.harness.traces.tolerance import KnownNoise
from tensorprint.harness.traces.torch_side import TorchSide
from tensorprint.harness.traces.trace import Trace
from tensorprint.reports.harness.trace_records import (
    Culprit,
    Experiment,
    Inconclusive,
    Label,
    OutputNote,
    TraceRun,
)

if TYPE_CHECKING:
    from tensorprint.harness.traces.weight_plan import WeightPlan

_ROLES = ("port", "reference")
_JITTER_DRAWS = 3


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
    modules = [side for side in sides if isinstance(side, TorchSide)]
    # Two models in one dtype round their constants alike, and one may hold the rounded number.
    if len(modules) == 2 and modules[0].weight_dtype == modules[1].weight_dtype:
        modules[0].widens_constants = modules[1].widens_constants = False
    with np.errstate(all="ignore"):
        run = _run_backward_experiments(*modules) if backward else _run_experiments(sides)
        if backward and not all(side.differentiates_inputs for side in modules):
            run = run._replace(remarks=(*run.remarks, OutputNote("no input gradients", "", "")))
        if run.ok:
            run = _judge_second_call(run, sides)
        if reason := _find_unsteady_side(run, sides):
            run = run._replace(culprit=None, leaf=None, inconclusive=reason, experiment=None)
    return TraceComparison._of(run)


def _find_unsteady_side(
    run: TraceRun, sides: Sequence[TorchSide | OnnxSide]
) -> Inconclusive | None:
    """Return why a verdict may not hold for another run, if random numbers or state decide it."""
    modules = {role: x for role, x in zip(_ROLES, sides, strict=True) if isinstance(x, TorchSide)}
    # A fault that comes before any draw stands.
    pairing = run.culprit.pairing if run.culprit and not run.has_wrong_gradients else None
    tensors = dict(zip(_ROLES, pairing[:2], strict=True)) if pairing else {}
    judged = modules.items() if run.ok or run.culprit else ()
    random = [role for role, side in judged if side.depends_on_draws(tensors.get(role))]
    if run.ok:  # With the same seed, two random models are to agree.
        return Inconclusive("lucky draw", tuple(random)) if len(random) == 1 else None
    if random:
        return Inconclusive("random", tuple(random))
    unrepeatable = (role for role, side in modules.items() if not side.is_repeatable())
    return next((Inconclusive("unrepeatable", (role,)) for role in unrepeatable), None)


def _judge_second_call(passed: TraceRun, sides: Sequence[TorchSide | OnnxSide]) -> TraceRun:
    """Compare two calls in a row, if both models remember something of the first."""
    calls = [side.try_second_call() if isinstance(side, TorchSide) else "repeats" for side in sides]
    port, reference = sides
    if isinstance(port, TorchSide):
        if isinstance(reference, TorchSide) and calls == ["remembers", "remembers"]:
            with port.calling_twice(), reference.calling_twice():
                run = _run_experiments(sides)
            return passed if run.ok else run
        if calls == ["raises", "remembers"]:
            return passed._replace(inconclusive=Inconclusive("raises"))
        if calls[PORT] == "remembers" and port.state.overwrites_weights:
            return passed._replace(inconclusive=Inconclusive("overwrites"))
    notes = [
        OutputNote(call, role, "")
        for role, call in zip(_ROLES, calls, strict=True)
        if call != "repeats" and calls[PORT] != calls[REFERENCE]
    ]
    return passed._replace(remarks=(*passed.remarks, *notes))


def _run_backward_experiments(port: TorchSide, reference: TorchSide) -> TraceRun:
    """Compare the models under the same upstream gradients: of all outputs, then of the scalars."""
    sides = (port, reference)
    traces = [side.run_first() for side in sides]
    pairs = pair_outputs(port.upstream, reference.upstream)

    def run_with_seeds(pairs: list[tuple[str, str]]) -> TraceRun:
        for index, side in enumerate(sides):
            seeds = {pair[index]: seed for seed, pair in enumerate(pairs)}
            if seeds and seeds != side.upstream.seeds:
                side.upstream.seeds = seeds
                traces[index] = side.run_first()
        return _run_experiments(sides, traces)

    run = run_with_seeds(pairs)
    if run.culprit or (run.inconclusive and run.inconclusive.kind != "upstream"):
        return run
    outputs = {x: (port.upstream.outputs[x[0]], reference.upstream.outputs[x[1]]) for x in pairs}
    for ours, theirs in outputs.values():
        if ours.requires_grad != theirs.requires_grad:
            root = Culprit(Label("", traces[PORT]._steps[0].kind), number=1)
            return run._replace(culprit=root, inconclusive=None, gradients="detached")
    # Beside the gradient of many logits, that of a loss is too small to be seen.
    live = [pair for pair in pairs if outputs[pair][PORT].requires_grad]
    scalars = [pair for pair in live if math.prod(outputs[pair][PORT].shape) == 1]
    second = run_with_seeds(scalars) if run.ok and 0 < len(scalars) < len(live) else run
    return run if second.ok else second


def _run_experiments(
    sides: Sequence[TorchSide | OnnxSide], traces: list[Trace] | None = None
) -> TraceRun:
    """Compare the two models in float32. If they agree, compare the port with its float32 run."""
    port = sides[PORT]
    traces = traces or [side.run_first() for side in sides]
    plan = _make_weight_plan(sides, traces)
    # The results of single ops cost time and memory. They help to locate a bug, and to see a
    # slight one where jitter loosens the tolerance.
    is_jittered = plan is not None and any(plan.make_jitter(side, 0) for side in (0, 1))
    run = _compare_widened(sides, traces, plan, with_intermediates=is_jittered)
    if run.culprit and not is_jittered and not sides[REFERENCE].why_unwidened:
        run = _compare_widened(sides, traces, plan, with_intermediates=True)
    unwidened = tuple(
        (role, side.why_unwidened)
        for role, side in zip(_ROLES, sides, strict=True)
        if side.why_unwidened
    )
    experiment = Experiment(port.dtype, unwidened=unwidened)
    if plan and plan.rounding[REFERENCE] and port.dtype == "float32":
        experiment = experiment._replace(has_rounded_weights=True)
    if run.culprit and is_clamped(traces[PORT], run.culprit.tensor, port.dtype):
        experiment = experiment._replace(found_by="a clamp")
    run = run._replace(experiment=experiment)
    if not run.ok or plan is None or not isinstance(port, TorchSide) or port.why_unwidened:
        return run
    widened = port.run_widened({}) if plan.rounding[PORT] else traces[PORT]
    return check_in_own_dtype(port, plan, widened, run, experiment)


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
        if index == REFERENCE and with_intermediates:
            side.intermediate_sizes = {x.size for x in traces[PORT]._members.values()}
            side.records_parts = isinstance(sides[PORT], OnnxSide)
        if plan.rounding[index] or side.intermediate_sizes:
            traces[index] = side.run_widened(plan.rounding[index])
        draws = [plan.make_jitter(index, seed) for seed in range(_JITTER_DRAWS)]
        jittered.append(JitteredSide(side, plan.rounding[index], list(filter(None, draws))))
        runs = map(side.run_widened, jittered[-1].draws)
        jitter_effects[index] = measure_jitter(runs, traces[index], find_padding(traces[index]))
    can_reset_port = bool(jittered) and jittered[0].side is sides[PORT]
    noise = KnownNoise(
        # Widened ops round nothing to 16 bits, though a lookup returns a weight's 16-bit values.
        infers_dtypes=any(side.why_unwidened for side in sides),
        is_checked_by_step=can_reset_port,
        actual_jitter=jitter_effects[PORT],
        expected_jitter=jitter_effects[REFERENCE],
        jitter_covers_quantisation=not any(side.why_unwidened for side in sides),
    )
    matching = match_runs(traces[PORT], traces[REFERENCE], noise)
    run = judge_runs(matching)
    if not can_reset_port:
        return run
    if run.gradients == "wrong":
        run = _judge_gradients_at_same_point(matching, jittered[0])
    run = sharpen_verdict(run, matching, jittered)
    is_last_comparison = with_intermediates or sides[REFERENCE].why_unwidened
    if not is_last_comparison or run.has_wrong_gradients:
        return run
    run_trial = functools.partial(jittered[0].side.run_trial, jittered[0].edits, traces[PORT])
    return blame_by_repair(run, matching, run_trial)


def _judge_gradients_at_same_point(matching: Matching, port: JitteredSide) -> TraceRun:
    """Differentiate the port at the reference's values, so that no ReLU flips at a near tie."""
    matches = {x.name: pairs for x, pairs in matching.matches.items() if can_be_reset(x)}
    resets = Resets(port.side, collect_targets(matches), matching.actual.padding)
    trace = resets.run(port.edits)
    trace._members |= resets.targets._members
    run = compare_runs(trace, matching.expected.trace, matching.tolerance_model.noise)
    if not run.ok:
        return run
    return judge_runs(matching, with_gradients=False)._replace(
        gradients=run.gradients, unchecked_gradients=run.unchecked_gradients
    )


def _make_weight_plan(
    sides: Sequence[TorchSide | OnnxSide], traces: Sequence[Trace]
) -> WeightPlan | None:
    """Return the plan for the two models' weights, or None if neither is a torch module."""
    if not any(isinstance(side, TorchSide) for side in sides):
        return None
    from tensorprint.harness.traces.weight_plan import WeightPlan  # This imports torch.

    errors = [
        {step.weight_noise for step in trace._steps if isinstance(side, TorchSide)}
        for side, trace in zip(sides, traces, strict=True)
    ]
    return WeightPlan([side.collect_tensors() for side in sides], errors)
