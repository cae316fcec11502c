"""Joining a checkpoint's quantised weights to their scales.

A weight is joined only if its names, dtypes and shapes all fit a known layout. Any other quantised
tensor that has something like a scale beside it is refused.
"""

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
from tensorprint.sources.scaled import STANDARD_BLOCKS, dequantize_source
from tensorprint.sources.views import Retyped


class _Convention(NamedTuple):
    """The suffixes that one tool gives the names of a weight's values and scales.

    The first scales always multiply, even if their name says "inv".
    """

    values: str
    scales: str
    second: str | None = None  # a second scale, for the whole tensor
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
_ACTIVATION_SCALE = re.compile(
    r"(^|_)(input|output|act|activation)(_|$)|^(q|k|v|kv|prob)_(scale|zero_point)$"
)


class _Join(NamedTuple):
    """The scales that belong to one tensor of quantised values."""

    name: str  # the name of the dequantised weight
    scales: list[str]
    convention: _Convention


def join_scales(archive: Archive, label: object) -> dict[str, Source]:
    """Return an archive's tensors, with each dequantised weight in place of its values and scales."""
    joins = {name: join for name in archive if (join := _find_join(name, archive))}
    used = {scale for join in joins.values() for scale in join.scales}
    all_names = archive.keys() | {join.name for join in joins.values()}
    unused_scales = _UnusedScales(archive.keys() - used, all_names)
    tensors: dict[str, Source] = {}
    for name, source in archive.items():
        if name in used:
            continue
        join = joins.get(name)
        new_name = name if join is None else join.name
        if new_name != name and new_name in archive:
            raise BadFileError(
                f"{label} holds both {name!r} and {new_name!r}, so one would be hidden"
            )
        nearby = unused_scales.find_near(new_name, is_joined=join is not None)
        unused = next(
            (scale for scale in nearby if not (join and scale.endswith(_COMFY_MARK))), None
        )
        try:
            if unused is not None and (join or _is_quantised(name, source, archive)):
                raise BadValueError(f"these codes have {unused!r} beside them, in no known layout")
            if join is not None:
                source = _dequantize_weight(archive, name, join)
        except TensorPrintError as error:
            scale = join.scales[0] if join else unused
            advice = (
                f"load the file without dequantize, and if {scale!r} alone scales it, in plain order,"
                f" call tp.dequantize(file[{name!r}], file[{scale!r}], dtype=..., block=...)"
            )
            source = Refused(None, "quantised", f"{label}, {name!r}", f"{error}; {advice}")
        tensors[new_name] = source
    return tensors


def _find_join(name: str, tensors: Mapping[str, Source]) -> _Join | None:
    """Return the scales of the tensor `name`, by the first naming convention that fits."""
    is_gguf = tensors[name].storage == "NVFP4"
    # A float32 `layer` beside a `layer_scale` is two ordinary parameters.
    if not is_gguf and tensors[name].dtype.itemsize != 1:
        return None
    for convention in (_LLAMA_CPP,) if is_gguf else _CONVENTIONS:
        stem = name.removesuffix(convention.values)
        if name.endswith(convention.values) and stem + convention.scales in tensors:
            suffixes = filter(None, (convention.scales, convention.second))
            scales = [stem + suffix for suffix in suffixes if stem + suffix in tensors]
            return _Join(name if is_gguf else stem, scales, convention)
    return None


def _split_name(name: str) -> tuple[str, str]:
    """Split a name into its module, with the separator, and its last component."""
    start = max(name.rfind("."), name.rfind("/")) + 1
    return name[:start], name[start:]


