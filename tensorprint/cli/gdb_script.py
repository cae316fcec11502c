"""The gdb commands `tp` and `tp-diff`.

gdb's own Python runs this file, and may have no NumPy. So it only copies bytes from the program to
files, and runs the `tensorprint` command on them. It must stay one file, since gdb loads a copy.
"""

from __future__ import annotations

import ctypes
import json
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

import gdb

PYTHON = "python3"  # `tensorprint gdb` writes the path of its own Python here.
MAX_BYTES = 2**32  # A larger size comes from a variable that was never set.
READ_SIZE = 2**24
# Kernels keep narrow floats in classes and typedefs of their own. We know them by their whole name,
# without the namespace. A bare float8_e4m3 is left out, since libraries differ on what it means.
VENDOR_PREFIX = r"(__)?(nv_|hip_|rocblas_|ggml_|npy_|cl_|mkl_|ml)?"
NARROW_FLOATS = {
    r"bfloat16|bf16|bhalf": "bfloat16",
    r"half|float16|fp16": "float16",
    r"(fp8_|float8_?|float_)?e4m3_?fnuz": "float8_e4m3fnuz",
    r"(fp8_|float8_?|float_)?e5m2_?fnuz": "float8_e5m2fnuz",
    r"(fp8_|float8_?|float_)?e4m3fn|(fp8_|float_)e4m3": "float8_e4m3fn",
    r"(fp8_|float8_?|float_)?e5m2": "float8_e5m2",
}
# Neither a name nor a size fixes a float format: 16 bytes may be x87's, IEEE's or two doubles.
# So we encode this number in our format, and check that gdb decodes the same number from the bytes.
PROBE = -1.2509765625
PROBE_BYTES = {
    "float16": struct.pack("=e", PROBE),
    "float32": struct.pack("=f", PROBE),
    "float64": struct.pack("=d", PROBE),
    f"float{8 * ctypes.sizeof(ctypes.c_longdouble)}": bytes(ctypes.c_longdouble(PROBE)),
}
OPERATORS = "+-*/%&|^<>=?:.,("
# The private members of the standard containers, in libstdc++ and in libc++.
POINTER_MEMBERS = ("_M_ptr", "_M_head_impl", "__ptr_", "__value_", "__data_", "__data")
SIZE_MEMBERS = ("_M_extent_value", "__size_", "__size")
PRINT_SHAPE = "import sys, tensorprint; print(list(tensorprint.load(sys.argv[1]).shape))"


class Buffer(NamedTuple):
    """Numbers in the program's memory."""

    expression: str
    address: int
    element_type: Any
    item_shape: list[int]  # the lengths of each item, if the items are arrays themselves
    length: int | None  # the number of items; None for a pointer

    @property
    def nbytes(self) -> int | None:
        """The size in bytes, if the type gives it."""
        if self.length is None:
            return None
        return int(self.length * math.prod(self.item_shape) * self.element_type.sizeof)


class File(NamedTuple):
    """A file that stands for one side of `tp-diff`."""

    path: str


# Finding the numbers that an expression refers to


def find_operand(term: str, allow_file: bool) -> Buffer | File:
    """Return the buffer that `term` evaluates to, or else the file of that name."""
    try:
        return find_buffer(term, gdb.parse_and_eval(term))
    except (gdb.error, gdb.GdbError) as error:
        path = os.path.expanduser(term)
        if allow_file and os.path.exists(path):
            return File(os.path.abspath(path))
        if allow_file and re.search(r"[./]", term):
            raise gdb.GdbError(f"there is no file {term}, and as an expression: {error}") from None
        raise


