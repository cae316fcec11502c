"""An ONNX model, which runs on ONNX Runtime and on onnx's reference evaluator."""

from __future__ import annotations

import copy
import ctypes
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadFileError, BadTypeError, BadValueError
from tensorprint.harness.model import Input
from tensorprint.harness.quantisation_error import estimate_matrix_error, estimate_packed_error
from tensorprint.reports.harness.runs import describe_node
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.bits import Bits
from tensorprint.sources.readers.files import import_optional, wrap_read_errors
from tensorprint.sources.readers.onnx import open_external_data

# Parts of ONNX Runtime's names for the types that NumPy lacks.
_NARROW_TYPE_NAMES = ("bfloat16", "float8", "float4", "int4", "int2")
_LOG_ONLY_FATAL_ERRORS = 4


def load(path: Path) -> OnnxModel:
    """Read a model from an .onnx file."""
    onnx = import_optional("onnx", "onnx", f"running {path}")
    with wrap_read_errors(path, "read as an ONNX model"):
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        external = open_external_data(onnx, proto, path)
    if not proto.graph.output:
        raise BadFileError(f"{path} is not an ONNX model: it has no graph with outputs")
    # A message cannot be serialised past 2 GB, so the matrices stay outside it. ONNX Runtime needs
    # the rest inside: shapes and axes, the weights of subgraphs, and those that nothing reads.
    used = {name for node in proto.graph.node for name in _list_inputs(node)}
    matrices = [x for x in proto.graph.initializer if len(x.dims) > 1 and x.name in used]
    matrix_ids = set(map(id, matrices))
    external_weights = {}
    for tensor, source in external:
        if id(tensor) in matrix_ids:
            external_weights[tensor.name] = source
        else:
            tensor.CopyFrom(onnx.numpy_helper.from_array(source.read_whole(), tensor.name))
    return OnnxModel(proto, external_weights)


class Node(NamedTuple):
    """One operation of an ONNX graph."""

    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    weights: int  # the number of elements in its initializers; if it has matrices, only in those
    quantization_error: float  # the relative error of its weights, or 0 if they are not quantised


