"""Roles that layout speaks in, and the terminal's looks for them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import IO, Literal, NamedTuple, TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.text import display_width, left_aligned, right_aligned

Role: TypeAlias = Literal["plain", "nan", "inf", "zero", "faint", "heading", "bad", "good", "cause"]

_ANSI = {
    "nan": "1;31", "inf": "1;35", "zero": "2", "faint": "2",
    "heading": "1", "bad": "1;31", "good": "32", "cause": "1;33",
}  # fmt: skip
# xterm colours from the most negative to the most positive. Each sets its own text colour, so
# it reads in light and dark terminals alike.
_SHADES = (25, 32, 75, 153, 255, 223, 215, 202, 160)
SHADE_STEPS = len(_SHADES) // 2


class Span(NamedTuple):
    text: str
    role: Role = "plain"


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


def paint(text: str, role: Role) -> str:
    return f"\x1b[{_ANSI[role]}m{text}\x1b[0m" if role != "plain" and text else text


def shade(text: str, level: int) -> str:
    """`text` on the background for a level of -SHADE_STEPS to SHADE_STEPS."""
    foreground = 231 if abs(level) == SHADE_STEPS else 16
    return f"\x1b[38;5;{foreground};48;5;{_SHADES[level + SHADE_STEPS]}m{text}\x1b[0m"


def to_text(lines: Iterable[Line], color: bool) -> str:
    return "\n".join(
        "".join(paint(*span) if color else span.text for span in line) for line in lines
    )


def line_width(line: Line) -> int:
    return sum(display_width(span.text) for span in line)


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


def stripped(line: Line) -> Line:
    """`line` without the blanks at its end."""
    kept = list(line)
    while kept and not kept[-1].text.strip():
        kept.pop()
    return [*kept[:-1], Span(kept[-1].text.rstrip(), kept[-1].role)] if kept else []
