"""Finding the one block of rows of numbers among a text's titles, headers and log lines."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from tensorprint.dtypes import Array
from tensorprint.errors import BadValueError
from tensorprint.sources.text import delimiters, lines, nesting, prefixes, tokens
from tensorprint.sources.text.tokens import ParseError, TensorText, quote

_FRACTION = re.compile(r"(?<![\w.])\d+\.\d+(?![\d.])")
_MAX_LEFT_OUT = 16  # Any log may hold this many timings and settings besides its tensor.


class _EdgeRow(NamedTuple):
    """The first or the last row of numbers in a text."""

    offset: int  # in lines, from 0
    label: str


def parse_rows(text: str) -> tuple[TensorText, Array | None]:
    """Parse rows of numbers. As in `np.loadtxt`, a single row or column gives a 1-D tensor.

    Also return the values as floats, if all are plain decimal numbers.
    """
    if "j" in text:
        text = nesting.strip_complex_parentheses(text)
    all_lines = text.split("\n")
    if text.startswith("#") and all(line.startswith("#") or not line for line in all_lines):
        all_lines = [line[1:] for line in all_lines]  # A simulator's transcript marks every line.
        text = "\n".join(all_lines)
    offsets = range(len(all_lines))
    first, last = _find_first_row(all_lines, offsets), _find_first_row(all_lines, offsets[::-1])
    if first is None or last is None:
        _check_no_damaged_rows(all_lines, offsets, "", None, None)
        raise BadValueError(
            "the text holds no tensor: neither a bracketed list nor rows of numbers"
        )
    start, stop = first.offset, last.offset + 1
    above, rows, below = all_lines[:start], all_lines[start:stop], all_lines[stop:]
    if first.label or last.label:
        rows = _strip_labels(rows, first)
        body = "\n".join(rows)
    else:  # Slicing the text is quicker than joining its many rows.
        body = text[_length_of(above) : len(text) - _length_of(below)]
    delimiter = delimiters.detect_delimiter(rows[0])
    cells, shape, floats = delimiters.split_rows(body, rows, delimiter, start + 1)
    for outwards in (offsets[:start][::-1], offsets[stop:]):
        _check_no_damaged_rows(all_lines, outwards, first.label, delimiter, shape[1])
    if delimiter is not None:
        _check_header(above[-1] if above else "", rows, delimiter, start)
        _check_footer(below[0] if below else "", delimiter, shape[1], stop + 1)
    tensor = TensorText(cells, tuple(length for length in shape if length != 1), "")
    check_few_left_out("\n".join(above + below), tensor)
    return tensor, floats


def _length_of(text_lines: list[str]) -> int:
    """Return the number of characters in some lines, with a line break for each."""
    return sum(map(len, text_lines)) + len(text_lines)


def check_no_rows(text: str, line: int, tensor_line: int) -> None:
    """Raise an error if the text around a bracketed tensor holds rows of numbers too."""
    all_lines = text.split("\n")
    if row := _find_first_row(all_lines, range(len(all_lines))):
        raise tokens.several_tensors_error(tensor_line, line + row.offset)


def check_few_left_out(others: str, tensor: TensorText) -> None:
    """Raise an error if the other lines of a text hold more values than its tensor does."""
    count = len(_FRACTION.findall(re.sub(prefixes.TIME, "", others)))
    if count > max(math.prod(tensor.shape), _MAX_LEFT_OUT):
        raise ParseError(
            tensor.cells.line,
            f"a tensor starts here, but {count} fractions in other lines would be left out;"
            " keep only the lines that are meant",
        )


def _find_first_row(all_lines: list[str], offsets: range) -> _EdgeRow | None:
    """Return the first row among the lines at `offsets`, which may run backwards.

    One number after a label, as in "seed: 42", is a remark, unless the next line has that label too.
    """
    for offset in offsets:
        if row := lines.parse_row(all_lines[offset]):
            is_remark = row.is_single and bool(row.label)
            following = offset + offsets.step
            if (
                is_remark
                and following in offsets
                and (other := lines.parse_row(all_lines[following]))
            ):
                is_remark = not re.fullmatch(_label_pattern(row.label), other.label)
            if not is_remark:
                return _EdgeRow(offset, row.label)
    return None


def _label_pattern(label: str) -> str:
    """Return a regular expression for `label` on any row. It captures the row's index, if any."""
    if (index := lines.INDEX.search(label)) is None:
        return prefixes.to_pattern(label)
    return rf"{prefixes.to_pattern(label[: index.start()].rstrip())} *(\d+){re.escape(index[2])}"


