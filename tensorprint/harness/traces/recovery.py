"""A value that agrees with nothing may be one that only this run has. It is harmless if the run recovers."""

from __future__ import annotations

import itertools

from tensorprint.harness.traces.agreement import is_of_experts
from tensorprint.harness.traces.counterparts import MOST_CHOSEN, Counterparts
from tensorprint.harness.traces.values import Value

_RECOVERED = 8  # sound values in a row: more than a parallel branch has, such as keys and values
_RECOVERED_FLAT = 3  # A run of taps or dumps has fewer values to a layer.
_DRIFTING = 4  # near misses soon after: more than queries and keys in another layout make
_COARSE = 1e-4  # an epsilon between those of float32 and of the 16-bit types
_POOLED = 8  # times smaller: such a tensor may be an average, in which errors cancel
_UNEVEN = 8  # times the usual row's error in a tenth of the rows, as a wrong mask leaves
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
        harmless, streak, is_clear, drifts = set(), 0, True, self._drifts() | self._averaged_away()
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
        """The first wrong value after which others each just miss a counterpart. No recovery excuses it."""

        def misses(value: Value) -> bool:
            near = self._known.agreement.near.get(value, ()) if value not in self._sound else ()
            return any(
                link.expected not in self._known.claims and link.size == value.size
                for link, _ in near
            )

        telling = [value for value in self._actual.values if not value.is_plain]
        for nth, value in enumerate(telling):
            if value in self._sound or not (misses(value) or any(self._known.by_job(value))):
                continue
            missing = list(filter(misses, telling[nth + 1 : nth + 1 + _RECOVERED]))
            least = _RECOVERED - 1 if self._is_dispatched(value) else _DRIFTING
            if len(missing) >= least and self._known.is_off(value, _CLEARLY):
                return {value, *missing}
        return set()

    def _averaged_away(self) -> set[Value]:
        """Wrong values after which only pooled ones agree, as in 16 bits they may by chance."""
        sizes = (value.size * (value in self._sound) for value in self._actual.values[::-1])
        largest_to_come = list(itertools.accumulate(sizes, max))[::-1]
        lost = [
            value
            for value, largest in zip(self._actual.values, largest_to_come, strict=True)
            if value.size > _POOLED * largest
            and not value.is_plain
            and self._known.agreement.allowances[value].epsilon > _COARSE
        ]
        first = lost[:_RECOVERED] if len(lost) >= _RECOVERED else []
        return {value for value in first if self._known.is_off(value, _CLEARLY)}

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
            if each is not value and self._is_made_of_sound(each)
        ]
        is_usual = (
            4 * sum(each in self._sound for each in kin) >= 3 * len(kin) > 0
            and self._is_made_of_sound(value)
            and (value.is_output or not self._is_dispatched(value))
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
        if value.format is None and self._known.agreement.allowances[value].epsilon > _COARSE:
            return False  # In 16 bits, near ties fall either way.
        allowed = self._known.agreement.allowances[value]
        return any(
            allowed.excess(error) > (1 if error.upper > _UNEVEN * error.usual else _CLEARLY)
            or (value.format is None and error.worst)
            for _, error in self._known.of(value)
        )

    def _is_made_of_sound(self, value: Value) -> bool:
        if value.is_output or value.maker is None:
            return self._known.has_sound_inputs(value)
        return any(each in self._sound for each in self._known.inputs(value.maker)[:1])

    def _is_dispatched(self, value: Value) -> bool:
        """Whether it may be an expert's batch, in which one near tie moves every token."""
        scope = self._steps[value.first_step].parent
        around = (step for nth, step in enumerate(self._steps) if scope in (nth, step.parent))
        return any(map(is_of_experts, around))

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
