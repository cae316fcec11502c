"""The models' outputs, compared as they lie. Pairing by value only tells what is wrong with one."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from tensorprint.comparison.by_value.views import View
from tensorprint.harness.traces.difference import measure
from tensorprint.harness.traces.graph import Activation, Graph, to_real
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Link, align
from tensorprint.reports.harness.traces import OutputNote

_STEP = 1.1  # between the errors that are tried for the sensitivity


class Outputs:
    def __init__(self, matching: Matching) -> None:
        self._matching, self._actual, self._expected = matching, matching.actual, matching.expected
        self.passed: list[tuple[Link, Activation]] = []  # each with the activation that it is
        self.failed: dict[Activation, list[Link]] = {}
        self.faults: list[OutputNote] = []  # what is wrong, beyond values that are off
        self.remarks: list[OutputNote] = []  # what a pass leaves out
        ours, theirs = self._actual.roots, self._expected.roots
        if ours and theirs:
            # Several models on one side may do the work of one on the other.
            calls = (
                zip(ours, theirs, strict=True)
                if len(ours) == len(theirs)
                else [(ours[-1], theirs[-1])]
            )
            for call in calls:
                self._compare_call(*call)
        elif self._actual.result and self._expected.result:
            self._compare_ends(self._actual.result, self._expected.result)

    def _compare_call(self, ours: int, theirs: int) -> None:
        for own, other in pair_names(
            self._actual.steps[ours].outputs, self._expected.steps[theirs].outputs
        ):
            if own is None:
                self.faults.append(OutputNote("missing", "", other or ""))
            elif own not in self._actual.by_name or other not in (None, *self._expected.by_name):
                shapes = [
                    g.trace._members[n].shape
                    for g, n in ((self._actual, own), (self._expected, other))
                    if n
                ]
                self.faults += (
                    [OutputNote("shape", own, other or "", shapes)] if len(set(shapes)) > 1 else []
                )
            elif other is not None:
                self._compare(own, other)
            elif self._actual.by_name[own] not in self._matching.matches:
                self.faults.append(OutputNote("surplus", own, ""))

    def _compare(self, own: str, other: str) -> None:
        activation = self._actual.by_name[own]
        ours, theirs = _as_stored(self._actual, own), _as_stored(self._expected, other)
        link = _as_they_lie(ours, theirs)
        if link and self._matching.excess(link, activation) <= 1:
            self.passed.append((link, activation))
            if link.expected_view.run:
                self.remarks.append(
                    OutputNote("last token", own, other + link.expected_view.subscript())
                )
            return
        wanted = self._expected.by_name[other]
        is_usable = link and (link.expected_view.run is None or wanted.shape == theirs.shape)
        self.failed[activation] = (
            [dataclasses.replace(link, actual=activation, expected=wanted)]
            if link and is_usable
            else []
        )
        match = next(iter(self._matching.matches.get(activation, ())), None)
        if match and match.expected is not wanted:
            self.faults.append(OutputNote("swapped", own, other, holds=match.expected.names[-1]))
        elif match and match.expected_view.run:
            self.faults.append(
                OutputNote("slice", own, other, holds=other + match.expected_view.subscript())
            )
        elif ours.size == theirs.size and self._is_rearranged(ours, theirs, activation):
            self.faults.append(OutputNote("transposed", own, other, [ours.shape, theirs.shape]))
        elif link is None:
            self.faults.append(OutputNote("shape", own, other, [ours.shape, theirs.shape]))

    def _is_rearranged(self, ours: Activation, theirs: Activation, activation: Activation) -> bool:
        link = align(ours, theirs)
        return (
            bool(link.actual_view.order or link.expected_view.order)
            and self._matching.excess(link, activation) <= 1
        )

    def _compare_ends(self, ours: Activation, theirs: Activation) -> None:
        """For taps, dumps and parts of a model. Their shapes are free, and either may stop early."""
        matches, claims = self._matching.matches, self._matching.claims
        link = next((link for link in matches.get(ours, ()) if link.expected is theirs), None)
        if link is None and (ours in matches or theirs in claims):
            self.remarks.append(
                OutputNote(
                    "stops early" if theirs not in claims else "goes on", ours.name, theirs.name
                )
            )
            return
        is_moved = [
            bool(x.actual_view.order or x.expected_view.order)
            for links in matches.values()
            for x in links
        ]
        if link is None:
            self.failed[ours] = [align(ours, theirs)] if ours.size == theirs.size else []
        elif link.expected_view.run or link.actual_view.run:
            self._compare(ours.name, theirs.name)
        elif (link.actual_view.order or link.expected_view.order) and sum(is_moved) == 1 < len(
            is_moved
        ):
            self._compare(
                ours.name, theirs.name
            )  # A layout of its own, and not that of the whole run.
        else:
            self.passed.append((link, ours))


def pair_names(ours: list[str], theirs: list[str]) -> Iterator[tuple[str | None, str | None]]:
    """By key if the two have any in common, and else by position."""
    own, other = (
        {re.sub(r"^[^.:\[]*", "", name): name for name in side} for side in (ours, theirs)
    )
    if own.keys() & other.keys():
        return ((own.get(key), other.get(key)) for key in other | own)
    return itertools.zip_longest(ours, theirs)


def _as_stored(graph: Graph, name: str) -> Activation:
    """In the shape that it has under this name: a reshaped copy is the same activation."""
    return Activation(name, graph.trace._members[name], graph.padding)


def _as_they_lie(ours: Activation, theirs: Activation) -> Link | None:
    """Axes of length 1 move no element. A port may keep the last token alone."""
    views = [View()]
    if len(theirs.shape) > 1:
        axis = len(theirs.shape) - 2
        views.append(View(axis, range(theirs.shape[axis] - 1, theirs.shape[axis])))
    lengths = [n for n in ours.shape if n != 1]
    fitting = (
        view for view in views if [n for n in view.result_shape(theirs.shape) if n != 1] == lengths
    )
    return next((Link(ours, theirs, expected_view=view) for view in fitting), None)


def count_nans(link: Link) -> int:
    return int(np.isnan(to_real(link.arrays()[0])).sum())


def measure_sensitivity(matching: Matching, link: Link, activation: Activation) -> float:
    """The smallest relative error of an output that fails, found by putting spoilt ones to the judge."""
    if link.actual.format is None:
        return 0
    expected = to_real(link.arrays()[1])
    signs = np.random.default_rng(0).choice([-1, 1], expected.shape)
    error = matching.allowed(activation) / _STEP
    for direction in (signs, 1, -1):
        while error < 1 and matching.passes(
            measure(expected * (1 + error * direction), expected), activation
        ):
            error *= _STEP
    return error if error < 1 else math.inf
