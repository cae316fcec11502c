"""From the values that do harm to the step that goes wrong."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tensorprint.comparison.by_value.aspects import WHOLE
from tensorprint.harness.traces.agreement import Measured
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.links import Link, nearest_view
from tensorprint.harness.traces.recovery import Recovery
from tensorprint.harness.traces.values import Value

_GROSS = 0.2  # of its size: what parts in the wrong order do to the next step
_LATER = 3  # suspects whose counterparts a partial sum may be mistaken for
_FEEDING = 3  # taps before a step that it may have been given: queries, keys and values
_FOLDED = 0.1  # of a block's weights may be gone, as when batch norms are folded in
_LOST = 4  # values of the reference in a row that nothing agrees with
_MOST_SUSPECTS = 32


class Fault(NamedTuple):
    step: int | None  # None if it lies outside all steps
    value: Value
    parts: list[Measured]  # its counterparts, if it has any
    after: int | None = None  # For a fault in the step's own code: its children on either side.
    before: int | None = None
    swapped: bool = False  # whether its parts are sound, and in the wrong order
    wanted: Value | None = None  # the input that the next step should have had


def _is_gross(parts: list[Measured]) -> bool:
    return not parts or max(error.usual for _, error in parts) > _GROSS


class Blame:
    def __init__(self, known: Counterparts) -> None:
        self._known, self._sound = known, known.agreement.sound
        self._actual, self._expected = known.agreement.actual, known.agreement.expected
        self._steps = self._actual.steps

    def fault(self) -> Fault | None:
        suspects = Recovery(self._known).suspects()
        for nth, value in enumerate(suspects[:_MOST_SUSPECTS]):
            parts = self._known.of(value)
            # A partial sum resembles the whole, which a later step is known by its job to give.
            jobs = (
                ()
                if any(self._known.by_job(value))
                else map(self._known.by_job, suspects[nth + 1 : nth + _LATER + 1])
            )
            if self._known.is_off(value) and all(
                link.expected is not parts[0].link.expected for job in jobs for link in job
            ):
                # If it comes of values that are unrelated to any of the reference's, those went wrong.
                earlier = [] if self._is_fed_well(value, parts) else suspects[:nth]
                for link in itertools.chain.from_iterable(map(self._known.next_free, earlier)):
                    if link.expected is not parts[0].link.expected or parts[0].error.usual > _GROSS:
                        return self._located(link.actual, [Measured(link, link.error())])
                return self._located(value, parts)
        unpaired = [value for value in suspects if not value.is_plain]
        return None if self._known.is_ended() or not unpaired else self._located(unpaired[0], [])

    def _is_fed_well(self, value: Value, parts: list[Measured]) -> bool:
        """Whether an inner step with a sound input makes it, and the two runs kept pace until then."""
        if value.maker is None or self._steps[value.maker].parent is None:
            return False
        start, end = self._known.agreement.last[value] + 1, parts[0].link.expected.number
        passed = [each for each in self._expected.values[start:end] if not each.is_plain]
        has_kept_pace = len(passed) < _LOST or len(self._actual.kin(value)) < 2
        return has_kept_pace and any(
            each in self._sound for each in self._known.inputs(value.maker)
        )

    def _located(self, value: Value, parts: list[Measured]) -> Fault:
        if value in self._sound and not self._actual.is_flat:
            # It is handed on where more was to be done.
            last = max(nth for nth, step in enumerate(self._steps) if step.parent is None)
            own = last if value in self._actual.results else value.first_step
            return Fault(own, value, parts, max(self._children(own), default=None))
        step, before = value.maker, None if value.is_output else value.first_step
        while step is not None and self._is_fed_by_its_parent(step):
            step, before = self._steps[step].parent, step
        if step is not None and before is None and (wanted := self._after_missing_layers(step)):
            parent = self._steps[step].parent
            return Fault(parent, value, parts, self._previous(step), step, wanted=wanted)
        if step is not None and before is None and (wanted := self._input_wanted(step, parts)):
            # The step before it is to blame if its like in the reference returns what is missing.
            theirs = {self._expected.steps[each].weights for each in wanted.returners}
            for source in self._known.inputs(step)[0].returners:
                own = self._steps[source].weights
                if self._children(source) and any(abs(own - n) <= _FOLDED * n for n in theirs):
                    given = self._known.inputs(step)[0]
                    link = nearest_view(given, WHOLE, wanted, WHOLE)
                    return Fault(
                        source, given, [Measured(link, link.error())], self._children(source)[-1]
                    )
            return Fault(
                self._steps[step].parent, value, parts, self._previous(step), step, wanted=wanted
            )
        if _is_gross(parts) and step is not None and (fused := self._misordered(step, value)):
            return Fault(fused.maker, fused, self._sound[fused], swapped=True)
        children = [] if step is None else self._children(step)
        return Fault(
            step,
            value,
            parts,
            self._previous(before) if before is not None else children[-1] if children else None,
            before,
        )

    def _is_fed_by_its_parent(self, step: int) -> bool:
        """Whether it has no sound input, and the code around it has worked out what it was given."""
        inputs, parent = self._known.inputs(step), self._steps[step].parent
        if parent is None or not inputs or any(each in self._sound for each in inputs):
            return False
        given = inputs[0]
        if given.is_output and self._steps[given.first_step].parent == parent:
            return False
        alike = (
            each
            for each in self._known.inputs(parent)
            if each.size == given.size and each.shape != given.shape and each in self._sound
        )
        is_only_moved = any(
            np.array_equal(np.sort(each.array, None), np.sort(given.array, None)) for each in alike
        )
        return not (is_only_moved and self._steps[step].weights)

    def unchecked(self, fault: Fault) -> list[int]:
        """Other steps that could be to blame, since nothing vouches for what they gave."""
        if fault.step is None or fault.swapped or fault.wanted:
            return []
        is_gross = _is_gross(fault.parts)

        def is_doubtful(value: Value) -> bool:
            if value not in self._sound:
                return not value.is_plain
            # A part of the reference's tensor may be the wrong part, unless a layer before got it right.
            is_cut = any(link.expected_view.run for link, _ in self._sound[value])
            return is_gross and is_cut and value is self._actual.kin(value)[0]

        if self._actual.is_flat:
            return [each.first_step for each in self._given(fault.step) if is_doubtful(each)]
        made = (
            each
            for child in self._children(fault.step)
            for each in self._actual.named(self._steps[child].outputs)[:1]
            if each.number <= fault.value.number and is_doubtful(each)
        )
        given = filter(is_doubtful, self._known.inputs(fault.step))
        return [
            each.maker
            for each in (*given, *made)
            if each.maker is not None and each.maker != fault.step
        ]

    def _given(self, step: int) -> list[Value]:
        """Its inputs; in a run that has none, the values just before it."""
        if not self._actual.is_flat:
            return self._known.inputs(step)
        return [each for each in self._actual.values if 0 < step - each.first_step <= _FEEDING]

    def _children(self, step: int) -> list[int]:
        return [nth for nth, each in enumerate(self._steps) if each.parent == step]

    def _previous(self, step: int) -> int | None:
        return max(
            (nth for nth in range(step) if self._steps[nth].parent == self._steps[step].parent),
            default=None,
        )

    def _input_wanted(self, step: int, parts: list[Measured]) -> Value | None:
        """If the reference does the same job on another input than this step was given."""
        inputs, own = self._known.inputs(step), self._steps[step]
        if (
            not (parts and inputs and own.weights and own.parent is not None)
            or not any(each in self._sound for each in inputs)
            or self._expected.is_flat
        ):
            return None
        other = parts[0].link.expected
        if self._is_before_the_layers(parts[0].link):
            return other
        jobs = [self._expected.steps[each] for each in other.returners]
        wanted = [
            [each for each in self._expected.named(job.inputs) if not each.is_plain][:1]
            for job in jobs
            if job.weights * parts[0].link.size == own.weights * other.size
        ]
        first = [each[0] for each in wanted if each and each[0].size == inputs[0].size]
        first = first or self._left_out(inputs, other)
        # A step that adds a residual first is given the parts of that input, and returns it.
        held = {
            partner
            for each in (*inputs, *self._actual.named(own.outputs))
            for partner in self._known.partners(each)
        }
        return first[-1] if first and not set(first) & held else None

    def _after_missing_layers(self, step: int) -> Value | None:
        """If the step follows the port's last layer, and the reference has more: what its last gives."""
        if self._steps[step].parent is None:
            return None
        for given in self._known.inputs(step)[:1]:
            ours, weights = self._actual.kin(given), self._steps[given.first_step].weights
            is_last = given.is_output and len(ours) > 1 and given is ours[-1]
            # A last layer may go by another name.
            if not is_last or any(each.weights == weights for each in self._steps[step:]):
                continue
            for partner in self._known.partners(given)[:1]:
                theirs = self._expected.kin(partner)
                if len(theirs) > len(ours) and theirs[len(ours) - 1] is partner:
                    return theirs[-1]
        return None

    def _is_before_the_layers(self, link: Link) -> bool:
        """Whether a step of each layer has met one that the reference does once, before its like."""
        layers, other = len(self._actual.kin(link.actual)), link.expected
        weights = self._expected.steps[other.first_step].weights
        alike = (
            self._expected.named(self._expected.steps[user].outputs)
            for user in other.users
            if self._expected.steps[user].weights == weights
        )
        return len(self._expected.kin(other)) == 1 < layers and any(
            len(self._expected.kin(each)) > 1 for each in itertools.chain(*alike)
        )

    def _left_out(self, inputs: list[Value], output: Value) -> list[Value]:
        """What the reference makes of a step's one input, where it gives that input to no step."""
        given, partners = inputs[0], self._known.partners(inputs[0])
        if len(inputs) > 1 or [each.size for each in partners] != [given.size] or partners[0].users:
            return []
        return [
            each
            for each in self._expected.values[partners[0].number + 1 :][:1]
            if each.users
            and each.size == given.size
            and each is not output
            and each not in self._known.claims
        ]

    def _misordered(self, step: int, value: Value) -> Value | None:
        """A fused value that the step worked on, with its parts in another order than the reference
        makes them."""
        inside = [each for each in self._actual.values[: value.number] if each.first_step > step]
        for fused in (*inside, *self._given(step)):
            kin = (each for each in self._actual.kin(fused) if each.number < fused.number)
            proven = [self._layout(each) for each in kin if each in self._sound]
            order, _ = layout = self._layout(fused)
            if (
                fused in self._sound
                and fused.maker is not None
                and max(len(order), *(len(each[0]) for each in proven), 0) > 1
                and (layout not in proven if proven else order != sorted(order))
            ):
                return fused
        return None

    def _layout(self, fused: Value) -> tuple[list[int], set[Hashable]]:
        parts = [each.link for each in self._sound.get(fused, ())]
        return np.argsort([link.expected.number for link in parts]).tolist(), {
            (link.actual_view.groups, link.actual_view.order, link.expected_view.order)
            for link in parts
        }
