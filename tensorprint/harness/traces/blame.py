"""From which values agree to the step that goes wrong.

A value that agrees with nothing may be one that only this run has. It is harmless if the run recovers.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint.comparison.by_value.aspects import WHOLE, Aspect, pieces
from tensorprint.harness.traces.agreement import Agreement, Measured
from tensorprint.harness.traces.links import UNRELATED, Link, nearest_view
from tensorprint.harness.traces.values import Value

_RECOVERED = 8  # sound values in a row: more than a parallel branch has, such as keys and values
_RECOVERED_FLAT = 3
_CLEARLY = 2  # times its allowance must a value be off to count, if the run recovers from it
_GROSS = 0.2  # of its size: what parts in the wrong order do to the next step
_AHEAD = 48  # values of the expected run among which a wrong one's counterpart is looked for
_NEXT = 3  # and among which it is taken on trust
_MOST_SUSPECTS = 32


class Fault(NamedTuple):
    step: int | None  # None if it lies outside all steps
    value: Value
    parts: list[Measured]  # its counterparts, if it has any
    after: int | None = None  # For a fault in the step's own code: its children on either side.
    before: int | None = None
    swapped: bool = False  # whether its parts are sound, and in the wrong order
    wanted: Value | None = None  # the input that the next step should have had


class Blame:
    def __init__(self, agreement: Agreement) -> None:
        self._agreement, self._actual, self._expected = (
            agreement,
            agreement.actual,
            agreement.expected,
        )
        self._sound, self._steps = agreement.sound, agreement.actual.steps
        self._claims: dict[Value, list[Aspect]] = defaultdict(list)
        for link, _ in itertools.chain.from_iterable(self._sound.values()):
            self._claims[link.expected].append(link.expected_view._replace(order=None))
        named = [
            any(e.name in v.names for e in self._partners(v)) for v in self._sound if not v.is_plain
        ]
        self._trusts_names = 2 * sum(named) > len(named) or not named
        self._kin: dict[Hashable, list[Value]] = defaultdict(list)
        for value in self._actual.values:
            self._kin[self._role(value)].append(value)
        self.counterparts = functools.cache(self._counterparts)

        for value, parts in list(self._sound.items()):
            # A fused value is sound in part, and another part has a counterpart that it fails.
            if sum(each.link.size for each in parts) < value.size and len(
                self.counterparts(value)
            ) > len(parts):
                agreement.near[value] = self._sound.pop(value)

        for value in self._actual.values:
            if value not in self._sound and (parts := self._with_other_columns(value)):
                self._sound[value] = parts
                self._claims[parts[0].link.expected].append(
                    parts[0].link.expected_view._replace(order=None)
                )
                self.counterparts.cache_clear()

    def _with_other_columns(self, value: Value) -> list[Measured]:
        """A projection whose columns are the reference's in another order, as for another rotary layout."""
        if not (
            value.is_output
            and self._steps[value.first_step].weights
            and self._has_sound_inputs(value)
        ):
            return []
        links = list(self._by_job(value))
        error = (
            links[0].error_by_columns()
            if len(links) == 1 and links[0].distance >= UNRELATED / 2
            else None
        )
        return (
            [Measured(links[0], error)]
            if error and self._agreement.allowances[value].excess(error) <= 1
            else []
        )

    def _drifts(self) -> set[Value]:
        """Long runs of values that each resemble a counterpart and miss it. No recovery excuses those."""
        found: set[Value] = set()

        def misses(value: Value) -> bool:
            near = self._agreement.near.get(value, ())
            return any(
                link.expected not in self._claims and link.size == value.size for link, _ in near
            )

        telling = (value for value in self._actual.values if not value.is_plain)
        for _, run in itertools.groupby(telling, self._sound.__contains__):
            missing = [value for value in run if value not in self._sound and misses(value)]
            if len(missing) >= _RECOVERED and self._is_off(missing[0], _CLEARLY):
                found.update(missing)
        return found

    def fault(self) -> Fault | None:
        harmless = self._harmless()
        suspects = [
            value
            for value in self._actual.values
            if value not in harmless
            and (value.maker is not None or value in self._actual.results)
            and not self._has_harmless_kin(value, harmless)
        ]
        for nth, value in enumerate(suspects[:_MOST_SUSPECTS]):
            parts = self.counterparts(value)
            # A partial sum resembles the whole, which a later step is known by its job to give.
            jobs = (
                ()
                if any(self._by_job(value))
                else map(self._by_job, suspects[nth + 1 : nth + _NEXT + 1])
            )
            if self._is_off(value) and all(
                link.expected is not parts[0].link.expected for job in jobs for link in job
            ):
                # If it comes of values that are unrelated to any of the reference's, those went wrong.
                earlier = [] if self._is_fed_well(value) else suspects[:nth]
                if link := next(itertools.chain.from_iterable(map(self._next_free, earlier)), None):
                    return self._located(link.actual, [Measured(link, link.error())])
                return self._located(value, parts)
        unpaired = [value for value in suspects if not value.is_plain]
        return None if self.is_ended() or not unpaired else self._located(unpaired[0], [])

    def _has_harmless_kin(self, value: Value, harmless: set[Value]) -> bool:
        """Whether an earlier layer has one like it that agrees with nothing, and does no harm."""
        kin = [
            each
            for each in self._kin[self._role(value)]
            if each.number < value.number and each in harmless
        ]
        is_inner = (
            value.is_output and not self._actual.is_flat and value not in self._actual.results
        )
        return is_inner and bool(kin) and not any(each in self._sound for each in kin)

    def _is_fed_well(self, value: Value) -> bool:
        """Whether an inner step with a sound input makes it."""
        return (
            value.maker is not None
            and self._steps[value.maker].parent is not None
            and any(each in self._sound for each in self._inputs(value.maker))
        )

    def is_ended(self) -> bool:
        """Whether the two runs end alike, or one goes on where the other stops."""
        results = [
            value for value in self._actual.results if not value.is_plain
        ] or self._actual.results
        return any(value in self._sound for value in results) or any(
            each in self._claims for each in self._expected.results
        )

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

    def _recovers(self, value: Value, harmless: set[Value], streak: int, is_clear: bool) -> bool:
        if value in self._actual.results:
            return self.is_ended() and not self._is_off(value)
        if self._actual.is_flat:
            return (
                is_clear
                or streak >= _RECOVERED_FLAT
                or (streak > 0 and not self.counterparts(value))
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
            for each in self.counterparts(value)
        )

    def _stands_out(self, value: Value) -> bool:
        """Whether it should agree, as its namesake or its like in other layers do, and clearly does not."""
        namesakes = [
            each for each in self._expected.named(value.names) if each.shape == value.shape
        ]
        kin = [
            each
            for each in self._kin[self._role(value)]
            if each is not value and self._has_sound_inputs(each)
        ]
        is_usual = (
            value.is_output
            and self._has_sound_inputs(value)
            and 4 * sum(each in self._sound for each in kin) >= 3 * len(kin) > 0
        )
        if not (
            is_usual
            or (
                self._trusts_names
                and namesakes
                and (self._actual.is_flat or (value.is_output and self._has_sound_inputs(value)))
            )
        ):
            return False
        if value.format is None and self._agreement.allowances[value].epsilon > 1e-4:
            return False  # In 16 bits, near ties fall either way.
        allowed = self._agreement.allowances[value]
        return any(
            allowed.excess(error) > _CLEARLY or (value.format is None and error.worst)
            for _, error in self.counterparts(value)
        )

    def _is_in_the_wrong_place(self, value: Value) -> bool:
        """Whether it agrees only with something else than it should, as when a last step is left out."""
        wanted = self._wanted(value)
        if not wanted or any(each in self._claims for each in wanted):
            return False
        return self._is_off(value)

    def _is_off(self, value: Value, times: float = 1) -> bool:
        allowed = self._agreement.allowances[value]
        return any(
            error.worst if value.format is None else allowed.excess(error) > times
            for _, error in self.counterparts(value)
        )

    def _wanted(self, value: Value) -> list[Value]:
        """What its name or its place says that it is."""
        is_named = self._trusts_names and (self._actual.is_flat or value.is_output)
        wanted = self._expected.named(value.names[:1]) if is_named else []
        if (
            not wanted
            and value in self._actual.results
            and not (self._actual.is_flat and value in self._sound)
        ):
            wanted = self._expected.results
        return [
            each for each in wanted if each.size == value.size and each.is_plain <= value.is_plain
        ]

    def _role(self, value: Value) -> Hashable:
        step = self._steps[value.first_step]
        return (
            re.sub(r"\d+", "*", step.path),
            step.kind,
            step.weights,
            re.sub(r"#\d+", "", value.name.removeprefix(step.path)),
        )

    def _inputs(self, step: int) -> list[Value]:
        return [each for each in self._actual.named(self._steps[step].inputs) if not each.is_plain]

    def _has_sound_inputs(self, value: Value) -> bool:
        if self._actual.is_flat:
            return not value.number or self._actual.values[value.number - 1] in self._sound
        given = map(self._inputs, value.returners)
        return any(not inputs or inputs[0] in self._sound for inputs in given)

    def _partners(self, value: Value) -> list[Value]:
        return [each.link.expected for each in self._sound.get(value, ())]

    def _free_parts(self, other: Value, size: int) -> list[Aspect]:
        """Its parts of that size that no sound value has claimed."""
        claims = self._claims.get(other, [])
        if other.size == size:
            return [] if claims else [WHOLE]
        taken = [view for view in claims if view.run is not None]
        if len(taken) < len(claims):
            return []
        parts = pieces(other.shape, size)
        return [
            part for part in parts if not any(part.overlaps(each, other.shape) for each in taken)
        ]

    def _counterparts(self, value: Value) -> list[Measured]:
        """Of a value that is not sound: by its name, by the job of its step, or by likeness."""
        for links in (
            self._by_name(value),
            self._by_job(value),
            self._by_likeness(value),
            self._by_place(value),
        ):
            if found := list(links):
                return [Measured(link, link.error()) for link in found]
        return []

    def _by_name(self, value: Value) -> Iterator[Link]:
        wanted = (
            each
            for each in self._wanted(value)
            if each not in self._claims or each.name == value.name
        )
        yield from sorted(
            (nearest_view(value, WHOLE, each, WHOLE) for each in wanted),
            key=lambda link: link.distance,
        )[:1]

    def _by_job(self, value: Value) -> Iterator[Link]:
        """The outputs of the reference's steps that take the same input and have as many weights."""
        for step in (self._steps[number] for number in value.returners if value.is_output):
            given = sorted(self._actual.named(step.inputs), key=lambda each: each.is_plain)
            users = sorted(
                {
                    user
                    for each in given[:1]
                    for partner in self._partners(each)
                    for user in partner.users
                }
            )
            outputs = {
                each: self._expected.steps[user].weights
                for user in users
                for each in self._expected.named(self._expected.steps[user].outputs)
                if each.first_step >= user and (each.format is None) == (value.format is None)
            }
            if links := self._one_job(value, step.weights, outputs) or self._fused_job(
                value, step.weights, outputs
            ):
                yield from links
                return

    def _one_job(self, value: Value, weights: int, outputs: Mapping[Value, int]) -> list[Link]:
        links = []
        for other, theirs in outputs.items():
            if theirs * value.size == weights * other.size:
                # It is taken on trust for a whole output, or for the one part of a fused one that is left.
                is_trusted = weights and (other.size == value.size or other in self._claims)
                found = (
                    nearest_view(value, WHOLE, other, part)
                    for part in self._free_parts(other, value.size)
                )
                links += [link for link in found if is_trusted or link.distance < UNRELATED]
        return sorted(
            links, key=lambda link: (min(link.distance, UNRELATED), link.expected.number)
        )[:1]

    def _fused_job(self, value: Value, weights: int, outputs: Mapping[Value, int]) -> list[Link]:
        own, last = self._partners(value), len(value.shape) - 1
        alike = (
            each for each, theirs in outputs.items() if theirs * value.size == weights * each.size
        )
        small = [
            each
            for each in alike
            if each.size < value.size and (each not in self._claims or each in own)
        ]
        filled = itertools.accumulate(each.size for each in small)
        small = [each for each, total in zip(small, filled, strict=True) if total <= value.size]
        widths = [each.size * value.shape[-1] / value.size for each in small]
        if (
            sum(widths) != value.shape[-1]
            or sum(outputs[each] for each in small) != weights
            or any(n % 1 for n in widths)
        ):
            return []
        like = next(
            (
                self._sound[each]
                for each in (value, *self._kin[self._role(value)])
                if each in self._sound
            ),
            None,
        )
        groups = like[0].link.actual_view.groups if like else 1
        ends = itertools.pairwise(
            itertools.accumulate((int(n) // groups for n in widths), initial=0)
        )
        parts = (Aspect(last, range(*each), None, groups) for each in ends)
        return (
            []
            if any(n % groups for n in widths)
            else [
                nearest_view(value, part, each, WHOLE)
                for part, each in zip(parts, small, strict=True)
            ]
        )

    def _by_likeness(self, value: Value) -> Iterator[Link]:
        last, links = self._agreement.last[value], []
        for other in (
            ()
            if value.is_plain
            else self._expected.values[max(last - _AHEAD // 4, 0) : last + _AHEAD]
        ):
            if other.size >= value.size and not other.is_plain:
                links += [
                    nearest_view(value, WHOLE, other, part)
                    for part in self._free_parts(other, value.size)
                ]
        links += [
            link
            for link, _ in self._agreement.near.get(value, ())
            if link.actual_view.run and link.expected not in self._claims
        ]
        for link in sorted(
            (each for each in links if each.distance < UNRELATED), key=lambda link: link.distance
        )[:1]:
            if not self._is_anothers(link):
                yield link

    def _is_anothers(self, link: Link) -> bool:
        """Whether a later value of ours is far nearer to that one."""
        rival = self._nearest_to.get(link.expected)
        return (
            rival is not None
            and rival.actual is not link.actual
            and 2 * rival.error().overall < link.error().overall
        )

    def _by_place(self, value: Value) -> Iterator[Link]:
        if self._actual.is_flat:
            yield from self._next_free(value)
            return
        # A table with no input to go by, as of position biases, is known by its size.
        weights, start = self._steps[value.first_step].weights, self._agreement.last[value] + 1
        if value.is_output and weights and not self._inputs(value.first_step):
            for other in self._expected.values[start : start + _AHEAD]:
                is_alike = (
                    other.size == value.size
                    and self._expected.steps[other.first_step].weights == weights
                )
                if is_alike and other.is_output and other not in self._claims:
                    yield nearest_view(value, WHOLE, other, WHOLE)
                    return

    def _next_free(self, value: Value) -> Iterator[Link]:
        """The next value of that size that the reference has, unless one of ours resembles it."""
        start = self._agreement.last[value] + 1
        is_telling = value.format and (self._actual.is_flat or not value.is_plain)
        for other in self._expected.values[start : start + _NEXT] if is_telling else ():
            if other.size == value.size and not (
                other.is_plain or other in self._claims or other in self._nearest_to
            ):
                yield nearest_view(value, WHOLE, other, WHOLE)
                return

    @functools.cached_property
    def _nearest_to(self) -> dict[Value, Link]:
        """For values of the reference: the nearest of ours."""
        links = (each.link for found in self._agreement.near.values() for each in found)
        return {link.expected: link for link in sorted(links, key=lambda link: -link.distance)}

    def _located(self, value: Value, parts: list[Measured]) -> Fault:
        if (
            value in self._sound and not self._actual.is_flat
        ):  # It is handed on where more was to be done.
            last = max(nth for nth, step in enumerate(self._steps) if step.parent is None)
            own = last if value in self._actual.results else value.first_step
            return Fault(own, value, parts, max(self._children(own), default=None))
        step, before = value.maker, None if value.is_output else value.first_step
        inputs = [] if step is None else self._inputs(step)
        while (
            step is not None
            and inputs
            and not any(each in self._sound for each in inputs)
            and self._steps[step].parent is not None
        ):
            step, before = self._steps[step].parent, step
            inputs = [] if step is None else self._inputs(step)
        if step is not None and before is None and (wanted := self._input_wanted(step, parts)):
            # The step before it is to blame if its like in the reference returns what is missing.
            theirs = {self._expected.steps[each].weights for each in wanted.returners}
            for source in self._inputs(step)[0].returners:
                if self._children(source) and self._steps[source].weights in theirs:
                    given = self._inputs(step)[0]
                    link = nearest_view(given, WHOLE, wanted, WHOLE)
                    return Fault(
                        source, given, [Measured(link, link.error())], self._children(source)[-1]
                    )
            return Fault(
                self._steps[step].parent, value, parts, self._previous(step), step, wanted=wanted
            )
        is_gross = not parts or max(error.usual for _, error in parts) > _GROSS
        if is_gross and step is not None and (fused := self._misordered(step, value)):
            return Fault(fused.maker, fused, self._sound[fused], swapped=True)
        children = [] if step is None else self._children(step)
        return Fault(
            step,
            value,
            parts,
            self._previous(before) if before is not None else children[-1] if children else None,
            before,
        )

    def _children(self, step: int) -> list[int]:
        return [nth for nth, each in enumerate(self._steps) if each.parent == step]

    def _previous(self, step: int) -> int | None:
        return max(
            (nth for nth in range(step) if self._steps[nth].parent == self._steps[step].parent),
            default=None,
        )

    def _input_wanted(self, step: int, parts: list[Measured]) -> Value | None:
        """If the reference does the same job on another input than this step was given."""
        inputs, own = self._inputs(step), self._steps[step]
        if (
            not (parts and inputs and own.weights and own.parent is not None)
            or self._expected.is_flat
        ):
            return None
        other = parts[0].link.expected
        jobs = [self._expected.steps[each] for each in other.returners]
        wanted = [
            [each for each in self._expected.named(job.inputs) if not each.is_plain][:1]
            for job in jobs
            if job.weights * parts[0].link.size == own.weights * other.size
        ]
        first = [each[0] for each in wanted if each and each[0].size == inputs[0].size]
        # A step that adds a residual first is given the parts of that input, and returns it.
        held = {
            partner
            for each in (*inputs, *self._actual.named(own.outputs))
            for partner in self._partners(each)
        }
        return first[-1] if first and not set(first) & held else None

    def _misordered(self, step: int, value: Value) -> Value | None:
        """A fused value that the step worked on, with its parts in another order than the reference
        makes them."""
        inside = [each for each in self._actual.values[: value.number] if each.first_step > step]
        for fused in (*inside, *self._inputs(step)):
            kin = (each for each in self._kin[self._role(fused)] if each.number < fused.number)
            proven = [
                self._layout(each) for each in kin if each in self._sound
            ]  # by earlier layers
            order, _ = layout = self._layout(fused)
            if (
                fused in self._sound
                and fused.maker is not None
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
