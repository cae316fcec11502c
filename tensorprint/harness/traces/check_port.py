"""`check_port`: the runs that it makes of two models, and the order in which it judges them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.result import TraceComparison
from tensorprint.harness.traces.compare import judge
from tensorprint.harness.traces.difference import SCALE, Difference, measure
from tensorprint.harness.traces.graph import Activation, find_padding, read_cached, to_real
from tensorprint.harness.traces.models import Edits, OnnxSide, TorchSide, open_side
from tensorprint.harness.traces.tolerance import Noise
from tensorprint.harness.traces.trace import Trace
from tensorprint.reports.harness.traces import Culprit, Doubt, Experiment, Named, Pairing, TraceRun

_DRAWS = 3  # of the jitter
_MAGNIFIED = (
    3  # times the port's other rounding: a buffer's should move a step no more than that does
)


def check_port(
    port: Any,
    reference: Any,
    inputs: Sequence[Any] | Mapping[str, Any],
    *,
    port_inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    backward: bool = False,
) -> TraceComparison:
    """Run a port and its reference in float32 and as they are, and name the first step that goes wrong.

    Each is a torch module, or the path of an ONNX model. `port_inputs` serves a port with another
    signature. `backward=True` also compares the gradients. Both models are left as they were.
    """
    ours = open_side(port, inputs if port_inputs is None else port_inputs, "port", backward)
    theirs = open_side(reference, inputs, "reference", backward)
    with np.errstate(all="ignore"):
        run = _check(ours, theirs)
    for role, side in (("port", ours), ("reference", theirs)):
        if run.culprit and isinstance(side, TorchSide) and side.state.is_random:
            run = run._replace(culprit=None, leaf=None, doubt=Doubt("random", role))
    return TraceComparison._of(run)


def _check(port: TorchSide | OnnxSide, reference: TorchSide | OnnxSide) -> TraceRun:
    sides = port, reference
    traces = [side.run_first() for side in sides]
    measured: list[dict[str, Array]] = [{}, {}]
    plan = None
    if any(isinstance(side, TorchSide) for side in sides):
        from tensorprint.harness.model_weights import WeightPlan

        plan = WeightPlan([side.tensors if isinstance(side, TorchSide) else {} for side in sides])
        for nth, side in enumerate(sides):
            if isinstance(side, TorchSide) and side.unwidened:
                traces[nth] = side.run(None)
            elif isinstance(side, TorchSide):
                traces[nth] = side.run(plan.rounding[nth]) if plan.rounding[nth] else traces[nth]
                measured[nth] = _measure_jitter(
                    side, traces[nth], [plan.jitter(nth, seed) for seed in range(_DRAWS)]
                )
    unwidened = tuple(
        (role, s.unwidened)
        for role, s in zip(("port", "reference"), sides, strict=True)
        if s.unwidened
    )
    experiment = Experiment(port.dtype, unwidened=unwidened)
    noise = Noise(measured=(measured[0], measured[1]), has_measured_quantisation=not unwidened)
    run = judge(traces[0], traces[1], noise)._replace(experiment=experiment)
    if not run.ok or plan is None or not isinstance(port, TorchSide) or port.unwidened:
        return run
    # Widening hides overflow, stray casts and what compiling does, so the port runs as it is too.
    widened = port.run({}) if plan.rounding[0] else traces[0]
    narrow = port.run(None)
    # In 16 bits a ReLU's gradient flips here and there, so gradients are only held to be finite.
    as_it_is = judge(narrow, widened, Noise(trusts_grids=False), with_gradients=False)
    as_it_is = as_it_is if as_it_is.culprit else _find_overflow(as_it_is, narrow, widened)
    if as_it_is.culprit:
        return as_it_is._replace(experiment=experiment._replace(found_by="running as it is"))
    buffers = [name for name in port.buffers if name in plan.rounded[0]]
    if buffers and (culprit := _find_magnified(port, plan.jitter(0, 0, buffers), narrow, widened)):
        own = [name for name in buffers if name.startswith(culprit.step.name)] or buffers
        return run._replace(
            culprit=culprit,
            experiment=experiment._replace(found_by="jittering a buffer", buffers=tuple(own)),
        )
    return run._replace(experiment=experiment._replace(is_unsure_as_it_is=not as_it_is.ok))


def _differences(moved: Trace, still: Trace) -> dict[str, Difference]:
    """Between two runs of one model, for each float tensor that has the same shape in both."""
    padding = find_padding(still)

    @functools.cache
    def between(*sources: Any) -> Difference:
        return measure(*(to_real(Activation("", source, padding).array) for source in sources))

    pairs = ((name, source, still._members.get(name)) for name, source in moved._members.items())
    differences = {
        n: between(a, b)
        for n, a, b in pairs
        if b and a.shape == b.shape and a.size and a.dtype.kind not in "biu"
    }
    read_cached.cache_clear()
    return differences


def _measure_jitter(side: TorchSide, trace: Trace, draws: Sequence[Edits]) -> dict[str, Array]:
    levels: dict[str, Array] = {}
    for edits in filter(None, draws):
        for name, difference in _differences(side.run(edits), trace).items():
            # The common factor is one number, so a few draws may all leave it near 0.
            difference.levels[SCALE] = max(2 * difference.levels[SCALE], difference.overall / 8)
            levels[name] = np.maximum(
                levels.get(name, 0), np.nan_to_num(difference.levels, posinf=0)
            )
    return levels


def _blame(trace: Trace, name: str, error: float) -> Culprit:
    steps = trace._steps
    number = max(
        n
        for n, step in enumerate(steps)
        if name in (*step.inputs, *step.outputs, *step.grads.values(), *step.weight_grads)
    )
    number = (steps[number].parent or 0) if name in steps[number].inputs else number
    step = Named(steps[number].path, steps[number].kind)
    return Culprit(
        step,
        number + 1,
        1,
        Pairing(name, name, error, False),
        Named(name),
        name,
        name in steps[number].outputs,
    )


def _find_overflow(run: TraceRun, narrow: Trace, widened: Trace) -> TraceRun:
    """Whatever else is unsure, a NaN or an inf that the wider run lacks is wrong."""
    name = next(
        (
            n
            for n, difference in _differences(narrow, widened).items()
            if difference.overall == np.inf
        ),
        None,
    )
    return run if name is None else run._replace(doubt=None, culprit=_blame(narrow, name, np.inf))


def _find_magnified(port: TorchSide, edits: Edits, narrow: Trace, widened: Trace) -> Culprit | None:
    """A rounded `inv_freq` grows with the position. The statistics of a batch norm do not."""
    own, least = (
        _differences(narrow, widened),
        sys.modules["torch"].finfo(getattr(sys.modules["torch"], port.dtype)).eps / 5,
    )
    for name, effect in _differences(port.run(edits), widened).items():
        if name in own and effect.overall > _MAGNIFIED * max(own[name].overall, least):
            return _blame(widened, name, effect.overall)
    return None