def find_buffer(expression: str, value: Any) -> Buffer:
    """Return the buffer of a pointer, an array, or a standard container or smart pointer."""
    if value.type.strip_typedefs().code in (gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF):
        value = value.referenced_value()
    value_type = value.type.strip_typedefs()
    length: int | None = None
    if is_template(value_type, "vector") and str(value_type.template_argument(0)) != "bool":
        start, end = read_vector_ends(value)
        address, item_type, length = int(start), value_type.template_argument(0), int(end - start)
    elif is_template(value_type, "span"):
        address, item_type = int(read_pointer(value)), value_type.template_argument(0)
        size = find_member(value, SIZE_MEMBERS, gdb.TYPE_CODE_INT)
        length = int(value_type.template_argument(1) if size is None else size)
    elif is_template(value_type, "unique_ptr|shared_ptr"):
        pointer = read_pointer(value)
        owned_type = value_type.template_argument(0).strip_typedefs()
        if is_template(owned_type, "array|vector|span"):
            return find_buffer(expression, pointer.dereference())
        return find_buffer(expression, pointer)
    elif value_type.code == gdb.TYPE_CODE_PTR:
        if is_template(value_type.target(), "vector|span"):
            return find_buffer(expression, value.dereference())
        address, item_type = int(value), value_type.target()
    elif (array := split_array_type(value_type)) and value.address is not None:
        address, (item_type, length) = int(value.address), array
        if value_type.code == gdb.TYPE_CODE_ARRAY and not length:
            length = None  # As in `float data[]`, where the type gives no length.
    else:
        raise gdb.GdbError(
            f"{expression} is {value.type}; give a pointer, a smart pointer, or an array,"
            " std::array, std::vector or std::span of numbers in memory"
        )
    item_shape = []
    while array := split_array_type(item_type):
        item_type = array[0]
        item_shape.append(array[1])
    return Buffer(expression, address, item_type, item_shape, length)


def is_template(c_type: Any, names: str) -> bool:
    """Return whether a type is one of the standard templates in `names`, a regular expression."""
    tag = c_type.strip_typedefs().unqualified().tag or ""
    return bool(re.fullmatch(rf"std::(__\w+::)?({names})<.*>", tag))


def read_vector_ends(vector: Any) -> tuple[Any, Any]:
    """Return the pointers to a std::vector's first element and past its last."""
    if re.match(r"std::__(1|ndk1)::", vector.type.strip_typedefs().unqualified().tag):
        return vector["__begin_"], vector["__end_"]
    return vector["_M_impl"]["_M_start"], vector["_M_impl"]["_M_finish"]


def read_pointer(container: Any) -> Any:
    """Return the raw pointer inside a span or a smart pointer, without calling into the program."""
    pointer = find_member(container, POINTER_MEMBERS, gdb.TYPE_CODE_PTR)
    if pointer is None:
        raise gdb.GdbError(f"the layout of {container.type} is not known; give a raw pointer")
    return pointer


def find_member(value: Any, names: tuple[str, ...], type_code: int) -> Any:
    """Return the first member with one of these names and this kind of type, at any depth."""
    for field in value.type.strip_typedefs().fields():
        if not hasattr(field, "bitpos"):  # a static member
            continue
        field_type = field.type.strip_typedefs()
        if field_type.code == gdb.TYPE_CODE_STRUCT:
            if (member := find_member(value[field], names, type_code)) is not None:
                return member
        elif field.name in names and field_type.code == type_code and not is_deleter(field_type):
            return value[field]
    return None


def is_deleter(c_type: Any) -> bool:
    """Return whether a type is a function pointer, which a unique_ptr keeps beside its data."""
    is_pointer = c_type.code == gdb.TYPE_CODE_PTR
    return bool(is_pointer and c_type.target().strip_typedefs().code == gdb.TYPE_CODE_FUNC)


def split_array_type(c_type: Any) -> tuple[Any, int] | None:
    """Return the item type and the length of a C array or a std::array; None for other types."""
    c_type = c_type.strip_typedefs().unqualified()
    if c_type.code == gdb.TYPE_CODE_ARRAY:
        # Its range() would give one element to an array of no stated length.
        return c_type.target(), c_type.sizeof // max(c_type.target().sizeof, 1)
    if is_template(c_type, "array"):
        return c_type.template_argument(0), int(c_type.template_argument(1))
    return None


# From a C type to a dtype


def require_dtype(c_type: Any) -> str:
    """Return the name of the dtype that matches a C type exactly, or raise."""
    if dtype := find_dtype(c_type):
        return dtype
    raise gdb.GdbError(f"{c_type} is no number type that tensorprint knows; pass --dtype")


