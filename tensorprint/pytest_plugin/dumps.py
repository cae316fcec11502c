"""Saving both sides of a failure, in the format that `docs/formats.md` describes."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from tensorprint import trees
from tensorprint.api.dumps import write_dump
from tensorprint.sources.resolve import is_tensor


def save_failure(folder: Path, test_id: str, actual: object, expected: object) -> list[Path]:
    # The hash keeps apart the ids that differ only in what a file's name cannot hold.
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", test_id)[-80:].strip("-")
    case = folder / f"{readable}-{hashlib.sha256(ascii(test_id).encode()).hexdigest()[:8]}"
    case.mkdir(parents=True, exist_ok=True)
    paths = [case / "actual.npz", case / "expected.npz"]
    for path, side in zip(paths, (actual, expected), strict=True):
        is_tree = trees.children(side, is_tensor, objects=True) is not None
        leaves = trees.leaves(side, is_tensor, objects=True) if is_tree else {"tensor": side}
        write_dump(path, leaves, {"test": test_id})
    return paths
