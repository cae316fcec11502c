"""One tensor on one screen: its heading, then the cells or the picture that tell the most."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.cells import CellFormat, roles
from tensorprint.formatting.styles import Line, Span, aligned, clipped
from tensorprint.formatting.table import Ruling, Table, body_lines
from tensorprint.formatting.window import Window, read_at
from tensorprint.nditer import Shape
from tensorprint.reports.show import pictures
from tensorprint.reports.show.header import exact_text, heading
from tensorprint.sources.base import Absent, Source, split_mask
from tensorprint.summary.inspection import Inspection, channel_axis, image_levels

HEIGHT, WIDTH = 24, 100
_LIMITS = ("slice_limit", "row_limit", "col_limit")
_DEFAULTS = TensorPrintConfig()
_ROWS = 8  # of a matrix that does not fit: more would say no more
_WINDOW_ROWS = 5  # beside a picture
_LEAST_TABLE, _LEAST_PICTURE = 3, 8  # lines
_LEAST_CELL = 2  # columns, with its separator
_TOP_BLOCK = 2**20  # elements of a row that are ranked at a time


class ShowOptions(NamedTuple):
    """What the caller asked to see."""

    at: Any = None
    around: Any = None
    top: int | None = None
    given: Collection[str] = ()  # the options that were named in the call

    def sets(self, config: TensorPrintConfig, *names: str) -> bool:
        return any(n in self.given or getattr(config, n) != getattr(_DEFAULTS, n) for n in names)


def brief(
    name: str | None,
    seen: Inspection,
    config: TensorPrintConfig,
    choice: ShowOptions,
    height: int,
    color: bool,
) -> list[Line]:
    """`config.line_width` is set. Limits that the caller gave count for more than `height`."""
    source, width = seen.source, config.line_width or WIDTH
    axes = None if isinstance(source, Absent) else Axes.of(source.shape, config, source.dims)
    lines = [clipped(line, width) for line in heading(name, seen, axes, config)]
    if axes is None or not source.size:
        return lines
    is_limited, is_chosen = (
        choice.sets(config, *_LIMITS),
        (choice.at, choice.around) != (None, None),
    )
    room = height - len(lines)
    if (
        source.size == 1
        and not is_chosen
        and not choice.sets(config, "float_format", "float_precision")
    ):
        value = exact_text(source.read(nditer.whole(source.shape)).reshape(1))
        return [
            clipped(
                [
                    *lines[0],
                    Span(f"  {value}", "bad" if value.lstrip("-") in ("nan", "inf") else "plain"),
                ],
                width,
            )
        ]
    if room < _LEAST_TABLE and not is_limited:
        return lines[:height]
    channel = None if axes.plane or is_chosen or choice.top else channel_axis(source)
    if channel is not None:
        down, across = (axis for axis in range(len(axes.shape))[-3:] if axis != channel)
        axes, config = (
            axes._replace(plane=(down, across)),
            dataclasses.replace(config, plane=(down, across)),
        )
    extent = Window(source, config, choice.at, choice.around).extent
    if 0 in extent:
        return [*lines, [Span("  (empty)", "faint")]]
    fits = _lines_for(extent) <= room and extent[2] * _LEAST_CELL < width
    fault, picture = seen.notes.first_fault, list[Line]()
    if seen.profile is not None and not (
        is_chosen or is_limited or choice.top or seen.profile.masked
    ):
        if pictures.is_mask(source):
            return lines + [
                clipped(line, width) for line in pictures.mask(source, axes, room, width)
            ]
        is_drawn = (
            color and room >= _LEAST_PICTURE + _WINDOW_ROWS + 2 and seen.profile.min is not None
        )
        if is_drawn and channel is not None:
            spare = (_WINDOW_ROWS + 2) * (fault is not None)
            picture = pictures.image(
                source, axes, channel, image_levels(seen.profile), room - spare, width
            )
            if fault is None:
                return lines + [clipped(line, width) for line in picture]
        elif is_drawn and min(extent[1:]) > 2 * _LEAST_PICTURE and not fits:
            through = fault or (0,) * len(axes.shape)
            picture = pictures.heatmap(source, axes, through, room - _WINDOW_ROWS - 2, width)
    room -= len(picture)
    body = (
        _largest(source, config, choice, room)
        if choice.top
        else _cells(seen, config, choice, extent, room, color)
    )
    is_wide = choice.sets(config, "col_limit") and "line_width" not in choice.given
    return lines + [line if is_wide else clipped(line, width) for line in (*picture, *body)]


def _lines_for(extent: Shape) -> int:
    return 1 + extent[0] * (extent[1] + (extent[0] > 1))


def _limited(
    config: TensorPrintConfig, choice: ShowOptions, extent: Shape, room: int
) -> TensorPrintConfig:
    """The limits that the caller left open, set so that a table takes at most `room` lines."""
    slices, rows, columns = extent
    width = config.line_width or WIDTH
    if _lines_for(extent) > room:
        # Each slice has a title; one line is for the columns' numbers, and one for what is skipped.
        slices = min(
            slices, max((room - 2) // (rows + 1), 2 if room >= 2 * _WINDOW_ROWS + 2 else 1)
        )
        share = (room - 1 - (slices < extent[0])) // slices - (extent[0] > 1)
        rows = rows if rows <= share else max(min(share - 1, _ROWS), 1)
    limits = dict(zip(_LIMITS, (slices, rows, min(columns, width // _LEAST_CELL)), strict=True))
    changes: dict[str, Any] = {
        name: limit for name, limit in limits.items() if not choice.sets(config, name)
    }
    if choice.sets(config, "col_limit") and "line_width" not in choice.given:
        changes["line_width"] = None
    return dataclasses.replace(config, show_indices=True, **changes)


def _cells(
    seen: Inspection,
    config: TensorPrintConfig,
    choice: ShowOptions,
    extent: Shape,
    room: int,
    color: bool,
) -> list[Line]:
    source, (at, around) = seen.source, choice[:2]
    is_limited = choice.sets(config, *_LIMITS)
    if (
        extent[:2] == (1, 1)
        and at is around is None
        and not (is_limited or config.tile)
        and (lines := _wrapped(source, config, room))
    ):
        return lines
    spare = 0
    while True:
        own = _limited(config, choice, extent, room - spare)
        table = _table(seen, own, choice, at, around, choice.sets(config, "col_limit"))
        if table.remark is not None:
            return [[Span(f"  {table.remark}", "faint")]]
        if at is around is None and table.window.shape != extent and seen.notes.first_fault:
            around, extent = seen.notes.first_fault, (1, extent[1], extent[2])
            spare += 1
            continue
        lines = _tidied(table, color)
        if len(lines) <= room or is_limited or room - spare <= _LEAST_TABLE:
            return lines if is_limited else lines[:room]
        spare += len(lines) - room  # The rules between tiles take lines too.


def _table(
    seen: Inspection,
    config: TensorPrintConfig,
    choice: ShowOptions,
    at: Any,
    around: Any,
    keeps_columns: bool,
) -> Table:
    """With fewer decimals, where that alone lets every column of a small tensor fit."""
    source, profile = seen.source, seen.profile
    if profile is None or not isinstance(profile.min, float) or config.line_width is None:
        return Table(None, source, config, at, around, brief=True)
    digits = max(len(f"{end:.0f}") for end in (profile.min, profile.max))
    room, columns = config.line_width - 4, config.col_limit or 1
    precision = room // columns - digits - 2
    if not choice.sets(config, "float_precision", "float_format") and 3 > precision >= max(
        5 - digits, 0
    ):
        config = dataclasses.replace(config, float_precision=precision)
    elif columns * (digits + 2) > room and not keeps_columns:
        # It cannot be whole, so read no more columns than the widest number leaves room for.
        fitting = (room - len(config.row_skip_val) - 3) // (digits + config.float_precision + 2)
        config = dataclasses.replace(config, col_limit=max(fitting, 1))
    return Table(None, source, config, at, around, brief=True)


def _tidied(table: Table, color: bool) -> list[Line]:
    """The columns' numbers once, and short titles."""
    lines, numbered, window = list[Line](), False, table.window
    titles = map(window.slice_label, range(window.slices.size))
    is_label = not table.has_slice_headings
    for line in filter(None, body_lines(table, styled=color)):
        if line[0].role == "title":
            lines.append([Span(f"  {next(titles)}", "faint")])
        elif not (is_label and numbered):
            lines.append([Span("  "), *line] if line[0].role == "faint" else [Span(" "), *line])
            numbered = True
        is_label = line[0].role == "title"
    return lines


