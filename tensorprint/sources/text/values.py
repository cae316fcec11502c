"""Converting the words of a tensor to values. Rounding to a float type is the only change allowed."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadValueError
from tensorprint.sources.text import tokens
from tensorprint.sources.text.tokens import Cells, ParseError, quote

_EXACT_BELOW = 2**53  # float64 holds every integer up to here
_PIECE_LENGTH = 2**15  # characters
_MAX_WORD_LENGTH = 2500  # characters: the exact decimals of both parts of any complex128
_ZEROS_TO_UNDERFLOW = "0" * 200  # With fewer, it takes an exponent of three digits.
_NUMBER = re.compile(tokens.NUMBER, re.ASCII)
_HEX = re.compile(tokens.HEX, re.ASCII)
_HEX_FLOAT = re.compile(rf"[+-]?{tokens.HEX_FLOAT}", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
# This captures the real part, which is optional, and the imaginary part.
_COMPLEX = re.compile(rf"(?:([+-]?{tokens.UNSIGNED})(?=[+-]))?([+-]?{tokens.UNSIGNED})j", re.ASCII)
_BOOLEANS = {"true": True, "false": False}


def parse_plain_table(lines: list[str], delimiter: str | None = None) -> Array | None:
    """Parse rows of plain decimal numbers as a float64 matrix; None if they hold anything else."""
    try:
        table: Array = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return table


def _parse_plain_line(line: str) -> Array | None:
    """Parse one long line of plain numbers in pieces, since NumPy copies it at 4 bytes a character."""
    runs, start = [], 0
    while start < len(line):
        end = line.find(" ", start + _PIECE_LENGTH) + 1 or len(line)
        piece, start = line[start:end], end
        if not piece.isspace():
            if (run := parse_plain_table([piece])) is None:
                return None
            runs.append(run[0])
    return np.concatenate(runs)


def parse_values(cells: Cells, dtype: DType | None, floats: Array | None = None) -> Array:
    """Return the cells as a flat array of `dtype`, or else of the widest type of their kind.

    `floats` is their `parse_plain_table`, if the caller already has it.
    """
    text = cells.text
    if not text or text.isspace():
        return np.empty(0, dtype)
    type_info = None if dtype is None else dtypes.info(dtype)
    if type_info and type_info.kind == "text":
        raise BadValueError(f"text is read as numbers, not as {type_info.name}; name a number type")
    if _is_longdouble(dtype):  # float64 would drop some of its digits.
        floats = None
    elif floats is None:
        floats = _parse_plain_line(text.replace("\n", " "))
    with np.errstate(all="ignore"):
        values = None if floats is None else _convert_floats(cells, floats.ravel(), dtype)
        return _convert_words(cells, dtype) if values is None else values


def _is_longdouble(dtype: DType | None) -> bool:
    fmt = None if dtype is None else dtypes.info(dtype).format
    return fmt is not None and fmt.bits > 64


def _convert_floats(cells: Cells, floats: Array, dtype: DType | None) -> Array | None:
    """Convert the cells from their float64 values, which is the fast path.

    Return None if float64 may have lost something: an integer's digits, or a tiny or huge value.
    """
    text = cells.text
    are_integers = not any(mark in text for mark in ".eEnN")
    wants_integers = dtype is not None and dtypes.info(dtype).format is None
    large = np.flatnonzero(np.abs(floats) >= _EXACT_BELOW)
    is_infinite = np.isinf(floats[large])
    if is_infinite.any() and np.count_nonzero(is_infinite) == text.lower().count("inf"):
        large = large[~is_infinite]  # Each was written as "inf", so none is an overflow.
    if (large.size and are_integers) or (wants_integers and not are_integers):
        return None
    if not floats.all() and not are_integers and _may_underflow(text):
        return None
    if large.size:  # Refuse any large number that float64 has changed.
        words = text.split()
        for word in dict.fromkeys(words[index] for index in large.tolist()):
            _convert_or_raise(cells, word, lambda word: _to_float(_parse_number(word), dtype))
    if dtype is None:
        has_minus_zero = are_integers and np.signbit(floats[floats == 0]).any()
        return floats.astype(np.int64) if are_integers and not has_minus_zero else floats
    return _cast(cells, floats, dtype, exactly=are_integers)


def _may_underflow(text: str) -> bool:
    """Return whether a number in `text` may be too small for float64, and so have parsed as 0."""
    tiny = (mark in text and re.search(rf"{mark}-0*[1-9]\d\d", text) for mark in "eE")
    return any(tiny) or _ZEROS_TO_UNDERFLOW in text


def _convert_words(cells: Cells, dtype: DType | None) -> Array:
    """Convert the cells by parsing each distinct word in Python, which is slow but exact."""
    words = cells.text.split()
    distinct = list(dict.fromkeys(words))
    numbers = {
        word: _convert_or_raise(cells, word, lambda word: _parse_number(word, dtype))
        for word in distinct
    }
    types = set(map(type, numbers.values()))
    result_dtype = dtype or _choose_dtype(list(numbers.values()), types)
    type_info = dtypes.info(result_dtype)
    if bool in types and len(types) > 1 and dtype is None:
        word = next(word for word in distinct if type(numbers[word]) is bool)
        raise ParseError(cells.find_line(word), f"{quote(word)} stands among numbers")

    def convert(word: str) -> Any:
        number = numbers[word]
        if isinstance(number, np.generic):  # These are raw bits, which are stored below.
            return 0
        if type_info.format is None:
            return _to_integer(word, number, type_info)
        if isinstance(number, complex) and type_info.kind != "complex":
            raise ValueError(f"is complex, which {type_info.name} cannot hold")
        return number if isinstance(number, complex) else _to_float(number, dtype)

    if _is_longdouble(result_dtype):
        values = np.array(
            [_parse_longdouble(word, numbers[word]) for word in distinct], result_dtype
        )
    else:
        wide = type_info.wide if type_info.format is None else None
        wide_values = np.array([_convert_or_raise(cells, word, convert) for word in distinct], wide)
        values = _cast(cells, wide_values, result_dtype, exactly=types == {int}, order=distinct)
    for index, number in enumerate(numbers.values()):
        if isinstance(number, np.generic):
            dtypes.codes(values)[index] = number
    indices = {word: index for index, word in enumerate(distinct)}
    return values[np.fromiter(map(indices.__getitem__, words), np.intp, len(words))]


def _convert_or_raise(cells: Cells, word: str, convert: Callable[[str], Any]) -> Any:
    """Return `convert(word)`, and turn its error into one that names the word and its line."""
    try:
        return convert(word)
    except (ValueError, OverflowError) as error:
        if tokens.ELLIPSIS.search(word):
            raise tokens.elision_error(cells.find_line(word)) from None
        cause = error if isinstance(error, ValueError) else "is beyond the range of float64"
        raise ParseError(cells.find_line(word), f"{quote(word)} {cause}") from None


def _parse_number(word: str, dtype: DType | None = None) -> Any:
    """Parse a word as a Python number. Hexadecimal gives an element's bits, as a NumPy integer."""
    if len(word) > _MAX_WORD_LENGTH or not _NUMBER.fullmatch(word):
        raise ValueError("is not a number")
    if _INTEGER.fullmatch(word):
        return -0.0 if word[0] == "-" and not int(word) else int(word)
    if _HEX.fullmatch(word):
        if dtype is None:
            raise ValueError("may be an integer or a float's bits; pass --dtype (dtype= in Python)")
        type_info = dtypes.info(dtype)
        if int(word, 16) >> type_info.bits or type_info.kind == "complex" or dtype.itemsize > 8:
            raise ValueError(f"is not the bits of one {type_info.name}")
        return np.uint64(int(word, 16))
    if word.lower() in _BOOLEANS:
        return _BOOLEANS[word.lower()]
    parse_real = _parse_real if _is_longdouble(dtype) else _parse_real_in_range
    if parts := _COMPLEX.fullmatch(word):
        return complex(parse_real(parts[1] or "0"), parse_real(parts[2]))
    return parse_real(word)


