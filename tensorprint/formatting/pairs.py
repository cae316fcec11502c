"""Values side by side, with enough digits that two which differ never read the same."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.formatting import cells, numbers
from tensorprint.sources.base import split_mask

Writer = Callable[[Any, int], str]  # (a finite float, digits) -> its text
_MOST_DIGITS = 40
_MOST_COLUMN_DECIMALS = 9
_GAPS = decimal.Context(prec=400, traps=[decimal.InvalidOperation])  # longer than any text of ours


class PairFormat:
    """The texts of two flat runs of values, which may be masked."""

    def __init__(self, actual: Array, expected: Array, config: TensorPrintConfig) -> None:
        self._config, self._sides = config, [split_mask(actual), split_mask(expected)]
        self._formats = [dtypes.info(side.dtype).format for side in (actual, expected)]
        with np.errstate(all="ignore"):
            items = [
                list(side) if side.dtype.kind in "Mm" else dtypes.widen(side).tolist()
                for side, _ in self._sides
            ]
        self._pairs = list(zip(*items, strict=True))

    def each(self) -> list[tuple[str, str]]:
        """In significant digits, with more for just the pairs that need them."""
        digits = self._config.float_precision + 1
        return self._chosen_style() or self._texts(numbers.significant, digits, _misleading)

    def columns(self) -> list[tuple[str, str]]:
        """With one number of decimals, so that the points line up, if that is not too many."""
        sizes = [
            abs(x)
            for pair in self._pairs
            for x in pair
            if isinstance(x, float) and math.isfinite(x)
        ]
        precision = self._config.float_precision
        if self._config.float_format == "auto" and 0.01 <= max(sizes, default=0) < 1e6:
            for decimals in range(precision, max(precision, _MOST_COLUMN_DECIMALS) + 1):
                texts = [self._pair(pair, numbers.automatic, decimals) for pair in self._pairs]
                if not any(map(_confusable, self._pairs, texts)):
                    return self._finished(texts)
        return self.each()

    def c_style(self) -> list[tuple[str, str]]:
        """As C's %f and %d, with more digits where two would read the same or one as zero."""

        def write(value: Any, decimals: int) -> str:
            return (
                numbers.fixed(value, decimals)
                if decimals <= 20
                else numbers.scientific(value, decimals - 21)
            )

        def unclear(pair: tuple[Any, Any], texts: tuple[str, str]) -> bool:
            lost = (
                not text.strip("+-0.j") and bool(value)
                for value, text in zip(pair, texts, strict=True)
            )
            return _confusable(pair, texts) or any(lost)

        self._pairs = [
            (int(a) if a is True or a is False else a, int(e) if e is True or e is False else e)
            for a, e in self._pairs
        ]
        return self._texts(write, 6, unclear)

    def _chosen_style(self) -> list[tuple[str, str]] | None:
        style = self._config.float_format
        if style in ("fixed", "scientific"):
            return self._texts(getattr(numbers, style), self._config.float_precision)
        if style == "auto":
            return None
        data = [side for side, _ in self._sides]
        sides = map(cells.CellFormat(self._config, lambda: data[:1]).texts, data)
        texts = list(zip(*sides, strict=True))
        return None if any(map(_confusable, self._pairs, texts)) else self._finished(texts)

    def _texts(
        self, write: Writer, least: int, unclear: Callable[..., bool] | None = None
    ) -> list[tuple[str, str]]:
        unclear, texts = unclear or _confusable, []
        for pair in self._pairs:
            for digits in range(least, least + _MOST_DIGITS):
                if not unclear(pair, text := self._pair(pair, write, digits)):
                    break
            else:
                text = self._last_resort(pair)
            texts.append(text)
        return self._finished(texts)

    def _last_resort(self, pair: tuple[Any, Any]) -> tuple[str, str]:
        if all(fmt is not None for fmt in self._formats):
            return self._pair(pair, numbers.significant, _MOST_DIGITS)
        # Texts that were cut to one width, or 1 and "1": show them from where they part.
        left, right = map(repr, pair)
        start = next(
            (n for n, (x, y) in enumerate(zip(left, right, strict=False)) if x != y),
            len(min(left, right)),
        )
        lead = "..." * (start > 10)
        return lead + cells.text_cell(left[max(start - 10, 0) :][:30]), lead + cells.text_cell(
            right[max(start - 10, 0) :][:30]
        )

    def _pair(self, pair: tuple[Any, Any], write: Writer, digits: int) -> tuple[str, str]:
        return self._value(pair[0], 0, write, digits), self._value(pair[1], 1, write, digits)

    def _value(self, value: Any, side: int, write: Writer, digits: int) -> str:
        fmt = self._formats[side]
        if fmt is None:
            return cells.text_cell(value)
        if isinstance(value, complex | np.complexfloating):
            return cells.complex_text(
                *(self._value(part, side, write, digits) for part in (value.real, value.imag))
            )
        return (
            write(value, digits)
            if abs(value) < math.inf
            else cells.nonfinite_text(value, fmt, self._config)
        )

    def _finished(self, texts: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        rows = [list(pair) for pair in texts]
        for side, (_, mask) in enumerate(self._sides):
            for nth in [] if mask is None else np.flatnonzero(mask).tolist():
                rows[nth][side] = cells.MASKED
        return [(left, right) for left, right in rows]


def with_bits(
    texts: list[tuple[str, str]], actual: Array, expected: Array, bad: Iterable[bool]
) -> list[tuple[str, str]]:
    """Where a mismatch reads the same although its bits differ, as NaNs can, show the bits."""
    shown = list(texts)
    if all(dtypes.info(side.dtype).format is not None for side in (actual, expected)):
        for nth, ((left, right), is_bad) in enumerate(zip(texts, bad, strict=True)):
            if is_bad and left == right:
                bits = [
                    cells.hex_texts(np.asarray(side)[nth : nth + 1])[0]
                    for side in (actual, expected)
                ]
                if bits[0] != bits[1]:
                    shown[nth] = (f"{left}({bits[0]})", f"{right}({bits[1]})")
    return shown


def _confusable(pair: tuple[Any, Any], texts: tuple[str, str]) -> bool:
    left, right = pair
    if texts[0] != texts[1] and _unsigned(texts[0]) != _unsigned(texts[1]):
        return False
    if isinstance(left, complex) and isinstance(right, complex):
        return any(x != y and x == x for x, y in ((left.real, right.real), (left.imag, right.imag)))
    return bool(np.all(left != right) and np.all(left == left))


def _misleading(pair: tuple[Any, Any], texts: tuple[str, str]) -> bool:
    """Whether the gap that is shown is far from the real one: 1000.4 and 1000.6 as 1000 and 1001."""
    if _confusable(pair, texts):
        return True
    if not all(type(value) in (int, float) and abs(value) < math.inf for value in pair):
        return False
    try:
        shown = _GAPS.subtract(*map(_GAPS.create_decimal, texts))
    except decimal.InvalidOperation:  # A huge integer, cut short.
        return False
    real = _GAPS.subtract(*map(decimal.Decimal.from_float, pair))
    return bool(real) and not 0.5 <= float(_GAPS.divide(shown, real)) <= 1.5


def _unsigned(text: str) -> str:
    """What a text reads as: "5.000" is "5", and "-0.000" is "0"."""
    plain = text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text
    return "0" if plain == "-0" else plain
