"""The number format of `show`, which gives a typical value at least three significant digits."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.formatting import numbers
from tensorprint.formatting.cells import MASKED, format_nonfinite, join_complex
from tensorprint.sources.base import split_mask

# Printed in place of the large negative number of an additive mask, such as -1e9, where its digits
# would crowd out other columns.
FILL = "fill"
_MIN_DIGITS = 3
_MAX_DECIMALS = 5  # With more, 1.23e-04 is no longer than 0.000123, and easier to read.
_SPARE_DIGITS = 3  # A value far above the scale keeps at most this many digits beyond the usual.
_SCIENTIFIC_FROM_EXPONENT = 6
_FEW_VALUES = 12  # Up to this many values, the smallest sets the decimals; with more, the median.


class ScaledFormat(NamedTuple):
    """Writes floats and complex numbers. An exact zero is "0", and no other value reads as zero."""

    config: TensorPrintConfig
    digits: int  # significant digits at the values' scale
    decimals: int | None  # None where the scale is too small for a fixed number of decimals
    is_integral: bool = False  # whether all the values are whole numbers
    fill_floor: float = -math.inf  # A finite value at or below this is written as FILL.

    @classmethod
    def fit(
        cls, config: TensorPrintConfig, values: Array, floor: float = -math.inf
    ) -> ScaledFormat:
        """Return the shortest format for these values. Those at or below `floor` do not count."""
        data, mask = split_mask(values)
        wide = dtypes.widen(data if mask is None else data[~mask]).reshape(-1)
        if wide.dtype.kind == "c":
            wide = np.concatenate([wide.real, wide.imag])
        wide = wide[(wide > floor) & (wide < math.inf) & (wide != 0)]
        if not wide.size:
            return cls(config, _MIN_DIGITS, 0, is_integral=True)
        magnitudes = np.sort(np.abs(wide))
        exponent = _find_exponent(magnitudes[0 if wide.size <= _FEW_VALUES else wide.size // 2])
        digits = _MIN_DIGITS
        # Values that lie close together, such as 1.0001 and 1.0002, need more digits to differ.
        middle = magnitudes[wide.size // 4 : wide.size - wide.size // 4]
        if spread := middle[-1] - middle[0] or magnitudes[-1] - magnitudes[0]:
            fmt = dtypes.info(data.dtype).format
            assert fmt is not None
            most_useful = math.ceil(fmt.mantissa_bits * math.log10(2)) + 2
            digits = max(min(exponent - _find_exponent(spread) + 2, most_useful), digits)
        if (magnitudes == np.rint(magnitudes)).all():
            return cls(config, digits, 0, is_integral=True)
        decimals = max(digits - 1 - exponent, 0)
        is_tiny = decimals - (digits - _MIN_DIGITS) > _MAX_DECIMALS
        return cls(config, digits, None if is_tiny else decimals)

    def add_decimals(self, most: int) -> ScaledFormat:
        """Return this format with up to `most` more decimals, as far as `float_precision` asks."""
        if self.is_integral or self.decimals is None:
            return self
        wanted = min(self.decimals + most, self.config.float_precision)
        return self._replace(decimals=max(self.decimals, wanted))

    def texts(self, values: Array) -> list[str]:
        """Return the text of each value of a 1-D array, without padding."""
        data, mask = split_mask(values)
        wide, fmt = dtypes.widen(data), dtypes.info(data.dtype).format
        assert fmt is not None

        def write(part: Array) -> list[str]:
            return [
                self._write(value)
                if abs(value) < math.inf
                else format_nonfinite(value, fmt, self.config)
                for value in part.tolist()
            ]

        if wide.dtype.kind == "c":
            texts = list(map(join_complex, write(wide.real), write(wide.imag)))
        else:
            texts = write(wide)
        if mask is not None:
            for position in np.flatnonzero(mask).tolist():
                texts[position] = MASKED
        return texts

    def _write(self, value: Any) -> str:
        """Return one finite value in fixed notation, or in scientific if it is huge or tiny."""
        if not value:
            return numbers.format_fixed(value, 0)
        if value <= self.fill_floor:
            return FILL
        exponent = _find_exponent(abs(value))
        if exponent >= max(_SCIENTIFIC_FROM_EXPONENT, self.digits + 1):
            return numbers.format_scientific(value, max(self.digits - 1, _MIN_DIGITS))
        if self.decimals is None:
            if exponent < -2:
                return numbers.format_scientific(value, self.digits - 1)
            return numbers.format_fixed(value, max(self.digits - 1 - exponent, 0))
        most_decimals = max(self.digits + _SPARE_DIGITS - 1 - exponent, 0)
        text = numbers.format_fixed(value, min(self.decimals, most_decimals))
        # A small value is written as 2.1e-05 if that has more digits than 0.00002, and is no longer.
        precision = max(self.decimals - len("e-05"), 0) if exponent < -2 else 0
        if len(text.lstrip("-0.")) <= precision:
            return numbers.format_scientific(value, precision)
        return text


def _find_exponent(magnitude: Any) -> int:
    """Return the power of ten of a positive number's leading digit."""
    # math.log10 would round a longdouble to a float first, which can give 0 or inf.
    return math.floor(
        math.log10(magnitude) if isinstance(magnitude, float) else np.log10(magnitude)
    )
