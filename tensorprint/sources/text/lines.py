"""Telling rows of numbers from the other lines of a log or a spreadsheet."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorprint.sources.text import prefixes, tokens

# A row is recognised from this many characters. The rest is checked when its values are read.
_SAMPLE_LENGTH = prefixes.MAX_LENGTH + 100
_GAP = r'[\s,;"]'
_FIELD = re.compile(rf'(?:{prefixes.TIME}|[^\s,;"])+', re.ASCII)
_NUMBER = re.compile(tokens.NUMBER, re.ASCII)
_LABEL_AND_NUMBER = re.compile(
    rf"(.*(?:[=\]|>]|(?<!\d):)){tokens.NUMBER}", re.ASCII
)  # as in "out=1.5"
# What sheets and simulators write where a value is missing.
_MISSING = r"(?i:#[a-z/0]+[!?]|#?n/?a|null|none|[-?*#]{2,}|x{2,}|\?|\.\.\.|…)"
# The start of a number that is not a date or a shape (2x3), or a mark for a missing value.
_LIKE_A_VALUE = re.compile(
    rf"[\"'(\[$€£]*(?:[+-]?\.?\d(?!\d*[-/:.]\d+[-/:.]\d|\d*x\d)|(?:{tokens.NUMBER}|{_MISSING}|[-xXzZ])(?![^\s,;\"]))",
    re.ASCII,
)
_COMMENT = re.compile(rf"\s*(?!{_MISSING}(?:{_GAP}|$))#")
_EMPTY = re.compile(rf"{_GAP}*")
_TIME = re.compile(rf"\[?\s*(?:{prefixes.TIME})", re.ASCII)
INDEX = re.compile(r"(?<![\w.:@])(?<!@ )(\d+)(\]?[ \t]*[:=]|\])$")  # as in "row 3:" and "out[3] ="
SHAPE_LABEL = re.compile(r"(?i)(?:shape|size|dims|strides?)\W{0,4}$")
# A leading "x", "z" or "-" is a name or a bullet, although it can also mark a missing value.
_ONE_LETTER_NAME = re.compile(r"[-xXzZ](?:[\s:=]|$)")


class Row(NamedTuple):
    """A line that ends in one or more numbers."""

    label: str  # the text before the numbers
    is_single: bool  # whether there is just one number


def is_blank(line: str) -> bool:
    """Return whether a line is a comment, or has nothing but delimiters."""
    return bool(_EMPTY.fullmatch(line) or _COMMENT.match(line))


def parse_row(line: str) -> Row | None:
    """Return the label of a line that is a row of numbers, or None for any other line."""
    start = line
    if len(line) > _SAMPLE_LENGTH:  # Drop the word that the cut goes through.
        start = re.sub(r"(?<![^\s,;])[^\s,;]*$", "", line[:_SAMPLE_LENGTH])
    fields = list(_FIELD.finditer(start))
    count = 0  # the numbers at the end of the line
    while fields and _NUMBER.fullmatch(fields[-1][0]):
        fields.pop()
        count += 1
    label = ""
    if fields:
        last_word = fields[-1]
        label = start[: last_word.end()]
        if joined := _LABEL_AND_NUMBER.fullmatch(last_word[0]):
            label = start[: last_word.start()] + joined[1]
            count += 1
        elif not start[last_word.end() : last_word.end() + 1].isspace():
            return None  # A word before a delimiter is a cell of a spreadsheet, and not a label.
    if not count or is_blank(line) or SHAPE_LABEL.search(label):
        return None
    name = label.lstrip()
    is_label = _TIME.match(name) or INDEX.match(name.lstrip("[")) or _ONE_LETTER_NAME.match(name)
    if (_LIKE_A_VALUE.match(name) and not is_label) or tokens.ELLIPSIS.match(name):
        return None  # It is a damaged row, whose first values must not be taken for a label.
    return Row(label, count == 1)


def is_damaged_row(line: str, delimiter: str | None, width: int | None) -> bool:
    """Return whether a line that `parse_row` rejects may have been meant as a row.

    `width` is the number of values in the adjacent rows, if there are any.
    """
    fields = [field.strip() for field in _TIME.sub("", line[:_SAMPLE_LENGTH]).split(delimiter)]
    fields = [field for field in fields if field]
    if not fields or line.rstrip().endswith(":"):
        return False
    count = sum(
        bool(_LIKE_A_VALUE.match(field)) and not _ONE_LETTER_NAME.match(field) for field in fields
    )
    is_undefined = len(fields) > 1 and set(fields) in ({"x"}, {"X"}, {"z"}, {"Z"})  # as in Verilog
    starts_with_number = re.fullmatch(tokens.NUMBER, fields[0]) is not None
    has_row_width = count > 0 and len(fields) == width
    return 2 * count > len(fields) or starts_with_number or has_row_width or is_undefined