def _wrapped(source: Source, config: TensorPrintConfig, room: int) -> list[Line]:
    """A single row in as many lines as it needs, if they fit."""
    width, margin = config.line_width or WIDTH, len(str(source.size - 1))
    if source.size * _LEAST_CELL > room * width:
        return []
    values = source.read(nditer.whole(source.shape)).reshape(-1)
    form = CellFormat(config, lambda: [values])
    cells = list(map(Span, form.texts(values), roles(values)))
    step = (width - 2) // (form.width + len(config.row_field_sep))
    if len(cells) <= step:
        return [[Span(" "), *Ruling("", config.row_field_sep, 0, form.width).fields(cells)]]
    step = (width - 2 - margin) // (form.width + len(config.row_field_sep))
    step = step - step % 10 or step  # Round numbers make the indices easy to count from.
    ruling = Ruling("  ", config.row_field_sep, margin, form.width)
    if step < 1 or len(cells) > step * min(room, 2 * _ROWS):
        return []
    return [
        [*ruling.start(at), *ruling.fields(cells[at : at + step])]
        for at in range(0, len(cells), step)
    ]


def _largest(
    source: Source, config: TensorPrintConfig, choice: ShowOptions, room: int
) -> list[Line]:
    """Each shown row's largest values. NaN counts as the largest, as in torch.topk."""
    assert choice.top is not None
    if dtypes.info(source.dtype).kind in ("text", "complex"):
        return [
            [Span(f"  (top= needs real numbers, not {text.escaped(source.dtype_name)})", "faint")]
        ]
    extent = Window(source, config, choice.at, choice.around).extent
    if not choice.sets(config, "slice_limit", "row_limit"):
        slices = min(extent[0], max((room - 1) // extent[1], 2))
        config = dataclasses.replace(
            config, slice_limit=slices, row_limit=max((room - 1) // slices, 1)
        )
    window, rows = Window(source, config, choice.at, choice.around, own_names=True), []
    for nth_slice, nth_row in itertools.product(*map(range, window.shape[:2])):
        places = window.row_places(nth_slice, nth_row)
        rows.append(
            (
                window.spelled(":" if isinstance(p, range) else p for p in places),
                *_ranked(source, places, choice.top),
            )
        )
    form = CellFormat(config, lambda: [values for _, _, values in rows])
    cells = [
        [Span(f"  {place}", "faint")]
        + [
            Span(f"{index}: {text.right_aligned(value, form.width)}", role)
            for index, value, role in zip(indices, form.texts(values), roles(values), strict=True)
        ]
        for place, indices, values in rows
    ]
    lines, skipped = (
        aligned(cells, "<" + ">" * max(len(row) - 1 for row in cells), "   "),
        extent[0] * extent[1] - len(rows),
    )
    return lines + [[Span(f"  ({text.counted(skipped, 'more row')})", "faint")]] * bool(skipped)


def _ranked(source: Source, places: Sequence[int | range], count: int) -> tuple[list[int], Array]:
    columns = next((place for place in places if isinstance(place, range)), range(1))
    columns = columns if columns.step > 0 else columns[::-1]
    indices, values = np.zeros(0, np.int64), np.zeros(0, source.dtype)
    for start in range(0, len(columns), _TOP_BLOCK):
        run = columns[start : start + _TOP_BLOCK]
        at = tuple(
            slice(run.start, run.stop, run.step) if isinstance(p, range) else p for p in places
        )
        data, mask = split_mask(read_at(source, at).reshape(-1))
        seen = slice(None) if mask is None else ~mask
        indices = np.concatenate([indices, np.arange(run.start, run.stop, run.step)[seen]])
        values = np.concatenate([values, data[seen]])
        # Reversed twice, so that of equal values the earlier comes first.
        best = values.size - 1 - np.argsort(dtypes.widen(values)[::-1], kind="stable")[::-1][:count]
        indices, values = indices[best], values[best]
    return indices.tolist(), values
