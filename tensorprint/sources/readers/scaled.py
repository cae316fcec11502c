"""Joining a checkpoint's quantised weights to their scales, by the names in use."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorprint.errors import BadFileError, BadValueError, TensorPrintError
from tensorprint.sources.base import Source
from tensorprint.sources.bits import Bits
from tensorprint.sources.readers.files import Refused
from tensorprint.sources.scaled import dequantized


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
_ZERO_POINTS = ("_zero_point", "_g_idx")


def joined(members: Mapping[str, Source], label: object) -> dict[str, Source]:
    """Each weight takes the place of its values, and its scales go."""
    weights: dict[str, tuple[str, Source]] = {}
    used: set[str] = set()
    for name, convention in itertools.product(members, _CONVENTIONS):
        stem = name.removesuffix(convention.values)
        is_named = name.endswith(convention.values) and stem + convention.scales in members
        if not is_named or name in weights or not _is_quantised(members[name], convention):
            continue
        if stem != name and stem in members:
            raise BadFileError(f"{label} holds both {name!r} and {stem!r}, so one would be hidden")
        endings = filter(None, (convention.scales, convention.second))
        parts = [stem + ending for ending in endings if stem + ending in members]
        try:
            if any(stem + ending in members for ending in _ZERO_POINTS):
                raise BadValueError("zero points and reordered groups are not applied")
            weight = _weight(members[name], [members[part] for part in parts], convention)
        except TensorPrintError as error:
            weight = Refused(None, "quantised", f"{label}, {name!r}", str(error))
        weights[name] = stem, weight
        used.update(parts)
    return dict(
        weights.get(name, (name, each)) for name, each in members.items() if name not in used
    )


def _is_quantised(values: Source, convention: _Convention) -> bool:
    """A float32 `layer` beside a `layer_scale` is two ordinary parameters."""
    return values.dtype.itemsize == 1 or (
        convention.values == "_packed" and values.dtype.kind in "iu"
    )


def _weight(values: Source, scales: list[Source], convention: _Convention) -> Source:
    values, first, *second = (each.with_values() for each in (values, *scales))
    if values.dtype.itemsize > 1:
        raise BadValueError(f"values that are packed in {values.dtype_name} are not read")
    is_fp4 = values.dtype == np.uint8 or (values.dtype == np.int8 and first.dtype.itemsize == 1)
    if is_fp4 and first.dtype.itemsize > 1:
        raise BadValueError(
            "the file does not tell what its bytes are; use tp.dequantize with dtype="
        )
    bits = Bits.named("float4_e2m1fn_x2") if is_fp4 else None
    # As its writers do, one scale for each row means that, even where a weight is square.
    by_row = len(values.shape) == 2 and first.shape == values.shape[:1] and not is_fp4
    weight = dequantized(values, first, bits, (1, values.shape[1]) if by_row else None)
    for scale in second:
        weight = dequantized(weight, scale, None, None, divide=convention.second_divides)
    return weight
