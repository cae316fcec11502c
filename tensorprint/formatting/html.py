"""Lines and tables as HTML. All text is escaped here, as the last step."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from tensorprint.formatting import bundle
from tensorprint.formatting.styles import Line, Role, Span
from tensorprint.formatting.table import Table, write_body_lines

# The last two keep a notebook from reading a name between dollar signs as a formula.
_ROOT_CLASSES = "tp tex2jax_ignore mathjax_ignore"


def write_element(tag: str, content: str, attributes: Mapping[str, object] | None = None) -> str:
    """Return an element around `content`, which is HTML. Attributes that are None are left out."""
    written = "".join(
        f' {name}="{escape(str(value))}"'
        for name, value in (attributes or {}).items()
        if value is not None
    )
    return f"<{tag}{written}>{content}</{tag}>"


def write_text(tag: str, text: str, attributes: Mapping[str, object] | None = None) -> str:
    """Return an element that holds plain text."""
    return write_element(tag, escape(text), attributes)


def write_fragment(*parts: str, has_script: bool = True) -> str:
    """Return parts of HTML with the style sheet and the script, for a notebook or for a page."""
    content = f"<style>{bundle.read_style_sheet()}</style>{''.join(parts)}"
    if has_script:
        content += f"<script>{bundle.build_script()}</script>"
    return write_element("div", content, {"class": _ROOT_CLASSES})


def write_document(title: str, body: str) -> str:
    """Return a whole page, which follows the reader's light or dark theme."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="color-scheme" content="light dark">{write_text("title", title)}'
        f"<body>{body}</body></html>\n"
    )


def write_explorer(data: Mapping[str, Any]) -> str:
    """Return the element in which the page's script draws `data` as an interactive heatmap.

    With scripts off it stays empty.
    """
    attributes = {
        "class": "tp-view",
        "data-lm-suppress-shortcuts": "true",  # JupyterLab then leaves our keys alone.
        "data-tp": json.dumps(data, separators=(",", ":"), allow_nan=False),
    }
    return write_element("div", "", attributes)


def write_spans(line: Iterable[Span]) -> str:
    """Return one line of styled text."""
    return "".join(
        escape(span.text)
        if span.role == "plain"
        else write_text("span", span.text, {"class": _name_class(span.role)})
        for span in line
    )


def write_lines(lines: Iterable[Line], *, wrap: bool = False) -> str:
    """Return a `<pre>`. Unless `wrap` is set, its lines stay whole and it scrolls."""
    content = "\n".join(map(write_spans, lines))
    return write_element("pre", content, {"class": "tp-wrap"} if wrap else None)


def write_vector(cells: Iterable[Span]) -> str:
    """Return the values of a vector under their indices, in as many rows as the width needs."""
    written = (
        write_element("span", write_text("small", str(index)) + write_spans([cell]))
        for index, cell in enumerate(cells)
    )
    return write_element("div", "".join(written), {"class": "tp-numbers"})


def write_table(table: Table) -> str:
    """Return one `<table>` for each slice that is shown."""
    tables = [
        write_element("table", "".join(map(_write_row, lines)))
        for is_filled, lines in itertools.groupby(write_body_lines(table, styled=True), bool)
        if is_filled
    ]
    return write_element("div", "".join(tables), {"class": "tp-tables"})


def _write_row(line: Line) -> str:
    """Return a line of a table as a `<tr>`, or as a `<caption>` if it is a slice's title."""
    if line[0].role == "title":
        return write_text("caption", line[0].text)
    cells = []
    follows_rule = False
    for span in line:
        if span.role == "rule":
            follows_rule = True
        elif span.role != "gap":
            cells.append(_write_cell(span, follows_rule))
            follows_rule = False
    return write_element("tr", "".join(cells), None if cells else {"class": "tp-rule"})


def _write_cell(span: Span, follows_rule: bool) -> str:
    """Return a `<th>` for a label, or a `<td>`. `follows_rule` marks the first cell of a tile."""
    is_label = span.role == "faint" or span.text.isspace()
    classes = []
    if not is_label and span.role != "plain":
        classes.append(_name_class(span.role))
    if follows_rule:
        classes.append("tp-edge")
    tag = "th" if is_label else "td"
    return write_text(tag, span.text.strip(), {"class": " ".join(classes) or None})


def _name_class(role: Role) -> str:
    return f"tp-{role}"
