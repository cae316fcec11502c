"""How many digits a text gives its numbers."""

from __future__ import annotations

import re

from tensorprint.sources.base import Digits
from tensorprint.sources.text.words import Cells

_PLACES, _CHARACTERS_EACH = 16, 512  # The sample is spread, since a tensor may start with zeros.
_DECIMAL = re.compile(r"(?<![\w.])(?=\.?\d)(\d*)(?:\.(\d*))?([eE][+-]?\d+)?(?=j|[^\w.])", re.ASCII)


def digits_of(cells: Cells) -> Digits | None:
    """None for whole numbers and for bits, which were not rounded to be printed."""
    text, step = cells.text, max(len(cells.text) // _PLACES, _CHARACTERS_EACH)
    pieces = [text]
    if len(text) > _PLACES * _CHARACTERS_EACH:
        cuts = (text[at : at + _CHARACTERS_EACH] for at in range(0, len(text), step))
        pieces = [word for cut in cuts for word in cut.split()[1:-1]]
    numbers = _DECIMAL.findall(f"{' '.join(pieces)} ")
    if not any(fraction or exponent for _, fraction, exponent in numbers):
        return None
    decimals = {len(fraction) for _, fraction, exponent in numbers if not exponent}
    is_fixed = len(decimals) == 1 and not any(exponent for _, _, exponent in numbers)
    significant = max(len((whole + fraction).lstrip("0")) for whole, fraction, _ in numbers)
    return Digits(max(decimals, default=0) or None, None if is_fixed else significant or None)
