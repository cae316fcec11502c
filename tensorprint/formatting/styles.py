"""Roles that layout speaks in, and the terminal's looks for them."""

from __future__ import annotations

import operator
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Literal, NamedTuple, TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.text import FIRM_SPACE, display_width, left_aligned, right_aligned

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


class Span(NamedTuple):
    text: str
    role: Role = "plain"  # A "gap" is a table's ruling, and a "title" heads a slice of it.
    shade: int | None = None  # from -SHADE_STEPS to SHADE_STEPS
    # The RGB above and below, of a half block.
    pixels: tuple[Sequence[int], Sequence[int]] | None = None


Line: TypeAlias = list[Span]


def wants_color(config: TensorPrintConfig, file: IO[str] | None) -> bool:
    """Whether to colour what goes to `file`; None stands for a returned string."""
    if config.color != "auto":
        return config.color in (True, "always")
    if file is None or os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR", "") not in ("", "0"):
        return True
    return hasattr(file, "isatty") and file.isatty() and os.environ.get("TERM") != "dumb"


def painted(span: Span) -> str:
    """The one place where ANSI is written."""
    look = _ANSI.get(span.role)
    if span.shade is not None:
        foreground = 231 if abs(span.shade) == SHADE_STEPS else 16
        look = f"38;5;{foreground};48;5;{_SHADES[span.shade + SHADE_STEPS]}"
    if span.pixels is not None:
        look = "38;2;{};{};{};48;2;{};{};{}".format(*span.pixels[0], *span.pixels[1])
    return f"\x1b[{look}m{span.text}\x1b[0m" if look and span.text else span.text


def written(spans: Iterable[Span], color: bool) -> Iterator[str]:
    return map(painted if color else operator.itemgetter(0), spans)


def to_text(lines: Iterable[Line], color: bool) -> str:
    return "\n".join("".join(written(line, color)) for line in lines)


def folded(label: str, sentence: str, width: int, role: Role = "plain") -> list[Line]:
    """A sentence after a styled label, folded at spaces that are not firm, where those will do."""
    lines = [label]
    for word in sentence.split(" "):
        is_too_long = display_width(word) > width - 2
        for part in (
            textwrap.wrap(word.replace(FIRM_SPACE, " "), width - 2) if is_too_long else [word]
        ):
            if lines[-1] and display_width(lines[-1] + part) >= width:
                lines.append(" ")
            lines[-1] += f" {part}" if lines[-1] else part
    first, *rest = (line.replace(FIRM_SPACE, " ") for line in lines)
    return [[Span(label, role), Span(first[len(label) :])], *([Span(line)] for line in rest)]


def paragraphs(sections: Iterable[Sequence[Line]]) -> list[Line]:
    """The sections that are not empty, with a blank line between them."""
    return [line for section in sections if section for line in ([], *section)][1:]


def line_width(line: Line) -> int:
    return display_width("".join([span.text for span in line]))


def aligned(rows: Sequence[Sequence[Span]], alignment: str, gap: str = "  ") -> list[Line]:
    """Rows as columns, each "<" or ">" aligned. A row that stops short lets its last cell run on."""
    full = len(alignment)
    widths = [
        max(
            (display_width(row[i].text) for row in rows if len(row) == full or i < len(row) - 1),
            default=0,
        )
        for i in range(full)
    ]
    lines = []
    for row in rows:
        line: Line = []
        for position, (cell, width, side) in enumerate(zip(row, widths, alignment, strict=False)):
            runs_on = len(row) < full and position == len(row) - 1
            if width or runs_on:
                align = right_aligned if side == ">" and not runs_on else left_aligned
                line += [Span(align(cell.text, width), cell.role), Span(gap)]
        lines.append(stripped(line))
    return lines


def clipped(line: Line, width: int) -> Line:
    """`line`, ending in dots where it would pass `width`."""
    if line_width(line) <= width:
        return line
    kept: Line = []
    for span in line:
        room, part = width - 3 - line_width(kept), span.text
        while display_width(part := part[:room]) > room:
            part = part[:-1]
        kept.append(span._replace(text=part))
        if part != span.text:
            break
    return [*kept, Span("...", "faint")]


def stripped(line: Line) -> Line:
    """`line` without the blanks at its end."""
    kept = list(line)
    while kept and not kept[-1].text.strip():
        kept.pop()
    return [*kept[:-1], Span(kept[-1].text.rstrip(), kept[-1].role)] if kept else []
