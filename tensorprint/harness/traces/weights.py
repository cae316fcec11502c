"""What the two runs' weights say about a step of the port.

A checksum identifies a weight whatever the order of its elements. A mark is a hash of a short slice
of a weight, so marks show its layout. Steps have the same role if they are at the same place in
different layers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from tensorprint.harness.traces.graph import Graph

_MAX_TIED_MODULES = 2  # A weight may be shared by an embedding and a head.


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
            modules = {self._expected.steps[call].path for call in expected_calls}
            if len(calls) == len(expected_calls) and len(modules) <= _MAX_TIED_MODULES:
                twin = expected_calls[calls.index(step)]
                # A weight that a block holds itself says nothing about what the block returns.
                return None if self._expected.children.get(twin) else twin
        return None

    def are_copied(self, step: int) -> bool:
        """Return whether the step has weights, and the reference has them too, in any layout."""
        checksums = self._actual.steps[step].checksums
        return bool(checksums) and all(x in self._expected.steps_by_checksum for x in checksums)

    def are_altered(self, step: int) -> bool:
        """Return whether the reference lacks this step's weights, but has all other layers'."""
        others = self._get_other_layers(step)
        is_missing = bool(self._actual.steps[step].checksums) and not self.are_copied(step)
        return is_missing and bool(others) and all(map(self.are_copied, others))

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
        return tuple(
            (name, tuple(frozenset(self._places.get(mark, ())) for mark in marks))
            for name, marks in self._actual.steps[step].weight_marks.items()
        )
