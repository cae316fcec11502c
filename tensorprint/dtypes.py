"""Number formats as a table of data, and the exact conversions that follow from it."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensorprint.errors import BadTypeError, BadValueError, did_you_mean
from tensorprint.scratch import scratch

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
DType: TypeAlias = "np.dtype[Any]"
Kind: TypeAlias = Literal["bool", "int", "float", "complex", "text"]


class FloatFormat(NamedTuple):
    """A binary floating-point format: its precision, its range and its special values."""

    short_name: str
    bits: int
    mantissa_bits: int
    min_exponent: int  # the exponent of the smallest normal value
    largest: float
    has_infinity: bool = True
    # Which bit patterns mean NaN: none, exactly one, or some of either sign.
    nan_codes: Literal["none", "one", "signed"] = "signed"
    signed: bool = True

    @property
    def epsilon(self) -> float:
        return 2.0**-self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    def spacing(self, values: Array) -> Array:
        """Return the size of one ulp at each value, as if the format had no largest value."""
        if values.dtype == np.float64:  # Masking the mantissa off is much quicker than frexp.
            binade = (values.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
            ulps: Array = np.maximum(binade, self.smallest_normal) * self.epsilon
            return ulps
        exponent = np.where(values == 0, self.min_exponent, np.frexp(values)[1] - 1)
        exponent = np.maximum(exponent, self.min_exponent) - self.mantissa_bits
        gaps: Array = np.ldexp(np.ones((), values.dtype), exponent)
        return gaps

    def rounded(self, values: Array, *, truncate: bool = False) -> Array:
        """Round float64 `values` to this format's precision. The caller handles overflow."""
        gap = self.spacing(values)
        with np.errstate(all="ignore"):
            result = (np.trunc if truncate else np.rint)(values / gap) * gap
        return np.where(np.isfinite(values), result, values)


FLOAT_FORMATS = {
    "float64": FloatFormat("FP64", 64, 52, -1022, 1.7976931348623157e308),
    "float32": FloatFormat("FP32", 32, 23, -126, 2.0**128 - 2.0**104),
    "float16": FloatFormat("FP16", 16, 10, -14, 65504.0),
    "bfloat16": FloatFormat("BF16", 16, 7, -126, 2.0**128 - 2.0**120),
    "float8_e5m2": FloatFormat("BF8", 8, 2, -14, 57344.0),
    "float8_e4m3fn": FloatFormat("FP8", 8, 3, -6, 448.0, False),
    "float8_e4m3": FloatFormat("FP8_E4M3_IEEE", 8, 3, -6, 240.0),
    "float8_e3m4": FloatFormat("FP8_E3M4", 8, 4, -2, 15.5),
    "float8_e4m3fnuz": FloatFormat("FP8_FNUZ", 8, 3, -7, 240.0, False, "one"),
    "float8_e5m2fnuz": FloatFormat("BF8_FNUZ", 8, 2, -15, 57344.0, False, "one"),
    "float8_e4m3b11fnuz": FloatFormat("FP8_B11_FNUZ", 8, 3, -10, 30.0, False, "one"),
    "float8_e5m3fnu": FloatFormat("FP8_E5M3", 8, 3, -14, 114688.0, False, "one", False),
    "float8_e8m0fnu": FloatFormat("FP8_E8M0", 8, 0, -127, 2.0**127, False, "one", False),
    "float6_e2m3fn": FloatFormat("FP6", 6, 3, 0, 7.5, False, "none"),
    "float6_e3m2fn": FloatFormat("BF6", 6, 2, -2, 28.0, False, "none"),
    "float4_e2m1fn": FloatFormat("FP4", 4, 1, 0, 6.0, False, "none"),
}
_COMPLEX_PARTS = {"complex32": "float16", "bcomplex32": "bfloat16"}
_LOOKUP_BATCH = 2**17  # elements; their indices take 1 MB, which stays in the cache
_INTEGER_WIDTHS = (1, 2, 4, 8, 16, 32, 64)
_NAMES_BY_SHORT_NAME = {
    **{fmt.short_name: name for name, fmt in FLOAT_FORMATS.items()},
    **{f"I{bits}": f"int{bits}" for bits in _INTEGER_WIDTHS},
    **{f"U{bits}": f"uint{bits}" for bits in _INTEGER_WIDTHS},
    **{f"C{bits}": f"complex{bits}" for bits in (32, 64, 128, 256)},
    "FP128": "float128",
    "BC32": "bcomplex32",
    "BOOL": "bool",
}
_SHORT_NAMES = {name: short for short, name in _NAMES_BY_SHORT_NAME.items()}
# NumPy's "i4" counts bytes, while a kernel writer's "I8" counts bits. "i8" could mean either, so it
# is refused.
_NUMPY_SPELLINGS = ("i1", "i2", "i4", "u1", "u2", "u4")
_AMBIGUOUS_SPELLINGS = {"i8": "int", "u8": "uint"}
_ALIASES = _NAMES_BY_SHORT_NAME | {"F16": "float16", "F32": "float32", "F64": "float64"}


