"""One line for a tensor, and an aligned table for many."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.cells import complex_text
from tensorprint.formatting.styles import Line, Span, aligned, line_width
from tensorprint.sources.base import Absent, Source
from tensorprint.summary.tensor_stats import TensorStats

_BARS = "▁▂▃▄▅▆▇█"
_STATISTICS = ("min", "max", "mean", "std")
_MAX_DIGITS = 21
_DISPENSABLE = ("zeros", "histogram", "size", "mean", "std")


def number_text(value: Any, digits: int = 3) -> str:
    if isinstance(value, complex):
        return complex_text(number_text(value.real, digits), number_text(value.imag, digits))
    return numbers.significant(value, digits)


def sparkline(histogram: tuple[int, ...]) -> str:
    """Only an empty bin is blank, so an outlier shows."""
    tallest = max(histogram, default=0)
    return "".join(_BARS[math.ceil(n * len(_BARS) / tallest) - 1] if n else " " for n in histogram)


def statistic_texts(profile: TensorStats, config: TensorPrintConfig) -> dict[str, str]:
    """The statistics that it has, with enough digits that min and max read differently."""
    least = digits = max(config.float_precision, 1)
    while digits < _MAX_DIGITS and profile.min != profile.max:
        if number_text(profile.min, digits) != number_text(profile.max, digits):
            break
        digits += 1
    places = {"min": digits, "max": digits, "mean": digits, "std": least}
    if digits > least and isinstance(profile.mean, float):  # It lies between two that are close.
        places["mean"] += 1
    values = {name: getattr(profile, name) for name in _STATISTICS}
    return {
        name: number_text(value, places[name])
        for name, value in values.items()
        if value is not None
    }


def type_text(dtype: str, shape: str, device: str | None) -> str:
    return text.escaped(f"{dtype}{shape}" + (f" {device}" if device not in (None, "cpu") else ""))


def summary_fields(profile: TensorStats, config: TensorPrintConfig) -> list[Span]:
    """What follows the type on a tensor's line."""
    fields = [Span(f"{name} {value}") for name, value in statistic_texts(profile, config).items()]
    if profile.histogram and profile.min != profile.max:
        fields.append(Span(sparkline(profile.histogram)))
    if profile.zeros:
        zeros = text.count(profile.zeros, config.thousands_sep)
        fields.append(Span("all zeros" if profile.zeros == profile.size else f"zeros {zeros}"))
    if not profile.size:
        fields.append(Span("(empty)"))
    return [*fields, *([oddities] if (oddities := _oddities(profile, config)).text else [])]


def summary_line(
    name: str | None, summary: TensorStats | Absent, config: TensorPrintConfig
) -> Line:
    line = [] if name is None else [Span(text.escaped(name), "heading"), Span(": ")]
    if isinstance(summary, Absent):
        described = type_text(summary.dtype_name, text.shape_text(summary), summary.device)
        return [*line, Span(f"{described}  "), _no_values(summary)]
    line.append(Span(type_text(summary.dtype, text.bracketed(summary.shape), summary.device)))
    return [
        *line,
        *(span for field in summary_fields(summary, config) for span in (Span("  "), field)),
    ]


