"""Values to cells: one number format, fitted to what is shown and then applied to each value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.formatting import digits, numbers
from tensorprint.formatting.styles import SHADE_STEPS, Role
from tensorprint.formatting.text import display_width, escaped, shortened
from tensorprint.sources.base import split_mask

MASKED = "--"
_MAX_TEXT_WIDTH = 40


class CellFormat:
    """Formats 1-D runs of values. `shown` yields all that will be shown, and may be called twice."""

    def __init__(self, config: TensorPrintConfig, shown: Callable[[], Iterable[Array]]) -> None:
        self._config = config
        self._style: str = config.float_format
        extremes = [_extremes(values) for values in shown()]
        sizes = [size for each in extremes for size in each.finite_sizes()]
        self._largest = max(sizes, default=0)
        threshold = min(0.01, 10.0 ** (1 - config.float_precision))
        if self._style == "auto" and 0 < self._largest < threshold:
            self._style = "scientific"
        kind = extremes[0].kind
        by_extremes = kind in ("int", "bool") or (kind == "float" and self._style != "shortest")
        candidates = (each.values for each in extremes) if by_extremes else shown()
        widths = [max(map(display_width, self.texts(each)), default=0) for each in candidates]
        self.width = max(*widths, len(MASKED) * any(each.any_masked for each in extremes))

    def texts(self, values: Array) -> list[str]:
        data, mask = split_mask(values)
        with np.errstate(all="ignore"):
            texts = self._plain_texts(data)
        if mask is not None:
            for position in np.flatnonzero(mask).tolist():
                texts[position] = MASKED
        return texts

    def matrix(self, values: Array, width: int, separator: str) -> str | None:
        """`separator` and a padded cell for each value, joined; None if this fast path cannot."""
        described, precision = dtypes.info(values.dtype), self._config.float_precision
        is_plain_float = (
            described.kind == "float"
            and described.bits <= 64
            and self._style in ("auto", "fixed", "scientific")
            and precision <= digits.MAX_PRECISION
        )
        is_ascii = (separator + self._config.nan_str + self._config.inf_str).isascii()
        if type(values) is not np.ndarray or not is_ascii:
            return None
        if not is_plain_float and described.kind != "int":
            return None
        fields = np.full((values.size, len(separator) + width), ord(" "), np.uint8)
        if separator.strip(" "):
            fields[:, : len(separator)] = np.frombuffer(separator.encode(), np.uint8)
        cells, wide = fields[:, len(separator) :], dtypes.widen(values)
        if described.kind == "int":
            digits.write_integers(cells, wide)
            return str(fields.data, "ascii")
        with np.errstate(all="ignore"):
            if self._style == "scientific":
                doubtful = digits.write_scientific(cells, wide, precision)
            else:
                doubtful = digits.write_fixed(
                    cells, wide, precision, automatic=self._style == "auto"
                )
        if (rest := np.flatnonzero(doubtful)).size:
            patch = "".join([text.rjust(width) for text in self.texts(values[rest])])
            cells[rest] = np.frombuffer(patch.encode(), np.uint8).reshape(rest.size, width)
        return str(fields.data, "ascii")

    def shades(self, values: Array) -> list[int]:
        """For each finite value, its level from -SHADE_STEPS to SHADE_STEPS; 0 for the rest."""
        if dtypes.info(values.dtype).kind == "text" or not self._largest:
            return [0] * values.size
        with np.errstate(all="ignore"):
            wide = dtypes.widen(np.asarray(values))
            share = (np.abs(wide) if wide.dtype.kind == "c" else wide) / np.longdouble(
                self._largest
            )
            levels = np.rint(np.clip(np.nan_to_num(share), -1, 1) * SHADE_STEPS)
        return list(levels.astype(int).tolist())

    def _plain_texts(self, data: Array) -> list[str]:
        described = dtypes.info(data.dtype)
        if described.kind in ("int", "bool"):
            return list(map(str, dtypes.widen(data).tolist()))
        if described.format is None:
            return [text_cell(item) for item in data]
        if self._style == "hex":
            return hex_texts(data)
        wide = dtypes.widen(data)
        if described.kind == "float":
            return self._float_texts(wide, described.format)
        reals = self._float_texts(wide.real, described.format)
        imaginaries = self._float_texts(wide.imag, described.format)
        return list(map(complex_text, reals, imaginaries))

    def _float_texts(self, wide: Array, fmt: FloatFormat) -> list[str]:
        finite_text: Callable[[Any, Any], str] = _FINITE_TEXT[self._style]
        setting = fmt if self._style == "shortest" else self._config.float_precision
        return [
            finite_text(value, setting) if finite else nonfinite_text(value, fmt, self._config)
            for value, finite in zip(wide.tolist(), np.isfinite(wide).tolist(), strict=True)
        ]


_FINITE_TEXT: dict[str, Callable[[Any, Any], str]] = {
    "auto": numbers.automatic,
    "fixed": numbers.fixed,
    "scientific": numbers.scientific,
    "shortest": numbers.shortest,
}


def nonfinite_text(value: Any, fmt: FloatFormat, config: TensorPrintConfig) -> str:
    sign = "-" if math.copysign(1, value) < 0 else ""
    if math.isinf(value):
        return sign + config.inf_str
    return (sign if config.signed_nan and fmt.nan_codes == "signed" else "") + config.nan_str


def complex_text(real: str, imaginary: str) -> str:
    return f"{real}{'' if imaginary.startswith('-') else '+'}{imaginary}j"


def text_cell(item: object) -> str:
    try:
        text = str(item)
    except Exception:  # A broken __str__ is no reason to lose the rest of the table.
        text = f"<{type(item).__name__}>"
    return text if isinstance(item, int) else shortened(escaped(text), _MAX_TEXT_WIDTH) or "''"


def hex_texts(data: Array) -> list[str]:
    """The stored bits of floats, or of both parts of complex numbers."""
    described = dtypes.info(data.dtype)
    assert described.format is not None
    bits, parts = described.format.bits, 2 if described.kind == "complex" else 1
    item = data.dtype.itemsize // parts
    if item <= 8:
        words = np.ascontiguousarray(data).view(f"u{item}").tolist()
    else:  # An 80-bit float is padded with bytes that hold anything.
        raw = data.tobytes()
        words = [int.from_bytes(raw[i : i + bits // 8], "little") for i in range(0, len(raw), item)]
    texts = [f"0x{word:0{-(-bits // 4)}x}" for word in words]
    return texts if parts == 1 else list(map(complex_text, texts[::2], texts[1::2]))


def roles(values: Array) -> list[Role]:
    """What is special about each value."""
    data, mask = split_mask(values)
    found = np.full(data.shape, "plain")
    if dtypes.info(data.dtype).kind != "text":
        with np.errstate(invalid="ignore"):
            wide = dtypes.widen(data)
            found[wide == 0] = "zero"
            found[np.isinf(wide)] = "inf"
            found[np.isnan(wide)] = "nan"
    if mask is not None:
        found[mask] = "faint"
    return list(found.tolist())


class _Extremes:
    """A few of a run's values, among which are the largest and the one with the widest text."""

    def __init__(self, values: Array, any_masked: bool) -> None:
        self.values, self.any_masked = values, any_masked
        self.kind = dtypes.info(values.dtype).kind

    def finite_sizes(self) -> list[Any]:
        if self.kind == "text":
            return []
        wide = dtypes.widen(self.values)
        items = wide.real.tolist() + wide.imag.tolist() if self.kind == "complex" else wide.tolist()
        return [abs(item) for item in items if abs(item) < math.inf]


