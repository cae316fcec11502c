"""The report on two tensors: which parts it has, and in what order.

The short report has only what helps to find the bug: up to 6 lines for a few elements, and about
20 for a large tensor. The option `long_report` adds every figure, in up to 60 lines.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorprint.comparison.result import TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.diagnosis.findings import PLACE_KINDS, Diagnosis
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.styles import Line, Span, line_width, wrap_sentence
from tensorprint.reports.comparison import advice, causes, figures, mismatch_map, values
from tensorprint.reports.comparison.records import Leaf, Vocabulary
from tensorprint.reports.comparison.verdict import format_verdict

WIDTH, HEIGHT = 100, 60  # of one screen
_MIN_WIDTH = 40
_FEW_ELEMENTS = 16  # Up to this many are shown as two rows, with no statistics or norms.
_SMALL_TENSOR = 64  # Up to this many elements, the tables show a whole plane if it fits.
_SMALL_TENSOR_HEIGHT = 14  # Two stacked tables of six rows leave room for the other parts.
_NEARLY_ALL = 0.99  # With this share of the elements wrong, a map would be one solid block.
_FEW_HEIGHT, _SHORT_HEIGHT = 6, 24
# The heights above hold from this width up. A narrower report says the same in more lines.
_USUAL_WIDTH = 80
_SHORT_ROWS, _LONG_ROWS, _SMALL_TENSOR_ROWS = 3, 5, 8  # of the tables around the worst element

# The parts of a report that is too high are left out in this order. The others always stay.
_LISTING, _STATISTICS, _MAP, _TABLES, _DETAIL, _WORST, _ALWAYS = range(7)


class _Part(NamedTuple):
    """Some lines of a report. If it is too long, the parts of lowest `priority` are left out."""

    lines: Sequence[Line]
    priority: int = _ALWAYS
    starts_paragraph: bool = False


def report(
    leaf: Leaf, config: TensorPrintConfig, words: Vocabulary, height: int = HEIGHT
) -> list[Line]:
    """Return the report on two tensors. Its lesser parts are left out to fit `height` lines."""
    writer = _ReportWriter(leaf, config, words)
    if config.long_report:
        return _fit_height(writer.write_long(), height)
    parts, usual_height = writer.write_few(), _FEW_HEIGHT
    if parts is None:
        parts, usual_height = writer.write_short(), _SHORT_HEIGHT
    if writer.width >= _USUAL_WIDTH:
        height = min(height, usual_height)
    return _fit_height(parts, height)


def report_width(config: TensorPrintConfig) -> int:
    """Return the number of columns that a report may take."""
    return max(config.line_width or WIDTH, _MIN_WIDTH)


def _fit_height(parts: Sequence[_Part], height: int) -> list[Line]:
    """Join the parts, leaving out those of the lowest priority until they fit."""
    kept = [part for part in parts if part.lines]
    while sum(len(part.lines) + part.starts_paragraph for part in kept) > height:
        least = min(reversed(kept), key=lambda part: part.priority)
        if least.priority == _ALWAYS:
            break
        kept = [part for part in kept if part is not least]
    lines: list[Line] = []
    for part in kept:
        if part.starts_paragraph:
            lines.append([])
        lines += part.lines
    return lines


class _ReportWriter:
    """Writes the parts of the report on one pair of tensors."""

    def __init__(self, leaf: Leaf, config: TensorPrintConfig, words: Vocabulary) -> None:
        self.leaf, self.config, self.words = leaf, config, words
        self.result: TensorResult = leaf.result
        self.diagnosis = leaf.diagnosis or Diagnosis()
        self.width = report_width(config)
        self.axes = Axes.of(self.result.actual.shape, config, self.result.dims)

    def write_few(self) -> list[_Part] | None:
        """Return the parts for a failure of a few elements; None if two rows cannot show them."""
        result = self.result
        if result.size > _FEW_ELEMENTS or self.config.plane or self.config.tile:
            return None
        sentences = []
        if result.shapes_differ:
            rows = values.format_corner_rows(result, self.config, self.width)
        elif self._has_failing_elements():
            shown = values.format_rows(result, self.config, self.width)
            rows = [] if shown is None else shown.lines
            sentences.append(figures.describe_gap(result, self.axes, self.config))
            sentences.append(advice.suggest_tolerance(result, self.diagnosis, self.words))
        else:
            return None
        if not rows:
            return None
        # The stars show where the mismatches are, so only the causes that say why are given.
        reasons = [cause for cause in self.diagnosis.causes if cause.kind not in PLACE_KINDS]
        diagnosis = self.diagnosis._replace(causes=tuple(reasons), ruled_out=(), untested=())
        # A handful of values is seldom a kernel's output, and there is no room to say more.
        words = self.words._replace(check_kernel="")
        return [
            *self._write_verdict_with_types(),
            _Part(rows[:-2], _DETAIL),  # the indices of a row that was cut
            _Part(rows[-2:]),
            _Part(self._fold(" ".join(filter(None, sentences)), indent=True), _WORST),
            _Part(self._format_causes(diagnosis, words), _ALWAYS if reasons else _LISTING),
        ]

    def write_short(self) -> list[_Part]:
        """Return the verdict, the cause, the worst element among its neighbours, and maybe a map."""
        result = self.result
        has_reason = any(cause.kind not in PLACE_KINDS for cause in self.diagnosis.causes)
        # Integers are mostly ids, indices and masks, whose norms mean nothing.
        norms = figures.describe_norms(result) if result.has_floats else []
        if result.shapes_differ and not has_reason:
            # The ranges of the values may then tell what the two tensors are.
            parts = [_Part(self._format_verdict()), _Part(self._format_statistics(), _STATISTICS)]
        elif norms:
            overall = ", ".join([figures.describe_types(result, self.axes), *norms])
            parts = [_Part(self._format_verdict()), _Part(self._fold(overall, indent=True))]
        else:
            parts = self._write_verdict_with_types()
        parts.append(_Part(self._format_causes(self.diagnosis, self.words), starts_paragraph=True))

        if result.shapes_differ:
            return parts if has_reason else parts + self._write_corners(_SHORT_ROWS)
        if not self._has_failing_elements():
            return [*parts, _Part(self._format_largest_errors())]
        shown = self._format_neighbours(_SHORT_ROWS)
        return [
            *parts,
            _Part(self._format_worst(), _WORST, starts_paragraph=True),
            _Part(shown.lines, _TABLES),
            *self._write_other_mismatches(shown),
            _Part(self._format_advice(), _DETAIL),
        ]

    def write_long(self) -> list[_Part]:
        """Return every part that applies to this result."""
        result, config = self.result, self.config
        parts = [
            _Part(self._format_verdict()),
            _Part(self._format_statistics()),
            _Part(self._fold(", ".join(figures.describe_norms(result)), indent=True)),
            _Part(self._format_largest_errors()),
            _Part(self._format_causes(self.diagnosis, self.words), starts_paragraph=True),
        ]
        if result.shapes_differ:
            return parts + self._write_corners(_LONG_ROWS)
        if not self._has_failing_elements():
            return parts
        parts.append(_Part(self._format_worst(), _WORST, starts_paragraph=True))
        shown = self._format_neighbours(_LONG_ROWS)
        parts.append(_Part(shown.lines, _TABLES))
        parts.append(_Part(self._format_advice(), _DETAIL))
        if result.mismatches > 1:
            listing = values.format_listing(result, config, self.width)
            parts.append(_Part(listing, _LISTING, starts_paragraph=True))
        if result.size > _SMALL_TENSOR or len(shown.mismatches) < result.mismatches:
            lines = mismatch_map.format_map(result, self.axes, self.width, long=True)
            parts.append(_Part(lines, _MAP, starts_paragraph=True))
        return parts

    def _write_verdict_with_types(self) -> list[_Part]:
        """Return the verdict, with the dtype and shape at its end or on a line that may be left out."""
        lines = self._format_verdict()
        types = figures.describe_types(self.result, self.axes)
        suffix = f" ({types})"
        if line_width(lines[-1]) + text.display_width(suffix) <= self.width:
            return [_Part([*lines[:-1], [*lines[-1], Span(suffix)]])]
        return [_Part(lines), _Part(self._fold(types, indent=True), _STATISTICS)]

    def _write_other_mismatches(self, shown: values.ShownValues) -> list[_Part]:
        """Return a sentence or a map for the mismatches that neither cause nor tables locate."""
        result = self.result
        located = shown.mismatches | {
            element.index for element in (result.worst, result.worst_finite) if element is not None
        }
        is_everywhere = result.mismatches >= _NEARLY_ALL * result.size
        if result.mismatches == len(located) or is_everywhere or self.diagnosis.explains_where:
            return []
        if result.mismatches == len(result.first_mismatches):
            others = [other for other in result.first_mismatches if other.index not in located]
            sentence = figures.describe_others(others, self.axes, self.config)
            return [_Part(self._fold(sentence), _DETAIL)]
        lines = mismatch_map.format_map(result, self.axes, self.width, long=False)
        return [_Part(lines, _MAP, starts_paragraph=len(lines) > 1)]

    def _write_corners(self, max_rows: int) -> list[_Part]:
        """Return a table of the first rows and columns of each tensor, for shapes that differ."""
        assert self.result.corners is not None
        lines = []
        for title, corner in zip(("actual", "expected"), self.result.corners, strict=True):
            if corner is not None:
                lines += values.format_corner_table(
                    title, corner, self.config, self.width, max_rows
                )
        return [_Part(lines, _TABLES, starts_paragraph=True)]

    def _has_failing_elements(self) -> bool:
        return self.result.worst is not None and not self.result.values_pass

    def _format_verdict(self) -> list[Line]:
        return format_verdict(self.leaf, self.config, self.words, self.width)

    def _format_neighbours(self, max_rows: int) -> values.ShownValues:
        """Return both sides' values around the worst element, as two rows or two tables."""
        result, nothing = self.result, values.ShownValues([], set())
        long_axes = sum(length > 1 for length in result.actual.shape)
        if long_axes == 0:
            return nothing
        if long_axes == 1:
            return values.format_rows(result, self.config, self.width) or nothing
        if result.size <= _SMALL_TENSOR:
            whole = values.format_tables(
                result, self.axes, self.config, self.width, _SMALL_TENSOR_ROWS, all_columns=True
            )
            if 0 < len(whole.lines) <= _SMALL_TENSOR_HEIGHT:
                return whole
        return values.format_tables(result, self.axes, self.config, self.width, max_rows)

    def _format_worst(self) -> list[Line]:
        sentences = figures.describe_worst(self.result, self.axes, self.config)
        if self.config.tile and self.axes.shape:
            sentences.append(mismatch_map.describe_tiles(self.result, self.axes, self.config.tile))
        return [line for sentence in sentences for line in self._fold(sentence)]

    def _format_advice(self) -> list[Line]:
        return self._fold(advice.suggest_tolerance(self.result, self.diagnosis, self.words))

    def _format_largest_errors(self) -> list[Line]:
        if not self.result.max_abs_error:
            return []
        return self._fold(figures.describe_largest_errors(self.result, self.config), indent=True)

    def _format_statistics(self) -> list[Line]:
        return figures.format_statistics(self.result, self.axes, self.config, self.width)

    def _format_causes(self, diagnosis: Diagnosis, words: Vocabulary) -> list[Line]:
        shapes = self.result.actual.shape, self.result.expected.shape
        names = self.axes.names if len(shapes[0]) == len(shapes[1]) else ()
        rank = max(map(len, shapes))
        wording = causes.Wording(rank, words, self.config.thousands_sep, names)
        return causes.diagnosis_lines(
            diagnosis, wording, self.result.actual.size, self.width, long=self.config.long_report
        )

    def _fold(self, sentence: str, *, indent: bool = False) -> list[Line]:
        if not sentence:
            return []
        return wrap_sentence(" " if indent else "", sentence, self.width)
