"""Facts about a torch model's weights: how many, how they were rounded, and whether another model has them."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorprint import dtypes
from tensorprint.sources.base import Absent
from tensorprint.sources.resolve import as_source
from tensorprint.sources.views import Reshaped, Transposed
from tensorprint.summary.downsample import drawable

_BLOCK, _BLOCKS_TRIED = 32, 16  # weights that share a scale, as in GGUF; and how many are looked at
_LARGEST_CODES = (7, 8, 15, 16, 127, 128)  # of 4, 5 and 8 bits, with and without the lowest code
_ON_GRID = 0.02  # of a step. All of a block's weights are that near by chance once in 10^44.
_LEAST_FUSED, _SEAMS = 0.3, 1 / 16  # shares of a weight's lines
_SAMPLE = 256
_SIMPLE = 2**-4  # Values with no finer digits than this, such as 1 and 0.75, were never rounded.
NARROW_TYPES = (torch.bfloat16, torch.float16)
Edit = Callable[[Any], Any]


def own_weights(module: Any) -> dict[str, Any]:
    """Its parameters and buffers that have values, without those of its children."""
    named = itertools.chain(
        module.named_parameters(recurse=False), module.named_buffers(recurse=False)
    )
    return {name: tensor for name, tensor in named if not torch.nn.parameter.is_lazy(tensor)}


def count_weights(module: Any) -> int:
    """Those in matrices if it has any, since a port may fold a bias or a norm into them."""
    tensors = list(module.parameters()) or list(module.buffers())
    tensors = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    return sum(tensor.numel() for tensor in [x for x in tensors if x.ndim > 1] or tensors)


def checksums(module: Any) -> list[int]:
    """Of its own matrices, or else its vectors. Neither a reordering nor rounding to bfloat16 changes one."""
    tensors = [x for x in module.parameters(recurse=False) if is_plain_float(x) and not x.is_meta]
    return [
        int(_bits(x, torch.bfloat16).sum())
        for x in [x for x in tensors if x.ndim > 1] or tensors[:1]
    ]


def packed_bits(module: Any, given: Any, output: Any) -> tuple[int, int] | None:
    """For a linear map whose integers hold several weights each: their count, and the bits of one."""
    if not (torch.is_tensor(given) and torch.is_tensor(output) and given.ndim and output.ndim):
        return None
    count = given.shape[-1] * output.shape[-1]
    codes = (x for x in own_weights(module).values() if not x.is_floating_point())
    bits = 8 * max((x.numel() * x.itemsize for x in codes), default=0) / max(count, 1)
    return (count, int(bits)) if bits in (2, 3, 4, 5, 6) else None


def quantisation_noise(tensor: Any) -> float:
    """Its relative error, if a matrix holds codes, or values on the grid that quantising leaves."""
    weight = as_source(tensor)
    is_matrix = (
        not isinstance(weight, Absent) and len(weight.shape) > 1 and min(weight.shape[:2]) > 1
    )
    if not is_matrix or weight.size < _BLOCK * _BLOCKS_TRIED:
        return 0
    described = dtypes.info(weight.dtype)
    if described.format is None:
        return 2**-7 if described.kind == "int" and described.bits <= 32 else 0
    if described.bits <= 8:
        return described.format.epsilon / 2
    matrix = Reshaped(weight, (weight.shape[0], weight.size // weight.shape[0]))
    for lines in (matrix, Transposed(matrix, (1, 0))):
        first = (slice(0, min(_BLOCKS_TRIED, lines.shape[0])), slice(0, lines.shape[1]))
        rows = drawable(lines.read(first))
        for blocks in (rows[:, :_BLOCK], rows) if lines.shape[1] >= _BLOCK else ():
            for code in _LARGEST_CODES:
                with np.errstate(all="ignore"):
                    steps = blocks * code / np.abs(blocks).max(1, keepdims=True)
                if (
                    np.abs(steps - np.rint(steps)).max() < _ON_GRID
                    and np.unique(np.rint(steps)).size > code
                ):
                    return float(np.sqrt(1 / 12 / np.mean(steps**2)))
    return 0


def is_plain_float(tensor: Any) -> bool:
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype in (*NARROW_TYPES, torch.float32, torch.float64)
        and tensor.layout == torch.strided
        and tensor.numel()
    )


def rounded_type(tensor: Any) -> Any:
    """The 16-bit type that its values were rounded to, whatever they are stored in; or None."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: max(len(flat) // _SAMPLE, 1)].cpu().double()
    sample = sample[sample.isfinite()]
    if not (torch.frexp(sample).mantissa % _SIMPLE).any():
        return None
    if tensor.dtype in NARROW_TYPES:
        return tensor.dtype
    return next((dtype for dtype in NARROW_TYPES if (sample.to(dtype) == sample).all()), None)


