"""Comparing the two models' outputs strictly: by key or position, and in the layout they have.

A wrong output fails even if its values occur elsewhere in the reference's run or in another layout.
Such a match only helps to say what is wrong with it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import Final, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.by_value.name_parts import parse_name
from tensorprint.comparison.by_value.views import WHOLE, View
from tensorprint.dtypes import Array
from tensorprint.harness.traces import side_results
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.difference import MEDIAN_ROW, measure_difference
from tensorprint.harness.traces.ends import Ends, may_end_apart, pair_ends
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import UNRELATED_DISTANCE, Pair, align_axes
from tensorprint.harness.traces.taps import compare_taps
from tensorprint.harness.traces.trace import get_key
from tensorprint.reports.harness.trace_records import OutputNote
from tensorprint.sources.base import ArraySource, Source

_SENSITIVITY_STEP = 1.1  # the ratio between one error that is tried and the next
_MILDEST_FILL = -1e3  # A model may mask with -1e4, which a softmax takes as it does -1e9.


class PassedOutput(NamedTuple):
    """An output of the port that agrees with the reference's."""

    pair: Pair  # in the shapes in which the models return it
    activation: Activation  # the same values in the port's graph, which have the tolerance


class OutputCheck:
    """The verdict on each output of the port."""

    def __init__(self, matching: Matching) -> None:
        self.passed: list[PassedOutput] = []
        # Each wrong output, paired with what it should have been if the shapes allow.
        self.failed: dict[Activation, Pair | None] = {}
        self.faults: list[OutputNote] = []  # what is wrong, other than values that are off
        self.remarks: list[OutputNote] = []  # what was not compared
        self._matching = matching
        self._compared_held: set[str] = set()
        self._inputs: list[Source] | None = None  # of the reference, unless it is taps or dumps
        self._actual = actual = matching.actual
        self._expected = expected = matching.expected
        if actual.roots and len(actual.roots) == len(expected.roots):
            for actual_root, expected_root in zip(actual.roots, expected.roots, strict=True):
                self._compare_call(actual_root, expected_root)
        elif actual.roots and expected.roots:
            # Several models on one side may do the work of one model on the other.
            self._compare_call(actual.roots[-1], expected.roots[-1])
        for ends in pair_ends(matching):
            self._compare_ends(ends)
        if not self.failed:
            self._compare_other_results()
        # One example of each kind is enough.
        self.remarks = list({note.kind: note for note in reversed(self.remarks)}.values())[::-1]

    def _compare_other_results(self) -> None:
        """Compare the taps, and what the calls leave beside their outputs."""
        matching = self._matching
        outputs = [output.activation for output in self.passed]
        notes = list(compare_taps(matching, outputs))
        if outputs:
            loosest = max(outputs, key=matching.get_row_tolerance)
            notes += side_results.compare_held(matching, loosest, self._compared_held)
            notes += side_results.compare_written(matching, loosest)
        if not self._actual.roots and not self._actual.is_flat:
            notes.append(OutputNote("no root", "", ""))
        for note in notes:
            (self.faults if note.kind in ("differs", "left wrong") else self.remarks).append(note)

    def _compare_call(self, actual_root: int, expected_root: int) -> None:
        """Compare all that one call of each model returned."""
        actual, expected = self._actual, self._expected
        self._inputs = [expected.trace._members[x] for x in expected.steps[expected_root].inputs]
        names = pair_names(actual.steps[actual_root].outputs, expected.steps[expected_root].outputs)
        for actual_name, expected_name in names:
            if actual_name is None or expected_name is None:
                self._compare_unpaired(actual_name or "", expected_name or "")
            elif actual_name in actual.by_name and expected_name in expected.by_name:
                self._compare_output(actual_name, expected_name)
            else:  # An empty tensor, or one of text, has no activation.
                ours = actual.trace._members[actual_name]
                theirs = expected.trace._members[expected_name]
                if ours.shape != theirs.shape:
                    shapes = [ours.shape, theirs.shape]
                    self.faults.append(OutputNote("shape", actual_name, expected_name, shapes))
                elif not np.array_equal(ours.read_whole(), theirs.read_whole()):
                    self.faults.append(OutputNote("differs", actual_name, expected_name))

    def _compare_unpaired(self, actual_name: str, expected_name: str) -> None:
        """Judge an output that only one model has. The other may hold it in a returned object."""
        actual, expected = self._actual, self._expected
        if extra := actual.by_name.get(actual_name):
            if held := side_results.find_held_namesake(actual_name, actual, expected):
                self._compared_held.add(held)
                self._compare_with_held(actual_name, held, extra)
            elif extra not in self._matching.matches:
                self.faults.append(OutputNote("surplus", actual_name, ""))
            else:  # It is harmless, since the reference computes it too.
                holds = self._matching.get_partners(extra)[0].name
                self.remarks.append(OutputNote("extra", actual_name, holds))
        elif expected_name:
            held = side_results.find_held_namesake(expected_name, expected, actual)
            if held is None or not self.passed:
                self.faults.append(OutputNote("missing", "", expected_name))
            else:
                self._compare_with_held(held, expected_name, self.passed[0].activation)

    def _compare_with_held(self, actual_name: str, expected_name: str, output: Activation) -> None:
        """Compare an output with a tensor in a returned object, under the tolerance of `output`."""
        actual = self._actual.load_in_own_shape(actual_name)
        expected = self._expected.load_in_own_shape(expected_name)
        if not side_results.is_near(self._matching, Pair(actual, expected).difference, output):
            self.faults.append(OutputNote("differs", actual_name, expected_name))

    def _compare_output(self, actual_name: str, expected_name: str) -> None:
        """Compare one output of each model, and add it to `passed` or to `failed`."""
        activation = self._actual.by_name[actual_name]
        actual = self._actual.load_in_own_shape(actual_name)
        expected = self._expected.load_in_own_shape(expected_name)
        pair = _pair_by_position(actual, expected, _find_token_axis(expected, self._inputs))
        is_last_token = pair is not None and pair.expected_view.run is not None
        if pair and is_last_token and (last := _take_last_unpadded(expected)):
            # The port may keep the last position, or each sequence's last real token.
            at_end = dataclasses.replace(pair, expected=expected.with_padded_values())
            pair = min(at_end, Pair(actual, last), key=lambda x: x.difference.rel_l2)
        # Whole numbers have to be equal, even if the port holds them as floats.
        is_rounded = pair and expected.format is None and pair.difference.rel_l2
        if pair and not is_rounded and self._matching.is_close(pair, activation):
            self.passed.append(PassedOutput(pair, activation))
            if is_last_token:
                compared = pair.expected.name + pair.expected_view.subscript()
                is_padded = pair.expected_view.run and pair.expected is not expected
                kind: Final = "last padding" if is_padded else "last token"
                self.remarks.append(OutputNote(kind, actual_name, compared))
            elif actual.is_packed != expected.is_packed:
                self.remarks.append(OutputNote("packed", actual_name, expected_name))
            elif actual.padding is not None:
                self._compare_padding(actual, expected, activation)
            return
        counterpart = self._expected.by_name[expected_name]
        self.failed[activation] = None
        if pair and pair.expected is not expected:
            compared = pair.expected.name + pair.expected_view.subscript()
            self.faults.append(OutputNote("differs", actual_name, compared))
            return
        # A view of the last token only fits the graph's activation if that has the same shape.
        if pair and (not is_last_token or counterpart.shape == expected.shape):
            self.failed[activation] = dataclasses.replace(
                pair, actual=activation, expected=counterpart
            )
        if note := self._explain_failure(actual, expected, shapes_fit=pair is not None):
            self.faults.append(note)

    def _compare_padding(
        self, actual: Activation, expected: Activation, output: Activation
    ) -> None:
        """Note how two outputs differ at padded tokens. NaN or a lost fill harms their users too."""
        whole = Pair(actual.with_padded_values(), expected.with_padded_values())
        ours, theirs = whole.read_float64()
        if (~(ours < np.inf) & (theirs < np.inf)).any():
            self.remarks.append(OutputNote("padded NaN", actual.name, expected.name))
        elif ((theirs < _MILDEST_FILL) & (ours > _MILDEST_FILL)).any():
            self.remarks.append(OutputNote("lost fill", actual.name, expected.name))
        elif not self._matching.is_close(whole, output):
            self.remarks.append(OutputNote("padding", actual.name, expected.name))

    def _explain_failure(
        self, actual: Activation, expected: Activation, *, shapes_fit: bool
    ) -> OutputNote | None:
        """Return how a wrong output is misplaced, or None if only its values are off."""
        activation = self._actual.by_name[actual.name]
        names = (actual.name, expected.name)
        shapes = [actual.source.shape, expected.source.shape]
        if activation in self._matching.matches:
            match = self._matching.matches[activation][0]
            if match.expected is not self._expected.by_name[expected.name]:
                return OutputNote("swapped", *names, holds=match.expected.names[-1])
            if match.expected_view.run:
                part = expected.name + match.expected_view.subscript()
                return OutputNote("slice", *names, holds=part)
        if actual.size == expected.size:
            aligned = align_axes(actual, expected)
            if aligned.is_permuted and self._matching.is_close(aligned, activation):
                return OutputNote("transposed", *names, shapes)
        return None if shapes_fit else OutputNote("shape", *names, shapes)

    def _compare_ends(self, ends: Ends) -> None:
        """Compare a result with a tap or a dump, whose layout is free."""
        matching, actual, expected = self._matching, ends.actual, ends.expected
        matches = matching.matches
        match = next((pair for pair in matches.get(actual, ()) if pair.expected is expected), None)
        aligned = align_axes(actual, expected) if actual.size == expected.size else None
        if match is None and actual in matches and aligned and matching.is_close(aligned):
            match = aligned  # The same tensor was tapped twice.
        if match is None:
            stops_early = expected not in matching.partners
            is_unmatched = stops_early and actual not in matches
            is_last = actual is self._actual.final_output or bool(self._actual.roots)
            is_related = is_last or (aligned and aligned.distance < UNRELATED_DISTANCE)
            if aligned and (ends.must_agree or (is_unmatched and is_related)):
                self.failed[actual] = aligned
            elif is_unmatched and not aligned:  # It may hold the last tokens of a padded batch.
                self._compare_output(actual.name, expected.name)
            elif may_end_apart(matching, ends, stops_early=stops_early):
                kind: Final = "stops early" if stops_early else "goes on"
                self.remarks.append(OutputNote(kind, actual.name, expected.name))
            else:
                self.remarks.append(OutputNote("ends", actual.name, expected.name))
            return
        is_part = match.expected_view.run or match.actual_view.run
        # Permuted axes are fine as a convention of the whole run, but not in the last tensor alone.
        others = [pair for pairs in matches.values() for pair in pairs if pair is not match]
        is_permuted_alone = match.is_permuted and others and not any(x.is_permuted for x in others)
        if is_part or is_permuted_alone:
            self._compare_output(actual.name, expected.name)
        else:
            self.passed.append(PassedOutput(match, actual))


