"""How to run two models so that the rounding of their weights makes no difference between them."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from tensorprint.harness.model_weights import (
    NARROW_DTYPES,
    infer_rounded_dtype,
    is_plain_float,
    to_bits,
)
from tensorprint.harness.quantisation_error import LARGEST_INT8
from tensorprint.harness.traces.sides import PORT, REFERENCE

# A weight counts as a part of the other model's fused weight if this share of its lines is there.
_MIN_SHARED_LINES = 0.3

Edit = Callable[[Any], Any]  # from a weight's float32 values to the values that ops should see
Tensors = Mapping[str, Any]
_LineSum = tuple[int, int]  # the length of a line of a tensor, and the sum of its bits


class WeightPlan:
    """The edits to make to two models' weights, buffers and inputs. A side is 0 or 1.

    A weight that one side holds rounded is rounded on the other side too. A weight that the other
    side does not have, because it was folded or quantised, cannot be treated like that. It is
    jittered within its rounding error instead, to measure how much that error matters.
    """

    def __init__(self, sides: Sequence[Tensors], errors: Sequence[Set[float]]) -> None:
        """`errors` holds, for each side, the relative errors of its layers' quantised weights."""
        self._floats = [
            {name: tensor for name, tensor in side.items() if is_plain_float(tensor)}
            for side in sides
        ]
        self._rounded_to = [
            {name: infer_rounded_dtype(tensor) for name, tensor in side.items()}
            for side in self._floats
        ]
        # For each side: the dtype to which its largest tensor was rounded, if any.
        self._weight_dtypes = [
            dtypes.get(max(side, key=lambda name: side[name].numel(), default=""))
            for side, dtypes in zip(self._floats, self._rounded_to, strict=True)
        ]
        self._trust_upcast_checkpoint()
        # For each side: the edits that round its weights as the other side has them.
        self.rounding: list[dict[str, Edit]] = [{}, {}]
        # For each side: the tensors that lost digits which the other side has, or may have.
        self.lost_digits = [
            {name for name, dtype in side.items() if dtype} for side in self._rounded_to
        ]
        self._unpaired = [set(side) for side in self._floats]
        # The very same quantised weights on both sides make no difference.
        self._quantisation_error = [
            max(errors[side] - errors[1 - side], default=0) for side in (0, 1)
        ]
        if any(self.lost_digits):
            self._pair_unrounded_weights()
        for side in (0, 1):
            for dtype in NARROW_DTYPES:
                self._pair_rounded_weights(side, dtype)
        if any(self._quantisation_error):
            # The weights that neither side has quantised need no jitter.
            shares = _measure_shares(self._get_unpaired(0), self._get_unpaired(1), torch.bfloat16)
            for side in (0, 1):
                self._unpaired[side] -= _select(shares[side])

    def make_jitter(
        self, side: int, seed: int, names: Sequence[str] | None = None
    ) -> dict[str, Edit]:
        """Return the edits for a run with jittered weights, or nothing if there is none to jitter.

        It jitters the tensors in `names`, or by default those that the other side does not have.
        """
        # Integer codes cannot be jittered, so the other side's floats are, by the same amount.
        quantisation_error = self._quantisation_error[1 - side] if names is None else 0
        edits: dict[str, Edit] = {}
        for name in sorted(self._unpaired[side]) if names is None else names:
            dtype = self._rounded_to[side][name] or self._guess_rounding(side, name)
            if dtype or quantisation_error:
                edits[name] = functools.partial(
                    _jitter,
                    epsilon=torch.finfo(dtype).eps if dtype else 0,
                    quantisation_error=quantisation_error,
                    seed=zlib.crc32(f"{seed} {name}".encode()),
                )
        return self.rounding[side] | edits if edits else {}

    def _trust_upcast_checkpoint(self) -> None:
        """Take the reference's float32 weights as exact, even if they hold 16-bit values.

        Most checkpoints are saved in 16 bits. Only a port with no such matrix may have more digits.
        """
        port, reference = self._floats
        dtype = self._weight_dtypes[REFERENCE]
        matrices = [name for name, tensor in port.items() if tensor.ndim > 1]
        if matrices and dtype not in map(self._rounded_to[PORT].get, matrices):
            return
        if dtype is None or any(tensor.itemsize == 2 for tensor in reference.values()):
            return
        self._rounded_to[REFERENCE] = dict.fromkeys(reference)
        self._weight_dtypes[REFERENCE] = None
        if all(tensor.itemsize > 2 for tensor in port.values()):
            self._weight_dtypes[PORT] = None

    def _guess_rounding(self, side: int, name: str) -> Any:
        """Return the 16-bit dtype whose rounding may affect a tensor that shows no sign of it."""
        tensor = self._floats[side][name]
        if tensor.dtype in NARROW_DTYPES:
            return None
        # The other model may have rounded this weight before folding it, or the weights it came from.
        return self._weight_dtypes[1 - side] if isinstance(tensor, torch.nn.Parameter) else None

    def _get_unpaired(self, side: int) -> dict[str, Any]:
        return {name: self._floats[side][name] for name in self._unpaired[side]}

    def _pair_unrounded_weights(self) -> None:
        """Set aside the tensors that both sides hold in full precision, which need no edit."""
        sides = [
            {name: x for name, x in floats.items() if rounded_to[name] is None}
            for floats, rounded_to in zip(self._floats, self._rounded_to, strict=True)
        ]
        sizes = set.intersection(*({x.numel() for x in side.values()} for side in sides))
        sides = [{name: x for name, x in side.items() if x.numel() in sizes} for side in sides]
        for side, shares in enumerate(_measure_shares(sides[0], sides[1], torch.bfloat16)):
            self._unpaired[side] -= _select(shares)

    def _pair_rounded_weights(self, side: int, dtype: Any) -> None:
        """Find the originals of the weights that `side` has rounded to `dtype`, and round them too."""
        other = 1 - side
        rounded = {
            name: tensor
            for name, tensor in self._get_unpaired(side).items()
            if self._rounded_to[side][name] == dtype
        }
        if not rounded:
            return
        shares, other_shares = _measure_shares(rounded, self._get_unpaired(other), dtype)
        paired = _select(shares)
        originals = _select(other_shares, _MIN_SHARED_LINES)
        self._unpaired[side] -= paired
        self._unpaired[other] -= _select(other_shares)
        # A fused matrix of which one part was scaled, like q in qkv, is jittered in that part's copy.
        self._unpaired[other] -= {name for name in originals if self._floats[other][name].ndim > 1}
        for name in originals:
            if self._rounded_to[other][name] != dtype:
                self.rounding[other][name] = lambda values: values.to(dtype).to(values.dtype)
        # A tensor has lost nothing if its original is just as coarse.
        full_precision_sizes = {
            self._floats[other][name].numel()
            for name in originals
            if self._rounded_to[other][name] is None
        }
        self.lost_digits[side] -= {
            name for name in paired if rounded[name].numel() not in full_precision_sizes
        }


