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

Values = tuple[Any, Any]  # one element of actual and of expected
Texts = tuple[str, str]
Writer = Callable[[Any, int], str]  # (a finite number, a count of digits) -> its text

_MAX_EXTRA_DIGITS = 40  # enough for any longdouble
_MAX_ALIGNED_DECIMALS = 9  # With more, significant digits are shorter.
_ALIGNED_RANGE = (0.01, 1e6)  # of the largest magnitude; outside it, fixed decimals read badly
_C_DECIMALS = 6  # of C's %f
_MAX_C_DECIMALS = 20  # A value that needs more is written with an exponent.
# An excerpt of a long string starts 10 characters before the first difference, and is 30 long.
_CONTEXT, _EXCERPT = 10, 30
_FLOAT_GAP = 1e-9  # A smaller relative difference is checked with `decimal`, and not in float64.
_EXACT = decimal.Context(prec=400, traps=[decimal.InvalidOperation])  # longer than any text of ours


class PairFormat:
    """Formats two 1-D arrays of one length, which may be masked, element by element."""

    def __init__(self, actual: Array, expected: Array, config: TensorPrintConfig) -> None:
        self._config = config
        self._sides = [split_mask(actual), split_mask(expected)]
        self._formats = [dtypes.info(actual.dtype).format, dtypes.info(expected.dtype).format]
        with np.errstate(all="ignore"):
            items = [
                list(data) if data.dtype.kind in "Mm" else dtypes.widen(data).tolist()
                for data, _ in self._sides
            ]
        self._pairs: list[Values] = list(zip(*items, strict=True))

    def format_significant(self) -> list[Texts]:
        """Return each pair in significant digits, adding digits for a pair that needs them."""
        digits = self._config.float_precision + 1
        return self._format_in_chosen_style() or self._format_until_clear(
            self._pairs, numbers.format_significant, digits, _misstates_gap
        )

    def format_aligned(self) -> list[Texts]:
        """Return all values with the same number of decimals, so that their points line up.

        If that would take too many decimals, fall back on `format_significant`.
        """
        magnitudes = [
            abs(value)
            for pair in self._pairs
            for value in pair
            if isinstance(value, float) and math.isfinite(value)
        ]
        low, high = _ALIGNED_RANGE
        if self._config.float_format == "auto" and low <= max(magnitudes, default=0) < high:
            precision = self._config.float_precision
            for decimals in range(precision, max(precision, _MAX_ALIGNED_DECIMALS) + 1):
                texts = [
                    self._write_pair(pair, numbers.format_automatic, decimals)
                    for pair in self._pairs
                ]
                if not any(map(_hides_difference, self._pairs, texts)):
                    return self._apply_masks(texts)
        return self.format_significant()

    def format_as_c(self) -> list[Texts]:
        """Return texts as C's %f and %d, with more digits if two would read alike or one as zero."""
        pairs = [(_bool_to_int(actual), _bool_to_int(expected)) for actual, expected in self._pairs]
        return self._format_until_clear(pairs, _write_as_c, _C_DECIMALS, _hides_difference_or_value)

    def _format_in_chosen_style(self) -> list[Texts] | None:
        """Return texts in the user's `float_format`; None if it is "auto" or hides a difference."""
        style = self._config.float_format
        if style == "auto":
            return None
        if style in ("fixed", "scientific"):
            write = numbers.format_fixed if style == "fixed" else numbers.format_scientific
            precision = self._config.float_precision
            return self._format_until_clear(self._pairs, write, precision, _hides_difference)
        actual, expected = (data for data, _ in self._sides)
        cell_format = cells.CellFormat(self._config, lambda: [actual])
        texts = list(zip(cell_format.texts(actual), cell_format.texts(expected), strict=True))
        if any(map(_hides_difference, self._pairs, texts)):
            return None
        return self._apply_masks(texts)

    def _format_until_clear(
        self,
        pairs: Iterable[Values],
        write: Writer,
        min_digits: int,
        is_unclear: Callable[[Values, Texts], bool],
    ) -> list[Texts]:
        """Write each pair with the fewest digits for which `is_unclear` is false."""
        all_texts = []
        for pair in pairs:
            for digits in range(min_digits, min_digits + _MAX_EXTRA_DIGITS):
                texts = self._write_pair(pair, write, digits)
                if not is_unclear(pair, texts):
                    break
            else:
                texts = self._write_in_full(pair)
            all_texts.append(texts)
        return self._apply_masks(all_texts)

    def _write_in_full(self, pair: Values) -> Texts:
        """Write a pair that the chosen style cannot tell apart."""
        if None not in self._formats:
            return self._write_pair(pair, numbers.format_significant, _MAX_EXTRA_DIGITS)
        # These are long strings, or such as 1 and "1". Show them from where they begin to differ.
        left, right = map(repr, pair)
        common = 0
        while common < min(len(left), len(right)) and left[common] == right[common]:
            common += 1
        start = max(common - _CONTEXT, 0)
        lead = "..." if start else ""
        return (
            lead + cells.format_text_cell(left[start : start + _EXCERPT]),
            lead + cells.format_text_cell(right[start : start + _EXCERPT]),
        )

    def _write_pair(self, pair: Values, write: Writer, digits: int) -> Texts:
        actual, expected = pair
        left = self._write_value(actual, 0, write, digits)
        # Most neighbours of a mismatch are equal. Zeros are not reused, as their signs may differ.
        if type(actual) is type(expected) is float and actual == expected != 0:
            return left, left
        return left, self._write_value(expected, 1, write, digits)

    def _write_value(self, value: Any, side: int, write: Writer, digits: int) -> str:
        number_format = self._formats[side]
        if number_format is None:
            return cells.format_text_cell(value)
        if isinstance(value, complex | np.complexfloating):
            real = self._write_value(value.real, side, write, digits)
            return cells.join_complex(real, self._write_value(value.imag, side, write, digits))
        if abs(value) < math.inf:
            return write(value, digits)
        return cells.format_nonfinite(value, number_format, self._config)

    def _apply_masks(self, texts: list[Texts]) -> list[Texts]:
        """Replace the text of each masked value by the mark for it."""
        (_, actual_mask), (_, expected_mask) = self._sides
        if actual_mask is not None:
            for nth in np.flatnonzero(actual_mask).tolist():
                texts[nth] = (cells.MASKED, texts[nth][1])
        if expected_mask is not None:
            for nth in np.flatnonzero(expected_mask).tolist():
                texts[nth] = (texts[nth][0], cells.MASKED)
        return texts


