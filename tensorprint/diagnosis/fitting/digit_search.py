"""Recover an unknown permutation one digit of the position at a time.

A row-major position is read as a mixed-radix number, whose digits are the indices in some reshape
of the tensor. An element's "origin" is the position at which expected has its value.

If the origins of actual's first `span` elements are known, then those of the next `span` differ
from them by one constant: an added stride for a transpose, or an XORed mask for a swizzle. Trying
every such constant at least doubles the known span. With few distinct values a wrong constant can
fit too, so the search backtracks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import BitXor, Transpose
from tensorprint.diagnosis.fitting.index_maps import list_divisors
from tensorprint.diagnosis.sample import spread_indices
from tensorprint.diagnosis.thresholds import NEARLY_ALL
from tensorprint.dtypes import Array

_TESTED_POSITIONS = 32  # Each candidate digit is tried on this many positions of known origin.
_MAX_STEPS = 300  # A true map takes one step for each digit. The rest allow for backtracking.
_MAX_XOR_CONSTANT = 256  # The origin of position 0 is looked for among this many positions.
_XOR_CONSTANTS_TRIED = 4


class _Digit(NamedTuple):
    """One digit of actual's position."""

    radix: int
    step: int  # what raising the digit by 1 adds to the origin, or XORs into it

    @property
    def reach(self) -> int:
        """The step that the next higher digit has if the two form one contiguous axis."""
        return self.radix * self.step


def find_transpose(evidence: Evidence) -> Transpose | None:
    """Return a view and an order of its axes that turn expected into actual, if there are any."""
    size, divisors = evidence.size, list_divisors(evidence.size)
    primes = [n for n in divisors[1:] if all(n % d for d in divisors[1:] if d * d <= n)]

    def list_candidates(span: int, digits: list[_Digit]) -> list[_Digit]:
        # The axes of one view nest: the reach of the smaller divides the stride of the larger.
        candidates = [
            _Digit(radix, step)
            for radix in primes
            if size // span % radix == 0
            for step in divisors
            if size % (radix * step) == 0
            and all(other.step % (radix * step) == 0 or step % other.reach == 0 for other in digits)
        ]
        # A digit that continues the last axis comes first, since it gives the simplest view.
        continuing_step = digits[-1].reach if digits else 1
        return sorted(candidates, key=lambda digit: digit.step != continuing_step)

    digits = _search_digits(evidence, size, 0, list_candidates, np.add)
    if digits is None:
        return None
    axes: list[_Digit] = []  # from actual's fastest to its slowest
    for digit in digits:
        if axes and axes[-1].reach == digit.step:
            axes[-1] = _Digit(axes[-1].radix * digit.radix, axes[-1].step)
        else:
            axes.append(digit)
    if len(axes) < 2:
        return None
    in_expected = sorted(axes, key=lambda axis: -axis.step)
    return Transpose(
        view=tuple(axis.radix for axis in in_expected),
        order=tuple(in_expected.index(axis) for axis in reversed(axes)),
    )


def find_bit_xor(evidence: Evidence) -> BitXor | None:
    """Return the XORs of a position's bits that give its origin, if there are any."""
    span = evidence.size & -evidence.size  # the largest power of two that divides the size
    bits = [1 << n for n in range(span.bit_length() - 1)]
    if not bits:
        return None
    steps = [*bits, *map(sum, itertools.combinations(bits, 2))]
    all_digits = [_Digit(2, step) for step in steps]

    def list_candidates(bit: int, digits: list[_Digit]) -> list[_Digit]:
        # Most bits stay as they are, and most of the others flip one more bit.
        return sorted(all_digits, key=lambda digit: (digit.step != bit, not digit.step & bit))

    for constant in _list_origins_of_first(evidence, span):
        digits = _search_digits(evidence, span, constant, list_candidates, np.bitwise_xor)
        if digits is None:
            continue
        masks: dict[int, int] = {}
        for source_bit, digit in zip(bits, digits, strict=True):
            for flipped_bit in bits:
                if flipped_bit & (digit.step ^ source_bit):
                    shift = source_bit.bit_length() - flipped_bit.bit_length()
                    masks[shift] = masks.get(shift, 0) | flipped_bit
        return BitXor(masks, constant)
    return None


def _list_origins_of_first(evidence: Evidence, span: int) -> list[int]:
    """Return a few positions of expected that hold actual's first value, the likeliest first."""
    constants = np.arange(min(span, _MAX_XOR_CONSTANT))
    first = evidence.reader.sample_at(constants[:_TESTED_POSITIONS])
    agrees = evidence.agrees(first, evidence.expected_at(constants[:, None] ^ first.positions))
    ranked = np.argsort(-agrees.sum(axis=1), kind="stable")
    origins: list[int] = ranked[agrees[ranked, 0]][:_XOR_CONSTANTS_TRIED].tolist()
    return origins


def _search_digits(
    evidence: Evidence,
    size: int,
    first_origin: int,
    list_candidates: Callable[[int, list[_Digit]], list[_Digit]],
    combine: np.ufunc,
) -> list[_Digit] | None:
    """Return digits that map the first `size` positions to their origins, by depth-first search."""
    steps_left = _MAX_STEPS

    def extend(
        span: int, positions: Array, origins: Array, digits: list[_Digit]
    ) -> list[_Digit] | None:
        """Add digits until all `size` positions are mapped, or return None if none fit.

        `digits` map the positions below `span`. `positions` are a few of those, and `origins` are
        where they map to.
        """
        nonlocal steps_left
        if span == size:
            return digits
        candidates = list_candidates(span, digits)
        if not candidates or not steps_left:
            return None
        steps_left -= 1
        steps = np.array([digit.step for digit in candidates])
        predicted = evidence.expected_at(combine(steps[:, None], origins))
        agrees = evidence.agrees(evidence.reader.sample_at(span + positions), predicted)
        for digit in itertools.compress(candidates, agrees.mean(axis=1) >= NEARLY_ALL):
            values = spread_indices(digit.radix, _TESTED_POSITIONS)[:, None]
            new_positions = (values * span + positions).ravel()
            new_origins = combine(values * digit.step, origins).ravel()
            kept = spread_indices(new_positions.size, _TESTED_POSITIONS)
            complete = extend(
                span * digit.radix, new_positions[kept], new_origins[kept], [*digits, digit]
            )
            if complete is not None:
                return complete
        return None

    return extend(1, np.zeros(1, np.int64), np.full(1, first_origin), [])
