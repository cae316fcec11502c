"""Arrays in the form that `formatting/assets/data.js` decodes. No value is rounded on the way."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array


def encode_side(values: Array, mask: Array | None) -> dict[str, Any]:
    """Return the JSON data of one tensor's flat values, with its mask if it has one."""
    info = dtypes.info(values.dtype)
    side: dict[str, Any] = {}
    if info.format is not None and info.format.bits > 64:
        side["texts"] = [str(value).strip("()") for value in values]
        values = _clip_to_float64(values)
    if info.kind == "complex":
        wide = dtypes.widen(values)
        side["real"], side["imag"] = encode_array(wide.real), encode_array(wide.imag)
    else:
        side["real"] = encode_array(values)
    if mask is not None:
        side["mask"] = encode_array(mask)
    return side


def encode_array(values: Array) -> dict[str, Any]:
    """Return a flat array of real numbers of up to 64 bits, as little-endian bytes in base64."""
    info = dtypes.info(values.dtype)
    if info.kind == "bool":
        type_code, stored = "bits", np.packbits(values, bitorder="little")
    elif info.name == "float16":
        type_code, stored = "f2", values
    elif info.kind == "float" and info.bits <= 16:
        # bfloat16, which is the upper half of a float32, holds every narrower format exactly.
        upper_half = dtypes.widen(values).view(np.uint32) >> 16
        type_code, stored = "bf16", upper_half.astype(np.uint16)
    else:
        stored = dtypes.widen(values)
        type_code = stored.dtype.str[1:]
    raw = stored.astype(stored.dtype.newbyteorder("<")).tobytes()
    return {"type": type_code, "size": values.size, "base64": base64.b64encode(raw).decode()}


def encode_counts(counts: Array) -> dict[str, Any]:
    """Return flat counts or positions, in the narrowest type that the script reads as numbers."""
    largest = int(counts.max(initial=0))
    return encode_array(counts.astype(np.min_scalar_type(largest) if largest < 2**32 else "f8"))


def _clip_to_float64(values: Array) -> Array:
    """Return long doubles as float64 or complex128, such that the finite ones stay finite."""
    parts = np.ascontiguousarray(values).view(values.real.dtype)
    largest = np.finfo(np.float64).max
    clipped = np.where(np.isfinite(parts), np.clip(parts, -largest, largest), parts)
    narrow: Array = clipped.astype(np.float64)
    return narrow.view(np.complex128) if values.dtype.kind == "c" else narrow