def find_dtype(c_type: Any) -> str | None:
    """Return the name of the dtype that matches a C type exactly, or None."""
    plain = c_type.strip_typedefs().unqualified()
    bits = 8 * plain.sizeof
    if plain.code == gdb.TYPE_CODE_FLT:
        if plain.name == "__bf16":  # An older gdb decodes it as float16.
            return "bfloat16"
        probe = PROBE_BYTES.get(f"float{bits}")
        return f"float{bits}" if probe and float(gdb.Value(probe, plain)) == PROBE else None
    is_complex_class = is_template(plain, "complex")
    if plain.code == gdb.TYPE_CODE_COMPLEX or is_complex_class:
        part = plain.template_argument(0) if is_complex_class else plain.target()
        return f"complex{bits}" if find_dtype(part) == f"float{bits // 2}" else None
    for name in list_type_names(c_type):
        for pattern, dtype in NARROW_FLOATS.items():
            if re.fullmatch(rf"(\w+::)*{VENDOR_PREFIX}({pattern})(_t|_raw)?", name.lower()):
                return dtype if bits == count_bits(dtype) else find_integer_dtype(plain)
    return find_integer_dtype(plain)


def list_type_names(c_type: Any) -> list[str]:
    """Return a type's names through its typedefs, starting with the underlying type's."""
    inner = list_type_names(c_type.target()) if c_type.code == gdb.TYPE_CODE_TYPEDEF else []
    return [*inner, (c_type.name or "").replace("(anonymous namespace)::", "")]


def find_integer_dtype(plain: Any) -> str | None:
    """Return the dtype of a bool, integer or enum type without typedefs, or None for any other."""
    if plain.code == gdb.TYPE_CODE_BOOL:
        return "bool" if plain.sizeof == 1 else None
    is_integer = plain.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_CHAR, gdb.TYPE_CODE_ENUM)
    if not is_integer or plain.sizeof not in (1, 2, 4, 8) or "_BitInt" in str(plain):
        return None
    is_signed = gdb.Value(-1).cast(plain) < 0
    return f"{'int' if is_signed else 'uint'}{8 * plain.sizeof}"


def count_bits(dtype: str) -> int:
    """Return the bits that one element takes in memory, from the name of its dtype."""
    if numpy_code := re.fullmatch(r"[<>]?[fiuc]([1248])", dtype):  # "f4" counts bytes.
        return 8 * int(numpy_code[1])
    if packed := re.fullmatch(r".*_x([124])", dtype):
        return 8 // int(packed[1])
    if digits := re.search(r"\d+", dtype):
        return max(int(digits[0]), 8)
    return {"half": 16, "single": 32, "bool": 8}.get(dtype.lower(), 64)


# Reading the command line


def split_arguments(line: str) -> tuple[list[str], list[str]]:
    """Return the terms before the first flag, and the flags. An expression may hold spaces."""
    words = gdb.string_to_argv(line)
    flag_positions = (n for n, word in enumerate(words) if re.match(r"--[a-z]|-q$", word))
    first_flag = next(flag_positions, len(words))
    terms: list[str] = []
    for word in words[:first_flag]:
        if terms and (is_unfinished(terms[-1]) or not word.strip(OPERATORS)):
            terms[-1] += f" {word}"
        else:
            terms.append(word)
    flags: list[str] = []
    for word in words[first_flag:]:
        flags += word.split("=", 1) if word.startswith("--") else [word]
    return terms, flags


def is_unfinished(expression: str) -> bool:
    """Return whether an expression ends in an operator or has an open bracket."""
    has_open_bracket = any(expression.count(a) > expression.count(b) for a, b in ("()", "[]"))
    return has_open_bracket or expression.endswith(tuple(OPERATORS))


def evaluate_integers(text: str) -> list[int]:
    """Evaluate a shape or strides, such as `M,N`, `[2, 3]` or `2x3`, in the program's scope."""
    if re.fullmatch(r"\[.*\]|\([^()]*\)", text):
        text = text[1:-1]
    separator = "x" if re.fullmatch(r"[1-9]\d*(x\d+)+", text) else ","
    return [int(gdb.parse_and_eval(part)) for part in text.rstrip(", ").split(separator)]


def pop_flag(flags: list[str], name: str) -> str | None:
    """Remove a flag and its value from `flags`, and return the value, or None if it is absent."""
    if name not in flags[:-1]:
        return None
    position = flags.index(name)
    value = flags[position + 1]
    del flags[position : position + 2]
    return value