class TypeInfo(NamedTuple):
    """The facts about a dtype that the rest of the library needs."""

    name: str
    kind: Kind
    bits: int
    wide: DType  # a native NumPy type that holds every value exactly and is fast to work in
    format: FloatFormat | None = None  # for a float, or for the parts of a complex number
    extension: bool = False  # whether ml_dtypes defines the type

    @property
    def short_name(self) -> str:
        return _SHORT_NAMES.get(self.name, self.name.upper())

    @property
    def integer_range(self) -> tuple[int, int]:
        """The smallest and the largest value of an integer or boolean type."""
        if self.wide.kind in "ub":
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1


@cache
def info(dtype: DType) -> TypeInfo:
    """Return the facts about a dtype. Use this, since `dtype.kind` is "V" for most of ml_dtypes."""
    extension = dtype.type.__module__.startswith("ml_dtypes")
    name = dtype.type.__name__ if extension else dtype.name
    bits = dtype.itemsize * 8
    wide: DType
    if name in _COMPLEX_PARTS:
        fmt = FLOAT_FORMATS[_COMPLEX_PARTS[name]]
        return TypeInfo(name, "complex", bits, np.dtype(np.complex64), fmt, True)
    if extension and "int" in name:
        wide = np.dtype(np.uint8 if name.startswith("u") else np.int8)
        return TypeInfo(name, "int", int(name.rpartition("t")[2]), wide, None, True)
    if name in FLOAT_FORMATS:
        wide = np.dtype(np.float64 if bits == 64 else np.float32)
        return TypeInfo(
            name, "float", FLOAT_FORMATS[name].bits, wide, FLOAT_FORMATS[name], extension
        )
    if extension or dtype.kind not in "biufc":
        return TypeInfo(name if dtype.kind in "MmO" else str(dtype), "text", bits, dtype)
    wide = dtype.newbyteorder("=")
    if dtype.kind == "b":
        return TypeInfo(name, "bool", 1, wide)
    if dtype.kind in "iu":
        return TypeInfo(name, "int", bits, wide)
    limits = np.finfo(wide)
    fmt = FLOAT_FORMATS.get(limits.dtype.name) or FloatFormat(
        "FP128", 80 if limits.nmant == 63 else 128, limits.nmant, limits.minexp, math.inf
    )
    return TypeInfo(name, "float" if dtype.kind == "f" else "complex", bits, wide, fmt)


def parse_dtype(spec: object) -> DType:
    """Return the dtype for a NumPy name, a short name ("BF16"), or a NumPy, JAX or torch dtype."""
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if spec is None:  # NumPy would make it float64.
        raise BadTypeError("dtype is None; name one, such as 'float32' or 'BF16'")
    wanted: Any = spec
    if isinstance(spec, str) and (kind := _AMBIGUOUS_SPELLINGS.get(spec)):
        raise BadValueError(
            f"dtype {spec!r} could be {kind}8 or NumPy's {kind}64; write one of those"
        )
    if isinstance(spec, str) and spec not in _NUMPY_SPELLINGS:
        wanted = _ALIASES.get(spec.upper(), spec)
        if wanted in _SHORT_NAMES and not hasattr(np, wanted):
            import ml_dtypes  # Imported late: it takes several times as long as NumPy.

            wanted = getattr(ml_dtypes, wanted, wanted)
    try:
        dtype: DType = np.dtype(wanted)
    except (TypeError, ValueError, SyntaxError):
        if isinstance(wanted, str) and wanted in _SHORT_NAMES:
            raise BadValueError(f"dtype {spec!r} needs a newer ml_dtypes; upgrade it") from None
        hint = did_you_mean(str(spec), [*_SHORT_NAMES, *_NAMES_BY_SHORT_NAME])
        hint = hint or "; use a name such as 'float32', 'bfloat16' or 'FP8'"
        raise BadValueError(f"unknown dtype {spec!r}{hint}") from None
    return dtype


