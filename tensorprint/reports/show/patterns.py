"""Phrases for the patterns in a tensor: where its NaN, masks and outliers lie, and its structure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensorprint import nditer
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.styles import Line, Span
from tensorprint.formatting.window import format_slice_of_axis
from tensorprint.reports.show.summaries import format_number
from tensorprint.sources.base import Source
from tensorprint.summary.inspection import Inspection
from tensorprint.summary.mask_fill import MaskFill
from tensorprint.summary.outliers import Outliers
from tensorprint.summary.structure import BoundingBox, DiagonalSides

_MAX_LISTED_INDICES = 6
_MAX_SPARSE_SHARE = 1 / 64  # With fewer nonzero values than this, a window is likely to miss them.
_FORMS = {  # by whether there are nonzero values below the diagonal, and above it
    (True, False): "lower triangular",
    (False, True): "upper triangular",
    (False, False): "diagonal",
}
_SIDE_NAMES = {
    DiagonalSides(below=False, on=False, above=True): "above",
    DiagonalSides(below=True, on=False, above=False): "below",
    DiagonalSides(below=False, on=True, above=False): "on",
}


def describe_faults(
    inspection: Inspection, axes: Axes, config: TensorPrintConfig
) -> Iterator[list[Line]]:
    """Yield a line, as its clauses, on the count and place of each kind of special value.

    The kinds are NaN, inf, -inf, and the large negative fill value of an additive mask.
    """
    nonfinite, fill = inspection.nonfinite, inspection.fill
    kinds = [
        ("nan", nonfinite.nan, False),
        ("inf", nonfinite.positive_inf, False),
        ("-inf", nonfinite.negative_inf, nonfinite.is_mask),
    ]
    if fill is not None:
        kinds.append((f"fill ({name_fill(fill)})", fill.box, True))
    for kind, box, is_mask in kinds:
        if box is None:
            continue
        count = text.format_count(box.total, config.thousands_sep)
        clauses = [_describe_place(box, axes)]
        if is_mask:
            clauses.append("like a mask")
        elif 1 < box.total < box.volume:
            clauses.append(f"first at {text.format_bracketed(box.first)}")
        yield _join_clauses(Span(f"{kind} {count}", "plain" if is_mask else "bad"), clauses)


def name_fill(fill: MaskFill) -> str:
    """Return an additive mask's fill value as code would spell it, such as "finfo.min"."""
    if fill.is_dtype_min:
        return "finfo.min"
    if fill.is_exact:
        return format_number(fill.value)
    return f"about {format_number(float(f'{fill.value:.1e}'))}"


