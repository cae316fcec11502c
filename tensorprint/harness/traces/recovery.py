"""A value that agrees with nothing may be one that only this run has. It is harmless if the run recovers."""

from __future__ import annotations

import itertools

from tensorprint.harness.traces.counterparts import MOST_CHOSEN, Counterparts
from tensorprint.harness.traces.values import Value

_RECOVERED = 8  # sound values in a row: more than a parallel branch has, such as keys and values
_RECOVERED_FLAT = 3
_CLEARLY = 2  # times its allowance must a value be off to count, if the run recovers from it


class Recovery:
    def __init__(self, known: Counterparts) -> None:
        self._known, self._sound = known, known.agreement.sound
        self._actual, self._expected = known.agreement.actual, known.agreement.expected
        self._steps = self._actual.steps

    def suspects(self) -> list[Value]:
        harmless = self._harmless()
        return [
            value
            for value in self._actual.values
            if value not in harmless
            and (value.maker is not None or value in self._actual.results)
            and not self._has_harmless_kin(value, harmless)
            and not (self._known.agreement.rerouted and 1 < value.shape[-1] <= MOST_CHOSEN)
        ]

    def _harmless(self) -> set[Value]:
        """From the last to the first, since each depends on what came of it."""
        harmless, streak, is_clear, drifts = set(), 0, True, self._drifts()
        for value in self._actual.values[::-1]:
            if value in self._sound and not self._is_in_the_wrong_place(value):
                harmless.add(value)
                streak += not value.is_plain
            elif (
                value not in drifts
                and self._recovers(value, harmless, streak, is_clear)
                and not self._stands_out(value)
            ):
                harmless.add(value)
            elif not value.is_plain or value.is_output:
                streak, is_clear = 0, False
        return harmless

    def _drifts(self) -> set[Value]:
        """Long runs of values that each resemble a counterpart and miss it. No recovery excuses those."""
        found: set[Value] = set()

        def misses(value: Value) -> bool:
            near = self._known.agreement.near.get(value, ())
            return any(
                link.expected not in self._known.claims and link.size == value.size
                for link, _ in near
            )

        telling = (value for value in self._actual.values if not value.is_plain)
        for _, run in itertools.groupby(telling, self._sound.__contains__):
            missing = [value for value in run if value not in self._sound and misses(value)]
            if len(missing) >= _RECOVERED and self._known.is_off(missing[0], _CLEARLY):
                found.update(missing)
        return found

    def _recovers(self, value: Value, harmless: set[Value], streak: int, is_clear: bool) -> bool:
        if value in self._actual.results:
            return self._known.is_ended() and not self._known.is_off(value)
        if self._actual.is_flat:
            return (
                is_clear or streak >= _RECOVERED_FLAT or (streak > 0 and not self._known.of(value))
            )

        def ends_well(step: int | None) -> bool:
            made = [] if step is None else self._actual.named(self._steps[step].outputs)
            made = [each for each in made if each.number > value.number and not each.is_plain]
            return bool(made) and all(each in harmless for each in made)

        scope = self._steps[value.first_step].parent
        while scope is not None and value in self._actual.named(self._steps[scope].outputs):
            scope = self._steps[scope].parent
        if ends_well(scope) or any(map(ends_well, value.users)) or (scope is None and is_clear):
            return True
        if value.users or streak < _RECOVERED:
            return False
        # What feeds a later step unseen, as a position bias does, is known by its step's weights.
        weights = self._steps[value.first_step].weights
        return is_clear or not any(
            weights and self._expected.steps[each.link.expected.first_step].weights == weights
            for each in self._known.of(value)
        )

    def _stands_out(self, value: Value) -> bool:
        """Whether it should agree, as its namesake or its like in other layers do, and clearly does not."""
        namesakes = [
            each for each in self._expected.named(value.names) if each.shape == value.shape
        ]
        kin = [
            each
            for each in self._actual.kin(value)
            if each is not value and self._known.has_sound_inputs(each)
        ]
        is_usual = (
            value.is_output
            and self._known.has_sound_inputs(value)
            and 4 * sum(each in self._sound for each in kin) >= 3 * len(kin) > 0
        )
        if not (
            is_usual
            or (
                self._known.trusts_names
                and namesakes
                and (
                    self._actual.is_flat
                    or (value.is_output and self._known.has_sound_inputs(value))
                )
            )
        ):
            return False
        if value.format is None and self._known.agreement.allowances[value].epsilon > 1e-4:
            return False  # In 16 bits, near ties fall either way.
        allowed = self._known.agreement.allowances[value]
        return any(
            allowed.excess(error) > _CLEARLY or (value.format is None and error.worst)
            for _, error in self._known.of(value)
        )

    def _is_in_the_wrong_place(self, value: Value) -> bool:
        """Whether it agrees only with something else than it should, as when a last step is left out."""
        wanted = self._known.wanted(value)
        if not wanted or any(each in self._known.claims for each in wanted):
            return False
        return self._known.is_off(value)

    def _has_harmless_kin(self, value: Value, harmless: set[Value]) -> bool:
        """Whether an earlier layer has one like it that agrees with nothing, and does no harm."""
        kin = [
            each
            for each in self._actual.kin(value)
            if each.number < value.number and each in harmless
        ]
        is_inner = value.is_output and value not in self._actual.results
        return is_inner and bool(kin) and not any(each in self._sound for each in kin)