class _UnusedScales:
    """An index of the tensors that are named like scales, and that no join has used."""

    def __init__(self, unused: Iterable[str], all_names: Container[str]) -> None:
        self._by_owner: dict[str, list[str]] = defaultdict(list)  # "w" -> ["w.absmax"]
        self._by_module: dict[str, list[str]] = defaultdict(list)  # "fc." -> ["fc.scales"]
        # Keyed by a name with one part left out, so that "codes.w" finds "scales.w" under ".w".
        self._by_remainder: dict[str, str] = {}
        for name in sorted(unused):
            for component, remainder in _drop_each_component(name):
                if component in _SCALE_FOLDERS:
                    self._by_remainder[remainder] = name
            if not _is_scale_like(name):
                continue
            prefixes = (name[: separator.start()] for separator in re.finditer(r"[._/]", name))
            owners = [
                owner for owner in prefixes if owner in all_names and not _is_scale_like(owner)
            ]
            if owners:
                self._by_owner[owners[-1]].append(name)
            else:
                self._by_module[_split_name(name)[0]].append(name)

    def find_near(self, name: str, *, is_joined: bool) -> Iterator[str]:
        """Yield the unused scales that may belong to the tensor `name`.

        A scale that is named after no tensor may belong to any tensor in its module.
        """
        module, last = _split_name(name)
        yield from self._by_owner.get(name, ())
        for scale in self._by_module.get(module, ()):
            if last == "weight":
                # A layer also keeps scales for its activations, which do not affect its weight.
                if not _ACTIVATION_SCALE.search(_split_name(scale)[1]):
                    yield scale
            elif not is_joined:
                yield scale
        for component, remainder in _drop_each_component(name):
            if component not in _SCALE_FOLDERS and remainder in self._by_remainder:
                yield self._by_remainder[remainder]


def _drop_each_component(name: str) -> Iterator[tuple[str, str]]:
    """Yield each component of a name except the last, with the name that is left without it."""
    for component in re.finditer(r"[^./]+(?=[./])", name):
        yield component[0], name[: component.start()] + name[component.end() :]


def _is_scale_like(name: str) -> bool:
    return bool(_SCALE_LIKE.search(_split_name(name)[1]))


def _is_quantised(name: str, source: Source, names: Container[str]) -> bool:
    """Return whether a tensor may hold quantised values, which mean nothing without their scales."""
    if _is_scale_like(name) or source.dtype == np.bool_:
        return False
    # Wider integers may be packed codes, but also counters, shapes and indices.
    is_packed = source.dtype.kind in "iu" and source.dtype.itemsize <= 4 and len(source.shape) > 1
    is_bitsandbytes = f"{name}.absmax" in names  # That library stores its bytes as any dtype.
    return source.dtype.itemsize == 1 or is_packed or is_bitsandbytes or source.rounding is not None


def _dequantize_weight(archive: Archive, name: str, join: _Join) -> Source:
    """Multiply the values `name` by their scales, or raise an error if their layout is in doubt."""
    values, scales, *second_scales = (archive[key].with_values() for key in (name, *join.scales))
    is_comfy = _split_name(name)[0] + _COMFY_MARK in archive or COMFY_METADATA in archive.unread
    is_integer = dtypes.info(values.dtype).kind == "int"
    # Floats with a single scale are safe, since they leave a writer no choice of layout.
    if is_comfy and (is_integer or scales.size > 1):
        raise BadValueError(
            "it is in ComfyUI's layout, which may swap nibbles, tile scales and rotate values"
        )
    if join.convention is _LLAMA_CPP:  # There is one scale for the tensor, or one for each expert.
        return dequantize_source(
            values, scales, None, values.shape[1:] if scales.size > 1 else None
        )
    may_be_fp4 = values.dtype == np.uint8 or scales.dtype.itemsize == 1 or join.convention.values
    if values.dtype.kind in "iu" and may_be_fp4:
        weight = _dequantize_fp4(values, scales, has_second=bool(second_scales))
    elif scales.dtype != np.uint8 and dtypes.info(scales.dtype).kind != "float":
        raise BadValueError(
            f"its scales are {scales.dtype_name}, which may be the bits of any type"
        )
    else:
        # torch's `weight` has a scale for each row, even if it is square. Flax's `kernel` may not.
        fits_rows = len(values.shape) == 2 and scales.shape == values.shape[:1]
        is_by_row = fits_rows and _split_name(join.name)[1] == "weight"
        weight = dequantize_source(values, scales, None, values.shape[1:] if is_by_row else None)
    for scale in second_scales:
        weight = dequantize_source(weight, scale, None, None, divide=join.convention.second_divides)
    return weight


def _dequantize_fp4(packed: Source, scales: Source, *, has_second: bool) -> Source:
    """Dequantise bytes as pairs of fp4 values, if the scales fit MXFP4 or NVFP4 in type and count."""
    if scales.dtype == np.uint8:
        name = "float8_e4m3fn" if has_second else "float8_e8m0fnu"
        scales = Retyped(scales, dtypes.parse_dtype(name))
    block = STANDARD_BLOCKS.get(scales.dtype_name)
    if block is None or scales.size * block != 2 * packed.size:
        raise BadValueError("the file does not tell what its bytes are")
    return dequantize_source(packed, scales, Bits.parse("float4_e2m1fn_x2"), (block,))
