"""ONNX: ONNX Runtime against onnx's reference evaluator."""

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
from tensorprint.dtypes import Array
from tensorprint.errors import BadFileError, BadTypeError, BadValueError
from tensorprint.harness.model import Input
from tensorprint.sources.bits import Bits
from tensorprint.sources.readers.files import library, reading

_NARROW_TYPES = ("bfloat16", "float8", "float4", "int4", "int2")


def load(path: Path) -> OnnxModel:
    onnx = library("onnx", "onnx", f"running {path}")
    with reading(path, "read as an ONNX model"):
        proto = onnx.load(path, format="protobuf")
    if not proto.graph.output:
        raise BadFileError(f"{path} is not an ONNX model: it has no graph with outputs")
    return OnnxModel(proto)


class Node(NamedTuple):
    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    weights: int  # elements of its initializers: of the matrices, if it has any
    quantization_error: float  # the relative error of their quantisation


class OnnxModel:
    backend, interpreter = "ONNX Runtime", "onnx's reference evaluator"

    def __init__(self, proto: Any) -> None:
        self._onnx = library("onnx", "onnx", "running an ONNX model")
        self._runtime = library("onnxruntime", "onnx", "running an ONNX model")
        self._proto, graph = proto, proto.graph
        defaults = {tensor.name for tensor in graph.initializer}
        self.inputs = [self._input(value, value.name in defaults) for value in graph.input]
        self.signature: object = [
            self._onnx.helper.printable_value_info(v) for v in (*graph.input, *graph.output)
        ]
        self._outputs = [value.name for value in graph.output]
        self.output_names = tuple(self._outputs)

    def _input(self, value: Any, is_optional: bool) -> Input:
        tensor = value.type.tensor_type
        if not value.type.HasField("tensor_type") or not tensor.elem_type:
            raise BadValueError(
                f"input {value.name!r} is not a tensor, and only tensors can be fed"
            )
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or f"{value.name}.{axis}"
            for axis, dim in enumerate(tensor.shape.dim)
        ]
        dtype = np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        return Input(
            value.name, dtype, tuple(shape) if tensor.HasField("shape") else None, is_optional
        )

    def edited(self, edit: Callable[[Any], Any]) -> OnnxModel:
        draft = copy.deepcopy(self._proto)
        result = edit(draft)
        if not isinstance(result, type(draft) | None):
            raise BadTypeError(
                f"reference_preprocessor must edit the model or return one, not {type(result).__name__}"
            )
        return OnnxModel(draft if result is None else result)

    def with_every_layer(self) -> tuple[OnnxModel, dict[str, str]]:
        """This model with each node's results as outputs, in graph order, and the node of each."""
        draft = copy.deepcopy(self._proto)
        nodes = {
            name: f"node {number} of {len(draft.graph.node)}, {node.op_type} {node.name}".rstrip()
            for number, node in enumerate(draft.graph.node, 1)
            for name in filter(None, node.output)
        }
        draft.graph.output.extend(
            self._onnx.ValueInfoProto(name=name) for name in nodes if name not in self._outputs
        )
        layered = OnnxModel(draft)
        layered._outputs = list(dict.fromkeys([*nodes, *self._outputs]))
        layered.output_names = self.output_names
        return layered, nodes

    def list_nodes(self) -> list[Node]:
        graph = self._proto.graph
        shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        noises = {tensor.name: self._quantisation_noise(tensor) for tensor in graph.initializer}
        nodes = []
        for node in graph.node:
            own = [shapes[name] for name in node.input if name in shapes]
            weights = sum(map(math.prod, [shape for shape in own if len(shape) > 1] or own))
            noise = max((noises.get(name, 0) for name in node.input), default=0)
            outputs = list(filter(None, node.output))
            nodes.append(
                Node(
                    node.name or outputs[0], node.op_type, list(node.input), outputs, weights, noise
                )
            )
        return nodes

    def _quantisation_noise(self, tensor: Any) -> float:
        described = dtypes.info(
            np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        )
        is_code = (
            len(tensor.dims) > 1 and described.kind in ("int", "float") and described.bits <= 8
        )
        return (
            (described.format.epsilon / 2 if described.format else 2.0 ** (1 - described.bits))
            if is_code
            else 0
        )

    def run_backend(self, feeds: Mapping[str, Array], optimize: bool) -> dict[str, Any]:
        runtime = self._runtime
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Its errors reach the report as exceptions.
        if not optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = runtime.InferenceSession(
            self._proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        # `run` refuses the narrow types, or gives bare codes, so they travel as raw memory.
        types = {each.name: each.type for each in session.get_outputs()}
        narrow = [n for n in self._outputs if any(kind in types[n] for kind in _NARROW_TYPES)]
        plain = [name for name in self._outputs if name not in narrow]
        buffers = {
            name: _packed(x)
            for name, x in feeds.items()
            if narrow or dtypes.info(x.dtype).extension
        }
        code_of = self._onnx.helper.np_dtype_to_tensor_dtype
        values = {
            name: runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(x, code_of(x.dtype))
            for name, x in buffers.items()
        }
        results = dict(
            zip(plain, session.run(plain, {**feeds, **values}) if plain else (), strict=True)
        )
        if narrow:
            raw = session.run_with_ort_values(narrow, values)
            results |= zip(narrow, map(self._from_memory, raw), strict=True)
        return {name: results[name] for name in self._outputs}

    def _from_memory(self, value: Any) -> Array:
        dtype = np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
        described = dtypes.info(dtype)
        if not described.extension:
            return np.array(value.numpy())
        raw = np.frombuffer(
            ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8
        )
        if described.bits < 8:
            raw = dtypes.unpack_bits(raw, described.bits)[: math.prod(value.shape())]
        values: Array = raw.view(dtype).reshape(value.shape())
        return values

    def run_reference(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        evaluator = library("onnx.reference", "onnx", "running an ONNX model").ReferenceEvaluator
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(
                zip(
                    self._outputs,
                    evaluator(self._proto).run(self._outputs, dict(feeds)),
                    strict=True,
                )
            )


def _packed(values: Array) -> Array:
    """The same shape, with narrow values packed at the start of its memory, as ONNX Runtime reads them."""
    width = Bits(values.dtype).width
    if width is None:
        return values
    bits = np.unpackbits(
        values.reshape(-1, 1).view(np.uint8), axis=1, count=width, bitorder="little"
    )
    packed = np.resize(np.packbits(bits, bitorder="little"), values.size)
    return packed.view(values.dtype).reshape(values.shape)
