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

from tensorprint.descriptor import Layout
from tensorprint.dtypes import DType, info
from tensorprint.errors import (
    BadFileError,
    BadTypeError,
    BadValueError,
    TensorPrintError,
)
from tensorprint.formatting import styles
from tensorprint.reports.harness.specs import SpecRow, Typed, report
from tensorprint.sources.readers.files import reading
from tensorprint.sources.resolve import as_source

Specs: TypeAlias = "Iterable[TensorSpec] | Mapping[str, Any]"
# To NumPy, "float" is float64.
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
        layout = Layout(_C_TYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype, shape)
        for field, value in (
            ("name", name),
            ("dtype", layout.dtype),
            ("shape", layout.lengths),
            ("port", port),
        ):
            object.__setattr__(self, field, value)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        port = f", port={self.port}" if self.port else ""
        return f"TensorSpec({self.name!r}, {info(self.dtype).name!r}, {list(self.shape)}{port})"


@dataclasses.dataclass(frozen=True)
class SpecCheck:
    """The result of `check_specs`; `str()` is a table."""

    ok: bool
    missing: tuple[str, ...]
    mismatched: tuple[str, ...]
    unused: tuple[str, ...]
    _rows: tuple[SpecRow, ...] = dataclasses.field(repr=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return styles.to_text(report(self._rows), color=False)


def load_specs(path: str | os.PathLike[str]) -> list[TensorSpec]:
    """Read a JSON list of {"name", "type", "port", "shape"}, as LLVM's ML-guided optimisations use.

    >>> _ = Path("specs.json").write_text('[{"name": "x", "type": "float", "shape": [2]}]')
    >>> load_specs("specs.json")
    [TensorSpec('x', 'float32', [2])]
    """
    with reading(path, "read as JSON"):
        entries = json.loads(Path(path).read_bytes())
    if not isinstance(entries, list):
        raise BadFileError(f"{path} must hold a JSON list of specs, not a {type(entries).__name__}")
    specs = []
    for nth, entry in enumerate(entries):
        if isinstance(entry, dict):
            entry = entry.get("tensor_spec", entry)  # As in LLVM's output_spec.json.
        name = f" ({entry['name']!r})" if isinstance(entry, dict) and "name" in entry else ""
        try:
            specs.append(_spec_from_json(entry))
        except TensorPrintError as error:
            raise BadFileError(f"{path}, entry {nth}{name}: {error}") from None
    by_name(specs)  # Refuses a repeated one.
    return specs


def _spec_from_json(entry: Any) -> TensorSpec:
    if not isinstance(entry, dict):
        raise BadTypeError(f"it must be an object, not {entry!r}")
    for field, kind in (("name", str), ("type", str), ("shape", list)):
        if field not in entry:
            raise BadValueError(f"{field!r} is missing")
        if not isinstance(entry[field], kind):
            raise BadTypeError(
                f"{field!r} must be a {'string' if kind is str else 'list'}, not {entry[field]!r}"
            )
    if any(isinstance(length, bool) for length in entry["shape"]):
        raise BadTypeError(f"'shape' must hold integers, not {entry['shape']!r}")
    return TensorSpec(entry["name"], entry["type"], entry["shape"], entry.get("port", 0))


def by_name(specs: Specs) -> dict[str, TensorSpec]:
    """Specs or named tensors as specs. A name that is on several ports becomes `name:port`."""
    if isinstance(specs, Mapping):
        return {
            name: each if isinstance(each, TensorSpec) else _spec_of(name, each)
            for name, each in specs.items()
        }
    listed = list(specs) if isinstance(specs, Iterable) else [specs]
    for spec in listed:
        if not isinstance(spec, TensorSpec):
            raise BadTypeError(
                f"give TensorSpecs or a mapping of named tensors, not {type(spec).__name__}"
            )
    named: dict[str, TensorSpec] = {}
    names = Counter(spec.name for spec in listed)
    for spec in listed:
        key = spec.name if names[spec.name] == 1 else f"{spec.name}:{spec.port}"
        if key in named:
            raise BadValueError(f"two specs have the name {spec.name!r} and port {spec.port}")
        named[key] = spec
    return named


def _spec_of(name: str, tensor: object) -> TensorSpec:
    source = as_source(tensor)
    return TensorSpec(name, source.dtype, source.shape)


def check_specs(given: Specs, wanted: Specs) -> SpecCheck:
    """Check that every wanted tensor is given, with its dtype and shape. Extra ones are allowed.

    >>> print(check_specs({"x": np.ones(2), "y": 1}, [TensorSpec("x", "float32", [2])]))
    Specs differ: 1 of 1 wanted tensor is missing or wrong
      name  given       wanted      status
      x     float64[2]  float32[2]  wrong dtype
      y     int64[]     -           unused
    """
    # Named tensors have no port, so against them a name is enough.
    uses_ports = not isinstance(given, Mapping) and not isinstance(wanted, Mapping)
    have, want = (
        {f"{s.name}:{s.port}" if s.port else s.name: s for s in side.values()}
        if uses_ports
        else side
        for side in (by_name(given), by_name(wanted))
    )
    rows = tuple(
        SpecRow(name, _typed(have.get(name)), _typed(want.get(name))) for name in {**want, **have}
    )
    return SpecCheck(
        not any(row.is_faulty for row in rows),
        tuple(row.name for row in rows if row.given is None),
        tuple(row.name for row in rows if row.is_faulty and row.given is not None),
        tuple(row.name for row in rows if row.wanted is None),
        rows,
    )


def _typed(spec: TensorSpec | None) -> Typed | None:
    if spec is None:
        return None
    return info(spec.dtype).name + " (byte-swapped)" * (not spec.dtype.isnative), spec.shape
