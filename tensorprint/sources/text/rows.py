"""Finding the one run of rows among a text's titles, headers and log lines."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from tensorprint.dtypes import Array
from tensorprint.errors import BadValueError
from tensorprint.sources.text import fields, lines, nesting, prefixes, words
from tensorprint.sources.text.words import Found, quoted, refusal

_FRACTION = re.compile(r"(?<![\w.])\d+\.\d+(?![\d.])")
_FEW_REMARKS = 16  # Any log may give so many timings and settings.


class _End(NamedTuple):
    place: int
    label: str


def table(text: str) -> tuple[Found, Array | None]:
    """As in `np.loadtxt`, one row or one column has one axis. With the floats, if they were plain."""
    if "j" in text:
        text = nesting.without_parentheses(text)
    every = text.split("\n")
    if text.startswith("#") and all(each.startswith("#") or not each for each in every):
        every = [each[1:] for each in every]  # a simulator's transcript
        text = "\n".join(every)
    first, last = _end(every, range(len(every))), _end(every, range(len(every) - 1, -1, -1))
    if first is None or last is None:
        _check_others(every, range(len(every)), "", None, None)
        raise BadValueError(
            "the text holds no tensor: neither a bracketed list nor rows of numbers"
        )
    rows = every[first.place : last.place + 1]
    if first.label or last.label:
        rows = _unlabelled(rows, first)
        body = "\n".join(rows)
    else:
        start = sum(map(len, every[: first.place])) + first.place
        after = every[last.place + 1 :]
        body = text[start : len(text) - sum(map(len, after)) - len(after)]
    delimiter = fields.delimiter_of(rows[0])
    cells, shape, floats = fields.split(body, rows, delimiter, first.place + 1)
    above, below = range(first.place - 1, -1, -1), range(last.place + 1, len(every))
    for side in (above, below):
        _check_others(every, side, first.label, delimiter, shape[1])
    if delimiter is not None:
        _check_header(every[first.place - 1] if first.place else "", rows, delimiter, first.place)
        _check_footer(every[last.place + 1 : last.place + 2], delimiter, shape[1], last.place + 2)
    found = Found(cells, tuple(length for length in shape if length != 1), "")
    check_outnumbered("\n".join(every[: first.place] + every[last.place + 1 :]), found)
    return found, floats


def check_none(text: str, line: int, tensor_line: int) -> None:
    """Of the text around a tensor of another form."""
    every = text.split("\n")
    if stray := _end(every, range(len(every))):
        raise words.several(tensor_line, line + stray.place)


def check_outnumbered(others: str, found: Found) -> None:
    """If most of a text's values lie in its other lines, the tensor is not what it is about."""
    count = len(_FRACTION.findall(re.sub(prefixes.TIME, "", others)))
    if count > max(math.prod(found.shape), _FEW_REMARKS):
        raise refusal(
            found.cells.line,
            f"a tensor starts here, but {count} fractions in other lines would be left out;"
            " keep only the lines that are meant",
        )


def _end(every: list[str], places: range) -> _End | None:
    """The first row. One number after words of its own, as in "seed: 42", is a remark."""
    for place in places:
        if row := lines.row_of(every[place]):
            is_remark = row.is_single and bool(row.label)
            neighbour = place + places.step
            if is_remark and neighbour in places and (other := lines.row_of(every[neighbour])):
                is_remark = not re.fullmatch(_label_pattern(row.label), other.label)
            if not is_remark:
                return _End(place, row.label)
    return None


def _label_pattern(label: str) -> str:
    if (index := lines.INDEX.search(label)) is None:
        return prefixes.pattern_of(label)
    return rf"{prefixes.pattern_of(label[: index.start()].rstrip())} *(\d+){re.escape(index[2])}"


def _unlabelled(rows: list[str], first: _End) -> list[str]:
    line = first.place + 1
    if not first.label:
        raise words.several(line, line + len(rows) - 1)
    pattern, kept, indices = re.compile(_label_pattern(first.label), re.ASCII), [], []
    for nth, row in enumerate(rows):
        if match := pattern.match(row):
            kept.append(row[match.end() :].lstrip())
            indices += [(int(index[-18:]), line + nth) for index in match.groups()]
        elif lines.is_idle(prefixes.stripped(f"\n{row}", first.label)):
            kept.append("")
        elif (plain := lines.row_of(row)) and not plain.label:
            raise refusal(
                line, f"{quoted(first.label)} is not a number, nor a prefix of line {line + nth}"
            )
        else:
            raise refusal(
                line + nth,
                f"it lacks the prefix {quoted(first.label)} of line {line}, so there may be several"
                " tensors; keep the lines of one",
            )
    if len({index for index, _ in indices}) > 1:
        for nth, (index, place) in enumerate(indices):
            if index != min(indices[0][0], 1) + nth:
                raise refusal(
                    place, f"row {index} is not the next in order, so some may be missing"
                )
    return kept


def _check_others(
    every: list[str], places: Iterable[int], label: str, delimiter: str | None, width: int | None
) -> None:
    """A damaged first or last row must not pass for a header or a remark."""
    for place in places:
        other = prefixes.stripped(f"\n{every[place]}", label)[1:]
        if lines.is_idle(other) or lines.DESCRIBES.search(re.sub(r"[\d\s,]*$", "", other[:200])):
            continue
        is_remark = (row := lines.row_of(other)) is not None and row.label
        if (is_remark and width == 1 and not label) or (
            not is_remark and lines.is_damaged_row(other, delimiter, width)
        ):
            found = re.findall(r'[^\s,;"]+', other)
            word = next((each for each in found if not re.fullmatch(words.NUMBER, each)), other)
            if words.ELLIPSIS.search(word):
                raise words.elided(place + 1)
            raise refusal(
                place + 1,
                f"{quoted(word)} is not a number, yet the line looks like a row; if it is a title or"
                " a remark, put # before it",
            )
        width = None  # Only the nearest line could continue the rows.


def _check_footer(following: list[str], delimiter: str, width: int, line: int) -> None:
    for cells in (each.split(delimiter) for each in following if not lines.is_idle(each)):
        if len(cells) == width > 1 and all(cells):
            raise refusal(
                line, f"{quoted(cells[0])} is not a number, and its line continues the rows"
            )


def _check_header(header: str, rows: list[str], delimiter: str, line: int) -> None:
    """pandas writes an index and column numbers, which look like values."""
    names, first = header.split(delimiter), rows[0].split(delimiter)
    if len(names) == len(first) > 1 and not names[0].strip('"') and all(names[1:]) and first[0]:
        raise refusal(
            line, "the first column has no heading, so it may be an index; drop it, or give it one"
        )
    if len(names) == len(first):
        for name, cell in zip(names, first, strict=True):
            if all(names) and not cell.strip():
                raise refusal(line, f"the column {quoted(name)} is empty; write nan for no value")
    are_numbered = len(first) > 1 and all(each == str(n) for n, each in enumerate(first))
    if are_numbered and len(rows) > 1 and not header and rows[1].count(".") == len(first):
        raise refusal(
            line + 1,
            "these may be values or the numbers of the columns; drop the line, or add a header",
        )
