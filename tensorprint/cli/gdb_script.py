"""gdb's `tp` and `tp-diff`. gdb's own Python runs this, so it only fetches bytes and calls the command."""

from __future__ import annotations

import ctypes
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

import gdb

COMMAND = ["tensorprint"]
MOST_BYTES = 2**32  # A larger size comes from a variable that was never set.
READ_SIZE = 2**24
# Kernels keep narrow floats in classes and typedefs of their own, which are known by their whole
# name, less its namespace. A bare float8_e4m3 is not among them: libraries differ on what it is.
VENDOR = r"(__)?(nv_|hip_|rocblas_|ggml_|npy_|cl_|mkl_|ml)?"
WRAPPERS = {
    r"bfloat16|bf16|bhalf": "bfloat16",
    r"half|float16|fp16": "float16",
    r"(fp8_|float8_?|float_)?e4m3_?fnuz": "float8_e4m3fnuz",
    r"(fp8_|float8_?|float_)?e5m2_?fnuz": "float8_e5m2fnuz",
    r"(fp8_|float8_?|float_)?e4m3fn|(fp8_|float_)e4m3": "float8_e4m3fn",
    r"(fp8_|float8_?|float_)?e5m2": "float8_e5m2",
}
# Neither a name nor a size fixes a format: 16 bytes may be x87's, IEEE's or a pair of doubles.
# So gdb decodes this number from the bytes that each of our types has for it.
PROBE = -1.2509765625
PROBE_BYTES = {
    "float16": struct.pack("=e", PROBE),
    "float32": struct.pack("=f", PROBE),
    "float64": struct.pack("=d", PROBE),
    f"float{8 * ctypes.sizeof(ctypes.c_longdouble)}": bytes(ctypes.c_longdouble(PROBE)),
}
OPERATORS = "+-*/%&|^<>=?:.,("


class Buffer(NamedTuple):
    text: str
    address: int
    element: Any
    row: list[int]  # the lengths that its type gives to what it points at
    length: int | None  # None for a pointer


def buffer_of(expression: str) -> Buffer:
    value = gdb.parse_and_eval(expression)
    if value.type.strip_typedefs().code in (gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF):
        value = value.referenced_value()
    kind, length = value.type.strip_typedefs(), None
    tag = kind.unqualified().tag or ""
    if re.fullmatch(r"std::(__\w+::)?vector<(?!bool,).*>", tag):
        is_libcxx = re.match(r"std::__(1|ndk1)::", tag)
        ends = (
            [value[end] for end in ("__begin_", "__end_")]
            if is_libcxx
            else [value["_M_impl"][end] for end in ("_M_start", "_M_finish")]
        )
        address, target, length = int(ends[0]), kind.template_argument(0), int(ends[1] - ends[0])
    elif kind.code == gdb.TYPE_CODE_PTR:
        address, target = int(value), kind.target()
    elif (array := as_array(kind)) and value.address is not None:
        address, (target, length) = int(value.address), array
        if kind.code == gdb.TYPE_CODE_ARRAY and not length:
            length = None  # As in `float data[]`: the type does not say.
    else:
        raise gdb.GdbError(
            f"{expression} is {value.type}; give a pointer, or an array, std::array or"
            " std::vector of numbers in memory"
        )
    row = []
    while array := as_array(target):
        target = array[0]
        row.append(array[1])
    return Buffer(expression, address, target, row, length)


def as_array(kind: Any) -> tuple[Any, int] | None:
    kind = kind.strip_typedefs().unqualified()
    if kind.code == gdb.TYPE_CODE_ARRAY:
        # Not from its range, which gives an array of no stated length one element.
        return kind.target(), kind.sizeof // max(kind.target().sizeof, 1)
    if re.fullmatch(r"std::(__\w+::)?array<.*>", kind.tag or ""):
        return kind.template_argument(0), int(kind.template_argument(1))
    return None


def dtype_of(element: Any) -> str:
    if dtype := known_dtype(element):
        return dtype
    raise gdb.GdbError(f"{element} is no number type that tensorprint knows; pass --dtype")


