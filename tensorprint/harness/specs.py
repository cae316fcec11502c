"""Tensor specs: a name, a dtype and a shape, with no values."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsIndex, TypeAlias

from tensorprint.api.results import ReportedResult
from tensorprint.config import TensorPrintConfig
from tensorprint.descriptor import Layout
from tensorprint.dtypes import DType, info
from tensorprint.errors import (
    BadFileError,
    BadTypeError,
    BadValueError,
    TensorPrintError,
)
from tensorprint.formatting.styles import Line
from tensorprint.reports.harness.specs import SpecRow, TensorType, report
from tensorprint.sources.readers.files import wrap_read_errors
from tensorprint.sources.resolve import as_source

Specs: TypeAlias = "Iterable[TensorSpec] | Mapping[str, Any]"
# The C names of dtypes. They come first, because NumPy would take "float" for float64.
_C_TYPES = {"float": "float32", "double": "float64"} | {
    f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """A tensor's name, dtype and shape. The dtype may be a C name, so "float" is float32.

    >>> spec = TensorSpec("x", "BF16", [2, 3])
    >>> spec.size, spec.nbytes
    (6, 12)
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    port: int

    def __init__(
        self, name: str, dtype: object, shape: Iterable[SupportsIndex], port: int = 0
    ) -> None:
        if not isinstance(name, str):
            raise BadTypeError(f"name must be a string, not {name!r}")
        if type(port) is not int or port < 0:
            raise BadValueError(f"port must be an integer of 0 or more, not {port!r}")
        if isinstance(dtype, str):
            dtype = _C_TYPES.get(dtype, dtype)
        layout = Layout(dtype, shape)  # This validates both.
        # A frozen dataclass can set its fields only in this way.
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "dtype", layout.dtype)
        object.__setattr__(self, "shape", layout.lengths)
        object.__setattr__(self, "port", port)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes of a NumPy array with this spec."""
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        port = f", port={self.port}" if self.port else ""
        return f"TensorSpec({self.name!r}, {info(self.dtype).name!r}, {list(self.shape)}{port})"


@dataclasses.dataclass(frozen=True, repr=False)
class SpecCheck(ReportedResult):
    """The result of `check_specs`. `str()` gives a table, and the tuples hold names."""

    ok: bool
    missing: tuple[str, ...]
    mismatched: tuple[str, ...]
    unused: tuple[str, ...]
    _rows: tuple[SpecRow, ...]

    def _report_lines(self, config: TensorPrintConfig) -> list[Line]:
        return report(self._rows, config)


def load_specs(path: str | os.PathLike[str]) -> list[TensorSpec]:
    """Read a JSON list of {"name", "type", "port", "shape"}, as LLVM's ML-guided optimisations use.

    >>> _ = Path("specs.json").write_text('[{"name": "x", "type": "float", "shape": [2]}]')
    >>> load_specs("specs.json")
    [TensorSpec('x', 'float32', [2])]
    """
    with wrap_read_errors(path, "read as JSON"):
        entries = json.loads(Path(path).read_bytes())
    if not isinstance(entries, list):
        raise BadFileError(f"{path} must hold a JSON list of specs, not a {type(entries).__name__}")
    specs = []
    for position, entry in enumerate(entries):
        if isinstance(entry, dict):
            entry = entry.get("tensor_spec", entry)  # As in LLVM's output_spec.json.
        name = f" ({entry['name']!r})" if isinstance(entry, dict) and "name" in entry else ""
        try:
            specs.append(_parse_spec(entry))
        except TensorPrintError as error:
            raise BadFileError(f"{path}, entry {position}{name}: {error}") from None
    index_specs_by_name(specs)  # This raises if two specs have the same name and port.
    return specs


def _parse_spec(entry: Any) -> TensorSpec:
    """Return the spec for one entry of the JSON list, or raise an error that names the bad field."""
    if not isinstance(entry, dict):
        raise BadTypeError(f"it must be an object, not {entry!r}")
    for field, kind in (("name", str), ("type", str), ("shape", list)):
        if field not in entry:
            raise BadValueError(f"{field!r} is missing")
        if not isinstance(entry[field], kind):
            wanted = "string" if kind is str else "list"
            raise BadTypeError(f"{field!r} must be a {wanted}, not {entry[field]!r}")
    if any(isinstance(length, bool) for length in entry["shape"]):
        raise BadTypeError(f"'shape' must hold integers, not {entry['shape']!r}")
    return TensorSpec(entry["name"], entry["type"], entry["shape"], entry.get("port", 0))


def index_specs_by_name(specs: Specs) -> dict[str, TensorSpec]:
    """Return a spec for each name, given specs or named tensors.

    A name that is used on several ports becomes `name:port`.
    """
    if isinstance(specs, Mapping):
        return {name: _to_spec(name, value) for name, value in specs.items()}
    listed = list(specs) if isinstance(specs, Iterable) else [specs]
    for spec in listed:
        if not isinstance(spec, TensorSpec):
            raise BadTypeError(
                f"give TensorSpecs or a mapping of named tensors, not {type(spec).__name__}"
            )
    named: dict[str, TensorSpec] = {}
    name_counts = Counter(spec.name for spec in listed)
    for spec in listed:
        key = spec.name if name_counts[spec.name] == 1 else f"{spec.name}:{spec.port}"
        if key in named:
            raise BadValueError(f"two specs have the name {spec.name!r} and port {spec.port}")
        named[key] = spec
    return named


def _to_spec(name: str, value: object) -> TensorSpec:
    if isinstance(value, TensorSpec):
        return value
    source = as_source(value)
    return TensorSpec(name, source.dtype, source.shape)


def check_specs(given: Specs, wanted: Specs) -> SpecCheck:
    """Check that every wanted tensor is given, with its dtype and shape. Extra ones are allowed.

    >>> print(check_specs({"x": np.ones(2), "y": 1}, [TensorSpec("x", "float32", [2])]))
    Specs differ: 1 of 1 wanted tensor is missing or wrong
      name  given       wanted      status
      x     float64[2]  float32[2]  wrong dtype
      y     int64[]     -           unused
    """
    given_specs, wanted_specs = index_specs_by_name(given), index_specs_by_name(wanted)
    # Named tensors have no port, so ports count only when both sides are specs.
    if not isinstance(given, Mapping) and not isinstance(wanted, Mapping):
        given_specs = _index_by_name_and_port(given_specs.values())
        wanted_specs = _index_by_name_and_port(wanted_specs.values())
    rows = tuple(
        SpecRow(name, _get_type(given_specs.get(name)), _get_type(wanted_specs.get(name)))
        for name in wanted_specs | given_specs
    )
    return SpecCheck(
        ok=not any(row.is_faulty for row in rows),
        missing=tuple(row.name for row in rows if row.given is None),
        mismatched=tuple(row.name for row in rows if row.is_faulty and row.given is not None),
        unused=tuple(row.name for row in rows if row.wanted is None),
        _rows=rows,
    )


def _index_by_name_and_port(specs: Iterable[TensorSpec]) -> dict[str, TensorSpec]:
    return {f"{spec.name}:{spec.port}" if spec.port else spec.name: spec for spec in specs}


def _get_type(spec: TensorSpec | None) -> TensorType | None:
    if spec is None:
        return None
    return TensorType(info(spec.dtype).name, not spec.dtype.isnative, spec.shape)
