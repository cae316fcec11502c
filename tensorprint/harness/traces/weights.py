"""What the two runs' weights say about a step of the port.

A checksum identifies a weight whatever the order of its elements. A mark is a hash of a short slice
of a weight, so marks show its layout. Steps have the same role if they are at the same place in
different layers.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable

from tensorprint.harness.traces.graph import Graph

_MAX_TIED_MODULES = 2  # A weight may be shared by an embedding and a head.
_MIN_MARKS_FOR_CHANCE = 16  # If only one of this many marks is in the reference, that is chance.


class WeightEvidence:
    """Relates the weights of the port's steps, which are given by index, to the reference's."""

    def __init__(self, actual: Graph, expected: Graph) -> None:
        self._actual = actual
        self._expected = expected
        # For each mark of the reference: the names of the weights that have it, and where.
        self._places: dict[int, set[tuple[str, int]]] = defaultdict(set)
        for step in expected.steps:
            for name, marks in step.weight_marks.items():
                for position, mark in enumerate(marks):
                    if mark:
                        self._places[mark].add((name, position))
        # For each role, the first call of each module that has it.
        self._modules_by_role: dict[Hashable, dict[str, int]] = defaultdict(dict)
        for index, step in enumerate(actual.steps):
            self._modules_by_role[actual.compute_step_role(index)].setdefault(step.path, index)

    def find_twin(self, step: int) -> int | None:
        """Return the step's twin: the same call of the reference's module that has the same weights."""
        for checksum in self._actual.steps[step].checksums:
            calls = self._actual.steps_by_checksum[checksum]
            expected_calls = self._expected.steps_by_checksum.get(checksum, [])
            if len(calls) == len(expected_calls) and self._is_distinctive(checksum):
                twin = expected_calls[calls.index(step)]
                # A weight that a block holds itself says nothing about what the block returns.
                return None if self._expected.children.get(twin) else twin
        return None

    def are_copied(self, step: int) -> bool:
        """Return whether the step has weights, and the reference has them too, in any layout."""
        return self._actual.shares_weights(step, self._expected)

    def are_derived(self, step: int) -> bool:
        """Return whether a step has weights, and the reference has not even a part of the first."""
        marks = next(iter(self._actual.steps[step].weight_marks.values()), [])
        is_known = self.are_copied(step) or any(mark in self._places for mark in marks)
        return bool(marks) and not is_known

    def are_used(self, expected_step: int) -> bool:
        """Return whether the port has the weights of a step of the reference."""
        return any(
            checksum in self._actual.steps_by_checksum and self._is_distinctive(checksum)
            for checksum in self._expected.steps[expected_step].checksums
        )

    def are_laid_out_alike(self, step: int) -> bool:
        """Return whether the step holds its twin's weights in the very same order."""
        twin = self.find_twin(step)
        if twin is None:
            return False
        marks, twin_marks = (
            list(itertools.chain(*x.weight_marks.values()))
            for x in (self._actual.steps[step], self._expected.steps[twin])
        )
        pairs = [pair for pair in zip(marks, twin_marks, strict=False) if all(pair)]
        return bool(pairs) and all(mark == twin_mark for mark, twin_mark in pairs)

    def _is_distinctive(self, checksum: int) -> bool:
        """Return whether a weight of the reference is unlike the others, as gains of 1 are not."""
        calls = self._expected.steps_by_checksum[checksum]
        return len({self._expected.steps[call].path for call in calls}) <= _MAX_TIED_MODULES

    def break_pattern(self, step: int) -> bool:
        """Return whether all other layers map the reference's weights alike, but this one does not.

        The odd layer may transpose, scale or swap parts where the others do not, or lack a bias.
        """
        patterns = set(map(self._describe_origin, self._get_other_layers(step)))
        return len(patterns) == 1 and self._describe_origin(step) not in patterns

    def _get_other_layers(self, step: int) -> list[int]:
        """Return one call of each other module that has the same role as the module of `step`."""
        modules = self._modules_by_role[self._actual.compute_step_role(step)]
        return [call for path, call in modules.items() if path != self._actual.steps[step].path]

    def _describe_origin(self, step: int) -> Hashable:
        """Return where each mark of a step's weights lies in the reference's weights, if anywhere."""
        origins = []
        for name, marks in self._actual.steps[step].weight_marks.items():
            found = [
                (i, frozenset(self._places[x])) for i, x in enumerate(marks) if x in self._places
            ]
            is_chance = len(found) == 1 and sum(map(bool, marks)) >= _MIN_MARKS_FOR_CHANCE
            origins.append((name, () if is_chance else tuple(found)))
        return tuple(origins)
