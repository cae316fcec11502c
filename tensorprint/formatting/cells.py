"""The text of table cells: one number format, fitted to the shown values and applied to each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.formatting import digits, numbers
from tensorprint.formatting.styles import SHADE_STEPS, Role, Span
from tensorprint.formatting.text import display_width, escape_unprintable, shorten
from tensorprint.sources.base import split_mask

MASKED = "--"
_MAX_TEXT_WIDTH = 40  # columns for a cell that holds a string, a date or an object
_FLOAT_WRITERS: dict[str, Callable[[Any, Any], str]] = {
    "auto": numbers.format_automatic,
    "fixed": numbers.format_fixed,
    "scientific": numbers.format_scientific,
    "shortest": numbers.format_shortest,
}


class CellFormat:
    """One number format for all the cells of a table, with the `width` of the widest cell.

    `shown` is a function that yields all the values to be shown, as 1-D arrays. It may be called
    twice.
    """

    def __init__(self, config: TensorPrintConfig, shown: Callable[[], Iterable[Array]]) -> None:
        self._config = config
        self._style: str = config.float_format
        extremes = [_find_extremes(values) for values in shown()]
        self._largest = max((run.largest_magnitude for run in extremes), default=0)
        threshold = min(0.01, 10.0 ** (1 - config.float_precision))
        if self._style == "auto" and 0 < self._largest < threshold:
            self._style = "scientific"
        kind = dtypes.info(extremes[0].values.dtype).kind
        if kind in ("int", "bool") or (kind == "float" and self._style != "shortest"):
            widest_candidates: Iterable[Array] = (run.values for run in extremes)
        else:
            widest_candidates = shown()
        self.width = max(
            max(map(display_width, self.texts(run)), default=0) for run in widest_candidates
        )
        if any(run.has_masked for run in extremes):
            self.width = max(self.width, len(MASKED))

    def texts(self, values: Array) -> list[str]:
        """Return the text of each value, without padding."""
        data, mask = split_mask(values)
        with np.errstate(all="ignore"):
            texts = self._format_unmasked(data)
        if mask is not None:
            for position in np.flatnonzero(mask).tolist():
                texts[position] = MASKED
        return texts

    def format_in_bulk(self, values: Array, width: int, separator: str) -> str | None:
        """Return `separator` and a padded cell for each value, as one string, by array arithmetic.

        Return None for the types and options that only `texts` can write.
        """
        if not self._can_format_in_bulk(values, separator):
            return None
        fields = np.full((values.size, len(separator) + width), ord(" "), np.uint8)
        if separator.strip(" "):
            fields[:, : len(separator)] = np.frombuffer(separator.encode(), np.uint8)
        cells, wide = fields[:, len(separator) :], dtypes.widen(values)
        if wide.dtype.kind != "f":
            digits.write_integers(cells, wide)
            return str(fields.data, "ascii")
        precision = self._config.float_precision
        with np.errstate(all="ignore"):
            if self._style == "scientific":
                skipped = digits.write_scientific(cells, wide, precision)
            else:
                skipped = digits.write_fixed(
                    cells, wide, precision, automatic=self._style == "auto"
                )
        if (rest := np.flatnonzero(skipped)).size:
            patch = "".join([text.rjust(width) for text in self.texts(values[rest])])
            cells[rest] = np.frombuffer(patch.encode(), np.uint8).reshape(rest.size, width)
        return str(fields.data, "ascii")

    def compute_shades(self, values: Array) -> list[int]:
        """Return each value's heatmap level, from -SHADE_STEPS to SHADE_STEPS. NaN gets 0."""
        if dtypes.info(values.dtype).kind == "text" or not self._largest:
            return [0] * values.size
        with np.errstate(all="ignore"):
            wide = dtypes.widen(np.asarray(values))
            real = np.abs(wide) if wide.dtype.kind == "c" else wide
            share = real / np.longdouble(self._largest)
            levels = np.rint(np.clip(np.nan_to_num(share), -1, 1) * SHADE_STEPS)
        return list(levels.astype(int).tolist())

    def _can_format_in_bulk(self, values: Array, separator: str) -> bool:
        config, type_info = self._config, dtypes.info(values.dtype)
        is_ascii = (separator + config.nan_str + config.inf_str).isascii()
        if type(values) is not np.ndarray or not is_ascii:
            return False
        if type_info.kind == "int":
            return config.int_format == "decimal"
        return (
            type_info.kind == "float"
            and type_info.bits <= 64
            and self._style in ("auto", "fixed", "scientific")
            and config.float_precision <= digits.MAX_PRECISION
        )

    def _format_unmasked(self, data: Array) -> list[str]:
        type_info = dtypes.info(data.dtype)
        if type_info.kind == "int" and self._config.int_format == "hex":
            return _format_integers_in_hex(data)
        if type_info.kind in ("int", "bool"):
            return list(map(str, dtypes.widen(data).tolist()))
        if type_info.format is None:
            return [format_text_cell(item) for item in data]
        if self._style == "hex":
            return format_float_bits(data)
        wide = dtypes.widen(data)
        if type_info.kind == "float":
            return self._format_floats(wide, type_info.format)
        reals = self._format_floats(wide.real, type_info.format)
        imaginaries = self._format_floats(wide.imag, type_info.format)
        return list(map(join_complex, reals, imaginaries))

    def _format_floats(self, wide: Array, fmt: FloatFormat) -> list[str]:
        write = _FLOAT_WRITERS[self._style]
        setting = fmt if self._style == "shortest" else self._config.float_precision
        return [
            write(value, setting) if is_finite else format_nonfinite(value, fmt, self._config)
            for value, is_finite in zip(wide.tolist(), np.isfinite(wide).tolist(), strict=True)
        ]


