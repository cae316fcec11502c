"""Reading ONNX sequences, optionals and maps from a .pb file, which does not say what it holds."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# The key of a placeholder in an empty container, which would otherwise vanish from a comparison.
_EMPTY = "(empty)"
_FIELDS = {1: "tensor", 2: "sparse_tensor", 3: "sequence", 4: "map", 5: "optional"}  # by elem_type


def parse_container(onnx: Any, data: bytes) -> list[tuple[str, Any]] | None:
    """Return each tensor with its path, such as `0` or `1.2`; None if `data` is no container.

    An optional has the same bytes as a sequence of at most one item, and is read as that.
    """
    decode_error = importlib.import_module("google.protobuf.message").DecodeError
    for message_type in (onnx.SequenceProto, onnx.MapProto):
        with suppress(decode_error, _NoContainerError):
            return list(_flatten(onnx, message_type.FromString(data), ()))
    return None


class _NoContainerError(Exception):
    """A message parsed as a container, as most do, but no writer of containers would write it."""


def _flatten(onnx: Any, message: Any, keys: tuple[object, ...]) -> Iterator[tuple[str, Any]]:
    """Yield the path and the message of each tensor in nested containers."""
    if isinstance(message, onnx.TensorProto | onnx.SparseTensorProto):
        yield ".".join(map(str, keys)), message
    elif items := _list_items(onnx, message):
        for key, item in items:
            yield from _flatten(onnx, item, (*keys, key))
    else:
        nothing = onnx.TensorProto(data_type=onnx.TensorProto.BOOL, dims=[0])
        yield from _flatten(onnx, nothing, (*keys, _EMPTY))


def _list_items(onnx: Any, message: Any) -> list[tuple[object, Any]]:
    """Return the keys and values of one container, or raise `_NoContainerError`."""
    unknown = importlib.import_module("google.protobuf.unknown_fields").UnknownFieldSet(message)
    # A tensor's packed dims parse as a name.
    if len(unknown) or not (isinstance(message.name, str) and message.name.isprintable()):
        raise _NoContainerError
    if isinstance(message, onnx.MapProto):
        keys = [*message.keys, *(key.decode(errors="replace") for key in message.string_keys)]
        values = [value for _, value in _list_items(onnx, message.values)]
        if len(keys) != len(values):
            raise _NoContainerError
        return list(zip(keys, values, strict=True))
    fields = {field.name: value for field, value in message.ListFields() if field.name != "name"}
    if (code := fields.pop("elem_type", None)) not in (0, *_FIELDS):
        raise _NoContainerError
    if isinstance(message, onnx.OptionalProto):
        value = fields.pop(f"{_FIELDS.get(code)}_value", None)
        values = [] if value is None else [value]
    else:
        values = fields.pop(f"{_FIELDS.get(code)}_values", [])
    if fields:
        raise _NoContainerError
    return list(enumerate(values))
