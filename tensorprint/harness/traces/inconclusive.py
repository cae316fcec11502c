"""The reasons why two runs get no verdict: neither a pass, nor a step to blame."""

from __future__ import annotations

import itertools
import re
from collections import Counter

import numpy as np

from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.difference import MEDIAN_ROW, MIN_CHANNEL_LENGTH
from tensorprint.harness.traces.fault import Fault
from tensorprint.harness.traces.gains import is_mostly_gain
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.near_ties import is_explained_by_rerouting, is_given_other_choices
from tensorprint.harness.traces.outputs import OutputCheck, count_nans, pair_names
from tensorprint.harness.traces.padding import is_told_of, list_maskable_inputs
from tensorprint.harness.traces.search import UNRELATED_DISTANCE, Pair
from tensorprint.reports.harness.trace_records import Inconclusive

GROSS_ERROR = 0.25  # A comparison that would pass an error this large has shown nothing.
_MIN_CLEAR_RATIO = 1.5  # Where rounding has grown large, it may exceed its tolerance by this much.
# Without whole models, this share of the shorter run's tensors has to match.
_MIN_MATCHED_SHARE = 0.25
# A channel of an output is far off if most of its elements err by this many times the sensitivity,
# each for its own size.
_SMALL_CHANNEL_MARGIN = 16
_MOST_ELEMENTS = 0.75
# Float32 sums err by this share of a tensor's large values, which lie at this quantile.
_MIN_TELLING_SHARE = 3e-6
_LARGE_QUANTILE = 0.9
_MAX_ID = 2**20  # Float32 still has fractions here.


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
            return Inconclusive("inputs", names)
    is_related = any(
        pair.distance < UNRELATED_DISTANCE or pair.expected.name == pair.actual.name
        for pair in fault.pairs
    )
    if not matching.matches and not is_related:
        return Inconclusive("unpaired")
    wrong = fault.activation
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
    return is_tap and not has_namesake and _count_nontrivial(unmatched) > 1


def _find_last_match_if_unordered(matching: Matching) -> str | None:
    """Return the reference's last match, if the port's tensors have been sorted by their names.

    `jax.jit` sorts a dict's keys, and a folder has no order. Its first wrong tensor is then unknown.
    """
    graph = matching.actual
    names = [re.sub(r"\d+", lambda digits: digits[0].zfill(9), x.name) for x in graph.activations]
    matched = [x for x in matching.matches if not x.is_trivial]
    unmatched = [x for x in graph.activations if x not in matching.matches and not x.is_trivial]
    if not graph.is_flat or names != sorted(names) or len(unmatched) < 2:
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


def check_pass(matching: Matching, outputs: OutputCheck, sensitivity: float) -> Inconclusive | None:
    """Return why two runs in which no fault was found still do not pass, if there is a reason."""
    actual, expected = matching.actual, matching.expected
    for output in outputs.passed:
        # Padded positions read as 0, so look at all the others.
        nonzeros = np.count_nonzero(output.pair.read_float64()[0])
        if nonzeros and count_nans(output) == nonzeros:
            return Inconclusive("all NaN", (output.pair.actual.name,))
        if not nonzeros and sensitivity > GROSS_ERROR:
            return Inconclusive("all zero", (output.pair.actual.name,))
        if _are_other_whole_numbers(output.pair):
            return Inconclusive("near tie", (output.pair.actual.name,))
        channel = _find_small_wrong_channel(output.pair, sensitivity)
        if channel is not None and sensitivity <= GROSS_ERROR:
            return Inconclusive("small channel", (output.pair.actual.name, channel))
    if not (actual.roots and expected.roots) and _has_too_few_matches(matching):
        return Inconclusive("too few", (len(matching.matches), len(actual.activations)))
    if name := _find_uncompared_output(matching):
        return Inconclusive("models", (name,))
    for note in reversed(outputs.remarks):  # Those on taps come last, and say the most.
        if note.kind in (
            "reordered",
            "sizes",
            "ends",
            "last padding",
            "padded NaN",
            "lost fill",
            "rivals",
        ):
            return Inconclusive(note.kind, (note.actual, note.expected))
        if note.kind in ("padding", "packed") and (reason := _doubt_padding(matching, note.actual)):
            return reason
    return Inconclusive("insensitive") if sensitivity > GROSS_ERROR else None


def _are_other_whole_numbers(output: Pair) -> bool:
    """Return whether two outputs hold different ids as floats, within a 16-bit tolerance."""
    ours, theirs = output.read_float64()
    # Large numbers are whole in any case, and in 16 bits from 128 on.
    is_telling = output.expected.source.dtype.itemsize > 2 and np.abs(theirs).max() < _MAX_ID
    are_whole = all(np.array_equal(x, np.rint(x)) for x in (ours, theirs))
    return bool(is_telling and are_whole and not np.array_equal(ours, theirs))


def _doubt_padding(matching: Matching, output: str) -> Inconclusive | None:
    """Return why the mask may not excuse an output that differs at padded tokens."""
    traces = (matching.actual.trace, matching.expected.trace)
    for trace in traces:
        if len(names := list_maskable_inputs(trace)) > 1:
            return Inconclusive("padding", (output, *names))
    padding = matching.actual.padding
    if padding is not None and matching.expected.roots and not is_told_of(padding, traces[1]):
        return Inconclusive("own mask", (output,))
    return None


def _find_small_wrong_channel(output: Pair, sensitivity: float) -> int | None:
    """Return a channel that is mostly far off, but too small to fail, as scores beside boxes are."""
    actual, expected = output.read_float64()
    magnitudes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
    # A value below this may be a zero with its rounding error.
    floor = _MIN_TELLING_SHARE * np.quantile(magnitudes, _LARGE_QUANTILE)
    limit = min(_SMALL_CHANNEL_MARGIN * sensitivity, GROSS_ERROR)
    is_off = (np.abs(actual - expected) > limit * magnitudes) & (magnitudes > floor)
    for axis in sorted({1, actual.ndim - 1}) if actual.ndim > 1 else ():
        channels = np.moveaxis(is_off, axis, 0).reshape(actual.shape[axis], -1)
        shares = channels.mean(1)
        if channels.shape[1] >= MIN_CHANNEL_LENGTH and shares.max() > _MOST_ELEMENTS:
            return int(shares.argmax())
    return None


def _find_uncompared_output(matching: Matching) -> str | None:
    """Return an output that goes nowhere, if the runs hold different numbers of models."""
    graphs = (matching.actual, matching.expected)
    if len(graphs[0].roots) == len(graphs[1].roots) or not all(x.roots for x in graphs):
        return None
    for graph, matched in zip(graphs, (matching.matches, matching.partners), strict=True):
        for root in graph.roots[:-1]:
            outputs = graph.get_outputs(root)
            if outputs and not any(x in matched or x.consumers for x in outputs):
                return outputs[0].name
    return None


def _count_calls(graph: Graph) -> int:
    """Return how often the most frequently called model was called."""
    return max(Counter(graph.steps[root].path for root in graph.roots).values(), default=0)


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


def _count_nontrivial(activations: list[Activation]) -> int:
    return sum(not activation.is_trivial for activation in activations)


def _has_too_few_matches(matching: Matching) -> bool:
    """Return whether too few tensors match to vouch for a run whose outputs are not known."""
    actual, expected = matching.actual.activations, matching.expected.activations
    shorter = min(_count_nontrivial(actual), _count_nontrivial(expected))
    if shorter:
        return _count_nontrivial(list(matching.matches)) < _MIN_MATCHED_SHARE * shorter
    return len(matching.matches) < _MIN_MATCHED_SHARE * len(actual)
