"""The report of a check of tensors against specs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorprint.errors import did_you_mean
from tensorprint.formatting import text
from tensorprint.formatting.styles import Line, Span, aligned
from tensorprint.nditer import Shape

Typed = tuple[str, Shape]  # a dtype's name, and a shape


class SpecRow(NamedTuple):
    name: str
    given: Typed | None
    wanted: Typed | None

    @property
    def is_faulty(self) -> bool:
        return self.wanted is not None and self.given != self.wanted


def report(rows: Sequence[SpecRow]) -> list[Line]:
    failures = sum(row.is_faulty for row in rows)
    total = text.counted(sum(row.wanted is not None for row in rows), "wanted tensor")
    headline = f"Specs match: {total} given"
    if failures:
        headline = f"Specs differ: {failures} of {total} {'is' if failures == 1 else 'are'} missing or wrong"
    cells = [("name", "given", "wanted", "status")]
    cells += [(row.name, _typed(row.given), _typed(row.wanted), _status(row, rows)) for row in rows]
    table = [[Span("  " + text.escaped(name)), *map(Span, rest)] for name, *rest in cells]
    return [[Span(headline)], *aligned(table, "<<<<")]


def faults(rows: Sequence[SpecRow]) -> str:
    """In one line."""
    faulty = (row for row in rows if row.is_faulty)
    return "; ".join(
        f"{row.name!r} should be {_typed(row.wanted)} ({_status(row, rows)})" for row in faulty
    )


def _status(row: SpecRow, rows: Sequence[SpecRow]) -> str:
    if row.wanted is None:
        return "unused"
    if row.given is None:
        return "missing" + did_you_mean(
            row.name, (each.name for each in rows if each.wanted is None)
        )
    pairs = zip(("dtype", "shape"), row.given, row.wanted, strict=True)
    wrong = [field for field, given, wanted in pairs if given != wanted]
    return f"wrong {' and '.join(wrong)}" if wrong else "ok"


def _typed(typed: Typed | None) -> str:
    return "-" if typed is None else text.escaped(f"{typed[0]}{list(typed[1])}")
