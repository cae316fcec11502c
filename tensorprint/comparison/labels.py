"""Where both tensors name their axes or carry coordinates, those must agree too."""

from __future__ import annotations

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.comparators import WithinTolerance
from tensorprint.comparison.tolerance import ToleranceFormula
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source


def label_faults(actual: Source, expected: Source) -> tuple[str, ...]:
    if actual.shape != expected.shape:
        return ()
    pairs = zip(actual.dims or (), expected.dims or (), strict=False)
    if any(None not in names and names[0] != names[1] for names in pairs):
        dims = [f"({', '.join(map(str, side.dims or ()))})" for side in (actual, expected)]
        return (text.escaped(f"dims {dims[0]} are not the expected {dims[1]}"),)
    for key in (key for key in actual.ticks if key in expected.ticks):
        ours, theirs = (_whole(side.ticks[key]) for side in (actual, expected))
        name = key if isinstance(key, str) else (actual.dims and actual.dims[key]) or f"axis {key}"
        if ours.shape != theirs.shape:
            return (text.escaped(f"the labels of {name} have another shape than expected"),)
        same = WithinTolerance("", True, ToleranceFormula(0, 0))
        for at in np.flatnonzero(same.mismatches([ours, theirs]))[:1]:
            found, wanted = (text.shortened(str(side.ravel()[at]), 30) for side in (ours, theirs))
            return (text.escaped(f"the labels of {name} differ, first {found} against {wanted}"),)
    return ()


def _whole(ticks: object) -> Array:
    source = as_source(ticks)
    return source.read(nditer.whole(source.shape))
