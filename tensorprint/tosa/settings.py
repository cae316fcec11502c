"""One output's entry in `meta.compliance.tensors` of a test's desc.json: parsing and checking it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorprint.errors import BadValueError, did_you_mean
from tensorprint.tosa.types import DATA_TYPES, DataType

_COMMON_TYPES = ("FP32", "FP16", "BF16", "FP8E4M3", "FP8E5M2")
_REQUIRED = None


class _Mode(NamedTuple):
    """What a compliance mode reads from an entry."""

    info: str = ""  # the name of its object of settings
    fields: Mapping[str, float | None] = {}  # with their defaults
    needs_bounds: bool = False
    data_types: tuple[str, ...] = _COMMON_TYPES


_MODES = {
    "EXACT": _Mode(data_types=tuple(DATA_TYPES)),
    "ULP": _Mode(
        "ulp_info",
        {"ulp": _REQUIRED, "ulp_lower": math.nan},
        False,
        tuple(name for name, data_type in DATA_TYPES.items() if data_type.format),
    ),
    "ABS_ERROR": _Mode(
        "abs_error_info",
        {
            "lower_bound": 0,
            "normal_divisor": 1,
            "bound_as_magnitude": False,
            "base_bound": 0,
            "max_compare": 0,
        },
        True,
    ),
    "MAX_RELATIVE": _Mode("max_relative_info", dict.fromkeys(("max", "scale", "ulp_bound"))),
    "RELATIVE": _Mode("relative_info", {"max": _REQUIRED, "scale": _REQUIRED, "ulp_bound": 0}),
    "REDUCE_PRODUCT": _Mode("reduce_product_info", {"n": _REQUIRED}),
    "PRECOMPUTED": _Mode(needs_bounds=True),
    "FROM_BLOCK": _Mode(needs_bounds=True),
    "DOT_PRODUCT": _Mode(
        "dot_product_info",
        {"s": _REQUIRED, "ksb": _REQUIRED, "abs_bound": 0, "variance_error_bound": 0},
        True,
    ),
    "FP_SPECIAL": _Mode(needs_bounds=True),
    "RESCALE_INEXACT": _Mode(
        "rescale_inexact_info", {"unsigned_data": _REQUIRED}, True, ("INT8", "INT16", "INT32")
    ),
}
_OLDER_DOT_PRODUCT = {"s": _REQUIRED, "ks": _REQUIRED}
_FLAGS = ("bound_as_magnitude", "unsigned_data")


class Settings(NamedTuple):
    """How one output is to be checked."""

    mode: str
    type_name: str
    numbers: dict[str, Any]  # the mode's parameters, such as "ulp", with defaults filled in
    shape: tuple[int, ...] | None  # None in the oldest tests
    block_size: int | None
    scale_name: str | None  # the output that holds a scale for each `block_size` elements

    @property
    def data_type(self) -> DataType:
        return DATA_TYPES[self.type_name]

    @property
    def needs_bounds(self) -> bool:
        return _MODES[self.mode].needs_bounds

    @property
    def signs_of_older_test(self) -> list[str]:
        """The features which show that the test follows an older version of the rules."""
        signs = {
            "mode RELATIVE": self.mode == "RELATIVE",
            "ks in place of ksb": "ks" in self.numbers,
            "no shape": self.shape is None,
        }
        return [sign for sign, applies in signs.items() if applies]


def parse(entry: Any, where: str) -> Settings:
    """Check an entry, and return its settings. `where` names the entry in error messages."""
    if not isinstance(entry, Mapping):
        raise BadValueError(f"{where} must be an object with a mode and a data_type, not {entry!r}")
    mode, type_name = (
        _read_choice(entry, "mode", _MODES, where),
        _read_choice(entry, "data_type", DATA_TYPES, where),
    )
    if type_name not in _MODES[mode].data_types:
        raise BadValueError(f"{where}.data_type is {type_name}, which mode {mode} does not support")
    shape, block_size, scale_name = (
        entry.get(key) for key in ("shape", "block_size", "scale_tensor_name")
    )
    if shape is not None and not (
        isinstance(shape, list | tuple) and all(type(n) is int and n >= 0 for n in shape)
    ):
        raise BadValueError(f"{where}.shape must be a list of lengths, not {shape!r}")
    if scale_name is not None:
        if not isinstance(scale_name, str):
            raise BadValueError(f"{where}.scale_tensor_name must be a name, not {scale_name!r}")
        if type(block_size) is not int or block_size < 1 or not shape or shape[-1] % block_size:
            raise BadValueError(
                f"{where}.block_size must divide the last length of the shape, and is {block_size!r}"
            )
    numbers = _read_numbers(entry, mode, where)
    if numbers.get("unsigned_data") and type_name == "INT32":
        raise BadValueError(f"{where}.rescale_inexact_info.unsigned_data cannot be true for INT32")
    return Settings(
        mode, type_name, numbers, None if shape is None else tuple(shape), block_size, scale_name
    )


def _read_choice(
    entry: Mapping[str, Any], field: str, known: Mapping[str, object], where: str
) -> str:
    if field not in entry:
        raise BadValueError(f"{where}.{field} is missing")
    value = entry[field]
    if not isinstance(value, str) or value not in known:
        raise BadValueError(
            f"{where}.{field} is the unknown {value!r}{did_you_mean(str(value).upper(), known)}"
        )
    return value


def _read_numbers(entry: Mapping[str, Any], mode: str, where: str) -> dict[str, Any]:
    """Return the mode's numbers and flags, with defaults for those that the entry leaves out."""
    name, fields = _MODES[mode][:2]
    given = entry.get(name)
    if given is None:  # Without the whole object, even the required numbers are 0.
        given = {
            field: False if field in _FLAGS else 0
            for field, default in fields.items()
            if default is _REQUIRED
        }
    if not isinstance(given, Mapping):
        raise BadValueError(f"{where}.{name} must be an object, not {given!r}")
    if mode == "DOT_PRODUCT" and "ks" in given and "ksb" not in given:
        fields = _OLDER_DOT_PRODUCT
    numbers = {}
    for field, default in fields.items():
        value = given.get(field, default)
        if value is _REQUIRED:
            raise BadValueError(f"{where}.{name}.{field} is missing")
        if not isinstance(value, int | float) or isinstance(value, bool) != (field in _FLAGS):
            wanted = "true or false" if field in _FLAGS else "a number"
            raise BadValueError(f"{where}.{name}.{field} must be {wanted}, not {value!r}")
        numbers[field] = value
    if mode == "ULP" and "ulp_lower" not in given:
        numbers["ulp_lower"] = numbers["ulp"]
    return numbers
