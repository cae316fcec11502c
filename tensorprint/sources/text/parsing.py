"""Finding the one tensor in a text, and converting it to an array."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadValueError
from tensorprint.sources.base import PrintedArray, TextOrigin
from tensorprint.sources.text import bracketed, prefixes, print_tensor, rows, tokens
from tensorprint.sources.text.digits import count_digits
from tensorprint.sources.text.openings import Opening, find_opening
from tensorprint.sources.text.tokens import ParseError, TensorText
from tensorprint.sources.text.values import parse_values

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_NO_BREAK_SPACES = "\u00a0\u202f\u2009"
# Characters that print as a plain one, or as nothing.
_LOOKALIKES = str.maketrans(
    {"\u2212": "-", "\ufeff": "", "\u200b": ""} | dict.fromkeys(_NO_BREAK_SPACES, " ")
)


class Parsed(NamedTuple):
    """The tensor that a text holds."""

    array: PrintedArray
    states_shape: bool  # False for plain rows, which may be reshaped


def decode(data: bytes) -> str:
    """Decode UTF-8. An invalid byte is harmless in a title, and makes a number fail to parse."""
    return data.decode("utf-8-sig", errors="replace")


def check_size(size: int) -> None:
    """Raise an error if a text of `size` characters is too long to parse."""
    if size > tokens.MAX_CHARACTERS:
        raise BadValueError(
            f"the text is over {tokens.MAX_CHARACTERS // 2**20} MiB, the limit; save the tensor as .npy"
        )


def parse_tensor(text: str, dtype: DType | None, *, strict: bool = True) -> Parsed:
    """Parse the one tensor in a text, as `dtype` unless the text names its own.

    With `strict`, a text that names another dtype is an error.
    """
    check_size(len(text))
    text = _normalize(text)
    floats = values = axes = None
    if (opening := find_opening(text)) is None:
        tensor, floats = rows.parse_rows(text)
    else:
        tensor, values, axes = _parse_bracketed(text, opening)
    if strict and dtype is not None and tensor.dtype is not None and tensor.dtype != dtype:
        stated, given = dtypes.info(tensor.dtype).name, dtypes.info(dtype).name
        raise ParseError(
            tensor.cells.line, f"the text says {stated}, not {given}; leave the dtype out"
        )
    dtype = dtype if tensor.dtype is None else tensor.dtype
    if values is None:
        values = parse_values(tensor.cells, dtype, floats)
    size = math.prod(tensor.shape)
    is_splat = opening is not None and opening.form == "dense" and values.size == 1
    if values.size != size and not is_splat:
        raise ParseError(tensor.cells.line, "a number has a space or a control character inside it")
    if is_splat:
        values = values.repeat(size)
    values = values.reshape(tensor.shape)
    array = np.asarray(values.transpose(axes) if axes else values, order="C").view(PrintedArray)
    has_fractions = dtypes.info(array.dtype).format is not None
    array.text_origin = TextOrigin(
        dtype is not None, count_digits(tensor.cells) if has_fractions else None
    )
    return Parsed(array, opening is not None)


def _normalize(text: str) -> str:
    """Unify line ends, remove colour codes, and replace characters that only look like ASCII."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ParseError(
            line, "it holds a NUL, so it is binary or UTF-16; text must be saved as UTF-8"
        )
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if not text.isascii():
        has_no_break = any(space in text for space in _NO_BREAK_SPACES)
        if has_no_break and (
            grouped := re.search(rf"(?<![\d.])\d{{1,3}}[{_NO_BREAK_SPACES}]\d{{3}}(?!\d)", text)
        ):
            line = text.count("\n", 0, grouped.start()) + 1
            raise ParseError(
                line, f"{grouped[0]!r} may be one number or two; save it with no grouping"
            )
        text = text.translate(_LOOKALIKES)
    return text


def _parse_bracketed(
    text: str, opening: Opening
) -> tuple[TensorText, Array | None, tuple[int, ...] | None]:
    """Parse the tensor at `opening`, and check that the text holds no other.

    Also return its values if they were given as bytes, and the permutation of its axes if any.
    """
    above = text[: opening.start]
    line_start = above.rpartition("\n")[2]
    line = text.count("\n", 0, opening.start) + 1
    if re.match(r'\s*\{\s*"', text):
        raise ParseError(line, "this list is one part of a JSON object; keep the list alone")
    tail = prefixes.strip_prefixes(text[opening.start :], line_start)
    values = axes = None
    if opening.form == "print_tensor":
        tensor, axes = print_tensor.parse_tables(tail, line)
    elif opening.form == "dense":
        tensor, values = bracketed.parse_mlir_dense(tail, line)
    elif opening.form == "xla":
        tensor = bracketed.parse_xla(tail, line)
    elif opening.form == "call":
        tensor = bracketed.parse_call(tail, line)
    else:
        tensor = bracketed.parse_bare_list(tail, line)
    last_line = line + tail.count("\n") - tensor.rest.count("\n") if tensor.rest.strip() else line
    if other := find_opening(tensor.rest):
        raise tokens.several_tensors_error(
            line, last_line + tensor.rest.count("\n", 0, other.start)
        )
    rows.check_no_rows(above, 1, line)
    rows.check_no_rows(tensor.rest, last_line, line)
    rows.check_few_left_out(f"{above}\n{tensor.rest}", tensor)
    return tensor, values, axes
