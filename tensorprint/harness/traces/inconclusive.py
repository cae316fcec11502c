"""The reasons why two runs cannot be compared, or why a fault in them is blamed on no step."""

from __future__ import annotations

import itertools
import re
from collections import Counter

from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.difference import MEDIAN_ROW
from tensorprint.harness.traces.fault import Fault
from tensorprint.harness.traces.gains import is_mostly_gain
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.near_ties import is_explained_by_rerouting, is_given_other_choices
from tensorprint.harness.traces.output_pairs import pair_names
from tensorprint.harness.traces.search import UNRELATED_DISTANCE, Pair
from tensorprint.harness.traces.trace import Step
from tensorprint.reports.harness.trace_records import Inconclusive

GROSS_ERROR = 0.25  # A comparison that would pass an error this large has shown nothing.
_MIN_CLEAR_RATIO = 1.5  # Where rounding has grown large, it may exceed its tolerance by this much.


def check_recordings(matching: Matching) -> Inconclusive | None:
    """Return why the two recordings cannot be compared at all, if they cannot."""
    for side, graph in (("port", matching.actual), ("reference", matching.expected)):
        if not graph.activations or (graph.roots and graph.final_output is None):
            return Inconclusive("no output" if graph.roots else "empty", (side,))
    calls = (_count_calls(matching.actual), _count_calls(matching.expected))
    if all(calls) and calls[0] != calls[1]:
        return Inconclusive("calls", calls)
    return None


def check_fault(matching: Matching, fault: Fault) -> Inconclusive | None:
    """Return why the port may not be to blame for `fault`, if there is a reason."""
    for roots in zip(matching.actual.roots, matching.expected.roots, strict=False):
        # The inputs of later calls may differ through the fault, as generated tokens do.
        if roots[0] <= fault.activation.first_step and (
            names := _find_different_input(matching, *roots)
        ):
            return Inconclusive("upstream" if matching.actual.is_backward else "inputs", names)
    is_related = any(
        pair.distance < UNRELATED_DISTANCE or pair.expected.name == pair.actual.name
        for pair in fault.pairs
    )
    if not matching.matches and not is_related:
        return Inconclusive("unpaired")
    wrong = fault.activation
    if not fault.pairs and (calls := _count_uneven_calls(matching, fault.step)):
        return Inconclusive("loop", (wrong.name, *calls))
    if matching.actual.is_quantised_activation(wrong):
        return Inconclusive("codes", (wrong.name,))
    if matching.has_coarse_tolerance(wrong) and (
        wrong.format is None
        or is_given_other_choices(matching, fault.step)
        or is_explained_by_rerouting(matching, fault)
    ):
        return Inconclusive("near tie", (wrong.name,))
    if fault.is_contained and _may_be_own_form(matching, fault):
        return Inconclusive("own form", (wrong.name,))
    if last := _find_last_match_if_unordered(matching):
        return Inconclusive("unordered", (last,))
    is_marginal = any(
        1 < matching.compute_error_ratio(x, wrong) < _MIN_CLEAR_RATIO for x in fault.pairs
    )
    tolerance = matching.get_row_tolerance(wrong)
    # Under a tolerance of 100%, rounding has spoilt the run before this tensor.
    if (is_marginal and tolerance > GROSS_ERROR / 2) or tolerance > 1:
        return Inconclusive("insensitive")
    # With no counterpart, the only evidence is that the run ends wrong. Rounding may do that too.
    errors = (x.difference.errors[MEDIAN_ROW] for pairs in matching.matches.values() for x in pairs)
    if not fault.pairs and max(errors, default=0) > GROSS_ERROR:
        return Inconclusive("insensitive")
    return None


def _may_be_own_form(matching: Matching, fault: Fault) -> bool:
    """Return whether a tensor that does the outputs no harm may be off by design."""
    wrong = fault.activation
    if matching.has_coarse_tolerance(wrong):  # The tensors just before it match nothing either.
        return bool(fault.unchecked) and fault.next_child is not None
    is_tap = not matching.actual.steps[wrong.first_step].is_module
    has_namesake = matching.is_name_binding(wrong.name) and wrong.name in matching.expected.by_name
    unmatched = [x for x in matching.actual.activations if x not in matching.matches]
    return is_tap and not has_namesake and sum(not x.is_trivial for x in unmatched) > 1


