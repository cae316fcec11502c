"""`compare_traces`: from two traces to the record of their comparison."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.api.calls import untraced
from tensorprint.api.paired_tree import PairedTree
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Tolerance
from tensorprint.errors import BadValueError
from tensorprint.formatting.numbers import rounded_up
from tensorprint.harness.result import TraceComparison
from tensorprint.harness.traces import backward, inconclusive
from tensorprint.harness.traces.difference import USUAL
from tensorprint.harness.traces.graph import Activation, Graph, find_padding, read_cached, to_real
from tensorprint.harness.traces.localize import Fault, Localizer
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.outputs import Outputs, count_nans, measure_sensitivity
from tensorprint.harness.traces.search import Link
from tensorprint.harness.traces.tolerance import Noise
from tensorprint.harness.traces.trace import Trace
from tensorprint.reports.comparison.records import Leaf
from tensorprint.reports.harness.traces import Culprit, Doubt, Named, Pairing, TraceRun


def compare_traces(actual: Any, expected: Any, *, noise: float = 0) -> TraceComparison:
    """Compare two runs' outputs, and name the first step that errs by more than rounding explains.

    Each is a `Trace`, a saved one, or any ordered collection of tensors. `noise` is the relative error
    that one correct step may add, where the tensors do not show it, as with dumps of a quantised model.

    >>> x = np.linspace(1, 2, 64)
    >>> compare_traces({"a": x, "b": x**2, "c": x**3}, [x, x**2, x**4]).culprit
    'c'
    """
    if not isinstance(noise, numbers.Real) or not 0 <= noise < 1:
        raise BadValueError(f"noise={noise!r} is not allowed; use a share from 0 to below 1")
    return TraceComparison._of(judge(Trace._of(actual), Trace._of(expected), Noise(float(noise))))


@untraced
def judge(actual: Trace, expected: Trace, noise: Noise, *, with_gradients: bool = True) -> TraceRun:
    try:
        padding = find_padding(actual, expected)
        forward = Matching(Graph(actual, padding), Graph(expected, padding), noise)
        run = _judge_forward(forward)
        has_gradients = [any(step.grads for step in trace._steps) for trace in (actual, expected)]
        if not (run.ok and with_gradients and all(has_gradients)):
            return run._replace(gradients="one side" if any(has_gradients) else None)
        # A gradient is computed from the forward pass's activations, and so has their errors too.
        errors = [link.difference.overall for links in forward.matches.values() for link in links]
        noise = noise._replace(stated=max(noise.stated, float(np.quantile(errors, 0.9))))
        graphs = (Graph(trace, padding, backward=True) for trace in (actual, expected))
        return _judge_backward(run, forward, Matching(next(graphs), next(graphs), noise))
    finally:
        read_cached.cache_clear()


def _judge_forward(matching: Matching) -> TraceRun:
    run = _record(matching)
    if doubt := inconclusive.doubt_the_runs(matching):
        return run._replace(doubt=doubt)
    outputs = Outputs(matching)
    run = run._replace(output_faults=tuple(outputs.faults))
    if fault := Localizer(matching, outputs.failed).find_fault():
        return _with_fault(run, matching, fault)
    if outputs.faults:  # One is missing or surplus.
        root = matching.actual.roots[-1]
        return run._replace(culprit=Culprit(_named_step(matching.actual, root), root + 1))
    # Where a run stops early, its last match stands for its output.
    ends = outputs.passed or [(links[0], x) for x, links in matching.matches.items()][-1:]
    sensitivity = max((measure_sensitivity(matching, *end) for end in ends), default=math.inf)
    return run._replace(
        doubt=inconclusive.doubt_the_pass(matching, outputs, sensitivity),
        sensitivity=sensitivity,
        remarks=tuple(outputs.remarks),
        nans=sum(count_nans(link) for link, _ in outputs.passed),
    )


def _judge_backward(run: TraceRun, forward: Matching, matching: Matching) -> TraceRun:
    failed = _record(matching)._replace(gradients="wrong")
    if fault := Localizer(matching, backward.find_wrong_gradients(forward, matching)).find_fault():
        errors = [link.difference.overall for link in fault.links]
        if matching.is_coarse(fault.activation) and max(errors, default=1) < inconclusive.GROSS:
            return failed._replace(doubt=Doubt("near tie", fault.activation.name))
        return _with_fault(failed, matching, fault)
    if (cut := backward.find_cut(forward, matching)) is not None:
        return failed._replace(
            culprit=Culprit(_named_step(matching.actual, cut), cut + 1), gradients="cut"
        )
    return run._replace(
        pairs=run.pairs + failed.pairs, tensors=run.tensors + failed.tensors, gradients="agree"
    )


def _record(matching: Matching) -> TraceRun:
    graph, tolerance = matching.actual, matching.tolerance
    formats = (
        name for name, fmt in dtypes.FLOAT_FORMATS.items() if fmt.epsilon >= tolerance.coarsest
    )
    precision = "quantised" if tolerance.is_quantised else next(formats, "8-bit")
    if precision in ("float32", "float64") and tolerance.has_jittered_weights:
        precision = "its weights'"
    pairs = tuple(_pairing(links, is_ok=True) for links in matching.matches.values())
    return TraceRun(
        len(graph.steps),
        len(graph.activations),
        pairs,
        precision,
        is_padded=graph.padding is not None,
    )


def _with_fault(run: TraceRun, matching: Matching, fault: Fault) -> TraceRun:
    if doubt := inconclusive.doubt_the_fault(matching, fault):
        return run._replace(doubt=doubt, output_faults=())
    graph, wrong = matching.actual, fault.activation
    links = _in_reference_order(fault.links) if fault.is_misordered else fault.links
    by_activation = {
        x: (near[:1], False)
        for x, near in matching.near.items()
        if near and x.number > wrong.number
    }
    by_activation |= {x: (parts, True) for x, parts in matching.matches.items()}
    by_activation |= {wrong: (links, False)} if links else {}
    pairs = {
        x: _pairing(by_activation[x][0], is_ok=by_activation[x][1])
        for x in graph.activations
        if x in by_activation
    }
    number = wrong.first_step if fault.step is None else fault.step
    given = [
        x
        for x in graph.named(graph.steps[number].inputs)
        if x in matching.matches and x is not wrong
    ]
    first_given = min(given, key=lambda x: x.is_trivial, default=None)
    moved = [
        old.actual_view
        for old, new in zip(fault.links, links, strict=True)
        if old.expected is not new.expected
    ]
    culprit = Culprit(
        _named_step(graph, number),
        number + 1,
        call=sum(step.path == graph.steps[number].path for step in graph.steps[: number + 1]),
        pairing=pairs.get(wrong) if links else None,
        counterpart=_named(matching.expected, links) if links else None,
        is_output=wrong in graph.outputs(number) or fault.before is None,
        tensor=wrong.name,
        usual_error=max((link.difference.levels[USUAL] for link in links), default=0),
        given=(pairs[first_given].error, _named(matching.expected, matching.matches[first_given]))
        if first_given
        else None,
        after=None if fault.after is None else _named_step(graph, fault.after),
        before=None if fault.before is None else _named_step(graph, fault.before),
        misordered=tuple(view.run or range(0) for view in moved) if fault.is_misordered else None,
        wanted=_named(matching.expected, [Link(wrong, fault.wanted)]) if fault.wanted else None,
        unchecked=tuple(dict.fromkeys(_named_step(graph, step) for step in fault.unchecked)),
    )
    return run._replace(
        pairs=tuple(pairs.values()), culprit=culprit, leaf=_compare_elements(matching, wrong, links)
    )


def _named_step(graph: Graph, number: int) -> Named:
    return Named(graph.steps[number].path, graph.steps[number].kind)


def _named(expected: Graph, links: Sequence[Link]) -> Named:
    """With its step's class, if it is all of that step's one output."""
    name, step = _expected_name(links), expected.steps[links[0].expected.first_step]
    return Named(name, step.kind if name == step.path else "")


def _expected_name(links: Sequence[Link]) -> str:
    names = [link.expected.name + link.expected_view.subscript() for link in links]
    owner = os.path.commonprefix(names).rpartition(".")[0]  # noqa: RUF071
    return " | ".join([names[0], *(name.removeprefix(f"{owner}.") for name in names[1:])])


def _pairing(links: Sequence[Link], *, is_ok: bool) -> Pairing:
    squares = sum(min(link.difference.overall, 1e150) ** 2 * link.size for link in links)
    error = math.sqrt(squares / sum(link.size for link in links))
    own = links[0].actual.name + (links[0].actual_view.subscript() if len(links) == 1 else "")
    return Pairing(own, _expected_name(links), error if error < 1e100 else math.inf, is_ok)


def _in_reference_order(parts: Sequence[Link]) -> list[Link]:
    """The parts of a fused activation, each against what the reference makes at that place."""
    links, start = list[Link](), 0
    for link in sorted(parts, key=lambda link: link.expected.number):
        run = link.actual_view.run and range(start, start + len(link.actual_view.run))
        links.append(dataclasses.replace(link, actual_view=link.actual_view._replace(run=run)))
        start += len(run or ())
    return links


def _compare_elements(matching: Matching, wrong: Activation, links: Sequence[Link]) -> Leaf | None:
    """By the rule that each element is within what a usual row may be off by, or half of the error."""
    if not links:
        return None
    sides = zip(*(link.arrays() for link in links), strict=True)
    actual, expected = (np.concatenate(side, links[0].actual_view.axis) for side in sides)
    sizes = np.abs(to_real(expected))
    error = max(link.difference.overall for link in links)
    allowed = min(matching.allowed(wrong), error / 2) if wrong.format else 0
    typical = float(np.median(sizes[np.isfinite(sizes)])) if np.isfinite(sizes).any() else 0
    rule = Tolerance(*(float(rounded_up(x)) if x else 0 for x in (allowed, allowed * typical)))
    record = PairedTree.of(actual, expected, CompareOptions(rule, True, False)).examined(
        diagnose=True
    )
    assert isinstance(record, Leaf)
    # No tolerance was chosen, so none is to be suggested.
    outcome = dataclasses.replace(record.outcome, suggests_tolerance=False)
    return None if record.ok else record._replace(outcome=outcome)
