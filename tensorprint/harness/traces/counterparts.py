"""What an activation that matches nothing should have been. This locates a bug, and never excuses one."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping

from tensorprint.comparison.by_value.views import WHOLE, View, fused_slices
from tensorprint.harness.traces.graph import Activation
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import UNRELATED, Link, align

_AHEAD = 48  # activations of the expected run among which a counterpart is looked for,
_NEAR_MISS = 0.03  # as a relative error: no two different stages are as near
_NEXT = 3  # and among which one of the same size is taken on trust


class Counterparts:
    """`required` holds those that are known: of outputs, and of the gradients of matches."""

    def __init__(self, matching: Matching, required: Mapping[Activation, list[Link]]) -> None:
        self._matching, self._required = matching, required
        self._actual, self._expected = matching.actual, matching.expected
        self.of = functools.cache(self._find)
        near = sorted(itertools.chain(*matching.near.values()), key=lambda link: -link.distance)
        self._nearest_to = {link.expected: link for link in near}

    def _find(self, ours: Activation) -> list[Link]:
        if ours in self._required:
            return self._required[ours]
        ways = (
            self.by_name,
            self._by_weights,
            self._by_near_miss,
            self.by_job,
            self._by_use,
            self._by_role,
            self._by_likeness,
            self.by_place,
        )
        return next((links for way in ways if (links := list(way(ours)))), [])

    def by_name(self, ours: Activation) -> list[Link]:
        namesakes = self._expected.named(ours.names) if self._matching.shares_names else []
        return [align(ours, other) for other in namesakes if other.size == ours.size][:1]

    def twin_of(self, step: int) -> int | None:
        """The same call of the one module of the reference that has this step's weights."""
        own = self._actual.steps[step]
        for checksum in own.checksums:
            ours, theirs = (g.by_checksum.get(checksum, []) for g in (self._actual, self._expected))
            if (
                len(ours) == len(theirs)
                and len({self._expected.steps[n].path for n in theirs}) <= 2
            ):
                twin = theirs[ours.index(step)]
                # A weight that a block holds itself tells nothing of what the block returns.
                return None if self._expected.children.get(twin) else twin
        return None

    def has_altered_weights(self, ours: Activation) -> bool:
        """Whether the reference lacks its step's weights, though it has those of the other layers."""
        steps = [x.first_step for x in self._actual.same_role[ours]]
        is_known = {
            self._actual.steps[n].path: all(
                c in self._expected.by_checksum for c in self._actual.steps[n].checksums
            )
            for n in steps
        }
        return (
            ours.is_output
            and not is_known.pop(self._actual.steps[ours.first_step].path)
            and 0 < len(is_known) == sum(is_known.values())
        )

    def _by_weights(self, ours: Activation) -> list[Link]:
        twin = self.twin_of(ours.first_step) if ours.is_output else None
        others = [] if twin is None else self._expected.outputs(twin)
        return [
            align(ours, x) for x in others if x.size == ours.size and self._free_parts(x, ours.size)
        ][:1]

    def _by_near_miss(self, ours: Activation) -> list[Link]:
        near = (
            link
            for link in self._matching.near.get(ours, ())
            if link.size == ours.size == link.expected.size
        )
        free = (
            link
            for link in near
            if link.expected not in self._matching.claims and not self._is_anothers(link)
        )
        return [link for link in free if link.difference.overall < _NEAR_MISS][:1]

    def _by_use(self, ours: Activation) -> list[Link]:
        """What the reference gives to the twin of a step that takes it."""
        users = (n for n in ours.users if self._actual.inputs(n)[:1] == [ours])
        others = [
            x
            for n in map(self.twin_of, users)
            if n is not None
            for x in self._expected.inputs(n)[:1]
        ]
        return [
            align(ours, x) for x in others if x.size == ours.size and x not in self._matching.claims
        ][:1]

    def by_job(self, ours: Activation) -> list[Link]:
        """The outputs of the reference's steps that take the same input and have as many weights."""
        for number in ours.returners if ours.is_output else ():
            step = self._actual.steps[number]
            given = sorted(self._actual.named(step.inputs), key=lambda x: x.is_trivial)[:1]
            users = sorted(
                {n for x in given for partner in self._matching.partners(x) for n in partner.users}
            )
            # The weights for each element of the output stay the same when projections are fused.
            alike = [
                other
                for user in users
                for other in self._expected.outputs(user)
                if other.first_step >= user
                and (other.format is None) == (ours.format is None)
                and self._expected.steps[user].weights * ours.size == step.weights * other.size
            ]
            links = [
                align(ours, x, WHOLE, part)
                for x in alike
                for part in self._free_parts(x, ours.size)
            ]
            links = [link for link in links if step.weights or link.distance < UNRELATED]
            links.sort(
                key=lambda link: (
                    min(link.distance, UNRELATED),
                    link.expected.size,
                    link.expected.number,
                )
            )
            if links := links[:1] or (
                self._fused(ours, list(dict.fromkeys(alike))) if step.weights else []
            ):
                return links
        return []

    def _fused(self, ours: Activation, alike: list[Activation]) -> list[Link]:
        """Side by side along its last axis, in the order in which the reference makes them."""
        parts = [x for x in alike if x.size < ours.size and x not in self._matching.claims]
        filled = itertools.accumulate(x.size for x in parts)
        parts = [x for x, total in zip(parts, filled, strict=True) if total <= ours.size]
        widths = [x.size * ours.shape[-1] / ours.size for x in parts]
        if sum(widths) != ours.shape[-1] or any(width % 1 for width in widths):
            return []
        ends = itertools.pairwise(itertools.accumulate(map(int, widths), initial=0))
        views = (View(len(ours.shape) - 1, range(*end)) for end in ends)
        return [align(ours, other, view) for other, view in zip(parts, views, strict=True)]

    def _by_role(self, ours: Activation) -> Iterator[Link]:
        """If the same activation of the layer before matched, then what it matched, one layer on."""
        before = [x for x in self._actual.same_role[ours] if x.number < ours.number][-1:]
        for link in (
            self._matching.matches.get(before[0], ())
            if before and before[0].shape == ours.shape
            else ()
        ):
            later = (
                x
                for x in self._expected.same_role[link.expected]
                if x.number > link.expected.number
            )
            other = next((x for x in later if x.shape == link.expected.shape), None)
            is_near = other and other.number < self._matching.reached[ours] + _AHEAD
            if other and is_near and (link.expected_view.run or other not in self._matching.claims):
                yield dataclasses.replace(link, actual=ours, expected=other, distance=UNRELATED)

    def _by_likeness(self, ours: Activation) -> list[Link]:
        last = self._matching.reached[ours]
        others = (
            []
            if ours.is_trivial
            else self._expected.activations[max(last - _AHEAD // 4, 0) : last + _AHEAD]
        )
        links = [
            align(ours, x, WHOLE, part)
            for x in others
            if not x.is_trivial
            for part in self._free_parts(x, ours.size)
        ]
        links += [link for link in self._matching.near.get(ours, ()) if link.actual_view.run]
        best = min(links, key=lambda link: link.distance, default=None)
        return [best] if best and best.distance < UNRELATED and not self._is_anothers(best) else []

    def by_place(self, ours: Activation) -> list[Link]:
        """The next free output of its size, of a step with as many weights. A tap has none to go by."""
        step, start = self._actual.steps[ours.first_step], self._matching.reached[ours] + 1
        ahead = self._expected.activations[start : start + _AHEAD]
        if step.kind:
            weights = [self._actual.steps[n].weights for n in ours.returners]
            ahead = [
                x
                for x in ahead
                if any(0 < self._expected.steps[n].weights in weights for n in x.returners)
            ]
        else:
            ahead = [x for x in ahead if 2 * x.size >= ours.size and ours.format][:_NEXT]
        links = (
            align(ours, x) for x in ahead if x.size == ours.size and x not in self._matching.claims
        )
        return [link for link in links if not self._is_anothers(link)][:1]

    def _is_anothers(self, link: Link) -> bool:
        """Whether another activation of the actual run is far nearer to that one."""
        rival = self._nearest_to.get(link.expected)
        return bool(
            rival
            and rival.actual is not link.actual
            and 2 * rival.difference.overall < link.difference.overall
        )

    def _free_parts(self, other: Activation, size: int) -> list[View]:
        """Its parts of that size that nothing has matched."""
        claims = self._matching.claims.get(other, [])
        if other.size == size:  # The steps of a loop may have matched it piece by piece.
            return [] if any(claim.run is None for claim in claims) else [WHOLE]
        parts = fused_slices(other.shape, size)
        return [
            part for part in parts if not any(part.overlaps(claim, other.shape) for claim in claims)
        ]
