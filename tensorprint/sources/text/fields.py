"""Cutting rows into their numbers, by commas, semicolons, tabs or spaces."""

from __future__ import annotations

import csv
import re

from tensorprint.dtypes import Array
from tensorprint.sources.text import lines, values, words
from tensorprint.sources.text.words import Cells, quoted, refusal

_GLANCE = 400  # characters of a row that tell its delimiter


def delimiter_of(row: str) -> str | None:
    """None for any white space. Where a comma may be a decimal one, the other mark is the delimiter."""
    start = re.sub(r'"[^"]*"', "0", row[:_GLANCE]).strip()
    if re.search(r"[^\s;]\s*;[\s;]*[^\s;]", start):
        return ";"
    if "\t" in start and not re.search(r",\s|\s,", start):
        return (
            "\t"
            if all(len(each.split()) < 2 for each in start.split("\t")) or "," in start
            else None
        )
    return "," if "," in start or '"' in row else None


def split(
    body: str, rows: list[str], delimiter: str | None, line: int
) -> tuple[Cells, tuple[int, int], Array | None]:
    """The numbers of `rows`, whose text is `body`; their shape; and the floats, if they were plain."""
    given = body
    if '"' in body and delimiter:
        body, delimiter = _unquoted(rows, delimiter, line), "\t" if delimiter == "," else delimiter
    if "#" in body:
        body = "\n".join("" if lines.is_idle(row) else row for row in body.split("\n"))
    if delimiter == ",":
        _check_no_grouping(body, line)
    elif delimiter:
        body = _with_points(body, delimiter, line)
    if body is not given:
        rows = body.split("\n")
    floats = values.plain_table(rows, delimiter)
    shape = _shape(rows, delimiter, line) if floats is None else (len(floats), floats.shape[1])
    return Cells(body.replace(delimiter, " ") if delimiter else body, line), shape, floats


def _unquoted(rows: list[str], delimiter: str, line: int) -> str:
    """Commas become tabs, since quotes may have shielded decimal ones."""
    joint, plain = "\t" if delimiter == "," else delimiter, []
    for nth, row in enumerate(rows):
        try:
            reader = csv.reader([row], delimiter=delimiter, skipinitialspace=True, strict=True)
            plain.append(joint.join(next(reader)))
        except csv.Error:
            raise refusal(line + nth, "its quotes do not enclose whole cells") from None
    return "\n".join(plain)


def _check_no_grouping(body: str, line: int) -> None:
    if padded := re.search(r",0\d", body):
        raise refusal(
            line + body.count("\n", 0, padded.start()),
            f"the comma in {quoted(_around(body, padded.start()))} may be part of a number;"
            " write numbers with a decimal point, no grouping and no leading zeros",
        )


def _with_points(body: str, delimiter: str, line: int) -> str:
    """Semicolons go with decimal commas and tabs with either, so the other mark may group thousands."""
    has_comma, has_point = "," in body, "." in body
    doubtful = "." if delimiter == ";" else ","
    if doubtful in body:
        mark = re.escape(doubtful)
        # A mark that is not followed by just three digits, or that follows a zero, is a decimal one.
        decimal = rf"{mark}(?:(?!\d{{3}}(?![\deE]))|(?<=\d{{4}}.)|(?<!\d.)|(?<=0.)(?<!\d0.))"
        if (has_comma and has_point) or not re.search(decimal, body):
            at = body.index(doubtful)
            raise refusal(
                line + body.count("\n", 0, at),
                f"the {doubtful!r} in {quoted(_around(body, at))} may mark decimals or thousands;"
                " save it with commas between cells, decimal points and no grouping",
            )
    return body.replace(",", ".") if has_comma else body


def _around(body: str, at: int) -> str:
    before = re.split(r"[\s;]", body[max(0, at - 20) : at])[-1]
    return before + re.split(r"[\s;]", body[at : at + 20])[0]


def _shape(rows: list[str], delimiter: str | None, line: int) -> tuple[int, int]:
    """A column that is empty in every row is none, as after a trailing comma."""
    first: list[bool] = []
    height = 0
    for nth, row in enumerate(rows):
        cells = [each.strip() for each in row.split(delimiter)]
        while cells and not cells[-1]:
            cells.pop()
        filled = list(map(bool, cells))
        first, height = first or filled, height + bool(cells)
        is_parted = len(" ".join(cells).split()) != sum(filled)
        if not cells or (filled == first and not is_parted):
            continue
        for cell in filter(None, cells):
            if words.ELLIPSIS.search(cell):
                raise words.elided(line + nth)
            if not re.fullmatch(words.NUMBER, cell):
                raise refusal(
                    line + nth, f"{quoted(cell)} is not a number, and stands among rows of them"
                )
        if not (all(filled) and all(first)):
            is_first_short = sum(first) < sum(filled)
            raise refusal(
                line if is_first_short else line + nth, "a cell is empty; write nan for no value"
            )
        raise refusal(
            line + nth,
            f"the rows are ragged: this one has {len(cells)} numbers, and line {line} has {len(first)}",
        )
    return height, sum(first)