def tensor_table(
    sources: Mapping[str, Source],
    profiles: Mapping[str, TensorStats] | None,
    config: TensorPrintConfig,
    *,
    sizes: bool,
    texts: Mapping[str, str] = {},
    shown: Sequence[str | int] | None = None,
    masks: Collection[str] = (),
) -> list[Line]:
    """A row for each tensor; with `profiles`, its statistics too. A "!" marks NaN and inf, but for `masks`.

    `texts` stand in place of statistics, or are leaves of their own. To fit one screen, `shown` has
    the names to list, and between them the counts of those left out.
    """
    titles = [
        "",
        "name",
        "dtype",
        "shape",
        "device" * any(s.device for s in sources.values()),
        "size" * sizes,
    ]
    if profiles is not None:
        titles += [*_STATISTICS, "histogram", "zeros"]
    rows = [[Span(title, "faint") for title in [*titles, ""]]]
    broken = [
        name
        for name, each in (profiles or {}).items()
        if (each.nans or each.infs) and name not in masks
    ]
    for name in sources if shown is None else shown:
        if isinstance(name, int):
            rows.append(
                [Span(""), Span(f"({text.count(name)} more; row_limit=None lists all)", "faint")]
            )
            continue
        title = (
            text.escaped(name)
            if shown is None
            else text.shortened(text.escaped(name), (config.line_width or 100) // 2 - 4)
        )
        if (source := sources.get(name)) is None:
            rows.append([Span(""), Span(title), Span(texts[name])])
            continue
        profile, is_broken = (profiles or {}).get(name), name in broken
        stored = f" ({source.storage})" if source.storage and sizes else ""
        row = [
            Span("!" * is_broken, "bad"),
            Span(title, "bad" if is_broken else "plain"),
            Span(text.escaped(source.dtype_name + stored)),
            Span(text.shape_text(source)),
            Span((source.device or "cpu") if titles[4] else ""),
            Span(byte_size(source.nbytes) if sizes else ""),
        ]
        if isinstance(source, Absent):
            row.append(_no_values(source))
        elif name in texts:
            row.append(Span(texts[name]))
        elif profile is not None:
            figures = statistic_texts(profile, config)
            row += [Span(figures.get(statistic, "-")) for statistic in _STATISTICS]
            row.append(Span(sparkline(profile.histogram) if profile.min != profile.max else ""))
            row.append(Span(text.percent(profile.zeros, profile.size) if profile.zeros else ""))
            row.append(
                _oddities(profile, config) if name not in masks else Span("-inf, like a mask")
            )
        else:
            row.append(Span(""))
        rows.append(row)
    alignment = "<<<<<>" + (">>>><>" if profiles is not None else "") + "<"
    return [
        *_fitted(rows, alignment, config.line_width, shown is not None),
        _totals(sources, broken, config),
    ]


def _fitted(
    rows: list[list[Span]], alignment: str, width: int | None, every_row: bool
) -> list[Line]:
    """The table, without its least telling columns if it is too wide. Names stay whole."""
    lines, titles = aligned(rows, alignment), [cell.text for cell in rows[0]]
    for title in (each for each in _DISPENSABLE if each in titles):
        counted = [line for line, row in zip(lines, rows, strict=True) if len(row) == len(titles)]
        if width is None or max(map(line_width, counted if every_row else lines[:1])) <= width:
            break
        for row in (row for row in rows if len(row) == len(titles)):
            row[titles.index(title)] = Span("")
        lines = aligned(rows, alignment)
    return lines


def byte_size(size: int) -> str:
    for power, unit in enumerate(("B", "kB", "MB", "GB", "TB")):
        if size < 999.5 * 1000**power:
            return f"{size / 1000**power:.3g} {unit}"
    return f"{size / 1000**5:.0f} PB"


def _totals(sources: Mapping[str, Source], broken: list[str], config: TensorPrintConfig) -> Line:
    separator = config.thousands_sep
    elements = text.counted(sum(source.size for source in sources.values()), "element", separator)
    size = byte_size(sum(source.nbytes for source in sources.values()))
    line = [Span(f"{text.counted(len(sources), 'tensor', separator)}, {elements}, {size}")]
    if broken:
        where = (
            text.escaped(broken[0])
            if len(broken) == 1
            else f"{len(broken)} tensors, first in {text.escaped(broken[0])}"
        )
        line += [Span("; "), Span(f"NaN or inf in {where}", "bad")]
    return line


def _no_values(source: Absent) -> Span:
    return Span(text.escaped(f"(no values: {source.reason})"), "faint")


def _oddities(profile: TensorStats, config: TensorPrintConfig) -> Span:
    counts = {"masked": profile.masked, "nan": profile.nans, "inf": profile.infs}
    words = "  ".join(
        f"{name} {text.count(n, config.thousands_sep)}" for name, n in counts.items() if n
    )
    if profile.first_nonfinite is None:
        return Span(words)
    return Span(f"{words} (first at {text.bracketed(profile.first_nonfinite)})", "bad")
