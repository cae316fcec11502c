"""Giving bare bits their type, and telling packed narrow values from those that take a byte each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadValueError
from tensorprint.nditer import Region
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Source
from tensorprint.sources.views import Reshaped, Retyped, unpacked

_PER_BYTE = re.compile(r"(.+)_x([124])")  # as in torch's float4_e2m1fn_x2


def is_untyped(dtype: DType) -> bool:
    return dtype.type is np.void and dtype.names is None and dtype.itemsize > 0


class Bits(NamedTuple):
    """What a user says that some bits are."""

    dtype: DType
    is_packed: bool | None = None  # None where the data has to tell

    @classmethod
    def named(cls, spec: object) -> Bits:
        name = str(spec).removeprefix("torch.") if type(spec).__module__ == "torch" else spec
        if not isinstance(name, str) or not (match := _PER_BYTE.fullmatch(name)):
            return cls(dtypes.parse_dtype(spec))
        bits = cls(dtypes.parse_dtype(match[1]), match[2] != "1")
        if not bits.width or (bits.is_packed and bits.width * int(match[2]) != 8):
            raise BadValueError(
                f"dtype {name!r} is unknown: {match[2]} such values do not fill a byte"
            )
        return bits

    @property
    def width(self) -> int | None:
        """The bits of a value, if it is narrower than a byte."""
        described = dtypes.info(self.dtype)
        return described.bits if described.extension and described.bits < 8 else None

    @property
    def ways(self) -> str:
        name = dtypes.info(self.dtype).name
        packed = f"{name}_x{8 // self.width} for packed values, or " if self.width in (2, 4) else ""
        return f"give the dtype as {packed}{name}_x1 for one value a byte"

    def fits(self, stored: DType) -> bool:
        is_number = dtypes.info(self.dtype).kind != "text" and not stored.hasobject
        return is_number and self.dtype.itemsize == stored.itemsize

    def of(self, source: Source, label: object) -> Source:
        """The values that `source` holds the bits of."""
        if source.dtype == self.dtype:
            return source
        if not self.fits(source.dtype):
            raise BadValueError(
                f"{label} holds {source.dtype.itemsize}-byte elements ({source.dtype_name}),"
                " which cannot be read as"
                f" {dtypes.info(self.dtype).name}; the dtype names what the bits are, and converts nothing"
            )
        if self.width is None or not self.are_packed_in(source, label):
            return Retyped(source, self.dtype)
        if (source.shape or (1,))[-1] * 8 % self.width:
            raise BadValueError(
                f"{label}: its rows do not hold a whole number of {self.width}-bit values"
            )
        codes = Retyped(source, np.dtype(np.uint8))
        return unpacked(codes if source.shape else Reshaped(codes, (1,)), self.dtype)

    def are_packed_in(self, source: Source, label: object, *, if_zeros: bool | None = None) -> bool:
        """Values that take a byte each leave its high bits clear, or as copies of their sign."""
        if self.is_packed is not None:
            return self.is_packed
        assert self.width is not None
        is_signed = dtypes.info(self.dtype).wide.kind == "i"
        low, high = -(2**self.width // 2) * is_signed, 2**self.width

        def evidence(region: Region, arrays: Sequence[Array]) -> tuple[int, int]:
            codes = np.asarray(arrays[0]).view(np.int8)
            return int(codes.min()), int(codes.max())

        def merge(ends: Sequence[tuple[int, int]]) -> tuple[int, int]:
            return min((end[0] for end in ends), default=0), max(
                (end[1] for end in ends), default=0
            )

        def is_full(ends: tuple[int, int]) -> bool:
            return bool(ends[0] < low or ends[1] >= (high // 2 if ends[0] < 0 else high))

        ends = map_reduce.run([source], evidence, merge, until=is_full)
        # NumPy saves ml_dtypes' own arrays untyped, and those take a byte for each value.
        if ends != (0, 0) or is_untyped(source.dtype) or not source.size:
            return is_full(ends)
        if if_zeros is None:
            raise BadValueError(
                f"{label}: it is all zeros, which do not tell if it is packed; {self.ways}"
            )
        return if_zeros
