"""The size limit of a page with many tensors, and how their pictures share it."""

from __future__ import annotations

from collections.abc import Mapping

from tensorprint.reports.comparison.records import Tree
from tensorprint.summary.fit_picture import MAX_PICTURE_BYTES

MAX_COMPARISON_PAGE_BYTES = 10_000_000
MAX_TREE_PAGE_BYTES = 5_000_000  # Smaller, since a notebook saves one for each `show(model)`.
# The pictures' share of a page. Base64 grows it to a half; the rest is for the rows and reports.
_PICTURE_SHARE = 3 / 8
# With less, a map has too few blocks to show where anything is.
_MIN_PICTURE_BYTES = 3_000
_MAX_ELEMENT_BYTES = 17  # Two float64 values and their flags.


def share_among_failures(tree: Tree) -> dict[str, int]:
    """Return, by path, the bytes that the picture of each failing leaf may take."""
    sizes = {
        path: leaf.result.size for path, leaf in tree.leaves.items() if not leaf.result.values_pass
    }
    return share_picture_bytes(sizes, MAX_COMPARISON_PAGE_BYTES)


def share_picture_bytes(sizes: Mapping[str, int], max_page_bytes: int) -> dict[str, int]:
    """Return the bytes that each tensor's picture may take, given its number of elements.

    The shares are equal, but what a small tensor cannot use goes to the others. If there are too
    many tensors for all to be drawn, the later ones are left out.
    """
    remaining = int(max_page_bytes * _PICTURE_SHARE)
    names = list(sizes)[: remaining // _MIN_PICTURE_BYTES]
    shares: dict[str, int] = {}
    for name in sorted(names, key=sizes.__getitem__):
        equal_share = remaining // (len(names) - len(shares))
        needed = max(sizes[name] * _MAX_ELEMENT_BYTES, _MIN_PICTURE_BYTES)
        shares[name] = min(equal_share, needed, MAX_PICTURE_BYTES)
        remaining -= shares[name]
    return shares
