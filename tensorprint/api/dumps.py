"""Writing named tensors as an .npz with a manifest, in the format that `docs/formats.md` describes."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.api.files import write_atomically
from tensorprint.dtypes import Array, DType
from tensorprint.sources import map_reduce
from tensorprint.sources.base import ArraySource, Source, split_mask
from tensorprint.sources.readers.npz import DUMP_MANIFEST, DUMP_VERSION
from tensorprint.sources.resolve import as_leaf_source


def write_dump(path: Path, tensors: Mapping[str, object], fields: Mapping[str, Any]) -> None:
    """Write the tensors to `path`, and add `fields` to the JSON manifest.

    A tensor that appears under several names is stored once.
    """
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        saved: dict[int, dict[str, Any]] = {}
        for name, leaf in tensors.items():
            if id(leaf) not in saved:
                saved[id(leaf)] = _save_tensor(archive, f"arr_{len(saved)}", name, leaf)
        entries = [saved[id(leaf)] | {"name": name} for name, leaf in tensors.items()]
        archive.writestr(
            DUMP_MANIFEST,
            json.dumps({"version": DUMP_VERSION, **fields, "tensors": entries}, indent=1),
        )


def _save_tensor(archive: zipfile.ZipFile, member: str, name: str, leaf: object) -> dict[str, Any]:
    """Write one tensor, and its mask if it has one. Return its entry in the manifest."""
    source = as_leaf_source(leaf).with_values()
    if source.dtype.hasobject:  # Objects are saved as text, since pickles are never read back.
        objects = np.asarray(source.read_whole()).astype(object)
        source = ArraySource(np.array([str(x) for x in objects.ravel()], str).reshape(source.shape))
    entry = {"name": name, "member": member}
    stored_dtype = source.dtype
    if dtypes.info(source.dtype).extension:  # .npy cannot name these types, so it holds their bits.
        entry["dtype"] = dtypes.info(source.dtype).name
        stored_dtype = np.dtype(f"u{source.dtype.itemsize}")
    is_masked = _write_npy(
        archive, member, source, stored_dtype, lambda block: np.asarray(block).view(stored_dtype)
    )
    if is_masked:
        entry["mask"] = f"{member}_mask"
        _write_npy(archive, entry["mask"], source, np.dtype(bool), _get_mask)
    return entry


def _get_mask(values: Array) -> Array:
    mask = split_mask(values)[1]
    return np.zeros(values.shape, bool) if mask is None else mask


def _write_npy(
    archive: zipfile.ZipFile,
    member: str,
    source: Source,
    dtype: DType,
    convert: Callable[[Array], Array],
) -> bool:
    """Write `convert` of each block to one .npy member. Return whether any block was masked."""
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