def pair_names(actual: list[str], expected: list[str]) -> Iterator[tuple[str | None, str | None]]:
    """Pair two steps' inputs or outputs by key, or by the words of their keys, or else by position.

    A name that has no partner is paired with None.
    """
    actual_by_key, expected_by_key = (
        {get_key(x): x for x in names} for names in (actual, expected)
    )
    keys = expected_by_key | actual_by_key
    are_positions = all(re.fullmatch(r"\[\d+\]", key) for key in keys)
    if are_positions or actual_by_key.keys() & expected_by_key.keys():
        return ((actual_by_key.get(key), expected_by_key.get(key)) for key in keys)
    # An export may call `start_logits` just `start`, or `start_scores`.
    words = _list_telling_words(actual_by_key) | _list_telling_words(expected_by_key)
    alike = [
        (actual_by_key[ours], expected_by_key[theirs])
        for ours, theirs in itertools.product(actual_by_key, expected_by_key)
        if words[ours] and words[theirs]
        if words[ours] <= words[theirs] or words[theirs] <= words[ours]
    ]
    if len(actual) == len(expected) == len(alike) == len(dict(alike)) == len({x for _, x in alike}):
        return iter(alike)
    return itertools.zip_longest(actual, expected)


def _list_telling_words(keys: Collection[str]) -> dict[str, set[str]]:
    """Return the words of each key, without those that all the keys have."""
    words = {key: set(parse_name(key).words) for key in keys}
    common = set.intersection(*words.values()) if words else set()
    return {key: (own - common) or own for key, own in words.items()}


