"""The initializers and constants of an ONNX model, and the values in .pb files."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.descriptor import Layout
from tensorprint.errors import BadFileError
from tensorprint.sources.base import ArraySource, SlicedSource, Source
from tensorprint.sources.readers.files import (
    Archive,
    Contents,
    Guarded,
    Refused,
    checked_shape,
    library,
    reading,
    sibling,
)
from tensorprint.sources.readers.onnx_containers import contained
from tensorprint.sources.readers.stored import (
    FileStore,
    MemoryStore,
    StoredSource,
    check_fits,
    stored_size,
)
from tensorprint.sources.readers.unread import NOT_TENSORS


def read_model(path: Path) -> Archive:
    onnx = library("onnx", "onnx", f"reading {path}")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.HasField("graph"):
        raise BadFileError(f"{path} is not an ONNX model: it has no graph")
    return _members(onnx, model, path)


def read_message(path: Path) -> Contents:
    """A .pb file, which may hold a model, one tensor or a container of them."""
    onnx = library("onnx", "onnx", f"reading {path}")
    with suppress(importlib.import_module("google.protobuf.message").DecodeError):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.HasField("graph") and any(each.version for each in model.opset_import):
            return _members(onnx, model, path)
    data = path.read_bytes()
    if (tensors := contained(onnx, data)) is not None:
        return Archive(_sources(onnx, tensors, path, "element"), ordered=True)
    return _tensor(onnx, onnx.load_tensor_from_string(data), path, str(path))


def external_files(path: Path) -> set[Path]:
    """The data files that a model names, whether or not they are there."""
    onnx = library("onnx", "onnx", f"reading {path}")
    with reading(path, "read as .onnx"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        return {
            path.parent / entry.value
            for _, tensor in _model_tensors(onnx, model)
            for part in ((tensor.values, tensor.indices) if hasattr(tensor, "values") else [tensor])
            if part.data_location == onnx.TensorProto.EXTERNAL
            for entry in part.external_data
            if entry.key == "location"
        }


def _members(onnx: Any, model: Any, path: Path) -> Archive:
    has_code = model.graph.node or model.functions
    sources = _sources(onnx, _model_tensors(onnx, model), path, "initializer")
    return Archive(sources, {"the graph": NOT_TENSORS} if has_code else {})


def _sources(
    onnx: Any, tensors: Iterable[tuple[str, Any]], path: Path, role: str
) -> dict[str, Source]:
    members: dict[str, Source] = {}
    for name, tensor in tensors:
        label = f"{path}, {role} {name!r}"
        members[trees.unused_path((name,), members)] = (
            Refused(tuple(tensor.dims), "sparse", path, "sparse ONNX tensors are not read")
            if isinstance(tensor, onnx.SparseTensorProto)
            else _tensor(onnx, tensor, path, label)
        )
    return members


def _model_tensors(onnx: Any, model: Any) -> Iterator[tuple[str, Any]]:
    yield from _tensors(onnx, model.graph, "")
    for function in model.functions:
        yield from _tensors(onnx, function, f"{function.name}/")
    for number, step in enumerate(model.training_info):
        for part in ("initialization", "algorithm"):
            yield from _tensors(onnx, getattr(step, part), f"training_info/{number}/{part}/")


def _tensors(onnx: Any, body: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Of a graph or a function: its initializers, and those that its nodes hold."""
    yield from ((prefix + each.name, each) for each in getattr(body, "initializer", ()))
    yield from (
        (prefix + each.values.name, each) for each in getattr(body, "sparse_initializer", ())
    )
    for number, node in enumerate(body.node):
        is_constant = node.op_type == "Constant" and node.output
        for attribute in (each for each in node.attribute if not each.ref_attr_name):
            name = prefix + (
                node.output[0] if is_constant else f"{node.name or number}/{attribute.name}"
            )
            value = onnx.helper.get_attribute_value(attribute)
            if is_constant and not hasattr(value, "dims"):  # value_floats and the like
                dtype = (
                    "f4"
                    if "float" in attribute.name
                    else "i8"
                    if "int" in attribute.name
                    else object
                )
                value = onnx.numpy_helper.from_array(np.array(value, dtype))
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, onnx.GraphProto):
                    yield from _tensors(onnx, each, f"{name}/")
                elif hasattr(each, "dims"):
                    yield name, each


def _tensor(onnx: Any, tensor: Any, path: Path, label: str) -> Source:
    # The format has no signature: an empty file, or another message, parses as a tensor too.
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise BadFileError(f"{label} is not an ONNX tensor: its data type is {tensor.data_type}")
    shape = checked_shape(label, list(tensor.dims))
    layout = Layout(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), shape)
    described = dtypes.info(layout.dtype)
    bits = described.bits if described.extension and described.bits < 8 else None
    needed = stored_size(layout, bits)
    if tensor.data_location == onnx.TensorProto.EXTERNAL and described.kind != "text":
        fields = {entry.key: entry.value for entry in tensor.external_data}
        data_path, offset = sibling(path, fields.get("location")), int(fields.get("offset") or 0)
        _check_payload(label, shape, int(fields.get("length") or needed), needed, "bytes")
        check_fits(
            f"{label} in {data_path.name}",
            needed,
            data_path.stat().st_size - offset if offset >= 0 else 0,
        )
        return StoredSource(FileStore(data_path, offset), layout, 0, bits)
    if tensor.HasField("raw_data") and described.kind != "text":
        raw = tensor.raw_data
        _check_payload(label, shape, len(raw), needed, "bytes")
        tensor.ClearField("raw_data")
        return StoredSource(MemoryStore(raw), layout, 0, bits)
    listed = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    values = math.prod(shape) * (2 if described.kind == "complex" else 1)
    if bits is None or listed != needed:  # Narrow types may be listed as packed bytes.
        _check_payload(label, shape, listed, values, "values")
    tensor.data_location = onnx.TensorProto.DEFAULT
    decoded = functools.cache(lambda: ArraySource(onnx.numpy_helper.to_array(tensor)))
    return Guarded(SlicedSource(shape, layout.dtype, lambda region: decoded().read(region)), label)


def _check_payload(label: str, shape: tuple[int, ...], found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise BadFileError(
            f"{label} has {found} {unit} where shape {list(shape)} needs {needed};"
            " it is damaged, or not an ONNX tensor"
        )
