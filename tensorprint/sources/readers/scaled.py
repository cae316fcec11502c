"""Joining a checkpoint's quantised weights to their scales, where names, types and shapes all fit
a known layout. Any other codes that have something like a scale beside them are refused."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.errors import BadFileError, BadValueError, TensorPrintError
from tensorprint.sources.base import Source
from tensorprint.sources.bits import Bits
from tensorprint.sources.readers.files import Archive, Refused
from tensorprint.sources.readers.safetensors import COMFY_METADATA
from tensorprint.sources.scaled import STANDARD_BLOCKS, dequantized
from tensorprint.sources.views import Retyped


class _Convention(NamedTuple):
    """The endings of names. The scales multiply, "inv" or not."""

    values: str
    scales: str
    second: str | None = None  # a scale for the whole tensor
    second_divides: bool = False


_CONVENTIONS = (
    _Convention("_blocks", "_scales"),  # gpt-oss: MXFP4
    _Convention(".blocks", ".scales"),  # the same, as OpenAI's own code names it
    _Convention("", "_scale_inv"),  # DeepSeek, and transformers' fine-grained fp8
    _Convention("", "_scale", "_scale_2"),  # NVIDIA's Model Optimizer; fp8 by channel
    _Convention("_packed", "_scale", "_global_scale", True),  # compressed-tensors
)
_LLAMA_CPP = _Convention(".weight", ".scale")  # the second scale of NVFP4 in GGUF
_COMFY_MARK = "comfy_quant"
_SCALE_FOLDERS = ("scale", "scales")
# These two are matched against the last part of a name.
_SCALE_LIKE = re.compile(rf"scal[ei]|a(bs)?max|zero|g_idx|(^|_)(scb|sf|zp)$|{_COMFY_MARK}", re.I)
_OF_ACTIVATIONS = re.compile(
    r"(^|_)(input|output|act|activation)(_|$)|^(q|k|v|kv|prob)_(scale|zero_point)$"
)


class _Join(NamedTuple):
    name: str  # of the result
    scales: list[str]
    convention: _Convention


def joined(members: Archive, label: object) -> dict[str, Source]:
    """Each weight takes the place of its values, and its scales go."""
    joins = {name: join for name in members if (join := _join(name, members))}
    used = {scale for join in joins.values() for scale in join.scales}
    spare = _Spare(members.keys() - used, members.keys() | {each.name for each in joins.values()})
    found: dict[str, Source] = {}
    for name, source in members.items():
        join = joins.get(name)
        if name in used:
            continue
        stem = name if join is None else join.name
        if stem != name and stem in members:
            raise BadFileError(f"{label} holds both {name!r} and {stem!r}, so one would be hidden")
        beside = spare.beside(stem, is_joined=join is not None)
        unused = next((each for each in beside if not (join and each.endswith(_COMFY_MARK))), None)
        try:
            if unused is not None and (join or _are_codes(name, source, members)):
                raise BadValueError(f"these codes have {unused!r} beside them, in no known layout")
            if join is not None:
                source = _weight(members, name, join)
        except TensorPrintError as error:
            scale = join.scales[0] if join else unused
            advice = (
                f"load the file without dequantize, and if {scale!r} alone scales it, in plain order,"
                f" call tp.dequantize(file[{name!r}], file[{scale!r}], dtype=..., block=...)"
            )
            source = Refused(None, "quantised", f"{label}, {name!r}", f"{error}; {advice}")
        found[stem] = source
    return found


def _join(name: str, members: Mapping[str, Source]) -> _Join | None:
    is_gguf = members[name].storage == "NVFP4"
    for convention in (_LLAMA_CPP,) if is_gguf else _CONVENTIONS:
        stem = name.removesuffix(convention.values)
        is_named = name.endswith(convention.values) and stem + convention.scales in members
        # A float32 `layer` beside a `layer_scale` is two ordinary parameters.
        if is_named and (is_gguf or members[name].dtype.itemsize == 1):
            endings = filter(None, (convention.scales, convention.second))
            scales = [stem + ending for ending in endings if stem + ending in members]
            return _Join(name if is_gguf else stem, scales, convention)
    return None


def _split(name: str) -> tuple[str, str]:
    """Its module, and its last part."""
    start = max(name.rfind("."), name.rfind("/")) + 1
    return name[:start], name[start:]


class _Spare:
    """The members that look like scales, and that no join has used."""

    def __init__(self, names: Iterable[str], owners: Container[str]) -> None:
        self._by_owner: dict[str, list[str]] = defaultdict(list)
        self._by_module: dict[str, list[str]] = defaultdict(list)
        self._by_rest: dict[str, str] = {}  # as `scales.w` is to `codes.w`
        for name in sorted(names):
            self._by_rest |= {rest: name for part, rest in _parts(name) if part in _SCALE_FOLDERS}
            if _is_scale_like(name):
                starts = (name[: end.start()] for end in re.finditer(r"[._/]", name))
                owner = [each for each in starts if each in owners and not _is_scale_like(each)]
                (self._by_owner[owner[-1]] if owner else self._by_module[_split(name)[0]]).append(
                    name
                )

    def beside(self, name: str, *, is_joined: bool) -> Iterator[str]:
        """Those that are named after no tensor may belong to any in their module."""
        module, last = _split(name)
        yield from self._by_owner.get(name, ())
        if last == "weight":  # A layer also keeps the scales of what passes through it.
            in_module = self._by_module.get(module, ())
            yield from (each for each in in_module if not _OF_ACTIVATIONS.search(_split(each)[1]))
        elif not is_joined:
            yield from self._by_module.get(module, ())
        for part, rest in _parts(name):
            if part not in _SCALE_FOLDERS and rest in self._by_rest:
                yield self._by_rest[rest]


def _parts(name: str) -> Iterator[tuple[str, str]]:
    """Each part but the last, and the name without it."""
    for part in re.finditer(r"[^./]+(?=[./])", name):
        yield part[0], name[: part.start()] + name[part.end() :]


def _is_scale_like(name: str) -> bool:
    return bool(_SCALE_LIKE.search(_split(name)[1]))


def _are_codes(name: str, source: Source, members: Container[str]) -> bool:
    if _is_scale_like(name) or source.dtype == np.bool_:
        return False
    # Wider integers may be packed codes, but also counters, shapes and indices.
    is_packed = source.dtype.kind in "iu" and source.dtype.itemsize <= 4 and len(source.shape) > 1
    is_disguised = f"{name}.absmax" in members  # bitsandbytes stores its bytes as any type.
    return source.dtype.itemsize == 1 or is_packed or is_disguised or source.rounding is not None


def _weight(members: Archive, name: str, join: _Join) -> Source:
    values, first, *second = (members[each].with_values() for each in (name, *join.scales))
    is_comfy = _split(name)[0] + _COMFY_MARK in members or COMFY_METADATA in members.unread
    is_integer = dtypes.info(values.dtype).kind == "int"
    # One scale for floats leaves a writer no choice of layout.
    if is_comfy and (is_integer or first.size > 1):
        raise BadValueError(
            "it is in ComfyUI's layout, which may swap nibbles, tile scales and rotate values"
        )
    if join.convention is _LLAMA_CPP:  # One for the tensor, or for each expert.
        return dequantized(values, first, None, values.shape[1:] if first.size > 1 else None)
    if values.dtype.kind in "iu" and (
        values.dtype == np.uint8 or first.dtype.itemsize == 1 or join.convention.values
    ):
        weight = _fp4(values, first, has_second=bool(second))
    elif first.dtype != np.uint8 and dtypes.info(first.dtype).kind != "float":
        raise BadValueError(f"its scales are {first.dtype_name}, which may be the bits of any type")
    else:
        # A torch weight has a scale for each row, even where it is square. A kernel may not.
        by_row = len(values.shape) == 2 and first.shape == values.shape[:1]
        by_row = by_row and _split(join.name)[1] == "weight"
        weight = dequantized(values, first, None, values.shape[1:] if by_row else None)
    for scale in second:
        weight = dequantized(weight, scale, None, None, divide=join.convention.second_divides)
    return weight


def _fp4(pairs: Source, scales: Source, *, has_second: bool) -> Source:
    """Bytes are taken for fp4 only with the scales of MXFP4 or NVFP4, in that format's block."""
    if scales.dtype == np.uint8:
        name = "float8_e4m3fn" if has_second else "float8_e8m0fnu"
        scales = Retyped(scales, dtypes.parse_dtype(name))
    block = STANDARD_BLOCKS.get(scales.dtype_name)
    if block is None or scales.size * block != 2 * pairs.size:
        raise BadValueError("the file does not tell what its bytes are")
    return dequantized(pairs, scales, Bits.named("float4_e2m1fn_x2"), (block,))
