"""The colours of a terminal's heatmap. `assets/colors.js` has the same for the page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tensorprint.dtypes import Array

Color: TypeAlias = Sequence[int]  # red, green and blue

ZERO, NEGATIVE, POSITIVE = (244, 244, 240), (33, 92, 176), (204, 92, 8)
NAN, POSITIVE_INF, NEGATIVE_INF = (224, 38, 154), (19, 156, 70), (0, 190, 200)
BELOW_SCALE, ABOVE_SCALE = (44, 40, 84), (84, 28, 0)
# A colour's strength runs from 0, which is ZERO, to 1, which is NEGATIVE or POSITIVE. A non-zero
# value gets at least this strength, so that it does not look like zero.
_FAINTEST = 0.08
# A scale starts at zero if its smallest magnitude is at most this share of its largest.
_NEAR_ZERO = 0.1


def color_values(values: Array, low: float, high: float) -> Array:
    """Return the colours of float64 values on the scale from `low` to `high`, along a new last axis."""
    largest, smallest = max(-low, high), max(low, -high, 0)
    magnitudes = np.abs(np.clip(np.nan_to_num(values), low, high))
    if smallest == largest:
        strengths = np.ones(values.shape)
    elif smallest <= _NEAR_ZERO * largest:
        # The root keeps ordinary values visible beside an outlier.
        strengths = np.sqrt(magnitudes / largest)
    else:
        strengths = (magnitudes - smallest) / (largest - smallest)
    strengths = np.where(values == 0, 0, _FAINTEST + (1 - _FAINTEST) * strengths)
    hues = np.where((values < 0)[..., None], NEGATIVE, POSITIVE)
    pixels = np.rint(ZERO + strengths[..., None] * (hues - ZERO)).astype(int)
    pixels[values < low] = BELOW_SCALE
    pixels[values > high] = ABOVE_SCALE
    return color_nonfinite(pixels, values)


def color_nonfinite(pixels: Array, values: Array) -> Array:
    """Return a copy of the pixels in which those of NaNs and infinities have their own colours."""
    pixels = pixels.copy()
    for _, color, flags in find_nonfinite(values):
        pixels[flags] = color
    return pixels


def find_nonfinite(values: Array) -> list[tuple[str, Color, Array]]:
    """Return the name, the colour and the mask of each kind of value that is not finite."""
    return [
        ("nan", NAN, np.isnan(values)),
        ("+inf", POSITIVE_INF, values == np.inf),
        ("-inf", NEGATIVE_INF, values == -np.inf),
    ]