def _parse_real(word: str) -> float:
    return float.fromhex(word) if _HEX_FLOAT.fullmatch(word) else float(word.partition("(")[0])


def _parse_real_in_range(word: str) -> float:
    """Parse a real number, and raise `OverflowError` if float64 turns it into 0 or inf."""
    value = _parse_real(word)
    mantissa = re.split("[pP]" if "x" in word.lower() else "[eE(]", word)[0]
    is_written_as_zero = not mantissa.strip("+-0.xX")
    is_written_as_inf = "n" in word.lower()
    if (value == 0 or math.isinf(value)) and not (is_written_as_zero or is_written_as_inf):
        raise OverflowError
    return value


def _parse_longdouble(word: str, number: Any) -> Any:
    """Parse a word as a longdouble, with the digits that the Python float `number` has dropped."""
    if parts := _COMPLEX.fullmatch(word):
        halves = [
            _parse_longdouble(part or "0", _parse_real(part or "0")) for part in parts.groups()
        ]
        return np.array(halves, np.longdouble).view(np.clongdouble)[0]
    return np.longdouble(word if word[-1] in "0123456789." else number)


def _choose_dtype(numbers: list[Any], types: set[type]) -> DType:
    """Return the widest dtype of the numbers' kind, for a text that names none."""
    if types == {int}:
        for candidate in (np.int64, np.uint64):
            if np.iinfo(candidate).min <= min(numbers) and max(numbers) <= np.iinfo(candidate).max:
                return np.dtype(candidate)
    if types == {bool}:
        return np.dtype(bool)
    return np.dtype(complex if complex in types else float)


