"""ONNX's sequences, optionals and maps in a .pb file, which says of none that it is one."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# Stands for the contents of a container that has none, which would otherwise leave no trace.
_EMPTY = "(empty)"
_FIELDS = {1: "tensor", 2: "sparse_tensor", 3: "sequence", 4: "map", 5: "optional"}  # by elem_type


def contained(onnx: Any, data: bytes) -> list[tuple[str, Any]] | None:
    """Each tensor by its position, as in `0` or `1.2`; or None if `data` is no container.

    An optional is written byte for byte as a sequence of at most one is, and so is read as that.
    """
    decode_error = importlib.import_module("google.protobuf.message").DecodeError
    for kind in (onnx.SequenceProto, onnx.MapProto):
        with suppress(decode_error, _NoContainerError):
            return list(_tensors(onnx, kind.FromString(data), ()))
    return None


class _NoContainerError(Exception):
    """Most messages parse as most others, so each is held to what a writer would write."""


def _tensors(onnx: Any, message: Any, keys: tuple[object, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(message, onnx.TensorProto | onnx.SparseTensorProto):
        yield ".".join(map(str, keys)), message
    elif items := _items(onnx, message):
        for key, item in items:
            yield from _tensors(onnx, item, (*keys, key))
    else:
        nothing = onnx.TensorProto(data_type=onnx.TensorProto.BOOL, dims=[0])
        yield from _tensors(onnx, nothing, (*keys, _EMPTY))


def _items(onnx: Any, message: Any) -> list[tuple[object, Any]]:
    unknown = importlib.import_module("google.protobuf.unknown_fields").UnknownFieldSet(message)
    # A tensor's packed dims parse as a name.
    if len(unknown) or not (isinstance(message.name, str) and message.name.isprintable()):
        raise _NoContainerError
    if isinstance(message, onnx.MapProto):
        keys = [*message.keys, *(key.decode(errors="replace") for key in message.string_keys)]
        values = [value for _, value in _items(onnx, message.values)]
        if len(keys) != len(values):
            raise _NoContainerError
        return list(zip(keys, values, strict=True))
    held = {field.name: value for field, value in message.ListFields() if field.name != "name"}
    if (code := held.pop("elem_type", None)) not in (0, *_FIELDS):
        raise _NoContainerError
    if isinstance(message, onnx.OptionalProto):
        values = [
            each for each in [held.pop(f"{_FIELDS.get(code)}_value", None)] if each is not None
        ]
    else:
        values = held.pop(f"{_FIELDS.get(code)}_values", [])
    if held:
        raise _NoContainerError
    return list(enumerate(values))
