"""The lines that head `show`'s view of a tensor: what it is, its figures, and what is odd."""

from __future__ import annotations

from collections.abc import Iterator

from tensorprint import nditer
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.cells import CellFormat
from tensorprint.formatting.styles import Line, Span
from tensorprint.formatting.window import slice_text
from tensorprint.reports.show.summaries import byte_size, sparkline, statistic_texts
from tensorprint.sources.base import Absent
from tensorprint.summary.inspection import Inspection
from tensorprint.summary.structure import BoundingBox
from tensorprint.summary.tensor_stats import TensorStats


def heading(
    name: str | None, seen: Inspection, axes: Axes | None, config: TensorPrintConfig
) -> list[Line]:
    source, profile = seen.source, seen.profile
    shape = text.shape_text(source) if axes is None else axes.spelled(source.shape)
    traits = [source.device, source.storage, "requires_grad" * source.requires_grad]
    title = [
        *label(name),
        Span(text.escaped(source.dtype_name if not source.dtype.names else "record") + shape),
    ]
    title += [Span(text.escaped(f"  {trait}"), "faint") for trait in traits if trait]
    if isinstance(source, Absent):
        return [title, [Span(text.escaped(f"  (no values: {source.reason})"), "faint")]]
    if seen.is_too_large:
        return [title, [Span(f"  {not_read(source.nbytes)}", "faint")]]
    if profile is None or axes is None or source.size == 1:
        return [title]
    if not source.size:
        return [[*title, Span("  (empty)", "faint")]]
    lines = [
        _figures(profile, config),
        *_faults(seen, axes, config),
        [Span("; ".join(_notes(seen, axes)))],
    ]
    return [title, *([Span("  "), *line] for line in lines if line and line[0].text)]


def label(name: str | None) -> Line:
    return [] if name is None else [Span(text.escaped(name), "heading"), Span(": ")]


def not_read(size: int) -> str:
    return (
        f"lazy and large ({byte_size(size)}), so not read whole; tp.print_summary gives statistics"
    )


def _figures(profile: TensorStats, config: TensorPrintConfig) -> Line:
    counts = {"zeros": profile.zeros, "masked": profile.masked}
    if profile.dtype == "bool":
        true = profile.size - profile.zeros - profile.masked
        fields = [
            f"True {text.count(true, config.thousands_sep)} ({text.percent(true, profile.size)})"
        ]
        del counts["zeros"]
    elif _is_uniform(profile) and profile.min is not None:
        return []
    else:
        fields = [f"{name} {value}" for name, value in statistic_texts(profile, config).items()]
        fields += [sparkline(profile.histogram)] * (profile.min != profile.max)
    fields += [f"{name} {text.count(n, config.thousands_sep)}" for name, n in counts.items() if n]
    return [Span("  ".join(fields))]


def _is_uniform(profile: TensorStats) -> bool:
    is_whole = not (profile.nans or profile.infs or profile.masked)
    return is_whole and profile.min == profile.max and not profile.std


def _faults(seen: Inspection, axes: Axes, config: TensorPrintConfig) -> Iterator[Line]:
    for kind, spots in seen.notes.spots.items():
        if kind == "nonzero":
            continue
        is_meant = kind == "-inf" and seen.notes.is_mask
        words = f"{kind} {text.count(spots.total, config.thousands_sep)}"
        runs = [
            low if low == high else slice_text(range(low, high + 1), length)
            for low, high, length in zip(spots.low, spots.high, axes.shape, strict=True)
        ]
        is_spread = spots.box_size == seen.source.size
        side = {(False, False, True): "above", (True, False, False): "below"}.get(spots.sides)  # type: ignore[arg-type]
        if spots.total == seen.source.size:
            where = ": every element"
        elif spots.total == 1:
            where = f", at {axes.spelled(runs)}"
        elif is_meant and side:
            where = f", all {side} the diagonal"
        else:
            where = ", throughout" if is_spread else f", all in {axes.spelled(runs)}"
            where += f", first at {text.bracketed(spots.first)}" * (
                spots.total < spots.box_size and not is_meant
            )
        yield [
            Span(words, "plain" if is_meant else "bad"),
            Span(where + ", like a mask" * is_meant),
        ]


def _notes(seen: Inspection, axes: Axes) -> Iterator[str]:
    source, profile, shape = seen.source, seen.profile, axes.shape
    assert profile is not None
    if _is_uniform(profile) and profile.min is not None and profile.dtype != "bool":
        first = source.read(tuple(slice(0, 1) for _ in shape)).reshape(1)
        yield f"all {'zeros' if profile.zeros else exact_text(first)}"
    if seen.notes.constant_axes and profile.nans + profile.infs < profile.size:
        yield f"constant along {' and '.join(map(axes.label, seen.notes.constant_axes))}"
    filled = BoundingBox() if seen.notes.is_mask else seen.notes.spots.get("nonzero", BoundingBox())
    shapes = {
        (False, True): "upper triangular",
        (True, False): "lower triangular",
        (False, False): "diagonal",
    }
    if form := shapes.get(filled.sides[::2]):  # type: ignore[arg-type]
        yield "strictly " * (not filled.sides[1]) + form
    for axis, high in enumerate(() if form and not filled.sides[1] else filled.high):
        if ((count := shape[axis] - 1 - high) and len(shape) > 1) or count > 1:
            noun = {
                len(shape) - 1: "column" if len(shape) > 1 else "element",
                len(shape) - 2: "row",
            }.get(axis)
            run = f"{high + 1}:{shape[axis]}" if count > 1 else high + 1
            what = axes.label(axis) + " at" * (not axes.names[axis])
            what = noun + "s" * (count > 1) if noun and not axes.names[axis] else what
            yield f"trailing {'False' if profile.dtype == 'bool' else 'zeros'} in {what} {run}"
    steps = zip(source.strides or (), nditer.row_major_strides(shape), shape, strict=False)
    if any(step != dense and length > 1 for step, dense, length in steps):
        yield f"not contiguous (strides {text.bracketed(source.strides or ())})"


def exact_text(value: Array) -> str:
    """Of one element, with all its digits."""
    return CellFormat(TensorPrintConfig(float_format="shortest"), lambda: [value]).texts(value)[0]
