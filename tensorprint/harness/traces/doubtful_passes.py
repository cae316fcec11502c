"""The reasons why two runs in which no fault was found still get no verdict."""

from __future__ import annotations

from typing import Final

import numpy as np

from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.difference import MIN_CHANNEL_LENGTH
from tensorprint.harness.traces.inconclusive import GROSS_ERROR
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.outputs import OutputCheck, count_nans
from tensorprint.harness.traces.padding import is_told_of, list_maskable_inputs
from tensorprint.harness.traces.search import Pair
from tensorprint.reports.harness.trace_records import Inconclusive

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
# The remarks on outputs that leave a run with no verdict.
_DOUBTS: Final = (
    "call order", "ends", "last padding", "lost fill", "other values", "padded NaN", "reordered", "rivals",
    "sizes", "token axis",
)  # fmt: skip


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
        if note.kind in _DOUBTS:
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


def _count_nontrivial(activations: list[Activation]) -> int:
    return sum(not activation.is_trivial for activation in activations)


def _has_too_few_matches(matching: Matching) -> bool:
    """Return whether too few tensors match to vouch for a run whose outputs are not known."""
    actual, expected = matching.actual.activations, matching.expected.activations
    shorter = min(_count_nontrivial(actual), _count_nontrivial(expected))
    if shorter:
        return _count_nontrivial(list(matching.matches)) < _MIN_MATCHED_SHARE * shorter
    return len(matching.matches) < _MIN_MATCHED_SHARE * len(actual)