def to_native_order(values: Array) -> Array:
    """Return `values` in this machine's byte order, with every bit kept."""
    dtype = values.dtype
    if dtype.isnative:
        return values
    if not info(dtype).extension:
        return values.astype(dtype.newbyteorder("="))
    # Older ml_dtypes swap bytes wrongly. All of its multi-byte types are made of 16-bit words.
    if dtype.itemsize == 1:
        return values.view(dtype.type)
    words = np.ascontiguousarray(values.view(f"u{dtype.itemsize}")).view(np.uint16)
    return words.byteswap().view(dtype.type).reshape(values.shape)


def native_dtype(dtype: DType) -> DType:
    """Return `dtype` in this machine's byte order."""
    return dtype if dtype.isnative else to_native_order(np.empty(1, dtype)).dtype


def codes(values: Array) -> Array:
    """View the bits of each element as an unsigned integer. Elements may have up to 8 bytes."""
    return values.view(f"u{values.dtype.itemsize}")


def widen(values: Array, buffer: str | None = None) -> Array:
    """Convert `values` exactly to a standard NumPy dtype, such as bfloat16 to float32.

    That dtype is `info(dtype).wide`. Values that already have it are not copied. They must be in
    native byte order. If `buffer` is given, converted floats go into the reusable `scratch` buffer
    of that name, and are valid only until it is used again.
    """
    type_info = info(values.dtype)
    if values.dtype == type_info.wide:
        return values
    if type_info.kind != "float":
        with np.errstate(invalid="ignore"):
            return values.astype(type_info.wide)
    wide = scratch(buffer, values.size, np.float32)
    stored = codes(values).ravel()
    if type_info.name == "bfloat16":
        np.left_shift(stored, 16, out=wide.view(np.uint32), dtype=np.uint32)
        return wide.reshape(values.shape)
    table, target = code_values(values.dtype), wide
    if values.itemsize == 1 and values.size >= _LOOKUP_BATCH and not values.size % 2:
        # Looking up two 8-bit codes at once halves the work.
        table = _code_pair_values(values.dtype)
        stored = stored.view(np.uint16)
        target = wide.view(np.uint64)
    for start in range(0, stored.size, _LOOKUP_BATCH):
        batch = stored[start : start + _LOOKUP_BATCH]
        indices = scratch("indices", batch.size, np.intp)  # `take` would allocate its own.
        indices[...] = batch
        table.take(indices, out=target[start : start + _LOOKUP_BATCH], mode="clip")
    return wide.reshape(values.shape)


def to_float64(values: Array) -> Array:
    """Return the values as float64, or as complex128 if they are complex. longdouble stays as it is."""
    wide = widen(values)
    return wide.astype(np.result_type(wide.dtype, np.float64), copy=False)


@cache
def code_values(dtype: DType) -> Array:
    """Return a look-up table of the float32 value of each bit pattern of an 8- or 16-bit float."""
    every_code = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        return every_code.view(dtype).astype(np.float32)


@cache
def _code_pair_values(dtype: DType) -> Array:
    """Return a table of the two float32 values of each pair of 8-bit floats, as one uint64."""
    return code_values(dtype)[np.arange(2**16, dtype=np.uint16).view(np.uint8)].view(np.uint64)


def unpack_bits(packed: Array, bits: int) -> Array:
    """Unpack a uint8 stream of `bits`-wide values, lowest bit first, to one byte per value."""
    group_bytes = math.lcm(bits, 8) // 8
    padded = np.zeros(-(-packed.size // group_bytes) * group_bytes, np.uint32)
    padded[: packed.size] = packed.ravel()
    groups = padded[::group_bytes].copy()
    for position in range(1, group_bytes):
        groups |= padded[position::group_bytes] << (8 * position)
    elements = np.empty((groups.size, group_bytes * 8 // bits), np.uint8)
    for position in range(elements.shape[1]):
        elements[:, position] = (groups >> (bits * position)) & (2**bits - 1)
    return elements.reshape(-1)[: packed.size * 8 // bits]