def _select(shares: Mapping[str, float], min_share: float = 1) -> set[str]:
    return {name for name, share in shares.items() if share >= min_share}


def _measure_shares(first: Tensors, second: Tensors, dtype: Any) -> list[dict[str, float]]:
    """Return the share of each side's tensors that the other has too, when rounded to `dtype`.

    Tensors are recognised by the sums of their bits, which no reordering changes. Whole tensors
    are tried first, and then the rows and columns of the rest, which may be fused or split.
    """
    sides = (first, second)
    totals = [
        {name: (x.numel(), int(to_bits(x, dtype).sum())) for name, x in side.items()}
        for side in sides
    ]
    common_totals = set(totals[0].values()) & set(totals[1].values())
    shares = [
        {name: float(total in common_totals) for name, total in side.items()} for side in totals
    ]
    line_sums = [
        {
            name: list(_sum_lines(to_bits(tensor, dtype)))
            for name, tensor in sides[side].items()
            if not shares[side][name]
        }
        for side in (0, 1)
    ]
    for side in (0, 1):
        known = {line for cuts in line_sums[1 - side].values() for cut in cuts for line in cut}
        for name, cuts in line_sums[side].items():
            shares[side][name] = max((_measure_known_share(cut, known) for cut in cuts), default=0)
    return shares


def _measure_known_share(lines: Sequence[_LineSum], known: Set[_LineSum]) -> float:
    """Return the share of a tensor that lies in `known` lines."""
    is_known = np.array([line in known for line in lines])
    is_vector = lines[0][0] == 0
    if is_vector:
        # An element at a seam of a fused vector keeps one neighbour. One that was changed has none.
        is_known = np.append(is_known, False) | np.append(False, is_known)
    return float(is_known.mean())


def _sum_lines(bits: Any) -> Iterator[list[_LineSum]]:
    """Yield the line sums for each way to cut a tensor along its first or last axis.

    A vector has no lines, so its pairs of neighbours stand in for them, with a length of 0.
    """
    bits = bits.squeeze()
    if bits.ndim == 1:
        pairs = bits[1:].long() * 2**16 + bits[:-1]
        yield [(0, pair) for pair in pairs.tolist()]
    elif bits.ndim > 1:
        for axis in (0, bits.ndim - 1):
            other_axes = tuple(other for other in range(bits.ndim) if other != axis)
            for summed_axes in {(axis,), other_axes}:
                length = math.prod(bits.shape[summed] for summed in summed_axes)
                yield list(
                    {(length, total) for total in bits.sum(summed_axes).reshape(-1).tolist()}
                )


def _jitter(values: Any, *, epsilon: float, quantisation_error: float, seed: int) -> Any:
    """Move each value at random by up to half an ulp, and a matrix by `quantisation_error` too."""
    generator = torch.Generator(values.device).manual_seed(seed)
    uniform = torch.rand(
        values.shape, generator=generator, dtype=values.dtype, device=values.device
    )
    mantissas, exponents = torch.frexp(values.nan_to_num(0, 0, 0))
    # Zero and the powers of two, such as a gain of 1, were probably exact.
    spacing = torch.where(mantissas % 0.5 == 0, 0, epsilon / 2 * 2.0**exponents)
    if quantisation_error and values.ndim > 1:
        # A uniform error over a width of sqrt(12) has a root mean square of 1.
        usual_step = quantisation_error * 12**0.5 * values.square().mean().sqrt()
        # One large weight stretches the steps of its whole row, which an op may see as a column.
        largest = values.abs().amax(tuple(range(1, values.ndim)), keepdim=True)
        if values.ndim == 2:
            largest = torch.maximum(largest, values.abs().amax(0))
        stretched_step = largest * max(1 / LARGEST_INT8, quantisation_error / 2)
        spacing = spacing + torch.maximum(usual_step, stretched_step)
    return values + (uniform - 0.5) * spacing