def _to_float(number: float, dtype: DType | None) -> float:
    """Convert to a float. An integer may be rounded only if a dtype was named."""
    if dtype is None and isinstance(number, int) and float(number) != number:
        raise ValueError(
            "has more digits than float64, and no integer type holds all these numbers;"
            " to round it, pass --dtype float64 (dtype= in Python)"
        )
    return float(number)


def _to_integer(word: str, number: Any, type_info: dtypes.TypeInfo) -> int:
    """Return the number as an int, or raise `ValueError` unless the integer type holds it exactly."""
    low, high = type_info.integer_range
    if isinstance(number, float) and math.isfinite(number) and "x" not in word.lower():
        number = Decimal(word)  # savetxt writes integers as 1.000000000000000000e+00
    if isinstance(number, complex) or not low <= number <= high or number != int(number):
        raise ValueError(f"is not a value of {type_info.name}")
    return int(number)


def _cast(
    cells: Cells, wide: Array, dtype: DType, *, exactly: bool, order: list[str] | None = None
) -> Array:
    """Cast `wide` to `dtype`, and raise an error if a value is lost.

    Unless `exactly`, floats may be rounded, but never to zero or past the largest value. `order`
    has the word for each element, if that is not the order of the cells.
    """
    type_info, wanted = dtypes.info(dtype), wide
    if type_info.kind == "complex":
        wanted = wide = wide.astype(np.complex128)
    if type_info.format and type_info.format.bits < 64 and not exactly:
        wanted = type_info.format.rounded(wide.view(np.float64)).view(wide.dtype)
    cast = wanted.astype(dtype)
    back = dtypes.widen(cast)
    is_changed = (back != wanted) & ~(np.isnan(back) & np.isnan(wanted))
    is_flushed = (back == 0) & (wide != 0)
    is_lost = is_changed | is_flushed
    if is_lost.any():
        word = (order or cells.text.split())[int(is_lost.argmax())]
        raise ParseError(cells.find_line(word), f"{quote(word)} is not a value of {type_info.name}")
    return cast