def _strip_labels(rows: list[str], first: _EdgeRow) -> list[str]:
    """Remove the first row's label from every row, and raise an error if a row lacks it."""
    first_line = first.offset + 1
    if not first.label:
        raise tokens.several_tensors_error(first_line, first_line + len(rows) - 1)
    pattern = re.compile(_label_pattern(first.label), re.ASCII)
    stripped = []
    indices = []  # the index in each row's label, with its line
    for line, row in enumerate(rows, first_line):
        if match := pattern.match(row):
            stripped.append(row[match.end() :].lstrip())
            # `int` refuses thousands of digits, and no real index has more than 18.
            indices += [(int(index[-18:]), line) for index in match.groups()]
        elif lines.is_blank(prefixes.strip_prefixes(f"\n{row}", first.label)):
            stripped.append("")
        elif (parsed := lines.parse_row(row)) and not parsed.label:
            raise ParseError(
                first_line, f"{quote(first.label)} is not a number, nor a prefix of line {line}"
            )
        else:
            raise ParseError(
                line,
                f"it lacks the prefix {quote(first.label)} of line {first_line}, so there may be"
                " several tensors; keep the lines of one",
            )
    _check_consecutive(indices)
    return stripped


def _check_consecutive(indices: list[tuple[int, int]]) -> None:
    """Check that the indices in the rows' labels are all equal, or count up from 0 or 1."""
    if len({index for index, _ in indices}) > 1:
        for expected, (index, line) in enumerate(indices, min(indices[0][0], 1)):
            if index != expected:
                raise ParseError(
                    line, f"row {index} is not the next in order, so some may be missing"
                )


def _check_no_damaged_rows(
    all_lines: list[str],
    offsets: Iterable[int],
    label: str,
    delimiter: str | None,
    width: int | None,
) -> None:
    """Raise an error if a line outside the rows looks like a damaged row, and not like a remark.

    `offsets` lead away from the rows, which have the prefix `label` and `width` numbers each.
    """
    for offset in offsets:
        text = prefixes.strip_prefixes(f"\n{all_lines[offset]}", label)[1:]
        if lines.is_blank(text) or lines.SHAPE_LABEL.search(re.sub(r"[\d\s,]*$", "", text[:200])):
            continue
        row = lines.parse_row(text)
        if row is not None and row.label:
            # Beside a plain column, a labelled number may be the column's first or last value.
            is_suspect = width == 1 and not label
        else:
            is_suspect = lines.is_damaged_row(text, delimiter, width)
        if is_suspect:
            words = re.findall(r'[^\s,;"]+', text)
            word = next((word for word in words if not re.fullmatch(tokens.NUMBER, word)), text)
            if tokens.ELLIPSIS.search(word):
                raise tokens.elision_error(offset + 1)
            raise ParseError(
                offset + 1,
                f"{quote(word)} is not a number, yet the line looks like a row; if it is a title or"
                " a remark, put # before it",
            )
        width = None  # Only the nearest line could continue the rows.


def _check_footer(footer: str, delimiter: str, width: int, line: int) -> None:
    """Raise an error if the line after the rows has as many cells as they do."""
    cells = footer.split(delimiter)
    if not lines.is_blank(footer) and len(cells) == width > 1 and all(cells):
        raise ParseError(
            line, f"{quote(cells[0])} is not a number, and its line continues the rows"
        )


def _check_header(header: str, rows: list[str], delimiter: str, line: int) -> None:
    """Raise an error if the rows may include the index or the column numbers that pandas writes."""
    names, first = header.split(delimiter), rows[0].split(delimiter)
    if len(names) == len(first) > 1 and not names[0].strip('"') and all(names[1:]) and first[0]:
        raise ParseError(
            line, "the first column has no heading, so it may be an index; drop it, or give it one"
        )
    if len(names) == len(first):
        for name, cell in zip(names, first, strict=True):
            if all(names) and not cell.strip():
                raise ParseError(line, f"the column {quote(name)} is empty; write nan for no value")
    are_numbered = len(first) > 1 and all(cell == str(number) for number, cell in enumerate(first))
    if are_numbered and len(rows) > 1 and not header and rows[1].count(".") == len(first):
        raise ParseError(
            line + 1,
            "these may be values or the numbers of the columns; drop the line, or add a header",
        )