def with_twins(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], dtype: Any
) -> tuple[set[str], set[str]]:
    """The tensors of each side whose values the other has too, once both are rounded to `dtype`.

    They are told by the sums of their bits, which no reordering changes: first of whole tensors, and
    then of the rows and columns of what is left, which may be fused or split. One of theirs
    counts even if only a part of it is found.
    """
    totals = [
        {name: (x.numel(), int(_bits(x, dtype).sum())) for name, x in side.items()}
        for side in (ours, theirs)
    ]
    shared = set(totals[0].values()) & set(totals[1].values())
    twins = [{name for name, total in side.items() if total in shared} for side in totals]
    lines = [
        {name: list(_line_sums(_bits(x, dtype))) for name, x in side.items() if name not in matched}
        for side, matched in zip((ours, theirs), twins, strict=True)
    ]
    for matched, own, other, most_misses in zip(
        twins, lines, lines[::-1], (0, 1 - _LEAST_FUSED), strict=True
    ):
        known = set().union(*itertools.chain(*other.values()))
        for name, ways in own.items():
            # A vector goes by its neighbouring pairs, and those at the seams of a fused one are new.
            if any(
                len(way - known) <= len(way) * max(most_misses, _SEAMS * (min(way)[0] == 0))
                for way in ways
            ):
                matched.add(name)
    return twins[0], twins[1]


def _bits(tensor: Any, dtype: Any) -> Any:
    return tensor.detach().to(dtype).view(torch.int16)


def _line_sums(bits: Any) -> Iterator[set[tuple[int, int]]]:
    """For each way to cut it into lines, each line's length and sum."""
    bits = bits.squeeze()
    if bits.ndim == 1:
        yield {(0, pair) for pair in (bits[1:].long() * 2**16 + bits[:-1]).tolist()}
    for axis in {0, bits.ndim - 1} if bits.ndim > 1 else ():
        for summed in {(axis,), tuple(k for k in range(bits.ndim) if k != axis)}:
            length = math.prod(bits.shape[k] for k in summed)
            yield {(length, total) for total in bits.sum(summed).reshape(-1).tolist()}


class WeightPlan:
    """How to run two models so that the rounding of their weights and inputs is no difference.

    A weight that one side holds rounded is rounded on the other side too. One that has no such twin,
    since it was folded or quantised, is jittered within its rounding, to measure what that does.
    """

    def __init__(self, sides: Sequence[Mapping[str, Any]]) -> None:
        floats = [{name: x for name, x in side.items() if is_plain_float(x)} for side in sides]
        self._types = [{name: rounded_type(x) for name, x in side.items()} for side in floats]
        self.rounding: list[dict[str, Edit]] = [{}, {}]
        # By side: those that lost digits which the other side has, or may have.
        self.rounded = [{name for name, dtype in side.items() if dtype} for side in self._types]
        noises = [{quantisation_noise(x) for x in side.values()} for side in sides]
        self._quantisation = [
            max(own - other, default=0) for own, other in zip(noises, noises[::-1], strict=True)
        ]
        self._unpaired = [set(side) for side in floats]
        for own, other in ((0, 1), (1, 0)):
            for dtype in NARROW_TYPES:
                self._pair(floats, own, other, dtype)
        if any(self._quantisation):  # The weights that neither side has quantised need no jitter.
            left = [
                {n: side[n] for n in names}
                for side, names in zip(floats, self._unpaired, strict=True)
            ]
            for unpaired, shared in zip(
                self._unpaired, with_twins(left[0], left[1], torch.bfloat16), strict=True
            ):
                unpaired -= shared

    def _pair(self, floats: Sequence[Mapping[str, Any]], own: int, other: int, dtype: Any) -> None:
        """The weights that one side has rounded to `dtype`, with any of the other side."""
        ours = {
            name: floats[own][name]
            for name in self._unpaired[own]
            if self._types[own][name] == dtype
        }
        theirs = {name: floats[other][name] for name in self._unpaired[other]} if ours else {}
        twins, others = with_twins(ours, theirs, dtype)
        self._unpaired[own] -= twins
        self._unpaired[other] -= others
        finer = {name for name in others if self._types[other][name] != dtype}
        self.rounding[other] |= dict.fromkeys(finer, lambda x: x.to(dtype).to(x.dtype))
        # A buffer that is just as coarse on the other side has lost nothing.
        sizes = {floats[other][name].numel() for name in others if self._types[other][name] is None}
        self.rounded[own] -= {name for name in twins if ours[name].numel() not in sizes}

    def jitter(self, side: int, seed: int, names: Sequence[str] | None = None) -> dict[str, Edit]:
        """The edits for a run with the unpaired weights jittered, or those named; none if there are none."""
        edits: dict[str, Edit] = {}
        for name in sorted(self._unpaired[side]) if names is None else names:
            dtype, own_seed = self._types[side][name], zlib.crc32(f"{seed} {name}".encode())
            # Codes cannot be jittered, so the other side's weights are, by as much.
            noise = self._quantisation[1 - side] if names is None else 0
            if dtype or noise:
                edits[name] = functools.partial(
                    _jittered, torch.finfo(dtype).eps if dtype else 0, noise, own_seed
                )
        return edits and self.rounding[side] | edits


def _jittered(epsilon: float, noise: float, seed: int, values: Any) -> Any:
    """By up to half an ulp, except for values such as 1, which are exact; a matrix by `noise` too."""
    generator = torch.Generator(values.device).manual_seed(seed)
    moves = (
        torch.rand(values.shape, generator=generator, dtype=values.dtype, device=values.device)
        - 0.5
    )
    mantissas, exponents = torch.frexp(values.nan_to_num(0, 0, 0))
    steps = torch.where(mantissas % 0.5 == 0, 0, epsilon / 2 * 2.0**exponents)
    if noise and values.ndim > 1:  # A uniform error of that root mean square.
        steps = steps + noise * 12**0.5 * values.square().mean().sqrt()
    return values + moves * steps
