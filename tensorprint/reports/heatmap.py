"""A grid of values as a self-contained picture."""

from __future__ import annotations

import base64
import struct
import zlib
from html import escape

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.formatting import numbers, text
from tensorprint.summary.grid import Grid

_NEGATIVE, _ZERO, _POSITIVE = (33, 92, 176), (244, 244, 240), (204, 92, 8)
_NAN, _INF = (224, 38, 154), (19, 156, 70)
_MOST_RINGS = 64


def largest_finite(*pictures: Array) -> float:
    return max(float(np.abs(each[np.isfinite(each)]).max(initial=0)) for each in pictures)


def cell_size_text(grid: Grid) -> str:
    if grid.cell_rows == grid.cell_columns == 1:
        return "one cell is one element"
    if grid.rows == 1:
        return f"one cell is {text.counted(grid.cell_columns, 'element')}"
    up_to = "up to " * bool((np.diff(grid.row_starts) < grid.cell_rows).any())
    rows, columns = text.counted(grid.cell_rows, "row"), text.counted(grid.cell_columns, "column")
    return f"one cell is {up_to}{rows} by {columns}"


def heatmap(
    title: str, values: Array, scale: float, side: int, *, ring_nonzero: bool = False
) -> str:
    """A figure `side` pixels long. Cells that stand for NaN or inf get a ring if they are few."""
    rows, columns = values.shape
    cell = min(side / max(rows, columns), 32)
    width, height = max(round(columns * cell), 32), max(round(rows * cell), 32)
    pixels = _colors(values, scale)
    rings_all = ring_nonzero and np.count_nonzero(values) <= _MOST_RINGS
    notable = np.argwhere(values != 0 if rings_all else ~np.isfinite(values))
    rings = [
        f'<circle cx="{(column + 0.5) * width / columns:.1f}" cy="{(row + 0.5) * height / rows:.1f}" r="7"'
        f' fill="none" stroke-width="2" stroke="rgb{_ring_color(values[row, column])}"/>'
        for row, column in (notable if len(notable) <= _MOST_RINGS and cell < 8 else [])
    ]
    picture = (
        f'<svg width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img"'
        f' aria-label="{escape(title)}"><image width="{width}" height="{height}" preserveAspectRatio="none"'
        f' href="data:image/png;base64,{base64.b64encode(_png(pixels)).decode()}"/>{"".join(rings)}</svg>'
    )
    end = numbers.significant(scale, 3)
    keys = [
        (_NEGATIVE, f"-{end}", (np.isfinite(values) & (values < 0)).any()),
        (_ZERO, "0", True),
        (_POSITIVE, end, scale > 0),
        (_NAN, "nan", np.isnan(values).any()),
        (_INF, "inf", np.isinf(values).any()),
    ]
    legend = " ".join(
        f'<span class="tp-key" style="background:rgb{color}"></span>{label}'
        for color, label, used in keys
        if used
    )
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}{legend}</figure>"


def _ring_color(value: float) -> tuple[int, int, int]:
    return _NAN if np.isnan(value) else _INF if np.isinf(value) else _POSITIVE


def _colors(values: Array, scale: float) -> Array:
    share = np.where(np.isfinite(values), values, 0) / (scale or 1)
    # The root keeps ordinary values visible beside an outlier, and the floor any non-zero one.
    strength = np.where(values != 0, np.maximum(np.sqrt(np.abs(share)), 0.08), 0)[..., None]
    ends = np.where((share < 0)[..., None], _NEGATIVE, _POSITIVE)
    pixels: Array = np.rint(_ZERO + strength * (ends - _ZERO)).astype(np.uint8)
    pixels[np.isinf(values)], pixels[np.isnan(values)] = _INF, _NAN
    return pixels


def _png(pixels: Array) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, _ = pixels.shape
    scanlines = b"".join(b"\0" + row.tobytes() for row in pixels)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"IDAT", zlib.compress(scanlines))
        + chunk(b"IEND", b"")
    )
