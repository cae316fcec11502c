"""From the words of a tensor to its values. No value is changed but by a float's rounding."""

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
from tensorprint.sources.text import words
from tensorprint.sources.text.words import Cells, quoted, refusal

_EXACT_BELOW = 2**53  # float64 holds every integer up to here
_PIECE = 2**15  # characters
_LONGEST_WORD = 2500  # characters: the exact decimals of both parts of any complex128
_ZEROS_TO_UNDERFLOW = "0" * 200  # With fewer, it takes an exponent of three digits.
_NUMBER, _HEX, _HEX_FLOAT, _INTEGER, _COMPLEX = (
    re.compile(pattern, re.ASCII)
    for pattern in (
        words.NUMBER,
        words.HEX,
        rf"[+-]?{words.HEX_FLOAT}",
        r"[+-]?\d+",
        rf"(?:([+-]?{words.SIZE})(?=[+-]))?([+-]?{words.SIZE})j",
    )
)
_TRUTHS = {"true": True, "false": False}


def plain_table(lines: list[str], delimiter: str | None = None) -> Array | None:
    """Rows of ordinary decimal numbers as a float64 matrix; None if they hold anything else."""
    try:
        table: Array = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return table


def _plain_run(line: str) -> Array | None:
    """In pieces, since NumPy copies a line at four bytes a character."""
    runs, start = [], 0
    while start < len(line):
        end = line.find(" ", start + _PIECE) + 1 or len(line)
        piece, start = line[start:end], end
        if not piece.isspace():
            if (run := plain_table([piece])) is None:
                return None
            runs.append(run[0])
    return np.concatenate(runs)


def values_of(cells: Cells, dtype: DType | None, floats: Array | None = None) -> Array:
    """Flat, as `dtype` or else the widest type of their kind. `floats` is their `plain_table`."""
    text = cells.text
    if not text or text.isspace():
        return np.empty(0, dtype)
    described = None if dtype is None else dtypes.info(dtype)
    if described and described.kind == "text":
        raise BadValueError(f"text is read as numbers, not as {described.name}; name a number type")
    is_long = described and described.format and described.format.bits > 64
    if floats is None and not is_long:
        floats = _plain_run(text.replace("\n", " "))
    with np.errstate(all="ignore"):
        quick = None if floats is None or is_long else _quickly(cells, floats.ravel(), dtype)
        return _word_by_word(cells, dtype) if quick is None else quick


def _quickly(cells: Cells, floats: Array, dtype: DType | None) -> Array | None:
    """None where float64 may have lost something that the words tell."""
    text = cells.text
    are_integers = not any(mark in text for mark in ".eEnN")
    wants_integers = dtype is not None and dtypes.info(dtype).format is None
    large = np.flatnonzero(np.abs(floats) >= _EXACT_BELOW)
    is_infinite = np.isinf(floats[large])
    if is_infinite.any() and np.count_nonzero(is_infinite) == text.lower().count("inf"):
        large = large[~is_infinite]  # None is an overflow.
    if (large.size and are_integers) or (wants_integers and not are_integers):
        return None
    if not floats.all() and not are_integers and _may_underflow(text):
        return None
    if large.size:
        every = text.split()
        for word in dict.fromkeys(every[nth] for nth in large.tolist()):
            _checked(cells, word, lambda word: _as_float(_number(word), dtype))
    if dtype is None:
        has_minus_zero = are_integers and np.signbit(floats[floats == 0]).any()
        return floats.astype(np.int64) if are_integers and not has_minus_zero else floats
    return _cast(cells, floats, dtype, exactly=are_integers)


def _may_underflow(text: str) -> bool:
    tiny = (mark in text and re.search(rf"{mark}-0*[1-9]\d\d", text) for mark in "eE")
    return any(tiny) or _ZEROS_TO_UNDERFLOW in text


def _word_by_word(cells: Cells, dtype: DType | None) -> Array:
    every = cells.text.split()
    distinct = list(dict.fromkeys(every))
    numbers = {word: _checked(cells, word, lambda word: _number(word, dtype)) for word in distinct}
    kinds = set(map(type, numbers.values()))
    own = dtype or _widest(list(numbers.values()), kinds)
    described = dtypes.info(own)
    if bool in kinds and len(kinds) > 1 and dtype is None:
        word = next(word for word in distinct if type(numbers[word]) is bool)
        raise refusal(cells.line_of(word), f"{quoted(word)} stands among numbers")

    def fitted(word: str) -> Any:
        number = numbers[word]
        if isinstance(number, np.generic):  # from bits
            return 0
        if described.format is None:
            return _as_integer(word, number, described)
        if isinstance(number, complex) and described.kind != "complex":
            raise ValueError(f"is complex, which {described.name} cannot hold")
        return number if isinstance(number, complex) else _as_float(number, dtype)

    if described.format and described.format.bits > 64:
        values = np.array([_long(word, numbers[word]) for word in distinct], own)
    else:
        wide = described.wide if described.format is None else None
        held = np.array([_checked(cells, word, fitted) for word in distinct], wide)
        values = _cast(cells, held, own, exactly=kinds == {int}, order=distinct)
    for nth, number in enumerate(numbers.values()):
        if isinstance(number, np.generic):
            dtypes.codes(values)[nth] = number
    places = {word: nth for nth, word in enumerate(distinct)}
    return values[np.fromiter(map(places.__getitem__, every), np.intp, len(every))]


