"""What two runs end in, where one holds no whole model and so does not say what its outputs are."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from tensorprint.comparison.by_value.name_parts import NameParts, parse_name
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching

# A run recorded with `tap` may stop this many tensors early (a norm, a head and a softmax), or by
# this share of the run.
_MAX_UNTAPPED = 3
_MAX_UNTAPPED_SHARE = 0.25


class Ends(NamedTuple):
    """A result of each run. They need not agree, since either run may stop early."""

    actual: Activation
    expected: Activation
    must_agree: bool = False  # whether the tap has the name of the other run's output


def pair_ends(matching: Matching) -> list[Ends]:
    """Pair each output of a whole model with the tap that stands for it, or else the last tensors."""
    actual, expected = matching.actual, matching.expected
    if not (actual.final_output and expected.final_output):
        return []
    last = Ends(actual.final_output, expected.final_output)
    links = {(ours, x.expected) for ours, pairs in matching.matches.items() for x in pairs}
    if actual.roots:
        found = _find_taps(actual, expected, links)
        ends = [Ends(output, tap, is_named) for output, tap, is_named in found]
        is_last_paired = any(_is_same(x.expected, last.expected) for x in ends)
    else:
        found = _find_taps(expected, actual, {(y, x) for x, y in links}) if expected.roots else []
        ends = [Ends(tap, output, is_named) for output, tap, is_named in found]
        is_last_paired = any(_is_same(x.actual, last.actual) for x in ends)
    return ends if is_last_paired else [*ends, last]


def _is_same(first: Activation, second: Activation) -> bool:
    """Return whether two taps hold one tensor, as those of a last layer and of its model do."""
    return first is second or np.array_equal(first.array, second.array)


def _find_taps(
    model: Graph, tapped: Graph, links: set[tuple[Activation, Activation]]
) -> list[tuple[Activation, Activation, bool]]:
    """Return each output of `model`, its tap, and whether their names pair them.

    `links` holds each tensor of the model with each tap that matches it.
    """
    names = [x for x in model.steps[model.roots[-1]].outputs if x in model.by_name]
    outputs, taps = model.look_up(names), tapped.activations[::-1]
    taken = {tap for output, tap in links if output in outputs}
    linked = {tensor for tensor, _ in links}
    found = []
    for name, output in zip(names, outputs, strict=True):
        matched = [tap for tap in taps if (output, tap) in links]
        alike = [tap for tap in taps if tap.size == output.size and tapped.is_flat]
        key = parse_name(name.removeprefix(model.steps[model.roots[-1]].path or "(root)"))
        named = [tap for tap in alike if _is_called(tap, key)]
        # A later tap may finish what the named one began, as a soft cap does the logits.
        is_finished = named and matched and matched[0].index >= named[0].index
        if named and (not is_finished or named[0] in taken):
            found.append((output, named[0], True))
        else:
            # An output from which a tapped tensor is rightly computed needs no tap of its own.
            is_vouched_for = not linked.isdisjoint(model.get_direct_results(output))
            untaken = [] if is_vouched_for else [tap for tap in alike if tap not in taken]
            candidates = [*matched, *untaken, taps[0]]
            found.append((output, candidates[0], False))
    return found


def _is_called(tap: Activation, key: NameParts) -> bool:
    name = parse_name(re.split(r"[./](?=\D)", tap.name)[-1])  # A tapped dict adds its keys.
    return bool(key.words) and name.words == key.words and key.numbers in ((), name.numbers)


def may_end_apart(matching: Matching, ends: Ends, *, stops_early: bool) -> bool:
    """Return whether one run may stop before the other, and what both have still pass."""
    actual, expected = matching.actual, matching.expected
    # A port that lacks its last norm, or has one too many, ends in a tensor of the right size.
    if ends.actual.size == ends.expected.size and (actual.is_flat or expected.is_flat):
        return False
    if not stops_early:
        return actual.is_flat or not (expected.roots or ends.actual in matching.matches)
    last_matched = max((x.index for x in matching.partners), default=0)
    remaining = sum(not x.is_trivial for x in expected.activations[last_matched + 1 :])
    allowed = max(_MAX_UNTAPPED, _MAX_UNTAPPED_SHARE * len(expected.activations))
    return not actual.roots and (not actual.is_flat or remaining <= allowed)
