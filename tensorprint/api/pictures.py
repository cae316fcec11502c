"""Adding pictures to a comparison's result. A picture is the data for the HTML page's heatmaps.

Gathering it takes an extra pass over the tensors.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.options import TensorPair
from tensorprint.dtypes import Array
from tensorprint.nditer import Index, Region
from tensorprint.reports.comparison.records import Leaf, Record
from tensorprint.reports.page.budget import share_among_failures
from tensorprint.sources import devices
from tensorprint.sources.base import Source
from tensorprint.summary.fit_picture import MAX_PICTURE_BYTES, can_draw, choose_plane, fit_picture

# "auto" draws in a notebook, and elsewhere only as far as that is quick.
PictureMode: TypeAlias = Literal["auto", "always", "never"]

# Outside a notebook, "auto" draws at most this many elements in all: about a tenth of a second.
_MAX_UNASKED_SIZE = 2**22
# Two tensors that agree get a picture only up to this size, where it costs next to nothing.
_MAX_PASSING_SIZE = 2**16
# A sparse pair of more elements was compared by its entries, and is too large to read densely.
_MAX_SPARSE_SIZE = 2**24
_RULE_BLOCK_SIZE = 2**16  # The rule may work in several float64 buffers of this size.


def add_pictures(
    record: Record, tensor_pairs: Mapping[str | None, TensorPair], mode: PictureMode
) -> Record:
    """Return the record with a picture on each leaf that differs, within a page's size limit.

    A large tensor on a GPU gets none, since it would have to be copied to the host. A lazy tensor
    that would have to be computed again gets one only in the mode "always". For a leaf without a
    picture, the page draws the counts of mismatches that the comparison already has.
    """
    if mode == "never":
        return record
    size_left = math.inf if mode == "always" or _is_in_notebook() else _MAX_UNASKED_SIZE
    if isinstance(record, Leaf):
        if mode == "auto" and record.result.values_pass:
            size_left = _MAX_PASSING_SIZE
        if record.result.size <= size_left and _can_draw_pair(tensor_pairs[None], mode):
            return _add_picture(record, tensor_pairs[None], MAX_PICTURE_BYTES)
        return record

    leaves = dict(record.leaves)
    for path, max_bytes in share_among_failures(record).items():
        size = leaves[path].result.size
        if size <= size_left and _can_draw_pair(tensor_pairs[path], mode):
            leaves[path] = _add_picture(leaves[path], tensor_pairs[path], max_bytes)
            size_left -= size
    return record._replace(leaves=leaves)


def _is_in_notebook() -> bool:
    if "IPython" not in sys.modules:
        return False
    from tensorprint.api import notebook  # Only now, since it imports all of `show`.

    return notebook.is_open()


def _can_draw_pair(tensor_pair: TensorPair, mode: PictureMode) -> bool:
    sides = (tensor_pair.actual, tensor_pair.expected)
    if tensor_pair.shapes_differ or not all(map(can_draw, sides)):
        return False
    return all(_can_read_again(side, mode) for side in sides)


def _can_read_again(source: Source, mode: PictureMode) -> bool:
    """Return whether reading the tensor a second time is cheap enough for this mode."""
    if source.on_device() is not None:
        return source.nbytes <= devices.LEAST_BYTES
    if source.size > _MAX_SPARSE_SIZE and source.entries() is not None:
        return False
    return mode == "always" or not source.is_lazy or source.portable


def _add_picture(leaf: Leaf, tensor_pair: TensorPair, max_bytes: int) -> Leaf:
    result = leaf.result
    picture = fit_picture(
        tensor_pair.sources,
        max_bytes,
        choose_plane(result.actual.shape),
        focus=None if result.worst is None else result.worst.index,
        find_mismatches=_MismatchFinder(tensor_pair.comparator, result.box),
    )
    return leaf._replace(picture=picture)


@dataclasses.dataclass(frozen=True)
class _MismatchFinder:
    """Returns the mask of the mismatches in a region, or None if the region cannot have any.

    `box` holds the lowest and highest index of all mismatches. Only the elements in it are tested.
    """

    comparator: Comparator
    box: tuple[Index, Index] | None

    def __call__(self, region: Region, arrays: Sequence[Array]) -> Array | None:
        if self.box is None:
            return None
        overlap = []
        for part, low, high in zip(region, *self.box, strict=True):
            if part.stop <= low or part.start > high:
                return None
            overlap.append(slice(max(low - part.start, 0), high + 1 - part.start))
        mismatches = np.zeros(arrays[0].shape, bool)
        boxed = [array[tuple(overlap)] for array in arrays]
        for piece in nditer.row_major_blocks(boxed[0].shape, _RULE_BLOCK_SIZE):
            pieces = [array[piece] for array in boxed]
            mismatches[tuple(overlap)][piece] = self.comparator.mismatches(pieces)
        return mismatches