def _checked(cells: Cells, word: str, convert: Callable[[str], Any]) -> Any:
    try:
        return convert(word)
    except (ValueError, OverflowError) as error:
        if words.ELLIPSIS.search(word):
            raise words.elided(cells.line_of(word)) from None
        cause = error if isinstance(error, ValueError) else "is beyond the range of float64"
        raise refusal(cells.line_of(word), f"{quoted(word)} {cause}") from None


def _number(word: str, dtype: DType | None = None) -> Any:
    """A Python number; or for hexadecimal, the bits of an element as a NumPy integer."""
    if len(word) > _LONGEST_WORD or not _NUMBER.fullmatch(word):
        raise ValueError("is not a number")
    if _INTEGER.fullmatch(word):
        return -0.0 if word[0] == "-" and not int(word) else int(word)
    if _HEX.fullmatch(word):
        if dtype is None:
            raise ValueError("may be an integer or a float's bits; pass --dtype (dtype= in Python)")
        described = dtypes.info(dtype)
        if int(word, 16) >> described.bits or described.kind == "complex" or dtype.itemsize > 8:
            raise ValueError(f"is not the bits of one {described.name}")
        return np.uint64(int(word, 16))
    if word.lower() in _TRUTHS:
        return _TRUTHS[word.lower()]
    fmt = None if dtype is None else dtypes.info(dtype).format
    real = _real if fmt and fmt.bits > 64 else _real_in_range
    if parts := _COMPLEX.fullmatch(word):
        return complex(real(parts[1] or "0"), real(parts[2]))
    return real(word)


def _real(word: str) -> float:
    return float.fromhex(word) if _HEX_FLOAT.fullmatch(word) else float(word.partition("(")[0])


def _real_in_range(word: str) -> float:
    value = _real(word)
    mantissa = re.split("[pP]" if "x" in word.lower() else "[eE(]", word)[0]
    if (value == 0 or math.isinf(value)) and mantissa.strip("+-0.xX") and "n" not in word.lower():
        raise OverflowError
    return value


def _long(word: str, number: Any) -> Any:
    """A longdouble has digits that a Python float would drop."""
    if parts := _COMPLEX.fullmatch(word):
        halves = [_long(part or "0", _real(part or "0")) for part in parts.groups()]
        return np.array(halves, np.longdouble).view(np.clongdouble)[0]
    return np.longdouble(word if word[-1] in "0123456789." else number)


def _widest(numbers: list[Any], kinds: set[type]) -> DType:
    if kinds == {int}:
        for each in (np.int64, np.uint64):
            if np.iinfo(each).min <= min(numbers) and max(numbers) <= np.iinfo(each).max:
                return np.dtype(each)
    return np.dtype(bool if kinds == {bool} else complex if complex in kinds else float)


def _as_float(number: float, dtype: DType | None) -> float:
    if dtype is None and isinstance(number, int) and float(number) != number:
        raise ValueError(
            "has more digits than float64, and no integer type holds all these numbers;"
            " to round it, pass --dtype float64 (dtype= in Python)"
        )
    return float(number)


def _as_integer(word: str, number: Any, described: dtypes.TypeInfo) -> int:
    low, high = described.integer_range
    if isinstance(number, float) and math.isfinite(number) and "x" not in word.lower():
        number = Decimal(word)  # savetxt writes integers as 1.000000000000000000e+00
    if isinstance(number, complex) or not low <= number <= high or number != int(number):
        raise ValueError(f"is not a value of {described.name}")
    return int(number)


def _cast(
    cells: Cells, wide: Array, dtype: DType, *, exactly: bool, order: list[str] | None = None
) -> Array:
    """Floats are rounded to the nearest, but never to zero or past the largest."""
    described, wanted = dtypes.info(dtype), wide
    if described.kind == "complex":
        wanted = wide = wide.astype(np.complex128)
    if described.format and described.format.bits < 64 and not exactly:
        wanted = described.format.rounded(wide.view(np.float64)).view(wide.dtype)
    cast = wanted.astype(dtype)
    back = dtypes.widen(cast)
    is_lost = ((back != wanted) & ~(np.isnan(back) & np.isnan(wanted))) | (
        (back == 0) & (wide != 0)
    )
    if is_lost.any():
        word = (order or cells.text.split())[int(is_lost.argmax())]
        raise refusal(cells.line_of(word), f"{quoted(word)} is not a value of {described.name}")
    return cast
