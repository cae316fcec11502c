"""TOSA's data types, and how each is stored in a .npy file."""

from __future__ import annotations

from typing import NamedTuple

from tensorprint.dtypes import FLOAT_FORMATS, FloatFormat


class DataType(NamedTuple):
    """One of TOSA's data types."""

    dtype: str  # what its values are read as
    stored_as: tuple[str, ...]  # .npy type strings, without the byte order
    format: FloatFormat | None = None
    packed_bits: int | None = None
    flushes: bool = False  # whether a subnormal may be given as zero
    lowest: float | None = None  # the lowest value, if that is not minus the largest


def _float_type(
    dtype: str, *stored_as: str, packed_bits: int | None = None, flushes: bool = False
) -> DataType:
    return DataType(dtype, stored_as, FLOAT_FORMATS[dtype], packed_bits, flushes)


def _integer_type(size: int) -> DataType:
    return DataType(f"int{8 * size}", (f"i{size}", f"u{size}"))


DATA_TYPES = {
    "FP32": _float_type("float32", "f4", flushes=True),
    "FP16": _float_type("float16", "f2", flushes=True),
    "BF16": _float_type("bfloat16", "V2", flushes=True),
    "FP8E4M3": _float_type("float8_e4m3fn", "V1", "u1"),
    "FP8E5M2": _float_type("float8_e5m2", "u1", "V1", "f1"),
    "FP6E2M3": _float_type("float6_e2m3fn", "u1", packed_bits=6),
    "FP6E3M2": _float_type("float6_e3m2fn", "u1", packed_bits=6),
    "FP4E2M1": _float_type("float4_e2m1fn", "u1", packed_bits=4),
    "FP8UE8M0": _float_type("float8_e8m0fnu", "V1", "u1"),
    "MXINT8": DataType(
        "int8", ("u1", "i1"), FloatFormat("MXINT8", 8, 0, -6, 127 / 64, False, "none"), lowest=-2
    ),
    "BOOL": DataType("bool", ("b1",)),
    "INT4": _integer_type(1),
    "INT8": _integer_type(1),
    "INT16": _integer_type(2),
    "INT32": _integer_type(4),
    "INT48": _integer_type(8),
    "INT64": _integer_type(8),
    "SHAPE": _integer_type(8),
}
