"""TOSA's data types, and how each is stored in a .npy file."""

from __future__ import annotations

from typing import NamedTuple

from tensorprint.dtypes import FLOAT_FORMATS, FloatFormat


class DataType(NamedTuple):
    dtype: str  # what its values are read as
    stored_as: tuple[str, ...]  # .npy type strings, without the byte order
    format: FloatFormat | None = None
    packed_bits: int | None = None
    flushes: bool = False  # whether a subnormal may be given as zero
    lowest: float | None = None  # if it is not minus the largest


def _real(
    dtype: str, *stored_as: str, packed_bits: int | None = None, flushes: bool = False
) -> DataType:
    return DataType(dtype, stored_as, FLOAT_FORMATS[dtype], packed_bits, flushes)


def _integer(size: int) -> DataType:
    return DataType(f"int{8 * size}", (f"i{size}", f"u{size}"))


DATA_TYPES = {
    "FP32": _real("float32", "f4", flushes=True),
    "FP16": _real("float16", "f2", flushes=True),
    "BF16": _real("bfloat16", "V2", flushes=True),
    "FP8E4M3": _real("float8_e4m3fn", "V1", "u1"),
    "FP8E5M2": _real("float8_e5m2", "u1", "V1", "f1"),
    "FP6E2M3": _real("float6_e2m3fn", "u1", packed_bits=6),
    "FP6E3M2": _real("float6_e3m2fn", "u1", packed_bits=6),
    "FP4E2M1": _real("float4_e2m1fn", "u1", packed_bits=4),
    "FP8UE8M0": _real("float8_e8m0fnu", "V1", "u1"),
    "MXINT8": DataType(
        "int8", ("u1", "i1"), FloatFormat("MXINT8", 8, 0, -6, 127 / 64, False, "none"), lowest=-2
    ),
    "BOOL": DataType("bool", ("b1",)),
    "INT4": _integer(1),
    "INT8": _integer(1),
    "INT16": _integer(2),
    "INT32": _integer(4),
    "INT48": _integer(8),
    "INT64": _integer(8),
    "SHAPE": _integer(8),
}
