"""Parsing what tools write around a nested list, such as `array(...)`, for its dtype and shape."""

from __future__ import annotations

import math
import re

import numpy as np

from tensorprint import dtypes
from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array, DType
from tensorprint.errors import TensorPrintError
from tensorprint.nditer import Shape
from tensorprint.sources.text import nesting, tokens
from tensorprint.sources.text.tokens import Cells, ParseError, TensorText, quote

XLA_TYPE = r"(?:pred|bf16|[sufc]\d+(?:e\dm\d\w*)?)"
_SCALAR = re.compile(r"\([^()\n]*\)|[^\s,()>]+(?:\(\w*\))?")
# The rest of a call up to its closing parenthesis, with parentheses nested two deep.
_KEYWORDS = re.compile(r"((?:[^()]|\((?:[^()]|\([^()]*\))*\)){0,2000})\)")
_DTYPE = re.compile(r"\bdtype=(?:dtype\()?['\"]?(?:\w+\.)*([<>|=]?\w+)")
_SHAPE = re.compile(r"\b(?:shape|size)=[(\[]([\d,\s]*)[)\]]")
_MLIR_TYPE = re.compile(r"\s*>\s*:\s*(?:tensor|vector|memref)<((?:\d+x)*)(complex<\w+>|[^>\s,]+)>")
_BLOB = re.compile(r'"0x((?:[0-9a-fA-F]{2})*)"')
_COMPILER_KINDS = {"s": "int", "si": "int", "i": "int", "u": "uint", "ui": "uint"}
_COMPILER_KINDS |= {"f": "float", "bf": "bfloat", "c": "complex"}
_COMPILER_NAMES = {"pred": "bool", "i1": "bool", "index": "int64"}
_COMPILER_NAMES |= {"complex<f32>": "complex64", "complex<f64>": "complex128"}
_MAX_LENGTH_DIGITS = 18  # More may not fit an int64.


def parse_bare_list(text: str, line: int) -> TensorText:
    """Parse a list with nothing around it: JSON, Python, NumPy's `str`, or a C initialiser."""
    tensor = nesting.parse_list(text, line)
    if re.match(rf"[\s,]*[\]}}]|,\s*[\[{{]|[ \t,]*{tokens.NUMBER}(?:[\s,\]]|$)", tensor.rest):
        raise ParseError(
            line + tensor.cells.text.count("\n"),
            "more follows the closing bracket; the start of the tensor may be cut off",
        )
    return tensor


def parse_call(text: str, line: int) -> TensorText:
    """Parse a call such as `array([1, 2], dtype=int8)`, `tensor([1.5])` or `np.int8(1)`."""
    name, _, inside = text.partition("(")
    tensor = _parse_list_or_scalar(inside, line)
    keywords = _KEYWORDS.match(tensor.rest)
    if keywords is None or not re.match(r"\s*(?:,\s*\w+=|,?\s*$)", keywords[1]):
        raise ParseError(
            line, f"{quote(name + '(')} is not closed after one tensor; it may be cut short"
        )
    type_name = name.removeprefix("np.") if name.startswith("np.") else None
    if dtype := _DTYPE.search(keywords[1]):
        type_name = dtype[1]
    if type_name not in (None, "array"):
        tensor = tensor._replace(dtype=_parse_number_type(type_name, line))
    if shape := _SHAPE.search(keywords[1]):
        tensor = _check_shape(tensor, parse_shape(shape[1], line), line)
    return tensor._replace(rest=tensor.rest[keywords.end() :])


def parse_xla(text: str, line: int) -> TensorText:
    """Parse an XLA literal such as `f32[2] {1, 2}`, or the same as an HLO constant."""
    head = re.match(r"(\w+)\[([\d,]*)\](?:\{[^}]*\})?\s*(constant\()?", text)
    assert head is not None
    tensor = _parse_list_or_scalar(text[head.end() :], line + head[0].count("\n"))
    tensor = _check_shape(tensor, parse_shape(head[2], line), line)
    return tensor._replace(dtype=_parse_compiler_type(head[1], line))