def choose_dtypes(operands: list[Buffer | File], flags: list[str]) -> list[str]:
    """Return a dtype for each operand. A file gets the buffer's, in case it is a raw dump."""
    common = pop_flag(flags, "--dtype")
    given = [common, pop_flag(flags, "--expected-dtype") or common][: len(operands)]
    is_float = [
        isinstance(operand, Buffer)
        and operand.element_type.strip_typedefs().code == gdb.TYPE_CODE_FLT
        for operand in operands
    ]
    # If only one buffer has a C float type, --dtype applies to the other, such as a uint16_t one.
    if given == [common, common] and not all(is_float):
        given = [None if has_own_type else common for has_own_type in is_float]
    for nth, operand in enumerate(operands):
        if given[nth] is None and isinstance(operand, Buffer):
            given[nth] = require_dtype(operand.element_type)
    fallback = next(filter(None, given))
    return [dtype or fallback for dtype in given]


def choose_shape(
    given: list[int] | None, operands: list[Buffer | File], dtypes: list[str]
) -> list[int]:
    """Return the shape that the user gave, with any -1 worked out, or else the operands' own."""
    if given is not None and min(given) >= 0:
        return given
    own_shapes = [shape for shape in map(find_own_shape, operands, dtypes) if shape]
    if given is None and len(set(map(math.prod, own_shapes))) > 1:
        raise gdb.GdbError(
            f"the two have shapes {own_shapes[0]} and {own_shapes[1]};"
            " give a shape to compare their starts"
        )
    if own_shapes and given and given.count(-1) == 1 and 0 not in given:
        given[given.index(-1)] = math.prod(own_shapes[0]) // -math.prod(given)
    shape = given or max(own_shapes, key=len, default=None)
    if shape is None or min(shape) < 0:
        name = next(operand.expression for operand in operands if isinstance(operand, Buffer))
        raise gdb.GdbError(f"give the shape of {name}, as in '{name} 64,128'")
    return shape


