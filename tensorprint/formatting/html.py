"""Lines and tables as HTML. All text is escaped here, last."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

from tensorprint.formatting.styles import Line, Role, Span
from tensorprint.formatting.table import Table, body_lines


@functools.cache
def _asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text("utf-8")


def fragment(*parts: str) -> str:
    return f'<div class="tp"><style>{_asset("view.css")}</style>{"".join(parts)}</div>'


def explorer(data: Mapping[str, Any]) -> str:
    """The place where `assets/view.js` draws `data`. With scripts off it stays empty."""
    encoded = escape(json.dumps(data, separators=(",", ":"), allow_nan=False))
    return f'<div class="tp-view" data-tp="{encoded}"></div><script>{_asset("view.js")}</script>'


def page(title: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="color-scheme" content="light dark"><title>{escape(title)}</title>'
        f"<body>{body}</body></html>\n"
    )


def preformatted(lines: Iterable[Line], *, wrap: bool = False) -> str:
    def written(span: Span) -> str:
        return escape(span.text) if span.role == "plain" else _element("span", span.text, span.role)

    body = "\n".join("".join(map(written, line)) for line in lines)
    return f'<pre style="white-space:pre-wrap">{body}</pre>' if wrap else f"<pre>{body}</pre>"


def table_html(table: Table) -> str:
    """One `<table>` for each shown slice."""
    sections = (
        rows
        for is_filled, rows in itertools.groupby(body_lines(table, styled=True), bool)
        if is_filled
    )
    tables = (f"<table>{''.join(map(_row_html, rows))}</table>" for rows in sections)
    return f'<div class="tp-tables">{"".join(tables)}</div>'


def _row_html(line: Line) -> str:
    if line[0].role == "title":
        return _element("caption", line[0].text)
    cells, edge = [], ""
    for span in line:
        if span.role == "rule":
            edge = ' style="border-left:1px solid #888"'
        elif span.role != "gap":
            is_label = span.role == "faint" or span.text.isspace()
            cell = (
                _element("th", span.text.strip())
                if is_label
                else _element("td", span.text.strip(), span.role)
            )
            cells.append(cell[:3] + edge + cell[3:])
            edge = ""
    return f"<tr>{''.join(cells)}</tr>" if cells else '<tr class="tp-rule"></tr>'


def _element(tag: str, text: str, role: Role = "plain") -> str:
    looks = "" if role == "plain" else f' class="tp-{role}"'
    return f"<{tag}{looks}>{escape(text)}</{tag}>"
