"""Reading untyped bytes as the dtype that a user names, and detecting packed sub-byte values."""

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
from tensorprint.sources.views import Reshaped, Retyped, unpack

_PER_BYTE = re.compile(r"(.+)_x([124])")  # as in torch's float4_e2m1fn_x2


def is_untyped(dtype: DType) -> bool:
    """Return whether `dtype` is raw bytes, which is how NumPy saves the types of ml_dtypes."""
    return dtype.type is np.void and dtype.names is None and dtype.itemsize > 0


class Bits(NamedTuple):
    """The dtype that a user names for some raw bits, and whether several values share a byte."""

    dtype: DType
    is_packed: bool | None = None  # None if that has to be detected from the data

    @classmethod
    def parse(cls, spec: object) -> Bits:
        """Parse a dtype, whose name may end in the number of values per byte, as in `int4_x2`."""
        name = str(spec).removeprefix("torch.") if type(spec).__module__ == "torch" else spec
        if not isinstance(name, str) or not (match := _PER_BYTE.fullmatch(name)):
            return cls(dtypes.parse_dtype(spec))
        per_byte = int(match[2])
        bits = cls(dtypes.parse_dtype(match[1]), is_packed=per_byte > 1)
        if not bits.width or (bits.is_packed and bits.width * per_byte != 8):
            raise BadValueError(
                f"dtype {name!r} is unknown: {per_byte} such values do not fill a byte"
            )
        return bits

    @property
    def width(self) -> int | None:
        """The number of bits in a value if that is under 8, and otherwise None."""
        type_info = dtypes.info(self.dtype)
        return type_info.bits if type_info.extension and type_info.bits < 8 else None

    @property
    def packing_advice(self) -> str:
        """The clause of an error message that tells the user how to state the packing."""
        name = dtypes.info(self.dtype).name
        packed = f"{name}_x{8 // self.width} for packed values, or " if self.width in (2, 4) else ""
        return f"give the dtype as {packed}{name}_x1 for one value a byte"

    def fits(self, stored: DType) -> bool:
        """Return whether elements of the dtype `stored` can be viewed as this dtype."""
        is_number = dtypes.info(self.dtype).kind != "text" and not stored.hasobject
        return is_number and self.dtype.itemsize == stored.itemsize

    def reinterpret(self, source: Source, label: object) -> Source:
        """View the bits of `source` as this dtype, and unpack them if need be.

        `label` names the source in error messages.
        """
        if source.dtype == self.dtype:
            return source
        if not self.fits(source.dtype):
            raise BadValueError(
                f"{label} holds {source.dtype.itemsize}-byte elements ({source.dtype_name}),"
                f" which cannot be read as {dtypes.info(self.dtype).name};"
                " the dtype names what the bits are, and converts nothing"
            )
        if self.width is None or not self.are_packed_in(source, label):
            return Retyped(source, self.dtype)
        row_bytes = source.shape[-1] if source.shape else 1
        if row_bytes * 8 % self.width:
            raise PackingError(
                label, f"its rows do not hold a whole number of {self.width}-bit values"
            )
        codes = Retyped(source, np.dtype(np.uint8))
        return unpack(codes if source.shape else Reshaped(codes, (1,)), self.dtype)

    def are_packed_in(self, source: Source, label: object, *, if_zeros: bool | None = None) -> bool:
        """Return whether each byte of `source` holds several values.

        A value with a byte to itself leaves the high bits clear, or fills them with its sign. Bytes
        that are all zero do not tell: they give `if_zeros`, or an error if that is None.
        """
        if self.is_packed is not None:
            return self.is_packed
        extremes = map_reduce.run(
            [source], _find_byte_extremes, _merge_extremes, until=self._uses_high_bits
        )
        # NumPy saves ml_dtypes' own arrays untyped, and those take a byte for each value.
        if extremes != (0, 0) or is_untyped(source.dtype) or not source.size:
            return self._uses_high_bits(extremes)
        if if_zeros is None:
            raise PackingError(
                label, f"it is all zeros, which do not tell if it is packed; {self.packing_advice}"
            )
        return if_zeros

    def _uses_high_bits(self, extremes: tuple[int, int]) -> bool:
        """Return whether bytes with this minimum and maximum, as int8, exceed one value's range."""
        assert self.width is not None
        lowest, highest = extremes
        if lowest >= 0:
            return bool(highest >= 2**self.width)
        is_signed = dtypes.info(self.dtype).wide.kind == "i"
        half_range = 2 ** (self.width - 1)
        return bool(not is_signed or lowest < -half_range or highest >= half_range)


class PackingError(BadValueError):
    """Bytes cannot be unpacked. `reason` is the message without the label of their source."""

    def __init__(self, label: object, reason: str) -> None:
        super().__init__(label, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.reason}"


def _find_byte_extremes(region: Region, arrays: Sequence[Array]) -> tuple[int, int]:
    codes = np.asarray(arrays[0]).view(np.int8)
    return int(codes.min()), int(codes.max())


def _merge_extremes(extremes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    lowest = min((low for low, _ in extremes), default=0)
    highest = max((high for _, high in extremes), default=0)
    return lowest, highest
