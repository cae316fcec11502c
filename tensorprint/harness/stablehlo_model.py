"""A StableHLO module, which runs on XLA and on StableHLO's interpreter. Both come with jaxlib."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadFileError, BadTypeError, BadValueError
from tensorprint.harness.model import Input
from tensorprint.harness.stablehlo_interpreter import interpret
from tensorprint.sources.readers.files import import_optional

# The element types whose NumPy names follow no rule.
_IRREGULAR_TYPE_NAMES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
# The passes that only optimise. XLA needs the others to lower the program at all.
_OPTIONAL_PASSES = (
    "algsimp,cse,constant_folding,fusion,reshape-mover,transpose-folding,simplify-while-loops"
)
_WRAPPED_MAIN = "tensorprint_wrapped_main"
_MAX_ERROR_LENGTH = 300  # characters; the parser's message may quote a whole constant


class _TensorType(NamedTuple):
    """An MLIR tensor type of static shape. `str()` gives its text, such as `tensor<2x3xf32>`."""

    shape: tuple[int, ...]
    element: str

    @classmethod
    def parse(cls, text: str) -> _TensorType:
        match = re.fullmatch(r"tensor<((?:\d+x)*)([a-z]\w*|complex<\w+>)>", text)
        if match is None:
            raise BadValueError(
                f"main takes or returns {text}; only tensors of static shape can be run"
            )
        lengths = match[1].split("x")[:-1]
        return cls(tuple(map(int, lengths)), match[2])

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        name = self.element
        if name in _IRREGULAR_TYPE_NAMES:
            name = _IRREGULAR_TYPE_NAMES[name]
        else:
            name = re.sub(r"^f(\d+)E", r"float\1_e", name)  # f8E5M2 is float8_e5m2.
            name = re.sub(r"^f(?=\d)", "float", name)  # f32 is float32.
            name = re.sub(r"^(u?)s?i(?=\d)", r"\1int", name)  # i8 and si8 are int8; ui8 is uint8.
        return dtypes.parse_dtype(name.lower())

    def __str__(self) -> str:
        lengths = "".join(f"{length}x" for length in self.shape)
        return f"tensor<{lengths}{self.element}>"


class StableHloModel:
    """The `Model` for StableHLO text. `label` names the text in error messages."""

    backend = "XLA"
    interpreter = "StableHLO's interpreter"

    def __init__(self, text: str, label: str) -> None:
        self._given_text, self._label = text, label
        with _parse_module(text, label) as (module, entry):
            function_type = entry.attributes["function_type"].value
            argument_types = [str(mlir_type) for mlir_type in function_type.inputs]
            result_types = [str(mlir_type) for mlir_type in function_type.results]
            _rename_function(entry, "main")
            self._module_text = str(module)
        self.signature: object = (argument_types, result_types)
        self._argument_types = [_TensorType.parse(name) for name in argument_types]
        self._result_types = [_TensorType.parse(name) for name in result_types]
        self._result_dtypes = [result_type.dtype for result_type in self._result_types]
        self.inputs = [
            Input(f"arg{position}", argument_type.dtype, argument_type.shape)
            for position, argument_type in enumerate(self._argument_types)
        ]

    def apply_preprocessor(self, preprocessor: Callable[[Any], Any]) -> StableHloModel:
        text = preprocessor(self._given_text)
        if not isinstance(text, str):
            raise BadTypeError(
                f"reference_preprocessor must return StableHLO text, not {type(text).__name__}"
            )
        return StableHloModel(text, "what reference_preprocessor returned")

    def run_backend(self, feeds: Mapping[str, Array], optimize: bool) -> dict[str, Any]:
        jax = _import_from_jax("jax")
        device = jax.devices()[0]
        options = _import_from_jax("jax.extend.backend").get_compile_options(1, 1)
        if not optimize:
            debug_options = options.executable_build_options.debug_options
            debug_options.xla_backend_optimization_level = 0
            debug_options.xla_llvm_disable_expensive_passes = True
            debug_options.xla_disable_hlo_passes = _OPTIONAL_PASSES
        with jax.enable_x64(True):  # JAX would otherwise narrow float64 and int64 inputs.
            program = device.client.compile_and_load(self._module_text, [device], options)
            arguments = [jax.device_put(feeds[declared.name], device) for declared in self.inputs]
            results = [np.asarray(result) for result in program.execute(arguments)]
        return {f"result{position}": result for position, result in enumerate(results)}

    def run_reference(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        with _parse_module(self._module_text, self._label) as (module, entry):
            _rename_function(entry, _WRAPPED_MAIN)
            functions = "\n".join(map(str, module.body.operations))
        arrays = iter(interpret(f"module {{\n{functions}\n{self._write_wrapper(feeds)}\n}}"))
        results = {}
        for position, dtype in enumerate(self._result_dtypes):
            values = np.empty(self._result_types[position].shape, dtype)
            if dtype.kind == "c":
                values.real = next(arrays)
                values.imag = next(arrays)
            else:
                values[...] = next(arrays).astype(dtype)
            results[f"result{position}"] = values
        return results

    def _write_wrapper(self, feeds: Mapping[str, Array]) -> str:
        """Return the text of a new `main` that calls the old one on `feeds`.

        The interpreter's Python bindings carry neither narrow floats nor complex numbers. So the
        inputs become constants, and the results are converted to types that the bindings do carry.
        """
        body = []
        for declared, argument_type in zip(self.inputs, self._argument_types, strict=True):
            values = feeds[declared.name]
            data = f'"0x{values.tobytes().hex()}"' if values.size else ""
            body.append(f"%{declared.name} = stablehlo.constant dense<{data}> : {argument_type}")

        arguments = ", ".join(f"%{declared.name}" for declared in self.inputs)
        takes = ", ".join(map(str, self._argument_types))
        returns = ", ".join(map(str, self._result_types))
        body.append(
            f"%r:{len(self._result_types)} = func.call @{_WRAPPED_MAIN}({arguments})"
            f" : ({takes}) -> ({returns})"
        )

        returned_types = {}
        for position, result_type in enumerate(self._result_types):
            operations, new_type = _plan_result_conversion(result_type)
            for operation in operations:
                variable = f"%{operation}{position}"
                returned_types[variable] = str(new_type)
                body.append(
                    f"{variable} = stablehlo.{operation} %r#{position}"
                    f" : ({result_type}) -> {new_type}"
                )
        types = ", ".join(returned_types.values())
        body.append(f"return {', '.join(returned_types)} : {types}")
        return "\n".join([f"func.func @main() -> ({types}) {{", *body, "}"])


def _plan_result_conversion(result_type: _TensorType) -> tuple[tuple[str, ...], _TensorType]:
    """Return the operations that turn a result into arrays for the bindings, and those arrays' type."""
    info = dtypes.info(result_type.dtype)
    if info.kind == "complex":
        part = result_type.element.removeprefix("complex<").removesuffix(">")
        return ("real", "imag"), result_type._replace(element=part)
    if info.extension or info.name == "float16":
        return ("convert",), result_type._replace(element="f32")
    return ("convert",), result_type


def _import_from_jax(module: str) -> Any:
    return import_optional(module, "jax", "running StableHLO")


@contextmanager
def _parse_module(text: str, label: str) -> Iterator[tuple[Any, Any]]:
    """Yield the parsed module and its entry function. They are valid only inside the block."""
    ir = _import_from_jax("jaxlib.mlir.ir")
    with _import_from_jax("jax.interpreters.mlir").make_ir_context(), ir.Location.unknown():
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            reason = " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
            raise BadFileError(f"{label} is not valid StableHLO: {reason}") from None
        functions = {
            op.attributes["sym_name"].value: op
            for op in module.body.operations
            if op.operation.name == "func.func"
        }
        if "main" in functions:
            yield module, functions["main"]
        elif len(functions) == 1:
            yield module, next(iter(functions.values()))
        else:
            raise BadFileError(f"{label} has no function named main")


def _rename_function(function: Any, name: str) -> None:
    function.attributes["sym_name"] = _import_from_jax("jaxlib.mlir.ir").StringAttr.get(name)
