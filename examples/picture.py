"""Makes docs/show.svg, the README's picture, from what `tp.show` writes to a colour terminal."""

import io
import re
from html import escape
from pathlib import Path

import ml_dtypes
import numpy as np

import tensorprint as tp

CELL_WIDTH, CELL_HEIGHT, COLUMNS = 8.4, 18, 96
LOOKS = {"1": 'font-weight="700"', "2": 'opacity=".6"', "1;31": 'fill="#ff6b81" font-weight="700"'}


def terminal_text() -> str:
    at = np.arange(128)
    wave = 3 * np.cos((at[:, None] - at) / 9) * np.exp(-abs(at[:, None] - at) / 60)
    scores = (wave + np.random.default_rng(0).normal(size=(2, 8, 128, 128)) / 3).astype(
        ml_dtypes.bfloat16
    )
    scores[1, 5, 17, 64:] = np.nan
    file = io.StringIO()
    tp.show(scores, dims="batch head q k", file=file, color=True, line_width=COLUMNS)
    return f'>>> tp.show(scores, dims="batch head q k")\n{file.getvalue()}'


def svg(text: str) -> str:
    lines, shapes = text.splitlines(), []
    for row, line in enumerate(lines, 1):
        column, top = 2, row * CELL_HEIGHT
        for look, styled, plain in re.findall(
            r"\x1b\[([\d;]+)m([^\x1b]*)\x1b\[0m|([^\x1b]+)", line
        ):
            left, words = column * CELL_WIDTH, styled or plain
            column += len(words)
            if words == "▀":
                codes = look.split(";")
                for y, color in ((top, codes[2:5]), (top + CELL_HEIGHT // 2, codes[7:])):
                    shapes.append(
                        f'<path d="M{left:.1f} {y}h9v9h-9" fill="#{bytes(map(int, color)).hex()}"/>'
                    )
            elif words.strip():
                place = f'x="{left:.1f}" y="{top + 14}" textLength="{len(words) * CELL_WIDTH:.1f}"'
                shapes.append(
                    f'<text {place} {LOOKS.get(look, "")} xml:space="preserve">{escape(words)}</text>'
                )
    size = f'width="{(COLUMNS + 4) * CELL_WIDTH:.0f}" height="{(len(lines) + 2) * CELL_HEIGHT}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Menlo, monospace" font-size="14"'
        f' fill="#e4e4e0"><rect {size} rx="8" fill="#1b1d22"/>{"".join(shapes)}</svg>\n'
    )


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "show.svg").write_text(svg(terminal_text()), "utf-8")