def parse_mlir_dense(text: str, line: int) -> tuple[TensorText, Array | None]:
    """Parse MLIR's `dense<...> : tensor<2xf32>`. Also return the values, if they are given as
    bytes.
    """
    inside = text.removeprefix("dense<")
    blob = _BLOB.match(inside)
    if blob or inside.startswith(">"):
        tensor = TensorText(Cells("", line), (0,), inside[blob.end() if blob else 0 :])
    else:
        tensor = _parse_list_or_scalar(inside, line)
    mlir_type = _MLIR_TYPE.match(tensor.rest)
    if mlir_type is None:
        raise ParseError(
            line, "dense<...> is not followed by a static type such as ': tensor<2x3xf32>'"
        )
    shape, dtype = parse_shape(mlir_type[1], line), _parse_compiler_type(mlir_type[2], line)
    tensor = tensor._replace(dtype=dtype, rest=tensor.rest[mlir_type.end() :])
    if blob:
        return tensor._replace(shape=shape), _decode_bytes(
            bytes.fromhex(blob[1]), dtype, shape, line
        )
    if not tensor.shape:  # In a splat, one number stands for every element.
        return tensor._replace(shape=shape), None
    return _check_shape(tensor, shape, line), None


def parse_shape(text: str, line: int) -> Shape:
    """Return the integers in `text` as a shape, and refuse one that is too large for text."""
    given = re.findall(r"\d+", text)
    if len(given) <= MAX_RANK and all(len(digits) <= _MAX_LENGTH_DIGITS for digits in given):
        shape = tuple(map(int, given))
        if math.prod(filter(None, shape)) <= tokens.MAX_ELEMENTS:
            return shape
    raise ParseError(
        line,
        f"the shape {quote(text)} is past the limits of text: {MAX_RANK} axes and"
        f" {tokens.MAX_ELEMENTS} elements",
    )


def _parse_list_or_scalar(text: str, line: int) -> TensorText:
    """Parse the nested list or the single number that `text` starts with, after any white space."""
    start = text.lstrip()
    line += text.count("\n", 0, len(text) - len(start))
    if start[:1] in ("[", "{"):
        return nesting.parse_list(start, line)
    scalar = _SCALAR.match(start)
    if scalar is None:
        raise ParseError(line, "a number or a list is missing; the text may be cut short")
    word = nesting.join_complex_parts(scalar[0])
    if len(word.split()) > 1:
        raise ParseError(line, f"{quote(word)} is not a number")
    return TensorText(Cells(word, line), (), start[scalar.end() :])


def _check_shape(tensor: TensorText, shape: Shape, line: int) -> TensorText:
    """Check a tensor's numbers against the shape that the text states, and give it that shape."""
    if tensor.shape != shape and not (0 in shape and 0 in tensor.shape):
        raise ParseError(
            line, f"the text states shape {list(shape)}, but its numbers make {list(tensor.shape)}"
        )
    return tensor._replace(shape=shape)


def _decode_bytes(data: bytes, dtype: DType, shape: Shape, line: int) -> Array:
    """Decode MLIR's little-endian bytes, which hold either every element or one for all."""
    type_info = dtypes.info(dtype)
    if type_info.bits < 8:  # MLIR's releases differ in whether they pack these.
        raise ParseError(
            line, f"bytes of {type_info.name} may be packed or not; print them as numbers"
        )
    if len(data) not in (dtype.itemsize, dtype.itemsize * math.prod(shape)):
        raise ParseError(line, f"{len(data)} bytes are not {type_info.name} of shape {list(shape)}")
    return dtypes.to_native_order(np.frombuffer(data, dtype.newbyteorder("<"))).copy()


def _parse_compiler_type(name: str, line: int) -> DType:
    """Parse a type as MLIR and XLA write it, such as `s32` for int32 or `f8E5M2` for float8_e5m2."""
    parts = re.fullmatch(r"([a-z]+)(\d+)(e\w+)?", name.lower())
    if name in _COMPILER_NAMES or parts is None or parts[1] not in _COMPILER_KINDS:
        return _parse_number_type(_COMPILER_NAMES.get(name, name), line)
    return _parse_number_type(
        f"{_COMPILER_KINDS[parts[1]]}{parts[2]}{f'_{parts[3]}' if parts[3] else ''}", line
    )


def _parse_number_type(name: str, line: int) -> DType:
    try:
        dtype = dtypes.native_dtype(dtypes.parse_dtype(name))
    except TensorPrintError:
        dtype = np.dtype(object)
    if dtypes.info(dtype).kind == "text":
        raise ParseError(line, f"{quote(name)} is not a number type that tensorprint knows")
    return dtype