def _extremes(values: Array) -> _Extremes:
    data, mask = split_mask(values)
    if mask is not None:
        data = data[~mask]
    kind = dtypes.info(data.dtype).kind
    picks: list[Any] = []
    if data.size and kind != "text":
        wide = dtypes.widen(data)
        with np.errstate(invalid="ignore"):
            if kind == "complex":
                picks = _float_picks(wide.real) + _float_picks(wide.imag)
            else:
                picks = _float_picks(wide) if kind == "float" else [wide.argmin(), wide.argmax()]
    return _Extremes(data[picks] if picks else data[:0], mask is not None)


def _float_picks(wide: Array) -> list[Any]:
    """Text is widest at an end of a class of values that share a sign and a notation."""
    sizes, negative = np.abs(wide), np.signbit(wide)
    top = sizes.argmax()
    if sizes[top] < numbers.AUTO_SCIENTIFIC_FROM and wide.dtype.itemsize <= 4:
        # As unsigned codes, sizes are in order, with the negatives last. Taking one away first
        # wraps the zeros out of the way.
        bits = wide.view(np.uint32)
        below = bits - np.uint32(1)
        return [top, bits.argmax(), wide.argmax(), below.argmin(), below.view(np.int32).argmin()]
    picks = []
    for side in (negative, ~negative):
        for members in (
            (sizes > 0) & (sizes < numbers.AUTO_SCIENTIFIC_FROM),
            (sizes >= numbers.AUTO_SCIENTIFIC_FROM) & (sizes < np.inf),
            sizes == 0,
            sizes == np.inf,
            sizes != sizes,
        ):
            if (positions := np.flatnonzero(members & side)).size:
                chosen = sizes[positions]
                picks += [positions[chosen.argmin()], positions[chosen.argmax()]]
    return picks
