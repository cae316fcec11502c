"""What a value that agrees with nothing should have been: by its name, its step's job, or likeness."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from tensorprint.comparison.by_value.aspects import WHOLE, Aspect, pieces
from tensorprint.harness.traces.agreement import Agreement, Measured
from tensorprint.harness.traces.links import UNRELATED, Link, nearest_view
from tensorprint.harness.traces.values import Value

_AHEAD = 48  # values of the expected run among which a wrong one's counterpart is looked for
MOST_CHOSEN = 8  # experts for a token
_PROPORTIONAL = 0.19  # a distance that only chance, in a sample, keeps from 0
_RESEMBLES = 0.4
_NEXT = 3  # and among which it is taken on trust


class Counterparts:
    def __init__(self, agreement: Agreement) -> None:
        self.agreement = agreement
        self._actual, self._expected = agreement.actual, agreement.expected
        self._sound, self._steps = agreement.sound, agreement.actual.steps
        self.claims: dict[Value, list[Aspect]] = defaultdict(list)
        for link, _ in itertools.chain.from_iterable(self._sound.values()):
            self.claims[link.expected].append(link.expected_view._replace(order=None))
        named = [
            any(e.name in v.names for e in self.partners(v)) for v in self._sound if not v.is_plain
        ]
        self.trusts_names = 2 * sum(named) > len(named) or not named
        self.of = functools.cache(self._counterparts)

        for value, parts in list(self._sound.items()):
            # A fused value is sound in part, and another part has a counterpart that it fails.
            if sum(each.link.size for each in parts) < value.size and len(self.of(value)) > len(
                parts
            ):
                agreement.near[value] = self._sound.pop(value)

        for value in self._actual.values:
            if value not in self._sound and (
                parts := self._with_other_columns(value) or self._with_sorted_rows(value)
            ):
                self._sound[value] = parts
                self.claims[parts[0].link.expected].append(
                    parts[0].link.expected_view._replace(order=None)
                )
                self.of.cache_clear()

    def _with_other_columns(self, value: Value) -> list[Measured]:
        """A projection whose columns are the reference's in another order, as for another rotary layout."""
        step = self._steps[value.first_step]
        is_spatial = re.search(r"Conv\w*\dd$", step.kind)  # The last axis of its output is a place.
        if is_spatial or not (value.is_output and step.weights and self.has_sound_inputs(value)):
            return []
        links = list(self.by_job(value))
        error = (
            links[0].error_by_columns()
            if len(links) == 1 and links[0].distance >= UNRELATED / 2
            else None
        )
        return (
            [Measured(links[0], error)]
            if error and self.agreement.allowances[value].excess(error) <= 1
            else []
        )

    def _with_sorted_rows(self, value: Value) -> list[Measured]:
        """A router's choices or their weights, which top-k may give in any order."""
        if not (value.is_output and 1 < value.shape[-1] <= MOST_CHOSEN < value.size):
            return []
        last = self.agreement.last[value]
        for other in self._expected.values[max(last - _NEXT, 0) : last + _AHEAD]:
            is_alike = other.shape[-1] == value.shape[-1] and other.size == value.size
            if (
                is_alike
                and other not in self.claims
                and (other.format is None) == (value.format is None)
            ):
                link = Link(value, WHOLE, other, WHOLE)
                error = link.error_by_sorted_rows()
                if self.agreement.allowances[value].excess(error) <= bool(value.format):
                    return [Measured(link, error)]
        return []

    def is_ended(self) -> bool:
        """Whether one run's main result is among the other's results, or a partial run stops sooner."""
        ours, theirs = self._actual.main_result, self._expected.main_result
        reached = [each for value in self._actual.results for each in self.partners(value)]
        if theirs in reached or (ours and set(self.partners(ours)) & set(self._expected.results)):
            return True
        if self._actual.is_whole and self._expected.is_whole:
            return False
        return ours in self._sound or theirs in self.claims

    def is_off(self, value: Value, times: float = 1) -> bool:
        allowed = self.agreement.allowances[value]
        return any(
            error.worst if value.format is None else allowed.excess(error) > times
            for _, error in self.of(value)
        )

    def wanted(self, value: Value) -> list[Value]:
        """What its name or its place says that it is."""
        is_named = self.trusts_names and (self._actual.is_flat or value.is_output)
        wanted = self._expected.named(value.names[:1]) if is_named else []
        if value in self._actual.results and not (self._actual.is_flat and value in self._sound):
            are_whole = self._actual.is_whole and self._expected.is_whole
            if not wanted or (are_whole and not self.is_ended()):
                wanted = self._expected.results
        return [
            each for each in wanted if each.size == value.size and each.is_plain <= value.is_plain
        ]

    def inputs(self, step: int) -> list[Value]:
        return [each for each in self._actual.named(self._steps[step].inputs) if not each.is_plain]

    def has_sound_inputs(self, value: Value) -> bool:
        if self._actual.is_flat:
            return not value.number or self._actual.values[value.number - 1] in self._sound
        given = map(self.inputs, value.returners)
        return any(not inputs or inputs[0] in self._sound for inputs in given)

    def partners(self, value: Value) -> list[Value]:
        return [each.link.expected for each in self._sound.get(value, ())]

    def _free_parts(self, other: Value, size: int) -> list[Aspect]:
        """Its parts of that size that no sound value has claimed."""
        claims = self.claims.get(other, [])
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
            self.by_job(value),
            self._by_likeness(value),
            self._by_kin(value),
            self._by_place(value),
        ):
            if found := list(links):
                is_apart = not self.wanted(value) and self._is_another_stage(found[0])
                return [] if is_apart else [Measured(link, link.error()) for link in found]
        return []

    def _is_another_stage(self, link: Link) -> bool:
        """Whether one run has yet to apply what the other has: a rotary embedding, or an embedding's scale."""
        if self._steps[link.actual.first_step].kind == "Embedding":
            return link.distance < _PROPORTIONAL and link.error().usual > 1 / 2
        return link.is_rotary(self.agreement.allowances[link.actual].levels[2])

    def _by_name(self, value: Value) -> Iterator[Link]:
        wanted = (
            each
            for each in self.wanted(value)
            if each not in self.claims or each.name == value.name
        )
        yield from sorted(
            (nearest_view(value, WHOLE, each, WHOLE) for each in wanted),
            key=lambda link: link.distance,
        )[:1]

    def by_job(self, value: Value) -> Iterator[Link]:
        """The outputs of the reference's steps that take the same input and have as many weights."""
        for step in (self._steps[number] for number in value.returners if value.is_output):
            given = sorted(self._actual.named(step.inputs), key=lambda each: each.is_plain)
            users = sorted(
                {
                    user
                    for each in given[:1]
                    for partner in self.partners(each)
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
                is_trusted = weights and (other.size == value.size or other in self.claims)
                found = (
                    nearest_view(value, WHOLE, other, part)
                    for part in self._free_parts(other, value.size)
                )
                links += [link for link in found if is_trusted or link.distance < UNRELATED]
        return sorted(
            links, key=lambda link: (min(link.distance, UNRELATED), link.expected.number)
        )[:1]

    def _fused_job(self, value: Value, weights: int, outputs: Mapping[Value, int]) -> list[Link]:
        own, last = self.partners(value), len(value.shape) - 1
        alike = (
            each for each, theirs in outputs.items() if theirs * value.size == weights * each.size
        )
        small = [
            each
            for each in alike
            if each.size < value.size and (each not in self.claims or each in own)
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
                for each in (value, *self._actual.kin(value))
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
        last, links = self.agreement.last[value], []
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
            for link, _ in self.agreement.near.get(value, ())
            if link.actual_view.run and link.expected not in self.claims
        ]
        for link in sorted(
            (each for each in links if each.distance < UNRELATED), key=lambda link: link.distance
        )[:1]:
            if link.distance < _PROPORTIONAL or not self._is_anothers(link):
                yield link

    def _is_anothers(self, link: Link) -> bool:
        """Whether a later value of ours is far nearer to that one."""
        rival = self._nearest_to.get(link.expected)
        return (
            rival is not None
            and rival.actual is not link.actual
            and 2 * rival.error().overall < link.error().overall
        )

    def _by_kin(self, value: Value) -> Iterator[Link]:
        """As its like in the layer before was paired, one layer on."""
        before = [each for each in self._actual.kin(value) if each.number < value.number][-2:]
        if not before or not all(
            each in self._sound and each.shape == value.shape for each in before
        ):
            return
        for link, _ in self._sound[before[-1]]:
            end = self.agreement.last[value] + _AHEAD
            for other in self._expected.kin(link.expected):
                if other.shape == link.expected.shape and link.expected.number < other.number < end:
                    if link.expected_view.run or other not in self.claims:
                        yield link._replace(actual=value, expected=other, distance=math.inf)
                    break

    def _by_place(self, value: Value) -> Iterator[Link]:
        if self._actual.is_flat:
            yield from self.next_free(value)
            return
        # A table with no input to go by, as of position biases, is known by its size.
        weights, start = self._steps[value.first_step].weights, self.agreement.last[value] + 1
        if value.is_output and weights and not self.inputs(value.first_step):
            for other in self._expected.values[start : start + _AHEAD]:
                is_alike = (
                    other.size == value.size
                    and self._expected.steps[other.first_step].weights == weights
                )
                if is_alike and other.is_output and other not in self.claims:
                    yield nearest_view(value, WHOLE, other, WHOLE)
                    return

    def next_free(self, value: Value) -> Iterator[Link]:
        """The next value of that size that the reference has, unless one of ours resembles it."""
        start = self.agreement.last[value] + 1
        is_telling = value.format and (self._actual.is_flat or not value.is_plain)
        ahead = [
            each for each in self._expected.values[start : start + _AHEAD] if not each.is_plain
        ]
        # A flat run has no tables of positions, and so on, that the reference may have in between.
        ahead = [each for each in ahead if 2 * each.size >= value.size or not self._actual.is_flat]
        for other in ahead[:_NEXT] if is_telling else ():
            rival = self._nearest_to.get(other)
            is_taken = other in self.claims or (rival and rival.error().overall < _RESEMBLES)
            if other.size == value.size and not is_taken:
                link = nearest_view(value, WHOLE, other, WHOLE)
                yield from () if self._is_another_stage(link) else [link]
                return

    @functools.cached_property
    def _nearest_to(self) -> dict[Value, Link]:
        """For values of the reference: the nearest of ours."""
        links = (each.link for found in self.agreement.near.values() for each in found)
        return {link.expected: link for link in sorted(links, key=lambda link: -link.distance)}
