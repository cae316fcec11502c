"""The HTML page that compares a ported model with its reference, step by step.

It has the report, and an SVG plot of the relative error at each step. The "culprit" is the step at
which the port goes wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import html, numbers, text
from tensorprint.reports.comparison.records import Vocabulary
from tensorprint.reports.harness import traces
from tensorprint.reports.harness.trace_records import Culprit, Pairing, TraceRun
from tensorprint.reports.page.comparison import write_report_page

# Errors of exactly 0, and those that are not finite, have no place on a logarithmic axis. They
# get rows of their own, at these percentages of the height. The scale lies between the other two.
_INFINITE_Y, _TOP_Y, _BOTTOM_Y, _ZERO_Y = 0, 10, 90, 100
_MAX_GRID_LINES = 6
_MAX_LABEL_WIDTH = 36  # characters, so that a label fits on a phone


class _LogAxis(NamedTuple):
    """The vertical axis, by the powers of ten at its ends."""

    low: int
    high: int

    @classmethod
    def fit(cls, errors: Sequence[float]) -> _LogAxis:
        exponents = [math.log10(error) for error in errors if 0 < error < math.inf] or [-7]
        low = math.floor(min(exponents))
        return cls(low, max(math.ceil(max(exponents)), low + 1))

    def locate(self, error: float) -> float:
        """Return the distance of an error from the plot's top, as a percentage of its height."""
        if error == 0:
            return _ZERO_Y
        if not math.isfinite(error):
            return _INFINITE_Y
        share = (math.log10(error) - self.low) / (self.high - self.low)
        return _BOTTOM_Y - share * (_BOTTOM_Y - _TOP_Y)


def write_port_page(run: TraceRun, config: TensorPrintConfig, words: Vocabulary) -> str:
    """Return the HTML of the report, with heatmaps of the first wrong tensor of the culprit.

    `words` says whether advice names options as Python keywords or as command-line flags.
    """
    plot = _plot_errors(run.pairs, run.culprit)
    return write_report_page(traces.report(run, config, words), run.leaf, config, plot)


def _plot_errors(steps: Sequence[Pairing], culprit: Culprit | None) -> str:
    """Return a point for each matched tensor, in the order of the run."""
    if not steps:
        return ""
    errors = [step.error for step in steps]
    axis = _LogAxis.fit(errors)
    shapes = _draw_grid(axis, errors)
    xs = [100 * (number + 0.5) / len(steps) for number in range(len(steps))]
    shapes += [
        _draw_point(step, x, axis.locate(step.error)) for step, x in zip(steps, xs, strict=True)
    ]
    if culprit is not None and culprit.pairing in steps:
        number = steps.index(culprit.pairing)
        shapes += _mark_culprit(culprit.step.name, xs[number], axis.locate(errors[number]))
    elif culprit is not None:
        label = f"{_label_culprit(culprit.step.name)}, whose tensor has no match to plot"
        shapes.append(html.write_text("text", label, {"class": "tp-cause", "y": -10}))
    caption = f"relative error of {text.format_count_of(len(steps), 'tensor')}, in run order"
    shapes.append(html.write_text("text", caption, {"x": 0, "y": "100%", "dy": 22}))
    svg = html.write_element("svg", "".join(shapes), {"role": "img", "aria-label": caption})
    return html.write_element("div", svg, {"class": "tp-steps"})


def _draw_grid(axis: _LogAxis, errors: Sequence[float]) -> list[str]:
    """Return the plot's horizontal grid lines and their labels, as SVG elements."""
    stride = math.ceil((axis.high - axis.low + 1) / _MAX_GRID_LINES)
    labels = {f"1e{power}": 10.0**power for power in range(axis.high, axis.low - 1, -stride)}
    if 0 in errors:
        labels["0"] = 0
    if not all(map(math.isfinite, errors)):
        labels["inf"] = math.inf
    shapes = []
    for label, error in labels.items():
        y = _format_percent(axis.locate(error))
        shapes.append(html.write_element("line", "", {"x2": "100%", "y1": y, "y2": y}))
        shapes.append(
            html.write_text("text", label, {"x": -6, "y": y, "dy": 4, "text-anchor": "end"})
        )
    return shapes


def _draw_point(step: Pairing, x: float, y: float) -> str:
    error = numbers.format_significant(step.error, 3)
    tooltip = html.write_text(
        "title", text.escape_unprintable(f"{step.actual} against {step.expected}: {error}")
    )
    attributes = {
        "class": "tp-step" if step.ok else "tp-bad",
        "cx": _format_percent(x),
        "cy": _format_percent(y),
        "r": 3,
    }
    return html.write_element("circle", tooltip, attributes)


def _mark_culprit(culprit: str, x: float, y: float) -> list[str]:
    """Return a ring around a point, and a line from it up to the culprit's name."""
    centre, height = _format_percent(x), _format_percent(y)
    ring = {"class": "tp-culprit", "cx": centre, "cy": height, "r": 7, "pointer-events": "none"}
    line = {"x1": centre, "x2": centre, "y1": -6, "y2": height}
    anchor = ("start", "middle", "end")[min(int(x * 3 / 100), 2)]
    label = {"class": "tp-cause", "x": centre, "y": -10, "text-anchor": anchor}
    return [
        html.write_element("line", "", line),
        html.write_element("circle", "", ring),
        html.write_text("text", _label_culprit(culprit), label),
    ]


def _label_culprit(path: str) -> str:
    name = text.escape_unprintable(path or "the model's own code")
    return f"culprit: {text.shorten(name, _MAX_LABEL_WIDTH)}"


def _format_percent(percent: float) -> str:
    return f"{percent:.2f}%"