def describe_outliers(outliers: Outliers, axes: Axes, config: TensorPrintConfig) -> list[Line]:
    """Return the clauses of the line that says where the outliers lie and names the farthest."""
    value = format_number(outliers.farthest, max(config.float_precision, 1))
    if outliers.box.total == 1:
        place = f"at {axes.format_index(outliers.farthest_index)}"
        return _join_clauses(Span(f"outlier {value}", "cause"), [place])
    slices = [
        _name_indices(axes, axis, list(map(str, indices)), is_plural=len(indices) > 1)
        for axis, indices in outliers.indices.items()
        if len(indices) <= min(_MAX_LISTED_INDICES, axes.shape[axis] // 2)
    ]
    place = f"all in {' and '.join(slices)}" if slices else _describe_place(outliers.box, axes)
    count = text.format_count(outliers.box.total, config.thousands_sep)
    farthest = f"up to {value} at {text.format_bracketed(outliers.farthest_index)}"
    return _join_clauses(Span(f"outliers {count}", "cause"), [place, farthest])


def describe_structure(inspection: Inspection, axes: Axes, config: TensorPrintConfig) -> list[str]:
    """Return notes on constant axes, on where the zeros lie, and on the layout in memory."""
    source, stats, notes = inspection.source, inspection.stats, []
    assert stats is not None
    if inspection.constant_axes and stats.nans + stats.infs < stats.size:
        notes.append(f"constant along {' and '.join(map(axes.label, inspection.constant_axes))}")
    if inspection.nonzero is not None:
        notes += _describe_zeros(inspection.nonzero, axes, stats.dtype == "bool", config)
    if not _is_contiguous(source):
        notes.append(f"not contiguous (strides {text.format_bracketed(source.strides or ())})")
    return notes


def _join_clauses(subject: Span, clauses: Sequence[str]) -> list[Line]:
    """Return a subject and its clauses, each but the last with a comma, as parts to be wrapped."""
    *others, last = [[subject], *([Span(clause)] for clause in clauses)]
    return [*([*part, Span(",")] for part in others), last]


def _describe_place(box: BoundingBox, axes: Axes) -> str:
    """Return where the elements of a box lie, as in "all in [1, 64:128]"."""
    if box.total == 1:
        return f"at {axes.format_index(box.first)}"
    is_whole = box.volume == math.prod(axes.shape)
    if is_whole and box.total == box.volume:
        return "every element"
    if box.total < box.volume and box.sides in _SIDE_NAMES and _spans_diagonal(box, axes):
        return f"all {_SIDE_NAMES[box.sides]} the diagonal"
    if is_whole:
        return "throughout"
    runs = [
        low if low == high else format_slice_of_axis(range(low, high + 1), length)
        for low, high, length in zip(box.low, box.high, axes.shape, strict=True)
    ]
    return f"all in {axes.format_index(runs)}"


def _spans_diagonal(box: BoundingBox, axes: Axes) -> bool:
    """Return whether a box covers the whole tensor, but for at most one row and one column.

    The box around a triangle does, so printing its range would tell the reader nothing.
    """
    lengths = zip(box.low, box.high, axes.shape, strict=True)
    missing = [length - (high - low + 1) for low, high, length in lengths]
    return not any(missing[:-2]) and max(missing[-2:]) <= 1


def _name_indices(axes: Axes, axis: int, indices: Sequence[str], is_plural: bool) -> str:
    """Return some indices of one axis in words: "row 3", "columns 26:30", "head 5"."""
    listed = ", ".join(indices)
    if axes.names[axis]:
        return f"{axes.label(axis)} {listed}"
    if sum(length > 1 for length in axes.shape) == 1:
        noun = "element"
    elif axis in axes.drawn:
        noun = "column" if axis == axes.drawn[-1] else "row"
    else:
        return f"{axes.label(axis)} at {listed}"
    return f"{noun}s {listed}" if is_plural else f"{noun} {listed}"


def _describe_zeros(
    nonzero: BoundingBox, axes: Axes, is_bool: bool, config: TensorPrintConfig
) -> list[str]:
    """Return notes such as "lower triangular" or "trailing zeros in rows 6:8".

    `nonzero` is the bounding box of the nonzero values.
    """
    sides, notes = nonzero.sides, []
    is_sparse = nonzero.total <= _MAX_SPARSE_SHARE * math.prod(axes.shape)
    is_chance = is_sparse and nonzero.total < axes.shape[-1] // 2  # A few values fit any triangle.
    if sides is not None and not is_chance and (form := _FORMS.get((sides.below, sides.above))):
        if not sides.on:
            return [f"strictly {form}"]
        notes.append(form)
    if is_sparse and not notes:
        count = text.format_count(nonzero.total, config.thousands_sep)
        return [f"{'True' if is_bool else 'nonzero'} {count}, {_describe_place(nonzero, axes)}"]
    is_vector = sum(length > 1 for length in axes.shape) == 1
    for axis, (high, length) in enumerate(zip(nonzero.high, axes.shape, strict=True)):
        trailing = length - 1 - high
        if trailing > 1 or (trailing and not is_vector):  # One last zero in a vector is no padding.
            run = f"{high + 1}:{length}" if trailing > 1 else str(high + 1)
            place = _name_indices(axes, axis, [run], is_plural=trailing > 1)
            notes.append(f"trailing {'False' if is_bool else 'zeros'} in {place}")
    return notes


def _is_contiguous(source: Source) -> bool:
    """Return whether a tensor has row-major strides, or no strides at all."""
    steps = zip(
        source.strides or (), nditer.row_major_strides(source.shape), source.shape, strict=False
    )
    return all(step == dense_step or length <= 1 for step, dense_step, length in steps)
