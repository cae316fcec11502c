"""Finding the `Source` for whatever a user holds."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorprint.errors import BadTypeError
from tensorprint.sources.base import Absent, ArraySource, Source
from tensorprint.sources.literals import from_literal
from tensorprint.sources.suffixes import TENSOR_FILES
from tensorprint.sources.views import Stacked

# (module, its tensor classes, our adapter). Whoever holds such a tensor has imported the module.
_FRAMEWORKS = (
    ("torch", ("Tensor",), "torch"),
    ("jax", ("Array", "ShapeDtypeStruct"), "jax"),
    ("jax.core", ("Tracer",), "jax"),
    ("dask.array", ("Array",), "dask"),
    ("xarray", ("DataArray", "Variable"), "xarray"),
    ("pandas", ("DataFrame", "Series", "Index"), "pandas"),
    ("pandas.api.extensions", ("ExtensionArray",), "pandas"),
    ("zarr", ("Array",), "zarr"),
    ("h5py", ("Dataset",), "h5py"),
    ("scipy.sparse", ("sparray", "spmatrix"), "scipy_sparse"),
)
_PROTOCOLS = ("__array__", "__dlpack__", "__array_interface__", "__cuda_array_interface__")
_LITERALS = (bool, int, float, complex, str, bytes, list, tuple, range)
_MAX_CONVERSIONS = 16  # A longer chain of registered adapters is taken for a loop.
_registered: dict[type, Callable[[Any], object]] = {}


class SourceWrapper:
    """The base class of our own objects that wrap a source, such as what `load` returns."""

    _source: Source


def register_adapter(cls: type, convert: Callable[[Any], object]) -> None:
    """Teach tensorprint a class: `convert(obj)` returns any tensor that it already knows.

    >>> class Buffer:
    ...     values = [1, 2, 3]
    >>> tp.register_adapter(Buffer, lambda buffer: buffer.values)
    >>> tp.print_tensor(Buffer())
    Tensor: shape = [3]
      1 2 3
    """
    if not isinstance(cls, type) or not callable(convert):
        raise BadTypeError(
            f"register_adapter takes a class and a function, not {cls!r} and {convert!r}"
        )
    _registered[cls] = convert


def is_tensor(value: object) -> bool:
    """Return whether `value` is some library's tensor. Python's scalars and lists are not."""
    return (
        isinstance(value, (np.ndarray, Source, SourceWrapper))
        or _find_converter(value) is not None
        or _find_adapter(value) is not None
    )


def as_source(tensor: object) -> Source:
    """Return the source for a tensor, a scalar or nested lists. A path is an error."""
    if isinstance(tensor, Source):
        return tensor
    # As text, two names would compare equal without either file being read.
    if isinstance(tensor, os.PathLike) or (
        isinstance(tensor, str) and tensor.endswith(TENSOR_FILES)
    ):
        raise BadTypeError(f"{os.fspath(tensor)!r} is a path; open it with tp.load first")
    return _apply_converters(tensor)


def as_lasting_source(tensor: object) -> Source:
    """Return a source that is safe to keep after the call that made it.

    The usual source of a torch tensor is a NumPy view, which dangles once the tensor is resized.
    """
    if _find_adapter(tensor) == "torch" and _find_converter(tensor) is None:
        from tensorprint.sources.adapters.torch import adapt

        return adapt(tensor, as_view=False)
    return as_source(tensor)


def _apply_converters(tensor: object) -> Source:
    """Apply the user's registered adapters until none fits, and return the result's source."""
    for _ in range(_MAX_CONVERSIONS):
        convert = _find_converter(tensor)
        if convert is None:
            return _adapt(tensor)
        before, tensor = tensor, convert(tensor)
    raise BadTypeError(
        f"the adapter registered for {type(before).__name__} leads back to itself;"
        " it must return another kind of tensor"
    )


def as_leaf_source(leaf: object) -> Source:
    """Return the source for a leaf of a tree. An unknown object, or None, becomes one element."""
    if is_tensor(leaf) or isinstance(leaf, _LITERALS):
        return _apply_converters(leaf)
    return ArraySource(np.fromiter([leaf], object, 1).reshape(()))


def stack_nested(value: object) -> Source | None:
    """Stack nested lists of tensors of one shape into one source. Return None for anything else."""
    if not isinstance(value, (list, tuple)) or not value:
        return None
    items = [
        as_source(item).with_values() if is_tensor(item) else stack_nested(item) for item in value
    ]
    parts = [item for item in items if item is not None]
    if len(parts) < len(value) or len({part.shape for part in parts}) > 1:
        return None
    return Stacked(parts) if len({part.dtype for part in parts}) == 1 else as_source(value)


def _adapt(tensor: object) -> Source:
    """Return the source for a tensor of a built-in kind, or raise an error with advice."""
    if isinstance(tensor, np.ndarray):
        return ArraySource(tensor)
    if isinstance(tensor, np.generic):
        return ArraySource(np.asarray(tensor))
    if isinstance(tensor, Source):
        return tensor
    if isinstance(tensor, SourceWrapper):
        return tensor._source
    if isinstance(tensor, _LITERALS):
        literal = list(tensor) if isinstance(tensor, range) else tensor
        return ArraySource(from_literal(literal, _read_if_tensor))
    adapter = _find_adapter(tensor)
    if adapter is None and isinstance(tensor, Mapping):
        raise BadTypeError(
            f"{type(tensor).__name__} holds tensors by name and is not one itself;"
            " pick one, or see them all with print_summary"
        )
    if adapter is None:
        raise BadTypeError(
            f"{type(tensor).__name__} is not a tensor that tensorprint knows; {_advice_for(tensor)}"
        )
    module = importlib.import_module(f"tensorprint.sources.adapters.{adapter}")
    source: Source = module.adapt(tensor)
    return source


def _advice_for(value: object) -> str:
    if value is None:
        return "check what should have set it"
    if hasattr(type(value), "state_dict"):
        return "for its tensors, pass .state_dict()"
    if isinstance(value, Iterator):
        return "collect it with dict() or list() first"
    return "convert it, or teach it with register_adapter"


def _read_if_tensor(item: object) -> object:
    if not is_tensor(item):
        return item
    source = as_source(item)
    return item if isinstance(source, Absent) else source.read_whole()


def _find_converter(value: object) -> Callable[[Any], object] | None:
    """Return the function that the user registered for the value's class or a base class."""
    if not _registered:
        return None
    return next((_registered[cls] for cls in type(value).__mro__ if cls in _registered), None)


def _find_adapter(value: object) -> str | None:
    """Return the name of the module in `adapters` that handles `value`, if there is one."""
    if type(value) in _LITERALS:
        return None
    for module_name, class_names, adapter in _FRAMEWORKS:
        module = sys.modules.get(module_name)
        if module and isinstance(value, tuple(getattr(module, name, ()) for name in class_names)):
            return adapter
    # The class is asked, because merely touching an attribute of a lazy object can load it.
    speaks_protocol = any(hasattr(type(value), name) for name in _PROTOCOLS) or any(
        name in getattr(value, "__dict__", ()) for name in _PROTOCOLS
    )
    is_buffer = isinstance(value, memoryview | bytearray) or type(value).__module__ == "array"
    if (speaks_protocol or is_buffer) and not isinstance(value, type | Mapping):
        return "protocols"
    return None
