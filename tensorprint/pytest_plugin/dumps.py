"""Saving both sides of a failure, in the format that `docs/formats.md` describes."""

from __future__ import annotations

import hashlib
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer, trees
from tensorprint.api.files import written_whole
from tensorprint.dtypes import Array, DType
from tensorprint.sources import passes
from tensorprint.sources.base import ArraySource, Source, split_mask
from tensorprint.sources.readers.npz import DUMP_MANIFEST, DUMP_VERSION
from tensorprint.sources.resolve import as_leaf_source, is_tensor


def save_failure(folder: Path, test_id: str, actual: object, expected: object) -> list[Path]:
    # The hash keeps apart the ids that differ only in what a file's name cannot hold.
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", test_id)[-80:].strip("-")
    case = folder / f"{readable}-{hashlib.sha256(ascii(test_id).encode()).hexdigest()[:8]}"
    case.mkdir(parents=True, exist_ok=True)
    paths = [case / "actual.npz", case / "expected.npz"]
    for path, side in zip(paths, (actual, expected), strict=True):
        is_tree = trees.children(side, is_tensor, objects=True) is not None
        with written_whole(path) as file, zipfile.ZipFile(file, "w") as archive:
            leaves = trees.leaves(side, is_tensor, objects=True) if is_tree else {"tensor": side}
            entries = [
                _save(archive, f"arr_{nth}", name, leaf)
                for nth, (name, leaf) in enumerate(leaves.items())
            ]
            manifest = {"version": DUMP_VERSION, "test": test_id, "tensors": entries}
            archive.writestr(DUMP_MANIFEST, json.dumps(manifest, indent=1))
    return paths


def _save(archive: zipfile.ZipFile, member: str, name: str, leaf: object) -> dict[str, Any]:
    source = as_leaf_source(leaf).with_values()
    if source.dtype.hasobject:  # As text, since pickles are never read back.
        objects = np.asarray(source.read(nditer.whole(source.shape))).astype(object)
        source = ArraySource(np.array([str(x) for x in objects.ravel()], str).reshape(source.shape))
    entry, stored = {"name": name, "member": member}, source.dtype
    if dtypes.info(stored).extension:
        entry["dtype"], stored = dtypes.info(stored).name, np.dtype(f"u{stored.itemsize}")
    if _write(archive, member, source, stored, lambda values: np.asarray(values).view(stored)):
        entry["mask"] = f"{member}_mask"
        _write(archive, entry["mask"], source, np.dtype(bool), _mask)
    return entry


def _mask(values: Array) -> Array:
    mask = split_mask(values)[1]
    return np.zeros(values.shape, bool) if mask is None else mask


def _write(
    archive: zipfile.ZipFile,
    member: str,
    source: Source,
    dtype: DType,
    convert: Callable[[Array], Array],
) -> bool:
    """Write one .npy block by block. Whether any block was masked."""
    is_masked = False
    with archive.open(f"{member}.npy", "w", force_zip64=True) as file:
        header = {
            "descr": np.lib.format.dtype_to_descr(dtype),
            "fortran_order": False,
            "shape": source.shape,
        }
        np.lib.format.write_array_header_1_0(file, header)
        for region in nditer.row_major_blocks(source.shape, passes.TASK_SIZE):
            values = source.read(region)
            is_masked |= type(values) is not np.ndarray
            file.write(convert(values).tobytes())
    return is_masked