def _find_token_axis(output: Activation, inputs: list[Source] | None) -> int | None:
    """Return the axis of an output that holds tokens, and not samples or the rows of an image."""
    rank = len(output.shape)
    if rank not in (2, 3):
        return None
    if inputs is None:
        return rank - 2
    ids = [x.shape for x in inputs if not dtypes.info(x.dtype).format]
    vectors = [x.shape[:-1] for x in inputs if dtypes.info(x.dtype).format]
    # A model that takes a sequence may add tokens, as for an image, or merge some.
    takes_sequence = any(0 < len(shape) < 3 for shape in ids + vectors)
    lengths = [shape[-1] for shape in ids + vectors if shape]
    # If the last axis has the input's length, as in a signal, the one before it holds channels.
    may_have_other_length = rank == 3 and takes_sequence and output.shape[-1] not in lengths
    is_token_axis = output.shape[-2] in lengths or may_have_other_length
    return rank - 2 if is_token_axis else None


def _pair_by_position(
    actual: Activation, expected: Activation, token_axis: int | None
) -> Pair | None:
    """Pair two outputs element by element, or return None if their shapes do not allow it.

    Axes of length 1 are ignored, and the port may keep only the last token.
    """
    views = [WHOLE]
    if token_axis is not None:
        tokens = expected.shape[token_axis]
        views.append(View(token_axis, range(tokens - 1, tokens)))
    for view in views:
        if _squeeze(view.result_shape(expected.shape)) == _squeeze(actual.shape):
            return Pair(actual, expected, expected_view=view)
    return None


