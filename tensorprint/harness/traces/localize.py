"""From the activations that match nothing to the step that goes wrong."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.difference import UPPER, USUAL
from tensorprint.harness.traces.forms import is_another_form, is_off_by_channel
from tensorprint.harness.traces.graph import Activation
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Link, align

_CLEARLY = 2  # times its allowance must an activation be off to count, if the run goes on matching
_CLEARLY_IF_MEASURED = 1.5  # A measured allowance is surer: correct steps use about a third of it.
_RECOVERED = 3  # taps in a row that match, after which those before did no harm
_GROSS = 0.2  # of its size: what parts in the wrong order do to the next step
_SLIGHT = 0.05  # of its size: another form of a tensor, as with a gain folded in, is further off
_MOST_SHRINKING = 5  # times. If the next step's error is smaller still, this one's is none.
_FOLDED = 0.1  # of a block's weights may be gone, as when norms are folded in
_POOLED = 8  # times smaller: such a tensor may be an average, in which errors cancel
_UNEVEN = 8  # times the usual row's error, in a tenth of the rows
_MOST_SUSPECTS = 64


class Fault(NamedTuple):
    step: int | None  # None if it lies outside all steps
    activation: Activation
    links: list[Link]  # to what it should have been, if that is known
    after: int | None = None  # For a fault in the step's own code: its children on either side.
    before: int | None = None
    is_misordered: bool = False  # whether it matches, but is laid out wrongly
    wanted: Activation | None = None  # the input that the next step should have had
    unchecked: tuple[int, ...] = ()  # other steps that could be to blame


class Localizer:
    """`failed` are the activations that are known to be wrong, with what each should have been."""

    def __init__(self, matching: Matching, failed: Mapping[Activation, list[Link]]) -> None:
        self._matching, self._failed = matching, failed
        self._graph, self._steps = matching.actual, matching.actual.steps
        self._counterparts = Counterparts(
            matching, {x: links for x, links in failed.items() if links}
        )
        sizes = [x.size * (x in matching.matches) for x in self._graph.activations]
        self._largest_later_match = np.maximum.accumulate(sizes[::-1])[::-1]
        self._sound: set[Activation] = set()
        self._wrong = {*failed, *filter(self._stands_out, self._graph.activations)}
        self._sound |= self._find_sound() if self._wrong else set()

    def find_fault(self) -> Fault | None:
        if not self._wrong:
            return None
        suspects = [
            x
            for x in self._graph.activations
            if x not in self._sound and (x.maker is not None or x in self._wrong)
        ]
        first = next(filter(self._is_shown_wrong, suspects[:_MOST_SUSPECTS]), None)
        first = first or next(x for x in suspects if x in self._wrong or not x.is_trivial)
        fault = self._locate(first, self._counterparts.of(first))
        if fault.step is None or fault.is_misordered or fault.wanted:
            return fault
        # Nothing vouches for the unmatched activations that came shortly before.
        start = self._steps[fault.step].parent or 0
        doubtful = [
            x
            for x in suspects
            if x.number < first.number and x.first_step >= start and x.size > 1 and not x.is_trivial
        ]
        makers = (x.maker for x in doubtful[::-1] if x.maker is not None and x.maker != fault.step)
        return fault._replace(unchecked=tuple(dict.fromkeys(makers)))

    def _stands_out(self, ours: Activation) -> bool:
        """Whether it should match, as its name or the other layers say, and clearly does not.

        In float32 a later match proves that it did no harm. In 16 bits a residual may just have
        diluted it; and a tap or a dump has to be right for its own sake.
        """
        matching, is_tap = self._matching, not self._steps[ours.first_step].kind
        if ours.name in self._steps[ours.first_step].weight_grads:
            return False  # `backward` says which of those have to match.
        if is_tap and (named := self._counterparts.by_name(ours)):
            is_near_tie = ours.format is None and matching.is_coarse(ours)
            return not is_near_tie and matching.excess(named[0]) > 1
        if ours in matching.matches or ours.maker is None or ours.format is None:
            return False
        if not is_tap and (not matching.is_coarse(ours) or self._has_matching_user(ours)):
            return False
        if (
            self._failed
            and self._result_of_block(ours) in matching.matches
            and self._error(ours) > _GROSS
        ):
            return False  # No residual dilutes so much, so this is not what spoils the output.
        others = [
            x for x in self._graph.same_role[ours] if x is not ours and self._has_matching_input(x)
        ]
        is_usual = 4 * sum(x in matching.matches for x in others) >= 3 * len(others) > 0
        # Its weights say enough if the run fails anyway, or if only pooled tensors match later.
        is_lost = self._failed or ours.size > _POOLED * self._largest_later_match[ours.number]
        has_twin = ours.is_output and self._counterparts.twin_of(ours.first_step) is not None
        should_match = is_usual or self._counterparts.by_name(ours) or (is_lost and has_twin)
        if not (should_match or self._spoils_its_block(ours)):
            return False
        # Rounding is about the same in every row. What a wrong mask does is not.
        levels = [link.difference.levels for link in self._counterparts.of(ours)]
        is_uneven = any(level[UPPER] > _UNEVEN * level[USUAL] for level in levels)
        margin = _CLEARLY_IF_MEASURED if matching.tolerance.has_jittered_weights else _CLEARLY
        return self._has_matching_input(ours) and self._is_shown_wrong(
            ours, 1 if is_uneven else margin
        )

    def _error(self, ours: Activation) -> float:
        return max((link.difference.overall for link in self._counterparts.of(ours)), default=1)

    def _result_of_block(self, ours: Activation) -> Activation | None:
        """What the nearest step around it returns, other than itself."""
        block = self._steps[ours.first_step].parent
        while block is not None and block in ours.returners:
            block = self._steps[block].parent
        return None if block is None else next(iter(self._graph.outputs(block)), None)

    def _spoils_its_block(self, ours: Activation) -> bool:
        """Whether it is slightly off, and its block returns that error, diluted by a residual."""
        result = self._result_of_block(ours)
        return (
            result is not None
            and result not in self._matching.matches
            and self._error(result) < self._error(ours) < _SLIGHT
            and self._is_shown_wrong(result)
        )

    def _has_matching_input(self, ours: Activation) -> bool:
        """An input that the reference does not show, as inside its fused attention, is passed over."""
        if not self._steps[ours.first_step].kind:
            return (
                not ours.number
                or self._graph.activations[ours.number - 1] in self._matching.matches
            )
        given = self._graph.inputs(ours.maker)[:1] if ours.maker is not None else []
        return all(
            x in self._matching.matches
            or (
                x.number < ours.number
                and x.maker not in (None, ours.maker)
                and not self._counterparts.of(x)
                and self._has_matching_input(x)
            )
            for x in given
        )

    def _results_of_direct_users(self, ours: Activation) -> list[Activation]:
        leaves = (step for step in ours.users if not self._graph.children.get(step))
        return [
            x for step in leaves for x in self._graph.outputs(step)[:1] if x.number > ours.number
        ]

    def _has_matching_user(self, ours: Activation) -> bool:
        return any(
            x in self._matching.matches and not x.is_trivial
            for x in self._results_of_direct_users(ours)
        )

    def _find_sound(self) -> set[Activation]:
        """Those that match, or that feed a sound one: a port may have tensors of its own."""
        sound: set[Activation] = set()
        streak = 0

        def ends_well(step: int | None, ours: Activation) -> bool:
            made = [] if step is None else self._graph.outputs(step)
            made = [
                x for x in made if x.number > ours.number and (not x.is_trivial or x in self._wrong)
            ]
            return bool(made) and all(x in sound for x in made)

        for ours in self._graph.activations[::-1]:
            scope = self._steps[ours.first_step].parent
            while scope in ours.returners:
                scope = self._steps[scope or 0].parent
            has_recovered = not self._steps[ours.first_step].kind and streak >= _RECOVERED
            is_consumed = any(ends_well(step, ours) for step in (scope, *ours.users))
            if ours not in self._wrong and (
                ours in self._matching.matches or has_recovered or is_consumed
            ):
                sound.add(ours)
            if not ours.is_trivial:
                streak = streak + (ours in self._matching.matches) if ours in sound else 0
        return sound

    def _is_shown_wrong(self, ours: Activation, times: float = 1) -> bool:
        """Whether it is off from its counterpart, and not just another form of it."""
        if ours in self._failed or self._counterparts.has_altered_weights(ours):
            return True
        links = self._counterparts.of(ours)
        if (
            not links
            or max(map(self._matching.excess, links)) <= times
            or all(map(self._is_another_form, links))
        ):
            return False
        # If that activation of an earlier layer matched nothing and did no harm, it is the port's own.
        earlier = [x for x in self._graph.same_role[ours] if x.number < ours.number]
        if earlier and all(x in self._sound and x not in self._matching.matches for x in earlier):
            return False
        error = max(link.difference.overall for link in links)
        following = (
            link for x in self._results_of_direct_users(ours) for link in self._counterparts.of(x)
        )
        return not any(
            _MOST_SHRINKING * link.difference.overall < error < np.inf for link in following
        )

    def _is_another_form(self, link: Link) -> bool:
        return is_another_form(self._matching, link)

    def _locate(self, ours: Activation, links: list[Link]) -> Fault:
        graph, step = self._graph, ours.maker
        if ours in self._failed and graph.roots and self._is_handed_on(ours):
            return Fault(
                graph.roots[-1], ours, links, max(graph.children[graph.roots[-1]], default=None)
            )
        before = None if ours.is_output else ours.first_step
        # Its own weights are then at fault, whatever it was given.
        is_altered = self._counterparts.has_altered_weights(ours) or bool(
            ours.is_output
            and self._steps[ours.first_step].checksums
            and links
            and self._counterparts.twin_of(ours.first_step) is None
            and not any(self._counterparts.of(x) for x in graph.inputs(ours.first_step))
            and is_off_by_channel(self._matching, links[0])
        )
        while step is not None and not is_altered and self._is_fed_wrongly_by_its_parent(step):
            step, before = self._steps[step].parent, step
        if step is None:
            return Fault(None, ours, links)
        if before is None and not is_altered and (wanted := self._input_wanted(step, links)):
            given = graph.inputs(step)[0]
            while (
                (parent := self._steps[step].parent) and parent in given.users and wanted.users[1:]
            ):
                step = parent  # It only passes that input on.
            if early := self._find_early_return(self._previous(step)):
                return early
            return Fault(
                self._steps[step].parent, ours, links, self._previous(step), step, wanted=wanted
            )
        is_gross = not links or max(link.difference.overall for link in links) > _GROSS
        if is_gross and (misordered := self._find_misordered(step, ours)):
            return Fault(
                misordered.maker, misordered, self._matching.matches[misordered], is_misordered=True
            )
        after = (
            max(graph.children.get(step, ()), default=None)
            if before is None
            else self._previous(before)
        )
        return (is_gross and self._find_early_return(after)) or Fault(
            step, ours, links, after, before
        )

    def _find_early_return(self, step: int | None) -> Fault | None:
        """If a block returns a right intermediate result, where the reference's does one more thing."""
        graph, matching, expected = self._graph, self._matching, self._matching.expected
        if step is None or not (
            graph.children.get(step) and graph.inputs(step) and graph.outputs(step)
        ):
            return None
        made, weights = graph.outputs(step)[0], self._steps[step].weights
        users = (n for partner in matching.partners(graph.inputs(step)[0]) for n in partner.users)
        blocks = [n for n in users if abs(expected.steps[n].weights - weights) < _FOLDED * weights]
        wanted = [x for n in blocks[:1] for x in expected.outputs(n)[:1] if x.size == made.size]
        if made not in matching.matches or not wanted or wanted[0] in matching.claims:
            return None
        return Fault(step, made, [align(made, wanted[0])], graph.children[step][-1])

    def _is_handed_on(self, ours: Activation) -> bool:
        """Whether it is a right intermediate result, which the model returns in place of its output."""
        outputs = {
            x
            for root in self._matching.expected.roots
            for x in self._matching.expected.outputs(root)
        }
        return ours in self._matching.matches and not outputs & set(self._matching.partners(ours))

    def _is_fed_wrongly_by_its_parent(self, step: int) -> bool:
        """Whether the code around it worked out its input, and nothing shows that input to be right."""
        given, parent = self._graph.inputs(step), self._steps[step].parent
        if parent is None or not given or any(x in self._sound for x in given):
            return False
        made = given[0]
        if made.is_output or any(map(self._is_another_form, self._counterparts.of(made))):
            return False
        # Patches, say, which a layer with weights takes in place of the image.
        sources = (
            x for x in self._graph.inputs(parent) if x.size == made.size and x.shape != made.shape
        )
        is_only_moved = any(
            np.array_equal(np.sort(x.array, None), np.sort(made.array, None)) for x in sources
        )
        return not (is_only_moved and self._steps[step].weights)

    def _previous(self, step: int) -> int | None:
        return max(
            (n for n in self._graph.children[self._steps[step].parent] if n < step), default=None
        )

    def _input_wanted(self, step: int, links: list[Link]) -> Activation | None:
        """If the reference does this step's job on another input: a step before it was left out."""
        given, own, expected = self._graph.inputs(step), self._steps[step], self._matching.expected
        if not (links and given and own.weights and own.parent is not None):
            return None
        link, twin = links[0], self._counterparts.twin_of(step)
        jobs = [
            n
            for n in link.expected.returners
            if expected.steps[n].weights * link.size == own.weights * link.expected.size
        ]
        jobs = jobs if twin is None else [twin]
        wanted = [x for job in jobs for x in expected.inputs(job)[:1] if x.size == given[0].size]
        # A step that adds a residual first is given the parts of that input, and returns it.
        held = {
            partner
            for x in (*given, *self._graph.outputs(step))
            for partner in self._matching.partners(x)
        }
        return (
            wanted[-1]
            if wanted and given[0] in self._matching.matches and not held & set(wanted)
            else None
        )

    def _find_misordered(self, step: int, wrong: Activation) -> Activation | None:
        """A match that the step worked on, which lies otherwise than in the earlier layers.

        With no earlier layer, a fused one whose parts are not in the order of the reference.
        """
        earlier = self._graph.activations[: wrong.number]
        fed = self._graph.inputs(step) if self._steps[step].kind else earlier[-_RECOVERED:]
        for ours in (
            *(x for x in earlier if self._steps[x.first_step].parent == step and step),
            *fed,
        ):
            if ours in self._matching.matches and ours.is_output and not ours.is_trivial:
                before = [x for x in self._graph.same_role[ours] if x.number < ours.number]
                order = [partner.number for partner in self._matching.partners(ours)]
                own = self._steps[ours.first_step]
                is_projection = own.checksums or (not own.kind and len(order) > 1)
                if before and is_projection:
                    if self._layout(ours) not in map(self._layout, before):
                        return ours
                elif order != sorted(order):
                    return ours
        return None

    def _layout(self, ours: Activation) -> list[Hashable]:
        links, role = self._matching.matches.get(ours, ()), self._matching.expected.role
        return [(role(link.expected), link.actual_view, link.expected_view) for link in links]
