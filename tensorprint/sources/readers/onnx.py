"""The initializers of an ONNX model, and single TensorProto files (.pb)."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorprint import dtypes
from tensorprint.descriptor import Layout
from tensorprint.errors import BadFileError
from tensorprint.sources.base import ArraySource, SlicedSource, Source
from tensorprint.sources.readers.files import Guarded, Refused, checked_shape, library, sibling
from tensorprint.sources.readers.stored import (
    FileStore,
    MemoryStore,
    StoredSource,
    check_fits,
    stored_size,
)


def read_model(path: Path) -> dict[str, Source]:
    onnx = library("onnx", "onnx", f"reading {path}")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.HasField("graph"):
        raise BadFileError(f"{path} is not an ONNX model: it has no graph")
    members = {}
    for prefix, graph in _graphs(model.graph, ""):
        for tensor in graph.initializer:
            name = prefix + tensor.name
            members[name] = _tensor(onnx, tensor, path, f"{path}, initializer {name!r}")
        for sparse in graph.sparse_initializer:
            reason = "sparse ONNX initializers are not read"
            members[prefix + sparse.values.name] = Refused(
                tuple(sparse.dims), "sparse", path, reason
            )
    return members


def read_tensor(path: Path) -> Source:
    onnx = library("onnx", "onnx", f"reading {path}")
    return _tensor(onnx, onnx.load_tensor(path, format="protobuf"), path, str(path))


def _graphs(graph: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, graph
    for number, node in enumerate(graph.node):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g, f"{prefix}{node.name or number}/{attribute.name}/")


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