def _take_last_unpadded(output: Activation) -> Activation | None:
    """Return the last real token of each sequence, if padding follows any of those."""
    padding = output.padding
    if padding is None or padding.shape[:2] != output.shape[:2] or not padding[:, -1].any():
        return None
    last = -1 - np.argmin(padding[:, ::-1, 0], axis=1)
    values = output.array[np.arange(len(last)), last]
    return Activation(f"{output.name} at each last unpadded token", ArraySource(values), None)


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def count_nans(output: PassedOutput) -> int:
    return int(np.isnan(output.pair.read_float64()[0]).sum())


def measure_sensitivity(pair: Pair, tolerance: Array) -> float:
    """Return the smallest relative error that would fail `pair`, by trying ever larger ones.

    The error has to fail as noise of random sign, as a gain, and as a loss.
    """
    if pair.actual.format is None:
        return 0
    expected = pair.read_float64()[1]
    random_signs = np.random.default_rng(0).choice([-1, 1], expected.shape)
    error = float(tolerance[MEDIAN_ROW]) / _SENSITIVITY_STEP
    for direction in (random_signs, 1, -1):
        while error < 1:
            difference = measure_difference(expected * (1 + error * direction), expected)
            if not (difference.errors <= tolerance).all():
                break
            error *= _SENSITIVITY_STEP
    return error if error < 1 else math.inf