def add_differing_bits(
    texts: list[Texts], actual: Array, expected: Array, is_mismatch: Iterable[bool]
) -> list[Texts]:
    """Append the bit patterns to each mismatch whose two texts are equal, as two NaNs' can be."""
    if dtypes.info(actual.dtype).format is None or dtypes.info(expected.dtype).format is None:
        return texts
    shown = list(texts)
    for nth, ((left, right), differs) in enumerate(zip(texts, is_mismatch, strict=True)):
        if differs and left == right:
            left_bits = cells.format_float_bits(np.asarray(actual)[nth : nth + 1])[0]
            right_bits = cells.format_float_bits(np.asarray(expected)[nth : nth + 1])[0]
            if left_bits != right_bits:
                shown[nth] = (f"{left}({left_bits})", f"{right}({right_bits})")
    return shown


def _bool_to_int(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


def _write_as_c(value: Any, decimals: int) -> str:
    """Write a value as %f does. Past `_MAX_C_DECIMALS`, start again in scientific notation."""
    if decimals <= _MAX_C_DECIMALS:
        return numbers.format_fixed(value, decimals)
    return numbers.format_scientific(value, decimals - _MAX_C_DECIMALS - 1)


def _hides_difference(pair: Values, texts: Texts) -> bool:
    """Return whether two values differ although their texts read the same."""
    left, right = pair
    if texts[0] != texts[1] and _normalise(texts[0]) != _normalise(texts[1]):
        return False
    # Comparing a value with itself excludes NaN, which more digits would not help.
    if type(left) is type(right) is float:
        return left != right and left == left
    if isinstance(left, complex) and isinstance(right, complex):
        parts = ((left.real, right.real), (left.imag, right.imag))
        return any(x != y and x == x for x, y in parts)
    return bool(np.all(left != right) and np.all(left == left))


def _hides_difference_or_value(pair: Values, texts: Texts) -> bool:
    """Return whether two different values read the same, or a non-zero one reads as zero."""
    if _hides_difference(pair, texts):
        return True
    return any(
        not text.strip("+-0.j") and bool(value) for value, text in zip(pair, texts, strict=True)
    )


def _misstates_gap(pair: Values, texts: Texts) -> bool:
    """Return whether the texts show a gap far from the real one: 1000.4 and 1000.6 as 1000, 1001."""
    left, right = pair
    if type(left) is type(right) is float:
        if left == right:
            return False
        if _FLOAT_GAP * abs(left) < abs(left - right) < math.inf:
            return not 0.5 <= (float(texts[0]) - float(texts[1])) / (left - right) <= 1.5
    if _hides_difference(pair, texts):
        return True
    if not all(type(value) in (int, float) and abs(value) < math.inf for value in pair):
        return False
    try:
        shown_gap = _EXACT.subtract(*map(_EXACT.create_decimal, texts))
    except decimal.InvalidOperation:  # The text of a huge integer is cut short.
        return False
    real_gap = _EXACT.subtract(*map(decimal.Decimal.from_float, pair))
    return bool(real_gap) and not 0.5 <= float(_EXACT.divide(shown_gap, real_gap)) <= 1.5


def _normalise(text: str) -> str:
    """Return the number that a text reads as: "5.000" is "5", and "-0.000" is "0"."""
    if "." in text and "e" not in text:
        text = text.rstrip("0").rstrip(".")
    return "0" if text == "-0" else text