def known_dtype(element: Any) -> str | None:
    plain = element.strip_typedefs().unqualified()
    bits = 8 * plain.sizeof
    if plain.code == gdb.TYPE_CODE_FLT:
        if plain.name == "__bf16":  # An older gdb decodes it as float16.
            return "bfloat16"
        probe = PROBE_BYTES.get(f"float{bits}")
        return f"float{bits}" if probe and float(gdb.Value(probe, plain)) == PROBE else None
    is_class = re.fullmatch(r"std::(__\w+::)?complex<.*>", plain.tag or "")
    if plain.code == gdb.TYPE_CODE_COMPLEX or is_class:
        part = plain.template_argument(0) if is_class else plain.target()
        return f"complex{bits}" if known_dtype(part) == f"float{bits // 2}" else None
    for name in names_of(element):
        for pattern, dtype in WRAPPERS.items():
            if re.fullmatch(rf"(\w+::)*{VENDOR}({pattern})(_t|_raw)?", name.lower()):
                return dtype if bits == bits_of(dtype) else integer_dtype(plain)
    return integer_dtype(plain)


def names_of(kind: Any) -> list[str]:
    """Through its typedefs, innermost first: `typedef bfloat16 half` is a bfloat16."""
    inner = names_of(kind.target()) if kind.code == gdb.TYPE_CODE_TYPEDEF else []
    return [*inner, (kind.name or "").replace("(anonymous namespace)::", "")]


def integer_dtype(plain: Any) -> str | None:
    if plain.code == gdb.TYPE_CODE_BOOL:
        return "bool" if plain.sizeof == 1 else None
    is_integer = plain.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_CHAR, gdb.TYPE_CODE_ENUM)
    if not is_integer or plain.sizeof not in (1, 2, 4, 8) or "_BitInt" in str(plain):
        return None
    return f"{'' if gdb.Value(-1).cast(plain) < 0 else 'u'}int{8 * plain.sizeof}"


def check_byte_order() -> None:
    whole = gdb.Value(1).type
    if int(gdb.Value((1).to_bytes(whole.sizeof, sys.byteorder), whole)) != 1:
        raise gdb.GdbError("the target's byte order is not this machine's, which is not supported")


def bits_of(dtype: str) -> int:
    """What one element takes in memory."""
    if match := re.fullmatch(r"[<>]?[fiuc]([1248])|.*_x([124])", dtype):  # NumPy's count bytes.
        return 8 * int(match[1]) if match[1] else 8 // int(match[2])
    digits = re.search(r"\d+", dtype)
    return (
        max(int(digits[0]), 8)
        if digits
        else {"half": 16, "single": 32, "bool": 8}.get(dtype.lower(), 64)
    )


