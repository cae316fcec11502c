"""The heatmaps of a comparison."""

from __future__ import annotations

from html import escape

import numpy as np

from tensorprint.comparison.outcome import Outcome
from tensorprint.formatting import html
from tensorprint.reports.heatmap import cell_size_text, heatmap, largest_finite

_SIDE = 256


def comparison_pictures(outcome: Outcome) -> str:
    grid, figures = outcome.grid, []
    if grid is None:
        return ""
    if outcome.pictures is not None:
        actual, expected = outcome.pictures
        with np.errstate(all="ignore"):
            agree = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            error = np.where(agree, 0, np.abs(actual - expected))
        scale = largest_finite(actual, expected)
        figures += [
            heatmap("actual", actual, scale, _SIDE),
            heatmap("expected", expected, scale, _SIDE),
        ]
        figures.append(heatmap("absolute error", error, largest_finite(error), _SIDE))
    if outcome.counts is not None:
        share = outcome.counts / grid.cell_sizes()
        if outcome.hard_counts is not None:
            share[outcome.hard_counts > 0] = np.nan
        figures.append(
            heatmap("share that mismatches", share, largest_finite(share), _SIDE, ring_nonzero=True)
        )
    note = cell_size_text(grid).capitalize()
    if grid.cell_rows * grid.cell_columns > 1:
        note += ". The values are of one element in each cell, a mismatch where one was sampled"
    return (
        html.side_by_side(figures) + f'<p class="tp-faint">{escape(note)}.</p>' if figures else ""
    )
