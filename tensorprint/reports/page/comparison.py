"""The HTML page of a comparison: its report, and heatmaps of each pair of tensors that differs."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tensorprint.comparison.result import TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import html, numbers, text
from tensorprint.formatting.axes import drop_unfit_axis_options
from tensorprint.formatting.styles import Line
from tensorprint.reports.comparison import failure, trees
from tensorprint.reports.comparison.records import Leaf, Record, Tree, Vocabulary
from tensorprint.reports.page.budget import MAX_COMPARISON_PAGE_BYTES, share_among_failures
from tensorprint.reports.page.explorer import draw_comparison
from tensorprint.reports.page.tensor_list import Cell, Column, Row, write_tensor_list
from tensorprint.summary.fit_picture import MAX_PICTURE_BYTES

_COLUMNS = (
    Column("verdict"),
    Column("cause"),
    Column("mismatches", is_numeric=True),
    Column("max abs", is_numeric=True),
    Column("rel L2", is_numeric=True),
    Column("worst at"),
    Column("type"),
)


def write_comparison_page(record: Record, config: TensorPrintConfig, words: Vocabulary) -> str:
    """Return the HTML report on two tensors or two trees. `words` spells the options it advises."""
    if isinstance(record, Leaf):
        return write_report_page(failure.report(record, config, words), record, config)
    overview = html.write_lines(trees.overview(record, config, words), wrap=True)
    rows = _list_rows(record, config, words)
    table = write_tensor_list(_COLUMNS, rows, "only those that fail", MAX_COMPARISON_PAGE_BYTES)
    return html.write_fragment(overview, table)


def write_report_page(
    lines: Iterable[Line], leaf: Leaf | None, config: TensorPrintConfig, plot: str = ""
) -> str:
    """Return a report as HTML, followed by any plot and by the maps of one pair of tensors."""
    explorer = "" if leaf is None else draw_comparison(leaf, config, MAX_PICTURE_BYTES)
    return html.write_fragment(html.write_lines(lines), plot, explorer, has_script=bool(explorer))


def _list_rows(tree: Tree, config: TensorPrintConfig, words: Vocabulary) -> list[Row]:
    featured = tree.featured
    picture_bytes = share_among_failures(tree)
    rows = []
    for path, leaf in tree.leaves.items():
        row = Row(path, _list_cells(leaf, config))
        if not leaf.ok:
            max_bytes = picture_bytes.get(path, 0)
            write_details = functools.partial(_write_details, leaf, config, words, max_bytes)
            row = row._replace(
                is_flagged=True, write_details=write_details, starts_open=path == featured
            )
        rows.append(row)
    for side, paths in (("actual", tree.only_in_actual), ("expected", tree.only_in_expected)):
        cells = [Cell("FAIL", role="bad"), Cell(f"only in {side}", role="cause")]
        cells += [Cell()] * (len(_COLUMNS) - len(cells))
        rows += [Row(path, cells, is_flagged=True) for path in paths]
    return rows


def _list_cells(leaf: Leaf, config: TensorPrintConfig) -> list[Cell]:
    result = leaf.result
    verdict = Cell("ok", role="good") if leaf.ok else Cell("FAIL", role="bad")
    mismatches = Cell(text.format_count(result.mismatches, config.thousands_sep), result.mismatches)
    return [
        verdict,
        Cell(_name_causes(leaf), role="cause"),
        Cell() if result.shapes_differ else mismatches,
        _make_error_cell(result.max_abs_error),
        _make_error_cell(result.norms.relative_error if result.max_abs_error else None),
        Cell("" if result.worst is None else text.format_bracketed(result.worst.index)),
        Cell(_describe_types(result)),
    ]


def _name_causes(leaf: Leaf) -> str:
    result = leaf.result
    names = []
    if result.shapes_differ:
        names.append("shapes differ")
    if result.dtypes_differ:
        names.append("dtypes differ")
    if leaf.diagnosis is not None:
        names += [cause.kind for cause in leaf.diagnosis.causes]
    elif not result.values_pass:
        names.append("not diagnosed")
    if not names and not result.values_pass:
        return "none found"
    return ", ".join(names)


def _make_error_cell(error: float | None) -> Cell:
    if error is None:
        return Cell()
    # An error between huge integers may be too large to become a float.
    return Cell(numbers.format_significant(error, 3), float(min(error, 2**1023)))


def _describe_types(result: TensorResult) -> str:
    """Return "float32[2, 3]", or "float16[2, 3], not float32[2, 3]" if the two sides differ."""
    sides = (result.actual, result.expected)
    descriptions = [f"{side.dtype}{text.format_bracketed(side.shape)}" for side in sides]
    return ", not ".join(dict.fromkeys(descriptions))


def _write_details(
    leaf: Leaf, config: TensorPrintConfig, words: Vocabulary, picture_bytes: int
) -> str:
    """Return the HTML of an expanded row: a report, and heatmaps unless `picture_bytes` is 0."""
    own_config = drop_unfit_axis_options(config, leaf.result.actual.shape, leaf.result.dims)
    report = html.write_lines(failure.report(leaf, own_config, words))
    if not picture_bytes:
        return report
    return report + draw_comparison(leaf, own_config, picture_bytes)
