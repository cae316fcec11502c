"""Saving both sides of a failure, in the format that `docs/formats.md` describes."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from tensorprint import trees
from tensorprint.api.dumps import write_dump
from tensorprint.sources.resolve import is_tensor

_MAX_ID_LENGTH = 80  # characters, well within the limit of any file system on a name


def save_failure(folder: Path, test_id: str, actual: object, expected: object) -> list[Path]:
    """Write both sides into a folder that is named for the test. Return the two paths."""
    readable_id = re.sub(r"[^A-Za-z0-9_]+", "-", test_id)[-_MAX_ID_LENGTH:].strip("-")
    # The hash keeps apart the ids that differ only in what a file's name cannot hold.
    digest = hashlib.sha256(ascii(test_id).encode()).hexdigest()[:8]
    test_folder = folder / f"{readable_id}-{digest}"
    test_folder.mkdir(parents=True, exist_ok=True)
    paths = [test_folder / "actual.npz", test_folder / "expected.npz"]
    for path, side in zip(paths, (actual, expected), strict=True):
        is_tree = trees.children(side, is_tensor, objects=True) is not None
        leaves = trees.leaves(side, is_tensor, objects=True) if is_tree else {"tensor": side}
        write_dump(path, leaves, {"test": test_id})
    return paths