def _find_last_match_if_unordered(matching: Matching) -> str | None:
    """Return the reference's last match, if the port's tensors have been sorted by their names.

    `jax.jit` sorts a dict's keys, and a folder has no order. Its first wrong tensor is then unknown.
    """
    graph = matching.actual
    if not graph.is_flat:
        return None
    names = [re.sub(r"\d+", lambda digits: digits[0].zfill(9), x.name) for x in graph.activations]
    matched = [x for x in matching.matches if not x.is_trivial]
    unmatched = [x for x in graph.activations if x not in matching.matches and not x.is_trivial]
    if names != sorted(names) or len(unmatched) < 2:
        return None
    partners = {x: matching.get_partners(x)[0] for x in matched}
    for first, second in itertools.pairwise(matched):
        # Numbers give a true order, and letters do not.
        characters = zip(names[first.index], names[second.index], strict=False)
        is_by_numbers = next((x + y for x, y in characters if x != y), "").isdigit()
        if not is_by_numbers and partners[first].index > partners[second].index:
            return max(partners.values(), key=lambda x: x.index).name
    return None


def may_be_magnified_rounding(matching: Matching, fault: Fault) -> bool:
    """Return whether the fault's tensor is only slightly off, in a step that may be correct."""
    model = matching.tolerance_model
    if model.noise.allows_rare_gains or fault.is_misordered or fault.has_odd_weights:
        return False
    return any(
        (model.may_only_magnify(pair) and not pair.difference.is_uneven)
        or model.estimate_input_quantisation(pair.actual)
        for pair in fault.pairs
        if pair.difference.rel_l2 < GROSS_ERROR and not is_mostly_gain(pair)
    )


def explain_slight_error(matching: Matching, activation: Activation) -> Inconclusive:
    """Return the innocent reason why the step that produced `activation` may err as it does."""
    step = activation.producer
    is_quantised = step is not None and matching.actual.steps[step].weight_noise
    return Inconclusive("quantised input" if is_quantised else "magnified", (activation.name,))


def _count_calls(graph: Graph) -> int:
    """Return how often the most frequently called model was called."""
    return max(Counter(graph.steps[root].path for root in graph.roots).values(), default=0)


def _count_uneven_calls(matching: Matching, step: int | None) -> tuple[int, int] | None:
    """Return how often each run calls the module of `step`, if only one runs it in a loop."""
    if step is None or not matching.actual.steps[step].is_module:
        return None
    module = matching.actual.steps[step]

    def is_same_module(other: Step) -> bool:
        has_same_weights = bool(module.checksums) and other.checksums == module.checksums
        return other.kind == module.kind and (other.path == module.path or has_same_weights)

    ours, theirs = (
        sum(map(is_same_module, graph.steps)) for graph in (matching.actual, matching.expected)
    )
    return (ours, theirs) if ours != theirs and min(ours, theirs) == 1 else None


def _find_different_input(
    matching: Matching, actual_root: int, expected_root: int
) -> tuple[str, str] | None:
    """Return the names of an input that differs between two calls, in the port and the reference."""
    actual_names = matching.actual.steps[actual_root].inputs
    expected_names = matching.expected.steps[expected_root].inputs
    expected_inputs = matching.expected.look_up(expected_names)
    for actual_name, expected_name in pair_names(actual_names, expected_names):
        if actual_name is None or expected_name is None:
            continue
        actual = matching.actual.by_name.get(actual_name)
        expected = matching.expected.by_name.get(expected_name)
        if actual is None or expected is None:
            continue
        if actual.size != expected.size:
            if actual_name == expected_name and actual_root != matching.actual.roots[0]:
                return actual_name, expected_name  # Only one of the models decodes with a cache.
            continue
        if (actual.format is None) != (expected.format is None):
            continue
        # A port with another signature may take the same inputs in another order.
        is_among_inputs = any(
            other in matching.get_partners(actual)
            or (other.size == actual.size and matching.is_close(Pair(actual, other)))
            for other in expected_inputs
        )
        if not is_among_inputs:
            return actual_name, expected_name
    any_matches = any(x in matching.matches for x in matching.actual.look_up(actual_names))
    is_packed = any(x.is_packed for x in (*matching.matches, *matching.partners))
    if actual_names and expected_names and not (any_matches or is_packed):
        return actual_names[0], expected_names[0]
    return None