def format_nonfinite(value: Any, fmt: FloatFormat, config: TensorPrintConfig) -> str:
    """Return the text of a NaN or an infinity, with its sign where the options ask for it."""
    sign = "-" if math.copysign(1, value) < 0 else ""
    if math.isinf(value):
        return sign + config.inf_str
    if config.signed_nan and fmt.nan_codes == "signed":
        return sign + config.nan_str
    return config.nan_str


def join_complex(real: str, imaginary: str) -> str:
    """Join the texts of the two parts of a complex number, as in `1.5-2j`."""
    return f"{real}{'' if imaginary.startswith('-') else '+'}{imaginary}j"


def format_text_cell(item: object) -> str:
    """Return the text of an element that is not a number, escaped and cut to a cell's size."""
    try:
        text = str(item)
    except Exception:  # A broken __str__ is no reason to lose the rest of the table.
        text = f"<{type(item).__name__}>"
    return (
        text
        if isinstance(item, int)
        else shorten(escape_unprintable(text), _MAX_TEXT_WIDTH) or "''"
    )


def format_float_bits(data: Array) -> list[str]:
    """Return the stored bits of floats, or of both parts of complex numbers, in hexadecimal."""
    type_info = dtypes.info(data.dtype)
    assert type_info.format is not None
    bits, is_complex = type_info.format.bits, type_info.kind == "complex"
    part_size = data.dtype.itemsize // 2 if is_complex else data.dtype.itemsize
    if part_size <= 8:
        words = np.ascontiguousarray(data).view(f"u{part_size}").tolist()
    else:  # An 80-bit float is padded with bytes that may hold anything.
        raw = data.tobytes()
        starts = range(0, len(raw), part_size)
        words = [int.from_bytes(raw[start : start + bits // 8], "little") for start in starts]
    texts = [_format_word(word, bits) for word in words]
    return list(map(join_complex, texts[::2], texts[1::2])) if is_complex else texts


def _format_integers_in_hex(data: Array) -> list[str]:
    """Return the two's complement bits of each integer, with all the digits of its type."""
    bits = dtypes.info(data.dtype).bits
    return [_format_word(value % 2**bits, bits) for value in dtypes.widen(data).tolist()]


def _format_word(word: int, bits: int) -> str:
    return f"0x{word:0{math.ceil(bits / 4)}x}"


def find_roles(values: Array) -> list[Role]:
    """Return the role that styles each value: zero, inf, NaN, masked ("faint") or plain."""
    data, mask = split_mask(values)
    cell_roles = np.full(data.shape, "plain")
    if dtypes.info(data.dtype).kind != "text":
        with np.errstate(invalid="ignore"):
            wide = dtypes.widen(data)
            cell_roles[wide == 0] = "zero"
            cell_roles[np.isinf(wide)] = "inf"
            cell_roles[np.isnan(wide)] = "nan"
    if mask is not None:
        cell_roles[mask] = "faint"
    return list(cell_roles.tolist())


def style_cells(texts: list[str], values: Array, heatmap: CellFormat | None) -> list[Span]:
    """Return the cells' texts as spans, with their roles, and shaded by `heatmap` if it is given."""
    if heatmap is None:
        return list(map(Span, texts, find_roles(values)))
    return [
        Span(text, role, shade if role in ("plain", "zero") else None)
        for text, role, shade in zip(
            texts, find_roles(values), heatmap.compute_shades(values), strict=True
        )
    ]


class _Extremes(NamedTuple):
    """A few of an array's values, which include the largest and the one with the widest text."""

    values: Array
    has_masked: bool

    @property
    def largest_magnitude(self) -> Any:
        """The largest finite magnitude of a value, or of a part of a complex value."""
        kind = dtypes.info(self.values.dtype).kind
        if kind == "text":
            return 0
        wide = dtypes.widen(self.values)
        parts = wide.real.tolist() + wide.imag.tolist() if kind == "complex" else wide.tolist()
        return max((abs(part) for part in parts if abs(part) < math.inf), default=0)


def _find_extremes(values: Array) -> _Extremes:
    data, mask = split_mask(values)
    if mask is not None:
        data = data[~mask]
    kind = dtypes.info(data.dtype).kind
    if not data.size or kind == "text":
        return _Extremes(data[:0], mask is not None)
    wide = dtypes.widen(data)
    with np.errstate(invalid="ignore"):
        if kind == "complex":
            positions = _find_widest_floats(wide.real) + _find_widest_floats(wide.imag)
        elif kind == "float":
            positions = _find_widest_floats(wide)
        else:
            positions = [wide.argmin(), wide.argmax()]
    return _Extremes(data[positions], mask is not None)


def _find_widest_floats(wide: Array) -> list[Any]:
    """Return the positions of a few floats, one of which has the widest text.

    Among values with the same sign and notation, the widest is the smallest or the largest.
    """
    magnitudes, is_negative = np.abs(wide), np.signbit(wide)
    largest = magnitudes.argmax()
    if magnitudes[largest] < numbers.AUTO_SCIENTIFIC_FROM and wide.dtype.itemsize <= 4:
        # As unsigned codes, floats are ordered by magnitude, with the negative ones last.
        # Subtracting 1 wraps the zeros to the far end, so argmin finds the smallest nonzero.
        codes = wide.view(np.uint32)
        lowered = codes - np.uint32(1)
        smallest = [lowered.argmin(), lowered.view(np.int32).argmin()]
        return [largest, codes.argmax(), wide.argmax(), *smallest]
    notations = (
        (magnitudes > 0) & (magnitudes < numbers.AUTO_SCIENTIFIC_FROM),
        (magnitudes >= numbers.AUTO_SCIENTIFIC_FROM) & (magnitudes < np.inf),
        magnitudes == 0,
        magnitudes == np.inf,
        np.isnan(magnitudes),
    )
    widest = []
    for has_sign in (is_negative, ~is_negative):
        for has_notation in notations:
            if (positions := np.flatnonzero(has_notation & has_sign)).size:
                group = magnitudes[positions]
                widest += [positions[group.argmin()], positions[group.argmax()]]
    return widest
