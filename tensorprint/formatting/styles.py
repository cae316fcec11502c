"""Styled text: spans with a role, lines of spans, ways to lay those out, and their ANSI colours."""

from __future__ import annotations

import operator
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Literal, NamedTuple, TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.text import (
    FIRM_SPACE,
    align_left,
    align_right,
    display_width,
    shorten,
)

Role: TypeAlias = Literal[
    "plain",
    "nan",
    "inf",
    "zero",
    "faint",
    "heading",
    "bad",
    "good",
    "cause",
    "gap",
    "title",
    "rule",
]

_ANSI = {
    "nan": "1;31", "inf": "1;35", "zero": "2", "faint": "2", "rule": "2",
    "heading": "1", "bad": "1;31", "good": "32", "cause": "1;33",
}  # fmt: skip
# xterm colours from the most negative to the most positive. Each sets its own text colour, so
# it reads in light and dark terminals alike.
_SHADES = (25, 32, 75, 153, 255, 223, 215, 202, 160)
SHADE_STEPS = len(_SHADES) // 2
_NUMBER = re.compile(r"-?\d[\d.']*(?:e[-+]?\d+)?")


class Span(NamedTuple):
    """A run of text in one style. The writers of ANSI and HTML decide how each role looks."""

    text: str
    role: Role = "plain"  # A "gap" is the spacing in a table, and a "title" heads a slice of it.
    shade: int | None = None  # a heatmap's level, from -SHADE_STEPS to SHADE_STEPS
    # For a half-block character in a picture: the RGB of its upper and of its lower half.
    pixels: tuple[Sequence[int], Sequence[int]] | None = None


Line: TypeAlias = list[Span]


def wants_color(config: TensorPrintConfig, file: IO[str] | None) -> bool:
    """Return whether to colour the text that goes to `file`. None stands for a returned string."""
    if config.color != "auto":
        return config.color in (True, "always")
    if file is None or os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR", "") not in ("", "0"):
        return True
    return hasattr(file, "isatty") and file.isatty() and os.environ.get("TERM") != "dumb"


def paint_span(span: Span) -> str:
    """Return a span's text with its ANSI colour codes. No other function writes them."""
    look = _ANSI.get(span.role)
    if span.shade is not None:
        foreground = 231 if abs(span.shade) == SHADE_STEPS else 16
        look = f"38;5;{foreground};48;5;{_SHADES[span.shade + SHADE_STEPS]}"
    if span.pixels is not None:
        look = "38;2;{};{};{};48;2;{};{};{}".format(*span.pixels[0], *span.pixels[1])
    return f"\x1b[{look}m{span.text}\x1b[0m" if look and span.text else span.text


def write_spans(spans: Iterable[Span], color: bool) -> Iterator[str]:
    """Yield the text of each span, with ANSI colour if `color` is set."""
    return map(paint_span if color else operator.itemgetter(0), spans)


def to_text(lines: Iterable[Line], color: bool) -> str:
    """Join lines into one string with no final newline, with ANSI colour if `color` is set."""
    return "\n".join("".join(write_spans(line, color)) for line in lines)


def wrap_sentence(label: str, sentence: str, width: int, role: Role = "plain") -> list[Line]:
    """Return a label in the style `role`, then a sentence, wrapped to `width`.

    Words that are joined by FIRM_SPACE, the no-break space, are parted only if they are too long
    for one line.
    """
    lines = [label]
    for word in sentence.split(" "):
        parts = [word]
        if display_width(word) > width - 2:
            parts = textwrap.wrap(word.replace(FIRM_SPACE, " "), width - 2)
        for part in parts:
            if lines[-1] and display_width(lines[-1] + part) >= width:
                lines.append(" ")
            lines[-1] += f" {part}" if lines[-1] else part
    first, *rest = (line.replace(FIRM_SPACE, " ") for line in lines)
    return [[Span(label, role), Span(first[len(label) :])], *([Span(line)] for line in rest)]


def wrap_fields(
    fields: Iterable[Line], width: int, *, indent: str = "", hanging: str = "    ", gap: str = "  "
) -> list[Line]:
    """Join fields with `gap`, and start a new line before any field that would pass `width`.

    The first line starts with `indent` and the others with `hanging`. A field that is too long for
    a line of its own is broken between words.
    """
    lines: list[Line] = []
    used = 0
    room = max(width - max(len(indent), len(hanging)), 1)
    for field in fields:
        is_too_long = line_width(field) > (room if lines else width - len(indent))
        for nth, part in enumerate(_split_words(field, room) if is_too_long else [field]):
            separator, part_width = " " if nth else gap, line_width(part)
            if lines and used + len(separator) + part_width <= width:
                lines[-1] += [Span(separator), *part]
                used += len(separator) + part_width
            else:
                margin = hanging if lines else indent
                lines.append([Span(margin), *part] if margin else list(part))
                used = len(margin) + part_width
    return lines


def _split_words(line: Line, width: int) -> list[Line]:
    """Split a line at its spaces. Shorten each word that is over `width`, unless it is a number."""
    words: list[Line] = [[]]
    for span in line:
        for nth, piece in enumerate(span.text.split(" ")):
            if nth:
                words.append([])
            if piece:
                words[-1].append(span._replace(text=piece))
    for nth, word in enumerate(words):
        joined = "".join(span.text for span in word)
        if display_width(joined) > width and not _NUMBER.match(joined):
            words[nth] = [word[0]._replace(text=shorten(joined, width))]
    return [word for word in words if word]


def join_paragraphs(sections: Iterable[Sequence[Line]]) -> list[Line]:
    """Join the sections that are not empty, with a blank line between them."""
    return [line for section in sections if section for line in ([], *section)][1:]


def line_width(line: Line) -> int:
    """Return the number of terminal columns that a line takes."""
    return display_width("".join([span.text for span in line]))


def align_columns(rows: Sequence[Sequence[Span]], alignment: str, gap: str = "  ") -> list[Line]:
    """Lay rows out in columns, each aligned left ("<") or right (">"). Empty columns take no room.

    The last cell of a row with fewer cells runs on across the columns after it.
    """
    count = len(alignment)
    widths = [0] * count
    for row in rows:
        for column, cell in enumerate(row if len(row) == count else row[:-1]):
            widths[column] = max(widths[column], display_width(cell.text))
    lines = []
    for row in rows:
        line: Line = []
        for column, (cell, width, side) in enumerate(zip(row, widths, alignment, strict=False)):
            runs_on = len(row) < count and column == len(row) - 1
            if width or runs_on:
                align = align_right if side == ">" and not runs_on else align_left
                line += [Span(align(cell.text, width), cell.role), Span(gap)]
        lines.append(strip_line(line))
    return lines


def clip_line(line: Line, width: int) -> Line:
    """Return `line`, cut short with "..." if it would pass `width`. No number is cut in two."""
    if line_width(line) <= width:
        return line
    whole = "".join(span.text for span in line)
    room = max(width - 3, 0)
    length = room
    while display_width(whole[:length]) > room:
        length -= 1
    for number in _NUMBER.finditer(whole):
        if number.start() < length <= number.end():
            length = number.start()
    kept: Line = []
    for span in line:
        if length > 0:
            kept.append(span._replace(text=span.text[:length]))
        length -= len(span.text)
    return [*kept, Span("...", "faint")]


def strip_line(line: Line) -> Line:
    """Return `line` without the blanks at its end."""
    kept = list(line)
    while kept and not kept[-1].text.strip():
        kept.pop()
    return [*kept[:-1], Span(kept[-1].text.rstrip(), kept[-1].role)] if kept else []
