"""Counting the digits with which a text prints its numbers."""

from __future__ import annotations

import re

from tensorprint.sources.base import Digits
from tensorprint.sources.text.tokens import Cells

# A long text is sampled at several places, since a tensor may start with zeros.
_SAMPLES = 16
_SAMPLE_LENGTH = 512  # characters
_DECIMAL = re.compile(r"(?<![\w.])(?=\.?\d)(\d*)(?:\.(\d*))?([eE][+-]?\d+)?(?=j|[^\w.])", re.ASCII)


def count_digits(cells: Cells) -> Digits | None:
    """Return the most digits that the numbers have; None if none has a fraction or an exponent."""
    numbers = _DECIMAL.findall(f"{_sample(cells.text)} ")
    if not any(fraction or exponent for _, fraction, exponent in numbers):
        return None
    decimals = {len(fraction) for _, fraction, exponent in numbers if not exponent}
    is_fixed_point = len(decimals) == 1 and not any(exponent for _, _, exponent in numbers)
    significant = max(len((whole + fraction).lstrip("0")) for whole, fraction, _ in numbers)
    return Digits(max(decimals, default=0) or None, None if is_fixed_point else significant or None)


def _sample(text: str) -> str:
    """Return a short text whole, and whole words from evenly spaced parts of a long one."""
    if len(text) <= _SAMPLES * _SAMPLE_LENGTH:
        return text
    starts = range(0, len(text), len(text) // _SAMPLES)
    parts = (text[start : start + _SAMPLE_LENGTH] for start in starts)
    return " ".join(word for part in parts for word in part.split()[1:-1])
