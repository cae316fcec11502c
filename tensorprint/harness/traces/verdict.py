"""Turning a matching and its fault into plain records, which hold no reference to the traces."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence

import numpy as np

from tensorprint import dtypes
from tensorprint.api.paired_tree import PairedTree
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Tolerance
from tensorprint.formatting.numbers import format_rounded_up
from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.difference import MEDIAN_ROW
from tensorprint.harness.traces.fault import Fault
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.tolerance import ToleranceModel
from tensorprint.reports.comparison.records import Leaf
from tensorprint.reports.harness.trace_records import (
    Culprit,
    Label,
    MatchedInput,
    Pairing,
    TraceRun,
)

_MAX_FINITE_ERROR = 1e100  # A larger error counts as infinite, so that its square cannot overflow.


def summarize_matches(matching: Matching) -> TraceRun:
    """Return the record of a comparison that has its matches, but no verdict yet."""
    graph = matching.actual
    return TraceRun(
        steps=len(graph.steps),
        tensors=len(graph.activations),
        pairs=tuple(_make_pairing(pairs, ok=True) for pairs in matching.matches.values()),
        precision=_name_precision(matching.tolerance_model),
        is_padded=any(padding is not None for padding in graph.paddings),
    )


def blame_step(graph: Graph, step: int) -> Culprit:
    """Return a step as the culprit, with no tensor as evidence."""
    path = graph.steps[step].path
    call = sum(earlier.path == path for earlier in graph.steps[: step + 1])
    return Culprit(_label_step(graph, step), number=step + 1, call=call)


def add_fault(run: TraceRun, matching: Matching, fault: Fault) -> TraceRun:
    """Return `run` with the culprit, the errors after it, and the comparison of its tensor."""
    graph, wrong = matching.actual, fault.activation
    step = wrong.first_step if fault.step is None else fault.step
    pairs = _restore_reference_order(fault.pairs) if fault.is_misordered else fault.pairs
    pairings = _list_pairings(matching, wrong, pairs)
    culprit = blame_step(graph, step)._replace(
        tensor=fault.repaired_name or wrong.name,
        is_repaired=bool(fault.repaired_name),
        is_output=wrong in graph.get_outputs(step) or fault.next_child is None,
        has_odd_weights=fault.has_odd_weights,
        is_weight_shared=_is_gradient_of_shared_weight(matching, wrong),
        matched_input=_find_matched_input(matching, step, wrong),
        unchecked=tuple(dict.fromkeys(_label_step(graph, other) for other in fault.unchecked)),
    )
    if pairs:
        culprit = culprit._replace(
            pairing=pairings[wrong],
            counterpart=_label_expected(matching.expected, pairs),
            reordered=pairs[0].is_reordered,
            median_row_error=max(pair.difference.errors[MEDIAN_ROW] for pair in pairs),
        )
    if fault.previous_child is not None:
        culprit = culprit._replace(previous_child=_label_step(graph, fault.previous_child))
    if fault.next_child is not None:
        culprit = culprit._replace(next_child=_label_step(graph, fault.next_child))
    if fault.expected_input is not None:
        label = _label_expected(matching.expected, [Pair(wrong, fault.expected_input)])
        culprit = culprit._replace(expected_input=label)
    if fault.is_misordered:
        moved = [
            matched.actual_view.run or range(0)
            for matched, restored in zip(fault.pairs, pairs, strict=True)
            if matched.expected is not restored.expected
        ]
        culprit = culprit._replace(misordered_columns=tuple(moved))
    # If the right order is not known, the elements differ from their pairs only by rounding.
    is_comparable = pairs and culprit.misordered_columns != ()
    leaf = _compare_elements(matching, wrong, pairs) if is_comparable else None
    return run._replace(pairs=tuple(pairings.values()), culprit=culprit, leaf=leaf)


def _is_gradient_of_shared_weight(matching: Matching, wrong: Activation) -> bool:
    """Return whether it is the gradient of a weight that different modules of either run hold."""
    step = matching.actual.steps[wrong.first_step]
    return wrong.name in step.weight_grads and any(
        len({graph.steps[call].path for call in graph.steps_by_checksum.get(checksum, ())}) > 1
        for graph in (matching.actual, matching.expected)
        for checksum in step.checksums
    )


def _name_precision(model: ToleranceModel) -> str:
    """Return the word for the coarsest rounding among the matches, such as "bfloat16"."""
    if model.is_quantised:
        return "quantised"
    # If the forward pass is exact, any error is that of the gradients.
    rounding = model.coarsest_rounding or dtypes.FLOAT_FORMATS["float32"].epsilon
    for name, float_format in dtypes.FLOAT_FORMATS.items():
        if float_format.epsilon >= rounding:
            is_wide = name in ("float32", "float64")
            return "its weights'" if is_wide and model.has_jittered_weights else name
    return "8-bit"


def _list_pairings(
    matching: Matching, wrong: Activation, wrong_pairs: Sequence[Pair]
) -> dict[Activation, Pairing]:
    """Return, in order, the matches, the first wrong activation, and the near misses after it."""
    pairings = {}
    for activation in matching.actual.activations:
        near_misses = matching.near_misses.get(activation)
        if activation is wrong and wrong_pairs:
            pairings[activation] = _make_pairing(wrong_pairs, ok=False)
        elif activation in matching.matches:
            pairings[activation] = _make_pairing(matching.matches[activation], ok=True)
        elif near_misses and activation.index > wrong.index:
            pairings[activation] = _make_pairing(near_misses[:1], ok=False)
    return pairings


def _find_matched_input(matching: Matching, step: int, wrong: Activation) -> MatchedInput | None:
    """Return the step's first input that matches. A mask or indices count only as a last resort."""
    inputs = matching.actual.look_up(matching.actual.steps[step].inputs)
    matched = [x for x in inputs if x in matching.matches and x is not wrong]
    if not matched:
        return None
    pairs = matching.matches[min(matched, key=lambda activation: activation.is_trivial)]
    return MatchedInput(_combine_errors(pairs), _label_expected(matching.expected, pairs))


