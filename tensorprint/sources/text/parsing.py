"""From a text to the one tensor that it holds."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadValueError
from tensorprint.sources.base import PrintedArray, Printing
from tensorprint.sources.text import bracketed, own, prefixes, rows, words
from tensorprint.sources.text.digits import digits_of
from tensorprint.sources.text.openings import Opening, first_opening
from tensorprint.sources.text.values import values_of
from tensorprint.sources.text.words import Found, refusal

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_FIRM_SPACES = "\u00a0\u202f\u2009"
# Characters that print as a plain one, or as nothing.
_LOOKALIKES = str.maketrans(
    {"\u2212": "-", "\ufeff": "", "\u200b": ""} | dict.fromkeys(_FIRM_SPACES, " ")
)


class Parsed(NamedTuple):
    array: PrintedArray
    states_shape: bool  # Rows do not: they may be those of any shape.


def decoded(data: bytes) -> str:
    """A byte that is not UTF-8 does no harm in a title, and spoils a number so that it is refused."""
    return data.decode("utf-8-sig", errors="replace")


def check_size(size: int) -> None:
    if size > words.MOST_CHARACTERS:
        raise BadValueError(
            f"the text is over {words.MOST_CHARACTERS // 2**20} MiB, the limit; save the tensor as .npy"
        )


def parsed(text: str, dtype: DType | None, *, insist: bool = True) -> Parsed:
    """`dtype` is for text that names none. With `insist`, text that names another is refused."""
    check_size(len(text))
    text = _plain(text)
    floats = values = axes = None
    if (opening := first_opening(text)) is None:
        found, floats = rows.table(text)
    else:
        found, values, axes = _opened(text, opening)
    if insist and dtype is not None and found.dtype is not None and found.dtype != dtype:
        names = [dtypes.info(each).name for each in (found.dtype, dtype)]
        raise refusal(
            found.cells.line, f"the text says {names[0]}, not {names[1]}; leave the dtype out"
        )
    dtype = dtype if found.dtype is None else found.dtype
    if values is None:
        values = values_of(found.cells, dtype, floats)
    size = math.prod(found.shape)
    if values.size != size and not (opening and opening.form == "dense" and values.size == 1):
        raise refusal(found.cells.line, "a number has a space or a control character inside it")
    values = (values if values.size == size else values.repeat(size)).reshape(found.shape)
    array = np.asarray(values.transpose(axes) if axes else values, order="C").view(PrintedArray)
    has_fractions = dtypes.info(array.dtype).format is not None
    array.printing = Printing(dtype is not None, digits_of(found.cells) if has_fractions else None)
    return Parsed(array, opening is not None)


def _plain(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise refusal(
            line, "it holds a NUL, so it is binary or UTF-16; text must be saved as UTF-8"
        )
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if not text.isascii():
        has_firm = any(space in text for space in _FIRM_SPACES)
        if has_firm and (
            grouped := re.search(rf"(?<![\d.])\d{{1,3}}[{_FIRM_SPACES}]\d{{3}}(?!\d)", text)
        ):
            line = text.count("\n", 0, grouped.start()) + 1
            raise refusal(
                line, f"{grouped[0]!r} may be one number or two; save it with no grouping"
            )
        text = text.translate(_LOOKALIKES)
    return text


def _opened(text: str, opening: Opening) -> tuple[Found, Array | None, tuple[int, ...] | None]:
    """The tensor; its values, if they were bytes; and its axes, if it is drawn in another order."""
    above = text[: opening.start]
    head = above.rpartition("\n")[2]
    line = text.count("\n", 0, opening.start) + 1
    if re.match(r'\s*\{\s*"', text):
        raise refusal(line, "this list is one part of a JSON object; keep the list alone")
    tail = prefixes.stripped(text[opening.start :], head)
    values = axes = None
    if opening.form == "own":
        found, axes = own.table(tail, line)
    elif opening.form == "dense":
        found, values = bracketed.dense(tail, line)
    else:
        form = {"xla": bracketed.xla, "call": bracketed.call, "bare": bracketed.bare}[opening.form]
        found = form(tail, line)
    last = line + tail.count("\n") - found.rest.count("\n") if found.rest.strip() else line
    if other := first_opening(found.rest):
        raise words.several(line, last + found.rest.count("\n", 0, other.start))
    rows.check_none(above, 1, line)
    rows.check_none(found.rest, last, line)
    rows.check_outnumbered(f"{above}\n{found.rest}", found)
    return found, values, axes
