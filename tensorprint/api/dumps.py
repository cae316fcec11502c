"""Writing named tensors as an .npz with a manifest, in the format that `docs/formats.md` describes."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.api.files import written_whole
from tensorprint.dtypes import Array, DType
from tensorprint.sources import map_reduce
from tensorprint.sources.base import ArraySource, Source, split_mask
from tensorprint.sources.readers.npz import DUMP_MANIFEST, DUMP_VERSION
from tensorprint.sources.resolve import as_leaf_source


def write_dump(path: Path, tensors: Mapping[str, object], fields: Mapping[str, Any]) -> None:
    """`fields` go into the manifest. A tensor that has several names is written once."""
    with written_whole(path) as file, zipfile.ZipFile(file, "w") as archive:
        saved: dict[int, dict[str, Any]] = {}
        for name, leaf in tensors.items():
            if id(leaf) not in saved:
                saved[id(leaf)] = _save(archive, f"arr_{len(saved)}", name, leaf)
        entries = [saved[id(leaf)] | {"name": name} for name, leaf in tensors.items()]
        archive.writestr(
            DUMP_MANIFEST,
            json.dumps({"version": DUMP_VERSION, **fields, "tensors": entries}, indent=1),
        )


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
        for region in nditer.row_major_blocks(source.shape, map_reduce.TASK_SIZE):
            values = source.read(region)
            is_masked |= type(values) is not np.ndarray
            file.write(convert(values).tobytes())
    return is_masked
