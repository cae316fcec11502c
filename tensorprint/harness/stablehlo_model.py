"""StableHLO: XLA against StableHLO's interpreter. Both come with jaxlib."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadFileError, BadTypeError, BadValueError
from tensorprint.harness.model import Input
from tensorprint.harness.stablehlo_interpreter import interpreted
from tensorprint.sources.readers.files import library

_NAMED_TYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
# The passes that only optimise. XLA needs the others to lower the program at all.
_OPTIONAL_PASSES = (
    "algsimp,cse,constant_folding,fusion,reshape-mover,transpose-folding,simplify-while-loops"
)
_WRAPPED = "tensorprint_wrapped_main"


def _jax(module: str) -> Any:
    return library(module, "jax", "running StableHLO")


@contextmanager
def _parsed(text: str, label: str) -> Iterator[tuple[Any, Any]]:
    """The module and its entry function, alive while in the block."""
    ir = _jax("jaxlib.mlir.ir")
    with _jax("jax.interpreters.mlir").make_ir_context(), ir.Location.unknown():
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            reason = " ".join(str(error).split())[:300]
            raise BadFileError(f"{label} is not valid StableHLO: {reason}") from None
        functions = {
            op.attributes["sym_name"].value: op
            for op in module.body.operations
            if op.operation.name == "func.func"
        }
        if "main" not in functions and len(functions) != 1:
            raise BadFileError(f"{label} has no function named main")
        yield module, functions["main" if "main" in functions else next(iter(functions))]


def _dtype(element: str) -> DType:
    name = re.sub(
        r"^(u?)s?i(?=\d)",
        r"\1int",
        re.sub(r"^f(\d+)(?=(E?))", lambda m: f"float{m[1]}{'_' * len(m[2])}", element),
    )
    return dtypes.parse_dtype(_NAMED_TYPES.get(element, name.lower()))


def _split(tensor_type: str) -> tuple[tuple[int, ...], str]:
    """`tensor<2x3xf32>` as its shape and its element type."""
    match = re.fullmatch(r"tensor<((?:\d+x)*)([a-z]\w*|complex<\w+>)>", tensor_type)
    if match is None:
        raise BadValueError(
            f"main takes or returns {tensor_type}; only tensors of static shape can be run"
        )
    return tuple(map(int, match[1].split("x")[:-1])), match[2]


class StableHloModel:
    backend, interpreter = "XLA", "StableHLO's interpreter"

    def __init__(self, text: str, label: str) -> None:
        with _parsed(text, label) as (module, entry):
            function_type = entry.attributes["function_type"].value
            self._takes, self._returns = (
                list(map(str, types)) for types in (function_type.inputs, function_type.results)
            )
            entry.attributes["sym_name"] = _jax("jaxlib.mlir.ir").StringAttr.get("main")
            self._module = str(module)
        self._text, self._label = text, label
        self.signature: object = (self._takes, self._returns)
        shapes = map(_split, self._takes)
        self.inputs = [
            Input(f"arg{nth}", _dtype(element), shape)
            for nth, (shape, element) in enumerate(shapes)
        ]
        self._results = [
            (shape, element, _dtype(element)) for shape, element in map(_split, self._returns)
        ]

    def edited(self, edit: Callable[[Any], Any]) -> StableHloModel:
        result = edit(self._text)
        if not isinstance(result, str):
            raise BadTypeError(
                f"reference_preprocessor must return StableHLO text, not {type(result).__name__}"
            )
        return StableHloModel(result, "what reference_preprocessor returned")

    def run_backend(self, feeds: Mapping[str, Array], optimize: bool) -> dict[str, Any]:
        jax, backends = _jax("jax"), _jax("jax.extend.backend")
        options, device = backends.get_compile_options(1, 1), jax.devices()[0]
        if not optimize:
            debug = options.executable_build_options.debug_options
            debug.xla_backend_optimization_level = 0
            debug.xla_llvm_disable_expensive_passes = True
            debug.xla_disable_hlo_passes = _OPTIONAL_PASSES
        with jax.enable_x64(True):  # Or float64 and int64 inputs would be narrowed.
            program = device.client.compile_and_load(self._module, [device], options)
            results = program.execute(
                [jax.device_put(feeds[each.name], device) for each in self.inputs]
            )
            return {f"result{nth}": np.asarray(each) for nth, each in enumerate(results)}

    def run_reference(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        with _parsed(self._module, self._label) as (module, entry):
            entry.attributes["sym_name"] = _jax("jaxlib.mlir.ir").StringAttr.get(_WRAPPED)
            body = "\n".join(map(str, module.body.operations))
        parts = iter(interpreted(f"module {{\n{body}\n{self._wrapper(feeds)}\n}}"))
        results = {}
        for nth, (shape, _, dtype) in enumerate(self._results):
            values = np.empty(shape, dtype)
            if dtype.kind == "c":
                values.real, values.imag = next(parts), next(parts)
            else:
                values[...] = next(parts).astype(dtype)
            results[f"result{nth}"] = values
        return results

    def _wrapper(self, feeds: Mapping[str, Array]) -> str:
        """A main with the inputs as constants and plain results: the Python bindings can carry
        neither narrow floats nor complex numbers."""
        lines = []
        for each, tensor_type in zip(self.inputs, self._takes, strict=True):
            data = f'"0x{feeds[each.name].tobytes().hex()}"' if feeds[each.name].size else ""
            lines.append(f"%{each.name} = stablehlo.constant dense<{data}> : {tensor_type}")
        arguments = ", ".join(f"%{each.name}" for each in self.inputs)
        call_type = f"({', '.join(self._takes)}) -> ({', '.join(self._returns)})"
        lines.append(f"%r:{len(self._returns)} = func.call @{_WRAPPED}({arguments}) : {call_type}")
        plain = {}
        for nth, ((shape, element, dtype), tensor_type) in enumerate(
            zip(self._results, self._returns, strict=True)
        ):
            described = dtypes.info(dtype)
            if described.kind == "complex":
                element = element.removeprefix("complex<").removesuffix(">")
            elif described.extension or described.name == "float16":
                element = "f32"
            for operation in ("real", "imag") if described.kind == "complex" else ("convert",):
                plain[f"%{operation}{nth}"] = result = (
                    f"tensor<{''.join(f'{n}x' for n in shape)}{element}>"
                )
                lines.append(
                    f"%{operation}{nth} = stablehlo.{operation} %r#{nth} : ({tensor_type}) -> {result}"
                )
        types = ", ".join(plain.values())
        return "\n".join(
            [
                f"func.func @main() -> ({types}) {{",
                *lines,
                f"return {', '.join(plain)} : {types}",
                "}",
            ]
        )
