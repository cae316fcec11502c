"""Recognise a fitted factor as a number that programs use, such as the root of an axis length."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorprint.diagnosis.explanations.values import FactorOrigin
from tensorprint.diagnosis.thresholds import MIN_TELLING_NUMBER
from tensorprint.nditer import Shape

_ROUND_NUMBERS = (*range(2, 17), 32, 64, 100, 127, 128, 255, 256, 1000, 1024)
_USUAL_RADICANDS = (2, 3, 8, 32, 48, 80, 96, 128, 384, 512, 768)  # mostly head sizes and widths
_UNITS = (-1, 1j, -1j)
_CONSTANTS = (
    (math.log2(math.e), FactorOrigin("log2(e)")),
    (math.pi / 180, FactorOrigin("pi/180")),
    *((n, FactorOrigin("n", n)) for n in _ROUND_NUMBERS),
    *((math.sqrt(n), FactorOrigin("sqrt(n)", n)) for n in _USUAL_RADICANDS),
)


class KnownFactor(NamedTuple):
    """A familiar number and the formula that gives it. -1, 1j and -1j have no formula."""

    value: complex
    origin: FactorOrigin | None


def list_known_factors(factor: complex, tolerance: float, shape: Shape) -> list[KnownFactor]:
    """Return the familiar numbers within `tolerance` of a factor, the most informative first.

    A number is traced to the shape only if that is no coincidence: the length must not be a small
    one, and only one formula of the shape may fit.
    """
    from_shape = _find_near(factor, tolerance, _derive_from_shape(shape))
    if len(from_shape) > 1:
        from_shape = []
    units = [KnownFactor(unit, None) for unit in _UNITS if abs(unit - factor) <= tolerance]
    return [*units, *from_shape, *_find_near(factor, tolerance, _CONSTANTS)]


def _find_near(
    factor: complex, tolerance: float, numbers: Iterable[tuple[float, FactorOrigin]]
) -> list[KnownFactor]:
    """Return the numbers that are near a factor once they are inverted or negated as needed."""
    is_negated = factor.real < 0
    sign = -1 if is_negated else 1
    near = []
    for number, origin in numbers:
        for value, is_inverted in ((sign * number, False), (sign / number, True)):
            if abs(value - factor) <= tolerance:
                signed = origin._replace(is_inverted=is_inverted, is_negated=is_negated)
                near.append(KnownFactor(value, signed))
    return near


def _derive_from_shape(shape: Shape) -> Iterator[tuple[float, FactorOrigin]]:
    """Yield the factors that a mean, a variance or attention's scale takes from the shape."""
    for n in dict.fromkeys(reversed(shape)):
        if n < MIN_TELLING_NUMBER:
            continue
        axes = tuple(axis for axis, length in enumerate(shape) if length == n)
        yield n, FactorOrigin("n", n, "axes", axes)
        yield n / (n - 1), FactorOrigin("n/(n-1)", n, "axes", axes)
        yield math.sqrt(n / (n - 1)), FactorOrigin("sqrt(n/(n-1))", n, "axes", axes)
        root = math.sqrt(n)
        if not root.is_integer() or root >= MIN_TELLING_NUMBER:  # sqrt(16) is only a 4.
            yield root, FactorOrigin("sqrt(n)", n, "axes", axes)
    size = math.prod(shape)
    if size >= MIN_TELLING_NUMBER and size not in shape:
        yield size, FactorOrigin("n", size, "size")
