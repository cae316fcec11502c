"""zarr arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorprint.sources.base import SlicedSource, Source


def adapt(array: Any) -> Source:
    """Return the source for a zarr array."""
    return SlicedSource(array.shape, np.dtype(array.dtype), array.__getitem__, array.chunks)