def _label_step(graph: Graph, step: int) -> Label:
    return Label(graph.steps[step].path, graph.steps[step].kind)


def _label_expected(expected: Graph, pairs: Sequence[Pair]) -> Label:
    """Label the reference's side of `pairs`. A module's whole, only output gets the module's class."""
    name = _join_expected_names(pairs)
    step = expected.steps[pairs[0].expected.first_step]
    return Label(name, step.kind if name == step.path else "")


def _join_expected_names(pairs: Sequence[Pair]) -> str:
    """Return text such as `attn.q_proj | k_proj | v_proj`, with the common path given once."""
    first, *others = [pair.expected.name + pair.expected_view.subscript() for pair in pairs]
    common_path = os.path.commonprefix([first, *others]).rpartition(".")[0]  # noqa: RUF071
    return " | ".join([first, *(name.removeprefix(f"{common_path}.") for name in others)])


def _make_pairing(pairs: Sequence[Pair], *, ok: bool) -> Pairing:
    """Return the record of one activation, given a pair for each of its parts."""
    name = pairs[0].actual.name
    if len(pairs) == 1:
        name += pairs[0].actual_view.subscript()
    return Pairing(name, _join_expected_names(pairs), _combine_errors(pairs), ok)


def _combine_errors(pairs: Sequence[Pair]) -> float:
    """Return the root mean square of the pairs' relative errors, weighted by their sizes."""
    if not all(pair.difference.rel_l2 < _MAX_FINITE_ERROR for pair in pairs):
        return math.inf
    squares = sum(pair.difference.rel_l2**2 * pair.size for pair in pairs)
    return math.sqrt(squares / sum(pair.size for pair in pairs))


def _restore_reference_order(parts: Sequence[Pair]) -> list[Pair]:
    """Pair each column range of a fused activation with what the reference's order puts there."""
    pairs = []
    start = 0
    for pair in sorted(parts, key=lambda pair: pair.expected.index):
        view = pair.actual_view
        if view.run:
            stop = start + len(view.run)
            view = view._replace(run=range(start, stop))
            start = stop
        pairs.append(dataclasses.replace(pair, actual_view=view))
    return pairs


def _compare_elements(matching: Matching, wrong: Activation, pairs: Sequence[Pair]) -> Leaf | None:
    """Compare the wrong activation element by element, to show where it differs and diagnose why.

    An element may be off by the tolerance of a row, but by no more than half of the whole error.
    """
    actual_parts, expected_parts = zip(*(pair.read_arrays() for pair in pairs), strict=True)
    actual = np.concatenate(actual_parts, pairs[0].actual_view.axis)
    expected = np.concatenate(expected_parts, pairs[0].actual_view.axis)
    error = max(pair.difference.rel_l2 for pair in pairs)
    rtol = min(matching.get_row_tolerance(wrong), error / 2) if wrong.format else 0
    magnitudes = np.abs(to_real_float64(expected))
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    atol = rtol * float(np.median(magnitudes)) if magnitudes.size else 0
    rule = Tolerance(*(float(format_rounded_up(bound)) if bound else 0 for bound in (rtol, atol)))
    tree = PairedTree.of(actual, expected, CompareOptions(rule, True, False))
    leaf = tree.examine(diagnose=True)
    assert isinstance(leaf, Leaf)
    if leaf.ok:
        return None
    # The user chose no tolerance, so the report should not suggest another.
    return leaf._replace(result=dataclasses.replace(leaf.result, suggests_tolerance=False))
