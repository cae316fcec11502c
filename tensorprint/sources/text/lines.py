"""Telling rows of numbers from the other lines of a log or a sheet."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorprint.sources.text import prefixes, words

_GLANCE = prefixes.LONGEST + 100  # characters that tell a row; reading it checks the rest
_GAP = r'[\s,;"]'
_ROW = re.compile(
    rf"(|.*?[\s:=\]|>])({_GAP}*{words.NUMBER}(?:{_GAP}+{words.NUMBER})*{_GAP}*)", re.ASCII
)
# What sheets and simulators write where a value is missing.
_MISSING = r"(?i:#[a-z/0]+[!?]|#?n/?a|null|none|[-?*#]{2,}|x{2,}|\?|\.\.\.|…)"
_LIKE_A_VALUE = re.compile(
    rf"[\"'(\[$€£]*(?:[+-]?\.?\d(?!\d*[-/:.]\d+[-/:.]\d|\d*x\d)|(?:{words.NUMBER}|{_MISSING}|[-xXzZ])(?![^\s,;\"]))",
    re.ASCII,
)
_COMMENT = re.compile(rf"\s*(?!{_MISSING}(?:{_GAP}|$))#")
_EMPTY = re.compile(rf"{_GAP}*")
_TIME = re.compile(rf"\[?\s*(?:{prefixes.TIME})", re.ASCII)
INDEX = re.compile(r"(?<![\w.:])(\d+)(\]?[ \t]*[:=]|\])$")  # as in "row 3:" and "out[3] ="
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
    match = _ROW.fullmatch(start)
    if match is None or is_idle(line) or DESCRIBES.search(label := match[1].rstrip()):
        return None
    if clock := re.search(r"\d:\d\d?:$", label):  # Its seconds are no value.
        after = re.match(r"\d+(?:[.,]\d+)?", line[clock.end() :])
        label = line[: clock.end() + (after.end() if after else 0)]
        if _EMPTY.fullmatch(start[len(label) :]):
            return None
    name = label.lstrip()
    is_exempt = _TIME.match(name) or INDEX.match(name.lstrip("[")) or _A_NAME.match(name)
    if (_LIKE_A_VALUE.match(name) and not is_exempt) or words.ELLIPSIS.match(name):
        return None  # It is a damaged row, whose first values must not be taken for a label.
    return Row(label, len(re.findall(r'[^\s,;"]+', start[len(label) :])) == 1)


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
