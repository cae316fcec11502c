"""Lines and tables as HTML. All text is escaped here, last."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from html import escape

from tensorprint.formatting.styles import Line, Role, Span
from tensorprint.formatting.table import Table, body_spans

# The page's own text and background colours are inherited, and ours are mid-tones, so that all
# of it reads in a light theme and in a dark one.
_STYLE = """
.tp{font:13px/1.45 ui-monospace,Menlo,Consolas,monospace;text-align:left}
.tp pre{font:inherit;color:inherit;background:none;margin:.4em 0;overflow-x:auto;white-space:pre}
.tp .tp-row{display:flex;flex-wrap:wrap;gap:.6em 2em;align-items:flex-start;margin:.6em 0}
.tp table{border-collapse:collapse;font:inherit;color:inherit;margin:0 0 .8em;table-layout:auto}
.tp caption{text-align:left;white-space:pre;caption-side:top;color:inherit;padding:0}
.tp td,.tp th{padding:0 .5em;text-align:right;white-space:pre;font-weight:400;border:0}
.tp figure{margin:0}.tp figcaption{max-width:42em}
.tp svg{display:block;outline:1px solid #8888;margin:.4em 0;overflow:visible;max-width:100%}
.tp image{image-rendering:pixelated}
.tp th,.tp .tp-zero,.tp .tp-faint{opacity:.62}
.tp .tp-heading{font-weight:700}
.tp .tp-nan{color:#e0269a;font-weight:700}.tp .tp-inf{color:#139c46;font-weight:700}
.tp .tp-bad{color:#e5484d;font-weight:700}.tp .tp-good{color:#139c46}
.tp .tp-cause{color:#c27a00;font-weight:700}
.tp .tp-key{display:inline-block;width:1em;height:.8em;margin:0 .3em;outline:1px solid #8888}
""".replace("\n", "")


def fragment(*parts: str) -> str:
    return f'<div class="tp"><style>{_STYLE}</style>{"".join(parts)}</div>'


def page(title: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="color-scheme" content="light dark"><title>{escape(title)}</title>'
        f"<body>{body}</body></html>\n"
    )


def side_by_side(parts: Iterable[str]) -> str:
    return f'<div class="tp-row">{"".join(parts)}</div>'


def preformatted(lines: Iterable[Line], *, wrap: bool = False) -> str:
    def span(text: str, role: Role, shade: int | None) -> str:
        return escape(text) if role == "plain" else _element("span", text, role)

    body = "\n".join("".join(itertools.starmap(span, line)) for line in lines)
    return f'<pre style="white-space:pre-wrap">{body}</pre>' if wrap else f"<pre>{body}</pre>"


def table_html(table: Table) -> str:
    """One `<table>` for each shown slice."""
    lines: list[list[Span]] = []
    for span in body_spans(table, styled=True):
        if span.role != "gap":
            lines[-1].append(span)
        elif span.text.startswith("\n"):
            lines += [[] for _ in range(span.text.count("\n"))]
    parts = []
    for is_filled, section in itertools.groupby(lines, bool):
        rows = "".join(map(_row_html, section)) if is_filled else ""
        parts.append(rows and f"<table>{rows}</table>")
    return f'<div style="overflow-x:auto;max-width:100%">{"".join(parts)}</div>'


def _row_html(line: Line) -> str:
    if line[0].role == "title":
        return _element("caption", line[0].text)
    cells = (
        _element("th", each.text.strip())
        if each.role == "faint" or each.text.isspace()
        else _element("td", each.text.strip(), each.role)
        for each in line
    )
    return f"<tr>{''.join(cells)}</tr>"


def _element(tag: str, text: str, role: Role = "plain") -> str:
    looks = "" if role == "plain" else f' class="tp-{role}"'
    return f"<{tag}{looks}>{escape(text)}</{tag}>"