class OnnxModel:
    """The `Model` for an `onnx.ModelProto`, and for those of its weights that lie in other files."""

    backend = "ONNX Runtime"
    interpreter = "onnx's reference evaluator"

    def __init__(self, proto: Any, external_weights: Mapping[str, Source] | None = None) -> None:
        self._onnx = import_optional("onnx", "onnx", "running an ONNX model")
        self._runtime = import_optional("onnxruntime", "onnx", "running an ONNX model")
        self._proto = proto
        self._external_weights = external_weights or {}
        graph = proto.graph
        with_defaults = {tensor.name for tensor in graph.initializer}
        self.inputs = [
            self._read_input(value, value.name in with_defaults) for value in graph.input
        ]
        self.signature: object = [
            self._onnx.helper.printable_value_info(value) for value in (*graph.input, *graph.output)
        ]
        self.output_names = tuple(value.name for value in graph.output)
        # The tensors that a run returns. `with_every_layer` adds the intermediate ones.
        self._fetched_names = list(self.output_names)

    def apply_preprocessor(self, preprocessor: Callable[[Any], Any]) -> OnnxModel:
        proto = self._copy_with_weights()
        returned = preprocessor(proto)
        if not isinstance(returned, type(proto) | None):
            raise BadTypeError(
                "reference_preprocessor must edit the model or return one, not"
                f" {type(returned).__name__}"
            )
        return OnnxModel(proto if returned is None else returned)

    def with_every_layer(self) -> tuple[OnnxModel, dict[str, str]]:
        """Return a copy whose runs give every node's outputs, in graph order.

        The second result maps the name of each such output to a description of its node.
        """
        proto = copy.deepcopy(self._proto)
        node_count = len(proto.graph.node)
        node_of_output = {
            name: describe_node(number, node_count, node.op_type, node.name)
            for number, node in enumerate(_sort_nodes(proto.graph), 1)
            for name in node.output
            if name  # An optional output that is left out has an empty name.
        }
        for name in node_of_output:
            if name not in self._fetched_names:
                proto.graph.output.append(self._onnx.ValueInfoProto(name=name))
        model = OnnxModel(proto, self._external_weights)
        model._fetched_names = list(dict.fromkeys([*node_of_output, *self._fetched_names]))
        model.output_names = self.output_names
        return model, node_of_output

    def list_nodes(self) -> list[Node]:
        """Return the graph's operations, in order."""
        initializers = {tensor.name: tensor for tensor in self._proto.graph.initializer}
        nodes = []
        for node in _sort_nodes(self._proto.graph):
            weights = [initializers[name] for name in node.input if name in initializers]
            matrices = [tensor for tensor in weights if len(tensor.dims) > 1]
            outputs = [name for name in node.output if name]
            nodes.append(
                Node(
                    name=node.name or outputs[0],
                    op_type=node.op_type,
                    inputs=_list_inputs(node),
                    outputs=outputs,
                    weights=sum(math.prod(tensor.dims) for tensor in matrices or weights),
                    quantization_error=max(
                        (self._estimate_error(x, node) for x in matrices), default=0
                    ),
                )
            )
        return nodes

    def run_backend(self, feeds: Mapping[str, Array], optimize: bool) -> dict[str, Any]:
        weights = {
            name: _pack_sub_byte_values(np.ascontiguousarray(source.read_whole()))
            for name, source in self._external_weights.items()
        }
        session = self._open_session(weights, optimize)
        output_types = {output.name: output.type for output in session.get_outputs()}
        narrow_names = [name for name in self._fetched_names if _is_narrow(output_types[name])]
        ordinary_names = [name for name in self._fetched_names if name not in narrow_names]

        # `session.run` refuses the narrow types or returns their bare codes, so they travel as
        # OrtValues. Those do not own their memory: `buffers` must live until the runs end.
        buffers = {
            name: _pack_sub_byte_values(values)
            for name, values in feeds.items()
            if narrow_names or dtypes.info(values.dtype).extension
        }
        ort_feeds = {name: self._to_ort_value(buffer) for name, buffer in buffers.items()}

        outputs: dict[str, Any] = {}
        if ordinary_names:
            arrays = session.run(ordinary_names, {**feeds, **ort_feeds})
            outputs.update(zip(ordinary_names, arrays, strict=True))
        if narrow_names:
            ort_values = session.run_with_ort_values(narrow_names, ort_feeds)
            outputs.update(zip(narrow_names, map(self._from_ort_value, ort_values), strict=True))
        return {name: outputs[name] for name in self._fetched_names}

    def run_reference(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        reference = import_optional("onnx.reference", "onnx", "running an ONNX model")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            proto = self._copy_with_weights() if self._external_weights else self._proto
            arrays = reference.ReferenceEvaluator(proto).run(self._fetched_names, dict(feeds))
        return dict(zip(self._fetched_names, arrays, strict=True))

    def _copy_with_weights(self) -> Any:
        """Return a copy of the message that holds the external weights too."""
        proto = copy.deepcopy(self._proto)
        for tensor in proto.graph.initializer:
            if source := self._external_weights.get(tensor.name):
                values = source.read_whole()
                tensor.CopyFrom(self._onnx.numpy_helper.from_array(values, tensor.name))
        return proto

    def _read_input(self, value: Any, is_optional: bool) -> Input:
        """Convert a `ValueInfoProto`. An axis with no length and no name gets a name of its own."""
        tensor_type = value.type.tensor_type
        if not value.type.HasField("tensor_type") or not tensor_type.elem_type:
            raise BadValueError(
                f"input {value.name!r} is not a tensor, and only tensors can be fed"
            )
        dtype = self._to_numpy_dtype(tensor_type.elem_type)
        if not tensor_type.HasField("shape"):
            return Input(value.name, dtype, None, is_optional)
        shape = []
        for axis, dim in enumerate(tensor_type.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            else:
                shape.append(dim.dim_param or f"{value.name}.{axis}")
        return Input(value.name, dtype, tuple(shape), is_optional)

    def _estimate_error(self, initializer: Any, node: Any) -> float:
        """Return the relative error of weights that are stored in 8 bits or fewer, or else 0."""
        info = dtypes.info(self._to_numpy_dtype(initializer.data_type))
        if info.kind not in ("int", "float") or info.bits > 8:
            return 0
        for attribute in node.attribute:
            if attribute.name == "bits":  # MatMulNBits packs several codes into a byte.
                return estimate_packed_error(attribute.i)
        return estimate_matrix_error(
            self._external_weights.get(initializer.name)
            or ArraySource(self._onnx.numpy_helper.to_array(initializer))
        )

    def _open_session(self, weights: Mapping[str, Array], optimize: bool) -> Any:
        options = self._runtime.SessionOptions()
        options.log_severity_level = _LOG_ONLY_FATAL_ERRORS  # The others arrive as exceptions.
        if not optimize:
            options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if weights:
            values = list(map(self._to_ort_value, weights.values()))
            options.add_external_initializers(list(weights), values)
        return self._runtime.InferenceSession(
            self._proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def _to_numpy_dtype(self, onnx_type: int) -> DType:
        dtype: DType = np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(onnx_type))
        return dtype

    def _to_ort_value(self, buffer: Array) -> Any:
        onnx_type = self._onnx.helper.np_dtype_to_tensor_dtype(buffer.dtype)
        return self._runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(buffer, onnx_type)

    def _from_ort_value(self, value: Any) -> Array:
        """Copy an OrtValue into a NumPy array, from its raw bytes if its type is narrow."""
        dtype = self._to_numpy_dtype(value.element_type())
        info = dtypes.info(dtype)
        if not info.extension:
            return np.array(value.numpy())
        raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        codes = np.frombuffer(raw, np.uint8)
        if info.bits < 8:
            codes = dtypes.unpack_bits(codes, info.bits)[: math.prod(value.shape())]
        values: Array = codes.view(dtype).reshape(value.shape())
        return values


def _list_inputs(node: Any) -> list[str]:
    """Return the names that a node reads. The body of an If or a Loop reads some of its own accord."""
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner = [name for body in bodies for part in body.node for name in _list_inputs(part)]
    return [*node.input, *inner]


def _sort_nodes(graph: Any) -> list[Any]:
    """Return the nodes in the file's order, but with none before a node whose result it reads.

    ONNX Runtime accepts any order, and its float16 converter lists the inputs' casts last.
    """
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    pending, seen = list(reversed(range(len(nodes)))), set()
    ordered: dict[int, Any] = {}
    while pending:
        index = pending.pop()
        if index in seen:
            ordered.setdefault(index, nodes[index])
        else:
            seen.add(index)
            sources = {producers[x] for x in _list_inputs(nodes[index]) if x in producers}
            pending += [index, *sorted(sources - seen, reverse=True)]
    return list(ordered.values())


def _is_narrow(runtime_type: str) -> bool:
    """Return whether NumPy lacks the elements of a type such as "tensor(bfloat16)"."""
    return any(name in runtime_type for name in _NARROW_TYPE_NAMES)


def _pack_sub_byte_values(values: Array) -> Array:
    """Return an array of the same shape and dtype, with the values packed as ONNX Runtime reads them.

    ml_dtypes gives a 4-bit value a whole byte. ONNX Runtime expects two in each of the first bytes.
    """
    width = Bits(values.dtype).width
    if width is None:
        return values
    value_bytes = values.reshape(-1, 1).view(np.uint8)
    bits = np.unpackbits(value_bytes, axis=1, count=width, bitorder="little")
    packed = np.resize(np.packbits(bits, bitorder="little"), values.size)
    return packed.view(values.dtype).reshape(values.shape)
