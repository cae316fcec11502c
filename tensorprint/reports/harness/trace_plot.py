"""The text plot of the error along a run, in a report on two traces."""

from __future__ import annotations

import math

from tensorprint.formatting import numbers
from tensorprint.formatting.styles import Line, Role, Span, strip_line
from tensorprint.reports.harness.trace_records import TraceRun

_ROWS = 3
_MAX_COLUMNS = 80
_MIN_PAIRS = 3  # Fewer bars than this show no trend.
_LABEL_WIDTH = 8
_AXIS = " │"
_MARGIN = _LABEL_WIDTH + len(_AXIS)
_BARS = " ▁▂▃▄▅▆▇█"
_LEVELS_PER_ROW = len(_BARS) - 1
_SMALLEST_PERCENTAGE = 1e-4  # Below this, "1.5e-05" is easier to read than "0.0015%".


def format_relative_error(error: float) -> str:
    """Return a relative error as a percentage, or in scientific notation if it is tiny."""
    if error >= _SMALLEST_PERCENTAGE:
        return f"{numbers.format_significant(100 * error, 2)}%"
    return numbers.format_significant(error, 2)


def plot_errors(run: TraceRun, width: int) -> list[Line]:
    """Return a bar chart of each paired tensor's error, on a logarithmic scale.

    If there are more tensors than columns, a bar shows the largest error of several. A caret
    marks the culprit.
    """
    errors = [pair.error for pair in run.pairs if 0 < pair.error < math.inf]
    if len(run.pairs) < _MIN_PAIRS or not errors:
        return []
    # The small offset keeps an error that is exactly a power of ten above the baseline.
    low = math.floor(math.log10(min(errors)) - 0.01)
    high = math.ceil(math.log10(max(errors)))
    pairs_per_column = math.ceil(len(run.pairs) / min(width - _MARGIN - 2, _MAX_COLUMNS))
    bars: list[tuple[int, Role]] = []
    for start in range(0, len(run.pairs), pairs_per_column):
        pairs = run.pairs[start : start + pairs_per_column]
        height = _compute_height(max(pair.error for pair in pairs), low, high)
        bars.append((height, "plain" if all(pair.ok for pair in pairs) else "bad"))

    labels = {0: format_relative_error(10.0**low), _ROWS - 1: format_relative_error(10.0**high)}
    lines = [[Span("Error along the run", "heading")]]
    for row in reversed(range(_ROWS)):
        line = [Span(labels.get(row, "").rjust(_LABEL_WIDTH) + _AXIS, "faint")]
        for height, role in bars:
            level = min(max(height - _LEVELS_PER_ROW * row, 0), _LEVELS_PER_ROW)
            line.append(Span(_BARS[level], role))
        lines.append(strip_line(line))
    if run.culprit and run.culprit.pairing in run.pairs:
        column = run.pairs.index(run.culprit.pairing) // pairs_per_column
        lines.append([Span(" " * (_MARGIN + column) + "^", "bad")])
    return lines


def _compute_height(error: float, low: int, high: int) -> int:
    """Return a bar's height in eighths of a row, on an axis from `10**low` to `10**high`."""
    if not error:
        return 0
    decades = math.log10(min(error, 10**high)) - low
    return math.ceil(_LEVELS_PER_ROW * _ROWS * decades / (high - low))