def find_own_shape(operand: Buffer | File, dtype: str) -> list[int] | None:
    """Return the shape that a buffer's type or a file's header gives, if it gives one."""
    if isinstance(operand, File):
        loaded = run_python(["-c", PRINT_SHAPE, operand.path])
        return json.loads(loaded.stdout) if loaded.returncode == 0 else None
    if operand.length is None:
        return None
    *outer, last = operand.length, *operand.item_shape
    return [*outer, last * 8 * operand.element_type.sizeof // count_bits(dtype)]


# Running the command


def check_byte_order() -> None:
    """Raise if the program's byte order is not that of the machine that gdb runs on."""
    integer = gdb.Value(1).type
    if int(gdb.Value((1).to_bytes(integer.sizeof, sys.byteorder), integer)) != 1:
        raise gdb.GdbError("the target's byte order is not this machine's, which is not supported")


def count_spanned_bytes(shape: list[int], strides: list[int] | None, dtype: str) -> int:
    """Return the bytes from a tensor's lowest address to its highest."""
    elements = math.prod(shape)
    if strides and elements:
        steps = zip(shape, strides)  # noqa: B905 (gdb's Python may be older than 3.10)
        elements = 1 + sum((length - 1) * abs(stride) for length, stride in steps)
    return (elements * count_bits(dtype) + 7) // 8


def copy_to_file(buffer: Buffer, size: int, path: str) -> None:
    """Write the first `size` bytes of a buffer to a file."""
    if buffer.nbytes is not None and size > buffer.nbytes:
        raise gdb.GdbError(
            f"that shape takes {size} bytes, and {buffer.expression} has {buffer.nbytes}"
        )
    if not 0 <= size <= MAX_BYTES:
        raise gdb.GdbError(f"that shape takes {size} bytes, and the limit is {MAX_BYTES}")
    program = gdb.selected_inferior()
    with open(path, "wb") as file:
        for start in range(0, size, READ_SIZE):
            file.write(program.read_memory(buffer.address + start, min(READ_SIZE, size - start)))


def run_python(arguments: list[str]) -> subprocess.CompletedProcess[str]:
    """Run the Python that has tensorprint, and capture its output."""
    environment = {**os.environ, "PYTHONUTF8": "1", "PYTHONSAFEPATH": "1"}
    if width := gdb.parameter("width"):
        environment["COLUMNS"] = str(width)  # A report takes its width from here.
    return subprocess.run(
        [PYTHON, *arguments], capture_output=True, encoding="utf-8", env=environment
    )


def list_terminal_flags(subcommand: str, flags: list[str]) -> list[str]:
    """Return the flags that pass on gdb's width and colour, since our output goes to a pipe."""
    terminal_flags = []
    if (width := gdb.parameter("width")) and subcommand == "show" and "--all" not in flags:
        terminal_flags += ["--line-width", str(width)]
    if os.isatty(1) and not os.environ.get("NO_COLOR"):
        terminal_flags += ["--color", "always"]
    return terminal_flags


def run_subcommand(line: str, subcommand: str, usage: str) -> None:
    """Run `tensorprint show` on one operand or `tensorprint diff` on two, and print its output."""
    check_byte_order()
    count = 2 if subcommand == "diff" else 1
    terms, flags = split_arguments(line)
    if "--shape" in flags:
        terms.append(pop_flag(flags, "--shape") or "")
    if len(terms) not in (count, count + 1):
        raise gdb.GdbError(f"usage: {usage}")
    operands = [find_operand(term, allow_file=count == 2) for term in terms[:count]]
    if not any(isinstance(operand, Buffer) for operand in operands):
        raise gdb.GdbError("both are files; use 'shell tensorprint diff' for that")
    dtypes = choose_dtypes(operands, flags)
    given_shape = evaluate_integers(terms[count]) if len(terms) > count else None
    shape = choose_shape(given_shape, operands, dtypes)
    offset = int(gdb.parse_and_eval(pop_flag(flags, "--offset") or "0"))
    flags += ["--shape", ",".join(map(str, shape)), "--offset", str(offset), "--dtype", dtypes[0]]
    flags += ["--expected-dtype", dtypes[1]] if count == 2 else [f"--title={terms[0]}"]
    with tempfile.TemporaryDirectory() as folder:
        paths, strides = [], None
        for nth, operand in enumerate(operands):
            # The second operand has the strides of the first, unless it is given its own.
            strides_flag = ("--strides", "--expected-strides")[nth]
            if text := pop_flag(flags, strides_flag):
                strides = evaluate_integers(text)
                flags += [strides_flag, ",".join(map(str, strides))]
            if isinstance(operand, File):
                paths.append(operand.path)
                continue
            paths.append(os.path.join(folder, ("actual.bin", "expected.bin")[nth]))
            size = offset + count_spanned_bytes(shape, strides, dtypes[nth])
            copy_to_file(operand, size, paths[-1])
        result = run_python(
            [
                "-m",
                "tensorprint",
                subcommand,
                *paths,
                *list_terminal_flags(subcommand, flags),
                *flags,
            ]
        )
    if result.returncode > 1:  # Status 1 only means that the two differ.
        raise gdb.GdbError(result.stderr.strip())
    encoding = gdb.host_charset() if hasattr(gdb, "host_charset") else "ascii"
    gdb.write((result.stdout + result.stderr).encode(encoding, "replace").decode(encoding))


class ShowCommand(gdb.Command):  # type: ignore[misc]
    """Print a pointer, smart pointer, C array, std::vector, std::array or std::span as a tensor.
    Usage: tp EXPR [SHAPE] [the flags of 'tensorprint show']"""

    name, subcommand, usage = "tp", "show", "tp EXPR [SHAPE] [FLAGS]"

    def __init__(self) -> None:
        super().__init__(self.name, gdb.COMMAND_DATA, gdb.COMPLETE_EXPRESSION)

    def invoke(self, line: str, from_tty: bool) -> None:
        """Run the command. gdb prints a GdbError without a traceback."""
        try:
            run_subcommand(line, self.subcommand, self.usage)
        except (gdb.error, OSError) as error:
            raise gdb.GdbError(f"{self.name}: {error}") from None


class DiffCommand(ShowCommand):
    """Say where, by how much and why two buffers differ. One of them may be a file.
    Usage: tp-diff ACTUAL EXPECTED [SHAPE] [the flags of 'tensorprint diff']"""

    name, subcommand, usage = "tp-diff", "diff", "tp-diff ACTUAL EXPECTED [SHAPE] [FLAGS]"


ShowCommand()
DiffCommand()
