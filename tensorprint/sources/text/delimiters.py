"""Splitting rows into their numbers, at commas, semicolons, tabs or spaces."""

from __future__ import annotations

import csv
import re

from tensorprint.dtypes import Array
from tensorprint.sources.text import lines, tokens, values
from tensorprint.sources.text.tokens import Cells, ParseError, quote

_SAMPLE_LENGTH = 400  # the characters of a row from which its delimiter is detected


def detect_delimiter(row: str) -> str | None:
    """Return the delimiter of a row, or None for any white space.

    A semicolon or a tab is preferred to a comma, which beside them may be a decimal mark.
    """
    start = re.sub(r'"[^"]*"', "0", row[:_SAMPLE_LENGTH]).strip()
    if re.search(r"[^\s;]\s*;[\s;]*[^\s;]", start):
        return ";"
    if "\t" in start and not re.search(r",\s|\s,", start):
        has_spaces_in_cells = any(len(cell.split()) > 1 for cell in start.split("\t"))
        return None if has_spaces_in_cells and "," not in start else "\t"
    return "," if "," in start or '"' in row else None


def split_rows(
    body: str, rows: list[str], delimiter: str | None, line: int
) -> tuple[Cells, tuple[int, int], Array | None]:
    """Split `rows`, whose joined text is `body`, into cells.

    Return the cells, their shape, and their values as floats if all are plain decimal numbers.
    """
    original = body
    if '"' in body and delimiter:
        body, delimiter = _remove_quotes(rows, delimiter, line)
    if "#" in body:
        body = "\n".join("" if lines.is_blank(row) else row for row in body.split("\n"))
    if delimiter == ",":
        _check_no_grouping(body, line)
    elif delimiter:
        body = _normalize_decimal_marks(body, delimiter, line)
    if body is not original:
        rows = body.split("\n")
    floats = values.parse_plain_table(rows, delimiter)
    shape = (
        _measure_rows(rows, delimiter, line) if floats is None else (len(floats), floats.shape[1])
    )
    return Cells(body.replace(delimiter, " ") if delimiter else body, line), shape, floats


def _remove_quotes(rows: list[str], delimiter: str, line: int) -> tuple[str, str]:
    """Return the text of the rows without CSV quoting, and its delimiter."""
    new_delimiter = "\t" if delimiter == "," else delimiter  # A cell may hold a decimal comma.
    unquoted = []
    for offset, row in enumerate(rows):
        try:
            reader = csv.reader([row], delimiter=delimiter, skipinitialspace=True, strict=True)
            unquoted.append(new_delimiter.join(next(reader)))
        except csv.Error:
            raise ParseError(line + offset, "its quotes do not enclose whole cells") from None
    return "\n".join(unquoted), new_delimiter


def _check_no_grouping(body: str, line: int) -> None:
    """Refuse a comma before a leading zero, as in 1,024, since it may be inside a number."""
    if padded := re.search(r",0\d", body):
        raise ParseError(
            line + body.count("\n", 0, padded.start()),
            f"the comma in {quote(_word_at(body, padded.start()))} may be part of a number;"
            " write numbers with a decimal point, no grouping and no leading zeros",
        )


def _normalize_decimal_marks(body: str, delimiter: str, line: int) -> str:
    """Turn decimal commas into points, and refuse a mark that may group thousands instead.

    Semicolons usually go with decimal commas, so there a point is in doubt. With tabs, a comma is.
    """
    has_comma, has_point = "," in body, "." in body
    doubtful = "." if delimiter == ";" else ","
    if doubtful in body:
        mark = re.escape(doubtful)
        # A mark that is not followed by just three digits, or that follows a zero, is a decimal one.
        decimal = rf"{mark}(?:(?!\d{{3}}(?![\deE]))|(?<=\d{{4}}.)|(?<!\d.)|(?<=0.)(?<!\d0.))"
        if (has_comma and has_point) or not re.search(decimal, body):
            position = body.index(doubtful)
            raise ParseError(
                line + body.count("\n", 0, position),
                f"the {doubtful!r} in {quote(_word_at(body, position))} may mark decimals or thousands;"
                " save it with commas between cells, decimal points and no grouping",
            )
    return body.replace(",", ".") if has_comma else body


def _word_at(body: str, position: int) -> str:
    before = re.split(r"[\s;]", body[max(0, position - 20) : position])[-1]
    return before + re.split(r"[\s;]", body[position : position + 20])[0]


def _measure_rows(rows: list[str], delimiter: str | None, line: int) -> tuple[int, int]:
    """Return the numbers of rows and columns, and raise an error if the rows differ.

    A column that is empty in every row, as after a trailing comma, does not count.
    """
    first_filled: list[bool] = []
    height = 0
    for offset, row in enumerate(rows):
        cells = [cell.strip() for cell in row.split(delimiter)]
        while cells and not cells[-1]:
            cells.pop()
        if not cells:
            continue
        filled = list(map(bool, cells))
        first_filled = first_filled or filled
        height += 1
        has_spaces_in_cells = len(" ".join(cells).split()) != sum(filled)
        if filled != first_filled or has_spaces_in_cells:
            raise _irregular_row_error(cells, first_filled, line + offset, line)
    return height, sum(first_filled)


def _irregular_row_error(
    cells: list[str], first_filled: list[bool], line: int, first_line: int
) -> ParseError:
    """Build the error for a row that differs from the first. `first_filled` marks that one's cells."""
    filled = [cell for cell in cells if cell]
    for cell in filled:
        if tokens.ELLIPSIS.search(cell):
            return tokens.elision_error(line)
        if not re.fullmatch(tokens.NUMBER, cell):
            return ParseError(line, f"{quote(cell)} is not a number, and stands among rows of them")
    if not (all(cells) and all(first_filled)):
        short_line = first_line if sum(first_filled) < len(filled) else line
        return ParseError(short_line, "a cell is empty; write nan for no value")
    return ParseError(
        line,
        f"the rows are ragged: this one has {len(cells)} numbers,"
        f" and line {first_line} has {len(first_filled)}",
    )
