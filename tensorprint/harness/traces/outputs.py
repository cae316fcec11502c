"""Comparing the two models' outputs strictly: by key or position, and in the layout they have.

A wrong output fails even if its values occur elsewhere in the reference's run or in another layout.
Such a match only helps to say what is wrong with it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.cache_names import without_tuple_caches
from tensorprint.harness.traces.difference import MEDIAN_ROW, measure_difference
from tensorprint.harness.traces.ends import Ends, check_call_order, may_end_apart, pair_ends
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.output_pairs import (
    find_token_axis,
    pair_by_position,
    pair_names,
    take_last_unpadded,
)
from tensorprint.harness.traces.padding import take_real_tokens
from tensorprint.harness.traces.search import UNRELATED_DISTANCE, Pair, align_axes
from tensorprint.harness.traces.side_results import SideResults
from tensorprint.harness.traces.taps import compare_taps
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
        self._surplus: list[str] = []  # the outputs that only the port has
        self._missing: list[str] = []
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
        self._compare_other_results()
        # One example of each kind is enough.
        self.remarks = list({note.kind: note for note in reversed(self.remarks)}.values())[::-1]

    def _compare_other_results(self) -> None:
        """Compare the taps, and what the calls leave beside their outputs."""
        matching, actual = self._matching, self._actual
        right = [output.activation for output in self.passed]
        notes = list(compare_taps(matching, right))
        if outputs := right or actual.look_up(
            x for y in actual.roots for x in actual.steps[y].outputs
        ):
            results = SideResults(matching, max(outputs, key=matching.get_row_tolerance))
            notes += results.compare_returned(self._surplus, self._missing)
            notes += results.compare_written()
        notes += check_call_order(
            matching, self._expected.look_up(x.pair.expected.name for x in self.passed)
        )
        if not actual.roots and not actual.is_flat:
            notes.append(OutputNote("no root", "", ""))
        for note in notes:
            if note.kind in ("missing", "surplus"):
                self.faults.append(note)
            elif not self.failed:  # The others would only follow from the wrong output.
                is_fault = note.kind in ("differs", "left wrong")
                (self.faults if is_fault else self.remarks).append(note)

    def _compare_call(self, actual_root: int, expected_root: int) -> None:
        """Compare all that one call of each model returned."""
        actual, expected = self._actual, self._expected
        self._inputs = [expected.trace._members[x] for x in expected.steps[expected_root].inputs]
        for actual_name, expected_name in self._pair_outputs(actual_root, expected_root):
            if actual_name is None or expected_name is None:
                self._surplus += [actual_name] if actual_name in actual.by_name else []
                self._missing += [expected_name] if expected_name else []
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

    def _pair_outputs(
        self, actual_root: int, expected_root: int
    ) -> Iterator[tuple[str | None, str | None]]:
        """Pair two calls' outputs. A cache of tuples gets no partner if the other has another form."""
        actual, expected = self._actual.trace, self._expected.trace
        ours, theirs = actual._steps[actual_root].outputs, expected._steps[expected_root].outputs
        if expected._held_outputs and without_tuple_caches(theirs) == theirs:
            yield from ((name, None) for name in ours if not without_tuple_caches([name]))
            ours = without_tuple_caches(ours)
        elif actual._held_outputs and without_tuple_caches(ours) == ours:
            yield from ((None, name) for name in theirs if not without_tuple_caches([name]))
            theirs = without_tuple_caches(theirs)
        yield from pair_names(ours, theirs)

    def _compare_output(self, actual_name: str, expected_name: str) -> None:
        """Compare one output of each model, and add it to `passed` or to `failed`."""
        activation = self._actual.by_name[actual_name]
        actual = self._actual.load_in_own_shape(actual_name)
        expected = self._expected.load_in_own_shape(expected_name)
        pair = pair_by_position(actual, expected, find_token_axis(expected, self._inputs))
        is_last_token = pair is not None and pair.expected_view.run is not None
        if pair and is_last_token and (last := take_last_unpadded(expected)):
            # The port may keep the last position, or each sequence's last real token.
            at_end = dataclasses.replace(pair, expected=expected.with_padded_values())
            pair = min(at_end, Pair(actual, last), key=lambda x: x.difference.rel_l2)
        if pair and self._is_right(pair, activation):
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
        if self._agrees_at_real_tokens(actual, expected, activation):
            return
        # A tap need not hold what its model returns, so there the reference may keep less.
        axis = (
            None if self._expected.roots and self._actual.roots else find_token_axis(actual, None)
        )
        if pair is None and (last_only := pair_by_position(expected, actual, axis)):
            pair = Pair(actual, expected, actual_view=last_only.expected_view)
            if self._is_right(pair, activation):
                self.passed.append(PassedOutput(pair, activation))
                self.remarks.append(OutputNote("only last token", actual_name, expected_name))
            else:
                self.failed[activation] = pair if activation.shape == actual.shape else None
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

    def _agrees_at_real_tokens(
        self, actual: Activation, expected: Activation, output: Activation
    ) -> bool:
        """Pass an output whose padding is not set aside yet, such as `[batch, tokens]` or ids."""
        padding = self._actual.get_padding(actual.name)
        if padding is None:
            return False
        sides = [np.asarray(x.source.read_whole()) for x in (actual, expected)]
        ours, theirs = (take_real_tokens(padding, values) for values in sides)
        is_packed = sides[0].size != sides[1].size
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return False
        pair = Pair(
            Activation(actual.name, ArraySource(ours), None),
            Activation(expected.name, ArraySource(theirs), None),
        )
        is_laid_out_alike = is_packed or sides[0].shape == sides[1].shape
        if not is_laid_out_alike or not self._is_right(pair, output):
            return False
        self.passed.append(PassedOutput(pair, output))
        if is_packed:
            self.remarks.append(OutputNote("packed", actual.name, expected.name))
            return True
        self._compare_padding(actual, expected, output)
        if _lacks_fill(padding, *sides):
            self.remarks.append(OutputNote("lost fill", actual.name, expected.name))
        # The axis may hold as many channels, and then a whole sequence has shown that all are right.
        if padding.any(1).all():
            self.remarks.append(OutputNote("token axis", actual.name, expected.name))
        return True

    def _is_right(self, pair: Pair, output: Activation) -> bool:
        """Whole numbers have to be equal, even if the port holds them as floats."""
        is_rounded = pair.expected.format is None and pair.difference.rel_l2
        return not is_rounded and self._matching.is_close(pair, output)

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
        if actual.size == expected.size:
            aligned = align_axes(actual, expected)
            if aligned.is_permuted and self._matching.is_close(aligned, activation):
                return OutputNote("transposed", *names, shapes)
        if activation in self._matching.matches:
            match = self._matching.matches[activation][0]
            if match.expected is not self._expected.by_name[expected.name]:
                return OutputNote("swapped", *names, holds=match.expected.names[-1])
            if match.expected_view.run:
                part = expected.name + match.expected_view.subscript()
                return OutputNote("slice", *names, holds=part)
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


def _lacks_fill(padding: Array, ours: Array, theirs: Array) -> bool:
    """Return whether the reference masks its padded tokens: with one value, or with the lowest ones."""
    own, fills, real = (
        to_real_float64(np.asarray(take_real_tokens(skipped, values)))
        for skipped, values in ((~padding, ours), (~padding, theirs), (padding, theirs))
    )
    is_filled = fills.min() == fills.max() or fills.max() < real.min()
    return bool(is_filled and max(own.max(), fills.max()) > _MILDEST_FILL)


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
