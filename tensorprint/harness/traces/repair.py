"""Locating a fault by experiment: the port runs again, with one tensor taken from the reference.

If the tensors after it then agree, that replacement is a *repair*. It shows that the steps which
follow are right, and so moves the blame to the step that supplied the tensor.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

import numpy as np

from tensorprint.comparison.by_value.views import WHOLE, axis_permutations
from tensorprint.dtypes import Array
from tensorprint.harness.traces import verdict
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.fault import Fault
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.resets import can_be_reset
from tensorprint.harness.traces.search import UNRELATED_DISTANCE, CandidateSearch, Pair, align_axes
from tensorprint.reports.harness.trace_records import Culprit, TraceRun
from tensorprint.sources.base import ArraySource

# Runs the port with the tensor of a name replaced, and returns the tensors of some other names.
Trial = Callable[[str, Array, Collection[str]], Mapping[str, Array]]

_MAX_REPLACEMENTS = 12  # To try one, the port runs as far as the fault.
_RECENT_TENSORS = 6  # The tensors that are replaced include this many before the wrong one.
_NEARBY = range(-16, 24)  # where replacements are taken from, relative to the last match
_WATCHED_TENSORS = 8  # unmatched ones, from the wrong one on
_MIN_REPAIRED = 3  # One or two may agree just because they pass the replacement on.


def blame_by_repair(run: TraceRun, matching: Matching, run_trial: Trial) -> TraceRun:
    """Return `run`, with the culprit that a repair points to, if one is found."""
    culprit = run.culprit
    wrong = matching.actual.by_name.get(culprit.tensor) if culprit else None
    if culprit is None or wrong is None or wrong in matching.matches:
        return run
    if culprit.has_odd_weights or culprit.misordered_columns is not None:
        return run
    fault = _RepairSearch(matching, wrong, culprit, run_trial).find_fault()
    if fault is None:
        return run
    # The step that supplied the tensor may in turn have been given a wrong one.
    return blame_by_repair(verdict.add_fault(run, matching, fault), matching, run_trial)


class _RepairSearch:
    """Tries replacements for the tensors from which `wrong` may have been computed.

    A replacement is a `Pair`. Its *place* is one name of the port's tensor, and so one step that
    takes or returns it.
    """

    def __init__(
        self, matching: Matching, wrong: Activation, culprit: Culprit, run_trial: Trial
    ) -> None:
        self._matching = matching
        self._graph = graph = matching.actual
        self._wrong = wrong
        self._culprit = culprit
        self._run_trial = run_trial
        later = filter(can_be_reset, graph.activations[wrong.index :])
        unmatched = (x.name for x in later if x not in matching.matches)
        self._watched = list(itertools.islice(unmatched, _WATCHED_TENSORS))
        label = culprit.counterpart
        self._counterpart = matching.expected.by_name.get(label.name) if label else None
        self._needed = self._list_needed_inputs()
        self._positions = {name: index for index, name in enumerate(matching.expected.trace)}
        self._originals = [*matching.expected.activations, *matching.expected.intermediates]
        unused = [x for x in self._originals if x not in matching.partners]
        self._search = CandidateSearch(matching.expected, unused)
        earlier_names = set(itertools.takewhile(wrong.name.__ne__, graph.trace))
        self._step_by_place = {
            name: index
            for index, step in enumerate(graph.steps)
            for name in earlier_names.intersection(step.inputs + step.outputs)
            if step.is_module and not step.is_root
        }
        self._places_by_role = defaultdict(list)
        for place in self._step_by_place:
            self._places_by_role[self._compute_role(place)].append(place)

    def find_fault(self) -> Fault | None:
        """Return the fault that the earliest of the best repairs shows."""
        if not self._watched:
            return None
        enough = min(_MIN_REPAIRED, len(self._watched))
        # Each tensor's likeliest replacement is tried before any tensor's second.
        rounds = itertools.zip_longest(*map(self._list_replacements, self._list_tensors()))
        fault, most = None, enough
        for pair in itertools.islice(filter(None, itertools.chain(*rounds)), _MAX_REPLACEMENTS):
            if fault and pair.actual.index >= fault.activation.index:
                continue
            *earlier, last = self._list_places(pair)
            if (count := self._count_repaired(last, pair)) >= enough:
                counts = {x: self._count_repaired(x, pair) for x in earlier} | {last: count}
                place = max(counts, key=counts.__getitem__)
                if counts[place] >= most:
                    fault, most = self._blame(pair, place), counts[place]
        # Where the reference gives the same layer another input, that names the caller more exactly.
        if fault and self._culprit.expected_input and fault.step != fault.activation.producer:
            return None
        return fault

    def _list_tensors(self) -> list[Activation]:
        """Return the tensors that are worth replacing, from the latest."""
        graph, wrong = self._graph, self._wrong
        unchecked = {label.name for label in self._culprit.unchecked}
        blamed = self._culprit.number - 1
        steps = [graph.steps[x] for x in (blamed, wrong.first_step)]
        steps += [x for x in graph.steps[: wrong.first_step] if x.path in unchecked][-1:]
        tensors = {x for step in steps for x in graph.look_up(step.inputs + step.outputs)}
        tensors.update(graph.activations[max(wrong.index - _RECENT_TENSORS, 0) : wrong.index])
        tensors.update(
            x
            for child in graph.children.get(blamed, ())
            for x in graph.get_outputs(child)
            if not any(y.returned_by for y in self._matching.get_partners(x))
        )
        return [
            x
            for x in sorted(tensors, key=lambda x: -x.index)
            if x.index < wrong.index and can_be_reset(x)
            # Whole numbers may serve as indices, and a wrong index can crash a GPU.
            if not np.array_equal(x.array, np.rint(x.array))
        ]

    def _list_replacements(self, tensor: Activation) -> Iterator[Pair]:
        """Yield the reference's tensors that could stand in for `tensor`, from the likeliest."""
        matching, needed = self._matching, self._needed
        partners = matching.get_partners(tensor)

        def is_plausible(other: Activation) -> bool:
            ahead = other.index - matching.progress[self._wrong]
            is_unused = ahead < 0 and other not in matching.partners
            is_near = ahead in _NEARBY or other.index - matching.progress[tensor] in _NEARBY
            return is_near or other in (*needed, *partners) or (is_unused and not partners)

        # Given its own right result, a wrong step may well return it, as any kind of ReLU does.
        result = self._counterpart if self._wrong.first_step in tensor.consumers else None
        others = [
            x for x in self._originals if x.size == tensor.size and x.format and x is not result
        ]
        pairs = [align_axes(tensor, other) for other in filter(is_plausible, others)]

        def rank(pair: Pair) -> tuple[bool, float, int]:
            gap = abs(pair.expected.index - matching.progress[tensor])
            return pair.expected not in needed, min(pair.distance, UNRELATED_DISTANCE), gap

        seen = set()
        for pair in sorted(pairs, key=rank):
            for layout in self._list_layouts(pair) if self._list_places(pair) else ():
                content = hash(layout.read_arrays()[1].tobytes())
                if content not in seen and not matching.is_close(layout):
                    seen.add(content)
                    yield layout

    def _list_needed_inputs(self) -> list[Activation]:
        """Return the inputs of the reference's steps that compute the wrong tensor's counterpart."""
        expected, counterpart = self._matching.expected, self._counterpart
        if counterpart is None:
            return []
        steps = {counterpart.producer, expected.steps[counterpart.first_step].parent}
        return [x for step in steps if step for x in expected.get_inputs(step)]

    def _list_layouts(self, pair: Pair) -> list[Pair]:
        """Return the likely ways to lay out the reference's side of `pair` as the port's is."""
        tensor, other = pair.actual, pair.expected
        as_matched = [
            dataclasses.replace(match, expected=other)
            for match in self._matching.matches.get(tensor, ())
            if match.expected.shape == other.shape and match.size == tensor.size
        ]
        views = (WHOLE, *axis_permutations(other.shape))
        fitting = [view for view in views if view.result_shape(other.shape) == tensor.shape]
        return [*as_matched, pair, *(Pair(tensor, other, WHOLE, view) for view in fitting[:1])]

    def _list_places(self, pair: Pair) -> list[str]:
        """Return the places at which a step could have supplied the port's side by mistake."""
        places = [name for name in pair.actual.names if name in self._step_by_place]
        if self._is_finished(pair):
            # If a single op is missing after a right result, any of the steps around it may lack it.
            is_single_op = not (pair.expected.consumers or pair.expected.returned_by)
            places = [] if is_single_op else places[pair.actual.is_output :]
        # Where the runs use the same names, a tensor that matches its namesake is the right one.
        partners = self._matching.get_partners(pair.actual) if self._matching.shares_names else []
        return [
            place
            for place in places
            if not any(place in partner.names for partner in partners)
            if self._fits_earlier_layers(place, pair.expected)
        ]

    def _fits_earlier_layers(self, place: str, replacement: Activation) -> bool:
        """Return False if the earlier layers work without such a tensor at this place.

        The replacement could then only make up for a later fault, as a scaled query does for
        scores that are not scaled.
        """
        graph, step = self._graph, self._step_by_place[place]
        earlier = [
            graph.by_name[name]
            for name in self._places_by_role[self._compute_role(place)]
            if name in graph.by_name and self._step_by_place[name] < step
            if graph.steps[self._step_by_place[name]].path != graph.steps[step].path
        ]
        partners = [x for tensor in earlier for x in self._matching.get_partners(tensor)]
        roles = {_strip_numbers(name) for partner in partners for name in partner.names}
        return not earlier or not roles.isdisjoint(map(_strip_numbers, replacement.names))

    def _compute_role(self, place: str) -> Hashable:
        return self._graph.compute_step_role(self._step_by_place[place]), _strip_numbers(place)

    def _is_finished(self, pair: Pair) -> bool:
        """Return whether the port's side is a result of the reference, and not one half done."""
        tensor, positions = pair.actual, self._positions
        is_layer = tensor.is_output and self._graph.is_layer(tensor.first_step)
        return any(
            match.expected is not pair.expected
            and (is_layer or match.expected_view.run is None)
            and (
                match.expected.returned_by
                or positions[match.expected.name] > positions[pair.expected.name]
            )
            for match in self._matching.matches.get(tensor, ())
        )

    def _count_repaired(self, place: str, pair: Pair) -> int:
        """Run the port with one replacement, and count the watched tensors that then match."""
        values = pair.actual.lay_out_as_source(pair.read_arrays()[1])
        count = 0
        for name, result in self._run_trial(place, values, self._watched).items():
            old = self._graph.by_name[name]
            is_packed = old.is_packed and result.shape == old.source.shape
            new = Activation(name, ArraySource(result), self._graph.padding, is_packed=is_packed)
            count += not new.is_trivial and any(
                found.expected is not pair.expected and self._matching.is_close(found, old)
                for search in (self._search.find_reshaped, self._search.find_permuted)
                for found in search(new)
            )
        return count

    def _blame(self, pair: Pair, place: str) -> Fault:
        """Return the fault of the step that returned the tensor at `place`, or that passed it in."""
        graph, step = self._graph, self._step_by_place[place]
        fault = Fault(step, pair.actual, [pair], graph.find_last_child(step), repaired_name=place)
        if place in graph.steps[step].outputs:
            return fault
        previous = graph.find_previous_sibling(step)
        return fault._replace(
            step=graph.steps[step].parent, previous_child=previous, next_child=step
        )


def _strip_numbers(name: str) -> str:
    """Return a tensor's name without the numbers of its layer and its call."""
    return re.sub(r"#?\b\d+\b", "", name)