def parsed(line: str, count: int) -> tuple[list[Buffer], list[int] | None, list[str]]:
    """The buffers, the shape and the flags. An expression may hold spaces, and a shape variables."""
    words = gdb.string_to_argv(line)
    cut = next((n for n, word in enumerate(words) if re.match(r"--[a-z]|-q$", word)), len(words))
    terms: list[str] = []
    for word in words[:cut]:
        is_open = terms and any(terms[-1].count(a) > terms[-1].count(b) for a, b in ("()", "[]"))
        if terms and (is_open or terms[-1][-1] in OPERATORS or not word.strip(OPERATORS)):
            terms[-1] += f" {word}"
        else:
            terms.append(word)
    flags = [
        part
        for word in words[cut:]
        for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    if "--shape" in flags:
        terms.append(taken(flags, "--shape") or "")
    if len(terms) - count not in (0, 1):
        raise gdb.GdbError(
            f"usage: {'tp EXPR' if count == 1 else 'tp-diff ACTUAL EXPECTED'} [SHAPE] [FLAGS]"
        )
    shape = numbers(terms[count]) if terms[count:] else None
    return [buffer_of(term) for term in terms[:count]], shape, flags


def numbers(text: str) -> list[int]:
    text = text[1:-1] if re.fullmatch(r"\[.*\]|\([^()]*\)", text) else text
    parts = (
        text.split("x") if re.fullmatch(r"[1-9]\d*(x\d+)+", text) else text.rstrip(", ").split(",")
    )
    return [int(gdb.parse_and_eval(part)) for part in parts]


def taken(flags: list[str], name: str) -> str | None:
    """A flag's value, with both removed."""
    if name not in flags[:-1]:
        return None
    at = flags.index(name)
    return [flags.pop(at), flags.pop(at)][1]


def own_shape(buffer: Buffer, dtype: str) -> list[int] | None:
    if buffer.length is None:
        return None
    *outer, last = buffer.length, *buffer.row
    return [*outer, last * 8 * buffer.element.sizeof // bits_of(dtype)]


def fetch(buffer: Buffer, size: int, path: str) -> None:
    held = (
        None
        if buffer.length is None
        else buffer.length * math.prod(buffer.row) * buffer.element.sizeof
    )
    if not 0 <= size <= MOST_BYTES or (held is not None and size > held):
        raise gdb.GdbError(
            f"that shape takes {size} bytes, and"
            f" {f'the limit is {MOST_BYTES}' if held is None else f'{buffer.text} has {held}'}"
        )
    with open(path, "wb") as file:
        for start in range(0, size, READ_SIZE):
            file.write(
                gdb.selected_inferior().read_memory(
                    buffer.address + start, min(READ_SIZE, size - start)
                )
            )


def run(line: str, subcommand: str, count: int) -> None:
    check_byte_order()
    buffers, shape, flags = parsed(line, count)
    given = taken(flags, "--dtype")
    wanted = [given, taken(flags, "--expected-dtype") or given][:count]
    # Of two buffers, --dtype is for the one that holds bare bits, if the other is of floats.
    if given and wanted == [given, given]:
        is_float = [each.element.strip_typedefs().code == gdb.TYPE_CODE_FLT for each in buffers]
        wanted = [None if own and not all(is_float) else given for own in is_float]
    dtypes = [dtype or dtype_of(each.element) for dtype, each in zip(wanted, buffers)]  # noqa: B905
    known = [each for each in map(own_shape, buffers, dtypes) if each]
    if shape is None and len({math.prod(each) for each in known}) > 1:
        raise gdb.GdbError(
            f"the two have shapes {known[0]} and {known[1]}; give a shape to compare their starts"
        )
    if known and shape and shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = math.prod(known[0]) // -math.prod(shape)
    shape = shape or max(known, key=len, default=None)
    if shape is None or min(shape) < 0:
        raise gdb.GdbError(f"give the shape of {buffers[0].text}, as in '{buffers[0].text} 64,128'")
    strides, offset = (
        taken(flags, "--strides"),
        int(gdb.parse_and_eval(taken(flags, "--offset") or "0")),
    )
    space = math.prod(shape)
    if strides:
        steps = numbers(strides)
        space = 1 + sum((length - 1) * abs(step) for length, step in zip(shape, steps))  # noqa: B905
        flags += ["--strides", ",".join(map(str, steps))]
    flags += ["--shape", ",".join(map(str, shape)), "--offset", str(offset), "--dtype", dtypes[0]]
    flags += ["--expected-dtype", dtypes[1]] if count == 2 else [f"--title={buffers[0].text}"]
    if width := gdb.parameter("width"):
        flags[:0] = ["--line-width", str(width)] * (count == 1 and "--all" not in flags)
    flags[:0] = ["--color", "always"] * (os.isatty(1) and not os.environ.get("NO_COLOR"))
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.join(folder, f"{side}.bin") for side in ("actual", "expected")[:count]]
        for buffer, dtype, path in zip(buffers, dtypes, paths):  # noqa: B905
            fetch(buffer, offset + -(-space * bits_of(dtype) // 8), path)
        done = subprocess.run(
            [*COMMAND, subcommand, *paths, *flags],
            capture_output=True,
            encoding="utf-8",
            env={**os.environ, "PYTHONUTF8": "1", "PYTHONSAFEPATH": "1"},
        )
    if done.returncode > 1:
        raise gdb.GdbError(done.stderr.strip())
    encoding = gdb.host_charset() if hasattr(gdb, "host_charset") else "ascii"
    gdb.write((done.stdout + done.stderr).encode(encoding, "replace").decode(encoding))


class Show(gdb.Command):  # type: ignore[misc]
    """Print a pointer, C array, std::vector or std::array as a tensor.
    Usage: tp EXPR [SHAPE] [the flags of 'tensorprint show']"""

    name, subcommand, count = "tp", "show", 1

    def __init__(self) -> None:
        super().__init__(self.name, gdb.COMMAND_DATA, gdb.COMPLETE_EXPRESSION)

    def invoke(self, line: str, from_tty: bool) -> None:
        try:
            run(line, self.subcommand, self.count)
        except (gdb.error, OSError) as error:
            raise gdb.GdbError(f"{self.name}: {error}") from None


class Diff(Show):
    """Say where, by how much and why two buffers differ.
    Usage: tp-diff ACTUAL EXPECTED [SHAPE] [the flags of 'tensorprint diff']"""

    name, subcommand, count = "tp-diff", "diff", 2


Show()
Diff()
