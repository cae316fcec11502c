"""Reading the initializers and constants of an ONNX model, and the values in .pb files."""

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
    check_shape,
    find_sibling,
    import_optional,
    wrap_read_errors,
)
from tensorprint.sources.readers.onnx_containers import parse_container
from tensorprint.sources.readers.stored import (
    FileStore,
    MemoryStore,
    StoredSource,
    check_fits,
    stored_size,
)
from tensorprint.sources.readers.unread import NOT_TENSORS


def read_model(path: Path) -> Archive:
    """Open the initializers and constants of an .onnx file."""
    onnx = import_optional("onnx", "onnx", f"reading {path}")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.HasField("graph"):
        raise BadFileError(f"{path} is not an ONNX model: it has no graph")
    return _open_model(onnx, model, path)


def read_message(path: Path) -> Contents:
    """Open a .pb file, which may hold a model, one tensor or a container of tensors."""
    onnx = import_optional("onnx", "onnx", f"reading {path}")
    with suppress(importlib.import_module("google.protobuf.message").DecodeError):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.HasField("graph") and any(opset.version for opset in model.opset_import):
            return _open_model(onnx, model, path)
    data = path.read_bytes()
    if (tensors := parse_container(onnx, data)) is not None:
        return Archive(_open_tensors(onnx, tensors, path, "element"), ordered=True)
    return _open_tensor(onnx, onnx.load_tensor_from_string(data), path, str(path))


def external_files(path: Path) -> set[Path]:
    """Return the external data files that a model refers to, whether or not they exist."""
    onnx = import_optional("onnx", "onnx", f"reading {path}")
    with wrap_read_errors(path, "read as .onnx"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        return {
            path.parent / entry.value
            for tensor in _walk_external_tensors(onnx, model)
            for entry in tensor.external_data
            if entry.key == "location"
        }


def open_external_data(onnx: Any, model: Any, path: Path) -> list[tuple[Any, Source]]:
    """Return each message of a model whose values lie in another file, with their source."""
    return [
        (tensor, _open_tensor(onnx, tensor, path, f"{path}, initializer {tensor.name!r}"))
        for tensor in _walk_external_tensors(onnx, model)
    ]


def _walk_external_tensors(onnx: Any, model: Any) -> Iterator[Any]:
    for _, tensor in _walk_model(onnx, model):
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        for part in (tensor.values, tensor.indices) if is_sparse else (tensor,):
            if part.data_location == onnx.TensorProto.EXTERNAL:
                yield part


def _open_model(onnx: Any, model: Any, path: Path) -> Archive:
    has_code = model.graph.node or model.functions
    sources = _open_tensors(onnx, _walk_model(onnx, model), path, "initializer")
    return Archive(sources, {"the graph": NOT_TENSORS} if has_code else {})


def _open_tensors(
    onnx: Any, tensors: Iterable[tuple[str, Any]], path: Path, role: str
) -> dict[str, Source]:
    """Return a source for each named tensor message. A repeated name gets a suffix."""
    sources: dict[str, Source] = {}
    for name, tensor in tensors:
        label = f"{path}, {role} {name!r}"
        sources[trees.unused_path((name,), sources)] = (
            Refused(tuple(tensor.dims), "sparse", path, "sparse ONNX tensors are not read")
            if isinstance(tensor, onnx.SparseTensorProto)
            else _open_tensor(onnx, tensor, path, label)
        )
    return sources


def _walk_model(onnx: Any, model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and the message of every tensor in a model's graph and functions."""
    yield from _walk_body(onnx, model.graph, "")
    for function in model.functions:
        yield from _walk_body(onnx, function, f"{function.name}/")
    for number, step in enumerate(model.training_info):
        for part in ("initialization", "algorithm"):
            yield from _walk_body(onnx, getattr(step, part), f"training_info/{number}/{part}/")


def _walk_body(onnx: Any, body: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the initializers of a graph or a function, and the tensors that its nodes hold."""
    for tensor in getattr(body, "initializer", ()):
        yield prefix + tensor.name, tensor
    for tensor in getattr(body, "sparse_initializer", ()):
        yield prefix + tensor.values.name, tensor
    for number, node in enumerate(body.node):
        is_constant = node.op_type == "Constant" and node.output
        for attribute in node.attribute:
            if attribute.ref_attr_name:  # It refers to a function's argument, and has no value.
                continue
            name = node.output[0] if is_constant else f"{node.name or number}/{attribute.name}"
            value = onnx.helper.get_attribute_value(attribute)
            if is_constant and not hasattr(value, "dims"):
                value = onnx.numpy_helper.from_array(
                    np.array(value, _constant_dtype(attribute.name))
                )
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, onnx.GraphProto):
                    yield from _walk_body(onnx, item, f"{prefix}{name}/")
                elif hasattr(item, "dims"):
                    yield prefix + name, item


def _constant_dtype(attribute_name: str) -> type:
    """Return the dtype of a Constant node's plain attribute, such as `value_floats`."""
    if "float" in attribute_name:
        return np.float32
    return np.int64 if "int" in attribute_name else object


def _open_tensor(onnx: Any, tensor: Any, path: Path, label: str) -> Source:
    """Return the source for a TensorProto, whose data is in another file, raw bytes or a list."""
    # The format has no signature: an empty file, or another message, parses as a tensor too.
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise BadFileError(f"{label} is not an ONNX tensor: its data type is {tensor.data_type}")
    shape = check_shape(label, list(tensor.dims))
    layout = Layout(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), shape)
    type_info = dtypes.info(layout.dtype)
    bits = type_info.bits if type_info.extension and type_info.bits < 8 else None
    needed = stored_size(layout, bits)
    if tensor.data_location == onnx.TensorProto.EXTERNAL and type_info.kind != "text":
        fields = {entry.key: entry.value for entry in tensor.external_data}
        data_path = find_sibling(path, fields.get("location"))
        offset = int(fields.get("offset") or 0)
        _check_payload(label, shape, int(fields.get("length") or needed), needed, "bytes")
        available = data_path.stat().st_size - offset if offset >= 0 else 0
        check_fits(f"{label} in {data_path.name}", needed, available)
        return StoredSource(FileStore(data_path, offset), layout, 0, bits)
    if tensor.HasField("raw_data") and type_info.kind != "text":
        raw = tensor.raw_data
        _check_payload(label, shape, len(raw), needed, "bytes")
        tensor.ClearField("raw_data")  # `raw` is a copy, so this halves the memory.
        return StoredSource(MemoryStore(raw), layout, 0, bits)
    listed = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    values = math.prod(shape) * (2 if type_info.kind == "complex" else 1)
    if bits is None or listed != needed:  # Narrow types may be listed as packed bytes.
        _check_payload(label, shape, listed, values, "values")
    tensor.data_location = onnx.TensorProto.DEFAULT
    decoded = functools.cache(lambda: ArraySource(onnx.numpy_helper.to_array(tensor)))
    return Guarded(SlicedSource(shape, layout.dtype, lambda region: decoded().read(region)), label)


def _check_payload(
    label: str, shape: tuple[int, ...], present: int, needed: int, unit: str
) -> None:
    if present != needed:
        raise BadFileError(
            f"{label} has {present} {unit} where shape {list(shape)} needs {needed};"
            " it is damaged, or not an ONNX tensor"
        )
