"""What each tool writes around its lists: a call, `dense<>`, or XLA's type. It tells dtype and shape."""

from __future__ import annotations

import math
import re

import numpy as np

from tensorprint import dtypes
from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array, DType
from tensorprint.errors import TensorPrintError
from tensorprint.nditer import Shape
from tensorprint.sources.text import nesting, words
from tensorprint.sources.text.words import Cells, Found, quoted, refusal

XLA_TYPE = r"(?:pred|bf16|[sufc]\d+(?:e\dm\d\w*)?)"
_SCALAR = re.compile(r"\([^()\n]*\)|[^\s,()>]+(?:\(\w*\))?")
_KEYWORDS = re.compile(r"((?:[^()]|\((?:[^()]|\([^()]*\))*\)){0,2000})\)")
_DTYPE = re.compile(r"\bdtype=(?:dtype\()?['\"]?(?:\w+\.)*([<>|=]?\w+)")
_SHAPE = re.compile(r"\b(?:shape|size)=[(\[]([\d,\s]*)[)\]]")
_MLIR_TYPE = re.compile(r"\s*>\s*:\s*(?:tensor|vector|memref)<((?:\d+x)*)(complex<\w+>|[^>\s,]+)>")
_BLOB = re.compile(r'"0x((?:[0-9a-fA-F]{2})*)"')
_COMPILERS_KINDS = {"s": "int", "si": "int", "i": "int", "u": "uint", "ui": "uint"}
_COMPILERS_KINDS |= {"f": "float", "bf": "bfloat", "c": "complex"}
_COMPILERS_NAMES = {"pred": "bool", "i1": "bool", "index": "int64"}
_COMPILERS_NAMES |= {"complex<f32>": "complex64", "complex<f64>": "complex128"}
_LONGEST_LENGTH = 18  # digits


def bare(text: str, line: int) -> Found:
    """JSON, a Python list, NumPy's `str`, or a C initialiser."""
    found = nesting.nested(text, line)
    if re.match(rf"[\s,]*[\]}}]|,\s*[\[{{]|[ \t,]*{words.NUMBER}(?:[\s,\]]|$)", found.rest):
        raise refusal(
            line + found.cells.text.count("\n"),
            "more follows the closing bracket; the start of the tensor may be cut off",
        )
    return found


def call(text: str, line: int) -> Found:
    """`array([1, 2], dtype=int8)`, as NumPy, torch, JAX and others write it, or `np.int8(1)`."""
    name, _, inside = text.partition("(")
    found = _value(inside, line)
    keywords = _KEYWORDS.match(found.rest)
    if keywords is None or not re.match(r"\s*(?:,\s*\w+=|,?\s*$)", keywords[1]):
        raise refusal(
            line, f"{quoted(name + '(')} is not closed after one tensor; it may be cut short"
        )
    dtype = _DTYPE.search(keywords[1])
    type_name = dtype[1] if dtype else name.removeprefix("np.") if name.startswith("np.") else None
    if type_name not in (None, "array"):
        found = found._replace(dtype=_named(type_name, line))
    if shape := _SHAPE.search(keywords[1]):
        found = _shaped(found, lengths(shape[1], line), line)
    return found._replace(rest=found.rest[keywords.end() :])


def xla(text: str, line: int) -> Found:
    """`f32[2] {1, 2}`, also as an HLO constant."""
    head = re.match(r"(\w+)\[([\d,]*)\](?:\{[^}]*\})?\s*(constant\()?", text)
    assert head is not None
    found = _value(text[head.end() :], line + head[0].count("\n"))
    found = _shaped(found, lengths(head[2], line), line)
    return found._replace(dtype=_compilers_type(head[1], line))


def dense(text: str, line: int) -> tuple[Found, Array | None]:
    """MLIR's `dense<...> : tensor<2xf32>`, and its values if they are given as bytes."""
    inside = text.removeprefix("dense<")
    blob = _BLOB.match(inside)
    if blob or inside.startswith(">"):
        found = Found(Cells("", line), (0,), inside[blob.end() if blob else 0 :])
    else:
        found = _value(inside, line)
    typed = _MLIR_TYPE.match(found.rest)
    if typed is None:
        raise refusal(
            line, "dense<...> is not followed by a static type such as ': tensor<2x3xf32>'"
        )
    shape, dtype = lengths(typed[1], line), _compilers_type(typed[2], line)
    found = found._replace(dtype=dtype, rest=found.rest[typed.end() :])
    if blob:
        return found._replace(shape=shape), _from_bytes(bytes.fromhex(blob[1]), dtype, shape, line)
    # One number stands for them all.
    return (_shaped(found, shape, line) if found.shape else found._replace(shape=shape)), None


def lengths(text: str, line: int) -> Shape:
    """The shape that a text states."""
    given = re.findall(r"\d+", text)
    if len(given) <= MAX_RANK and all(len(each) <= _LONGEST_LENGTH for each in given):
        shape = tuple(map(int, given))
        if math.prod(filter(None, shape)) <= words.MOST_ELEMENTS:
            return shape
    raise refusal(
        line,
        f"the shape {quoted(text)} is past the limits of text: {MAX_RANK} axes and"
        f" {words.MOST_ELEMENTS} elements",
    )


def _value(text: str, line: int) -> Found:
    start = text.lstrip()
    line += text.count("\n", 0, len(text) - len(start))
    if start[:1] in ("[", "{"):
        return nesting.nested(start, line)
    scalar = _SCALAR.match(start)
    if scalar is None:
        raise refusal(line, "a number or a list is missing; the text may be cut short")
    word = nesting.whole_numbers(scalar[0])
    if len(word.split()) > 1:
        raise refusal(line, f"{quoted(word)} is not a number")
    return Found(Cells(word, line), (), start[scalar.end() :])


def _shaped(found: Found, shape: Shape, line: int) -> Found:
    if found.shape != shape and not (0 in shape and 0 in found.shape):
        raise refusal(
            line, f"the text states shape {list(shape)}, but its numbers make {list(found.shape)}"
        )
    return found._replace(shape=shape)


def _from_bytes(data: bytes, dtype: DType, shape: Shape, line: int) -> Array:
    described = dtypes.info(dtype)
    if described.bits < 8:  # MLIR's releases differ in whether they pack these.
        raise refusal(
            line, f"bytes of {described.name} may be packed or not; print them as numbers"
        )
    if len(data) not in (dtype.itemsize, dtype.itemsize * math.prod(shape)):
        raise refusal(line, f"{len(data)} bytes are not {described.name} of shape {list(shape)}")
    return dtypes.native(np.frombuffer(data, dtype.newbyteorder("<"))).copy()


def _compilers_type(name: str, line: int) -> DType:
    """MLIR and XLA count bits, and write float8_e5m2 as f8E5M2."""
    parts = re.fullmatch(r"([a-z]+)(\d+)(e\w+)?", name.lower())
    if name in _COMPILERS_NAMES or parts is None or parts[1] not in _COMPILERS_KINDS:
        return _named(_COMPILERS_NAMES.get(name, name), line)
    return _named(
        f"{_COMPILERS_KINDS[parts[1]]}{parts[2]}{f'_{parts[3]}' if parts[3] else ''}", line
    )


def _named(name: str, line: int) -> DType:
    try:
        dtype = dtypes.native_dtype(dtypes.parse_dtype(name))
    except TensorPrintError:
        dtype = np.dtype(object)
    if dtypes.info(dtype).kind == "text":
        raise refusal(line, f"{quoted(name)} is not a number type that tensorprint knows")
    return dtype
