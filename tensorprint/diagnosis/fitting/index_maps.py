"""Finding a permutation one digit of the index at a time: a reshape and transpose, or XORs of bits.

Each step doubles, or more, the run of actual whose origins are known. With few distinct values the
first steps are guesses, so it backtracks.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.evidence import (
    NEARLY_ALL,
    Evidence,
)
from tensorprint.diagnosis.fitting.moves import Origin
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

_KEPT = 32  # known positions that each guess is tried on
_MOST_STEPS = 300  # A true map takes one for each digit; the rest are for wrong turns.
_CONSTANTS = 256, 4  # how far the origin of position 0 is looked for, and how many finds are tried

Digit = tuple[int, int]  # its radix, and how far one step of it moves the origin


def transposition(evidence: Evidence) -> tuple[Shape, tuple[int, ...]] | None:
    """A view and an order for which actual is `expected.reshape(view).transpose(order)`."""
    size, strides = evidence.size, divisors(evidence.size)
    primes = [n for n in strides[1:] if all(n % p for p in strides[1:] if p * p <= n)]

    def fits(digit: Digit, digits: list[Digit]) -> bool:
        radix, stride = digit
        nests = (s % (stride * radix) == 0 or stride % (s * r) == 0 for r, s in digits)
        return size % (stride * radix) == 0 and all(nests)

    def choices(span: int, digits: list[Digit]) -> list[Digit]:
        going_on = math.prod(digits[-1]) if digits else 1  # first, as it gives the shortest answer
        every = itertools.product((p for p in primes if size // span % p == 0), strides)
        return sorted((d for d in every if fits(d, digits)), key=lambda d: d[1] != going_on)

    if (digits := _searched(evidence, size, 0, choices, np.add)) is None:
        return None
    axes: list[Digit] = []
    for radix, stride in digits:
        if axes and math.prod(axes[-1]) == stride:
            axes[-1] = (axes[-1][0] * radix, axes[-1][1])
        else:
            axes.append((radix, stride))
    stored = sorted(axes, key=lambda axis: -axis[1])
    order = tuple(stored.index(axis) for axis in reversed(axes))
    return (tuple(radix for radix, _ in stored), order) if len(axes) > 1 else None


def bit_flips(evidence: Evidence) -> tuple[dict[int, int], int] | None:
    """Masks by shift, and a constant: the origin of `i` is `i ^ (i >> shift & mask) ^ ... ^ constant`."""
    span = evidence.size & -evidence.size
    bits = [1 << n for n in range(span.bit_length() - 1)]
    columns = [*bits, *map(sum, itertools.combinations(bits, 2))]

    def choices(done: int, digits: list[Digit]) -> list[Digit]:
        return [(2, column) for column in sorted(columns, key=lambda c: (c != done, not c & done))]

    if not bits:
        return None
    near = np.arange(min(span, _CONSTANTS[0]))
    low = near[:_KEPT]
    matching = evidence.agrees(evidence.cloud(low), evidence.expected_at(near[:, None] ^ low))
    # Few distinct values give position 0 many origins, so the likeliest go first.
    ranked = np.argsort(-matching.sum(axis=1), kind="stable")
    for constant in ranked[matching[ranked, 0]][: _CONSTANTS[1]].tolist():
        if (digits := _searched(evidence, span, constant, choices, np.bitwise_xor)) is None:
            continue
        masks: dict[int, int] = {}
        for own, (_, column) in zip(bits, digits, strict=True):
            for bit in (bit for bit in bits if bit & (column ^ own)):
                shift = own.bit_length() - bit.bit_length()
                masks[shift] = masks.get(shift, 0) | bit
        return masks, constant
    return None


def flipped_bits(masks: Mapping[int, int], constant: int) -> Origin:
    def origin(flat: Array) -> Array:
        terms = ((flat >> s if s >= 0 else flat << -s) & mask for s, mask in masks.items())
        return functools.reduce(np.bitwise_xor, terms, flat ^ constant)

    return origin


def divisors(number: int) -> list[int]:
    low = np.arange(1, math.isqrt(number) + 1)
    low = low[number % low == 0]
    return sorted({*low.tolist(), *(number // low).tolist()})


def _searched(
    evidence: Evidence,
    size: int,
    first_origin: int,
    choices: Callable[[int, list[Digit]], list[Digit]],
    combine: np.ufunc,
) -> list[Digit] | None:
    steps = iter(range(_MOST_STEPS))

    def grown(span: int, known: Array, origins: Array, digits: list[Digit]) -> list[Digit] | None:
        if span == size:
            return digits
        if not (options := choices(span, digits)) or next(steps, None) is None:
            return None
        moved = combine(np.array([stride for _, stride in options])[:, None], origins)
        suits = evidence.agrees(evidence.cloud(span + known), evidence.expected_at(moved))
        for radix, stride in itertools.compress(options, suits.mean(axis=1) >= NEARLY_ALL):
            times = nditer.scattered(radix, _KEPT)[:, None]
            wider = (times * span + known).ravel(), combine(times * stride, origins).ravel()
            kept = nditer.scattered(wider[0].size, _KEPT)
            further = [*digits, (radix, stride)]
            if (found := grown(span * radix, wider[0][kept], wider[1][kept], further)) is not None:
                return found
        return None

    return grown(1, np.zeros(1, np.int64), np.full(1, first_origin), [])
