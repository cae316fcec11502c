"""Telling rows of numbers from the other lines of a log or a sheet."""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from tensorprint.sources.text import prefixes, words

_GLANCE = prefixes.LONGEST + 100  # characters that tell a row; reading it checks the rest
_GAP = r'[\s,;"]'
_FIELD = re.compile(rf'(?:{prefixes.TIME}|[^\s,;"])+', re.ASCII)
_NUMBER = re.compile(words.NUMBER, re.ASCII)
_JOINED = re.compile(rf"(.*(?:[=\]|>]|(?<!\d):)){words.NUMBER}", re.ASCII)  # as in "out=1.5"
# What sheets and simulators write where a value is missing.
_MISSING = r"(?i:#[a-z/0]+[!?]|#?n/?a|null|none|[-?*#]{2,}|x{2,}|\?|\.\.\.|…)"
_LIKE_A_VALUE = re.compile(
    rf"[\"'(\[$€£]*(?:[+-]?\.?\d(?!\d*[-/:.]\d+[-/:.]\d|\d*x\d)|(?:{words.NUMBER}|{_MISSING}|[-xXzZ])(?![^\s,;\"]))",
    re.ASCII,
)
_COMMENT = re.compile(rf"\s*(?!{_MISSING}(?:{_GAP}|$))#")
_EMPTY = re.compile(rf"{_GAP}*")
_TIME = re.compile(rf"\[?\s*(?:{prefixes.TIME})", re.ASCII)
INDEX = re.compile(r"(?<![\w.:@])(?<!@ )(\d+)(\]?[ \t]*[:=]|\])$")  # as in "row 3:" and "out[3] ="
DESCRIBES = re.compile(r"(?i)(?:shape|size|dims|strides?)\W{0,4}$")
_A_NAME = re.compile(r"[-xXzZ](?:[\s:=]|$)")


class Row(NamedTuple):
    label: str  # what stands before the numbers
    is_single: bool


def is_idle(line: str) -> bool:
    """Empty, or a comment."""
    return bool(_EMPTY.fullmatch(line) or _COMMENT.match(line))


def row_of(line: str) -> Row | None:
    start = line if len(line) <= _GLANCE else re.sub(r"(?<![^\s,;])[^\s,;]*$", "", line[:_GLANCE])
    fields = list(_FIELD.finditer(start))
    count = len(list(itertools.takewhile(lambda field: _NUMBER.fullmatch(field[0]), fields[::-1])))
    label = ""
    if count < len(fields):
        last = fields[-count - 1]
        label = start[: last.end()]
        if joined := _JOINED.fullmatch(last[0]):
            label, count = start[: last.start()] + joined[1], count + 1
        elif not start[last.end() : last.end() + 1].isspace():
            return None  # It is a cell of a sheet.
    if not count or is_idle(line) or DESCRIBES.search(label):
        return None
    name = label.lstrip()
    is_exempt = _TIME.match(name) or INDEX.match(name.lstrip("[")) or _A_NAME.match(name)
    if (_LIKE_A_VALUE.match(name) and not is_exempt) or words.ELLIPSIS.match(name):
        return None  # It is a damaged row, whose first values must not be taken for a label.
    return Row(label, count == 1)


def is_damaged_row(line: str, delimiter: str | None, width: int | None) -> bool:
    """Whether a line that is no row may have been meant as one. `width` is that of the rows beside it."""
    fields = [each.strip() for each in _TIME.sub("", line[:_GLANCE]).split(delimiter)]
    fields = [each for each in fields if each]
    if not fields or line.rstrip().endswith(":"):
        return False
    count = sum(bool(_LIKE_A_VALUE.match(each)) and not _A_NAME.match(each) for each in fields)
    is_undefined = len(fields) > 1 and set(fields) in ({"x"}, {"X"}, {"z"}, {"Z"})  # Verilog's
    starts_as_one = re.fullmatch(words.NUMBER, fields[0]) is not None
    is_alike = count > 0 and len(fields) == width
    return 2 * count > len(fields) or starts_as_one or is_alike or is_undefined
